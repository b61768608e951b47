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
from patchsweep.victims.classes import Classes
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
    """A patch to be tested on one target. `kind` fills the records' `patch` column.

    `scale_factor` multiplies every test scale, for a control that stands in for a larger patch.
    """

    kind: str
    target: int
    patch: Patch
    history: pd.DataFrame | None = None
    obtrusiveness: float | None = None
    scale_factor: float = 1


class Attack(Schema):
    """The `attack` group. An attack only proposes patches; the evaluator judges them."""

    is_fitted: ClassVar[bool] = True

    name: str

    @abstractmethod
    def patch_shape(self) -> Shape:
        """The shape that has to fit in the image."""

    def known_images(self) -> set[str]:
        """The short digests of the photographs that a ready-made patch was trained on."""
        return set()

    def trained_for(self, bench: Workbench) -> Support | None:
        """The ranges that the patches were made for, if they are known."""
        return bench.support

    def default_targets(self, classes: Classes) -> list[int]:
        return [classes.index("toaster")]

    @abstractmethod
    def propose(self, bench: Workbench, targets: Sequence[int]) -> list[Candidate]:
        """One candidate of kind `trained` per target, and any controls that have to be fitted."""

    def review(self, bench: Workbench, candidates: Sequence[Candidate]) -> list[str]:
        """Warnings for the terminal and the report."""
        return []
