"""Moving placements to where a saliency map is highest or lowest."""

import torch
from torch import Tensor

from patchsweep.geometry.patch import outline
from patchsweep.geometry.placement import Placements, reach
from patchsweep.geometry.ranges import Location, Shape
from patchsweep.geometry.render import render

FOOTPRINT_RESOLUTION = 128


def relocate(placements: Placements, location: Location, shape: Shape, saliency: Tensor | None) -> Placements:
    """Keep each angle and scale, and take the whole-pixel centre whose footprint covers most or least of (N, H, W)."""
    if location == "random":
        return placements
    assert saliency is not None
    count, height, width = saliency.shape
    middle = placements._replace(x=torch.full((count,), float(width // 2)), y=torch.full((count,), float(height // 2)))
    white = torch.cat([torch.ones(3, FOOTPRINT_RESOLUTION, FOOTPRINT_RESOLUTION), outline(shape, FOOTPRINT_RESOLUTION)])
    footprints = render(torch.zeros(count, 3, height, width), white[None], middle)[:, 0]

    # A circular correlation, which wraps around only for centres at which the patch would not fit.
    spectrum = torch.fft.rfft2(saliency.cpu().double()) * torch.fft.rfft2(footprints.double()).conj()
    covered = torch.fft.irfft2(spectrum, s=(height, width)).roll((height // 2, width // 2), dims=(1, 2))
    margin = reach(placements.scale * min(height, width), placements.angle, shape)
    fits = _fitting(margin, height)[:, :, None] & _fitting(margin, width)[:, None, :]
    best = (covered if location == "max_saliency" else -covered).where(fits, -torch.inf).flatten(1).argmax(dim=1)
    x, y = (best % width).float(), (best // width).float()
    return placements._replace(x=x.clamp(margin, width - margin), y=y.clamp(margin, height - margin))


def _fitting(margin: Tensor, length: int) -> Tensor:
    """(N, length): the centres that keep the margin; for a patch that fills the axis, the middle one."""
    centres, margin = torch.arange(length), (margin[:, None] - 1e-4).clamp(max=length // 2)
    return (centres >= margin) & (centres <= length - margin)
