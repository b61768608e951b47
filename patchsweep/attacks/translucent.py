"""The semi-transparent patch of Fendley et al. (2020), and its opaque control."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from pytorch_lightning import Callback
from torch import Tensor, nn

from patchsweep.attacks.bank import Optimiser, PatchBank, PatchSpec, Steps
from patchsweep.attacks.eot import MIN_SIZE, EotAttack
from patchsweep.attacks.gamma import GammaBudget, GammaSchedule
from patchsweep.attacks.stand_in import Model, is_defended
from patchsweep.attacks.universal import Targets, UniversalPatch
from patchsweep.data.example import Example
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Many, Schema
from patchsweep.transforms.ranges import Shape
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

BUDGET_TOLERANCE = 0.02
START_OPACITY, GLIDE_SHARE = 0.5, 0.4


class Schedule(Schema):
    gammas: Many[PositiveFloat]
    threshold: PositiveFloat
    patience: PositiveInt

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not self.gammas or any(later >= earlier for earlier, later in pairwise(self.gammas)):
            raise InputError("attack.schedule.gammas must be a falling list, as in [30,20,10].")
        return self


class TranslucentOptimiser(Optimiser):
    """`control` is the budget if there is one, and else the schedule."""

    control: float | Schedule


class TranslucentBank(PatchBank):
    """Learns the opacity too, under the loss CE + γ·PO²."""

    settings: TranslucentOptimiser
    gamma: Tensor
    normalises_gradient = False

    def __init__(self, specs: Sequence[PatchSpec], settings: TranslucentOptimiser, *others: Any) -> None:
        super().__init__(specs, settings, *others)
        self.start = max(START_OPACITY, 0 if isinstance(settings.control, Schedule) else settings.control)
        self.mask = nn.Parameter(torch.full_like(self.outline, self.start))

    def resume(self, parameters: Sequence[dict[str, Tensor]]) -> None:
        super().resume(parameters)
        if not isinstance(budget := self.settings.control, Schedule):
            self.start = budget

    def opacity(self) -> Tensor:
        return self.outline * self.mask

    def losses(self, logits: Tensor) -> Tensor:
        obtrusiveness = self.opacity().mean(dim=(1, 2, 3))
        self.record(obtrusiveness=obtrusiveness, gamma=self.gamma)
        return self.mean_loss(logits, self.objective.loss) + self.gamma * obtrusiveness**2

    def constrain(self) -> None:
        """A penalty cannot add opacity, so a mask that stays under its budget with γ at its floor is lifted to it."""
        super().constrain()
        if not isinstance(budget := self.settings.control, Schedule):
            obtrusiveness = self.opacity().mean(dim=(1, 2, 3))
            room = (self.outline.mean(dim=(1, 2, 3)) - obtrusiveness).clamp(min=1e-6)
            lift = ((budget - obtrusiveness) / room).clamp(0, 1) * (self.gamma <= GammaBudget.LIMITS[0])
            self.mask.add_((1 - self.mask) * lift.view(-1, 1, 1, 1))

    def configure_callbacks(self) -> Callback:
        control, count = self.settings.control, len(self.specs)
        if isinstance(control, Schedule):
            return GammaSchedule(count, control.gammas, control.threshold, control.patience)
        return GammaBudget(count, control, self.start, math.ceil(GLIDE_SHARE * self.settings.steps))


class TranslucentAttack(EotAttack):
    first_steps = 800

    obtrusiveness: Annotated[float, Field(gt=0, le=1)] | None
    schedule: Schedule
    control_steps: Steps | None

    def patch_shape(self) -> Shape:
        return "square"  # The control's, whatever the translucent patch's.

    def patches(
        self, model: Model, threat: ThreatModel, targets: Targets, train: Sequence[Example], runtime: Runtime
    ) -> list[UniversalPatch]:
        specs = self.specs(model.victim, threat, targets)
        settings = TranslucentOptimiser(**self.optimiser_keys(), control=self.obtrusiveness or self.schedule)
        fitted = self.fit(model, threat, specs, train, runtime, settings, TranslucentBank)
        trained = [replace(one, obtrusiveness=one.patch.obtrusiveness) for one in fitted]
        if is_defended(model):  # The opaque control belongs to the unaware patch.
            return trained

        # A patch that faded to nothing has no opaque equal.
        visible = [(spec, c.patch.obtrusiveness) for spec, c in zip(specs, trained, strict=True) if c.obtrusiveness]
        for_controls = self.model_copy(update={"steps": self.control_steps or self.steps})
        opaque = [_opaque_equal(spec, opacity) for spec, opacity in visible]
        controls = for_controls.fit(model, threat, opaque, train, runtime) if opaque else []
        return trained + [
            replace(control, kind="opaque", obtrusiveness=opacity, scale_factor=math.sqrt(opacity))
            for control, (_, opacity) in zip(controls, visible, strict=True)
        ]

    def warnings(self, victim: Victim, threat: ThreatModel, patches: Sequence[UniversalPatch]) -> list[str]:
        names = dict[int | None, str](enumerate(victim.classes.names)) | {None: "no target"}
        trained = {names[c.target]: c for c in patches if c.kind == "trained"}
        opacities = {name: one.patch.obtrusiveness for name, one in trained.items()}
        warnings = []
        if self.obtrusiveness:
            missed = [f"{n} ({o:.3f})" for n, o in opacities.items() if abs(o - self.obtrusiveness) > self._tolerance]
            if missed:
                warnings.append(
                    f"The budget attack.obtrusiveness={self.obtrusiveness:g} was not met for {some_of(missed)}. "
                    + ("A circle covers at most 0.785 of its square. " if self.shape == "circle" else "")
                    + "More attack.steps give γ more time."
                )
        else:
            stuck = [n for n, c in trained.items() if c.history is not None and c.history.gamma.nunique() == 1]
            if stuck and len(self.schedule.gammas) > 1:
                warnings.append(
                    f"The γ schedule never advanced for {some_of(stuck)}: the cross-entropy did not stay under "
                    f"{self.schedule.threshold:g}. Raise attack.steps, or start attack.schedule.gammas lower."
                )
        if faded := [name for name, opacity in opacities.items() if opacity == 0]:
            warnings.append(f"The patch for {some_of(faded)} is wholly transparent, so it has no opaque control.")
        return warnings

    @property
    def _tolerance(self) -> float:
        return min(BUDGET_TOLERANCE, (self.obtrusiveness or 0) / 5)


def _opaque_equal(spec: PatchSpec, opacity: float) -> PatchSpec:
    """Return the spec of an opaque square that covers as much of the image in total."""
    factor = math.sqrt(opacity)
    return PatchSpec(spec.target, spec.support.scaled(factor), "square", max(MIN_SIZE, round(spec.size * factor)))
