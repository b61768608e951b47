"""An image's boxes: an (n, 6) tensor of left, top, right and bottom in pixels, score and class, the best first."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou, nms

CORNERS, SCORE, CLASS = slice(4), 4, 5
FIELDS = ("left", "top", "right", "bottom", "score", "class")
MATCHING_IOU = 0.5


def non_max_suppression(boxes: Tensor, iou: float, *, class_blind: bool = False) -> Tensor:
    corners, scores = boxes[:, CORNERS], boxes[:, SCORE]
    return boxes[nms(corners, scores, iou) if class_blind else batched_nms(corners, scores, boxes[:, CLASS], iou)]


def has_match(clean: Tensor, boxes: Tensor) -> Tensor:
    """Say whether each clean box has a match among `boxes`, of any class, as in the Saliuitl paper's §4.1."""
    return (box_iou(clean[:, CORNERS], boxes[:, CORNERS]) >= MATCHING_IOU).any(dim=1)


def mirrored(corners: Tensor, width: int) -> Tensor:
    left, top, right, bottom = corners.unbind(1)
    return torch.stack([width - right, top, width - left, bottom], dim=1)


def as_boxes(rows: object) -> Tensor:
    """Return boxes from nested lists, which may be empty."""
    return torch.tensor(rows, dtype=torch.float32).view(-1, len(FIELDS))
