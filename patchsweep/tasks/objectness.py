"""A detector's raw outputs, and the losses that hide boxes from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, clip_boxes_to_image

from patchsweep.transforms.boxes import MATCHING_IOU

NO_PROPOSAL = -30
# The width of the soft step at the matching IoU.
IOU_SOFTNESS = 0.07
# Softer odds spread the effort over boxes that are nearly hidden and boxes that are far from it.
SCORE_TEMPERATURE = 3


class Proposals(NamedTuple):
    """What a detector's model returns, before any threshold or suppression."""

    corners: Tensor  # (N, A, 4): left, top, right and bottom in pixels.
    scores: Tensor  # (N, A, classes), in [0, 1].
    objectness: Tensor  # (N, A), in [0, 1].


def objectness_loss(
    proposals: Proposals, boxes: Sequence[Tensor], image_size: tuple[int, int], temperature: float = 1
) -> Tensor:
    """Return each image's mean, over its (n, 4) boxes, of −log(1 − objectness), for the proposals that match one."""
    _check_precision(proposals)
    losses = []
    for corners, objectness, own in zip(proposals.corners, proposals.objectness, boxes, strict=True):
        proposed = clip_boxes_to_image(corners.detach().float(), image_size)
        matching = box_iou(own.to(corners.device, non_blocking=True), proposed) >= MATCHING_IOU
        logits = torch.where(matching, torch.logit(objectness.float(), 1e-6), NO_PROPOSAL)
        losses.append(functional.softplus(logits.logsumexp(dim=1) / temperature).mean())
    return torch.stack(losses)


def score_loss(
    proposals: Proposals, boxes: Sequence[Tensor], image_size: tuple[int, int], temperature: float = 1
) -> Tensor:
    """As `objectness_loss`, for the best class's score times a soft step of the overlap.

    A box is then lost in any of three ways: by its objectness, by its class, or by its shape.
    """
    _check_precision(proposals)
    losses = []
    for corners, scores, own in zip(proposals.corners, proposals.scores, boxes, strict=True):
        overlaps = box_iou(own.to(corners.device, non_blocking=True), clip_boxes_to_image(corners.float(), image_size))
        chances = scores.amax(dim=1).float() * ((overlaps - MATCHING_IOU) / IOU_SOFTNESS).sigmoid()
        log_odds = torch.logit(chances, 1e-9).logsumexp(dim=1)
        losses.append(functional.softplus(log_odds / (SCORE_TEMPERATURE * temperature)).mean())
    return torch.stack(losses)


def _check_precision(proposals: Proposals) -> None:
    if proposals.objectness.dtype == torch.bfloat16:
        raise FloatingPointError(
            "The detector scores in bfloat16, where a sure box has no gradient. Call .float() on its logits before "
            "the sigmoid, or leave trainer.precision out."
        )
