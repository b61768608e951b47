"""Placements: where a patch goes, as data."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchsweep.transforms.ranges import Shape, Support

DRAWS_PER_PLACEMENT = 4


class Placements(NamedTuple):
    """One placement per image; each field has shape (N,).

    `x` and `y` give the patch's centre in pixels from the image's top left corner, `angle` is in degrees
    counter-clockwise, and `scale` is the patch's side over the image's shorter side.
    """

    x: Tensor
    y: Tensor
    angle: Tensor
    scale: Tensor

    def to(self, device: torch.device) -> Placements:
        # A copy to a GPU need not be waited for, whereas one from it must.
        return Placements(*(field.to(device, non_blocking=field.is_cpu) for field in self))


def reach(side: Tensor, angle: Tensor, shape: Shape) -> Tensor:
    """Return how far a turned patch extends from its centre along an image axis."""
    if shape == "circle":
        return side / 2
    radians = torch.deg2rad(angle)
    return side / 2 * (radians.cos().abs() + radians.sin().abs())


def place(draws: Tensor, support: Support, shape: Shape, image_size: Sequence[int]) -> Placements:
    """Turn (N, 4) uniform draws into placements that keep the whole patch inside an (H, W) image."""
    height, width = image_size
    for_angle, for_scale, for_x, for_y = draws.float().unbind(1)
    angle, scale = _between(*support.rotation, for_angle), _between(*support.scale, for_scale)
    margin = reach(scale * min(height, width), angle, shape)
    return Placements(_between(margin, width - margin, for_x), _between(margin, height - margin, for_y), angle, scale)


def _between(low: float | Tensor, high: float | Tensor, draw: Tensor) -> Tensor:
    return low + (high - low) * draw
