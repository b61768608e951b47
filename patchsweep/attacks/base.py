"""What every attack is given, and what it hands to the evaluator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd
from torch import Tensor

from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.example import Example
from patchsweep.geometry.patch import Patch
from patchsweep.geometry.ranges import Shape, Support
from patchsweep.geometry.scenarios import Scenario
from patchsweep.schema import Schema
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier


@dataclass(frozen=True)
class Workbench:
    """All that an attack or a defense may fit on. It holds no test image; `examples` are the training ones."""

    victim: Classifier
    examples: Sequence[Example]
    support: Support
    seed: int
    store: Path
    trainer: TrainerSettings
    validation: Sequence[Example] = ()
    scenario: Scenario = "single"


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
    """The `attack` group's universal patches. An attack only proposes them; the evaluator judges."""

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


class AttackedImages(ABC):
    """`kinds` fill the records' `patch` column: the attack, and then its controls."""

    kinds: ClassVar[tuple[str, ...]]

    @abstractmethod
    def versions(self, example: Example, clean: Tensor) -> list[Tensor]:
        """One (3, H, W) image of each kind, or none for an image that was not attacked."""

    def first_patch(self, examples: Sequence[Example]) -> Tensor | None:
        """As (4, H, W) RGBA bytes, if the patches are known apart from their images."""
        return None

    def review(self) -> list[str]:
        """Warnings for the terminal and the report, once the images have been tested."""
        return []


class ImageAttack(Schema):
    """The `attack` group's untargeted attacks, each of which is fixed to its test image."""

    ignored_settings: ClassVar[tuple[str, ...]] = ("transform", "location")

    name: str

    def check(self, bench: Workbench) -> None:
        """Raise InputError, before any job starts, if the attack does not suit the victim."""

    def select(self, bench: Workbench, examples: Sequence[Example]) -> list[Example]:
        """Those of the test split that can be tested."""
        return list(examples)

    @abstractmethod
    def make(self, bench: Workbench, examples: Sequence[Example]) -> AttackedImages: ...

    @abstractmethod
    def describe(self, bench: Workbench) -> list[str]:
        """Notes for the report, which say how hard the attack tried."""
