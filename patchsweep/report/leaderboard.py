"""The leaderboard: the defenses, and none, by their robust accuracy under the worst attack."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from patchsweep.metrics.intervals import ESTIMATE
from patchsweep.metrics.summary import undefended_accuracy
from patchsweep.report.comparison import entered
from patchsweep.report.job import Job
from patchsweep.report.markup import write_markup
from patchsweep.report.sweep import Sweep
from patchsweep.report.text import UNDEFINED, with_interval, write_csv
from patchsweep.runtime import layout

TITLE = "Leaderboard: robust accuracy under the worst attack, with 95% interval"
COLUMNS = [
    *("attack", "rank", "defense", "job", "attacker", "robust_accuracy", "low", "high", "n"),
    *("unaware_robust_accuracy", "success_rate", "clean_accuracy", "converged", "attack_passes"),
]
UNAWARE_NOTE = "An unaware attacker does not know the defense, so such a row flatters it and has no rank."


@lru_cache(maxsize=1)
def leaderboard(sweep: Sweep) -> pd.DataFrame:
    """Return a row for each attack and defense, the best first. Columns that start with `text` are for display."""
    parts = []
    for attack, entrants in entered(sweep, undefended_too=True).items():
        # Formats 1 to 6 record no robust accuracy.
        jobs = {name: job for name, job in entrants.items() if job.finished and not job.rates("robust_accuracy").empty}
        if not (defended := [job for job in jobs.values() if job.is_defended]):
            continue
        rows = [{"defense": name} | _row(job) for name, job in jobs.items()]
        if len(defended) == len(jobs) and all(job.plans_defense for job in entrants.values()):
            rows.append(
                {"defense": "none"} | _without_defense(max(defended, key=lambda j: j.description["test_images"]))
            )
        table = pd.DataFrame(rows).assign(attack=attack)
        table["rank"] = table.robust_accuracy.where(table.attacker != "unaware").rank(method="min", ascending=False)
        table = table.sort_values(["rank", "robust_accuracy"], ascending=[True, False], kind="stable")
        missing = [
            {"attack": attack, "defense": n, "job": j.name, "text": j.state}
            for n, j in entrants.items()
            if not j.finished
        ]
        parts += [table, pd.DataFrame(missing)]
    columns = [*COLUMNS, "text", "text_unaware", "text_success", "text_clean"]
    table = pd.concat(parts, ignore_index=True).reindex(columns=columns) if parts else pd.DataFrame(columns=columns)
    return table.astype(dict.fromkeys(["rank", "n", "converged"], "Int64"))


def _row(job: Job) -> dict[str, Any]:
    spent = job.pooled[(job.pooled.metric == "attack_passes") & job.pooled.patch.isin(["trained", "aware"])]
    knows_it = job.is_defended and job.attacked_defense == job.settings["defense"]["name"]
    clean = job.rates("clean_recall", "trained")  # A detector's, where objects are annotated.
    clean = job.summary[job.summary.metric == "clean_accuracy"] if clean.empty else clean
    return _estimate(job.rates("robust_accuracy")) | {
        "job": job.name,
        "attacker": "aware" if job.is_aware or knows_it else "unaware" if job.is_defended else UNDEFINED,
        "unaware_robust_accuracy": job.rates("robust_accuracy", "trained").value.item(),
        "success_rate": job.rates().value.item(),
        "clean_accuracy": clean.value.mean(),
        "converged": None if job.rates("converged", "trained").empty else int(not job.is_lower_bound()),
        "attack_passes": spent.value.sum(min_count=1),
        "text": job.figure("robust_accuracy"),
        "text_unaware": job.figure("robust_accuracy", "trained"),
        "text_success": job.figure(),
        "text_clean": with_interval(clean),
    }


def _without_defense(job: Job) -> dict[str, Any]:
    """Every defended job also records the victim's own answers, so the row needs no job of its own."""
    rates = undefended_accuracy(job.folder / layout.RECORDS)
    text = "≤ " * job.is_lower_bound("trained") + with_interval(rates)
    return _estimate(rates) | {
        "job": job.name,
        "attacker": UNDEFINED,
        "unaware_robust_accuracy": rates.value.item(),
        "converged": job.rates("converged", "trained").value.min(),
        "attack_passes": job.rates("attack_passes", "trained").value.mean(),
        "text": text,
        "text_unaware": text,
    }


def _estimate(rates: pd.DataFrame) -> dict[str, Any]:
    return rates[ESTIMATE].rename(columns={"value": "robust_accuracy"}).to_dict("records")[0]


def leaderboard_text(sweep: Sweep) -> pd.DataFrame:
    rows = leaderboard(sweep)
    columns = {
        "defense": rows.defense,
        **({"attack": rows.attack} if rows.attack.nunique() > 1 else {}),
        "rank": rows["rank"].astype("string"),
        "robust accuracy": rows.text,
        "against the unaware attack": rows.text_unaware,
        "success": rows.text_success,
        "clean accuracy": rows.text_clean,
        "attacker": rows.attacker,
        "victim passes": rows.attack_passes.map("{:,.0f}".format, na_action="ignore"),
    }
    return pd.DataFrame(columns).astype(object).fillna(UNDEFINED)


def leaderboard_note(sweep: Sweep) -> str:
    notes = ["Ranks whose intervals overlap may swap on other images.", sweep.bounds_note]
    return " ".join(filter(None, [*notes, UNAWARE_NOTE * bool((leaderboard(sweep).attacker == "unaware").any())]))


def write_leaderboard(sweep: Sweep, folder: Path) -> None:
    if not (rows := leaderboard(sweep)).empty:
        write_csv(rows[COLUMNS], folder / "leaderboard.csv")
        text = leaderboard_text(sweep)
        names = text.pop("defense") + (" (" + text.pop("attack") + ")" if "attack" in text else "")
        text = text.set_axis(names.tolist())
        write_markup(
            text, pd.DataFrame(False, text.index, text.columns), leaderboard_note(sweep), folder / "leaderboard"
        )


def leaderboard_for_terminal(sweep: Sweep) -> str:
    if leaderboard(sweep).empty:
        return ""
    return f"{TITLE}\n{leaderboard_text(sweep).to_string(index=False)}\n{leaderboard_note(sweep)}\n\n"
