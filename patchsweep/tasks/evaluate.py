"""`task=evaluate`: obtain the attack and the defense, test one against the other, and write the records."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from torchvision.transforms.functional import to_pil_image

from patchsweep import layout, manifest
from patchsweep.attacks.base import Attack, Candidate, ImageAttack, Workbench
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import Guard
from patchsweep.defenses.none import NoDefense
from patchsweep.errors import InputError
from patchsweep.evaluation.controls import controls
from patchsweep.evaluation.cost import save_costs
from patchsweep.evaluation.coverage import check_some_have_boxes, left_out_notes
from patchsweep.evaluation.evaluator import Evaluator
from patchsweep.evaluation.examples import COUNT, attacked_images, save_examples, save_stages
from patchsweep.evaluation.records import write_records
from patchsweep.evaluation.trials import FixedAttacks, PatchesOnBoxes, PlacedPatches, Trials
from patchsweep.evaluation.tuning import Tuned
from patchsweep.files import write_json
from patchsweep.hashing import digest
from patchsweep.tasks.settings import Settings
from patchsweep.victims.accuracy import check_accuracy
from patchsweep.victims.base import Victim
from patchsweep.victims.classes import Classes

RECORDED_VERSIONS = ("patchsweep", "torch", "timm", "pillow", "numpy")
TARGETS_PER_JOB = 25
FIXED_NOTE = "Each attack is untargeted and fixed to its image, so transform, location and the test grid do not apply."
FIXED_ON_BOXES_NOTE = "Each attack is fixed to its image, so the test grid does not apply."


@dataclass(frozen=True)
class Evaluation:
    """A job whose input has passed every check."""

    settings: Settings
    bench: Workbench
    splits: Splits
    targets: list[int]
    part: list[int] | None = None  # The targets that this process tests, if not all.

    @staticmethod
    def checked(config: dict[str, Any]) -> "Evaluation":
        """Raise InputError for whatever is wrong with the job, with the cheap checks first."""
        settings = Settings.parse(config)
        if settings.report.runs:
            raise InputError("report.runs is read only by task=report. Add task=report to the command.")
        settings.logger.check()
        settings.check_suits_victim()
        settings.check_defense_suits_victim()
        if isinstance(settings.attack, ImageAttack):
            return _checked_fixed(settings, settings.attack)
        return _checked_universal(settings, settings.attack)

    def parts(self, is_parallel: bool) -> list[list[int]]:
        """The targets of each part, or nothing for a job that runs whole."""
        settings, bank = self.settings, self.settings.trainer.bank_size or 1
        # Whole banks, so that the parts fit the patches that one process would.
        most = settings.targets_per_job or is_parallel * bank * max(1, TARGETS_PER_JOB // bank)
        # On a detector the targets decide which images are tested together.
        if not 0 < most < len(self.targets) or self.bench.victim.finds_boxes:
            return []
        return [self.targets[start : start + most] for start in range(0, len(self.targets), most)]

    def limited_to(self, part: list[int]) -> "Evaluation":
        return replace(self, part=part)

    def run(self, folder: Path) -> None:
        with manifest.publishing(folder) as draft:
            self._tune_and_run(draft)

    def _tune_and_run(self, folder: Path) -> None:
        defense, own = self.settings.defense, replace(self, targets=self.part or self.targets)
        guard = defense.guard(self.bench)
        if not self.settings.is_tuned:
            own._run(guard, None, folder)
            return
        # On all the targets, so that every part chooses the same value.
        tuned = self.settings.tuning.run(defense, guard, self.settings.attack, self.bench, self.targets)
        guard.turn(tuned.value)
        # An attacker who knows the defense knows it as it was tuned.
        known = defense.model_copy(update={tuned.key: (tuned.value,)})
        replace(own, bench=replace(self.bench, defense=known))._run(guard, tuned, folder)

    def _run(self, guard: Guard, tuned: Tuned | None, folder: Path) -> None:
        attack = self.settings.attack
        guard.export(folder)
        run = (
            self._run_fixed(attack, guard, folder)
            if isinstance(attack, ImageAttack)
            else self._run_universal(attack, guard, folder)
        )
        run["notes"] = run["notes"] + left_out_notes(self.bench, self.splits.test, self.targets)
        run["warnings"] += guard.review() + (tuned.review() if tuned else [])
        run["warnings"] += self.settings.trainer.review()
        run["tuning"] = tuned and tuned.describe()
        write_json(folder / layout.DESCRIPTION, self._description(guard) | run)

    def _run_universal(self, attack: Attack, guard: Guard, folder: Path) -> dict[str, Any]:
        proposed = attack.propose(self.bench, self.targets)
        _export(proposed, folder)
        trained = [candidate for candidate in proposed if candidate.kind == "trained" and self.settings.test.controls]
        untrained = [control for candidate in trained for control in controls(candidate, self.bench.seed)]
        cells = self.settings.test.cells(self.bench.support)
        # A defense would spend most of its time on the noise, and the undefended job has the controls' curves.
        placed = PatchesOnBoxes if self.bench.victim.finds_boxes else PlacedPatches
        trials = placed(self.bench, cells, proposed + untrained, controls_everywhere=not self._is_defended)
        trained_for = attack.trained_for(self.bench)
        return self._test(trials, guard, folder) | {
            "training": trained_for and asdict(trained_for),
            "placed_as_trained": trained_for == self.bench.support,
            "notes": self.splits.notes,
            "warnings": attack.review(self.bench, proposed),
        }

    def _run_fixed(self, attack: ImageAttack, guard: Guard, folder: Path) -> dict[str, Any]:
        test = self.splits.test
        targets: Sequence[int | None] = self.targets if self.targets else [None]
        attacks = {target: attack.make(replace(self.bench, target=target), test) for target in targets}
        for target, attacked in attacks.items():
            if (patch := attacked.first_patch(test)) is not None:
                to_pil_image(patch).save(
                    folder / (layout.UNTARGETED_PATCH if target is None else layout.patch_file(target))
                )
        return self._test(FixedAttacks(self.bench, attacks, self.settings.test.controls), guard, folder) | {
            "training": None,
            "placed_as_trained": True,
            "notes": [
                *self.splits.notes,
                FIXED_ON_BOXES_NOTE if self.bench.victim.finds_boxes else FIXED_NOTE,
                *attack.describe(self.bench),
            ],
            "warnings": [warning for attacked in attacks.values() for warning in attacked.review()],
        }

    def _test(self, trials: Trials, guard: Guard, folder: Path) -> dict[str, Any]:
        victim, trainer, test = self.bench.victim, self.settings.trainer, self.splits.test
        batch_size = self.settings.test_batch_size(victim)
        evaluator = Evaluator(victim, guard, batch_size, trainer.device, trainer.enable_progress_bar)
        write_records(folder / layout.RECORDS, evaluator.records(test, trials))
        if self._is_defended:
            timed = (
                one for one in attacked_images(victim, test, trials, self.targets) if one.subject.patch == "trained"
            )
            save_costs(folder / layout.COSTS, victim, guard, islice(timed, self.settings.test.timed))
        shown = list(islice(attacked_images(victim, test, trials, self.targets), COUNT))
        examples = save_examples(folder, victim, shown, defended=self._is_defended)
        return {"examples": examples, "stages": save_stages(folder, victim, guard, shown)}

    @property
    def _is_defended(self) -> bool:
        return not isinstance(self.settings.defense, NoDefense)

    def _description(self, guard: Guard) -> dict[str, Any]:
        victim, test = self.bench.victim, self.splits.test
        parts = (self.splits.train, self.splits.validation, test)
        return {
            "victim": victim.name,
            "weights": victim.weights_digest,
            "finds_boxes": victim.finds_boxes,
            "preprocessing": asdict(victim.preprocessing),
            "targets": [{"index": index, "name": victim.classes.names[index]} for index in self.targets],
            "defense": guard.describe() if self._is_defended else None,
            "training_images": len(self.splits.train),
            "test_images": len(test),
            "test_photographs": len({example.photograph for example in test}),
            "images": digest([[(e.identity, e.label) for e in part] for part in parts]),
            "device": self.settings.trainer.device,
            "precision": self.settings.trainer.arithmetic,
            "versions": {package: version(package) for package in RECORDED_VERSIONS},
        }


def _checked_universal(settings: Settings, attack: Attack) -> Evaluation:
    if settings.victim.finds_boxes:
        settings.test.cells(settings.support)  # On a box any scale fits, so only the ranges are checked.
    else:
        settings.test.check_fit(settings.support, attack.patch_shape())
    victim = settings.victim.load()
    # On boxes of any class, a given patch's own class plays no part.
    is_aimless = settings.scenario.any_class and not attack.is_fitted
    targets = _targets(settings, victim, (lambda _: []) if is_aimless else attack.default_targets)
    splits = settings.splits(victim, victim.classes.index, fitting=attack.is_fitted)
    check_accuracy(victim, splits, settings.victim.min_accuracy, settings.trainer.device)
    splits = settings.tested(victim, splits)
    bench = settings.checked_bench(victim, splits)
    attack.check(bench, targets)
    check_some_have_boxes(bench, splits.test, targets)
    return Evaluation(settings, bench, splits, targets)


def _checked_fixed(settings: Settings, attack: ImageAttack) -> Evaluation:
    is_aimed = settings.victim.finds_boxes and attack.is_placed_on_boxes and not settings.scenario.any_class
    if not is_aimed and (settings.target.classes is not None or settings.target.sample):
        raise InputError(f"attack={attack.name} is untargeted here. Leave target out, or choose a universal attack.")
    victim = settings.victim.load()
    targets = _targets(settings, victim, lambda _: []) if is_aimed else []
    splits = settings.splits(victim, victim.classes.index, fitting=False)
    check_accuracy(victim, splits, settings.victim.min_accuracy, settings.trainer.device)
    bench = settings.checked_bench(victim, splits)
    attack.check(bench)
    usable = attack.select(bench, splits.test)
    left_out = len(splits.test) - len(usable)
    notes = [f"Test images left out for having no attacked version: {left_out}."] if left_out else []
    splits = settings.tested(victim, replace(splits, test=usable, notes=splits.notes + notes))
    check_some_have_boxes(bench, splits.test, targets)
    return Evaluation(settings, bench, splits, targets)


def _targets(settings: Settings, victim: Victim, default: Callable[[Classes], list[int]]) -> list[int]:
    return settings.target.resolve(victim.classes, lambda own: default(own) or [own.index(victim.usual_target)])


def _export(candidates: Sequence[Candidate], folder: Path) -> None:
    for candidate in candidates:
        candidate.patch.save(folder / layout.patch_file(candidate.target, candidate.kind))
    histories = [c.history.assign(target=c.target, patch=c.kind) for c in candidates if c.history is not None]
    if histories:
        pd.concat(histories, ignore_index=True).to_parquet(folder / layout.HISTORY)
