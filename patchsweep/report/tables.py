"""The CSV files and the headline tables."""

from collections import defaultdict
from pathlib import Path

import pandas as pd

from patchsweep.metrics.summary import AS_TRAINED, POOLED_COLUMNS, SUMMARY_COLUMNS, TRADEOFF_COLUMNS
from patchsweep.report.checks import failed_checks
from patchsweep.report.groups import location_groups
from patchsweep.report.job import Job
from patchsweep.report.sweep import Sweep
from patchsweep.report.text import UNDEFINED, as_fraction, with_interval, write_csv
from patchsweep.tasks import TASKS

DEFENSE_RATES = {
    "recovered": "recovery_rate",
    "lost": "lost_prediction_rate",
    "inflicted": "inflicted_attack_rate",
    "detected": "detection_rate",
    "false alarms": "false_alarm_rate",
    "AUROC": "detection_auroc",
}

PRECISIONS = {"AP50": "ap50", "mAP": "map", "AP50, all classes": "ap50_all", "mAP, all classes": "map_all"}


def summary_table(sweep: Sweep, *, public: bool = False) -> pd.DataFrame:
    tables = {job: job.summary for job in sweep.finished}
    return joined(sweep, tables, SUMMARY_COLUMNS, public=public).astype({"target": "Int64"})


def pooled_table(sweep: Sweep, *, public: bool = False) -> pd.DataFrame:
    return joined(sweep, {job: job.pooled for job in sweep.finished}, POOLED_COLUMNS, public=public)


def joined(sweep: Sweep, tables: dict[Job, pd.DataFrame], columns: list[str], *, public: bool = False) -> pd.DataFrame:
    """Return all the jobs' rows as one table. A swept path stands as it was typed, unless the table is `public`."""
    keys = [key for key in sweep.keys if key not in ("attack", "defense", *columns)]
    parts = [
        table.assign(
            job=job.name,
            attack=job.attack,
            defense=sweep.defense_of(job),
            attack_against=job.attacked_defense,
            **{key: job.value(key) if public else job.typed(key) for key in keys},
        )
        for job, table in tables.items()
    ]
    against = ["attack_against"] * sweep.has_attack_on_another_defense
    header = ["job", *keys, "attack", *against, "defense", *columns]
    return pd.concat(parts, ignore_index=True)[header] if parts else pd.DataFrame(columns=header)


def write_tables(sweep: Sweep, folder: Path, others: dict[str, pd.DataFrame]) -> None:
    write_csv(summary_table(sweep), folder / "summary.csv")
    write_csv(pooled_table(sweep), folder / "pooled.csv")
    curves = joined(sweep, {job: job.tradeoff for job in sweep.defended}, TRADEOFF_COLUMNS)
    optional = {"location-groups.csv": location_groups(sweep), "tradeoff.csv": curves, **others}
    for name, table in optional.items():
        if not table.empty:
            write_csv(table, folder / name)


def headline(sweep: Sweep) -> pd.DataFrame:
    """Return one row of text per job."""
    rows = [{sweep.heading: sweep.labels[job]} | _headline_row(job) for job in sweep.jobs]
    table = pd.DataFrame(rows).fillna(UNDEFINED)
    if "unaware" in table:
        table.insert(2, "unaware", table.pop("unaware"))
    return table.rename(columns={AS_TRAINED: sweep.base_cell + ", worst attack" * ("unaware" in table)})


def _headline_row(job: Job) -> dict[str, str]:
    if not job.finished:
        return {AS_TRAINED: job.state}
    pooled, summary = job.pooled, job.summary
    means = pooled[pooled.metric == "mean_success"].cells.unique()
    others = [kind for kind in sorted(pooled.patch.unique()) if kind not in ("trained", "aware", "worst")]
    of_classifier = {
        "clean accuracy": with_interval(summary[summary.metric == "clean_accuracy"]),
        "attacked": str(job.rates().n.sum()),
        "images": str(job.description["test_images"]),
    }
    return {
        AS_TRAINED: job.figure(),
        **({"unaware": job.figure(patch="trained")} if job.is_aware else {}),
        **{f"mean over {cells}": job.figure("mean_success", cells=cells) for cells in means},
        **{kind: job.figure(patch=kind) for kind in others},
        **({} if job.rates("robust_accuracy").empty else {"robust accuracy": job.figure("robust_accuracy")}),
        **({} if pd.isna(job.obtrusiveness) else {"obtrusiveness": f"{job.obtrusiveness:.3f}"}),
        **(_of_detector(job) if (pooled.metric == "hidden_rate").any() else of_classifier),
    }


def _of_detector(job: Job) -> dict[str, str]:
    rows = job.pooled[(job.pooled.cells == AS_TRAINED) & (job.pooled.patch == "trained")]
    titles = {"adversarial nmAP": "adversarial_nmap", "of the target": "adversarial_nap", "clean nmAP": "clean_nmap"}
    precisions = {} if job.is_annotated else {t: as_fraction(rows[rows.metric == m]) for t, m in titles.items()}
    return {
        "hidden": job.figure("hidden_rate"),
        **precisions,
        "attacked": str(rows[rows.metric == "success_rate"].n.sum()),
        "images": str(job.description["test_images"]),
    }


def annotated_headline(sweep: Sweep) -> pd.DataFrame:
    """Return one row of text per job on annotated images, with each figure from clean to attacked."""

    def row(job: Job) -> dict[str, str]:
        clean, bound = job.rates("clean_recall", "trained").value.item(), "≤ " * job.is_lower_bound()
        return {sweep.heading: sweep.labels[job], "recall": f"{clean:.0%} → {job.figure('recall')}"} | {
            title: f"{job.rates(f'clean_{metric}', 'trained').value.item():.3f} → {bound}"
            + as_fraction(job.rates(f"attacked_{metric}"))
            for title, metric in PRECISIONS.items()
        }

    return pd.DataFrame([row(job) for job in sweep.finished if job.is_annotated])


def transfer_table(sweep: Sweep) -> pd.DataFrame:
    """Return the success of each list of surrogates on each victim, if the sweep varies both."""
    others = [key for key in sweep.keys if key != "attack.surrogates"]
    if len(others) == len(sweep.keys) or not others or not all(key.startswith("victim") for key in others):
        return pd.DataFrame()
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for job in sweep.jobs:
        victim = ", ".join(job.value(key) for key in others)
        cells[job.value("attack.surrogates")][victim] = job.figure() if job.finished else job.state
    return pd.DataFrame([{"trained on": surrogates} | row for surrogates, row in cells.items()]).fillna(UNDEFINED)


def further_tables(sweep: Sweep) -> dict[str, pd.DataFrame]:
    tables = {
        f"Against the annotations, clean → attacked {sweep.base_cell}, over all test images": annotated_headline(sweep),
        "Transfer: success on each victim": transfer_table(sweep),
    }
    return {title: table for title, table in tables.items() if not table.empty}


def defense_headline(sweep: Sweep) -> pd.DataFrame:
    """Return one row of text per defended job, for the cell that is drawn as in training."""
    rows = ({sweep.heading: sweep.labels[job]} | _defense_row(job) for job in sweep.defended)
    return pd.DataFrame(rows).fillna(UNDEFINED)


def _defense_row(job: Job) -> dict[str, str]:
    rows = job.pooled[(job.pooled.cells == AS_TRAINED) & (job.pooled.patch == "trained")]
    passes = rows[rows.metric == "recovery_passes"].value.mean()
    certified = job.summary[job.summary.metric.str.startswith("certified")].groupby("metric")
    return {
        "effective attacks": str(rows[rows.metric == "recovery_rate"].n.sum()),
        **{title: with_interval(rows[rows.metric == metric]) for title, metric in DEFENSE_RATES.items()},
        "passes": UNDEFINED if pd.isna(passes) else f"{passes:.1f}",
        **({"setting": job.operating_point} if job.operating_point else {}),
        **{str(metric).replace("_", " "): with_interval(rows) for metric, rows in certified},
    }


def subject(sweep: Sweep) -> str:
    """Say what was attacked, and with which targets. A defense that all jobs share is named, as no label shows it."""
    victims = dict.fromkeys(job.victim for job in sweep.finished)
    if not victims:
        return "no finished job"
    aims = []
    for task in TASKS.values():
        jobs = [job for job in sweep.finished if job.task is task]
        # By name, since victims number their classes differently.
        if names := dict.fromkeys(target["name"] for job in jobs for target in job.description["targets"]):
            aims.append(
                f"{task.aim} {', '.join(names)}" if len(names) <= 3 else f"{_count_targets(jobs)} target classes"
            )
    targets = " and ".join(aims + ["untargeted"] * any(not job.description["targets"] for job in sweep.finished))
    attacked = ", ".join(victims) if len(victims) <= 2 else f"{len(victims)} victims"
    defenses = {job.settings["defense"]["name"] for job in sweep.finished}
    if sweep.defended and len(defenses) == 1:
        attacked += f" behind {defenses.pop()}"
    if sweep.has_attack_on_another_defense:
        targets += ", adaptive attack made against saliuitl"
    return f"{attacked}, {targets}"


def _count_targets(jobs: list[Job]) -> int:
    return len({(target["index"], target["name"]) for job in jobs for target in job.description["targets"]})


def terminal_text(sweep: Sweep) -> str:
    problems = [f"Job {job.name}: {job.state}. {job.error}".strip() for job in sweep.unfinished]
    title = f"Success rate, with 95% interval: {subject(sweep)}"
    defenses = [
        "",
        f"What the defense recovers from the unaware attack, and what it costs, {sweep.base_cell}",
        defense_headline(sweep).to_string(index=False),
    ]
    return "\n".join(
        [
            title,
            headline(sweep).to_string(index=False),
            *(f"\n{heading}\n{table.to_string(index=False)}" for heading, table in further_tables(sweep).items()),
            *(defenses if sweep.defended else []),
            *filter(None, [sweep.bounds_note]),
            *sweep.notes,
            *(f"Warning. {w}" for w in [*sweep.warnings, *failed_checks(sweep)]),
            *problems,
        ]
    )
