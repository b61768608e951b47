"""Choosing a defense's operating point on attacked validation images, by one rule for all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from patchsweep.attacks.base import Attack, ImageAttack, Workbench
from patchsweep.data.example import Example, batches
from patchsweep.defenses.base import Defense, Guard
from patchsweep.errors import InputError
from patchsweep.evaluation.grid import Cell
from patchsweep.evaluation.trials import FixedAttacks, PatchesOnBoxes, PlacedPatches, Trials
from patchsweep.progress import progress_bar
from patchsweep.schema import Schema

FEW_ATTACKS = 10


@dataclass(frozen=True)
class Tuned:
    """How many of the `effective` attacks each of `values` recovered, and how many of their clean originals it lost."""

    key: str
    values: Sequence[float]
    recovered: list[int]
    lost: list[int]
    effective: int

    @property
    def value(self) -> float:
        """The one with the largest recovery rate minus lost prediction rate. A tie goes to the earliest."""
        return self.values[int(np.argmax(np.subtract(self.recovered, self.lost)))]

    def describe(self) -> dict[str, Any]:
        summary = f"Tuning chose defense.{self.key}={self.value:g}, on {self.effective} effective validation attacks."
        if not self.effective:
            summary = f"No validation attack was effective, so defense.{self.key} has its first value, {self.value:g}."
        return vars(self) | {"value": self.value, "summary": summary}

    def review(self) -> list[str]:
        if self.effective >= FEW_ATTACKS:
            return []
        return [
            f"The defense was tuned on only {self.effective} effective attacks, so it may not be at its best. "
            "Raise tuning.images or data.validation_fraction."
        ]


class Tuning(Schema):
    """The `tuning` keys."""

    images: PositiveInt

    def check(self, defense: Defense, attack: Attack | ImageAttack, bench: Workbench) -> None:
        fix = f"or set one value, as in defense.{defense.dial}={defense.candidates[0]:g}."
        if not bench.validation:
            raise InputError(
                f"defense={defense.name} is tuned on validation images, and the split leaves none. "
                f"Add images, raise data.validation_fraction, {fix}"
            )
        if isinstance(rehearsed := attack.rehearsal(bench), ImageAttack) and rehearsed is not attack:
            try:
                rehearsed.check(bench)
            except InputError as error:
                raise InputError(f"Tuning needs attack={rehearsed.name}. {error} Put that right, {fix}") from error

    def run(
        self, defense: Defense, guard: Guard, attack: Attack | ImageAttack, bench: Workbench, targets: Sequence[int]
    ) -> Tuned:
        examples, values, victim = bench.validation[: self.images], defense.candidates, bench.victim
        parts = list(_rehearsals(attack.rehearsal(bench), bench, examples, targets))
        missed, effective = np.zeros((2, len(values)), int), 0
        victim.to(bench.trainer.device)
        with progress_bar("Tuning", len(examples), "image", show=bench.trainer.enable_progress_bar) as bar:
            for part, trials in parts:
                for batch, images in batches(part, victim.preprocessing, 4):
                    for own, pair in _effective(bench, trials, batch, images.to(victim.device)):
                        answers = guard.answers(pair, values)
                        right = victim.tally(own, own)
                        missed += np.transpose([[victim.tally(one, own) != right for one in two] for two in answers])
                        effective += 1
                    bar.update(len(batch))
        return Tuned(str(defense.dial), values, (effective - missed[1]).tolist(), missed[0].tolist(), effective)


def _rehearsals(
    attack: Attack | ImageAttack, bench: Workbench, examples: Sequence[Example], targets: Sequence[int]
) -> Iterator[tuple[Sequence[Example], Trials]]:
    """The targets take turns, so that the cost does not grow with their number."""
    aims: Sequence[int | None] = targets[: len(examples)] or [None]
    proposed = attack.propose(bench, targets) if isinstance(attack, Attack) else []
    for number, target in enumerate(aims):
        part = examples[number :: len(aims)]
        if isinstance(attack, ImageAttack):
            yield part, FixedAttacks(bench, {target: attack.make(replace(bench, target=target), part)})
        else:
            own = [candidate for candidate in proposed if (candidate.kind, candidate.target) == ("trained", target)]
            placed = PatchesOnBoxes if bench.victim.finds_boxes else PlacedPatches
            yield part, placed(bench, {Cell(): bench.support}, own)


def _effective(
    bench: Workbench, trials: Trials, batch: Sequence[Example], images: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each attack that the recovery rate counts: the clean answer, and the clean and the attacked image."""
    victim, trial = bench.victim, next(trials.of(batch, images))
    if not trial.positions:
        return
    clean = victim.predict(images)
    for position, attacked, answer in zip(trial.positions, trial.images, victim.predict(trial.images), strict=True):
        own = clean[position]
        right = victim.tally(own, own)
        is_counted = victim.finds_boxes or (
            batch[position].label in (None, right) and trial.subjects[0].target != right
        )
        if is_counted and victim.tally(answer, own) != right:
            yield own, torch.stack([images[position], attacked])
