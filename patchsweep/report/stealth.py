"""The adaptive attacker's trade, by the weight of stealth: the Saliuitl paper's Figures 4(b) and 4(c)."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from patchsweep.report.comparison import defense_labels
from patchsweep.report.job import Job
from patchsweep.report.plotting import Drawing, look, new_figure, pages
from patchsweep.report.sweep import Sweep
from patchsweep.report.tables import subject

CURVES = {
    "effective_attack_rate": "effective, undefended",
    "detection_rate": "flagged",
    "recovery_rate": "recovered, of the effective",
    "success_rate": "success despite the defense",
}


def _series(sweep: Sweep, *also: str) -> dict[str, list[Job]]:
    """Group the jobs that differ in nothing but their stealth, their seed, and the groups in `also`."""
    others = [key for key in sweep.keys if key not in ("attack.stealth", "seed") and key.partition(".")[0] not in also]
    series: dict[str, list[Job]] = {}
    for job in sweep.defended:
        if "stealth" in job.settings["attack"]:
            series.setdefault(", ".join(f"{key} = {job.value(key)}" for key in others), []).append(job)
    return series


def _over_seeds(jobs: list[Job]) -> pd.DataFrame:
    """Average over seeds, without those in which a rate is undefined and the jobs that joined sweeps repeat."""
    distinct = {(float(job.settings["attack"]["stealth"]), job.settings["seed"]): job for job in jobs}
    rates = pd.concat(
        job.rates(metric, "trained").assign(stealth=stealth)
        for (stealth, _), job in distinct.items()
        for metric in CURVES
    )
    return rates.groupby(["stealth", "metric"]).value.agg(mean="mean", std="std", seeds="count").reset_index()


def stealth_table(sweep: Sweep) -> pd.DataFrame:
    parts = [_over_seeds(jobs).assign(series=title) for title, jobs in _series(sweep).items()]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    compared = list(_across_defenses(sweep))
    yield from compared
    # A defense that flags nothing has its one telling curve in the figure above.
    series = _series(sweep).items()
    tables = [
        (title, _over_seeds(jobs))
        for title, jobs in series
        if not compared or "threshold" in jobs[0].description["defense"]
    ]
    for name, [(title, table)] in pages("stealth", [pair for pair in tables if pair[1].stealth.nunique() > 1], 1):
        curves = {label: table[table.metric == metric] for metric, label in CURVES.items()}
        figure = _by_weight(curves, "Attacks (%)", title)
        figure.suptitle(f"The attacker who knows the defense: {subject(sweep)}")
        caption = f"Means over up to {table.seeds.max()} seeds, with one standard deviation. The real detector scores."
        yield Drawing(name, caption, figure)


def _across_defenses(sweep: Sweep) -> Iterator[Drawing]:
    labels, figures = defense_labels(sweep, [job for job in sweep.jobs if job.plans_defense]), []
    for title, jobs in _series(sweep, "defense").items():
        names = dict.fromkeys(labels[job] for job in jobs)
        tables = {name: _over_seeds([job for job in jobs if labels[job] == name]) for name in names}
        curves = {name: table[table.metric == "recovery_rate"] for name, table in tables.items()}
        if len(curves) > 1 and pd.concat(curves).stealth.nunique() > 1:
            figures.append((title, curves))
    for name, [(title, curves)] in pages("stealth-defenses", figures, 1):
        figure = _by_weight(curves, "Effective attacks recovered (%)", title)
        figure.suptitle(f"Defenses under the patch that is made to evade Saliuitl: {subject(sweep)}")
        caption = f"Means over up to {pd.concat(curves).seeds.max()} seeds, with one standard deviation."
        yield Drawing(name, f"{caption} The attacker knows no other defense.", figure)


def _by_weight(curves: dict[str, pd.DataFrame], ylabel: str, title: str) -> Figure:
    figure, weights = new_figure(3.3), sorted(set(pd.concat(curves).stealth))
    axes, keys = figure.subplots(), list[Any]()
    for number, table in enumerate(curves.values()):
        rates = table.set_index("stealth").reindex(weights)
        x = [place + 0.2 * ((number + 0.5) / len(curves) - 0.5) for place in range(len(weights))]
        keys.append(axes.errorbar(x, 100 * rates["mean"], 100 * rates["std"], ms=4, capsize=2, **look(number)))
    axes.set_xticks(range(len(weights)), [f"{weight:g}" for weight in weights])
    axes.set(xlabel="Weight of stealth, γ", ylabel=ylabel, ylim=(-3, 103))
    axes.grid(axis="y", alpha=0.25)
    figure.legend(keys, list(curves), title=title or None, loc="outside lower center", ncols=4)
    return figure
