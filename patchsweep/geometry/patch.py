"""The 8-bit patch, as it is exported and evaluated."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image, PngImagePlugin
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from patchsweep.files import FORMAT_VERSION, check_format, replacing
from patchsweep.geometry.ranges import Shape

PNG_KEY = "patchsweep"


def outline(shape: Shape, size: int) -> Tensor:
    """The (1, S, S) opacity of a solid patch, in 8-bit steps."""
    if shape == "square":
        return torch.ones(1, size, size)
    offset = torch.arange(size) + 0.5 - size / 2
    radius = torch.hypot(offset[:, None], offset)
    return to_bytes(size / 2 + 0.5 - radius)[None] / 255


def to_bytes(values: Tensor) -> Tensor:
    return (values.detach().clamp(0, 1) * 255).round().to("cpu", torch.uint8)


@dataclass(frozen=True, eq=False)
class Patch:
    """(4, S, S) RGBA bytes, and what the PNG file says about them."""

    pixels: Tensor
    shape: Shape
    about: dict[str, Any] = field(default_factory=dict)

    @property
    def rgba(self) -> Tensor:
        return self.pixels / 255

    def save(self, path: Path) -> None:
        text = PngImagePlugin.PngInfo()
        text.add_text(PNG_KEY, json.dumps({"format": FORMAT_VERSION, "shape": self.shape, "about": self.about}))
        with replacing(path) as partial:
            to_pil_image(self.pixels).save(partial, "PNG", pnginfo=text)

    @staticmethod
    def load(path: Path) -> "Patch":
        with Image.open(path) as image:
            pixels, header = pil_to_tensor(image), json.loads(image.info[PNG_KEY])
        check_format(header["format"], path)
        return Patch(pixels, header["shape"], header["about"])
