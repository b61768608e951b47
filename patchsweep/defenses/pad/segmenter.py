"""Segment Anything (Kirillov et al., 2023), under the default rules of its automatic mask generator."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn import functional
from torchvision.ops import masks_to_boxes, nms
from torchvision.transforms.functional import normalize

from patchsweep.victims.hub import pretrained

POINTS_A_SIDE, PROMPTS_TOGETHER = 32, 8
LEAST_QUALITY, LEAST_STABILITY, NMS_IOU = 0.88, 0.95, 0.7


@lru_cache(maxsize=1)
def load_sam(name: str) -> Any:
    return pretrained("SamModel", name, key="defense.segmenter", extra="pad").eval().requires_grad_(False)


def segments(sam: Any, image: Tensor, regions: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each (H, W) region, the (n, H, W) segments of the grid's points in it, the best first."""
    size = torch.tensor(image.shape[1:])
    steps = (torch.arange(POINTS_A_SIDE) + 0.5) / POINTS_A_SIDE
    points = torch.cartesian_prod(steps, steps) * size
    inside = torch.stack([region[points[:, 0].long(), points[:, 1].long()] for region in regions])
    masks, qualities, prompts = _prompted(sam, image, points, inside.any(dim=0).nonzero()[:, 0])
    boxes = masks_to_boxes(masks)
    return [masks[own][nms(boxes[own], qualities[own], NMS_IOU)] for own in inside[:, prompts]]


def _prompted(sam: Any, image: Tensor, points: Tensor, asked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the good and stable masks of the points `asked`, with the quality and the point of each."""
    found = [(torch.zeros(0, *image.shape[1:], dtype=torch.bool), torch.zeros(0), asked[:0])]
    if not len(asked):
        return found[0]
    side = sam.config.vision_config.image_size
    zoom = side / max(image.shape[1:])
    height, width = (max(1, round(zoom * length)) for length in image.shape[1:])
    enlarged = functional.interpolate(image[None], (height, width), mode="bilinear", antialias=True)
    pixels = normalize(enlarged, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    embedding = sam.get_image_embeddings(functional.pad(pixels, (0, side - width, 0, side - height)).to(sam.device))
    for batch in asked.split(PROMPTS_TOGETHER):
        prompts = (zoom * points[batch].flip(1))[None, :, None].to(sam.device)
        outputs = sam(image_embeddings=embedding, input_points=prompts)
        qualities = outputs.iou_scores[0].float()
        good = qualities > LEAST_QUALITY
        logits = functional.interpolate(outputs.pred_masks[0][good][:, None].float(), side, mode="bilinear")
        logits = functional.interpolate(logits[..., :height, :width], image.shape[1:], mode="bilinear")[:, 0].cpu()
        sure, possible = ((logits > level).sum(dim=(1, 2)) for level in (1, -1))
        stable = (sure > 0) & (sure >= LEAST_STABILITY * possible)
        found.append((logits[stable] > 0, qualities[good].cpu()[stable], batch[good.cpu().nonzero()[:, 0]][stable]))
    masks, qualities, owners = map(torch.cat, zip(*found, strict=True))
    return masks, qualities, owners
