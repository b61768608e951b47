"""What every attack is given, and what it hands to the evaluator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd
from torch import Tensor

from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.example import Example
from patchsweep.geometry.on_boxes import hosts
from patchsweep.geometry.patch import Patch
from patchsweep.geometry.ranges import Shape, Support
from patchsweep.geometry.scenarios import Scenario, default_side, enclosing_side
from patchsweep.schema import Schema
from patchsweep.victims.base import Victim
from patchsweep.victims.classes import Classes
from patchsweep.victims.object_detector import ObjectDetector


@dataclass(frozen=True)
class Stealth:
    """A second aim for a patch: a low `score` from a defense, which `fingerprint` identifies."""

    weight: float
    score: Callable[[Tensor], Tensor]
    fingerprint: str


@dataclass(frozen=True)
class Workbench:
    """All that an attack or a defense may fit on. It holds no test image; `examples` are the training ones."""

    victim: Victim
    examples: Sequence[Example]
    support: Support
    seed: int
    store: Path
    trainer: TrainerSettings
    validation: Sequence[Example] = ()
    scenario: Scenario = "single"
    any_class: bool = False  # On a detector, patches are tested on boxes of any class, and not just the target's.
    target: int | None = None  # On a detector, the class that an attack fixed to its image hides, if any one.
    defense: Schema | None = None  # The job's, for an attacker who knows it.
    stealth: Stealth | None = None
    patch_bound: int = 0  # The side of an upright square that holds any one patch of the job's attack.

    def clean_boxes(self, examples: Sequence[Example]) -> list[Tensor]:
        assert isinstance(self.victim, ObjectDetector)
        return self.victim.clean_boxes(examples, self.trainer.device)

    def hosts(self, examples: Sequence[Example], target: int | None) -> list[Tensor]:
        """For each image, the (n, 4) boxes that are attacked."""
        return [hosts(boxes, None if self.any_class else target, self.scenario) for boxes in self.clean_boxes(examples)]


def placed_bound(bench: Workbench) -> int:
    """For a patch at the largest training scale and the worst training angle; on a detector, on the largest box."""
    size, angle = bench.victim.image_size, math.radians(min(45, max(map(abs, bench.support.rotation))))
    # A circle counts as its square: resampling smears a small or coarse one into the corners.
    side = bench.support.scale[1] * (math.cos(angle) + math.sin(angle))
    if bench.victim.finds_boxes:
        side *= math.hypot(*size) * (math.sqrt(2) if bench.scenario == "triangle" else 1)
        return min(math.ceil(side), min(size))
    # Its soft edge can touch one more pixel at either end.
    return min(math.ceil(side * min(size)) + 2, min(size))


def usual_bound(bench: Workbench) -> int:
    """The Saliuitl paper's, where the attack is unknown."""
    if bench.victim.finds_boxes:
        return placed_bound(bench)
    return enclosing_side(bench.scenario, default_side(bench.victim.image_size))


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
    on_classifiers: ClassVar[bool] = True
    on_detectors: ClassVar[bool] = False

    name: str

    @abstractmethod
    def patch_shape(self) -> Shape:
        """The shape that has to fit in the image."""

    def patch_bound(self, bench: Workbench) -> int:
        return placed_bound(bench)

    def rehearsal(self, bench: Workbench) -> "Attack":
        """The attack that a defense is tuned against."""
        return self

    def known_images(self) -> set[str]:
        """Return the marks of the photographs that a ready-made patch was trained on."""
        return set()

    def trained_for(self, bench: Workbench) -> Support | None:
        """The ranges that the patches were made for, if they are known."""
        return bench.support

    def default_targets(self, classes: Classes) -> list[int]:
        """Empty leaves the choice to the victim's task."""
        return []

    def check(self, bench: Workbench, targets: Sequence[int]) -> None:
        """Raise InputError, before any job starts, if the attack does not suit the training images."""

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

    def hosts(self, examples: Sequence[Example]) -> list[Tensor] | None:
        """On a detector, the boxes that each image's patches lie on, if they are known."""
        return None

    def first_patch(self, examples: Sequence[Example]) -> Tensor | None:
        """As (4, H, W) RGBA bytes, if the patches are known apart from their images."""
        return None

    def review(self) -> list[str]:
        """Warnings for the terminal and the report, once the images have been tested."""
        return []


class ImageAttack(Schema):
    """The `attack` group's attacks that are fixed to their test image. On a classifier they are untargeted."""

    ignored_settings: ClassVar[tuple[str, ...]] = ("transform", "location")
    on_classifiers: ClassVar[bool] = True
    on_detectors: ClassVar[bool] = False
    # On a detector it then follows `transform`, and is made once for each target.
    is_placed_on_boxes: ClassVar[bool] = False

    name: str

    def check(self, bench: Workbench) -> None:
        """Raise InputError, before any job starts, if the attack does not suit the victim."""

    def patch_bound(self, bench: Workbench) -> int:
        return usual_bound(bench)

    def rehearsal(self, bench: Workbench) -> "ImageAttack":
        """The attack that a defense is tuned against. It has to be able to attack validation images."""
        return self

    def select(self, bench: Workbench, examples: Sequence[Example]) -> list[Example]:
        """Those of the test split that can be tested."""
        return list(examples)

    @abstractmethod
    def make(self, bench: Workbench, examples: Sequence[Example]) -> AttackedImages: ...

    @abstractmethod
    def describe(self, bench: Workbench) -> list[str]:
        """Notes for the report, which say how hard the attack tried."""
