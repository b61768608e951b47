"""The attacker who knows Saliuitl, and gives up some of a patch's effect to go unflagged (that paper's §4.3)."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from patchsweep.attacks.bank import BatchSize, Steps
from patchsweep.attacks.base import Attack, AttackResult
from patchsweep.attacks.eot import EotAttack, OptimisedPatch, Resolution
from patchsweep.attacks.hiding import HidingAttack
from patchsweep.attacks.objective import Penalty
from patchsweep.attacks.stand_in import Model
from patchsweep.data.splits import Splits
from patchsweep.defenses.saliuitl.defense import Saliuitl
from patchsweep.defenses.saliuitl.model import SaliuitlModel
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Option
from patchsweep.tasks.base import Task
from patchsweep.transforms.ranges import Shape
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

UNAWARE: dict[str, type[OptimisedPatch]] = {"classification": EotAttack, "detection": HidingAttack}


class AdaptiveAttack(Attack):
    is_universal = is_fitted = True

    stealth: Annotated[float, Field(ge=0, le=1)]
    shape: Shape
    size: Resolution | None
    steps: Steps | Literal["auto"] | None
    max_steps: Steps | None
    batch_size: BatchSize | None
    learning_rate: PositiveFloat | None
    published: bool | None
    tv_weight: NonNegativeFloat | None
    nps_weight: NonNegativeFloat | None
    # Under any other defense the patch is still one against Saliuitl, as in the paper's Figure 4(c).
    opponent: Saliuitl = Field(default_factory=lambda: Saliuitl.parse({}), exclude=True)

    def patch_shape(self) -> Shape:
        return self.shape

    def takes_targets(self, victim: Victim, threat: ThreatModel) -> bool:
        return True

    def knowing(self, defense: Option) -> Attack:
        return self.model_copy(update={"opponent": defense}) if isinstance(defense, Saliuitl) else self

    def for_tuning(self, task: Task) -> OptimisedPatch:
        """Return the plain attack. A defense that was tuned against the stealthy patch would have moved second."""
        # The weight of stealth is relative to the published loss.
        return self._plain(task, {"published": True} if task.places_on_objects else {})

    def _plain(self, task: Task, defaults: dict[str, bool]) -> OptimisedPatch:
        return UNAWARE[task.name].parse(defaults | self.model_dump(exclude={"name", "stealth"}, exclude_none=True))

    def aware(self, task: Task) -> OptimisedPatch:
        return self._plain(task, {})

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        self.for_tuning(victim.task).check(victim, threat, targets, splits, runtime)
        self.opponent.check(victim, threat, splits.without_test(), runtime)

    def run(
        self, model: Model, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> AttackResult:
        attack = self.for_tuning(model.victim.task)
        if self.stealth:
            defended = self.opponent.fit(model.victim, threat, splits.without_test(), runtime)
            assert isinstance(defended, SaliuitlModel)
            surrogate = defended.surrogate()
            attack = attack.model_copy(update={"penalty": Penalty(self.stealth, surrogate, surrogate.fingerprint)})
        return attack.run(model, threat, targets, splits, runtime)
