"""A detector's recall by the size of the patch and of the object."""

from collections.abc import Iterator

import pandas as pd

from patchsweep.metrics.annotated import SIZES
from patchsweep.report.plotting import COLOURS, MARKERS, Drawing, new_figure, pages
from patchsweep.report.sweep import Sweep


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    tested = [job for job in sweep.finished if not job.rates("recall", cells="scale").empty]
    for name, jobs in pages("recall", tested, len(COLOURS)):
        figure = new_figure(2.8)
        panels = figure.subplots(1, len(SIZES), sharey=True)
        for axes, size in zip(panels, SIZES, strict=True):
            for job, colour, marker in zip(jobs, COLOURS, MARKERS, strict=False):
                clean = job.rates(f"clean_recall_{size}", "trained").assign(test_scale=0.0)
                rows = pd.concat([clean, job.rates(f"recall_{size}", cells="scale")]).sort_values("test_scale")
                axes.plot(rows.test_scale, 100 * rows.value, color=colour, marker=marker, label=sweep.labels[job])
                axes.fill_between(rows.test_scale, 100 * rows.low, 100 * rows.high, color=colour, alpha=0.13, lw=0)
            axes.set(title=f"{size.capitalize()} objects", xlabel="Patch side / box diagonal", ylim=(-2, 102))
            axes.grid(axis="y", alpha=0.25)
        panels[0].set_ylabel("Recall (%)")
        labels = [str(line.get_label()) for line in panels[-1].lines]
        panels[-1].legend(panels[-1].lines, labels, title=sweep.heading, loc="upper left", bbox_to_anchor=(1.01, 1))
        caption = "Recall of the annotated objects by patch size, with 95% bands. At 0 they have no patch."
        yield Drawing(name, caption, figure)
