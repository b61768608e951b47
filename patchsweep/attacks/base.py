"""What every attack is given, and what it hands to the evaluator."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd

from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.example import Example
from patchsweep.geometry.patch import Patch
from patchsweep.geometry.ranges import Shape, Support
from patchsweep.schema import Schema
from patchsweep.victims.classifier import Classifier


@dataclass(frozen=True)
class Workbench:
    """All that an attack may use. It holds no test image."""

    victim: Classifier
    examples: Sequence[Example]
    support: Support
    seed: int
    store: Path
    trainer: TrainerSettings


@dataclass(frozen=True, eq=False)
class Candidate:
    """A patch to be tested on one target. `kind` fills the records' `patch` column."""

    kind: str
    target: int
    patch: Patch
    history: pd.DataFrame | None = None


class Attack(Schema):
    """The `attack` group. An attack only proposes patches; the evaluator judges them."""

    is_fitted: ClassVar[bool] = True

    name: str
    shape: Shape

    def default_targets(self) -> list[int | str]:
        return ["toaster"]

    @abstractmethod
    def propose(self, bench: Workbench, targets: Sequence[int]) -> list[Candidate]:
        """One candidate of kind `trained` per target."""
