"""`defense=nutnet`: a coarse mask of blocks and a fine mask of pixels, from the reconstruction's error."""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.splits import Splits, training_record
from patchsweep.defenses.autoencoding import with_weights
from patchsweep.defenses.base import (
    Candidates,
    Defense,
    DefenseState,
)
from patchsweep.defenses.masking import MaskingModel
from patchsweep.defenses.nutnet.autoencoder import Block, DestructiveTraining, block_autoencoder
from patchsweep.defenses.stand_ins import patched_pixels
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

# An aware patch keeps each of its blocks' errors under this share of the threshold.
SAFE_SHARE = 0.7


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

    def wrap(self, victim: Victim, state: DefenseState) -> NutNetModel:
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
        errors = self._errors(image)
        fine = errors.abs().sum(dim=2, keepdim=True) > self.defense.pixel_error
        coarse = errors.square().mean(dim=(2, 3, 4), keepdim=True)
        return [joined(fine & (coarse > value), image.shape[1:])[0] for value in values]

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        return [StandIn("low reconstruction error", self.victim, self._penalty, penalty_weight=0.5)]

    def _errors(self, image: Tensor) -> Tensor:
        blocks = split(2 * image - 1, self.defense.block)
        return self.network(blocks.flatten(0, 1)).view(blocks.shape) - blocks

    def _penalty(self, attacked: Tensor, clean: Tensor) -> Tensor:
        penalties = []
        for image, inside in zip(attacked.cpu(), patched_pixels(attacked, clean).cpu(), strict=True):
            shares = self._errors(image).square().mean(dim=(2, 3, 4)) / max(self.value, 1e-3)
            cover = split(inside, self.defense.block).mean(dim=(2, 3, 4))
            penalties.append(
                ((shares - SAFE_SHARE).relu() * cover).sum() / cover.sum().clamp(min=1e-6) / (1 - SAFE_SHARE)
            )
        return torch.stack(penalties).to(attacked.device)

    def filled(self, image: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, 0.5, image)
