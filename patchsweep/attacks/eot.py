"""The universal patch of Brown et al. (2017), with a target class or without."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, InstanceOf, field_validator
from torch import Tensor

from patchsweep.attacks.bank import Optimiser, PatchBank, PatchSpec, Steps
from patchsweep.attacks.base import Attack
from patchsweep.attacks.black_box import BlackBoxAttack
from patchsweep.attacks.convergence import Rounds
from patchsweep.attacks.fitting import Fitter
from patchsweep.attacks.objective import Objective, Penalty
from patchsweep.attacks.stand_in import Model
from patchsweep.attacks.universal import Targets, UniversalAttack, UniversalPatch
from patchsweep.attacks.validation import FEW_IMAGES, Validation
from patchsweep.data.example import Example
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.runtime.fingerprints import is_shipped
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Function, Many
from patchsweep.transforms.patch import MAX_SIDE, outline
from patchsweep.transforms.ranges import Shape
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

MIN_SIZE = 4
Resolution = Annotated[int, Field(ge=MIN_SIZE, le=MAX_SIDE)]


class OptimisedPatch(UniversalAttack, Optimiser):
    """A universal patch that is optimised under Expectation over Transformation (Athalye et al., 2018)."""

    # The length of the first round of steps=auto.
    first_steps: ClassVar[int] = 400

    steps: Steps | Literal["auto"]  # type: ignore[assignment]
    max_steps: Steps
    shape: Shape
    size: Resolution | None
    loss: Function | None
    penalty: InstanceOf[Penalty] | None = Field(None, exclude=True)  # Set by an attack on a defense.
    validation: tuple[InstanceOf[Example], ...] = Field((), exclude=True, repr=False)
    surrogates: Many[str | dict[str, Any]] = ()
    companions: tuple[Any, ...] = Field((), exclude=True, repr=False)  # The models of all surrogates but the first.

    @field_validator("steps", mode="before")
    @classmethod
    def _check_word(cls, steps: object) -> object:
        if isinstance(steps, str) and steps != "auto" and not steps.isdigit():
            raise InputError(f"attack.steps={steps} is not valid: it should be a whole number, or auto.")
        return steps

    @property
    def longest(self) -> int:
        return self.max_steps if self.steps == "auto" else self.steps

    def validated_on(self, validation: Sequence[Example]) -> Self:
        return self.model_copy(update={"validation": tuple(validation)})

    def notes(self, splits: Splits) -> list[str]:
        if self.steps != "auto" or len(splits.validation) >= FEW_IMAGES:
            return []
        return [
            f"Only {len(splits.validation)} validation images could judge convergence, so training images made up the "
            "number. Raise data.validation_fraction, or add images."
        ]

    def without_gradient(self, victim: Victim, threat: ThreatModel) -> Attack | None:
        if not is_shipped(self) or self.loss:
            return None
        side = sum(threat.support.scale) / 2 * min(victim.image_size) * math.sqrt(outline(self.shape, 64).mean())
        return BlackBoxAttack.parse({"size": None if victim.task.places_on_objects else max(2, round(side))})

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
        own = Objective.of(self.model_copy(update={"validation": (), "companions": ()}), victim)
        return replace(own, penalty=self.penalty, companions=tuple(model.victim for model in self.companions))

    def optimiser_keys(self, kind: type[Optimiser] = Optimiser) -> dict[str, Any]:
        """Return the settings of the first round."""
        steps = (
            min(self.first_steps * (1 + len(self.companions)), self.max_steps) if self.steps == "auto" else self.steps
        )
        return self.model_dump(include=set(kind.model_fields)) | {"steps": steps}

    def fit(
        self,
        model: Model,
        threat: ThreatModel,
        specs: Sequence[PatchSpec],
        train: Sequence[Example],
        runtime: Runtime,
        settings: Optimiser | None = None,
        bank_class: type[PatchBank] = PatchBank,
    ) -> list[UniversalPatch]:
        settings = settings or Optimiser(**self.optimiser_keys())
        fitter = Fitter(model, settings, self.objective(model.victim), train, runtime, bank_class)
        validation = Validation(model, threat, self.validation, train, runtime, self.companions)
        return Rounds(fitter, validation, self.max_steps if self.steps == "auto" else None).patches(specs)


class EotAttack(OptimisedPatch):
    tasks = ("classification",)

    def patches(
        self, model: Model, threat: ThreatModel, targets: Targets, train: Sequence[Example], runtime: Runtime
    ) -> list[UniversalPatch]:
        return self.fit(model, threat, self.specs(model.victim, threat, targets), train, runtime)

    def specs(self, victim: Victim, threat: ThreatModel, targets: Targets) -> list[PatchSpec]:
        middle_scale = sum(threat.support.scale) / 2
        size = self.size or max(MIN_SIZE, round(middle_scale * min(victim.image_size)))
        return [PatchSpec(target, threat.support, self.shape, size) for target in targets]
