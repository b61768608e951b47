"""One evaluation: fit the defense, tune it, make the attack, test one against the other, and write the records."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from patchsweep.attacks.base import UNTRAINED, Attack, AttackResult, Perturbation
from patchsweep.attacks.universal import UniversalAttack
from patchsweep.data.example import Example
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import DefendedModel, Defense
from patchsweep.defenses.none import Undefended
from patchsweep.errors import InputError
from patchsweep.evaluation.cost import costs
from patchsweep.evaluation.detections import write_detections
from patchsweep.evaluation.evaluator import Evaluator
from patchsweep.evaluation.examples import COUNT, attacked_images, save_examples, save_stages
from patchsweep.evaluation.grid import Grid
from patchsweep.evaluation.scoring import ATTACKS, records
from patchsweep.evaluation.tuning import Tuned, tune
from patchsweep.metrics.records import write_records
from patchsweep.runtime import layout, manifest
from patchsweep.runtime.files import write_json
from patchsweep.runtime.fingerprints import code_fingerprint, is_shipped, library_versions
from patchsweep.runtime.hashing import digest, pixels_digest
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.clean import missing_from, references
from patchsweep.victims.screening import Screen


@dataclass(frozen=True)
class Evaluation:
    victim: Victim
    attack: Attack
    defense: Defense
    threat: ThreatModel
    targets: list[int]
    splits: Splits
    grid: Grid
    tuning_images: int
    runtime: Runtime
    aware: bool = True
    replaced_attack: str | None = None  # The one that the user chose, if the victim cannot take it.

    @property
    def is_tuned(self) -> bool:
        return len(self.defense.candidates) > 1

    @cached_property
    def undefended(self) -> Undefended:
        return Undefended(self.victim, Screen(self.victim).predict if self.grid.screen else None)

    def check(self) -> None:
        """Raise InputError for whatever would stop the job."""
        self.runtime.trainer.check_picklable(self.victim, self.victim.name)
        self.defense.check(self.victim, self.threat, self.splits.without_test(), self.runtime)
        if self.is_tuned:
            self._check_tuning()
        self.attack.check(self.victim, self.threat, self.targets, self.splits, self.runtime)
        for name, count in self._without_objects().items():
            if count == len(self.splits.test):
                raise InputError(
                    f"{missing_from(self.splits.test)} no {name} in the {count} test images, so there is nothing to "
                    "hide. Change the images or target.classes, or lower victim.confidence."
                )

    def run(self, folder: Path, part: Sequence[int] | None = None) -> None:
        """Do the whole job, and write its files into `folder`. `part` holds the targets to test, if not all."""
        with manifest.publishing(folder) as draft:
            model = self.fit_defense()
            # Tuning sees all the targets, so that every part chooses the same value.
            tuned = self._tune(model) if self.is_tuned else None
            own = replace(self, targets=list(part or self.targets))
            own._test(model.at(tuned.value) if tuned else model, tuned, draft)

    def fit_defense(self) -> DefendedModel:
        return self.defense.fit(self.victim, self.threat, self.splits.without_test(), self.runtime)

    def evaluator(self, model: DefendedModel, examples: Sequence[Example], label: str = "Testing") -> Evaluator:
        is_plain = isinstance(model, Undefended)
        size = self.grid.batch_size or self.runtime.trainer.test_batch_size(self.victim.bytes_per_image, is_plain)
        return Evaluator(self.undefended if is_plain else model, examples, self.runtime, size, label)

    def _check_tuning(self) -> None:
        fix = f"or set one value, as in defense.{self.defense.hyperparameter}={self.defense.candidates[0]:g}."
        if not self.splits.validation:
            raise InputError(
                f"defense={self.defense.name} is tuned on validation images, and the split leaves none. "
                f"Add images, raise data.validation_fraction, {fix}"
            )
        if (other := self.attack.for_tuning(self.victim.task)) is not self.attack and not other.is_universal:
            try:
                other.check(self.victim, self.threat, self.targets, self.splits, self.runtime)
            except InputError as error:
                raise InputError(f"Tuning needs attack={other.name}. {error} Put that right, {fix}") from error

    def _attacked(self, attack: Attack, splits: Splits, model: DefendedModel | None = None) -> AttackResult:
        run = partial(attack.run, model or self.undefended, self.threat, self.targets, splits, self.runtime)
        if type(attack).run is UniversalAttack.run or is_shipped(attack):
            return run()
        # A user's recipe may leave anything out, so the key gets all that the attack was given.
        images = [(example.identity, example.truth) for example in splits.train + splits.validation + splits.test]
        given = digest(
            code_fingerprint(attack),
            asdict(self.threat),
            self.targets,
            images,
            self.runtime.seed,
            model and model.fingerprint,
        )
        result = run()
        keyed = [replace(one, recipe=one.recipe | {"given": [given, n]}) for n, one in enumerate(result.perturbations)]
        return replace(result, perturbations=keyed)

    def _with_aware(self, unaware: AttackResult, model: DefendedModel) -> AttackResult:
        """Add the attack that is made against the tuned defense."""
        if isinstance(model, Undefended) or not self.aware or (attack := self.attack.aware(self.victim.task)) is None:
            return unaware
        found = self._attacked(attack, self.splits, model)
        aware = [replace(one, kind="aware") for one in found.perturbations if one.kind == "trained"]
        if not any(one.effort for one in aware) and self._first_pixels(aware) == self._first_pixels(
            unaware.perturbations
        ):
            return unaware  # It is a user's attack that pays no heed to the defense.
        warnings = list(dict.fromkeys(unaware.warnings + found.warnings))
        return replace(unaware, perturbations=unaware.perturbations + aware, warnings=warnings)

    def _first_pixels(self, perturbations: Sequence[Perturbation]) -> list[str]:
        made = [one for one in perturbations if one.kind in ATTACKS]
        shown = attacked_images(self.victim, self.splits.test, made, self.threat.support)
        return [pixels_digest(one.attacked) for one in islice(shown, COUNT * len(made))]

    def _tune(self, model: DefendedModel) -> Tuned:
        splits = replace(self.splits, test=self.splits.validation[: self.tuning_images])
        attack = self.attack.for_tuning(self.victim.task)
        attacked = self._attacked(attack, splits)
        return tune(self.evaluator(model, splits.test, "Tuning"), self.undefended, attacked.perturbations, self.threat)

    def _test(self, model: DefendedModel, tuned: Tuned | None, folder: Path) -> None:
        victim, threat, test = self.victim, self.threat, self.splits.test
        is_defended = not isinstance(model, Undefended)
        model.export(folder)
        attack = self.attack.knowing(model.tuned_defense)
        attacked = self._with_aware(self._attacked(attack, self.splits), model)
        perturbations = [one for one in attacked.perturbations if self.grid.controls or one.kind not in UNTRAINED]
        _export(perturbations, folder)
        cells = {
            cell: ranges for cell, ranges in self.grid.cells(threat.support).items() if attack.is_universal or not cell
        }
        rows = records(
            self.evaluator(model, test),
            self.undefended,
            perturbations,
            cells,
            threat,
            certify=True,
            worst=attack.is_ensemble,
        )
        write_records(folder / layout.RECORDS, rows)
        if any(example.objects is not None for example in test):
            write_detections(folder, self.evaluator(model, test, "Ranking boxes"), perturbations, threat)
        if is_defended:
            timed = attacked_images(victim, test, [p for p in perturbations if p.kind == "trained"], threat.support)
            costs(model, islice(timed, self.grid.timed), self.runtime).to_parquet(folder / layout.COSTS)
        shown = list(islice(attacked_images(victim, test, perturbations, threat.support), COUNT))
        left_out = [
            f"Left out of the success rate, since {missing_from(test).lower()} no {name} in them: "
            f"{count} of {len(test)} test images."
            for name, count in self._without_objects().items()
            if count
        ]
        warnings = [*attacked.warnings, *model.warnings(threat), *(tuned.warnings() if tuned else [])]
        if self.replaced_attack:
            warnings.append(
                f"The victim has no gradient, so attack={attack.name} ran in place of attack={self.replaced_attack}, "
                f"with a patch of the same area for each image. {victim.gradient_advice}"
            )
        facts = model.describe()
        outcome = {
            "attack": {
                "name": attack.name,
                "is_universal": attack.is_universal,
                "is_given": attack.aware(victim.task) is None,
            },
            "certifies_attack": model.can_certify(threat) and threat.patch_bound <= facts.get("patch_bound", math.inf),
            "efforts": [{"target": p.target, "patch": p.kind} | asdict(p.effort) for p in perturbations if p.effort],
            "defense": facts if is_defended else None,
            "tuning": tuned and tuned.describe(),
            "examples": save_examples(folder, victim, shown, defended=is_defended),
            "stages": save_stages(folder, model, shown),
            "training": attacked.trained_for and asdict(attacked.trained_for),
            "placed_as_trained": attacked.trained_for == threat.support or not attack.is_universal,
            "notes": [*self.splits.notes, *attacked.notes, *left_out],
            "warnings": [*warnings, *victim.warnings, *self.runtime.trainer.warnings()],
        }
        write_json(folder / layout.DESCRIPTION, self._inputs() | outcome)

    def _without_objects(self) -> dict[str, int]:
        """Count, by the name of each target, the test images that have nothing for a patch to lie on."""
        if not self.victim.task.places_on_objects:
            return {}
        targets = {} if self.threat.any_class else {self.victim.classes.names[t]: t for t in self.targets}
        clean = references(self.victim, self.splits.test, self.runtime)
        return {
            name: sum(not self.victim.task.can_patch(one, target, self.threat) for one in clean)
            for name, target in (targets.items() or [("object", None)])
        }

    def _inputs(self) -> dict[str, Any]:
        victim, test = self.victim, self.splits.test
        parts = (self.splits.train, self.splits.validation, test)
        return {
            "victim": victim.name,
            "weights": victim.weights_digest,
            "task": victim.task.name,
            "preprocessing": asdict(victim.preprocessing),
            "targets": [{"index": index, "name": victim.classes.names[index]} for index in self.targets],
            "training_images": len(self.splits.train),
            "test_images": len(test),
            "test_photographs": len({example.photograph for example in test}),
            "images": digest([[(e.identity, e.truth) for e in part] for part in parts]),
            "device": self.runtime.device,
            "precision": self.runtime.trainer.arithmetic,
            "versions": library_versions(),
        }


def _export(perturbations: Sequence[Perturbation], folder: Path) -> None:
    for one in perturbations:
        if one.save:
            one.save(folder / layout.patch_file(one.target, one.kind))
    if histories := [p.history.assign(target=p.target, patch=p.kind) for p in perturbations if p.history is not None]:
        pd.concat(histories, ignore_index=True).to_parquet(folder / layout.HISTORY)
