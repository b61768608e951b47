"""Recovery: fill ever larger salient regions, until the label changes or to gather the boxes that appear."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from skimage.restoration import inpaint_biharmonic
from torch import Tensor

from patchsweep.defenses.saliuitl.ensemble import Clustering, Thresholds, binary_maps
from patchsweep.defenses.saliuitl.kernel import NOISE
from patchsweep.schema import Schema
from patchsweep.transforms.boxes import MATCHING_IOU, non_max_suppression
from patchsweep.victims.features import FeatureExtractor
from patchsweep.victims.object_detector import ObjectDetector

MERGING_IOU = 0.4


class Recovered(NamedTuple):
    prediction: Tensor
    passes: int
    mask: Tensor  # The one that changed the label, or else the last one tried.


Cells = Literal["clustered", "active"]
Fill = Literal["biharmonic", "zero", "mean"]


class RecoverySettings(Schema):
    """The `defense.recovery` keys. An unset one is a saved detector's own, or else the usual one."""

    thresholds: Thresholds | None
    cells: Cells | None
    fill: Fill | None
    agreeing: PositiveInt | None

    def over(self, saved: dict[str, Any]) -> Recovery:
        return Recovery.parse(saved | self.model_dump(exclude_none=True))


class Recovery(Schema):
    thresholds: Thresholds = 20
    cells: Cells = "clustered"
    fill: Fill = "biharmonic"
    agreeing: PositiveInt = 2

    def recover(
        self,
        extractor: FeatureExtractor,
        clustering: Clustering,
        image: Tensor,
        feature_map: np.ndarray,
        prediction: Tensor,
    ) -> Recovered:
        """Recover a (3, H, W) image on the CPU, for which the victim gave `prediction`."""
        victim = extractor.victim
        attempts = (
            Recovered(victim.predict(self.filled(image, mask)[None].to(victim.device))[0], passes, mask)
            for passes, mask in enumerate(self.masks(extractor, clustering, feature_map), 1)
        )
        untouched = Recovered(prediction, 0, torch.zeros(image.shape[1:], dtype=torch.bool))
        if not isinstance(victim, ObjectDetector):
            return self._new_label(untouched, attempts)
        # Stricter suppression than the victim's own would delete its clean boxes, unless what remains matches them.
        return _gathered_boxes(untouched, attempts, min(max(MERGING_IOU, victim.thresholds.nms_iou), MATCHING_IOU))

    def _new_label(self, untouched: Recovered, attempts: Iterator[Recovered]) -> Recovered:
        labels, first_change, last = [], None, untouched
        for last in attempts:
            labels.append(int(last.prediction))
            if last.prediction != untouched.prediction:
                # A patch that is only partly covered often gives a third label, which the next mask undoes.
                if labels[-self.agreeing :] == labels[-1:] * self.agreeing:
                    return last
                first_change = first_change or last
        return (first_change or last)._replace(passes=last.passes)

    def masks(self, extractor: FeatureExtractor, clustering: Clustering, feature_map: np.ndarray) -> Iterator[Tensor]:
        """Yield each distinct mask from the highest β down, for as long as they cover under half the image."""
        covered = 0
        for active in binary_maps(feature_map, self.thresholds)[:0:-1]:
            cells = clustering.labels(active) != NOISE if self.cells == "clustered" else active
            mask = extractor.receptive_field(torch.from_numpy(cells))
            area = int(mask.sum())
            if 2 * area >= mask.numel():
                return
            # The masks are nested, so an equal area means an equal mask.
            if area > covered:
                covered = area
                yield mask

    def filled(self, image: Tensor, mask: Tensor) -> Tensor:
        if self.fill == "biharmonic" and mask.any():
            # One solve serves all three channels. In float32, a large region is off by a few grey levels.
            return torch.from_numpy(inpaint_biharmonic(image.double().numpy(), mask.numpy(), channel_axis=0)).float()
        colour = image[:, ~mask].mean(dim=1).view(3, 1, 1) if self.fill == "mean" else torch.zeros(())
        return torch.where(mask, colour, image)


def _gathered_boxes(untouched: Recovered, attempts: Iterator[Recovered], iou: float) -> Recovered:
    found, last = [untouched.prediction[:0]], untouched
    for last in attempts:
        found.append(last.prediction)
    gathered = non_max_suppression(torch.cat(found), iou, class_blind=True)
    return last._replace(prediction=non_max_suppression(torch.cat([untouched.prediction, gathered]), iou))
