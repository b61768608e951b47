"""Boxes drawn on an image."""

import torch
from PIL import ImageDraw
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from patchsweep.geometry.patch import to_bytes
from patchsweep.victims.base import Victim

# Bright, to stand out on photographs. Classes take them in turn.
COLOURS = ("#00E5FF", "#FFEA00", "#76FF03", "#FF9100", "#F48FB1", "#B388FF", "#FFFFFF")


def with_answer(victim: Victim, image: Tensor, answer: Tensor) -> Tensor:
    """A (3, H, W) image in [0, 1], on the CPU, with a detector's boxes. A classifier's answer has no place on it."""
    if not victim.finds_boxes:
        return image.cpu()
    picture = to_pil_image(to_bytes(image))
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 320))
    for left, top, right, bottom, score, index in reversed(answer.tolist()):
        colour, label = COLOURS[int(index) % len(COLOURS)], f"{victim.classes.names[int(index)]} {score:.2f}"
        pen.rectangle((left, top, right, bottom), outline=colour, width=2 * unit)
        pen.rectangle(pen.textbbox((left + unit, top), label, font_size=11 * unit), fill=colour)
        pen.text((left + unit, top), label, fill="black", font_size=11 * unit)
    return pil_to_tensor(picture) / 255


def side_by_side(pictures: list[Tensor]) -> Tensor:
    gap = torch.ones(3, pictures[0].shape[1], 4)
    return torch.cat([part for picture in pictures for part in (gap, picture)][1:], dim=2)
