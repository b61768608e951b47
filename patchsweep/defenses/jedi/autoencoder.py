"""Jedi's sparse autoencoder, which learns what patches' masks look like from drawn ones."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.defenses.autoencoding import AutoencoderTraining, stored_weights
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Schema

# Raise this with any change to the code that alters a fitted autoencoder, so that the old ones are not reused.
METHOD_VERSION = 1
HIDDEN, WEIGHT_PENALTY, SPARSITY_WEIGHT, MEAN_ACTIVATION = 100, 0.004, 4, 0.15
# The entropy maps have a step of 4 px at the finest, so a finer grid would add weights and no detail.
CELL, MOST_CELLS_A_SIDE = 4, 80
# Of a drawn patch, over the image's side.
SIDES, MOST_PATCHES = (0.06, 0.35), 4


class MaskTraining(Schema):
    """The `defense.training` keys."""

    steps: PositiveInt
    batch_size: Annotated[int, Field(ge=2, le=4096)]
    learning_rate: PositiveFloat

    def fit(self, image_size: Sequence[int], runtime: Runtime) -> dict[str, Tensor]:
        grid = grid_of(image_size)
        recipe = {"method": ["jedi", METHOD_VERSION], "training": self.model_dump(), "grid": grid}
        return stored_weights(recipe, lambda random: _Training(self, grid, mask_autoencoder(grid), random), runtime)


def grid_of(image_size: Sequence[int]) -> tuple[int, int]:
    rows, columns = (min(math.ceil(side / CELL), MOST_CELLS_A_SIDE) for side in image_size)
    return rows, columns


def completed(network: nn.Module, mask: Tensor) -> Tensor:
    """Return the autoencoder's completion of an (H, W) mask, in [0, 1]."""
    cells = functional.adaptive_avg_pool2d(mask[None, None].float(), grid_of(mask.shape))
    outputs = network(cells.flatten(1)).view(cells.shape)
    return functional.interpolate(outputs, mask.shape, mode="bilinear")[0, 0]


def drawn_masks(count: int, grid: tuple[int, int], random: np.random.Generator) -> Tensor:
    """Return (count, rows, columns) masks, each of up to four rectangles, ellipses or right triangles."""
    sides = random.uniform(*SIDES, (count, MOST_PATCHES, 1)) * random.uniform(0.7, 1.4, (count, MOST_PATCHES, 2))
    corners = random.uniform(0, 1 - sides)
    down, across = (
        torch.from_numpy(((np.arange(n) + 0.5) / n - corners[..., [axis]]) / sides[..., [axis]]).float() * 2 - 1
        for axis, n in enumerate(grid)
    )
    down, across = down[..., None], across[..., None, :]
    kind = torch.from_numpy(random.choice(3, (count, MOST_PATCHES, 1, 1), p=[0.6, 0.2, 0.2]))
    is_drawn = torch.from_numpy(np.arange(MOST_PATCHES) < random.integers(1, MOST_PATCHES + 1, (count, 1)))
    inside = ((down.abs() <= 1) & is_drawn[..., None, None]) & (across.abs() <= 1)
    return (inside & ((kind != 1) | (down**2 <= 1 - across**2)) & ((kind != 2) | (across <= down))).any(dim=1)


def mask_autoencoder(grid: tuple[int, int]) -> nn.Module:
    cells = math.prod(grid)
    return nn.Sequential(nn.Linear(cells, HIDDEN), nn.Sigmoid(), nn.Linear(HIDDEN, cells), nn.Sigmoid())


class _Training(AutoencoderTraining):
    def __init__(
        self, settings: MaskTraining, grid: tuple[int, int], network: nn.Module, random: np.random.Generator
    ) -> None:
        super().__init__(network, settings.steps, random)
        self.settings, self.grid = settings, grid

    def loss(self, step: int) -> Tensor:
        masks = drawn_masks(self.settings.batch_size, self.grid, self.random).flatten(1).float()
        encode, activate, decode, squash = self.network.children()
        hidden = activate(encode(masks))
        error = (squash(decode(hidden)) - masks).square().sum(dim=1).mean()
        weights = sum(weight.square().sum() for weight in self.network.parameters() if weight.ndim == 2)
        # The cross-entropy differs from the Kullback-Leibler divergence by a constant.
        active = hidden.mean(dim=0)
        sparsity = functional.binary_cross_entropy(active, torch.full_like(active, MEAN_ACTIVATION), reduction="sum")
        return error + WEIGHT_PENALTY * weights / 2 + SPARSITY_WEIGHT * sparsity

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), self.settings.learning_rate, fused=True)
