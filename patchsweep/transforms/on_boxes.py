"""Patches placed by boxes, in the Saliuitl paper's scenarios. Here a scale is the side over the box's diagonal."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchsweep.transforms.boxes import CLASS, CORNERS
from patchsweep.transforms.placement import Placements, reach
from patchsweep.transforms.ranges import Shape
from patchsweep.transforms.render import render
from patchsweep.transforms.scenarios import Scenario

# Per scenario: a piece's side over the single patch's, and the pieces' offsets in box widths and heights.
PIECES: dict[Scenario, tuple[float, list[tuple[float, float]]]] = {
    "single": (1, [(0, 0)]),
    "double": (math.sqrt(1 / 2), [(-0.2, -0.2), (0.2, 0.2)]),
    "quadruple": (1 / 2, [(-0.2, -0.2), (0.2, -0.2), (-0.2, 0.2), (0.2, 0.2)]),
    "triangle": (math.sqrt(2), [(0, 0)]),
    "multi_object": (1, [(0, 0)]),
}


def boxes_to_patch(boxes: Tensor, target: int | None, scenario: Scenario) -> Tensor:
    """Return the (n, 4) boxes that get patches: the best of class `target` (None for any), or all for multi_object."""
    chosen = boxes if target is None else boxes[boxes[:, CLASS] == target]
    return chosen[: None if scenario == "multi_object" else 1, CORNERS]


def cut_for(scenario: Scenario, patches: Tensor) -> Tensor:
    """Cut (..., 4, S, S) patches to the scenario's shape. A triangle is the lower left half."""
    if scenario != "triangle":
        return patches
    colour, opacity = patches.split([3, 1], dim=-3)
    index = torch.arange(patches.shape[-1], device=patches.device)
    # A minimum, so that a patch that was saved as a triangle stays as it is.
    return torch.cat([colour, opacity.minimum(((index[:, None] - index).sign() + 1) / 2)], dim=-3)


class Pieces(NamedTuple):
    """All the patches on a batch. `ranks` counts those of each image from 0."""

    images: Tensor
    ranks: Tensor
    placements: Placements

    def pasted(self, images: Tensor, patch: Tensor) -> Tensor:
        """Return the images with a (4, S, S) patch at each of the pieces."""
        for rank in self.ranks.unique():
            rows = self.images[self.ranks == rank].to(images.device, non_blocking=True)
            placements = Placements(*(field[self.ranks == rank] for field in self.placements))
            images = images.index_copy(0, rows, render(images[rows], patch[None], placements))
        return images


def lay_out(
    boxes: Sequence[Tensor], angles: Tensor, scales: Tensor, scenario: Scenario, shape: Shape, image_size: Sequence[int]
) -> Pieces:
    """Place pieces on each image's (n, 4) boxes, at its angle and scale. One that would stick out moves inside."""
    factor, offsets = PIECES[scenario]
    counts = [len(own) * len(offsets) for own in boxes]
    images = torch.arange(len(boxes)).repeat_interleave(torch.tensor(counts))
    first, last = torch.cat(list(boxes)).repeat_interleave(len(offsets), dim=0).split(2, dim=1)
    single = scales[images] * (last - first).norm(dim=1)
    centres = (first + last) / 2 + torch.tensor(offsets).repeat(len(images) // len(offsets), 1) * (last - first)
    if scenario == "triangle":  # Its square shares the single patch's top left corner.
        centres += (factor - 1) / 2 * single[:, None]
    limits = torch.tensor([image_size[1], image_size[0]])
    margins = reach(factor * single, angles[images], shape)[:, None].minimum(limits / 2)
    x, y = centres.clamp(margins, limits - margins).unbind(1)
    ranks = torch.cat([torch.arange(count) for count in counts])
    return Pieces(images, ranks, Placements(x, y, angles[images], factor * single / min(image_size)))
