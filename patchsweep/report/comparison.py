"""A sweep's jobs as a grid of attacks by defenses."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from patchsweep.hashing import digest
from patchsweep.report.sweep import Job, Sweep, shortened

# The settings that decide which attacked images a job has, whatever their number.
OF_THE_ATTACK = ("victim", "data", "attack", "scenario", "transform", "location", "target", "seed")
OF_THE_DEFENSE = ("defense",)


def attack_labels(sweep: Sweep) -> dict[Job, str]:
    """Equal for the defended jobs that face the same attack."""

    def label(job: Job, jobs: Sequence[Job]) -> str:
        return ", ".join(_telling(sweep, OF_THE_ATTACK, job, jobs)) or job.settings["attack"]["name"]

    return _labels(sweep, OF_THE_ATTACK, label)


def defense_labels(sweep: Sweep) -> dict[Job, str]:
    def label(job: Job, jobs: Sequence[Job]) -> str:
        namesakes = [other for other in jobs if sweep.defense_of(other) == sweep.defense_of(job)]
        return ", ".join([sweep.defense_of(job), *_telling(sweep, OF_THE_DEFENSE, job, namesakes)])

    return _labels(sweep, OF_THE_DEFENSE, label)


def compared(sweep: Sweep) -> dict[str, dict[str, Job]]:
    """By attack and then by defense. Empty unless some attack meets two defenses.

    Of jobs that repeat a pair, as joined sweeps can, the one with the most test images stands for it.
    """
    attacks, defenses = attack_labels(sweep), defense_labels(sweep)
    grid: dict[str, dict[str, Job]] = {}
    for job in sweep.defended:
        row = grid.setdefault(attacks[job], {})
        row[defenses[job]] = max(row.get(defenses[job], job), job, key=lambda one: one.description["test_images"])
    return grid if any(len(row) > 1 for row in grid.values()) else {}


def _labels(sweep: Sweep, groups: Sequence[str], label: Callable[[Job, Sequence[Job]], str]) -> dict[Job, str]:
    """One for each distinct setting of the groups, with a job's name where no typed key tells two apart."""
    settings = {job: digest([job.settings.get(group) for group in groups]) for job in sweep.defended}
    firsts = {settings[job]: job for job in reversed(sweep.defended)}
    labels = {key: label(job, list(firsts.values())) for key, job in firsts.items()}
    taken = Counter(labels.values())
    return {job: labels[key] + f" (job {firsts[key].name})" * (taken[labels[key]] > 1) for job, key in settings.items()}


def _telling(sweep: Sweep, groups: Sequence[str], job: Job, rivals: Sequence[Job]) -> Iterator[str]:
    for key in sweep.keys:
        if key.partition(".")[0] in groups and job.has(key) and len({other.value(key) for other in rivals}) > 1:
            is_option = key in job.planned["choices"]
            yield shortened(job.value(key)) if is_option else f"{key}={shortened(job.value(key))}"
