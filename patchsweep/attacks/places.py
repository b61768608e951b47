"""Where a white-box stage puts its patch. On a hard image the place matters more than the number of steps."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from scipy.signal import correlate
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.attention import Attention
from patchsweep.attacks.image_patches import in_8_bits
from patchsweep.attacks.search import Rows, Search
from patchsweep.attacks.stand_in import StandIn
from patchsweep.runtime.settings import TrainerSettings

# The untried place with the largest gradient, a random one, or that of the best candidate so far.
Place = Literal["salient", "random", "best"]
# The gradient on noisy copies (Smilkov et al., 2017) finds far better places than that on the image itself.
SALIENCY_SAMPLES, SALIENCY_NOISE = 4, 0.2
# A place that has been tried rules out this many pixels around it.
TRIED_MARGIN = 4
# A patch keeps most of its effect when it moves by whole strides of the network, a power of two: 16 px of 224.
STRIDES_A_SIDE = 14


@dataclass
class Survey:
    """What the undefended victim shows of the clean images, for all the stand-ins of one search."""

    search: Search
    trainer: TrainerSettings
    chooses_places: bool
    outputs: dict[int, Any] = field(default_factory=dict)
    saliency: dict[int, Tensor] = field(default_factory=dict)
    has_attention: bool = False

    def cover(self, rows: Rows) -> None:
        if not (rows := [row for row in rows if row not in self.saliency]):
            return
        search, images = self.search, self.search.images[rows]
        with search.counting(rows), self.trainer.autocast(), torch.no_grad(), Attention(len(rows)) as attention:
            outputs = search.victim(images)
        self.has_attention, slopes = bool(attention.layers), torch.zeros_like(images)
        for _ in range(SALIENCY_SAMPLES * self.chooses_places):
            noise = [torch.from_numpy(search.streams[row].normal(0, SALIENCY_NOISE, images.shape[1:])) for row in rows]
            tracked = (images + torch.stack(noise).to(images)).requires_grad_()
            with search.counting(rows), self.trainer.autocast():
                margins = search.loss("margin", search.victim(tracked), rows)
            slopes += torch.autograd.grad(margins.sum(), tracked)[0].abs()
        for n, (row, heat) in enumerate(zip(rows, slopes.sum(dim=1).nan_to_num(0, 0).cpu(), strict=True)):
            self.saliency[row] = heat / heat.max().clamp(min=1e-30)
            self.outputs[row] = outputs[n] if isinstance(outputs, Tensor) else None


class Places:
    """Chooses the places for the stages against one stand-in, and remembers those tried and the best patch."""

    def __init__(self, survey: Survey, stand_in: StandIn) -> None:
        self.survey, self.search, self.stand_in = survey, survey.search, stand_in
        self.weak: dict[int, Iterator[Tensor] | None] = {}
        self.tried = torch.zeros_like(self.search.masks[:, 0], device="cpu")
        # Margins against different stand-ins do not compare, so each goes on from a patch of its own.
        self.best, self.best_masks = self.search.best.clone(), self.search.masks.clone()
        self._lowest = [math.inf] * len(self.best)

    @property
    def can_probe(self) -> bool:
        return self.survey.chooses_places and not self.stand_in.weak_places

    def cover(self, rows: Rows) -> None:
        self.survey.cover(rows)
        for row in rows:
            if self.stand_in.weak_places and row not in self.weak:
                with self.search.counting([row]):
                    first = next(places := self.stand_in.weak_places(self.search.images[row]), None)
                self.weak[row] = None if first is None else itertools.cycle(itertools.chain([first], places))

    def is_safe(self, row: int) -> bool:
        """Say whether the defense has proved that no patch defeats this image."""
        return row in self.weak and self.weak[row] is None

    def keep_if_best(self, row: int, learned: Tensor, mask: Tensor, loss: float) -> None:
        if loss < self._lowest[row]:
            self._lowest[row], self.best[row], self.best_masks[row] = loss, learned, mask

    def masks(self, place: Place, rows: Rows) -> Tensor:
        search = self.search
        masks = self.best_masks[rows].cpu()
        for n, row in enumerate(rows if place != "best" else []):
            heat = self.survey.saliency[row] * ~self.tried[row]
            if place == "random":
                heat = torch.from_numpy(search.streams[row].random(heat.shape))
            if weak := self.weak.get(row):
                with search.counting([row]):  # No saliency may pull the patch a pixel out of such a place.
                    heat = heat / heat.numel() + next(weak).cpu()
            if (mask := search.region.at_peak(heat)) is None:
                mask = search.region.moved(masks[n, 0], search.clean[row], 1, search.streams[row])
            if mask is not None:
                masks[n, 0] = mask
                self._note_tried(row, mask)
        return masks.to(search.masks.device)

    def after_probing(self, count: int, rows: Rows) -> tuple[Tensor, Tensor]:
        """Paste each best patch at the `count` most salient untried places. Return the best images, and their masks."""
        search = self.search
        images, masks = self.best[rows], self.best_masks[rows]
        for n, row in enumerate(rows if self.can_probe else []):
            mask = masks[n, 0].cpu()
            if not (shifts := salient_shifts(self.survey.saliency[row], mask, self.tried[row], count)):
                continue
            moved = torch.stack([masks[n].roll(shift, (1, 2)) for shift in shifts])
            probes = torch.where(moved, torch.stack([images[n].roll(s, (1, 2)) for s in shifts]), search.images[row])
            with search.counting([row]), search.seeded(row), torch.no_grad(), self.survey.trainer.autocast():
                parts = in_colours(self.stand_in, probes, moved).split(search.victim.copies_per_batch)
                margins = [search.loss("margin", self.stand_in.differentiable(one), [row] * len(one)) for one in parts]
            best = int(torch.cat(margins).argmin())
            images[n], masks[n] = probes[best], moved[best]
            self._note_tried(row, mask.roll(shifts[best], (0, 1)))
        return images, masks

    def _note_tried(self, row: int, mask: Tensor) -> None:
        self.tried[row] |= functional.max_pool2d(mask[None].float(), 2 * TRIED_MARGIN + 1, 1, TRIED_MARGIN)[0] > 0


def in_colours(stand_in: StandIn, learned: Tensor, masks: Tensor) -> Tensor:
    """Return the images with their patches in the stand-in's 8-bit colours. The gradient passes the rounding."""
    if not stand_in.colours:
        return learned
    colours = stand_in.colours(learned)
    return torch.where(masks, in_8_bits(colours.detach()) + (colours - colours.detach()), learned)


def salient_shifts(heat: Tensor, mask: Tensor, tried: Tensor, count: int) -> list[tuple[int, int]]:
    """Return the moves, by whole strides down and right, that put the mask on the most heat, and not all on `tried`."""
    pixels, stride = mask.nonzero(), 2 ** max(0, round(math.log2(min(mask.shape) / STRIDES_A_SIDE)))
    (top, left), (bottom, right) = pixels.amin(dim=0).tolist(), (pixels.amax(dim=0) + 1).tolist()
    shape = mask[top:bottom, left:right].double().numpy()
    sums, new = (
        torch.from_numpy(correlate(one.double().numpy(), shape, "valid", "fft"))[
            top % stride :: stride, left % stride :: stride
        ]
        for one in (heat * ~tried, ~tried)
    )
    order = sums.flatten().argsort(descending=True, stable=True)
    cells = (divmod(index, sums.shape[1]) for index in order[new.flatten()[order] > 0.5][:count].tolist())
    return [((row - top // stride) * stride, (column - left // stride) * stride) for row, column in cells]
