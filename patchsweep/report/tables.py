"""summary.csv, pooled.csv and the headline table."""

import re
from pathlib import Path

import pandas as pd

from patchsweep.evaluation.summary import AS_TRAINED, POOLED_COLUMNS, SUMMARY_COLUMNS
from patchsweep.files import replacing
from patchsweep.report.groups import location_groups, target_names
from patchsweep.report.sweep import Job, Sweep

FORMULA = re.compile(r"(?!-?\d+(\.\d+)?(e[-+]?\d+)?$)(?=[=+\-@\t\r])")
LOCATION_GROUPS = "location-groups.csv"
UNDEFINED = "–"


def summary_table(sweep: Sweep) -> pd.DataFrame:
    return _joined(sweep, [job.summary for job in sweep.finished], SUMMARY_COLUMNS)


def pooled_table(sweep: Sweep) -> pd.DataFrame:
    return _joined(sweep, [job.pooled for job in sweep.finished], POOLED_COLUMNS)


def _joined(sweep: Sweep, tables: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    keys = [key for key in sweep.keys if key not in ("attack", "defense", *columns)]
    parts = [
        table.assign(
            job=job.name,
            attack=job.settings["attack"]["name"],
            defense=job.settings["defense"]["name"],
            **{key: job.value(key) for key in keys},
        )
        for job, table in zip(sweep.finished, tables, strict=True)
    ]
    header = ["job", *keys, "attack", "defense", *columns]
    return pd.concat(parts, ignore_index=True)[header] if parts else pd.DataFrame(columns=header)


def write_tables(sweep: Sweep, folder: Path) -> None:
    tables = {"summary.csv": summary_table(sweep), "pooled.csv": pooled_table(sweep)}
    (folder / LOCATION_GROUPS).unlink(missing_ok=True)
    if not (groups := location_groups(sweep)).empty:
        tables[LOCATION_GROUPS] = groups
    for name, table in tables.items():
        text = {column: table[column].map(_as_text) for column in table.select_dtypes(exclude="number")}
        with replacing(folder / name) as partial:
            table.assign(**text).to_csv(partial, index=False)


def _as_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running a user's text as a formula."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def with_interval(rows: pd.DataFrame) -> str:
    """The first row's rate, as in '83% (71–91)'."""
    if rows.empty or pd.isna(rows.value.iloc[0]):
        return UNDEFINED
    value, low, high = rows[["value", "low", "high"]].iloc[0] * 100
    return f"{value:.0f}% ({low:.0f}–{high:.0f})"


def headline(sweep: Sweep) -> pd.DataFrame:
    """One row of text per job."""
    rows = [{sweep.heading: sweep.labels[job]} | _headline_row(job) for job in sweep.jobs]
    return pd.DataFrame(rows).fillna(UNDEFINED).rename(columns={AS_TRAINED: sweep.base_cell})


def _headline_row(job: Job) -> dict[str, str]:
    if not job.finished:
        return {AS_TRAINED: job.state}
    pooled, summary = job.pooled, job.summary
    as_trained = pooled[pooled.cells == AS_TRAINED]
    means = pooled[(pooled.metric == "mean_success") & (pooled.patch == "trained")]
    opacity = summary[(summary.metric == "obtrusiveness") & (summary.patch == "trained")].value
    return {
        AS_TRAINED: with_interval(as_trained[as_trained.patch == "trained"]),
        **{f"mean over {cells}": with_interval(rows) for cells, rows in means.groupby("cells", sort=False)},
        **{str(kind): with_interval(rows) for kind, rows in as_trained.groupby("patch") if kind != "trained"},
        **({"obtrusiveness": f"{opacity.mean():.3f}"} if len(opacity) else {}),
        "clean accuracy": with_interval(summary[summary.metric == "clean_accuracy"]),
        "images": str(job.description["test_images"]),
    }


def subject(sweep: Sweep) -> str:
    """What was attacked, and with which targets."""
    victims = dict.fromkeys(job.description["victim"] for job in sweep.finished)
    names = target_names(sweep)
    if not names:
        return "no finished job"
    targets = f"target {', '.join(names.values())}" if len(names) <= 3 else f"{len(names)} target classes"
    return f"{', '.join(victims) if len(victims) <= 2 else f'{len(victims)} victims'}, {targets}"


def terminal_text(sweep: Sweep) -> str:
    problems = [f"Job {job.name}: {job.state}. {job.error}".strip() for job in sweep.unfinished]
    title = f"Success rate, with 95% interval: {subject(sweep)}"
    return "\n".join(
        [
            title,
            headline(sweep).to_string(index=False),
            *sweep.notes,
            *(f"Warning. {w}" for w in sweep.warnings),
            *problems,
        ]
    )
