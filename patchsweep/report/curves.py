"""Rates with their intervals, and training curves."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from patchsweep.report.plotting import (
    COLOURS,
    MARKERS,
    Drawing,
    axis_title,
    new_figure,
    pages,
    running_mean,
)
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import subject
from patchsweep.transforms.axes import Axis

CONTROL_LINES: dict[str, Any] = {"grey": ":", "noise": "--"}
KINDS = {kind: place for place, kind in enumerate(["trained", "aware", "worst"])}
ROWS_PER_FIGURE = 20


def axis_curves(sweep: Sweep, axis: Axis) -> Iterator[Drawing]:
    tested = [job for job in sweep.finished if not job.rates(cells=axis.name).empty]
    for name, jobs in pages(f"{axis.name}-curves", tested, len(COLOURS)):
        figure = new_figure(3.1)
        axes = figure.subplots()
        for job, colour, marker in zip(jobs, COLOURS, MARKERS, strict=False):
            rates = job.rates(cells=axis.name).sort_values(axis.column)
            x = rates[axis.column]
            axes.plot(x, 100 * rates.value, color=colour, marker=marker, markersize=3.5, label=sweep.labels[job])
            axes.fill_between(x, 100 * rates.low, 100 * rates.high, color=colour, alpha=0.13, linewidth=0)
            for control, line in CONTROL_LINES.items():
                rates = job.rates(patch=control, cells=axis.name).sort_values(axis.column)
                axes.plot(rates[axis.column], 100 * rates.value, color=colour, linestyle=line, linewidth=0.8)
        if axis.period and len(x) <= 14:
            axes.set_xticks(x, [axis.tick(value) for value in x])
        axes.set(xlabel=axis_title(axis, sweep), ylabel="Success (%)", ylim=(-2, 102))
        axes.grid(axis="y", alpha=0.25)
        figure.suptitle(f"Success by test {axis.name}, with 95% bands: {subject(sweep)}")
        keys = [Line2D([], [], color="grey", linestyle=s, label=f"{c} control") for c, s in CONTROL_LINES.items()]
        _legend(axes, sweep.heading, [line for line in axes.lines if line.get_marker() in MARKERS] + keys)
        yield Drawing(name, f"Success rate by test {axis.name}, with 95% intervals and the controls.", figure)


def as_trained(sweep: Sweep) -> Iterator[Drawing]:
    kinds = sorted({kind for job in sweep.finished for kind in job.pooled.patch}, key=lambda k: (KINDS.get(k, 9), k))
    for name, jobs in pages("as-trained", sweep.jobs if kinds else [], ROWS_PER_FIGURE):
        figure = new_figure(1.3 + 0.14 * max(3, len(kinds)) * len(jobs))
        axes = figure.subplots()
        keys = []
        for slot, (kind, colour, marker) in enumerate(zip(kinds, COLOURS, MARKERS, strict=False)):
            keys.append(Line2D([], [], color=colour, marker=marker, markersize=4, label=kind))
            for row, job in enumerate(jobs):
                for rate in job.rates(patch=kind).itertuples() if job.finished else []:
                    y = row + 0.6 / max(3, len(kinds)) * (slot - (len(kinds) - 1) / 2)
                    axes.plot([100 * rate.low, 100 * rate.high], [y, y], color=colour)
                    axes.plot(100 * rate.value, y, color=colour, marker=marker, markersize=4)
        labels = [sweep.labels[job] + ("" if job.finished else f" ({job.state})") for job in jobs]
        axes.set_yticks(range(len(jobs)), labels)
        axes.set(xlabel="Success (%), with 95% interval", xlim=(-2, 102), ylim=(len(jobs) - 0.5, -0.5))
        axes.set_ylabel(sweep.heading.replace(", ", ",\n"))
        axes.grid(axis="x", alpha=0.25)
        figure.suptitle(f"Success when placed {sweep.base_cell}: {subject(sweep)}")
        _legend(axes, "patch", keys)
        yield Drawing(name, "Each attack beside its controls.", figure)


def training_curves(sweep: Sweep) -> Iterator[Drawing]:
    histories = [(job, job.history) for job in sweep.finished if job.history is not None]
    for name, page in pages("training", histories, len(COLOURS)):
        figure = new_figure(2.6)
        axes = figure.subplots()
        for (job, history), colour in zip(page, COLOURS, strict=False):
            for kind, rows in history.groupby("patch", sort=False):
                style: dict[str, Any] = {"label": sweep.labels[job]} if kind == "trained" else {"linestyle": "--"}
                axes.plot(running_mean(rows.groupby("step").loss.mean()), color=colour, **style)
        axes.set(xlabel="Step", ylabel="Loss", ylim=(0, None))
        figure.suptitle("Training loss (running mean over 5% of the steps)")
        _legend(axes, sweep.heading, [line for line in axes.lines if line.get_linestyle() == "-"])
        caption = "The patches' loss, dashed for aware ones. With attack.steps=auto, it jumps as each round starts."
        yield Drawing(name, caption, figure)


def _legend(axes: Axes, title: str, lines: list[Line2D]) -> None:
    labels = [str(line.get_label()) for line in lines]
    axes.legend(lines, labels, title=title.replace(", ", ",\n"), loc="upper left", bbox_to_anchor=(1.01, 1))
