"""The attacker who knows Saliuitl, and gives up some of a patch's effect to go unflagged (that paper's §4.3)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat

from patchsweep.attacks.bank import BatchSize, Steps
from patchsweep.attacks.base import Attack, Candidate, Stealth, Workbench
from patchsweep.attacks.eot import EotAttack, Resolution
from patchsweep.attacks.hiding import HidingAttack
from patchsweep.defenses.saliuitl.defense import Saliuitl
from patchsweep.defenses.saliuitl.surrogate import Suspicion
from patchsweep.geometry.ranges import Shape
from patchsweep.schema import shipped


class AdaptiveAttack(Attack):
    on_detectors: ClassVar[bool] = True

    stealth: Annotated[float, Field(ge=0, le=1)]
    shape: Shape
    size: Resolution | None
    steps: Steps | None
    batch_size: BatchSize | None
    learning_rate: PositiveFloat | None
    tv_weight: NonNegativeFloat | None
    nps_weight: NonNegativeFloat | None

    def patch_shape(self) -> Shape:
        return self.shape

    def rehearsal(self, bench: Workbench) -> Attack:
        """The defender moves first. Tuned against the stealthy patch, it would undo an attack that had beaten it."""
        return self._unaware(bench)

    def check(self, bench: Workbench, targets: Sequence[int]) -> None:
        self._unaware(bench).check(bench, targets)
        _opponent(bench).check(bench)

    def propose(self, bench: Workbench, targets: Sequence[int]) -> list[Candidate]:
        if self.stealth:
            suspicion = Suspicion(_opponent(bench).guard(bench))
            bench = replace(bench, stealth=Stealth(self.stealth, suspicion, suspicion.fingerprint))
        return self._unaware(bench).propose(bench, targets)

    def _unaware(self, bench: Workbench) -> Attack:
        """The victim's usual universal attack, with the keys that are set here."""
        changes = self.model_dump(exclude={"name", "stealth"}, exclude_none=True)
        if bench.victim.finds_boxes:
            return HidingAttack.parse(shipped("attack/hiding", changes))
        return EotAttack.parse(shipped("attack/eot", changes))


def _opponent(bench: Workbench) -> Saliuitl:
    """The job's own. Under any other defense the patch is still one against Saliuitl, as in the paper's Figure 4(c)."""
    return bench.defense if isinstance(bench.defense, Saliuitl) else Saliuitl.parse(shipped("defense/saliuitl"))
