"""Grids of success, with the trained range outlined."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from patchsweep.report.plotting import LOCATION, ROTATION, SCALE, Axis, Drawing, cell_rates, new_figure, pages
from patchsweep.report.sweep import Job, Sweep
from patchsweep.report.tables import subject

ROWS_PER_FIGURE, PANELS_PER_FIGURE, MOST_LABELLED_COLUMNS = 30, 6, 20
OUTLINE = "#E8112D"
OUTLINE_NOTE = "red outline: inside the training range"


def axis_grids(sweep: Sweep, axis: Axis) -> Iterator[Drawing]:
    """Jobs down, the values of one test axis across."""
    rates = {job: cell_rates(job, axis.name).set_index(axis.column).value for job in sweep.finished}
    columns = sorted({value for row in rates.values() for value in row.index})
    for name, jobs in pages(f"{axis.name}-grid", sweep.jobs if columns else [], ROWS_PER_FIGURE):
        values = np.array([rates[job].reindex(columns) if job.finished else [np.nan] * len(columns) for job in jobs])
        trained = [[job.finished and axis.was_trained(job, column) for column in columns] for job in jobs]
        figure = new_figure(1.5 + 0.36 * len(jobs))
        axes = figure.subplots()
        image = _draw(axes, values, np.array(trained), [axis.tick(c) for c in columns], [sweep.labels[j] for j in jobs])
        for row, job in enumerate(jobs):
            if not job.finished:
                axes.text((len(columns) - 1) / 2, row, f"job {job.name}: {job.state}", ha="center", va="center")
        axes.set(xlabel=f"{axis.title} ({OUTLINE_NOTE})", ylabel=sweep.heading.replace(", ", ",\n"))
        figure.suptitle(f"Success by test {axis.name}: {subject(sweep)}")
        figure.colorbar(image, label="Success (%)", pad=0.02)
        yield Drawing(name, f"Success rate of each job at each test {axis.name}.", figure)


def joint_grids(sweep: Sweep) -> Iterator[Drawing]:
    """One panel per job, and per location where all three axes vary."""
    panels = [panel for job in sweep.finished for panel in _panels(job, f"{sweep.heading} = {sweep.labels[job]}")]
    for name, page in pages("joint-grid", panels, PANELS_PER_FIGURE):
        across = min(2, len(page))
        down = math.ceil(len(page) / across)
        figure = new_figure(0.5 + 2.3 * down)
        for number, (job, title, rates, x, y) in enumerate(page, 1):
            table = rates.pivot(index=y.column, columns=x.column, values="value").sort_index(ascending=False)
            trained = np.outer([y.was_trained(job, v) for v in table.index], [x.was_trained(job, v) for v in table])
            axes = figure.add_subplot(down, across, number)
            image = _draw(axes, table.to_numpy(), trained, list(map(x.tick, table)), list(map(y.tick, table.index)))
            axes.set(xlabel=f"Test {x.name}", ylabel=f"Test {y.name}")
            axes.set_title(title, fontsize=8)
            axes.tick_params(axis="x", labelrotation=45 if across > 1 else 0)
        figure.suptitle(f"Success over the joint grid: {subject(sweep)}\n({OUTLINE_NOTE})")
        figure.colorbar(image, ax=figure.axes, label="Success (%)", pad=0.02, aspect=20 * down)
        yield Drawing(name, "Success rate at each combination of test values.", figure)


def _panels(job: Job, title: str) -> Iterator[tuple[Job, str, pd.DataFrame, Axis, Axis]]:
    for x, y in [(ROTATION, SCALE), (ROTATION, LOCATION), (SCALE, LOCATION)]:
        if not (rates := cell_rates(job, f"{x.name} × {y.name}")).empty:
            yield job, title, rates, x, y
    for location, rates in cell_rates(job, "rotation × scale × location").groupby(LOCATION.column):
        yield job, f"{title}\ntested at {LOCATION.tick(str(location))}", rates, ROTATION, SCALE


def _draw(
    axes: Axes, values: np.ndarray, trained: np.ndarray, columns: Sequence[str], rows: Sequence[str]
) -> AxesImage:
    colours = colormaps["viridis"].with_extremes(bad="#DDDDDD")
    image = axes.imshow(values * 100, cmap=colours, vmin=0, vmax=100, aspect="auto")
    every = math.ceil(len(columns) / 14)
    axes.set_xticks(range(0, len(columns), every), columns[::every])
    axes.set_yticks(range(len(rows)), rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(values):
        if len(columns) <= MOST_LABELLED_COLUMNS and not np.isnan(value):
            ink = "black" if value > 0.55 else "white"
            axes.text(column, row, f"{100 * value:.0f}", ha="center", va="center", color=ink, fontsize=8)
    _outline(axes, trained)
    return image


def _outline(axes: Axes, inside: np.ndarray) -> None:
    """Draw each cell edge that has the trained range on just one side."""
    padded = np.pad(inside, 1)
    edges = [[(c - 0.5, r - 0.5), (c - 0.5, r + 0.5)] for r, c in np.argwhere(np.diff(padded[1:-1], axis=1))]
    edges += [[(c - 0.5, r - 0.5), (c + 0.5, r - 0.5)] for r, c in np.argwhere(np.diff(padded[:, 1:-1], axis=0))]
    points = np.array([point for edge in edges for point in [*edge, (np.nan, np.nan)]]).reshape(-1, 2)
    halo = [patheffects.withStroke(linewidth=3, foreground="white")]
    axes.plot(*points.T, color=OUTLINE, linewidth=1.6, path_effects=halo, clip_on=False, scalex=False, scaley=False)
