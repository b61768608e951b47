"""`defense=nutnet`: a coarse mask of blocks and a fine mask of pixels, from the reconstruction's error."""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from patchsweep.data.splits import Splits, training_record
from patchsweep.defenses.autoencoding import with_weights
from patchsweep.defenses.base import (
    Candidates,
    Defense,
    DefenseState,
)
from patchsweep.defenses.masking import MaskingModel
from patchsweep.defenses.nutnet.autoencoder import Block, DestructiveTraining, block_autoencoder
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim


class NutNet(Defense):
    hyperparameter = "block_error"

    block_error: Candidates[NonNegativeFloat]
    pixel_error: NonNegativeFloat
    block: Block
    training: DestructiveTraining

    @property
    def is_fitted(self) -> bool:
        return True

    def learn(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> DefenseState:
        examples = splits.train[: self.training.images]
        return DefenseState(self.training.fit(victim, examples, self.block, runtime), training_record(examples))

    def wrap(self, victim: Victim, state: DefenseState) -> "NutNetModel":
        return NutNetModel(self, victim, state)


def split(image: Tensor, side: int) -> Tensor:
    """Cut an image into (rows, columns, 3, side, side) blocks. The last pixels repeat to fill the last block."""
    padded = functional.pad(image, (0, -image.shape[2] % side, 0, -image.shape[1] % side), "replicate")
    return padded.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)


def joined(blocks: Tensor, size: Sequence[int]) -> Tensor:
    return blocks.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)[:, : size[0], : size[1]]


class NutNetModel(MaskingModel):
    def __init__(self, defense: NutNet, victim: Victim, state: DefenseState) -> None:
        super().__init__(defense, victim, state)
        self.network = with_weights(partial(block_autoencoder, defense.block), state.tensors)

    def masks(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        blocks = split(2 * image - 1, self.defense.block)
        errors = self.network(blocks.flatten(0, 1)).view(blocks.shape) - blocks
        fine = errors.abs().sum(dim=2, keepdim=True) > self.defense.pixel_error
        coarse = errors.square().mean(dim=(2, 3, 4), keepdim=True)
        return [joined(fine & (coarse > value), image.shape[1:])[0] for value in values]

    def filled(self, image: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, 0.5, image)
