"""`defense=saliuitl`: its settings, and the way from them to a fitted defense."""

from typing import Annotated

from pydantic import Field

from patchsweep.attacks.base import Workbench
from patchsweep.data.splits import known_images
from patchsweep.defenses.base import Defense
from patchsweep.defenses.saliuitl.detector import load_saved
from patchsweep.defenses.saliuitl.ensemble import MOST_CELLS, Ensemble
from patchsweep.defenses.saliuitl.guard import SaliuitlGuard
from patchsweep.defenses.saliuitl.recovery import Recovery, RecoverySettings
from patchsweep.defenses.saliuitl.training import Training
from patchsweep.errors import InputError
from patchsweep.schema import Many, UserPath
from patchsweep.victims.tap import tap_of

FALSE_ALARM_RATES = (0.02, 0.01, 0.05, 0.1, 0.2, 0.5)


class Saliuitl(Defense, Ensemble):
    dial = "false_alarm_rate"

    path: UserPath | None
    layer: str | None
    false_alarm_rate: Many[Annotated[float, Field(gt=0, lt=1)]]
    recovery: RecoverySettings
    training: Training

    @property
    def is_fitted(self) -> bool:
        return self.path is None

    @property
    def candidates(self) -> tuple[float, ...]:
        if given := super().candidates:
            return given
        return (load_saved(self.path).about["false_alarm_rate"],) if self.path else FALSE_ALARM_RATES

    @property
    def ensemble(self) -> Ensemble:
        return Ensemble(**self.model_dump(include=set(Ensemble.model_fields)))

    def known_images(self) -> set[str]:
        return known_images(load_saved(self.path).about) if self.path else set()

    def check(self, bench: Workbench) -> None:
        if bench.victim.finds_boxes and self.recovery.agreeing not in (None, Recovery().agreeing):
            raise InputError("On a detector, recovery tries every mask. Leave defense.recovery.agreeing out.")
        if self.path:
            load_saved(self.path).tap_for(bench.victim, self.layer, self.ensemble)
            return
        self.training.check(bench)
        height, width = tap_of(bench.victim, self.layer).size
        if height * width > MOST_CELLS:
            raise InputError(
                f"The feature map has {height} × {width} cells, over the limit of {MOST_CELLS:,}. "
                "Set defense.layer to a later layer, or lower victim.input_size."
            )

    def guard(self, bench: Workbench) -> SaliuitlGuard:
        if not self.path:
            tap = tap_of(bench.victim, self.layer)
            detector, epochs = self.training.fit(bench, tap, self.ensemble)
            return SaliuitlGuard(tap, detector, self.candidates[0], self.recovery.over({}), epochs)
        detector = load_saved(self.path)
        tap = detector.tap_for(bench.victim, self.layer, self.ensemble)
        return SaliuitlGuard(tap, detector, self.candidates[0], self.recovery.over(detector.about["recovery"]))
