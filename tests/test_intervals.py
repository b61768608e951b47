import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from patchsweep.metrics.intervals import rates


def estimate(successes, sources, eligible=True):
    rows = pd.DataFrame({"group": 0, "source": sources, "success": successes, "eligible": eligible})
    return rates(rows, ["group"]).iloc[0]


@given(st.integers(1, 300), st.floats(0, 1))
def test_independent_images_get_wilsons_interval(n, share):
    hits = round(n * share)
    found = estimate(np.arange(n) < hits, np.arange(n))
    expected = stats.binomtest(hits, n).proportion_ci(method="wilson")
    assert (found.value, found.n) == (hits / n, n)
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high), abs=1e-9)
    assert found.low <= found.value <= found.high


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_repeating_each_photograph_adds_no_certainty(hits):
    once = estimate(np.arange(20) < hits, np.arange(20))
    repeated = estimate(np.tile(np.arange(20) < hits, 50), np.tile(np.arange(20), 50))
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))
    assert repeated.high - repeated.low > 0.15


def test_many_photographs_give_the_cluster_bootstraps_interval():
    rng = np.random.default_rng(0)
    successes = rng.random((500, 8)) < rng.beta(2, 2, (500, 1))
    found = estimate(successes.ravel(), np.repeat(np.arange(500), 8))
    expected = stats.bootstrap([successes.mean(axis=1)], np.mean, rng=rng).confidence_interval
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high), abs=0.002)


@pytest.mark.parametrize(("photographs", "crops"), [(3, 12), (6, 12), (20, 5), (100, 5)])
@pytest.mark.parametrize("correlation", [0.02, 0.3, 0.8])
@pytest.mark.parametrize("true_rate", [0.05, 0.5, 0.85])
def test_coverage(photographs, crops, correlation, true_rate):
    rng, trials = np.random.default_rng(0), 1000
    concentration = 1 / correlation - 1
    chances = rng.beta(true_rate * concentration, (1 - true_rate) * concentration, (trials, photographs, 1))
    successes = rng.random((trials, photographs, crops)) < chances
    trial, source, _ = np.indices(successes.shape).reshape(3, -1)
    rows = pd.DataFrame({"trial": trial, "source": source, "success": successes.ravel(), "eligible": True})
    found = rates(rows, ["trial"])
    # Wilson's interval itself dips to 0.9 for one success in three.
    assert ((found.low <= true_rate) & (true_rate <= found.high)).mean() >= (0.925 if photographs > 3 else 0.9)


def test_a_rate_of_nothing_is_empty():
    assert estimate([False, False], ["a", "b"], eligible=False)[["value", "low", "high", "n"]].isna().all()
