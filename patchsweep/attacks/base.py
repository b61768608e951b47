"""What every attack offers the evaluator. An attack only proposes perturbations; the evaluator scores them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from torch import Tensor

from patchsweep.attacks.stand_in import Model
from patchsweep.data.example import Example
from patchsweep.data.splits import Splits
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Option
from patchsweep.tasks import TASKS
from patchsweep.tasks.base import Task
from patchsweep.transforms.axes import Cell
from patchsweep.transforms.placement import Placements
from patchsweep.transforms.ranges import Shape, Support
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.classes import Classes

# These controls have learned nothing, and show what covering the image does by itself.
UNTRAINED = ("grey", "noise")
# An attack has converged once doubling its effort gains less success than this.
LEAST_GAIN = 0.03
# Hard targets start slowly, so a success under this is no evidence of convergence.
NEAR_ZERO = 0.1


# Maps examples, their clean images, a cell and its ranges to the attacked images, and to any placements.
Apply = Callable[[Sequence[Example], Tensor, Cell, Support], tuple[Tensor, Placements | None]]


@dataclass(frozen=True)
class Effort:
    """How hard an attack tried."""

    passes: float  # The images that the victim saw for a patch, or their mean for an attacked image.
    converged: bool | None = None  # Whether more effort had stopped helping, where that is known.
    stand_in: str | None = None  # What an aware patch was made against.


@dataclass(frozen=True, eq=False)
class Perturbation:
    """A universal patch, a set of per-image patches, or a control. `kind` fills the records' `patch` column.

    Test results are stored under `recipe` and an image's entry in `keys`, so those must settle the attacked pixels.
    An image without a key is not attacked.
    """

    kind: str
    target: int | None
    recipe: dict[str, Any]
    keys: Mapping[Example, str]
    apply: Apply
    objects: Mapping[Example, Tensor | None] = field(default_factory=dict)  # The boxes that the patches lie on.
    obtrusiveness: float | None = None
    history: pd.DataFrame | None = None
    save: Callable[[Path], None] | None = None  # Writes its picture.
    effort: Effort | None = None


@dataclass(frozen=True)
class AttackResult:
    perturbations: list[Perturbation]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    trained_for: Support | None = None  # The ranges that universal patches were made for, if they are known.


class Attack(Option, ABC):
    """The `attack` group."""

    tasks: ClassVar[tuple[str, ...]] = tuple(TASKS)
    # A universal patch is placed anew in each cell of the test grid. Any other attack is fixed to its image.
    is_universal: ClassVar[bool] = False
    # Whether it learns from the training images.
    is_fitted: ClassVar[bool] = False
    # Whether it is the worst of several attacks, even on an undefended model.
    is_ensemble: ClassVar[bool] = False

    @abstractmethod
    def run(
        self, model: Model, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> AttackResult:
        """Return, for the test images, a `trained` perturbation for each target and their controls.

        There are no `targets` for an untargeted attack.
        """

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        """Raise InputError, before any job starts, if the attack does not suit the victim or the images."""

    def patch_shape(self) -> Shape | None:
        """Return the shape of a universal patch, which has to fit in the image."""
        return None

    def patch_bound(self, victim: Victim, threat: ThreatModel) -> int:
        return victim.task.patch_bound(threat, victim.image_size, is_universal=self.is_universal)

    def takes_targets(self, victim: Victim, threat: ThreatModel) -> bool:
        return False

    def default_targets(self, classes: Classes, threat: ThreatModel) -> list[int] | None:
        """Return the classes to attack if the user names none. None leaves the choice to the victim."""
        return None

    def select(self, victim: Victim, splits: Splits) -> list[Example]:
        """Return the test images that can be tested."""
        return splits.test

    def known_images(self) -> set[str]:
        """Return the hashes of the photographs that a ready-made patch was trained on."""
        return set()

    def unused_settings(self, task: Task) -> tuple[str, ...]:
        """Return the groups that change nothing about this attack, so that a sweep over them can be refused."""
        return () if self.is_universal else ("transform", "location")

    def for_tuning(self, task: Task) -> Attack:
        """Return the attack that a defense is tuned against, on validation images."""
        return self

    def knowing(self, defense: Option) -> Attack:
        """Return the attack that makes the `trained` patches of a job with this defense, as it was tuned."""
        return self

    def aware(self, task: Task) -> Attack | None:
        """Return the attack to run against the defended model, or None if its patches are made elsewhere."""
        return self

    def without_gradient(self, victim: Victim, threat: ThreatModel) -> Attack | None:
        """Return the attack that takes this one's place on a victim that has no gradient, if there is one."""
        return None
