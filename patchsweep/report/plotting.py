"""What the figures share: their style, the test axes, and their files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from patchsweep.report.job import Job
from patchsweep.report.sweep import Sweep
from patchsweep.transforms.axes import Axis

# The width of a journal's text block, in inches.
WIDTH = 7.0
STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "savefig.dpi": 300,
    # Labels hold users' text, in which $ is just a character.
    "text.parse_math": False,
    "text.usetex": False,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart; the markers serve print in grey.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
LOOKS = 2 * len(COLOURS)


@dataclass(frozen=True)
class Drawing:
    name: str
    caption: str
    figure: Figure
    shows_images: bool = False  # Such a figure holds users' photographs, and stays out of W&B.


def axis_title(axis: Axis, sweep: Sweep) -> str:
    return axis.title.format(scale_unit=" or ".join(dict.fromkeys(job.task.scale_unit for job in sweep.finished)))


def was_trained(axis: Axis, job: Job, value: float | str) -> bool:
    return (trained := job.description["training"]) is not None and axis.contains(trained[axis.name], value)


def look(number: int) -> dict[str, Any]:
    """Return the style of one of LOOKS lines. When the colours run out, they return dashed and with open markers."""
    is_open, place = divmod(number % LOOKS, len(COLOURS))
    variant = {"linestyle": "--", "markerfacecolor": "white"} if is_open else {}
    return {"color": COLOURS[place], "marker": MARKERS[place]} | variant


def running_mean(values: pd.Series) -> pd.Series:
    """Smooth a curve over 5% of its steps."""
    return values.rolling(max(1, len(values) // 20), center=True, min_periods=1).mean()


def pages[T](name: str, items: Sequence[T], most: int) -> list[tuple[str, Sequence[T]]]:
    """Split items over as many figures as they need, named `name`, `name-2` and so on."""
    starts = range(0, len(items), most)
    return [(f"{name}-{n}" if n > 1 else name, items[start : start + most]) for n, start in enumerate(starts, 1)]


def new_figure(height: float, width: float = WIDTH) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")
