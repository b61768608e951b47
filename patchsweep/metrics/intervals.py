"""Rates with 95% intervals that allow for rows of one photograph being alike. See docs/method.md."""

from statistics import NormalDist

import numpy as np
import pandas as pd

Z = NormalDist().inv_cdf(0.975)
# The weight, in photographs, of the worst case: that all rows of a photograph agree.
PRIOR_WEIGHT = 0.5
ESTIMATE = ["value", "low", "high", "n"]


def rates(rows: pd.DataFrame, by: list[str], *, hit: str = "success", trial: str = "eligible") -> pd.DataFrame:
    """Return a row per group of `by`, with value, low, high and n, which are empty if it has no trial."""
    per_source = rows.groupby([*by, "source"], dropna=False, observed=True, sort=False)[[hit, trial]].sum()
    hits, trials = per_source[hit].astype(float), per_source[trial].astype(float)
    terms = pd.DataFrame(
        {"h": hits, "m": trials, "hh": hits**2, "hm": hits * trials, "mm": trials**2, "sources": trials > 0}
    )
    sums = terms.reset_index().groupby(by, dropna=False, observed=True, sort=False)[list(terms)].sum()

    n = sums.m.where(sums.m > 0)
    rate = sums.h / n
    observed = (sums.hh - 2 * rate * sums.hm + rate**2 * sums.mm) * sums.sources / (sums.sources - 1).clip(lower=1)
    worst = rate * (1 - rate) * sums.mm
    prior = PRIOR_WEIGHT * sums.mm / sums.sources
    share_of_worst = ((observed + prior) / (worst + prior)).clip(upper=1).where(sums.sources > 1, 1)
    low, high = wilson(rate, np.minimum(n, n**2 / sums.mm / share_of_worst))
    return pd.DataFrame({"value": rate, "low": low, "high": high, "n": n.astype("Int64")}).reset_index()


def wilson(rate: pd.Series, size: pd.Series) -> tuple[pd.Series, pd.Series]:
    pull = Z**2 / size
    centre = (rate + pull / 2) / (1 + pull)
    half = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    # Rounding must not leave a rate of 0 or 1 outside its own interval.
    return (centre - half).clip(0, rate), (centre + half).clip(rate, 1)
