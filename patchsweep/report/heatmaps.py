"""Grids of success, with the trained range outlined."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from patchsweep.report.groups import location_groups
from patchsweep.report.job import Job
from patchsweep.report.plotting import Drawing, axis_title, new_figure, pages, was_trained
from patchsweep.report.sweep import Sweep, shortened
from patchsweep.report.tables import subject
from patchsweep.transforms.axes import AXES, LOCATION, ROTATION, SCALE, Axis

ROWS_PER_FIGURE, PANELS_PER_FIGURE, MOST_LABELLED_COLUMNS = 30, 6, 20
OUTLINE = "#E8112D"
OUTLINE_NOTE = "Red outline: inside the training range"


def axis_grids(sweep: Sweep, axis: Axis) -> Iterator[Drawing]:
    """Draw a grid for each test axis, with the jobs down and its values across."""
    rates = {job: job.rates(cells=axis.name).set_index(axis.column).value for job in sweep.finished}
    columns = axis.ordered(value for row in rates.values() for value in row.index)
    for name, jobs in pages(f"{axis.name}-grid", sweep.jobs if columns else [], ROWS_PER_FIGURE):
        values = np.array([rates[job].reindex(columns) if job.finished else [np.nan] * len(columns) for job in jobs])
        trained = [[job.finished and was_trained(axis, job, column) for column in columns] for job in jobs]
        figure = new_figure(1.5 + 0.36 * len(jobs))
        axes = figure.subplots()
        image = _draw(
            axes,
            values,
            np.array(trained),
            [axis.tick(c) for c in columns],
            [sweep.labels[j] for j in jobs],
            _bounds(jobs),
        )
        for row, job in enumerate(jobs):
            if not job.finished:
                axes.text((len(columns) - 1) / 2, row, f"job {job.name}: {job.state}", ha="center", va="center")
        note = f"\n{OUTLINE_NOTE}" if np.any(trained) else ""
        axes.set(xlabel=axis_title(axis, sweep) + note, ylabel=sweep.heading.replace(", ", ",\n"))
        figure.suptitle(f"Success by test {axis.name}: {subject(sweep)}")
        figure.colorbar(image, label="Success (%)", pad=0.02)
        yield Drawing(name, f"Success rate of each job at each test {axis.name}.", figure)


def joint_grids(sweep: Sweep) -> Iterator[Drawing]:
    """Draw one panel per job, and per location where all three axes vary."""
    titles = {job: "\n".join(f"{key} = {shortened(job.value(key))}" for key in sweep.keys) for job in sweep.finished}
    panels = [panel for job, title in titles.items() for panel in _panels(job, title)]
    for name, page in pages("joint-grid", panels, PANELS_PER_FIGURE):
        across = min(2, len(page))
        down = math.ceil(len(page) / across)
        figure = new_figure(0.5 + 2.3 * down)
        for number, (job, title, rates, x, y) in enumerate(page, 1):
            table = rates.pivot(index=y.column, columns=x.column, values="value").sort_index(ascending=False)
            trained = np.outer([was_trained(y, job, v) for v in table.index], [was_trained(x, job, v) for v in table])
            axes = figure.add_subplot(down, across, number)
            image = _draw(
                axes,
                table.to_numpy(),
                trained,
                list(map(x.tick, table)),
                list(map(y.tick, table.index)),
                _bounds([job]),
            )
            axes.set(xlabel=f"Test {x.name}", ylabel=f"Test {y.name}")
            axes.set_title(title, fontsize=8)
            axes.tick_params(axis="x", labelrotation=45 if across > 1 and len(table.columns) > 5 else 0)
        figure.suptitle(f"Success over the joint grid: {subject(sweep)}")
        figure.supxlabel(OUTLINE_NOTE, fontsize=8.5)
        figure.colorbar(image, ax=figure.axes, label="Success (%)", pad=0.02, aspect=20 * down)
        yield Drawing(name, "Success rate at each combination of test values.", figure)


def _panels(job: Job, title: str) -> Iterator[tuple[Job, str, pd.DataFrame, Axis, Axis]]:
    for x, y in combinations(AXES, 2):
        if not (rates := job.rates(cells=f"{x.name} × {y.name}")).empty:
            yield job, title, rates, x, y
    for location, rates in job.rates(cells="rotation × scale × location").groupby(LOCATION.column):
        yield job, f"{title}\ntested at {LOCATION.tick(str(location))}", rates, ROTATION, SCALE


def _bounds(jobs: Sequence[Job]) -> np.ndarray:
    return np.array([[job.finished and job.is_lower_bound()] for job in jobs])


def _draw(
    axes: Axes, values: np.ndarray, trained: np.ndarray, columns: Sequence[str], rows: Sequence[str], bounds: np.ndarray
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
            sign = "≥" * bool(np.broadcast_to(bounds, values.shape)[row, column])
            ink = "black" if value > 0.55 else "white"
            axes.text(column, row, sign + f"{100 * value:.0f}", ha="center", va="center", color=ink, fontsize=8)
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


def location_group_grids(sweep: Sweep) -> Iterator[Drawing]:
    """Draw Figure 8: jobs down and test locations across, for the top, middle and worst classes."""
    table = location_groups(sweep)
    if table.empty or table.group.nunique() < 3:
        return
    tested = [job for job in sweep.finished if job.name in set(table.job)]
    columns = LOCATION.ordered(table.test_location)
    for name, jobs in pages("location-groups", tested, ROWS_PER_FIGURE):
        figure = new_figure(1.5 + 0.4 * len(jobs))
        trained = np.array([[was_trained(LOCATION, job, column) for column in columns] for job in jobs])
        ticks = [LOCATION.tick(column).replace(" ", "\n") for column in columns]
        for axes, (group, rows) in zip(figure.subplots(1, 3), table.groupby("group", sort=False), strict=True):
            means = rows.pivot(index="job", columns="test_location", values="mean")
            means = means.reindex(index=[job.name for job in jobs], columns=columns)
            image = _draw(axes, means.to_numpy(), trained, ticks, [sweep.labels[job] for job in jobs], _bounds(jobs))
            axes.set(
                title=f"{str(group).capitalize()} {rows.classes.max()}", xlabel=LOCATION.title, ylabel=sweep.heading
            )
            axes.label_outer()
        figure.suptitle(f"Mean success by group of classes: {subject(sweep)}")
        figure.supxlabel("Red outline: tested where it was trained", fontsize=8.5)
        figure.colorbar(image, ax=figure.axes, label="Success (%)", pad=0.02)
        yield Drawing(name, "Classes are ranked by their mean over all these jobs and locations.", figure)


def key_grid(sweep: Sweep) -> Iterator[Drawing]:
    """Draw a sweep over two keys, such as patch files and victims, with one down and the other across."""
    if len(sweep.keys) != 2 or not sweep.finished:
        return
    jobs = {tuple(job.value(key) for key in sweep.keys): job for job in sweep.jobs}
    rows, columns = (list(dict.fromkeys(values)) for values in zip(*jobs, strict=True))
    if len(jobs) < len(sweep.jobs) or max(len(rows), len(columns)) > ROWS_PER_FIGURE:
        return
    values, bounds = np.full(shape := (len(rows), len(columns)), np.nan), np.zeros(shape, bool)
    for (row, column), job in jobs.items():
        if job.finished:
            place = rows.index(row), columns.index(column)
            values[place], bounds[place] = job.rates().value.item(), job.is_lower_bound()
    figure = new_figure(1.9 + 0.36 * len(rows))
    axes = figure.subplots()
    image = _draw(
        axes, values, np.zeros(values.shape, bool), [*map(shortened, columns)], [*map(shortened, rows)], bounds
    )
    axes.set(ylabel=sweep.keys[0], xlabel=sweep.keys[1])
    axes.tick_params(axis="x", labelrotation=30 if sum(map(len, columns)) > 60 else 0)
    figure.suptitle(f"Success when placed {sweep.base_cell}: {subject(sweep)}")
    figure.colorbar(image, label="Success (%)", pad=0.02)
    yield Drawing("sweep-grid", "Success rate by the two swept keys; grey marks a job with no result.", figure)
