"""What a defense recovers across the test grid, and as patches fade."""

from collections.abc import Iterator, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from patchsweep.report.job import Job
from patchsweep.report.plotting import COLOURS, MARKERS, Drawing, new_figure, pages
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import subject
from patchsweep.report.transparency import KINDS
from patchsweep.transforms.axes import AXES, Axis

PANELS = {
    "effective_attack_rate": "Effective, undefended (%)",
    "detection_rate": "Attacks flagged (%)",
    "recovery_rate": "Effective attacks recovered (%)",
}


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    for axis in AXES:
        yield from _across(sweep, axis)
    yield from _by_obtrusiveness(sweep)


def _across(sweep: Sweep, axis: Axis) -> Iterator[Drawing]:
    tested = [job for job in sweep.defended if not job.rates(cells=axis.name).empty]
    for name, jobs in pages(f"{axis.name}-defense", tested, len(COLOURS)):
        figure = new_figure(3.1)
        values = axis.ordered(value for job in jobs for value in job.rates(cells=axis.name)[axis.column])
        x = [axis.tick(value).replace(" ", "\n") for value in values] if axis.choices else values
        for axes, metric in _panels(figure, f"Test {axis.name}"):
            for job, colour, marker in zip(jobs, COLOURS, MARKERS, strict=False):
                rates = job.rates(metric, "trained", axis.name).set_index(axis.column).reindex(values)
                axes.plot(x, 100 * rates.value, color=colour, marker=marker, markersize=3)
                axes.fill_between(x, 100 * rates.low, 100 * rates.high, color=colour, alpha=0.13, linewidth=0)
        _finish(figure, sweep, jobs, f"The defense by test {axis.name}, with 95% bands: {subject(sweep)}")
        yield Drawing(name, "Recovery has a gap where no attack was effective.", figure)


def _by_obtrusiveness(sweep: Sweep) -> Iterator[Drawing]:
    """Draw a figure for each set of jobs that differ in nothing but their opacity."""
    others = [key for key in sweep.keys if key != "attack.obtrusiveness"]
    series: dict[str, list[Job]] = {}
    for job in sweep.defended:
        if job.is_translucent:
            series.setdefault(", ".join(f"{key} = {job.value(key)}" for key in others), []).append(job)
    for name, [(title, jobs)] in pages("obtrusiveness-defense", list(series.items()), 1):
        figure = new_figure(3.1)
        for axes, metric in _panels(figure, "Obtrusiveness"):
            for kind, (_, colour, marker) in KINDS.items():
                parts = [job.rates(metric, kind).assign(x=job.obtrusiveness) for job in jobs]
                rates = pd.concat(parts).sort_values("x")
                axes.plot(rates.x, 100 * rates.value, color=colour, marker=marker, markersize=3.5)
                axes.vlines(rates.x, 100 * rates.low, 100 * rates.high, color=colour, linewidth=1, alpha=0.5)
            axes.set_xlim(left=0)
        keys = [Line2D([], [], color=colour, marker=marker, label=label) for label, colour, marker in KINDS.values()]
        figure.legend(handles=keys, title=title, loc="outside lower center", ncols=2)
        figure.suptitle(f"The defense against translucent patches, with 95% intervals: {subject(sweep)}")
        yield Drawing(name, "Each opaque control covers as much of the image in total as its patch.", figure)


def detector_training(sweep: Sweep) -> Iterator[Drawing]:
    """Draw the detectors' training curves. Jobs that share a detector share a line."""
    distinct = {job.epochs.to_json(): job for job in reversed(sweep.defended) if job.epochs is not None}
    for name, jobs in pages("detector-training", list(distinct.values())[::-1], len(COLOURS)):
        figure = new_figure(2.6)
        axes = figure.subplots()
        for job, colour, marker in zip(jobs, COLOURS, MARKERS, strict=False):
            axes.plot("epoch", "validation_loss", data=job.epochs, color=colour, marker=marker, markersize=2.5)
            axes.plot("epoch", "train_loss", data=job.epochs, color=colour, linestyle=":")
        axes.set(xlabel="Epoch", ylabel="Cross-entropy", ylim=(0, None))
        _finish(figure, sweep, jobs, "The detector's loss on validation (solid) and training images (dotted)")
        yield Drawing(name, "The epoch with the lowest validation loss is kept.", figure)


def _panels(figure: Figure, xlabel: str) -> Iterator[tuple[Axes, str]]:
    for axes, (metric, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS.items(), strict=True):
        axes.set(xlabel=xlabel, ylim=(-3, 103))
        axes.set_title(title, fontsize=8.5)
        axes.grid(axis="y", alpha=0.25)
        yield axes, metric


def _finish(figure: Figure, sweep: Sweep, jobs: Sequence[Job], title: str) -> None:
    keys = [Line2D([], [], color=colour, marker=marker) for colour, marker in zip(COLOURS, MARKERS, strict=True)]
    labels = [sweep.labels[job] for job in jobs]
    figure.legend(keys[: len(jobs)], labels, title=sweep.heading, loc="outside lower center", ncols=4)
    figure.suptitle(title)
