import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, mannwhitneyu, norm

from patchsweep.metrics.recovery import PAPER_THRESHOLDS, at_thresholds, best_on_test, defense_metrics, tradeoff


def records(seed, count=200, threshold=0.5):
    random = np.random.default_rng(seed)

    def mostly_zero(share):
        return (random.random(count) > share) * random.integers(1, 4, count)

    rows = pd.DataFrame(
        {
            **{"patch": "trained", "source": np.arange(count).astype(str), "eligible": random.random(count) < 0.9},
            **{"label": np.where(random.random(count) < 0.3, np.nan, mostly_zero(0.8)), "clean_prediction": 0},
            **{"undefended_prediction": mostly_zero(0.3), "recovered_prediction": mostly_zero(0.7)},
            **{"clean_recovered_prediction": mostly_zero(0.4), "recovery_passes": random.integers(0, 9, count)},
            **{"score": random.beta(3, 1, count).round(2), "clean_score": random.beta(1, 3, count).round(2)},
        }
    )
    rows["flagged"], rows["clean_flagged"] = rows.score > threshold, rows.clean_score > threshold
    rows["prediction"] = np.where(rows.flagged, rows.recovered_prediction, rows.undefended_prediction)
    rows["clean_defended_prediction"] = np.where(rows.clean_flagged, rows.clean_recovered_prediction, 0)
    return rows


def counted_by_hand(rows):
    counted = [row for row in rows.itertuples() if row.eligible and not row.label > 0]
    effective = [row for row in counted if row.undefended_prediction != 0]
    return counted, {
        "recovery_rate": [row.prediction == 0 for row in effective],
        "lost_prediction_rate": [row.clean_defended_prediction != 0 for row in effective],
        "inflicted_attack_rate": [row.prediction != 0 for row in counted if row.undefended_prediction == 0],
        "effective_attack_rate": [row.undefended_prediction != 0 for row in counted],
        "detection_rate": [row.flagged for row in counted],
        "false_alarm_rate": [row.clean_flagged for row in counted],
    }


@pytest.mark.parametrize("seed", range(3))
def test_each_metric_is_the_papers_count(seed):
    rows = records(seed)
    metrics, (counted, outcomes) = defense_metrics(rows, ["patch"]).set_index("metric"), counted_by_hand(rows)
    for name, hits in outcomes.items():
        interval = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
        expected = [np.mean(hits), *interval, len(hits)]
        assert metrics.loc[name, ["value", "low", "high", "n"]].tolist() == pytest.approx(expected)
    right = [row.flagged for row in counted] + [not row.clean_flagged for row in counted]
    assert metrics.value["detection_accuracy"] == pytest.approx(np.mean(right))
    ranks = mannwhitneyu([row.score for row in counted], [row.clean_score for row in counted]).statistic
    assert metrics.value["detection_auroc"] == pytest.approx(ranks / len(counted) ** 2)
    assert metrics.value["recovery_passes"] == pytest.approx(np.mean([r.recovery_passes for r in counted if r.flagged]))


def test_the_curve_equals_running_the_defense_at_each_threshold():
    curve = tradeoff(at_thresholds(records(0), PAPER_THRESHOLDS), []).set_index(["threshold", "metric"]).value
    runs = {threshold: counted_by_hand(records(0, threshold=threshold))[1] for threshold in PAPER_THRESHOLDS}
    for (threshold, metric), value in curve.items():
        assert value == pytest.approx(np.mean(runs[threshold][metric]))
    pairs = [(np.mean(run["recovery_rate"]), np.mean(run["lost_prediction_rate"])) for run in runs.values()]
    best = max(pairs, key=lambda pair: pair[0] - pair[1])
    assert best_on_test(at_thresholds(records(0), PAPER_THRESHOLDS), ["patch"]).value.tolist() == pytest.approx(best)


def test_rates_with_nothing_to_count_are_empty():
    harmless = records(0).assign(undefended_prediction=0)
    metrics = pd.concat(
        [defense_metrics(harmless, ["patch"]), best_on_test(at_thresholds(harmless, PAPER_THRESHOLDS), ["patch"])]
    ).set_index("metric")
    undefined = metrics.index.str.startswith(("recovery_rate", "lost"))
    assert metrics[undefined][["value", "low", "high", "n"]].isna().all(axis=None) and undefined.sum() == 4
    assert metrics[~undefined].value.notna().all()
    assert defense_metrics(records(0).assign(eligible=False), ["patch"]).value.isna().all()


def test_the_aurocs_interval_covers_the_truth_when_crops_are_alike():
    random, trials, photographs, crops = np.random.default_rng(0), 200, 12, 4
    rows = records(0, trials * photographs * crops).assign(eligible=True, label=0)
    rows["source"], rows["patch"] = rows.index // crops, rows.index // (crops * photographs)
    for column, shift in [("score", 2), ("clean_score", 0)]:
        rows[column] = random.normal(shift, 1, trials * photographs).repeat(crops)
    areas, truth = defense_metrics(rows, ["patch"]).query("metric == 'detection_auroc'"), norm.cdf(2 / 2**0.5)
    assert ((areas.low <= truth) & (truth <= areas.high)).mean() >= 0.95
