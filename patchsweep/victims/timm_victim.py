"""Any timm classifier, with the hub's weights or the user's own."""

import re
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import timm
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from timm.data import infer_imagenet_subset, resolve_model_data_config
from timm.models import split_model_name_tag
from torch import nn

from patchsweep.data.splits import known_images
from patchsweep.errors import InputError, first_line, some_of, suggestion
from patchsweep.runtime.files import read_about
from patchsweep.runtime.privacy import public_name
from patchsweep.schema import UserPath
from patchsweep.victims.checkpoint import Checkpoint, load_checkpoint
from patchsweep.victims.class_file import aliases_from
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.hf_classifier import HfClassifier
from patchsweep.victims.preprocessing import InputSettings, Preprocessing
from patchsweep.victims.source import StoredVictim

PLACED_NAME = re.compile(r"(hf[-_]hub|local-dir):.+")


class TimmVictim(StoredVictim, InputSettings):
    kind = "timm"

    name: str
    checkpoint: UserPath | None
    checkpoint_key: str | None = None
    class_names: UserPath | None

    def build(self) -> Classifier:
        # No name of timm's has a slash, except after hf-hub: or local-dir:.
        if "/" in self.name and not PLACED_NAME.fullmatch(self.name) and not self.checkpoint:
            return HfClassifier(**self.model_dump(include=set(HfClassifier.model_fields))).build()
        return _load(self)


def _load(settings: TimmVictim) -> Classifier:
    _check_name(settings.name)
    name, tuned, recorded = public_name(settings.name), {}, None
    if settings.checkpoint:
        # A checkpoint from task=finetune records its classes, preprocessing and training images.
        tuned, name = read_about(settings.checkpoint), f"{name} ({settings.checkpoint.name})"
        _check_architecture(settings, tuned.get("architecture"))
        own = load_checkpoint(settings.name, settings.checkpoint, settings.checkpoint_key, _image_size(settings, tuned))
        model, recorded = own.model, tuned.get("classes") or own.classes
        preprocessing = _preprocessing(settings, own, tuned.get("preprocessing"))
    else:
        model = _pretrained(settings.name)
        preprocessing = settings.over(resolve_model_data_config(model))
    classes = _classes(settings, model, recorded)
    victim = Classifier(name, model, preprocessing, classes, source=settings.source(), known_images=known_images(tuned))
    is_recorded = not settings.checkpoint or bool(tuned or own.normalisation)
    victim.has_own_normalisation = is_recorded and settings.mean is None and settings.std is None
    return victim


def _check_architecture(settings: TimmVictim, made_from: str | None) -> None:
    if made_from and split_model_name_tag(made_from)[0] != split_model_name_tag(public_name(settings.name))[0]:
        raise InputError(
            f"victim.checkpoint={settings.checkpoint} does not match {settings.name}. Add victim.name={made_from}."
        )


def _image_size(settings: TimmVictim, tuned: dict[str, Any]) -> tuple[int, int] | None:
    return settings.over(tuned["preprocessing"]).input_size[1:] if "preprocessing" in tuned else settings.image_size


def _preprocessing(settings: TimmVictim, own: Checkpoint, recorded: dict[str, Any] | None) -> Preprocessing:
    size = {"input_size": (3, *own.image_size)} if own.image_size else {}
    preprocessing = settings.over((recorded or resolve_model_data_config(own.model)) | size)
    for key, stored in own.normalisation.items():
        # A mean of zeros and a std of ones are how one says that the model normalises by itself.
        given, identity = getattr(settings, key), {"mean": 0, "std": 1}[key]
        if given and not (np.allclose(given, stored, atol=1e-3) or np.allclose(given, identity)):
            raise InputError(
                f"victim.checkpoint={settings.checkpoint} stores the {key} {list(stored)}, and victim.{key} gives "
                "another. Leave victim.mean and victim.std out."
            )
    preprocessing = replace(preprocessing, **own.normalisation)  # type: ignore[arg-type]
    if own.is_grey:  # One channel had one mean and one std.
        return replace(preprocessing, mean=(fmean(preprocessing.mean),) * 3, std=(fmean(preprocessing.std),) * 3)
    return preprocessing


def _check_name(name: str) -> None:
    if PLACED_NAME.fullmatch(name):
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
    """Make one request for weights that are not cached, since the download itself retries for a minute."""
    config = None if ":" in name else timm.get_pretrained_cfg(name)
    if config and config.hf_hub_id and not try_to_load_from_cache(config.hf_hub_id, "model.safetensors"):
        with suppress(HfHubHTTPError):  # The hub answered, and timm knows other file names to try.
            get_hf_file_metadata(hf_hub_url(config.hf_hub_id, "model.safetensors"))


def _classes(settings: TimmVictim, model: Any, recorded: Any) -> Classes:
    if model.num_classes < 2:
        raise InputError(f"{settings.name} has no classification head. Choose a classifier as victim.name.")
    known = None
    if recorded or (not settings.checkpoint and (recorded := model.pretrained_cfg.get("label_names"))):
        with suppress(InputError):  # A list that does not fit the outputs is about something else.
            known = Classes(aliases_from(recorded, model.num_classes)).with_wordnet_ids()
    subset = infer_imagenet_subset(model)
    if not settings.class_names:
        return known or (Classes.imagenet(subset) if subset else Classes.numbered(model.num_classes))
    given = Classes.from_file(settings.class_names, model.num_classes)
    known = known or (Classes.imagenet(subset) if subset and not settings.checkpoint else None)
    if known and (misplaced := given.misplaced_in(known)):
        raise InputError(
            f"victim.class_names lists {some_of(misplaced, 3)} in another order than the victim's weights record, "
            "which would ruin its clean accuracy and target the wrong class. Leave victim.class_names out."
        )
    return given.with_wordnet_ids()
