"""Differentiable pasting of RGBA patches on images."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from patchsweep.transforms.placement import Placements


def render(images: Tensor, patches: Tensor, placements: Placements) -> Tensor:
    """Blend (N, 4, S, S) patches, or one for all, into (N, 3, H, W) images. All values are in [0, 1].

    Only a window around each patch is computed, and pixels that the patch does not touch keep their value.
    """
    count, _, height, width = images.shape
    side = placements.scale * min(height, width)
    radians = torch.deg2rad(placements.angle)
    cos, sin = radians.cos(), radians.sin()
    window = math.ceil(float((side * (cos.abs() + sin.abs())).max())) + 3
    fields = (placements.x, placements.y, cos, sin, side)
    x, y, cos, sin, side = (field.to(images.device, non_blocking=field.is_cpu)[:, None, None] for field in fields)
    columns, rows = _window(x, window, width), _window(y, window, height).mT

    # Each window pixel's centre along the patch's own axes, in image pixels from the patch's centre.
    right, down = columns + 0.5 - x, rows + 0.5 - y
    across, along, half = cos * right - sin * down, sin * right + cos * down, side / 2

    colour, opacity = patches.split([3, 1], dim=1)
    premultiplied = torch.cat([colour * opacity, opacity], dim=1)
    if patches.shape[-1] > min(height, width):
        # No placement needs more pixels than this, and the filter's cost grows with their cube.
        premultiplied = functional.interpolate(premultiplied, min(height, width), mode="bilinear", antialias=True)
    smoothed = _antialias(premultiplied, side)
    grid = torch.stack([across / half, along / half], dim=-1)
    layer = functional.grid_sample(smoothed, grid, padding_mode="border", align_corners=False)
    inside = _share_inside(across, half) * _share_inside(along, half)
    colour, opacity = (layer * inside.unsqueeze(1)).flatten(2).split([3, 1], dim=1)

    index = (rows * width + columns).view(count, 1, -1).expand(-1, 3, -1)
    flat = images.flatten(2)
    return flat.scatter(2, index, colour + (1 - opacity) * flat.gather(2, index)).view(images.shape)


def _window(centre: Tensor, length: int, limit: int) -> Tensor:
    """Return (N, 1, length) pixel indices around each centre, moved inside [0, limit)."""
    length = min(length, limit)
    start = (centre - length / 2).round().long().clamp(0, limit - length)
    return start + torch.arange(length, device=centre.device)


def _share_inside(offset: Tensor, half: Tensor) -> Tensor:
    """Return how much of each pixel lies within `half` of the centre. The edge is one pixel wide."""
    return (half + 0.5 - offset.abs()).clamp_(min=0).minimum((2 * half).clamp_(max=1))


@lru_cache(maxsize=8)
def _distances(resolution: int, device: torch.device) -> Tensor:
    position = torch.arange(resolution, dtype=torch.float32, device=device)
    return (position[:, None] - position).abs()


def _antialias(patches: Tensor, side: Tensor) -> Tensor:
    """Filter with a triangle as wide as each patch's shrinkage; a patch that is not shrunk passes unchanged."""
    resolution = patches.shape[-1]
    shrinkage = (resolution / side).clamp(min=1)
    weights = (1 - _distances(resolution, patches.device) / shrinkage).clamp(min=0)
    weights = (weights / weights.sum(dim=-1, keepdim=True)).unsqueeze(1)
    return weights @ patches @ weights.mT
