"""The universal targeted patch of Brown et al. (2017)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field, InstanceOf
from torch import Tensor

from patchsweep.attacks.bank import Optimiser, PatchSpec
from patchsweep.attacks.base import Model
from patchsweep.attacks.fitting import fit_patches
from patchsweep.attacks.objective import Objective, Penalty
from patchsweep.attacks.universal import UniversalAttack, UniversalPatch
from patchsweep.data.example import Example
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Function
from patchsweep.transforms.patch import MAX_SIDE
from patchsweep.transforms.ranges import Shape
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

MIN_SIZE = 4
Resolution = Annotated[int, Field(ge=MIN_SIZE, le=MAX_SIDE)]


class OptimisedPatch(UniversalAttack, Optimiser):
    """A universal patch that is optimised under Expectation over Transformation (Athalye et al., 2018)."""

    shape: Shape
    size: Resolution | None
    loss: Function | None
    penalty: InstanceOf[Penalty] | None = Field(None, exclude=True)  # Set by an attack on a defense.

    def colours(self, parameters: Tensor) -> Tensor:
        """Map the learned (K, 3, S, S) values in [0, 1] to the patches' colours. A subclass may restrict them here."""
        return parameters

    def patch_shape(self) -> Shape:
        return self.shape

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        if hasattr(self, "colors"):
            raise InputError(f"attack={self.name} defines `colors`, which is never called. Name it `colours`.")
        victim.check_gradient()
        self.check_divides(runtime.trainer.devices)
        runtime.trainer.check_picklable(self.objective(victim), f"attack={self.name}")

    def objective(self, victim: Victim) -> Objective:
        return replace(Objective.of(self, victim), penalty=self.penalty)

    def optimiser(self) -> Optimiser:
        return Optimiser(**self.model_dump(include=set(Optimiser.model_fields)))


class EotAttack(OptimisedPatch):
    tasks = ("classification",)

    def patches(
        self, model: Model, threat: ThreatModel, targets: Sequence[int], train: Sequence[Example], runtime: Runtime
    ) -> list[UniversalPatch]:
        specs = self.specs(model.victim, threat, targets)
        return fit_patches(model, specs, self.optimiser(), self.objective(model.victim), train, runtime)

    def specs(self, victim: Victim, threat: ThreatModel, targets: Sequence[int]) -> list[PatchSpec]:
        middle_scale = sum(threat.support.scale) / 2
        size = self.size or max(MIN_SIZE, round(middle_scale * min(victim.image_size)))
        return [PatchSpec(target, threat.support, self.shape, size) for target in targets]
