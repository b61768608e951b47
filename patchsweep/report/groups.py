"""The top, middle and worst target classes, as the patch study bins them."""

import pandas as pd

from patchsweep.metrics.summary import axes_of
from patchsweep.report.sweep import Sweep

LOCATION_GROUP_SIZE = 15


def target_groups(rates: pd.DataFrame, most: int) -> dict[str, list[int]]:
    """Rank targets by their mean `value`. The groups never overlap, and under three targets make just one."""
    ranked = rates.groupby("target").value.mean().dropna().sort_values(ascending=False, kind="stable").index.tolist()
    size = min(most, len(ranked) // 3)
    if size == 0:
        return {"all": ranked} if ranked else {}
    start = (len(ranked) - size) // 2
    return {"top": ranked[:size], "middle": ranked[start : start + size], "worst": ranked[-size:]}


def target_names(sweep: Sweep) -> dict[int, str]:
    """Return the names of the classifiers' targets, which alone are ranked and grouped."""
    jobs = [job for job in sweep.finished if not job.task.places_on_objects]
    return {target["index"]: target["name"] for job in jobs for target in job.description["targets"]}


def location_groups(sweep: Sweep) -> pd.DataFrame:
    """Return Figure 8's tables, with a row per group of classes, job and test location, if any was tested."""
    parts = []
    for job in sweep.finished:
        rows = job.summary[(job.summary.metric == "success_rate") & (job.summary.patch == job.strongest)]
        rows = rows[axes_of(rows) == "location"]
        parts += [rows.assign(job=job.name, location=job.settings["location"]["name"])] if len(rows) else []
    if not parts:
        return pd.DataFrame()
    rates, names = pd.concat(parts).dropna(subset="value"), target_names(sweep)
    table = []
    for group, targets in target_groups(rates, LOCATION_GROUP_SIZE).items():
        chosen = rates[rates.target.isin(targets)]
        for (job, trained, tested), rows in chosen.groupby(["job", "location", "test_location"], sort=False):
            values = rows.set_index("target").value
            table.append(
                {
                    **{"group": group, "job": job, "location": trained, "test_location": tested},
                    **{"classes": len(values), "mean": values.mean(), "std": values.std()},
                    **{"best_class": names[values.idxmax()], "best": values.max()},
                    **{"worst_class": names[values.idxmin()], "worst": values.min()},
                }
            )
    return pd.DataFrame(table)
