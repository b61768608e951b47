"""The state of a search for one patch an image: who has been defeated, by what, and at what price."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchsweep.attacks.stand_in import Model
from patchsweep.runtime.devices import float32_arithmetic, seeded
from patchsweep.tasks.base import Region, SearchLoss

# Positions in the batch of a search.
Rows = list[int]


class Search:
    """Stages propose attacked images. The real model judges them, and an image leaves at its first defeat."""

    def __init__(
        self,
        model: Model,
        region: Region,
        images: Tensor,
        clean: Sequence[Tensor],
        streams: Sequence[np.random.Generator],
    ) -> None:
        self.model, self.victim, self.region = model, model.victim, region
        self.images, self.clean, self.streams = images, clean, streams
        self.best = images.clone()
        self.masks = self.random_masks(list(range(len(images))))  # (N, 1, H, W), as for `best`.
        # A candidate ranks by the predictors that it has defeated, the boxes that it hid from the next, and its margin.
        self.ranks = [(-1, 0, -np.inf)] * len(images)
        self.passes = np.zeros(len(images))
        self.flat: set[int] = set()  # The rows whose margin no query of a black-box search has changed.
        self._predictors = model.predictors()

    def is_defeated(self, row: int) -> bool:
        return self.ranks[row][0] == len(self._predictors)

    def survivors(self) -> Rows:
        return [row for row in range(len(self.images)) if not self.is_defeated(row)]

    def random_masks(self, rows: Rows) -> Tensor:
        masks = [self.region.mask(self.clean[row], self.victim.image_size, self.streams[row]) for row in rows]
        return torch.stack(masks)[:, None].to(self.images.device)

    def truth(self, rows: Rows) -> Any:
        return self.region.truth([self.clean[row] for row in rows], self.images.device.type)

    def loss(self, name: SearchLoss, outputs: Any, rows: Rows, clean_outputs: Any = None) -> Tensor:
        return self.victim.task.search_loss(name, outputs, self.truth(rows), clean_outputs, self.victim.image_size)

    def seems_defeated(self, outputs: Any, rows: Rows) -> list[bool]:
        """Say whether these outputs, which may be a stand-in's, amount to a defeat."""
        with torch.no_grad():
            predictions = self.victim.decode(outputs)
        return list(
            map(
                self.victim.task.is_defeated, predictions, self.region.truth([self.clean[r] for r in rows]), strict=True
            )
        )

    def seeded(self, row: int) -> AbstractContextManager:
        """Give a random defense a fresh draw."""
        return seeded(int(self.streams[row].integers(2**32)), self.images.device)

    @contextmanager
    def counting(self, rows: Rows) -> Iterator[None]:
        """Share out among these rows the images that the victim sees."""

        def count(_victim: object, inputs: tuple[Tensor, ...]) -> None:
            self.passes[rows] += len(inputs[0]) / len(rows)

        with self.victim.register_forward_pre_hook(count):
            yield

    def offer(self, row: int, attacked: Tensor, mask: Tensor, margin: float, *, judged: bool) -> None:
        """Keep an 8-bit image if it is the row's best so far. Only one that is `judged` can be a defeat."""
        wins, harm, task, [truth] = 0, 0, self.victim.task, self.region.truth([self.clean[row]])
        if judged:
            with self.counting([row]), torch.no_grad(), float32_arithmetic():
                for predict in self._predictors:
                    if not task.is_defeated(prediction := predict(attacked[None].clone())[0], truth):
                        harm = task.harm(prediction, truth)
                        break
                    wins += 1
        if (rank := (wins, harm, -margin)) > self.ranks[row]:
            self.ranks[row], self.best[row], self.masks[row] = rank, attacked, mask


class Backoff:
    """Spaces out the judging of a row's candidates, since a stand-in can be wrong at every step."""

    def __init__(self, steps: int, is_costly: bool) -> None:
        self.first, self.longest = max(1, steps // 3) if is_costly else 1, max(1, steps // (3 if is_costly else 8))
        self._next: dict[int, tuple[int, int]] = {}

    def is_due(self, row: int, step: int) -> bool:
        due, gap = self._next.get(row, (0, self.first))
        if step >= due:
            self._next[row] = (step + gap, min(2 * gap, self.longest))
        return step >= due
