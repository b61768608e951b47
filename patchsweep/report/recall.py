"""A detector's recall by the size of the patch and of the object."""

from collections.abc import Iterator

import pandas as pd

from patchsweep.metrics.annotated import SIZES
from patchsweep.report.job import Job
from patchsweep.report.plotting import COLOURS, MARKERS, Drawing, new_figure, pages
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import subject


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    tested = [job for job in sweep.finished if not job.rates("recall", cells="scale").empty]
    for name, jobs in pages("recall", tested, len(COLOURS)):
        figure = new_figure(2.8)
        panels = figure.subplots(1, 1 + len(SIZES), sharey=True)
        for axes, size in zip(panels, ["all", *SIZES], strict=True):
            metric = "recall" if size == "all" else f"recall_{size}"
            for job, colour, marker in zip(jobs, COLOURS, MARKERS, strict=False):
                rows = _by_scale(job, metric)
                axes.plot(
                    rows.test_scale, 100 * rows.value, color=colour, marker=marker, ms=3.5, label=sweep.labels[job]
                )
                axes.fill_between(rows.test_scale, 100 * rows.low, 100 * rows.high, color=colour, alpha=0.13, lw=0)
            count = jobs[0].rates(metric).n.sum()
            axes.set(title=size.capitalize() + f" ({count})" * bool(count), ylim=(-2, 102))
            axes.grid(axis="y", alpha=0.25)
        figure.supxlabel("Patch side over the box's diagonal", fontsize="medium")
        figure.suptitle(f"Recall by object size: {subject(sweep)}")
        panels[0].set_ylabel("Recall (%)")
        labels = [str(line.get_label()) for line in panels[-1].lines]
        if len(jobs) > 1:
            panels[-1].legend(panels[-1].lines, labels, title=sweep.heading, loc="upper left", bbox_to_anchor=(1.01, 1))
        caption = (
            "Recall of the annotated objects by patch size, with 95% bands and their number. At 0 they have no patch."
        )
        yield Drawing(name, caption, figure)


def _by_scale(job: Job, metric: str) -> pd.DataFrame:
    """Return the grid's cells, with the clean images at 0, and the as-in-training cell if it has one scale."""
    rows, ranges = (
        [job.rates(f"clean_{metric}", "trained").assign(test_scale=0.0), job.rates(metric, cells="scale")],
        job.settings["transform"],
    )
    if ranges["scale_min"] == ranges["scale_max"]:
        rows.append(job.rates(metric).assign(test_scale=ranges["scale_min"]))
    return pd.concat(rows).drop_duplicates("test_scale").sort_values("test_scale")
