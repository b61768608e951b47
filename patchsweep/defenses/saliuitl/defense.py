"""`defense=saliuitl`: its settings, and the way from them to a fitted defense."""

from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from patchsweep.data.splits import Splits, known_images
from patchsweep.defenses.base import (
    Defense,
    DefenseState,
)
from patchsweep.defenses.saliuitl.detector import load_saved
from patchsweep.defenses.saliuitl.ensemble import ATTRIBUTES, MOST_CELLS, Ensemble
from patchsweep.defenses.saliuitl.model import SaliuitlModel
from patchsweep.defenses.saliuitl.recovery import Recovery, RecoverySettings
from patchsweep.defenses.saliuitl.training import Training
from patchsweep.errors import InputError
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Many, UserPath
from patchsweep.tasks import DETECTION
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.features import feature_extractor

FALSE_ALARM_RATES = (0.02, 0.01, 0.05, 0.1, 0.2, 0.5)


class Saliuitl(Defense, Ensemble):
    hyperparameter = "false_alarm_rate"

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

    @staticmethod
    def attributes_of(feature_maps: Tensor, **settings: float) -> Tensor:
        """Return the raw (N, 4, thresholds) attributes of (N, H, W) maps."""
        maps, parsed = torch.as_tensor(feature_maps), Ensemble.parse({"attributes": ATTRIBUTES} | settings)
        if maps.ndim != 3 or 0 in maps.shape[1:]:
            raise InputError(
                f"feature_maps must have the shape (N, H, W), not {tuple(maps.shape)}. Sum over the channels."
            )
        return torch.from_numpy(parsed.curves(maps.detach().to("cpu", torch.float64).contiguous().numpy()))

    def known_images(self) -> set[str]:
        return known_images(load_saved(self.path).about) if self.path else set()

    def check(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> None:
        if victim.task is DETECTION and self.recovery.agreeing not in (None, Recovery().agreeing):
            raise InputError("On a detector, recovery tries every mask. Leave defense.recovery.agreeing out.")
        if self.path:
            load_saved(self.path).check_suits(victim, self.layer, self.ensemble)
            return
        self.training.check(victim, splits, runtime)
        height, width = feature_extractor(victim, self.layer).size
        if height * width > MOST_CELLS:
            raise InputError(
                f"The feature map has {height} × {width} cells, over the limit of {MOST_CELLS:,}. "
                "Set defense.layer to a later layer, or lower victim.input_size."
            )

    def learn(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> DefenseState:
        if self.path:
            detector, epochs = load_saved(self.path), None
        else:
            detector, epochs = self.training.fit(feature_extractor(victim, self.layer), self.ensemble, splits, runtime)
        return DefenseState(detector.tensors(), detector.about, epochs)

    def wrap(self, victim: Victim, state: DefenseState) -> SaliuitlModel:
        return SaliuitlModel(self, victim, state)

    @staticmethod
    def load(path: Path, victim: Victim) -> SaliuitlModel:
        """Return a saved detector with its own settings."""
        detector = load_saved(path)
        detector.check_suits(victim, None, detector.ensemble)
        defense = Saliuitl.parse({"path": path, **detector.about["ensemble"]})
        return defense.wrap(victim, DefenseState(detector.tensors(), detector.about))
