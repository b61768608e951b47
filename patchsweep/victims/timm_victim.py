"""Any timm classifier, with the hub's weights or the user's own."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import timm
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from timm.data import infer_imagenet_subset, resolve_model_data_config
from timm.models import split_model_name_tag
from torch import nn

from patchsweep.errors import InputError, first_line, some_of, suggestion
from patchsweep.files import modified, read_about
from patchsweep.schema import UserPath
from patchsweep.victims.base import VictimSource
from patchsweep.victims.checkpoint import model_from_checkpoint
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.preprocessing import InputSettings


class TimmVictim(VictimSource, InputSettings):
    name: str
    checkpoint: UserPath | None
    class_names: UserPath | None

    def load(self) -> Classifier:
        return _load(self, modified(self.checkpoint, self.class_names))


@lru_cache(maxsize=1)
def _load(settings: TimmVictim, _modified: object) -> Classifier:
    """The last victim stays loaded while its file is unchanged, since most sweeps use one."""
    _check_name(settings.name)
    # A checkpoint from task=finetune records its classes, preprocessing and training images.
    tuned = read_about(settings.checkpoint) if settings.checkpoint else {}
    if settings.checkpoint:
        model = model_from_checkpoint(settings.name, settings.checkpoint, tuned.get("architecture"))
        name = f"{settings.name} ({settings.checkpoint.name})"
    else:
        model, name = _pretrained(settings.name), settings.name
    preprocessing = settings.over(tuned.get("preprocessing") or resolve_model_data_config(model))
    source = settings.model_dump(mode="json", exclude={"class_names", "checkpoint"})
    source["checkpoint"] = settings.checkpoint and str(settings.checkpoint.absolute())
    classes = _classes(settings, model, tuned.get("classes"))
    return Classifier(name, model, preprocessing, classes, source=source, known_images=set(tuned.get("trained_on", [])))


def _check_name(name: str) -> None:
    if re.fullmatch(r"(hf[-_]hub|local-dir):.+", name):
        return
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        hint = suggestion(architecture, timm.list_models())
        raise InputError(f"victim.name={name} is not a timm model.{hint} timm.list_pretrained() lists them.")
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged:
        raise InputError(f"victim.name={name}: timm has no such weights. It has {some_of(tagged) or 'none'}.")


def _pretrained(name: str) -> nn.Module:
    try:
        _reach_hub(name)
        return timm.create_model(name, pretrained=True)
    except Exception as error:  # The hub client's errors share no base class with its HTTP library's.
        raise InputError(
            f"Cannot get the weights of {name} from the model hub ({first_line(error)[:160]}).\n"
            "Check the connection to huggingface.co, or give weights on disk with victim.checkpoint=."
        ) from error


def _reach_hub(name: str) -> None:
    """One request for weights that are not cached: the download itself retries for a minute before it gives up."""
    config = None if ":" in name else timm.get_pretrained_cfg(name)
    if config and config.hf_hub_id and not try_to_load_from_cache(config.hf_hub_id, "model.safetensors"):
        with suppress(HfHubHTTPError):  # The hub answered, and timm knows other file names to try.
            get_hf_file_metadata(hf_hub_url(config.hf_hub_id, "model.safetensors"))


def _classes(settings: TimmVictim, model: Any, recorded: list[str] | None) -> Classes:
    if model.num_classes < 2:
        raise InputError(f"{settings.name} has no classification head. Choose a classifier as victim.name.")
    if settings.class_names:
        return Classes.from_file(settings.class_names, model.num_classes)
    if recorded:
        return Classes([[name] for name in recorded])
    if not settings.checkpoint and (names := model.pretrained_cfg.get("label_names")):
        return Classes([[str(name)] for name in names])
    if subset := infer_imagenet_subset(model):
        return Classes.imagenet(subset)
    return Classes.numbered(model.num_classes)
