"""`task=evaluate`: building an evaluation from a job's settings."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from patchsweep.attacks.eot import OptimisedPatch
from patchsweep.attacks.transfer import TransferAttack
from patchsweep.commands.settings import Settings
from patchsweep.errors import InputError
from patchsweep.evaluation.job import Evaluation
from patchsweep.victims.accuracy import check_accuracy
from patchsweep.victims.agreement import check_agreement
from patchsweep.victims.base import Victim
from patchsweep.victims.classes import Classes

log = logging.getLogger(__name__)
TARGETS_PER_JOB = 25


def checked(config: dict[str, Any], load: Callable[[], Victim] | None = None) -> Evaluation:
    """Raise InputError for whatever is wrong with the job, with the cheap checks first. `load` gives its victim."""
    settings = Settings.parse(config)
    _check_settings(settings)
    victim, runtime = (load or settings.victim.load)(), settings.runtime()
    settings, replaced = _suited_to(victim, settings)
    attack = settings.attack
    targets = _targets(settings, victim)
    splits = settings.splits(victim, victim.classes.index, fitting=attack.is_fitted)
    check_accuracy(victim, splits, settings.victim.min_accuracy, runtime)
    check_agreement(victim, splits, settings.victim.min_accuracy, runtime)
    left_out = len(splits.test) - len(usable := attack.select(victim, splits))
    notes = [f"Test images left out for having no attacked version: {left_out}."] * bool(left_out)
    splits = settings.tested(victim, replace(splits, test=usable, notes=splits.notes + notes))
    threat = replace(settings.threat, patch_bound=attack.patch_bound(victim, settings.threat))
    job = Evaluation(
        victim,
        attack,
        settings.defense,
        threat,
        targets,
        splits,
        settings.test,
        settings.tuning.images,
        runtime,
        settings.aware,
        replaced,
    )
    job.check()
    return job


def parts_of(job: Evaluation, targets_per_job: int | None, is_parallel: bool) -> list[list[int]]:
    """Return the targets of each part, or nothing for a job that runs whole."""
    bank = job.runtime.trainer.bank_size or 1
    # Parts hold whole banks, so that they fit the patches that one process would.
    most = targets_per_job or is_parallel * bank * max(1, TARGETS_PER_JOB // bank)
    # Where patches lie on objects, the targets decide which images are tested.
    if not 0 < most < len(job.targets) or job.victim.task.places_on_objects:
        return []
    return [job.targets[start : start + most] for start in range(0, len(job.targets), most)]


def _check_settings(settings: Settings) -> None:
    task, attack, support = settings.victim.task, settings.attack, settings.threat.support
    if settings.report.runs:
        raise InputError("report.runs is read only by task=report. Add task=report to the command.")
    settings.logger.check()
    if task.name not in attack.tasks:
        raise InputError(f"attack={attack.name} {task.attack_advice}")
    supports = [*settings.test.cells(support).values(), settings.test.base.over(support)]
    task.check_threat(settings.threat, supports, shape := attack.patch_shape())
    settings.check_defense_suits_victim()
    if shape:
        settings.test.check_fit(task, support, shape)


def _suited_to(victim: Victim, settings: Settings) -> tuple[Settings, str | None]:
    """Return the settings with the attack that will run, and the name of any that it replaces.

    A victim without a gradient gets the black-box attack. That is untargeted on a classifier, so it would not answer
    a user who names a target.
    """
    if isinstance(attack := settings.attack, OptimisedPatch) and attack.surrogates:
        return settings.model_copy(update={"attack": TransferAttack.of(attack)}), None
    is_aimed = not victim.task.places_on_objects and (settings.target.classes is not None or settings.target.sample)
    if is_aimed or (other := settings.attack.without_gradient(victim, settings.threat)) is None or victim.has_gradient:
        return settings, None
    log.warning("The victim has no gradient, so attack=%s runs in place of attack=%s", other.name, settings.attack.name)
    return settings.model_copy(update={"attack": other}), settings.attack.name


def _targets(settings: Settings, victim: Victim) -> list[int]:
    attack, threat = settings.attack, settings.threat
    if attack.takes_targets(victim, threat):

        def default(classes: Classes) -> list[int]:
            own = attack.default_targets(classes, threat)
            return [classes.index(victim.default_target)] if own is None else own

        return settings.target.resolve(victim.classes, default)
    if settings.target.classes is not None or settings.target.sample:
        raise InputError(f"attack={attack.name} is untargeted here. Leave target out, or choose a universal attack.")
    return []
