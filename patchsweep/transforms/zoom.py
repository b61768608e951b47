"""Training images for a detector's patch, at other sizes and places, so that a few photographs go further."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_area, clip_boxes_to_image

ZOOM, STRETCH, SHIFT = (0.8, 1.25), (0.8, 1.1), 0.1
# A patch on a small box has too few pixels to learn from, so it may grow this much, up to this diagonal in image sides.
MOST_ZOOM, ZOOMED_DIAGONAL = 2.5, 0.75


def zoomed(image: Tensor, boxes: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Zoom a (3, H, W) image about the first of its (n, 4) boxes. Any other box that mostly leaves it is dropped."""
    height, width = image.shape[1:]
    size, extent, centre = torch.tensor([width, height]), boxes[0, 2:] - boxes[0, :2], (boxes[0, :2] + boxes[0, 2:]) / 2
    most = np.clip(ZOOMED_DIAGONAL * min(height, width) / float(extent.norm()), ZOOM[1], MOST_ZOOM)
    factors = math.exp(random.uniform(math.log(ZOOM[0]), math.log(most))) * torch.tensor([random.uniform(*STRETCH), 1])
    margin = (factors * extent).minimum(size) / 2
    moved = (centre + size * torch.from_numpy(random.uniform(-SHIFT, SHIFT, 2)).float()).clamp(margin, size - margin)
    offset = moved - factors * centre
    # The grid maps each new pixel to the old one, both from -1 to 1.
    inverse = torch.cat([(1 / factors).diag(), ((1 - 2 * offset / size) / factors - 1)[:, None]], dim=1)
    grid = functional.affine_grid(inverse[None].to(image, non_blocking=True), [1, *image.shape], align_corners=False)
    [new] = functional.grid_sample(image[None] - 0.5, grid, align_corners=False) + 0.5
    whole = boxes * factors.repeat(2) + offset.repeat(2)
    visible = clip_boxes_to_image(whole, (height, width))
    return new, visible[box_area(visible) >= box_area(whole) / 2]
