"""The victim on its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from patchsweep.attacks.stand_in import StandIn
from patchsweep.defenses.base import DefendedModel, Defense, DefenseOutput, DefenseState
from patchsweep.runtime.hashing import digest
from patchsweep.tasks.base import Predictions
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim


class NoDefense(Defense):
    def wrap(self, victim: Victim, state: DefenseState) -> DefendedModel:
        return Undefended(victim)


class Undefended(DefendedModel):
    gives_undefended = True

    def __init__(self, victim: Victim, predict: Callable[[Tensor], Predictions] | None = None) -> None:
        """`predict` is a quicker way to the victim's own predictions."""
        super().__init__(NoDefense.parse({}), victim, DefenseState())
        self._predict = predict or victim.predict
        self.fit_fingerprint = digest(victim.fingerprint, {"screened": bool(predict)})

    @property
    def fingerprint(self) -> str:
        return self.victim.fingerprint

    def run(self, images: Tensor, *, all_values: bool = False) -> DefenseOutput:
        predictions = self._predict(images)
        return DefenseOutput(predictions, predictions)

    def differentiable(self, images: Tensor) -> Any:
        return self.victim(images)

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        return [StandIn("none", self.victim)]

    def predictors(self) -> list[Callable[[Tensor], Predictions]]:
        return [self.victim.predict]

    def without_defense(self) -> Self:
        return self

    def export(self, folder: Path) -> None:
        """There is nothing to keep."""
