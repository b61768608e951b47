"""Moving placements to where a saliency map is highest or lowest."""

from functools import cache

import torch
from torch import Tensor

from patchsweep.transforms.patch import outline
from patchsweep.transforms.placement import Placements, reach
from patchsweep.transforms.ranges import Location, Shape
from patchsweep.transforms.render import render

FOOTPRINT_RESOLUTION = 128


def relocate(placements: Placements, location: Location, shape: Shape, saliency: Tensor | None) -> Placements:
    """Keep each angle and scale, and take the whole-pixel centre whose footprint covers most or least of (N, H, W).

    The centres come out on the maps' device.
    """
    if location == "random":
        return placements
    assert saliency is not None
    count, height, width = saliency.shape
    middle = placements._replace(x=torch.full((count,), float(width // 2)), y=torch.full((count,), float(height // 2)))
    footprints = render(saliency.new_zeros(count, 3, height, width), _white(shape, saliency.device), middle)[:, 0]

    # A circular correlation, which wraps around only for centres at which the patch would not fit.
    spectrum = torch.fft.rfft2(saliency.double()) * torch.fft.rfft2(footprints.double()).conj()
    covered = torch.fft.irfft2(spectrum, s=(height, width)).roll((height // 2, width // 2), dims=(1, 2))
    moved = placements.to(saliency.device)
    margin = reach(moved.scale * min(height, width), moved.angle, shape)
    fits = _fitting(margin, height)[:, :, None] & _fitting(margin, width)[:, None, :]
    best = (covered if location == "max_saliency" else -covered).where(fits, -torch.inf).flatten(1).argmax(dim=1)
    x, y = (best % width).float(), (best // width).float()
    return placements._replace(x=x.clamp(margin, width - margin), y=y.clamp(margin, height - margin))


@cache
def _white(shape: Shape, device: torch.device) -> Tensor:
    opacity = outline(shape, FOOTPRINT_RESOLUTION)
    return torch.cat([torch.ones(3, *opacity.shape[1:]), opacity])[None].to(device)


def _fitting(margin: Tensor, length: int) -> Tensor:
    """Return an (N, length) mask of the centres that keep the margin, or the middle one if none does."""
    centres, margin = torch.arange(length, device=margin.device), (margin[:, None] - 1e-4).clamp(max=length // 2)
    return (centres >= margin) & (centres <= length - margin)
