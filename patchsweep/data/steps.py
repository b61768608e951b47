"""The images of each optimiser step."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from patchsweep.data.example import Example
from patchsweep.hashing import random_stream

# Enough images to keep the decoding threads busy, and few enough to keep memory flat.
DECODED_TOGETHER = 32


def training_order(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """`count` examples, in shuffled passes over the set."""
    passes = (random_stream(seed, "pass", number).permutation(len(examples)) for number in itertools.count())
    return [examples[index] for index in itertools.islice(itertools.chain.from_iterable(passes), count)]


class TrainingSteps(LightningDataModule):
    """One epoch is the whole fit. `load` gives tensors with one row per example, which are cut into steps."""

    def __init__(
        self, order: Sequence[Example], batch_size: int, load: Callable[[Sequence[Example]], list[Tensor]]
    ) -> None:
        super().__init__()
        self.order, self.batch_size, self.load = order, batch_size, load

    def transfer_batch_to_device(self, batch: tuple[Tensor, ...], device: torch.device, dataloader_idx: int) -> tuple:
        return tuple(tensor.to(device) for tensor in batch)  # Lightning's general walk shows in a short step.

    def train_dataloader(self) -> Iterator[tuple[Tensor, ...]]:
        assert self.trainer is not None
        chunk = self.batch_size * math.ceil(DECODED_TOGETHER / self.batch_size)
        # A generator runs this on its first use, when a checkpoint has already set the step.
        for start in range(self.trainer.global_step * self.batch_size, len(self.order), chunk):
            tensors = self.load(self.order[start : start + chunk])
            yield from zip(*(tensor.split(self.batch_size) for tensor in tensors), strict=True)
