"""How plainly a detector still sees the boxes that a patch should hide."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, clip_boxes_to_image

from patchsweep.geometry.boxes import MATCHING_IOU
from patchsweep.victims.object_detector import Proposals

NO_PROPOSAL = -30


def visibility(
    proposals: Proposals, hosts: Sequence[Tensor], image_size: tuple[int, int], temperature: float = 1
) -> Tensor:
    """(N,): each image's mean over its (n, 4) hosts of −log(1 − objectness), for the proposals that match one."""
    if proposals.objectness.dtype == torch.bfloat16:
        raise FloatingPointError(
            "The detector scores in bfloat16, where a sure box has no gradient. Call .float() on its logits before "
            "the sigmoid, or leave trainer.precision out."
        )
    losses = []
    for corners, objectness, own in zip(proposals.corners, proposals.objectness, hosts, strict=True):
        proposed = clip_boxes_to_image(corners.detach().float(), image_size)
        matching = box_iou(own.to(corners.device, non_blocking=True), proposed) >= MATCHING_IOU
        logits = torch.where(matching, torch.logit(objectness.float(), 1e-6), NO_PROPOSAL)
        losses.append(functional.softplus(logits.logsumexp(dim=1) / temperature).mean())
    return torch.stack(losses)
