"""The attacked versions of a batch of test images."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchsweep.attacks.base import AttackedImages, Candidate, Workbench
from patchsweep.data.example import Example
from patchsweep.evaluation.controls import UNTRAINED
from patchsweep.evaluation.grid import Cell
from patchsweep.geometry.placement import DRAWS_PER_PLACEMENT, Placements, place
from patchsweep.geometry.ranges import Support
from patchsweep.geometry.render import render
from patchsweep.geometry.salient import relocate
from patchsweep.hashing import random_stream
from patchsweep.victims.saliency import stored_saliency


class Subject(NamedTuple):
    """What a row of the records is about."""

    patch: str
    target: int | None = None
    obtrusiveness: float | None = None


@dataclass(frozen=True)
class Trial:
    """`images` are the attacked versions of the batch's images at `positions`. They serve each of `subjects`."""

    cell: Cell
    subjects: list[Subject]
    images: Tensor
    positions: list[int]
    placements: Placements | None = None


class Trials(ABC):
    @abstractmethod
    def __len__(self) -> int:
        """How many each batch has."""

    @abstractmethod
    def of(self, batch: Sequence[Example], images: Tensor) -> Iterator[Trial]:
        """Those of the cell that is drawn as in training come first."""


class PlacedPatches(Trials):
    """Universal patches, in every cell of the grid."""

    def __init__(
        self,
        bench: Workbench,
        cells: dict[Cell, Support],
        candidates: Sequence[Candidate],
        controls_everywhere: bool = True,
    ) -> None:
        self.bench, self.cells = bench, cells
        groups = _same_pixels(candidates)
        fitted = [group for group in groups if any(candidate.kind not in UNTRAINED for candidate in group)]
        self.groups = {cell: groups if controls_everywhere or cell == Cell() else fitted for cell in cells}

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    def of(self, batch: Sequence[Example], images: Tensor) -> Iterator[Trial]:
        victim = self.bench.victim
        salient = any(support.location != "random" for support in self.cells.values())
        saliency = stored_saliency(victim, self.bench.store, batch, images) if salient else None
        for cell, support in self.cells.items():
            draws = self._draws(batch, cell)
            for group in self.groups[cell]:
                patch = group[0].patch
                drawn = place(draws, support.scaled(group[0].scale_factor), patch.shape, victim.image_size)
                placements = relocate(drawn, support.location, patch.shape, saliency)
                patched = render(images, patch.rgba[None].to(images.device), placements)
                subjects = [Subject(candidate.kind, candidate.target, candidate.obtrusiveness) for candidate in group]
                yield Trial(cell, subjects, patched, list(range(len(batch))), placements)

    def _draws(self, batch: Sequence[Example], cell: Cell) -> Tensor:
        streams = (random_stream(self.bench.seed, "test placement", example.identity, cell) for example in batch)
        return torch.from_numpy(np.stack([stream.random(DRAWS_PER_PLACEMENT) for stream in streams]))


def _same_pixels(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """The controls of many targets are one picture, which the victim needs to see only once."""
    groups = defaultdict(list)
    for candidate in candidates:
        pixels = candidate.patch.pixels.numpy().tobytes()
        groups[candidate.patch.shape, candidate.scale_factor, pixels].append(candidate)
    return list(groups.values())


class FixedAttacks(Trials):
    """Attacks that are fixed to their image, and so have one cell."""

    def __init__(self, attacked: AttackedImages) -> None:
        self.attacked = attacked

    def __len__(self) -> int:
        return len(self.attacked.kinds)

    def of(self, batch: Sequence[Example], images: Tensor) -> Iterator[Trial]:
        versions = [self.attacked.versions(e, image) for e, image in zip(batch, images.cpu(), strict=True)]
        positions = [position for position, found in enumerate(versions) if found]
        for number, kind in enumerate(self.attacked.kinds):
            attacked = torch.stack([versions[position][number] for position in positions]) if positions else images[:0]
            yield Trial(Cell(), [Subject(kind)], attacked.to(images.device), positions)
