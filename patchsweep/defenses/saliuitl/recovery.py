"""Recovery: fill ever larger salient regions until the label changes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from skimage.restoration import inpaint_biharmonic
from torch import Tensor

from patchsweep.defenses.saliuitl.ensemble import Clustering, Thresholds, binary_maps
from patchsweep.defenses.saliuitl.kernel import NOISE
from patchsweep.schema import Schema
from patchsweep.victims.tap import Tap


class Recovered(NamedTuple):
    label: int
    passes: int
    mask: Tensor  # The one that changed the label, or else the last one tried.


class Recovery(Schema):
    thresholds: Thresholds
    cells: Literal["clustered", "active"]
    fill: Literal["biharmonic", "zero", "mean"]
    agreeing: PositiveInt

    def recover(
        self, tap: Tap, clustering: Clustering, image: Tensor, feature_map: np.ndarray, label: int
    ) -> Recovered:
        """`image` is (3, H, W) on the CPU, and `label` is the victim's class for it."""
        labels: list[int] = []
        first_change, mask = None, torch.zeros(image.shape[1:], dtype=torch.bool)
        for mask in self.masks(tap, clustering, feature_map):
            labels.append(int(tap.victim.predict(self.filled(image, mask)[None].to(tap.victim.device))))
            if labels[-1] != label:
                # A patch that is only partly covered often gives a third label, which the next mask undoes.
                if labels[-self.agreeing :] == labels[-1:] * self.agreeing:
                    return Recovered(labels[-1], len(labels), mask)
                first_change = first_change or (labels[-1], mask)
        label, mask = first_change or (label, mask)
        return Recovered(label, len(labels), mask)

    def masks(self, tap: Tap, clustering: Clustering, feature_map: np.ndarray) -> Iterator[Tensor]:
        """From the highest β down to the last above 0, each once, for as long as they cover under half the image."""
        covered = 0
        for active in binary_maps(feature_map, self.thresholds)[:0:-1]:
            cells = clustering.labels(active) != NOISE if self.cells == "clustered" else active
            mask = tap.seen_by(torch.from_numpy(cells))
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
