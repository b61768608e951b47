"""A patch for each test image: the Saliuitl paper's untargeted attack on classifiers, or one that hides boxes."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from patchsweep.attacks.ascent import Ascent
from patchsweep.attacks.bank import Steps
from patchsweep.attacks.base import Attack
from patchsweep.attacks.black_box import BlackBoxAttack
from patchsweep.attacks.cascade import Cascade
from patchsweep.attacks.descent import Descent
from patchsweep.attacks.image_attack import ImageAttack
from patchsweep.attacks.image_patches import ImagePatches
from patchsweep.attacks.objective import Objective
from patchsweep.attacks.stand_in import Model
from patchsweep.data.splits import Splits
from patchsweep.runtime.fingerprints import is_shipped
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Function
from patchsweep.tasks.base import Region
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

PAPER_STEPS = 500


class PerImageAttack(ImageAttack):
    steps: Steps
    # A smaller step would be lost to rounding.
    step_size: Annotated[float, Field(ge=0.002, le=1)]
    loss: Function | None

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        victim.check_gradient()
        super().check(victim, threat, targets, splits, runtime)
        Objective.of(self, victim)

    def without_gradient(self, victim: Victim, threat: ThreatModel) -> Attack | None:
        return BlackBoxAttack.parse({"size": self.size}) if is_shipped(self) and self.loss is None else None

    def method(
        self, model: Model, region: Region, threat: ThreatModel, runtime: Runtime, unaware: ImagePatches | None
    ) -> ImagePatches:
        objective = Objective.of(self, model.victim)
        if not unaware:
            return Ascent(model, region, self.steps, self.step_size, objective, runtime)
        return Cascade(model, region, threat, [Descent(self.steps, "log_odds", "best")], objective, runtime, unaware)

    def describe(self) -> str:
        paper = f" The Saliuitl paper's attack takes {PAPER_STEPS}." * (self.steps < PAPER_STEPS)
        return f"Each image is attacked for {self.steps} steps, at one place.{paper} attack=worst_case is stronger."
