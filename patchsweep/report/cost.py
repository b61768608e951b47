"""What each defense costs for one image: the Saliuitl paper's Figure 4(a)."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.ticker import FuncFormatter, NullFormatter

from patchsweep.report.comparison import compared
from patchsweep.report.plotting import COLOURS, MARKERS, Drawing, new_figure, pages
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import joined, subject

COLUMNS = ["kind", "measure", "median", "first_quartile", "third_quartile", "n"]
PANELS = {"relative_time": "Time over the undefended victim's", "passes": "Forward passes of the victim"}


def _quartiles(costs: pd.DataFrame) -> pd.DataFrame:
    measures = costs.assign(relative_time=costs.seconds / costs.undefended_seconds)
    long = measures.melt("kind", ["seconds", *PANELS], "measure")
    described = long.groupby(["kind", "measure"], sort=False).value.describe()[["50%", "25%", "75%", "count"]]
    return described.astype({"count": int}).reset_index().set_axis(COLUMNS, axis=1)


def cost_table(sweep: Sweep) -> pd.DataFrame:
    return joined(sweep, {job: _quartiles(job.costs) for job in sweep.defended if len(job.costs)}, COLUMNS)


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    """Return one figure for each attack and device."""
    timed: dict[str, dict[str, pd.DataFrame]] = {}
    for attack, jobs in compared(sweep).items():
        for defense, job in jobs.items():
            if len(job.costs):
                timed.setdefault(f"{attack}, on {job.description['device']}", {})[defense] = _quartiles(job.costs)
    for name, [(setting, quartiles)] in pages("cost", list(timed.items()), 1):
        table = pd.concat(quartiles, names=["defense"]).reset_index(level=0)
        defenses = table.defense.unique()
        figure = new_figure(1.45 + 0.26 * len(defenses))
        for axes, (measure, title) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
            for place, kind in enumerate(("clean", "attacked")):
                rows = table[(table.measure == measure) & (table.kind == kind)]
                spread = [rows["median"] - rows.first_quartile, rows.third_quartile - rows["median"]]
                y = [row + 0.3 * (place - 0.5) for row in range(len(rows))]
                axes.errorbar(
                    rows["median"], y, xerr=spread, fmt=MARKERS[place], color=COLOURS[place], ms=4, label=kind
                )
            axes.set(xlabel=title, xscale="log", yticks=range(len(defenses)), yticklabels=defenses)
            axes.set(xlim=(0.7, max(11, axes.get_xlim()[1])), ylim=(len(defenses) - 0.5, -0.5))
            # The default labels are mathtext, which STYLE turns off.
            axes.xaxis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:g}"), minor_formatter=NullFormatter())
            axes.grid(axis="x", alpha=0.25)
        figure.legend(*axes.get_legend_handles_labels(), title=setting, loc="outside lower center", ncols=2)
        figure.suptitle(f"Cost of one image: {subject(sweep)}")
        caption = f"Medians and quartiles over up to {table.n.max()} images, each timed alone at the chosen setting."
        yield Drawing(name, caption, figure)
