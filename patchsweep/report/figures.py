"""Which figures a sweep gets, in the page's order."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from patchsweep.report import cost, curves, defense_figures, heatmaps, recall, stages, stealth, tradeoff, transparency
from patchsweep.report.plotting import STYLE, Drawing
from patchsweep.report.sweep import Sweep
from patchsweep.runtime.files import replacing
from patchsweep.transforms.axes import AXES


@dataclass(frozen=True)
class SavedFigure:
    path: Path
    caption: str
    shows_images: bool


def save_figures(sweep: Sweep, folder: Path) -> list[SavedFigure]:
    saved = []
    with matplotlib.rc_context(STYLE):
        for drawing in _drawings(sweep):
            if sweep.bounds_note and not drawing.shows_images:
                _add_note(drawing.figure, sweep.bounds_note)
            saved.append(SavedFigure(folder / f"{drawing.name}.png", drawing.caption, drawing.shows_images))
            with replacing(saved[-1].path) as partial:
                drawing.figure.savefig(partial, bbox_inches="tight")
    return saved


def _add_note(figure: Figure, note: str) -> None:
    # The layout is fixed first, since a legend would follow the figure's lower edge down onto the note.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for legend in figure.legends:
        legend.set_bbox_to_anchor((0, 0, 1, 1), figure.transFigure)
    figure.text(0, 0, textwrap.fill(note, 130), va="top", fontsize=7.5)


def grids(sweep: Sweep) -> Iterator[Drawing]:
    for axis in AXES:
        yield from heatmaps.axis_grids(sweep, axis)
    yield from heatmaps.joint_grids(sweep)


def _drawings(sweep: Sweep) -> Iterator[Drawing]:
    yield from stealth.drawings(sweep)
    yield from grids(sweep)
    yield from recall.drawings(sweep)
    yield from tradeoff.drawings(sweep)
    yield from cost.drawings(sweep)
    yield from defense_figures.drawings(sweep)
    yield from stages.drawings(sweep)
    yield from heatmaps.location_group_grids(sweep)
    yield from transparency.drawings(sweep)
    yield from heatmaps.key_grid(sweep)
    for axis in (axis for axis in AXES if not axis.choices):
        yield from curves.axis_curves(sweep, axis)
    yield from curves.as_trained(sweep)
    yield from curves.training_curves(sweep)
    yield from defense_figures.detector_training(sweep)
