"""From one job's records to its rows of summary.csv and pooled.csv."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchsweep.metrics import precision, recovery
from patchsweep.metrics.intervals import ESTIMATE, rates
from patchsweep.metrics.records import CELL, read_records
from patchsweep.transforms.axes import AXES

SUMMARY_COLUMNS = ["target", "patch", *CELL, "metric", *ESTIMATE]
POOLED_COLUMNS = ["patch", "cells", *CELL, "metric", *ESTIMATE]
TRADEOFF_COLUMNS = ["threshold", "chosen", "metric", *ESTIMATE, "dial"]
AS_TRAINED = "as trained"
# Keeps the memory of a summary flat in the number of targets.
TARGETS_TOGETHER = 50
COUNTS = ["success", "eligible", "right_answers", "answers"]
# A table per target, and one pooled over targets.
Tables = tuple[pd.DataFrame, pd.DataFrame]


def axes_of(rows: pd.DataFrame) -> pd.Categorical:
    """Name the axes that each row's cell fixes: 'as trained', 'rotation', 'rotation × scale' and so on."""
    subsets = ([axis.name for bit, axis in enumerate(AXES) if code >> bit & 1] for code in range(2 ** len(AXES)))
    names = [" × ".join(subset) or AS_TRAINED for subset in subsets]
    codes = sum(rows[column].notna().to_numpy("int16") << bit for bit, column in enumerate(CELL))
    return pd.Categorical.from_codes(codes, names)


def summarise(
    records: Path, *, defended: bool = False, values: Sequence[float] = (), others: Sequence[Tables] = ()
) -> Tables:
    """Return the figures per target, and those pooled over targets: per cell, and over all the cells of an axis.

    `values` are the candidates of the defense's hyperparameter, and `others` are the task's own metrics.
    """
    targets = read_records(records, ["target"], [("patch", "=", "trained")]).target.unique()
    starts = range(0, len(targets), TARGETS_TOGETHER)
    parts = [_of_success(records, targets[start : start + TARGETS_TOGETHER]) for start in starts]
    per_target, opacity, counts = (pd.concat(tables, ignore_index=True) for tables in zip(*parts, strict=True))
    accuracy = _of_clean_images(records, targets[0]).merge(pd.DataFrame({"target": targets}), how="cross")
    summary = [accuracy, _in_order(opacity), _in_order(per_target)]

    per_cell, per_axis = rates(counts, ["patch", "cells", *CELL]), rates(counts, ["patch", "cells"])
    pooled = [
        per_cell.assign(metric="success_rate"),
        per_axis[per_axis.cells != AS_TRAINED].assign(metric="mean_success"),
    ]
    if counts.answers.any():  # Formats 1 to 6 do not record them.
        robust = rates(counts, ["patch", "cells", *CELL], hit="right_answers", trial="answers")
        pooled.append(robust.assign(metric="robust_accuracy"))
    if defended:
        rows = _in_order(read_records(records, ["source", "target", "patch", *CELL, "eligible", *recovery.COLUMNS]))
        rows["cells"] = axes_of(rows)
        has_curve = len(values) > 1 or has_threshold_curve(records)
        curves = [_curve_rows(records, values, recovery.PAPER_THRESHOLDS)] if has_curve else []
        for tables, by in ((summary, ["target", "patch"]), (pooled, ["patch", "cells"])):
            tables += [recovery.defense_metrics(rows, [*by, *CELL]), *(recovery.best_on_test(t, by) for t in curves)]
    summary += [per_target for per_target, _ in others]
    pooled += [over_targets for _, over_targets in others]
    return _plain(pd.concat(summary)[SUMMARY_COLUMNS]), _plain(pd.concat(pooled)[POOLED_COLUMNS])


def _of_success(records: Path, targets: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return these targets' rates and opacities, and each photograph's counts for the pooled rates."""
    filters = None if pd.isna(targets[0]) else [("target", "in", targets.tolist())]
    columns = ["source", "target", "patch", "obtrusiveness", *CELL, *COUNTS]
    rows = _in_order(read_records(records, columns, filters))
    rows["cells"] = axes_of(rows)
    opacity = rows.groupby(["target", "patch"], dropna=False, observed=True, sort=False).obtrusiveness.first().dropna()
    by_source = rows.groupby(["patch", "cells", *CELL, "source"], dropna=False, observed=True, sort=False)
    tables = [rates(rows, by := ["target", "patch", *CELL]).assign(metric="success_rate")]
    if rows.answers.any():
        tables.append(rates(rows, by, hit="right_answers", trial="answers").assign(metric="robust_accuracy"))
    return (
        pd.concat(tables, ignore_index=True),
        opacity.reset_index(name="value").assign(metric="obtrusiveness", **dict.fromkeys(CELL, np.nan)),
        by_source[COUNTS].sum().reset_index(),
    )


def _in_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort by cell, patch and target, so that the tables do not show whether the job ran in parts."""
    ranks = [rows.groupby(by, dropna=False, observed=True, sort=False).ngroup() for by in ("target", "patch", CELL)]
    return rows.take(np.lexsort(ranks)).reset_index(drop=True)


def box_metrics(records: Path) -> Tables:
    """Return a detector's own metrics, per target and pooled."""
    keys = ["source", "target", "patch", *CELL]
    rows = read_records(records, [*keys, "eligible", "hidden", "clean_prediction", "undefended_prediction"])
    rows = rows.assign(cells=axes_of(rows), patched=rows.eligible & rows.hidden.notna(), hidden=rows.hidden.eq(True))
    # The boxes outweigh all other columns together, so those of the controls stay on disk.
    boxes = read_records(records, precision.COLUMNS, [("patch", "=", "trained")])
    trained, rows = rows[rows.patch == "trained"].reset_index(drop=True).join(boxes), _in_order(rows)

    def over(by: list[str]) -> pd.DataFrame:
        tables = [rates(rows, by, hit="hidden", trial="patched").assign(metric="hidden_rate")]
        for values, group in trained.groupby(by, dropna=False, observed=True, sort=False):
            effective = group[group.eligible & (group.undefended_prediction != group.clean_prediction)]
            target = int(group.target.iloc[0]) if group.target.nunique() == 1 else None
            estimates = precision.nmaps(effective, target, with_interval=group.cells.iloc[0] == AS_TRAINED)
            tables.append(estimates.assign(**dict(zip(by, values, strict=True))))
        return pd.concat(tables)

    per_target = over(["target", "patch", "cells", *CELL])
    return per_target, per_target if rows.target.nunique() <= 1 else over(["patch", "cells", *CELL])


def effort_metrics(efforts: Sequence[dict[str, Any]]) -> Tables:
    """Return what each attack spent and whether it converged."""
    rows = (
        pd.DataFrame(efforts).rename(columns={"passes": "attack_passes"}).astype({"target": float, "converged": float})
    )
    # Sorted, so that the table does not show whether the job ran in parts.
    rows = rows.sort_values("patch", ascending=False, kind="stable")
    rows = rows.melt(["target", "patch"], ["converged", "attack_passes"], "metric").dropna(subset="value")
    is_passes = rows.metric == "attack_passes"
    pooled = [
        rows[~is_passes].groupby(["patch", "metric"], sort=False).value.min(),
        rows[is_passes].groupby(["patch", "metric"], sort=False).value.mean(),
    ]
    return rows, pd.concat(pooled).reset_index().assign(cells=AS_TRAINED)


def undefended_accuracy(records: Path) -> pd.DataFrame:
    """Return the victim's own robust accuracy under a defended job's unaware attack, as in training."""
    rows = read_records(
        records, ["source", "patch", *CELL, "undefended_right_answers", "answers"], [("patch", "=", "trained")]
    )
    return rates(rows[axes_of(rows) == AS_TRAINED], ["patch"], hit="undefended_right_answers", trial="answers")


def has_threshold_curve(records: Path) -> bool:
    """Say whether the defense scored its images, and recorded what flagging each would give."""
    return bool(read_records(records, ["clean_score", "clean_recovered_prediction"]).notna().all(axis=1).any())


def _curve_rows(records: Path, values: Sequence[float], thresholds: np.ndarray) -> pd.DataFrame:
    """Return the trade-off curve's rows, at each of the hyperparameter's `values` or else at each threshold."""
    columns = ["source", "target", "patch", *CELL, "eligible", *recovery.COLUMNS, "by_dial", "clean_by_dial"]
    rows = read_records(records, columns, [("patch", "=", "trained")])
    rows = rows[axes_of(rows) == AS_TRAINED].assign(cells=AS_TRAINED)
    return recovery.at_values(rows, values) if values else recovery.at_thresholds(rows, thresholds)


def tradeoff_curve(records: Path, chosen: float, values: Sequence[float] = ()) -> pd.DataFrame:
    """Return the rates at each value of the hyperparameter or the detection threshold, pooled over targets."""
    curve = recovery.tradeoff(_curve_rows(records, values, np.union1d(recovery.CURVE_THRESHOLDS, [chosen])), [])
    ordered = curve.groupby("metric", sort=False).apply(lambda rows: rows.sort_values("threshold")).reset_index(level=0)
    return ordered.assign(chosen=ordered.threshold == chosen).reset_index(drop=True)


def _of_clean_images(records: Path, one_target: float) -> pd.DataFrame:
    """Return the metrics of the clean images, with the defense in place."""
    filters: list[tuple] = [("patch", "=", "trained")] + ([] if pd.isna(one_target) else [("target", "=", one_target)])
    rows = read_records(records, ["source", "patch", *CELL, "label", "clean_defended_prediction", "certified"], filters)
    rows = rows[axes_of(rows) == AS_TRAINED]
    labelled, correct, certified = (
        rows.label.notna(),
        rows.label == rows.clean_defended_prediction,
        rows.certified.eq(True),
    )
    counts = {"clean_accuracy": (correct, labelled)}
    if rows.certified.notna().any():
        counts |= {"certified_accuracy": (correct & certified, labelled), "certified_rate": (certified, True)}
    return pd.concat(
        rates(rows.assign(success=hits, eligible=trials), ["patch"]).assign(metric=metric)
        for metric, (hits, trials) in counts.items()
    )


def _plain(table: pd.DataFrame) -> pd.DataFrame:
    text = [column for column in ("patch", "cells", *(a.column for a in AXES if a.choices)) if column in table]
    return table.astype(dict.fromkeys(text, object)).reset_index(drop=True)
