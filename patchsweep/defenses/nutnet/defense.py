"""`defense=nutnet`: a coarse mask of blocks and a fine mask of pixels, from the reconstruction's error."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.base import Workbench
from patchsweep.defenses.base import Defense, Dial
from patchsweep.defenses.dialled import MaskingGuard
from patchsweep.defenses.nutnet.autoencoder import Block, DestructiveTraining
from patchsweep.victims.base import weights_digest


class NutNet(Defense):
    dial = "block_error"

    block_error: Dial[NonNegativeFloat]
    pixel_error: NonNegativeFloat
    block: Block
    training: DestructiveTraining

    @property
    def is_fitted(self) -> bool:
        return True

    def guard(self, bench: Workbench) -> "NutNetGuard":
        return NutNetGuard(self, bench)


def split(image: Tensor, side: int) -> Tensor:
    """(rows, columns, 3, side, side) blocks. The last pixels repeat until they fill the last block."""
    padded = functional.pad(image, (0, -image.shape[2] % side, 0, -image.shape[1] % side), "replicate")
    return padded.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)


def joined(blocks: Tensor, size: Sequence[int]) -> Tensor:
    return blocks.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)[:, : size[0], : size[1]]


class NutNetGuard(MaskingGuard):
    def __init__(self, settings: NutNet, bench: Workbench) -> None:
        self.settings, self.network = settings, settings.training.fit(bench, settings.block)
        super().__init__(settings, bench.victim, depends_on=(weights_digest(self.network),))

    def masks(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        blocks = split(2 * image - 1, self.settings.block)
        errors = self.network(blocks.flatten(0, 1)).view(blocks.shape) - blocks
        fine = errors.abs().sum(dim=2, keepdim=True) > self.settings.pixel_error
        coarse = errors.square().mean(dim=(2, 3, 4), keepdim=True)
        return [joined(fine & (coarse > value), image.shape[1:])[0] for value in values]

    def filled(self, image: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, 0.5, image)
