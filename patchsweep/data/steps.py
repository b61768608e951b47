"""The images of each optimiser step."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from patchsweep.data.example import Example
from patchsweep.runtime.hashing import random_stream

# Enough images to keep the decoding threads busy, and few enough to keep memory flat.
DECODED_TOGETHER = 32


class Batch(NamedTuple):
    """Images, with what places a patch on them. Their `clean` predictions stay on the host, which lays patches out."""

    images: Tensor
    saliency: Tensor | None = None
    clean: Sequence[Tensor] | None = None

    def to(self, device: torch.device | str) -> Batch:
        images, saliency = (part if part is None else part.to(device, non_blocking=True) for part in self[:2])
        return Batch(images, saliency, self.clean)  # type: ignore[arg-type]


def training_order(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """Return `count` examples, in shuffled passes over the set."""
    passes = (random_stream(seed, "pass", number).permutation(len(examples)) for number in itertools.count())
    return [examples[index] for index in itertools.islice(itertools.chain.from_iterable(passes), count)]


class TrainingSteps(LightningDataModule):
    """One epoch is the whole fit. Images are decoded as they are needed."""

    def __init__(self, order: Sequence[Example], batch_size: int, load: Callable[[Sequence[Example]], Batch]) -> None:
        super().__init__()
        self.order, self.batch_size, self.load = order, batch_size, load

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device)  # Lightning's general walk shows in a short step.

    def train_dataloader(self) -> Iterator[Batch]:
        # A generator runs this on its first use, when a checkpoint has already set the step.
        assert self.trainer is not None
        yield from self.batches(self.trainer.global_step)

    def batches(self, first_step: int) -> Iterator[Batch]:
        size = self.batch_size
        chunk = size * math.ceil(DECODED_TOGETHER / size)
        for start in range(first_step * size, len(self.order), chunk):
            loaded = self.load(self.order[start : start + chunk])
            for row in range(0, len(loaded.images), size):
                yield Batch._make(part if part is None else part[row : row + size] for part in loaded)


class ResidentSteps(TrainingSteps):
    """The same steps, from images that are decoded once and kept on `device` as bytes, for all of a job's banks."""

    def __init__(
        self, order: Sequence[Example], batch_size: int, load: Callable[[Sequence[Example]], Batch], device: str
    ) -> None:
        super().__init__(order, batch_size, load)
        self.device, self.distinct = device, list(dict.fromkeys(order))

    @cached_property
    def _held(self) -> Batch:
        starts = range(0, len(self.distinct), DECODED_TOGETHER)
        loaded = (self.load(self.distinct[start : start + DECODED_TOGETHER]) for start in starts)
        as_bytes = (part._replace(images=part.images.mul(255).round().byte()).to(self.device) for part in loaded)
        images, saliency, clean = zip(*as_bytes, strict=True)
        return Batch(
            torch.cat(images),
            None if saliency[0] is None else torch.cat(saliency),
            None if clean[0] is None else list(itertools.chain(*clean)),
        )

    def batches(self, first_step: int) -> Iterator[Batch]:
        images, saliency, clean = self._held
        row_of = {example: row for row, example in enumerate(self.distinct)}
        steps = torch.tensor([row_of[example] for example in self.order]).view(-1, self.batch_size)[first_step:]
        for on_host, rows in zip(steps.tolist(), steps.to(self.device), strict=True):
            yield Batch(
                images[rows].float().div_(255),
                None if saliency is None else saliency[rows],
                None if clean is None else [clean[row] for row in on_host],
            )
