"""The Python API. docs/python.md describes it."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchsweep.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor, nn

    from patchsweep.api.result import Result
    from patchsweep.defenses.base import DefendedModel
    from patchsweep.transforms.patch import Patch

# The imports wait for a call, because `patchsweep --help` passes through this module.


def evaluate(
    model: nn.Module | str,
    images: Any,
    attack: Any = None,
    defense: Any = "none",
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Attack a model with patches, behind each defense, and return the rates with their intervals.

    Args:
        model: A timm model's name, or a module from images in [0, 1] to logits. A module is copied, not changed.
        images: A folder, a Dataset, an (N, 3, H, W) tensor, a list of images, or a pair of images and labels. They
            are split, so that no test image has been trained on.
        attack: A name, an `Attack`, or a list of them. The default is "eot", and on a detector "hiding".
        defense: A name, a `Defense`, a fitted one, a function from images to images, or a list of them.
        settings: The command line's dotted keys, as in {"test.images": 64}. Nothing stays on disk unless "store"
            names a folder, in which case a second call computes only what is new.
    """
    from patchsweep.api import calls

    return calls.evaluate(model, images, attack, defense, settings or {})


def fit_defense(
    model: nn.Module | str,
    images: Any,
    *,
    defense: Any = "saliuitl",
    input_size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    crop_pct: float | None = None,
    interpolation: str | None = None,
    seed: int = 0,
    store: str | PathLike[str] = "outputs/store",
    settings: Mapping[str, Any] | None = None,
    **keys: Any,
) -> DefendedModel:
    """Fit a defense to a model on clean images, and return the defended model. `keys` are the defense's own."""
    from patchsweep.api import calls

    inputs = {"input_size": input_size, "mean": mean, "std": std, "crop_pct": crop_pct, "interpolation": interpolation}
    victim = {key: value for key, value in inputs.items() if value is not None}
    given = {"victim": victim, "defense": keys, "seed": seed, "store": store}
    return calls.fit_defense(model, images, defense, calls.flattened(given) | dict(settings or {}))


def load_defense(path: str | PathLike[str], model: nn.Module | None = None, defense: Any = None) -> DefendedModel:
    """Read a saved defense. Without `model`, the victim that it names is loaded. Your own defense needs `defense`."""
    from patchsweep.api import calls

    return calls.load_defense(Path(path).expanduser(), model, defense)


def load_patch(path: str | PathLike[str]) -> Patch:
    """Read a patch image, RGB or RGBA. Its `apply` pastes it on images, and needs no model."""
    from patchsweep.transforms.patch import Patch

    return Patch.load(Path(path).expanduser())


def read_sweep(*folders: str | PathLike[str], pooled: bool = False) -> pd.DataFrame:
    """Return the rows of summary.csv, or of pooled.csv, computed from the records of one or several runs or sweeps."""
    from patchsweep.report.frame import sweep_frame
    from patchsweep.report.sweep import read_sweeps

    if not folders:
        raise InputError("Give the folder of at least one run or sweep.")
    return sweep_frame(read_sweeps([Path(folder).expanduser() for folder in folders]), pooled=pooled)


def ensemble_attributes(feature_maps: Tensor, thresholds: int = 20, *, eps: float = 1, min_samples: int = 4) -> Tensor:
    """Return Saliuitl's raw (N, 4, thresholds) attributes of (N, H, W) maps.

    They are, in order: active cells, clusters, and the mean and the deviation of the clusters' mean distances.
    """
    from patchsweep.defenses.saliuitl.defense import Saliuitl

    return Saliuitl.attributes_of(feature_maps, thresholds=thresholds, eps=eps, min_samples=min_samples)
