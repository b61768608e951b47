"""The fitted defense: one forward pass for every image, and recovery for those that it flags."""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchsweep.attacks.stand_in import StandIn
from patchsweep.defenses.base import (
    DefendedModel,
    DefenseOutput,
    DefenseState,
)
from patchsweep.defenses.saliuitl.detector import ATTACKED, CLEAN, WHOLE, Detector
from patchsweep.defenses.saliuitl.ensemble import attribute_curves, binary_maps
from patchsweep.defenses.saliuitl.surrogate import DetectorSurrogate
from patchsweep.runtime import layout
from patchsweep.tasks.base import Predictions
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.features import feature_extractor
from patchsweep.victims.record import write_with_victim


class SaliuitlModel(DefendedModel):
    gives_undefended, file_name = True, layout.DETECTOR

    def __init__(self, defense: Any, victim: Victim, state: DefenseState) -> None:
        super().__init__(defense, victim, state)
        self.detector = Detector.of(state.tensors, state.facts)
        self.extractor, self.ensemble = feature_extractor(victim, state.facts["layer"]), self.detector.ensemble
        self.recovery = defense.recovery.over(state.facts.get("recovery", {}))

    @property
    def threshold(self) -> float:
        return self.detector.threshold(self.value)

    def screen(self, views: Tensor) -> tuple[Tensor, Tensor]:
        scores, rate = self.detector.scores_of(self.extractor, views), self.value
        if WHOLE in self.detector.validation:
            return scores, scores > self.detector.threshold(rate, WHOLE)
        # A detector of format 4 or earlier has only scores of single crops, so each gets its share of the rate.
        return scores, scores > self.detector.threshold(rate / len(views))

    def run(self, images: Tensor, *, all_values: bool = False) -> DefenseOutput:
        """With `all_values` every image is recovered, so that the result at any threshold follows."""
        own, feature_maps = self.extractor(images)
        maps = feature_maps.cpu().numpy()
        score = self.detector.scores(self.ensemble.curves(maps))
        flagged = score > self.threshold
        if_flagged: list[Any] = [None] * len(images)
        passes, masks = if_flagged.copy(), torch.zeros(len(images), *images.shape[2:], dtype=torch.bool)
        for index in np.flatnonzero(flagged | all_values).tolist():
            outcome = self.recovery.recover(self.extractor, self.ensemble, images[index].cpu(), maps[index], own[index])
            if_flagged[index], passes[index] = outcome.prediction, outcome.passes
            masks[index] = outcome.mask & flagged[index]

        def recovered(is_flagged: Tensor) -> Predictions:
            rows = zip(is_flagged, if_flagged, own, strict=True)
            return self.victim.task.collate([new if is_new else old for is_new, new, old in rows])

        chosen = recovered(flagged)
        by_value = [recovered(score > self.detector.threshold(v)) for v in self.values] if all_values else [chosen]
        return DefenseOutput(chosen, own, by_value, score, flagged, if_flagged, passes, masks)

    def purify(self, images: Tensor) -> Tensor:
        masks: Any = self.run(images).mask
        return torch.stack(list(map(self.recovery.filled, images.cpu(), masks, strict=True))).to(images)

    def surrogate(self) -> DetectorSurrogate:
        return DetectorSurrogate(self.extractor, self.detector, self.threshold)

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        return [StandIn("low detector score", self.victim, self.surrogate().penalty)]

    def stages(self, image: Tensor) -> dict[str, Tensor]:
        output, maps = self.run(image[None]), self.extractor.maps(image[None]).cpu()
        stages = {name: getattr(output, name)[0] for name in ("score", "flagged", "mask")}
        return stages | {
            "input": image,
            "feature_map": maps[0],
            "binary_maps": torch.from_numpy(binary_maps(maps[0].numpy(), self.ensemble.thresholds)),
            "curves": torch.from_numpy(attribute_curves(maps.numpy(), self.ensemble.thresholds, self.ensemble)[0]),
            "filled": self.recovery.filled(image.cpu(), stages["mask"]),
        }

    def save(self, path: str | PathLike[str]) -> None:
        """A detector's file has a layout of its own, which defense.path reads too."""
        about = self.state.facts | {"false_alarm_rate": self.value, "recovery": self.recovery.model_dump()}
        write_with_victim(Path(path).expanduser(), self.state.tensors, about, self.victim)

    def describe(self) -> dict[str, Any]:
        clean, attacked = (self.detector.validation[name] > self.threshold for name in (CLEAN, ATTACKED))
        summary = (
            f"The detector reads the layer {self.extractor.layer}, and flags scores above {self.threshold:.4g}: "
            f"{int(clean.sum())} of {len(clean)} held-out images when clean, and {int(attacked.sum())} when patched."
        )
        if WHOLE in self.detector.validation:
            whole = self.detector.threshold(self.value, WHOLE)
            summary += f" In a scan, a picture of several crops needs {whole:.4g}." * (whole != self.threshold)
        facts = {"threshold": self.threshold, "layer": self.extractor.layer, "summary": summary}
        return facts | ({"attained_false_alarm_rate": rate} if (rate := self._attained_rate()) else {})

    def _attained_rate(self) -> float | None:
        """Return the lowest false-alarm rate that the clean photographs can back, if it is above the one asked for."""
        lowest = 1 / (self.detector.about["validation_photographs"] + 1)
        return lowest if lowest > self.value + 1e-9 else None

    def warnings(self, threat: ThreatModel) -> list[str]:
        photographs, needed = self.detector.about["validation_photographs"], math.ceil(1 / self.value) - 1
        warnings = []
        if rate := self._attained_rate():
            warnings.append(
                f"The detector's threshold rests on {photographs} clean photographs, so its false-alarm rate is up to "
                f"{rate:.1%}. A rate of {100 * self.value:g}% needs {needed}: give it more images."
            )
        if (found := (self.detector.validation[ATTACKED] > self.threshold).float().mean()) < 1 / 2:
            warnings.append(
                f"The detector flags only {found:.0%} of its own patches on held-out images. "
                "Try another defense.layer, and check that the clean images hold no patches."
            )
        return warnings
