"""Saliuitl outside a sweep, for the Python API."""

import copy
import warnings
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from patchsweep.attacks.base import Workbench
from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.folder import FolderData
from patchsweep.defenses.saliuitl.defense import Saliuitl
from patchsweep.defenses.saliuitl.detector import load_saved
from patchsweep.defenses.saliuitl.ensemble import Clustering, Thresholds, attribute_curves
from patchsweep.defenses.saliuitl.guard import SaliuitlGuard
from patchsweep.defenses.saliuitl.recovery import Recovery
from patchsweep.errors import InputError
from patchsweep.files import make_folder
from patchsweep.geometry.ranges import Support
from patchsweep.hashing import digest
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier, Preprocessing
from patchsweep.victims.timm_victim import TimmVictim


class _Attributes(Clustering):
    thresholds: Thresholds


def raw_attributes(feature_maps: Tensor, **settings: float) -> Tensor:
    maps, parsed = torch.as_tensor(feature_maps), _Attributes.parse(settings)
    if maps.ndim != 3 or 0 in maps.shape[1:]:
        raise InputError(f"feature_maps must have the shape (N, H, W), not {tuple(maps.shape)}. Sum over the channels.")
    curves = attribute_curves(maps.detach().to("cpu", torch.float64).contiguous().numpy(), parsed.thresholds, parsed)
    return torch.from_numpy(curves)


def load(path: Path, model: nn.Module | None) -> SaliuitlGuard:
    detector = load_saved(path)
    about = detector.about
    if model is not None:
        victim = _wrapped(model, Preprocessing.of(about["preprocessing"]))
    elif about["source"]:
        victim = TimmVictim.parse(about["source"] | {"class_names": None}).load()
    else:
        raise InputError(f"{path} was fitted for a model from Python ({about['victim']}). Pass it as model=.")
    tap = detector.tap_for(victim, None, detector.ensemble)
    return SaliuitlGuard(tap, detector, about["false_alarm_rate"], Recovery.parse(about["recovery"]))


def fit(
    model: nn.Module, images: Path, preprocessing: Preprocessing, seed: int, store: Path, settings: Mapping[str, Any]
) -> SaliuitlGuard:
    defense = Saliuitl.parse(_defaults("defense/saliuitl", settings))
    # Nothing is tested here, so the share that a sweep would test on helps to set the threshold.
    data = FolderData.parse(
        _defaults("data/folder", {"root": str(images), "test_fraction": 0, "validation_fraction": 0.3})
    )
    victim = _wrapped(model, preprocessing)
    # An edit to the user's forward shows in neither the layers nor the weights. Other rounding at worst refits.
    victim.fingerprint = digest(victim.fingerprint, victim.response().half().tolist())
    splits, trainer = (
        data.clean_images(seed, victim.image_size),
        TrainerSettings.parse(_defaults("trainer/default", {})),
    )
    bench = Workbench(victim, splits.train, Support((0, 0), (1, 1)), seed, store, trainer, splits.validation)
    defense.check(bench)
    make_folder(store, "store")
    guard = defense.guard(bench)
    for warning in guard.review():
        warnings.warn(warning, stacklevel=3)
    return guard


def _defaults(option: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    shipped = OmegaConf.create((files("patchsweep.conf") / f"{option}.yaml").read_text(encoding="utf-8"))
    merged: Any = OmegaConf.to_container(OmegaConf.merge(shipped, changes))
    merged.pop("_target_", None)
    return merged


def _wrapped(model: nn.Module, preprocessing: Preprocessing) -> Classifier:
    """A copy, because a victim is frozen and the user's model must stay as it is."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError("model must be a torch.nn.Module and not TorchScript, whose layers cannot be listened to.")
    return Classifier(type(model).__name__, copy.deepcopy(model).cpu().float(), preprocessing, Classes([]))
