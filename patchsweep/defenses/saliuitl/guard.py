"""The fitted defense: one forward pass for every image, and recovery for those that it flags."""

import math
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from patchsweep import layout
from patchsweep.data.example import Example, check_batch, load_batch
from patchsweep.defenses.base import NOT_RUN, Guard, Verdict
from patchsweep.defenses.saliuitl.detector import ATTACKED, CLEAN, WHOLE, Detector
from patchsweep.defenses.saliuitl.ensemble import attribute_curves, binary_maps
from patchsweep.defenses.saliuitl.recovery import Recovery
from patchsweep.devices import float32_arithmetic
from patchsweep.errors import InputError
from patchsweep.files import write_json
from patchsweep.privacy import is_path, last_part
from patchsweep.victims.base import Answers
from patchsweep.victims.object_detector import ObjectDetector
from patchsweep.victims.tap import Tap


class SaliuitlGuard(Guard):
    def __init__(
        self,
        tap: Tap,
        detector: Detector,
        false_alarm_rate: float,
        recovery: Recovery,
        epochs: pd.DataFrame | None = None,
    ) -> None:
        self.tap, self.detector, self.recovery, self.epochs = tap, detector, recovery, epochs
        self.ensemble = detector.ensemble
        self.turn(false_alarm_rate)

    def turn(self, value: float) -> None:
        self.false_alarm_rate, self.threshold = value, self.detector.threshold(value)

    def answers(self, images: Tensor, values: Sequence[float]) -> list[Answers]:
        thresholds = [self.detector.threshold(value) for value in values]
        verdict = self._judge(images, recover_above=min(thresholds))
        assert verdict.score is not None and verdict.if_flagged is not None
        rows = list(zip(verdict.score, verdict.if_flagged, verdict.prediction, strict=True))
        gather = self.tap.victim.gather
        return [gather([new if score > threshold else own for score, new, own in rows]) for threshold in thresholds]

    def __call__(self, images: Tensor) -> Verdict:
        """Judge (N, 3, H, W) floats in [0, 1] of the victim's size, on the device that they are on."""
        check_batch(images)
        if images.shape[2:] != (size := self.tap.victim.image_size):
            raise InputError(
                f"The defense was fitted for images of {size[0]} × {size[1]} px, and these have "
                f"{images.shape[2]} × {images.shape[3]}. Its `read` resizes and crops image files as the fit did."
            )
        # Even a move to the same device visits every layer, which costs as much as the detector.
        if self.tap.victim.device != images.device:
            self.tap.victim.to(images.device)
        with float32_arithmetic():
            return self.judge(images.detach().float())

    def screen(self, views: Tensor) -> tuple[Tensor, Tensor]:
        scores, rate = self.detector.scores_of(self.tap, views), self.false_alarm_rate
        if WHOLE in self.detector.validation:
            return scores, scores > self.detector.threshold(rate, WHOLE)
        # A detector of format 4 or earlier has only scores of single crops, so each gets its share of the rate.
        return scores, scores > self.detector.threshold(rate / len(views))

    def read(self, *files: str | PathLike[str]) -> Tensor:
        """Image files as a batch, prepared as for the victim in a sweep."""
        victim = self.tap.victim
        examples = [Example(Path(file).expanduser(), "", "").kept_if_sized(victim.image_size) for file in files]
        return load_batch(examples, victim.preprocessing).contiguous()

    def judge(self, images: Tensor, *, recover_all: bool = False) -> Verdict:
        return self._judge(images, recover_above=-math.inf if recover_all else self.threshold)

    def _judge(self, images: Tensor, *, recover_above: float) -> Verdict:
        prediction, feature_maps = self.tap(images)
        maps = feature_maps.cpu().numpy()
        score = self.detector.scores(self.ensemble.curves(maps))
        flagged = score > self.threshold
        passes = torch.full((len(images),), NOT_RUN)
        recovered, if_flagged = list(prediction), list(passes.clone())
        masks = torch.zeros(len(images), *images.shape[2:], dtype=torch.bool)
        for index in np.flatnonzero(flagged | (score > recover_above)).tolist():
            outcome = self.recovery.recover(
                self.tap, self.ensemble, images[index].cpu(), maps[index], prediction[index]
            )
            if_flagged[index], passes[index] = outcome.answer, outcome.passes
            if flagged[index]:
                recovered[index], masks[index] = outcome.answer, outcome.mask
        gather = self.tap.victim.gather
        return Verdict(prediction, gather(recovered), score, flagged, gather(if_flagged), passes, masks)

    def stages(self, image: Tensor) -> dict[str, Tensor]:
        verdict, maps = self.judge(image[None]), self.tap.maps(image[None]).cpu()
        stages = {name: getattr(verdict, name)[0] for name in ("prediction", "recovered", "score", "flagged", "mask")}
        return stages | {
            "input": image,
            "feature_map": maps[0],
            "binary_maps": torch.from_numpy(binary_maps(maps[0].numpy(), self.ensemble.thresholds)),
            "curves": torch.from_numpy(attribute_curves(maps.numpy(), self.ensemble.thresholds, self.ensemble)[0]),
            "filled": self.recovery.filled(image.cpu(), stages["mask"]),
        }

    def save(self, path: str | PathLike[str]) -> None:
        """Write the file that `patchsweep.load_defense` and defense.path read. It holds no path of the user's."""
        victim, path = self.tap.victim, Path(path).expanduser()
        source = victim.source and {k: last_part(v) if is_path(k, v) else v for k, v in victim.source.items()}
        operation = {"false_alarm_rate": self.false_alarm_rate, "recovery": self.recovery.model_dump()}
        about = self.detector.about | operation | {"victim": victim.name, "source": source}
        if isinstance(victim, ObjectDetector):
            about["decision"] = victim.decision.model_dump()
        replace(self.detector, about=about).save(path)
        if source != victim.source:
            note = {"weights": victim.weights_digest, "source": victim.source}
            write_json(path.with_name(layout.victim_note(path.name)), note)

    def export(self, folder: Path) -> None:
        self.save(folder / layout.DETECTOR)
        if self.epochs is not None:
            self.epochs.to_parquet(folder / layout.EPOCHS)

    def describe(self) -> dict[str, Any]:
        clean, attacked = (self.detector.validation[name] > self.threshold for name in (CLEAN, ATTACKED))
        summary = (
            f"The detector reads the layer {self.tap.layer}, and flags scores above {self.threshold:.4g}: "
            f"{int(clean.sum())} of {len(clean)} held-out images when clean, and {int(attacked.sum())} when patched."
        )
        if WHOLE in self.detector.validation:
            whole = self.detector.threshold(self.false_alarm_rate, WHOLE)
            summary += f" In a scan, a picture of several crops needs {whole:.4g}." * (whole != self.threshold)
        facts = {"threshold": self.threshold, "layer": self.tap.layer, "summary": summary}
        return facts | ({"attained_false_alarm_rate": rate} if (rate := self._attained_rate()) else {})

    def _attained_rate(self) -> float | None:
        """Return the lowest false-alarm rate that the clean photographs can back, if it is above the one asked for."""
        lowest = 1 / (self.detector.about["validation_photographs"] + 1)
        return lowest if lowest > self.false_alarm_rate + 1e-9 else None

    def review(self) -> list[str]:
        photographs, needed = self.detector.about["validation_photographs"], math.ceil(1 / self.false_alarm_rate) - 1
        warnings = []
        if rate := self._attained_rate():
            warnings.append(
                f"The detector's threshold rests on {photographs} clean photographs, so its false-alarm rate is up to "
                f"{rate:.1%}. A rate of {100 * self.false_alarm_rate:g}% needs {needed}: give it more images."
            )
        if (found := (self.detector.validation[ATTACKED] > self.threshold).float().mean()) < 1 / 2:
            warnings.append(
                f"The detector flags only {found:.0%} of its own patches on held-out images. "
                "Try another defense.layer, and check that the clean images hold no patches."
            )
        return warnings
