"""The attacked versions of a batch of test images."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchsweep.attacks.base import AttackedImages, Candidate, Workbench
from patchsweep.data.example import Example
from patchsweep.evaluation.controls import UNTRAINED
from patchsweep.evaluation.grid import Cell
from patchsweep.geometry.on_boxes import cut_for, lay_out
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
    hosts: list[Tensor] | None = None  # On a detector, the boxes that each image's patches lie on.


class Trials(ABC):
    @abstractmethod
    def __len__(self) -> int:
        """How many each batch has."""

    @abstractmethod
    def of(self, batch: Sequence[Example], images: Tensor) -> Iterator[Trial]:
        """Those of the cell that is drawn as in training come first."""

    def covers(self, examples: Sequence[Example]) -> list[bool]:
        """False for an image that is known beforehand to get no attack."""
        return [True] * len(examples)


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
        groups = self._grouped(candidates)
        fitted = [group for group in groups if any(candidate.kind not in UNTRAINED for candidate in group)]
        self.groups = {cell: groups if controls_everywhere or cell == Cell() else fitted for cell in cells}

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    def of(self, batch: Sequence[Example], images: Tensor) -> Iterator[Trial]:
        victim = self.bench.victim
        salient = any(support.location != "random" for support in self.cells.values())
        saliency = stored_saliency(victim, self.bench.store, batch, images).to(images.device) if salient else None
        for cell, support in self.cells.items():
            draws = self._draws(batch, cell)
            for group in self.groups[cell]:
                patch = group[0].patch
                drawn = place(draws, support.scaled(group[0].scale_factor), patch.shape, victim.image_size)
                placements = relocate(drawn, support.location, patch.shape, saliency)
                patched = render(images, patch.rgba[None].to(images.device), placements)
                yield Trial(cell, _subjects(group), patched, list(range(len(batch))), placements)

    def _draws(self, batch: Sequence[Example], cell: Cell) -> Tensor:
        streams = (random_stream(self.bench.seed, "test placement", example.identity, cell) for example in batch)
        return torch.from_numpy(np.stack([stream.random(DRAWS_PER_PLACEMENT) for stream in streams]))

    def _grouped(self, candidates: Sequence[Candidate]) -> list[list[Candidate]]:
        """The controls of many targets are one picture, which the victim needs to see only once."""
        groups = defaultdict(list)
        for candidate in candidates:
            pixels = candidate.patch.pixels.numpy().tobytes()
            groups[candidate.patch.shape, candidate.scale_factor, pixels].append(candidate)
        return list(groups.values())


class PatchesOnBoxes(PlacedPatches):
    """The same on a detector, where the clean boxes give the position and the size."""

    def of(self, batch: Sequence[Example], images: Tensor) -> Iterator[Trial]:
        scenario, size = self.bench.scenario, self.bench.victim.image_size
        for cell, support in self.cells.items():
            draws = self._draws(batch, cell)
            for [candidate] in self.groups[cell]:
                found = self.bench.hosts(batch, candidate.target)
                positions = [position for position, boxes in enumerate(found) if len(boxes)]
                if not positions:
                    yield Trial(cell, _subjects([candidate]), images[:0], [])
                    continue
                hosts, patch = [found[position] for position in positions], candidate.patch
                drawn = place(draws[positions], support, patch.shape, size)
                pieces = lay_out(hosts, drawn.angle, drawn.scale, scenario, patch.shape, size)
                patched = pieces.pasted(images[positions], cut_for(scenario, patch.rgba).to(images.device))
                x, y = (field[pieces.ranks == 0] for field in pieces.placements[:2])
                yield Trial(cell, _subjects([candidate]), patched, positions, drawn._replace(x=x, y=y), hosts)

    def covers(self, examples: Sequence[Example]) -> list[bool]:
        return _with_hosts(self.bench, examples, {candidate.target for [candidate] in self.groups[Cell()]})

    def _grouped(self, candidates: Sequence[Candidate]) -> list[list[Candidate]]:
        return [[candidate] for candidate in candidates]  # Each target has boxes of its own.


def _subjects(candidates: Sequence[Candidate]) -> list[Subject]:
    return [Subject(candidate.kind, candidate.target, candidate.obtrusiveness) for candidate in candidates]


def _with_hosts(bench: Workbench, examples: Sequence[Example], targets: Iterable[int | None]) -> list[bool]:
    return [any(map(len, found)) for found in zip(*(bench.hosts(examples, target) for target in targets), strict=True)]


class FixedAttacks(Trials):
    """Attacks that are fixed to their image, and so have one cell. An untargeted one stands under the key None."""

    def __init__(self, bench: Workbench, attacks: Mapping[int | None, AttackedImages], controls: bool = True) -> None:
        self.bench, self.attacks = bench, attacks
        self.kinds = {
            target: attacked.kinds if controls else attacked.kinds[:1] for target, attacked in attacks.items()
        }

    def __len__(self) -> int:
        return sum(map(len, self.kinds.values()))

    def of(self, batch: Sequence[Example], images: Tensor) -> Iterator[Trial]:
        for target, attacked in self.attacks.items():
            versions = [attacked.versions(e, image) for e, image in zip(batch, images.cpu(), strict=True)]
            positions = [position for position, found in enumerate(versions) if found]
            hosts = attacked.hosts([batch[position] for position in positions])
            for number, kind in enumerate(self.kinds[target]):
                chosen = (
                    torch.stack([versions[position][number] for position in positions]) if positions else images[:0]
                )
                yield Trial(Cell(), [Subject(kind, target)], chosen.to(images.device), positions, hosts=hosts)

    def covers(self, examples: Sequence[Example]) -> list[bool]:
        if self.bench.victim.finds_boxes:
            return _with_hosts(self.bench, examples, self.attacks)
        return super().covers(examples)
