"""From one job's records to its rows of summary.csv and pooled.csv."""

from pathlib import Path

import numpy as np
import pandas as pd

from patchsweep.evaluation import precision, recovery
from patchsweep.evaluation.intervals import ESTIMATE, rates
from patchsweep.evaluation.records import CELL, read_records

SUMMARY_COLUMNS = ["target", "patch", *CELL, "metric", *ESTIMATE]
POOLED_COLUMNS = ["patch", "cells", *CELL, "metric", *ESTIMATE]
TRADEOFF_COLUMNS = ["threshold", "chosen", "metric", *ESTIMATE]
AS_TRAINED = "as trained"


def axes_of(rows: pd.DataFrame) -> pd.Categorical:
    """Which axes each row's cell fixes: 'as trained', 'rotation', 'scale', 'rotation × scale' and so on."""
    axes = [column.removeprefix("test_") for column in CELL]
    names = [" × ".join(a for bit, a in enumerate(axes) if code >> bit & 1) or AS_TRAINED for code in range(8)]
    codes = sum(rows[column].notna().to_numpy("int8") << bit for bit, column in enumerate(CELL))
    return pd.Categorical.from_codes(codes, names)


def summarise(records: Path, *, defended: bool = False, on_boxes: bool = False) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The figures per target, and those pooled over targets: per cell, and over all the cells of an axis."""
    columns = ["source", "target", "patch", "obtrusiveness", *CELL, "eligible", "success"]
    rows = read_records(records, columns + (recovery.COLUMNS if defended else []))
    rows["cells"] = axes_of(rows)
    per_target = rates(rows, ["target", "patch", *CELL]).assign(metric="success_rate")
    accuracy = _clean_accuracy(records, rows.target.iloc[0], per_target.target.unique())
    opacity = rows.groupby(["target", "patch"], observed=True, sort=False).obtrusiveness.first().dropna()
    summary = [accuracy, opacity.reset_index(name="value").assign(metric="obtrusiveness"), per_target]

    per_cell, per_axis = rates(rows, ["patch", "cells", *CELL]), rates(rows, ["patch", "cells"])
    pooled = [
        per_cell.assign(metric="success_rate"),
        per_axis[per_axis.cells != AS_TRAINED].assign(metric="mean_success"),
    ]
    if defended:
        summary += _of_defense(rows, ["target", "patch"])
        pooled += _of_defense(rows, ["patch", "cells"])
    if on_boxes:
        per_target, over_targets = _of_boxes(records)
        summary, pooled = [*summary, per_target], [*pooled, over_targets]
    return _plain(pd.concat(summary)[SUMMARY_COLUMNS]), _plain(pd.concat(pooled)[POOLED_COLUMNS])


def _of_defense(rows: pd.DataFrame, by: list[str]) -> list[pd.DataFrame]:
    tables = [recovery.defense_metrics(rows, [*by, *CELL])]
    return tables + ([recovery.best_on_test(_with_curve(rows), by)] if rows.clean_score.notna().any() else [])


def _of_boxes(records: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A detector's own metrics, per target and pooled."""
    keys = ["source", "target", "patch", *CELL]
    rows = read_records(records, [*keys, "eligible", "hidden", "clean_prediction", "undefended_prediction"])
    rows = rows.assign(cells=axes_of(rows), patched=rows.eligible & rows.hidden.notna(), hidden=rows.hidden.eq(True))
    # The boxes outweigh all other columns together, so those of the controls stay on disk.
    boxes = read_records(records, precision.COLUMNS, [("patch", "=", "trained")])
    trained = rows[rows.patch == "trained"].reset_index(drop=True).join(boxes)

    def over(by: list[str]) -> pd.DataFrame:
        tables = [rates(rows, by, hit="hidden", trial="patched").assign(metric="hidden_rate")]
        for values, group in trained.groupby(by, dropna=False, observed=True, sort=False):
            effective = group[group.eligible & (group.undefended_prediction != group.clean_prediction)]
            estimates = precision.nmaps(effective, with_interval=group.cells.iloc[0] == AS_TRAINED)
            tables.append(estimates.assign(**dict(zip(by, values, strict=True))))
        return pd.concat(tables)

    per_target = over(["target", "patch", "cells", *CELL])
    return per_target, per_target if rows.target.nunique() <= 1 else over(["patch", "cells", *CELL])


def _with_curve(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[(axes_of(rows) == AS_TRAINED) & (rows.patch == "trained")]


def tradeoff_curve(records: Path, chosen: float) -> pd.DataFrame:
    """The rates at each detection threshold, the `chosen` one among them, pooled over targets."""
    columns = ["source", "patch", *CELL, "eligible", *recovery.COLUMNS]
    rows = _with_curve(read_records(records, columns, [("patch", "=", "trained")]))
    curve = recovery.tradeoff(rows, [], np.union1d(recovery.CURVE_THRESHOLDS, [chosen]))
    return curve.assign(chosen=curve.threshold == chosen)[TRADEOFF_COLUMNS]


def _clean_accuracy(records: Path, one_target: float, targets: pd.Series) -> pd.DataFrame:
    """With the defense in place, since that is what it costs."""
    filters: list[tuple] = [("patch", "=", "trained")] + ([] if pd.isna(one_target) else [("target", "=", one_target)])
    rows = read_records(records, ["source", "patch", *CELL, "label", "clean_defended_prediction"], filters)
    rows = rows[axes_of(rows) == AS_TRAINED]
    rows = rows.assign(labelled=rows.label.notna(), correct=rows.label == rows.clean_defended_prediction)
    accuracy = rates(rows, ["patch"], hit="correct", trial="labelled").assign(metric="clean_accuracy")
    return accuracy.merge(pd.DataFrame({"target": targets}), how="cross")


def _plain(table: pd.DataFrame) -> pd.DataFrame:
    text = [column for column in ("patch", "cells", "test_location") if column in table]
    return table.astype(dict.fromkeys(text, object)).reset_index(drop=True)
