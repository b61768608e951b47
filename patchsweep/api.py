"""The Python API. docs/python.md describes it."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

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
