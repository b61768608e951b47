"""What a defense recovers, loses and detects: the metrics of the Saliuitl paper's §4.1. See docs/saliuitl.md."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from patchsweep.metrics.intervals import ESTIMATE, rates, wilson

COLUMNS = [
    *("label", "clean_prediction", "clean_defended_prediction", "clean_recovered_prediction", "clean_score"),
    *("clean_flagged", "undefended_prediction", "prediction", "recovered_prediction", "score", "flagged"),
    "recovery_passes",
]
PAPER_THRESHOLDS = np.arange(20) / 20
# A good detector's scores crowd at the two ends.
CURVE_THRESHOLDS = np.union1d(PAPER_THRESHOLDS, [1e-4, 1e-3, 0.01, 0.99, 0.999, 0.9999, 1])
Counts = dict[str, tuple[pd.Series, pd.Series]]


def defense_metrics(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return one row per group of `by` and metric, at the threshold that the defense chose."""
    counted = _counted(rows)
    counts = _outcomes(rows)
    counts["effective_attack_rate"] = (counts["recovery_rate"][1], counted)
    if rows.clean_score.isna().all():
        return _rates(rows, by, counts)
    flagged, false_alarm = rows.flagged.eq(True) & counted, rows.clean_flagged.eq(True) & counted
    counts |= {"detection_rate": (flagged, counted), "false_alarm_rate": (false_alarm, counted)}
    counts["detection_accuracy"] = (flagged.astype(int) + (counted & ~false_alarm), 2 * counted)
    groups = rows.assign(counted=counted, flagged=flagged).groupby(by, dropna=False, observed=True, sort=False)
    others = [
        groups[["source", "counted", "flagged", "score", "clean_score", "recovery_passes"]]
        .apply(measure)
        .reset_index()
        .assign(metric=metric)
        for metric, measure in {"detection_auroc": _auroc, "recovery_passes": _passes}.items()
    ]
    return pd.concat([_rates(rows, by, counts), *(table.astype({"n": "Int64"}) for table in others)], ignore_index=True)


def at_thresholds(rows: pd.DataFrame, thresholds: np.ndarray) -> pd.DataFrame:
    """Return each row as it would be at each detection threshold. Every image must have been recovered."""
    rows = rows.merge(pd.DataFrame({"threshold": thresholds}), how="cross")
    attacked = rows.recovered_prediction.where(rows.score > rows.threshold, rows.undefended_prediction)
    clean = rows.clean_recovered_prediction.where(rows.clean_score > rows.threshold, rows.clean_prediction)
    return rows.assign(prediction=attacked, clean_defended_prediction=clean)


def at_values(rows: pd.DataFrame, values: Sequence[float]) -> pd.DataFrame:
    """Return each row as it would be at each value of the defense's hyperparameter."""

    def at(column: str, position: int) -> pd.Series:
        return rows[column].map(lambda outcomes: outcomes[position], na_action="ignore").astype(float)

    return pd.concat(
        (
            rows.assign(threshold=value, prediction=at("by_dial", n), clean_defended_prediction=at("clean_by_dial", n))
            for n, value in enumerate(values)
        ),
        ignore_index=True,
    )


def tradeoff(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return the three rates at each `threshold`, from the rows of `at_thresholds` or `at_values`."""
    return _rates(rows, [*by, "threshold"], _outcomes(rows))


def best_on_test(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return the rates at the threshold that is best on these very rows, which is the paper's protocol."""
    curves = tradeoff(rows, by)
    recovered, lost = (curves[curves.metric == metric] for metric in ("recovery_rate", "lost_prediction_rate"))
    gains = recovered.assign(gain=recovered.value.to_numpy() - lost.value.to_numpy())
    best = gains.sort_values("gain", ascending=False, kind="stable").drop_duplicates(by)[[*by, "threshold"]]
    chosen = pd.concat([recovered.merge(best), lost.merge(best)], ignore_index=True)
    return chosen.assign(metric=chosen.metric + "_best_on_test").drop(columns="threshold")


def is_effective(rows: pd.DataFrame) -> pd.Series:
    return _counted(rows) & (rows.undefended_prediction != rows.clean_prediction)


def _counted(rows: pd.DataFrame) -> pd.Series:
    return rows.eligible & (rows.label.isna() | (rows.label == rows.clean_prediction))


def _outcomes(rows: pd.DataFrame) -> Counts:
    """Return each rate's hits and trials."""
    attacked, clean, effective = rows.prediction, rows.clean_defended_prediction, is_effective(rows)
    ineffective = _counted(rows) & ~effective
    return {
        "recovery_rate": (effective & (attacked == rows.clean_prediction), effective),
        "lost_prediction_rate": (effective & (clean != rows.clean_prediction), effective),
        "inflicted_attack_rate": (ineffective & (attacked != rows.clean_prediction), ineffective),
    }


def _rates(rows: pd.DataFrame, by: list[str], counts: Counts) -> pd.DataFrame:
    keys = rows[[*by, "source"]]
    tables = (rates(keys.assign(success=hits, eligible=trials), by) for hits, trials in counts.values())
    return pd.concat([table.assign(metric=name) for name, table in zip(counts, tables, strict=True)], ignore_index=True)


def _auroc(rows: pd.DataFrame) -> pd.Series:
    """Return the AUROC. Its variance is at most a rate's over as many photographs, so Wilson's interval is wide."""
    rows = rows[rows.counted]
    if rows.empty:
        return pd.Series(np.nan, ESTIMATE)
    area = pd.Series(roc_auc_score(np.repeat([0, 1], len(rows)), np.concatenate([rows.clean_score, rows.score])))
    low, high = wilson(area, pd.Series(len(rows) ** 2 / (rows.source.value_counts() ** 2).sum()))
    return pd.Series([area[0], low[0], high[0], len(rows)], ESTIMATE)


def _passes(rows: pd.DataFrame) -> pd.Series:
    passes = rows.recovery_passes[rows.flagged]
    return pd.Series([passes.mean(), np.nan, np.nan, len(passes) or np.nan], ESTIMATE)
