"""The images of each optimiser step."""

import itertools
from collections.abc import Sequence

from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from patchsweep.data.example import Example, Preprocess, load_batch
from patchsweep.hashing import random_stream


def training_order(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """`count` examples, in shuffled passes over the set."""
    passes = (random_stream(seed, "pass", number).permutation(len(examples)) for number in itertools.count())
    return [examples[index] for index in itertools.islice(itertools.chain.from_iterable(passes), count)]


class TrainingSteps(LightningDataModule, Dataset):
    """One epoch is the whole fit: item i is step i's (B, 3, H, W) batch, decoded when it is asked for."""

    def __init__(self, order: Sequence[Example], batch_size: int, preprocess: Preprocess, workers: int) -> None:
        super().__init__()
        self.order, self.batch_size, self.preprocess, self.workers = order, batch_size, preprocess, workers

    def __len__(self) -> int:
        return len(self.order) // self.batch_size

    def __getitem__(self, step: int) -> Tensor:
        return load_batch(self.order[step * self.batch_size : (step + 1) * self.batch_size], self.preprocess)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self, batch_size=None, num_workers=self.workers)
