"""A black-box stage of a search, which needs scores and no gradient: the Patch-RS of Croce et al. (2022)."""

import bisect
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patchsweep.attacks.search import Backoff, Rows, Search
from patchsweep.attacks.stand_in import is_defended
from patchsweep.runtime.settings import TrainerSettings

# The first square covers this share of the patch, which halves at each of these shares of the queries.
FIRST_AREA, HALVINGS = 0.4, (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
MOVE_EVERY, FIRST_REACH, STARTING_SQUARES = 4, 0.75, 200
# Scores that stay the same for this many queries are no more than a label.
FLAT_QUERIES = 20


@dataclass(frozen=True)
class RandomSearch:
    queries: int
    # Where the search does better than the earlier stages, the gradient misleads, and one this long follows.
    further: int = 0

    def run(self, search: Search, rows: Rows, trainer: TrainerSettings) -> None:
        if not self.further:
            self._lowest_margins(search, rows, trainer)
            return
        earlier, _ = _query(search, search.best[rows], rows, trainer)
        lowest = self._lowest_margins(search, rows, trainer)
        ahead = [row for row, margin in zip(rows, earlier, strict=True) if lowest[row] < margin]
        if rows := [row for row in ahead if not search.is_defeated(row)]:
            RandomSearch(self.further).run(search, rows, trainer)

    def _lowest_margins(self, search: Search, rows: Rows, trainer: TrainerSettings) -> dict[int, float]:
        """Change one thing a query, the place or the colour of a square, and keep it unless the margin rises."""
        kept = {row: _Candidate.first(search.masks[row, 0].cpu(), search.streams[row]) for row in rows}
        lowest, backoff = dict.fromkeys(rows, math.inf), Backoff(self.queries, search.model.is_costly)
        varied, is_exact = set[int](), not is_defended(search.model)
        for query in range(self.queries):
            proposed = [self._changed(kept[row], search, row, query) if query else kept[row] for row in rows]
            attacked = torch.stack([one.on(search.images[row]) for one, row in zip(proposed, rows, strict=True)])
            margins, fooled = _query(search, attacked, rows, trainer)
            for n, row in enumerate(rows):
                if query == 1 + FLAT_QUERIES and row not in varied:
                    search.flat.add(row)
                if query and margins[n] != lowest[row]:
                    varied.add(row)
                # Ties are kept, so that the search wanders across scores that are rounded.
                if is_kept := margins[n] <= lowest[row]:
                    kept[row], lowest[row] = proposed[n], margins[n]
                judged = fooled[n] and (is_exact or backoff.is_due(row, query))
                if is_kept or judged:
                    search.offer(row, attacked[n], proposed[n].mask.to(attacked.device), margins[n], judged=judged)
            if not (rows := [row for row in rows if not search.is_defeated(row)]):
                break
        for row in rows if not is_exact else []:  # The real defense may fall where the scores did not show it.
            mask = kept[row].mask.to(search.images.device)
            search.offer(row, kept[row].on(search.images[row]), mask, lowest[row], judged=True)
        return lowest

    def _changed(self, kept: _Candidate, search: Search, row: int, query: int) -> _Candidate:
        random, progress = search.streams[row], query / self.queries
        if query % MOVE_EVERY == 0:
            mask = search.region.moved(kept.mask, search.clean[row], FIRST_REACH * (1 - progress), random)
            if mask is not None:
                return _Candidate(mask, mask.nonzero().numpy(), kept.colours)
        area = FIRST_AREA / 2 ** bisect.bisect_left(HALVINGS, progress) * len(kept.pixels)
        return kept.recoloured(max(1, round(math.sqrt(area))), random)


def _query(search: Search, images: Tensor, rows: Rows, trainer: TrainerSettings) -> tuple[list[float], list[bool]]:
    """Return the margins, and which images seem defeated."""
    with search.counting(rows), torch.no_grad(), trainer.autocast():
        outputs = search.model.differentiable(images.clone())
    if not all(map(math.isfinite, margins := search.loss("margin", outputs, rows).tolist())):
        raise FloatingPointError("The victim's outputs on an image are not finite.")
    return margins, search.seems_defeated(outputs, rows)


@dataclass(frozen=True)
class _Candidate:
    mask: Tensor
    pixels: np.ndarray  # The mask's (n, 2) rows and columns.
    colours: np.ndarray  # (n, 3), each 0 or 1.

    @staticmethod
    def first(mask: Tensor, random: np.random.Generator) -> _Candidate:
        candidate = _Candidate(mask.clone(), pixels := mask.nonzero().numpy(), np.zeros((len(pixels), 3), np.float32))
        for side in random.integers(1, max(2, math.isqrt(len(pixels)) // 4), STARTING_SQUARES, endpoint=True):
            candidate = candidate.recoloured(side, random)
        return candidate

    def recoloured(self, side: int, random: np.random.Generator) -> _Candidate:
        """Give a square one of the eight pure colours, such that something changes."""
        offsets = self.pixels - self.pixels[random.integers(len(self.pixels))] + random.integers(side, size=2)
        inside, colours = ((offsets >= 0) & (offsets < side)).all(axis=1), self.colours.copy()
        while (colours == self.colours).all():
            colours[inside] = random.integers(2, size=3)
        return _Candidate(self.mask, self.pixels, colours)

    def on(self, image: Tensor) -> Tensor:
        attacked, (rows, columns) = image.clone(), torch.from_numpy(self.pixels).to(image.device).T
        attacked[:, rows, columns] = torch.from_numpy(self.colours).to(image.device).T
        return attacked
