"""`defense=jedi`: from entropy maps to a mask, which an autoencoder completes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

import cv2
import torch
from pydantic import Field
from skimage.measure import label
from torch import Tensor

from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.splits import Splits
from patchsweep.defenses.autoencoding import with_weights
from patchsweep.defenses.base import (
    Candidates,
    Defense,
    DefenseState,
)
from patchsweep.defenses.jedi.autoencoder import MaskTraining, completed, grid_of, mask_autoencoder
from patchsweep.defenses.masking import MaskingModel
from patchsweep.defenses.stand_ins import constant_grey
from patchsweep.defenses.windows import as_array, entropy, grey_windows, painted, smallest_window
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

SMALLEST_REGION, INPAINTING_RADIUS = 0.005, 3
# The grey levels in an aware universal patch. So few hold under 4.6 bits.
AWARE_LEVELS = 24


class Entropies(NamedTuple):
    patch_mean: float
    patch_std: float
    clean_mean: float
    clean_std: float


# The authors' figures, by the window's size over the smallest.
STATISTICS = {
    1: Entropies(5.32, 0.32, 2.75, 1.16),
    1.5: Entropies(6.06, 0.34, 3.19, 1.13),
    2: Entropies(6.47, 0.35, 3.47, 1.07),
}


class Jedi(Defense):
    hyperparameter = "tolerance"

    tolerance: Candidates[float]
    cut: Annotated[float, Field(gt=0, lt=1)] | None
    training: MaskTraining

    def learn(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> DefenseState:
        return DefenseState({} if self.cut is None else self.training.fit(victim.image_size, runtime))

    def wrap(self, victim: Victim, state: DefenseState) -> JediModel:
        return JediModel(self, victim, state)


def entropy_excess(image: Tensor) -> Tensor:
    """Return the (H, W) tolerances below which a pixel's entropy exceeds τ in one of the three windows."""
    maps = []
    for factor, known in STATISTICS.items():
        stride = math.ceil(factor * smallest_window(image) / 2)
        # The authors' windows span one more pixel than they are said to, and STATISTICS are of those.
        bits = entropy(grey_windows(image, stride, 2 * stride + 1))
        offset = (bits.mean() - known.clean_mean) / known.clean_std - 2 * (1 - known.clean_mean / known.patch_mean)
        maps.append(painted((bits - known.patch_mean) / known.patch_std - offset, stride, image))
    return torch.stack(maps).amax(dim=0)


def without_specks(mask: Tensor) -> Tensor:
    regions = torch.from_numpy(label(mask.numpy())).long()
    return mask & (regions.flatten().bincount() >= SMALLEST_REGION * mask.numel())[regions]


class JediModel(MaskingModel):
    def __init__(self, defense: Jedi, victim: Victim, state: DefenseState) -> None:
        super().__init__(defense, victim, state)
        build = partial(mask_autoencoder, grid_of(victim.image_size))
        self.network = with_weights(build, state.tensors) if state.tensors else None

    def masks(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        levels = entropy_excess(image)
        masks = [without_specks(levels > tolerance) for tolerance in values]
        if self.network is None:
            return masks
        return [completed(self.network, mask) > self.defense.cut if mask.any() else mask for mask in masks]

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        """Jedi sees grey levels alone, so a patch of one grey is free to use colour."""
        return [constant_grey(self.victim, AWARE_LEVELS)]

    def filled(self, image: Tensor, mask: Tensor) -> Tensor:
        # OpenCV would hand back the image, patch and all, when no pixel is left to fill from.
        if mask.all():
            return torch.full_like(image, 0.5)
        inpainted = cv2.inpaint(as_array(image), mask.byte().numpy(), INPAINTING_RADIUS, cv2.INPAINT_TELEA)
        return torch.where(mask, torch.from_numpy(inpainted).permute(2, 0, 1) / 255, image)
