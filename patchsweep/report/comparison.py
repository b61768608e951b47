"""A sweep's jobs as a grid of attacks by defenses."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache

from patchsweep.metrics.records import attacked_digests
from patchsweep.report.job import Job
from patchsweep.report.sweep import Sweep, shortened
from patchsweep.runtime import layout
from patchsweep.runtime.hashing import digest

# The settings that decide which attacked images a job has, whatever their number.
OF_THE_ATTACK = ("victim", "data", "attack", "scenario", "transform", "location", "target", "seed")
OF_THE_DEFENSE = ("defense", "tuning", "aware")
# By attack, and then by defense.
Grid = dict[str, dict[str, Job]]


def attack_labels(sweep: Sweep, jobs: Sequence[Job]) -> dict[Job, str]:
    """Return a label for each job, which is equal for the jobs that face the same attack.

    Equal settings can still give other pixels: in another precision, or from an attacker who knows the defense.
    """
    versions: dict[str, list[dict]] = {}

    def identity(job: Job) -> tuple[str, int]:
        known = versions.setdefault(settings := _settings(job, OF_THE_ATTACK), [])
        own = attacked_digests(job.folder / layout.RECORDS) if job.finished else {}
        agreeing = (n for n, seen in enumerate(known) if all(seen.get(key, own[key]) == own[key] for key in own))
        if (version := next(agreeing, len(known))) == len(known):
            known.append({})
        known[version] |= own
        return settings, version

    def label(job: Job, jobs: Sequence[Job]) -> str:
        told = ", ".join(_telling(sweep, OF_THE_ATTACK, job, jobs)) or job.attack
        is_unclear = job.attacked_defense and sweep.has_attack_on_another_defense
        return f"{told} (against {job.attacked_defense})" if is_unclear else told

    return _labels(jobs, identity, label)


def defense_labels(sweep: Sweep, jobs: Sequence[Job]) -> dict[Job, str]:
    def label(job: Job, jobs: Sequence[Job]) -> str:
        namesakes = [other for other in jobs if sweep.defense_of(other) == sweep.defense_of(job)]
        return ", ".join([sweep.defense_of(job), *_telling(sweep, OF_THE_DEFENSE, job, namesakes)])

    return _labels(jobs, lambda job: _settings(job, OF_THE_DEFENSE), label)


@lru_cache(maxsize=2)
def entered(sweep: Sweep, *, undefended_too: bool = False) -> Grid:
    """Return a job for each pair. Where joined sweeps repeat one, the finished job with most images stands for it."""

    def size(job: Job) -> int:
        return job.description["test_images"] if job.finished else 0

    jobs = [job for job in sweep.jobs if undefended_too or job.plans_defense]
    attacks, defenses = attack_labels(sweep, jobs), defense_labels(sweep, jobs)
    grid: Grid = {}
    for job, attack in attacks.items():
        row = grid.setdefault(attack, {})
        row[defenses[job]] = max(row.get(defenses[job], job), job, key=size)
    return grid


def compared(sweep: Sweep) -> Grid:
    """Return the finished jobs, or nothing unless some attack meets two defenses."""
    grid = {attack: {d: job for d, job in row.items() if job.finished} for attack, row in entered(sweep).items()}
    return {attack: row for attack, row in grid.items() if row} if any(len(r) > 1 for r in grid.values()) else {}


def _settings(job: Job, groups: Sequence[str]) -> str:
    return digest([job.settings.get(group) for group in groups])


def _labels(
    jobs: Sequence[Job], identity: Callable[[Job], Hashable], label: Callable[[Job, Sequence[Job]], str]
) -> dict[Job, str]:
    """Label each identity among the jobs, with a job's name where no typed key tells two apart."""
    keys = {job: identity(job) for job in jobs}
    firsts = {key: job for job, key in reversed(keys.items())}
    labels = {key: label(job, list(firsts.values())) for key, job in firsts.items()}
    taken = Counter(labels.values())
    return {job: labels[key] + f" (job {firsts[key].name})" * (taken[labels[key]] > 1) for job, key in keys.items()}


def _telling(sweep: Sweep, groups: Sequence[str], job: Job, rivals: Sequence[Job]) -> Iterator[str]:
    for key in sweep.keys:
        if key.partition(".")[0] in groups and job.has(key) and len({other.value(key) for other in rivals}) > 1:
            is_option = key in job.planned["choices"]
            yield shortened(job.value(key)) if is_option else f"{key}={shortened(job.value(key))}"
