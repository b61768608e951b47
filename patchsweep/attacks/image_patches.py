"""Patches that are made for one image each, and kept in the store."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.objective import Objective
from patchsweep.attacks.stand_in import Model
from patchsweep.data.example import Example
from patchsweep.runtime.files import write_tensors
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.settings import Runtime
from patchsweep.runtime.store import Entry, claimed
from patchsweep.tasks.base import Region
from patchsweep.transforms.patch import to_bytes

log = logging.getLogger(__name__)


def in_8_bits(values: Tensor) -> Tensor:
    return (values.clamp(0, 1) * 255).round() / 255


def patch_tensors(image: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """Return what is stored of an attacked image: its patch, and nothing outside it."""
    where = mask.cpu().flatten().nonzero()[:, 0]
    return {"where": where.int(), "colours": to_bytes(image).flatten(1)[:, where].contiguous()}


class ImagePatches(ABC):
    """One kind of attack. Each image's result is an entry of the store."""

    model: Model
    region: Region
    objective: Objective
    runtime: Runtime

    @abstractmethod
    def method(self) -> dict[str, Any]:
        """Return the attack's own part of the store's key."""

    @abstractmethod
    def passes(self, example: Example) -> float:
        """Return the victim's passes that were spent on a fitted image."""

    @abstractmethod
    def _attack(self, examples: Sequence[Example]) -> Iterator[dict[str, Tensor]]:
        """Yield each image's `patch_tensors`."""

    def fit(self, examples: Sequence[Example]) -> None:
        """Attack the images that the store lacks.

        Rounding depends on the batch, so one with any image missing is attacked whole.
        """
        trainer, entries = self.runtime.trainer.on_one_device(), {e: self._entry(e) for e in examples}
        count = sum(not entry.is_intact() for entry in entries.values())
        log.info("Attacked images: %d from the store, %d to make", len(examples) - count, count)
        size = trainer.patches_per_bank(self.model.victim.bytes_per_image, len(examples) * bool(count))
        parts = ({e: entries[e] for e in examples[start : start + size]} for start in range(0, len(examples), size))
        with self.runtime.progress("Attacking", count) as bar, closing(claimed(parts)) as claims:
            for part in (part for part, is_missing in claims if is_missing):
                for entry, patch in zip(part.values(), self._attack(list(part)), strict=True):
                    if not entry.is_intact():
                        with entry.writing() as folder:
                            write_tensors(folder / "patch.safetensors", patch, trainer.made_with())
                        bar.update()

    def patch(self, example: Example) -> tuple[Tensor, Tensor]:
        """Return the flat indices of a fitted patch's n pixels, in rising order, and their (3, n) colours in [0, 1]."""
        stored = self.stored(example)
        return stored["where"].long(), stored["colours"] / 255

    def layer(self, example: Example) -> Tensor:
        """Return a fitted patch where it lies, as a (4, H, W) RGBA image."""
        where, colours = self.patch(example)
        layer = torch.zeros(4, *self.model.victim.image_size)
        layer.flatten(1)[:, where] = functional.pad(colours, (0, 0, 0, 1), value=1)
        return layer

    def stored(self, example: Example) -> dict[str, Tensor]:
        return load_file(self._entry(example).folder / "patch.safetensors")

    @property
    def recipe(self) -> dict[str, Any]:
        inputs = {
            "seed": self.runtime.seed,
            "precision": self.runtime.trainer.arithmetic,
            "victim": self.model.fingerprint,
        }
        return self.method() | inputs | asdict(self.region) | self.objective.recipe()  # type: ignore[call-overload]

    def _entry(self, example: Example) -> Entry:
        objects = {} if example.objects is None else {"objects": digest(example.objects)}
        return Entry(self.runtime.store, "attacks", self.recipe | {"image": example.identity} | objects)
