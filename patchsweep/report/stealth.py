"""The adaptive attacker's trade, by the weight of stealth: the Saliuitl paper's Figure 4(b)."""

from collections.abc import Iterator

import pandas as pd

from patchsweep.evaluation.summary import AS_TRAINED
from patchsweep.report.plotting import COLOURS, MARKERS, Drawing, cell_rates, new_figure, pages
from patchsweep.report.sweep import Job, Sweep
from patchsweep.report.tables import subject

CURVES = {
    "effective_attack_rate": "effective, undefended",
    "detection_rate": "flagged",
    "recovery_rate": "recovered, of the effective",
    "success_rate": "success despite the defense",
}


def _series(sweep: Sweep) -> dict[str, list[Job]]:
    """The jobs of one series differ in nothing but their stealth and their seed."""
    others = [key for key in sweep.keys if key not in ("attack.stealth", "seed")]
    series: dict[str, list[Job]] = {}
    for job in sweep.defended:
        if "stealth" in job.settings["attack"]:
            series.setdefault(", ".join(f"{key} = {job.value(key)}" for key in others), []).append(job)
    return series


def _over_seeds(jobs: list[Job]) -> pd.DataFrame:
    """A seed in which a rate is undefined does not count towards it, nor does a job that joined sweeps repeat."""
    distinct = {(float(job.settings["attack"]["stealth"]), job.settings["seed"]): job for job in jobs}
    rates = pd.concat(
        cell_rates(job, AS_TRAINED, metric=metric).assign(stealth=stealth)
        for (stealth, _), job in distinct.items()
        for metric in CURVES
    )
    return rates.groupby(["stealth", "metric"]).value.agg(mean="mean", std="std", seeds="count").reset_index()


def stealth_table(sweep: Sweep) -> pd.DataFrame:
    parts = [_over_seeds(jobs).assign(series=title) for title, jobs in _series(sweep).items()]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def drawings(sweep: Sweep) -> Iterator[Drawing]:
    tables = [(title, _over_seeds(jobs)) for title, jobs in _series(sweep).items()]
    for name, [(title, table)] in pages("stealth", [pair for pair in tables if pair[1].stealth.nunique() > 1], 1):
        figure, weights = new_figure(3.3), sorted(set(table.stealth))
        axes = figure.subplots()
        for number, (metric, label) in enumerate(CURVES.items()):
            rates = table[table.metric == metric].set_index("stealth").reindex(weights)
            x = [place + 0.05 * (number - 1.5) for place in range(len(weights))]
            mean, std = 100 * rates["mean"], 100 * rates["std"]
            axes.errorbar(x, mean, std, label=label, color=COLOURS[number], marker=MARKERS[number], ms=4, capsize=2)
        axes.set_xticks(range(len(weights)), [f"{weight:g}" for weight in weights])
        axes.set(xlabel="Weight of stealth, γ", ylabel="Attacks (%)", ylim=(-3, 103))
        axes.grid(axis="y", alpha=0.25)
        figure.legend(title=title or None, loc="outside lower center", ncols=4)
        figure.suptitle(f"The attacker who knows the defense: {subject(sweep)}")
        caption = f"Means over up to {table.seeds.max()} seeds, with one standard deviation. The real detector scores."
        yield Drawing(name, caption, figure)
