"""Judging 8-bit patches, in float32, on images that no fit has seen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from patchsweep.attacks.base import Candidate
from patchsweep.data.example import Example, load_batch
from patchsweep.defenses.base import Defense
from patchsweep.evaluation.grid import Cell
from patchsweep.evaluation.records import CELL, SCHEMA
from patchsweep.geometry.placement import DRAWS_PER_PLACEMENT, place
from patchsweep.geometry.ranges import Support
from patchsweep.geometry.render import render
from patchsweep.geometry.salient import relocate
from patchsweep.hashing import random_stream
from patchsweep.progress import progress_bar
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.saliency import stored_saliency


@dataclass(frozen=True)
class Evaluator:
    victim: Classifier
    defense: Defense
    cells: dict[Cell, Support]
    seed: int
    batch_size: int
    store: Path
    device: str = "cpu"
    show_progress: bool = False

    def records(self, examples: Sequence[Example], candidates: Sequence[Candidate]) -> Iterator[pa.Table]:
        """The records of one batch of images at a time."""
        self.victim.to(self.device)
        groups = _same_pixels(candidates)
        total = len(examples) * len(self.cells) * len(groups)
        with progress_bar("Testing", total, "image", show=self.show_progress) as bar:
            for start in range(0, len(examples), self.batch_size):
                batch, tables = examples[start : start + self.batch_size], []
                for table in self._test_batch(batch, groups):
                    tables.append(table)
                    bar.update(len(batch))
                yield pa.concat_tables(tables)

    def _test_batch(self, batch: Sequence[Example], groups: list[list[Candidate]]) -> Iterator[pa.Table]:
        images = load_batch(batch, self.victim.preprocessing).to(self.device)
        clean = self._predict(images)
        salient = any(support.location != "random" for support in self.cells.values())
        saliency = stored_saliency(self.victim, self.store, batch, images) if salient else None
        of_images = {
            "image": [example.name for example in batch],
            "source": [example.source for example in batch],
            "label": [example.label for example in batch],
            "clean_prediction": clean,
        }
        for cell, support in self.cells.items():
            draws = self._draws(batch, cell)
            for group in groups:
                patch = group[0].patch
                drawn = place(draws, support.scaled(group[0].scale_factor), patch.shape, self.victim.image_size)
                placements = relocate(drawn, support.location, patch.shape, saliency)
                prediction = self._predict(render(images, patch.rgba[None].to(self.device), placements))
                columns = of_images | {name: [value] * len(batch) for name, value in zip(CELL, cell, strict=True)}
                columns |= {name: values.numpy() for name, values in placements._asdict().items()}
                yield pa.concat_tables(_scored(columns, candidate, clean, prediction) for candidate in group)

    def _draws(self, batch: Sequence[Example], cell: Cell) -> Tensor:
        streams = (random_stream(self.seed, "test placement", example.identity, cell) for example in batch)
        return torch.from_numpy(np.stack([stream.random(DRAWS_PER_PLACEMENT) for stream in streams]))

    def _predict(self, images: Tensor) -> np.ndarray:
        # cuDNN would otherwise round convolutions to TF32.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self.defense.predict(self.victim, images).cpu().numpy()


def _scored(columns: dict, candidate: Candidate, clean: np.ndarray, prediction: np.ndarray) -> pa.Table:
    eligible = clean != candidate.target
    outcome = {
        "target": [candidate.target] * len(clean),
        "patch": [candidate.kind] * len(clean),
        "obtrusiveness": [candidate.obtrusiveness] * len(clean),
        "prediction": prediction,
        "eligible": eligible,
        "success": eligible & (prediction == candidate.target),
    }
    return pa.table(columns | outcome, schema=SCHEMA)


def _same_pixels(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """The controls of many targets are one picture, which the victim needs to see only once."""
    groups = defaultdict(list)
    for candidate in candidates:
        groups[candidate.patch.shape, candidate.scale_factor, candidate.patch.pixels.numpy().tobytes()].append(
            candidate
        )
    return list(groups.values())
