"""A torch.nn.Module that the user gives, as a victim."""

import copy
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import InstanceOf
from torch import nn

from patchsweep.errors import InputError, first_line
from patchsweep.schema import UserPath
from patchsweep.victims.base import Victim, VictimSource
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.object_detector import BoxThresholds, ObjectDetector
from patchsweep.victims.preprocessing import InputSettings, Preprocessing

# Images that have another size than victim.input_size are resized and cropped as torchvision's ImageNet models expect.
UNNORMALISED = {
    "mean": (0, 0, 0),
    "std": (1, 1, 1),
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "crop_mode": "center",
}
IMAGENET_CLASSES = 1000


class OwnClassifier(VictimSource, InputSettings):
    class_names: tuple[str, ...] | UserPath | None

    def wrap(self, module: nn.Module, name: str | None = None) -> Classifier:
        victim = victim_from(module, self.over(UNNORMALISED), None, self.class_names, name)
        if not any("toaster" in names for names in victim.classes.aliases):
            victim.default_target = victim.classes.names[0]
        if self.mean is None and any(getattr(module, "pretrained_cfg", {}).get("mean", ())):
            mean, std = (list(module.pretrained_cfg[key]) for key in ("mean", "std"))  # type: ignore[index]
            victim.warnings.append(
                f"The model got images in [0, 1], and timm says that it expects victim.mean={mean} victim.std={std}."
            )
        return victim


class ModuleVictim(OwnClassifier):
    module: InstanceOf[nn.Module]

    def load(self) -> Classifier:
        return self.wrap(self.module)


def victim_from(
    model: nn.Module,
    preprocessing: Preprocessing,
    thresholds: BoxThresholds | None = None,
    class_names: Path | Sequence[str] | None = None,
    name: str | None = None,
) -> Any:
    """Return a classifier, or with `thresholds` a detector. It holds a copy, so the user's model stays as it is."""
    model = _private_copy(model)
    parts = (name or type(model).__name__, model, preprocessing, Classes([]))
    victim = ObjectDetector(*parts, thresholds) if thresholds else Classifier(*parts)
    victim.classes = usual_classes(victim, class_names)
    victim.add_response_to_fingerprint()
    return victim


def usual_classes(victim: Victim, class_names: Path | Sequence[str] | None) -> Classes:
    """Return the given names or, for a model that has none of its own, ImageNet's or none."""
    count = victim.class_count()
    if isinstance(class_names, Path):
        return Classes.from_file(class_names, count)
    if class_names:
        if len(class_names) != count:
            raise InputError(f"victim.class_names has {len(class_names)} names, and the model has {count} outputs.")
        return Classes([[one] for one in class_names])
    is_imagenet = count == IMAGENET_CLASSES and isinstance(victim, Classifier)
    return Classes.imagenet("imagenet-1k") if is_imagenet else Classes.numbered(count)


def _private_copy(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    model = getattr(model, "_orig_mod", model)  # That is where torch.compile keeps the module.
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
        raise InputError("The model is on the meta device, so it has no weights. Load them first.")
    try:
        return copy.deepcopy(model).cpu().float()
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The model cannot be copied ({first_line(error)}), and yours is never changed. Give one that "
            "copy.deepcopy takes, with no open file, lock or stored activation."
        ) from error
