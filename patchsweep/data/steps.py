"""The images of each optimiser step."""

import itertools
import math
from collections.abc import Iterator, Sequence

from pytorch_lightning import LightningDataModule
from torch import Tensor

from patchsweep.data.example import Example, Preprocess, load_batch
from patchsweep.hashing import random_stream

# Enough images to keep the decoding threads busy, and few enough to keep memory flat.
DECODED_TOGETHER = 32


def training_order(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """`count` examples, in shuffled passes over the set."""
    passes = (random_stream(seed, "pass", number).permutation(len(examples)) for number in itertools.count())
    return [examples[index] for index in itertools.islice(itertools.chain.from_iterable(passes), count)]


class TrainingSteps(LightningDataModule):
    """One epoch is the whole fit: a (B, 3, H, W) batch for each step."""

    def __init__(self, order: Sequence[Example], batch_size: int, preprocess: Preprocess) -> None:
        super().__init__()
        self.order, self.batch_size, self.preprocess = order, batch_size, preprocess

    def train_dataloader(self) -> Iterator[Tensor]:
        chunk = self.batch_size * math.ceil(DECODED_TOGETHER / self.batch_size)
        for start in range(0, len(self.order), chunk):
            yield from load_batch(self.order[start : start + chunk], self.preprocess).split(self.batch_size)
