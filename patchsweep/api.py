"""The Python API. docs/python.md describes it."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor, nn

    from patchsweep.defenses.saliuitl.guard import SaliuitlGuard
    from patchsweep.geometry.patch import Patch

# The imports wait for a call, because `patchsweep --help` passes through this module.


def load_patch(path: str | PathLike[str]) -> "Patch":
    """Read a patch image, RGB or RGBA. Its `apply` pastes it on images, and needs no model."""
    from patchsweep.geometry.patch import Patch

    return Patch.load(Path(path).expanduser())


def read_sweep(*folders: str | PathLike[str], pooled: bool = False) -> "pd.DataFrame":
    """The rows of summary.csv, or of pooled.csv, computed from the records of one or several runs or sweeps."""
    from patchsweep.report.frame import sweep_frame

    return sweep_frame([Path(folder).expanduser() for folder in folders], pooled=pooled)


def load_defense(path: str | PathLike[str], model: "nn.Module | None" = None) -> "SaliuitlGuard":
    """Read a saved defense, to be called on batches. Without `model`, the victim that it names is loaded."""
    from patchsweep.defenses.saliuitl.standalone import load

    return load(Path(path).expanduser(), model)


def fit_defense(
    model: "nn.Module",
    images: str | PathLike[str],
    *,
    input_size: int | Sequence[int],
    mean: Sequence[float],
    std: Sequence[float],
    crop_pct: float = 0.875,
    interpolation: str = "bilinear",
    seed: int = 0,
    store: str | PathLike[str] = "outputs/store",
    **settings: Any,
) -> "SaliuitlGuard":
    """Fit Saliuitl to a classifier of normalised images, on a folder of clean ones. `settings` are `defense` keys."""
    from patchsweep.defenses.saliuitl.standalone import fit
    from patchsweep.victims.preprocessing import InputSettings

    inputs = {"input_size": input_size, "mean": mean, "std": std, "crop_pct": crop_pct, "interpolation": interpolation}
    preprocessing = InputSettings.parse(inputs).over({"crop_mode": "center"})
    return fit(model, Path(images).expanduser(), preprocessing, seed, Path(store).expanduser(), settings)


def ensemble_attributes(
    feature_maps: "Tensor", thresholds: int = 20, *, eps: float = 1, min_samples: int = 4
) -> "Tensor":
    """Saliuitl's raw (N, 4, thresholds) attributes of (N, H, W) maps.

    They are, in order: active cells, clusters, and the mean and the deviation of the clusters' mean distances.
    """
    from patchsweep.defenses.saliuitl.standalone import raw_attributes

    return raw_attributes(feature_maps, thresholds=thresholds, eps=eps, min_samples=min_samples)
