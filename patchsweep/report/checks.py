"""The signs of a weak evaluation, after Carlini et al. (2019) and AutoAttack. See docs/attacks.md."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations
from typing import Any, NamedTuple

import pandas as pd

from patchsweep.attacks.base import NEAR_ZERO, UNTRAINED
from patchsweep.metrics.records import CELL, read_records
from patchsweep.metrics.summary import AS_TRAINED, axes_of
from patchsweep.report.job import Job
from patchsweep.report.sweep import Sweep
from patchsweep.report.text import with_interval
from patchsweep.runtime import layout
from patchsweep.runtime.hashing import digest

# The settings that leave a job's images, model and threat as they are.
COMPARED = ("victim", "data", "scenario", "location", "target", "defense", "aware")
EFFORT_KEYS = {"attack.steps": "steps", "attack.max_steps": "steps", "attack.queries": "steps", "attack.size": "size"}
WHITE_BOX = ("per_image", "worst_case")


class Check(NamedTuple):
    job: str
    check: str
    passed: bool
    detail: str


@lru_cache(maxsize=1)
def checks(sweep: Sweep) -> pd.DataFrame:
    """Return a row for each check that the sweep's jobs allow."""
    found = [check for job in sweep.finished for check in _within(job)]
    alike: dict[str, list[Job]] = {}
    for job in sweep.finished:
        alike.setdefault(digest([job.settings.get(group) for group in (*COMPARED, "seed")]), []).append(job)
    found += [check for jobs in alike.values() for pair in permutations(jobs, 2) for check in _between(*pair)]
    return pd.DataFrame(found, columns=list(Check._fields))


def failed_checks(sweep: Sweep) -> list[str]:
    failed = checks(sweep).query("passed == False").groupby(["check", "job"], sort=False).head(1)
    return [f"Job {row.job} fails the check that {row.check}. {row.detail}" for row in failed.itertuples()]


def _at_least(job: Job, check: str, strong: pd.DataFrame, weak: pd.DataFrame, advice: str) -> Iterator[Check]:
    """A rate fails if it is the lower one and each lies outside the other's interval, which chance seldom does."""
    if strong.value.notna().any() and weak.value.notna().any():
        passed = bool(strong.high.iloc[0] >= weak.value.iloc[0] or strong.value.iloc[0] >= weak.low.iloc[0])
        figures = f"Success is {with_interval(strong)} against {with_interval(weak)}."
        yield Check(job.name, check, passed, figures + f" {advice}" * (not passed))


def _within(job: Job) -> Iterator[Check]:
    success, is_made_here = job.rates(), not job.description.get("attack", {"is_given": True})["is_given"]
    controls = pd.concat([job.rates(patch=kind) for kind in UNTRAINED]).nlargest(1, "value")
    # Old formats do not say whether the attack was made here. A certificate may leave nothing to win.
    has_certified = (job.summary.metric.str.startswith("certified") & (job.summary.value > 0)).any()
    if is_made_here and success.value.notna().any() and not has_certified:
        floor = controls.value.max() if len(controls) else 0
        passed = bool(success.value.item() >= NEAR_ZERO and (success.value.item() > floor or floor == 1))
        advice = (
            " That may mean a weak attack or a target out of reach, and is no evidence of safety."
            + " Try target=none." * bool(job.description["targets"] and not job.task.places_on_objects)
            + " attack=worst_case is the strongest attack." * (job.attack != "worst_case")
        )
        figures = (
            f"Success is {with_interval(success)}"
            + f", and the better control's {with_interval(controls)}" * len(controls)
            + "."
        )
        yield Check(
            job.name,
            "the attack is clearly stronger than a grey or a random patch",
            passed,
            figures + advice * (not passed),
        )
    if job.is_aware:
        advice = "The defense may hide its gradient."
        check = "the aware attack is not clearly weaker than the unaware one"
        yield from _at_least(job, check, job.rates(patch="aware"), job.rates(patch="trained"), advice)
    if len(by_scale := job.rates(cells="scale").sort_values("test_scale")) > 1:
        advice = "The patch may be too far outside its training range."
        yield from _at_least(job, "success does not clearly fall with size", by_scale.tail(1), by_scale.head(1), advice)
    if job.is_defended:
        yield from _of_defense(job)


def _of_defense(job: Job) -> Iterator[Check]:
    columns = ["image", "patch", "certified", "prediction", "clean_prediction", "clean_defended_prediction"]
    rows = read_records(job.folder / layout.RECORDS, [*columns, *CELL], [("patch", "in", ["trained", "aware"])])
    clean = rows.drop_duplicates("image")
    kept = (clean.clean_defended_prediction == clean.clean_prediction).mean()
    advice = " It blinds the model, so a low success rate says nothing for it." * bool(kept < 1 / 2)
    figures = f"It keeps {kept:.0%} of them."
    yield Check(job.name, "the defense keeps most clean predictions", bool(kept >= 1 / 2), figures + advice)
    # The grid's other cells may hold larger patches than the certificate covers.
    if job.description.get("certifies_attack"):
        rows = rows[(axes_of(rows) == AS_TRAINED) & rows.certified.eq(True) & rows.prediction.notna()]
        fallen = rows[rows.prediction != rows.clean_defended_prediction].image.nunique()
        figures = f"{fallen} of {rows.image.nunique()} fell." + " The certificate is wrong." * bool(fallen)
        if len(rows):
            yield Check(job.name, "no certified image falls", not fallen, figures)


def _between(job: Job, other: Job) -> Iterator[Check]:
    """Yield the checks by which `job` should be at least as strong as `other`."""
    ours, theirs = _attack_settings(job), _attack_settings(other)
    differing = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    than = f"Compare it with job {other.name}."
    is_same_threat = not any(key.startswith("transform") or key == "attack.size" for key in differing)
    if job.attack in WHITE_BOX and other.attack == "black_box" and is_same_threat:
        advice = f"The gradient may be masked. {than}"
        yield from _at_least(
            job, "the white-box attack is not clearly weaker than the black-box one", job.rates(), other.rates(), advice
        )
    elif len(differing) == 1 and (what := EFFORT_KEYS.get(key := differing.pop())):
        # A universal patch's size is its resolution.
        is_larger = isinstance(ours[key], int) and isinstance(theirs[key], int) and ours[key] > theirs[key]
        if is_larger and (what == "steps" or not job.description.get("attack", {"is_universal": True})["is_universal"]):
            yield from _at_least(
                job,
                f"success does not clearly fall with {what}",
                job.rates(),
                other.rates(),
                f"The optimiser may be stuck. {than}",
            )


def _attack_settings(job: Job) -> dict[str, Any]:
    return {f"{group}.{key}": value for group in ("attack", "transform") for key, value in job.settings[group].items()}
