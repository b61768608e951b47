"""NutNet's autoencoder, and the destructive training that makes it reconstruct clean blocks and wreck noisy ones."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.data.example import Example, batches
from patchsweep.defenses.autoencoding import AutoencoderTraining, stored_weights
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Schema
from patchsweep.transforms.patch import to_bytes
from patchsweep.victims.base import Victim

# Raise this with any change to the code that alters a fitted autoencoder, so that the old ones are not reused.
METHOD_VERSION = 1
Block = Literal[13, 26, 52]
# The kernel and the stride of each of the encoder's convolutions.
ENCODERS = {13: [(2, 1), (2, 2), (2, 2)], 26: [(2, 2), (2, 2), (2, 2)], 52: [(8, 2), (4, 2), (4, 2)]}
CHANNELS = (3, 8, 16, 32)
JITTER, STRETCH, WEIGHT_DECAY, CYCLE = 0.2, (1.5, 4), 1e-5, 4


class DestructiveTraining(Schema):
    """The `defense.training` keys."""

    images: Annotated[int, Field(ge=1, le=5000)]
    steps: PositiveInt
    batch_size: Annotated[int, Field(ge=1, le=4096)]
    learning_rate: PositiveFloat
    noise: Literal["gaussian", "uniform"]

    def fit(self, victim: Victim, examples: Sequence[Example], block: Block, runtime: Runtime) -> dict[str, Tensor]:
        preprocessing = victim.preprocessing
        recipe = {
            "method": ["nutnet", METHOD_VERSION],
            "training": self.model_dump(),
            "block": block,
            "images": digest([example.identity for example in examples]),
            "preprocessing": asdict(preprocessing),
        }

        def training(random: np.random.Generator) -> _Training:
            margins = (0, max(0, block - victim.image_size[1]), 0, max(0, block - victim.image_size[0]))
            parts = (functional.pad(images, margins, "replicate") for _, images in batches(examples, preprocessing))
            return _Training(
                self, block, torch.cat([to_bytes(part) for part in parts]), block_autoencoder(block), random
            )

        return stored_weights(recipe, training, runtime)


def block_autoencoder(block: Block) -> nn.Module:
    stages = list(zip(pairwise(CHANNELS), ENCODERS[block], strict=True))
    down = [nn.Conv2d(narrow, wide, *geometry, padding=1) for (narrow, wide), geometry in stages]
    up = [nn.ConvTranspose2d(wide, narrow, *geometry, padding=1) for (narrow, wide), geometry in reversed(stages)]
    return nn.Sequential(*[part for layer in down + up for part in (layer, nn.ReLU())][:-1], nn.Tanh())


def with_noise(block: Tensor, noise: str, random: np.random.Generator) -> Tensor:
    """Paste a small, stretched tile of noise in [0, 1] on or near the centre of a (3, b, b) block in [−1, 1]."""
    side, quarter = block.shape[1], block.shape[1] // 4
    draw = random.standard_normal if noise == "gaussian" else random.random
    tile = torch.from_numpy(draw((1, 3, quarter, quarter))).float().clamp(0, 1)
    height, width = (int(quarter * factor) for factor in random.uniform(*STRETCH, 2))
    top, left = ((side - length) // 2 + quarter * int(random.integers(3)) for length in (height, width))
    canvas = functional.pad(block, (quarter,) * 4)
    canvas[:, top : top + height, left : left + width] = functional.interpolate(tile, (height, width), mode="bilinear")
    return canvas[:, quarter:-quarter, quarter:-quarter]


class _Training(AutoencoderTraining):
    def __init__(
        self, settings: DestructiveTraining, side: int, pixels: Tensor, network: nn.Module, random: np.random.Generator
    ) -> None:
        super().__init__(network, settings.steps, random)
        self.settings, self.windows = settings, pixels.unfold(2, side, 1).unfold(3, side, 1).permute(0, 2, 3, 1, 4, 5)

    def loss(self, step: int) -> Tensor:
        blocks = 2 * self._crops() - 1
        if (step + 1) % CYCLE:
            return functional.mse_loss(self.network(blocks), blocks)
        noisy = torch.stack([with_noise(block, self.settings.noise, self.random) for block in blocks])
        return (self.network(noisy).var(dim=(1, 2, 3)) - 1).square().mean()

    def _crops(self) -> Tensor:
        count = self.settings.batch_size
        crops = self.windows[tuple(self.random.integers(limit, size=count) for limit in self.windows.shape[:3])] / 255
        for axis in (2, 3):
            crops = torch.where(torch.from_numpy(self.random.random((count, 1, 1, 1)) < 0.5), crops.flip(axis), crops)
        # Brightness, contrast and saturation: each moves the crop towards or away from one of its means.
        for axes in (None, (1, 2, 3), (1,)):
            factor = torch.from_numpy(self.random.uniform(1 - JITTER, 1 + JITTER, (count, 1, 1, 1))).float()
            crops = (factor * crops + (1 - factor) * (crops.mean(axes, keepdim=True) if axes else 0)).clamp(0, 1)
        return crops

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), self.settings.learning_rate, weight_decay=WEIGHT_DECAY)
