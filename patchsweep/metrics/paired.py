"""Whether one defense beats another on the attacked images that both were tested on. See docs/baselines.md."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import permutation_test

from patchsweep.metrics import precision, recovery
from patchsweep.metrics.records import read_records
from patchsweep.runtime.hashing import random_stream

LEVEL = 0.05
# Each resample of a mean average precision takes milliseconds.
RATE_RESAMPLES, NMAP_RESAMPLES = 9999, 399
# From the effective attacks of two jobs, row by row on the same images, to a two-sided p-value.
# It is 1 if the first job is not ahead.
PairedTest = Callable[[pd.DataFrame, pd.DataFrame], float]


def effective_attacks(records: Path, *, with_boxes: bool = False) -> pd.DataFrame:
    """Return the as-in-training cell's effective attacks, indexed by their pixels' digest and target."""
    columns = ["source", "target", "attacked_digest", "eligible", *recovery.COLUMNS, *precision.COLUMNS * with_boxes]
    rows = read_records(records, columns, [("patch", "=", "trained")])
    rows = rows[rows.attacked_digest.notna() & recovery.is_effective(rows)]
    keys = rows.attacked_digest.astype(str) + "/" + rows.target.fillna(-1).astype(int).astype(str)
    return rows.set_index(keys)[~keys.duplicated().to_numpy()]


def beats_all(leader: pd.DataFrame, others: Iterable[pd.DataFrame], test: PairedTest) -> bool:
    """Say whether one defense beats every other. Any one failure refutes that, so p needs no correction."""
    shared = ((other, leader.index.intersection(other.index)) for other in others)
    return all(len(keys) > 1 and test(leader.loc[keys], other.loc[keys]) < LEVEL for other, keys in shared)


def on_rates(first: pd.DataFrame, second: pd.DataFrame) -> float:
    """Return the p-value of the difference in recovery rate minus lost prediction rate."""

    def gains(rows: pd.DataFrame) -> pd.Series:
        recovered, lost = (
            rows.prediction == rows.clean_prediction,
            rows.clean_defended_prediction != rows.clean_prediction,
        )
        return recovered.astype(int) - lost

    leads = (gains(first) - gains(second)).groupby(first.source, observed=True).sum()
    leads = leads[leads != 0].to_numpy()
    if len(leads) < 2 or leads.sum() <= 0:
        return 1
    options = {"n_resamples": RATE_RESAMPLES, "batch": 500, "rng": random_stream("paired")}
    return float(permutation_test([leads], np.sum, permutation_type="samples", **options).pvalue)


def on_nmaps(first: pd.DataFrame, second: pd.DataFrame) -> float:
    """Return the p-value for adversarial plus clean nmAP, by swapping the defenses' boxes on some photographs."""
    both = pd.concat([first, second])
    scorers = [precision.scorer(both.clean_boxes.tolist(), both[c].tolist()) for c in precision.METRICS.values()]
    photographs = list(first.groupby("source", observed=True).indices.values())
    images = photographs + [indices + len(first) for indices in photographs]

    def total(chosen: np.ndarray) -> float:
        return sum(score(np.concatenate([images[int(index)] for index in chosen])) for score in scorers)

    ours, theirs = np.arange(len(images)).reshape(2, -1)
    if len(photographs) < 2 or total(ours) <= total(theirs):
        return 1
    options = {"vectorized": False, "n_resamples": NMAP_RESAMPLES, "rng": random_stream("paired")}
    test = permutation_test([ours, theirs], lambda x, y: total(x) - total(y), permutation_type="samples", **options)
    return float(test.pvalue)
