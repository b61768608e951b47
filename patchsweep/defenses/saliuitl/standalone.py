"""Saliuitl outside a sweep, for the Python API."""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from patchsweep import layout
from patchsweep.attacks.base import Workbench
from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.folder import FolderData
from patchsweep.defenses.saliuitl.defense import Saliuitl
from patchsweep.defenses.saliuitl.detector import load_saved
from patchsweep.defenses.saliuitl.ensemble import Clustering, Thresholds, attribute_curves
from patchsweep.defenses.saliuitl.guard import SaliuitlGuard
from patchsweep.defenses.saliuitl.recovery import Recovery
from patchsweep.devices import float32_arithmetic
from patchsweep.errors import InputError
from patchsweep.files import make_folder, read_json
from patchsweep.geometry.ranges import Support
from patchsweep.schema import shipped
from patchsweep.victims.base import Victim
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.darknet.source import DarknetVictim
from patchsweep.victims.detr import DetrVictim
from patchsweep.victims.object_detector import Decision, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing
from patchsweep.victims.timm_victim import TimmVictim


class _Attributes(Clustering):
    thresholds: Thresholds


def raw_attributes(feature_maps: Tensor, **settings: float) -> Tensor:
    maps, parsed = torch.as_tensor(feature_maps), _Attributes.parse(settings)
    if maps.ndim != 3 or 0 in maps.shape[1:]:
        raise InputError(f"feature_maps must have the shape (N, H, W), not {tuple(maps.shape)}. Sum over the channels.")
    curves = attribute_curves(maps.detach().to("cpu", torch.float64).contiguous().numpy(), parsed.thresholds, parsed)
    return torch.from_numpy(curves)


@float32_arithmetic()
def load(path: Path, model: nn.Module | None) -> SaliuitlGuard:
    detector = load_saved(path)
    about = detector.about
    if model is not None:
        victim = _wrapped(model, Preprocessing.of(about["preprocessing"]), about.get("decision"))
    elif about["source"]:
        victim = _from_source(**_located(path, about))
    else:
        raise InputError(f"{path} was fitted for a model from Python ({about['victim']}). Pass it as model=.")
    tap = detector.tap_for(victim, None, detector.ensemble)
    return SaliuitlGuard(tap, detector, about["false_alarm_rate"], Recovery.parse(about["recovery"]))


# The caller may be in the middle of inference.
@torch.inference_mode(False)
@torch.enable_grad()
@float32_arithmetic()
def fit(
    model: nn.Module, images: Path, preprocessing: Preprocessing, seed: int, store: Path, settings: Mapping[str, Any]
) -> SaliuitlGuard:
    defense = Saliuitl.parse(shipped("defense/saliuitl", settings))
    # Nothing is tested here, so the share that a sweep would test on helps to set the threshold.
    data = FolderData.parse(
        shipped("data/folder", {"root": str(images), "test_fraction": 0, "validation_fraction": 0.3})
    )
    victim = _wrapped(model, preprocessing)
    victim.add_response_to_fingerprint()
    splits, trainer = (
        data.clean_images(seed, victim.image_size),
        TrainerSettings.parse(shipped("trainer/default")),
    )
    bench = Workbench(victim, splits.train, Support((0, 0), (1, 1)), seed, store, trainer, splits.validation)
    defense.check(bench)
    make_folder(store, "store")
    guard = defense.guard(bench)
    for warning in guard.review():
        warnings.warn(warning, stacklevel=6)
    return guard


def _located(path: Path, about: dict[str, Any]) -> dict[str, Any]:
    """Return the victim's settings with the paths of its files: where they lay when it was saved, or else beside it."""
    note = path.with_name(layout.victim_note(path.name))
    noted = read_json(note) if note.is_file() else {}
    source = dict(about["source"])
    local = noted["source"] if noted.get("weights") == about["weights"] else source
    for key in ("checkpoint", "cfg"):
        if source.get(key):
            places = [Path(local[key])] * Path(local[key]).is_absolute() + [path.with_name(Path(source[key]).name)]
            if (found := next(filter(Path.exists, places), None)) is None:
                raise InputError(f"{path} needs its victim's {places[-1].name}. Put that beside it, or pass model=.")
            source[key] = found
    if "name" in source:
        beside = path.with_name(Path(source["name"]).name)
        source["name"] = str(beside) if source.get("kind") == "detr" and beside.is_dir() else local["name"]
    return source


def _from_source(kind: str = "timm", **settings: Any) -> Victim:
    """A closed list, because a file must not be able to name code to run."""
    if kind == "detr":
        return DetrVictim.parse(settings).load()
    return (DarknetVictim if kind == "darknet" else TimmVictim).parse(settings | {"class_names": None}).load()


def _wrapped(model: nn.Module, preprocessing: Preprocessing, decision: dict[str, float] | None = None) -> Victim:
    """A copy, because a victim is frozen and the user's model must stay as it is."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError("model must be a torch.nn.Module and not TorchScript, whose layers cannot be listened to.")
    parts = (type(model).__name__, copy.deepcopy(model).cpu().float(), preprocessing, Classes([]))
    return ObjectDetector(*parts, Decision.parse(decision)) if decision else Classifier(*parts)
