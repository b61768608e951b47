"""The 8-bit patch, as it is exported and evaluated."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageOps, PngImagePlugin
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from patchsweep.data.decode import read_image
from patchsweep.data.example import check_batch
from patchsweep.errors import InputError
from patchsweep.runtime.devices import float32_arithmetic
from patchsweep.runtime.files import FORMAT_VERSION, check_format, replacing
from patchsweep.transforms.placement import Placements, reach
from patchsweep.transforms.ranges import Shape
from patchsweep.transforms.render import render

PNG_KEY = "patchsweep"
MAX_SIDE = 2048
GREY = 128
PerImage = float | Sequence[float] | np.ndarray | Tensor


def outline(shape: Shape, size: int) -> Tensor:
    """Return the (1, S, S) opacity of a solid patch, in 8-bit steps."""
    if shape == "square":
        return torch.ones(1, size, size)
    offset = torch.arange(size) + 0.5 - size / 2
    radius = torch.hypot(offset[:, None], offset)
    return to_bytes(size / 2 + 0.5 - radius)[None] / 255


def to_bytes(values: Tensor) -> Tensor:
    return (values.detach().clamp(0, 1) * 255).round().to("cpu", torch.uint8)


def _per_image(value: PerImage, count: int) -> Tensor:
    """Return one value per image. They stay on the CPU, where the window to render is sized from them."""
    values = (
        torch.as_tensor(value if isinstance(value, Tensor | Sequence) else np.array(value))
        .detach()
        .to("cpu", torch.float32)
    )
    if values.numel() not in (1, count):
        raise InputError(f"scale, angle, x and y each take one value or {count}, one per image, not {values.numel()}.")
    return values.flatten().expand(count)


@dataclass(frozen=True, eq=False)
class Patch:
    """(4, S, S) RGBA bytes, and what the PNG file says about them."""

    pixels: Tensor = field(repr=False)
    shape: Shape
    about: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def rgba(self) -> Tensor:
        return self.pixels / 255

    @property
    def obtrusiveness(self) -> float:
        """The mean opacity over the patch's square."""
        return self.pixels[3].double().mean().item() / 255

    def apply(
        self,
        images: Tensor,
        *,
        scale: PerImage,
        angle: PerImage = 0,
        x: PerImage | None = None,
        y: PerImage | None = None,
    ) -> Tensor:
        """Paste on (N, 3, H, W) floats in [0, 1], by default in the middle. Give one value, or one per image."""
        check_batch(images)
        count, _, height, width = images.shape
        given = (width / 2 if x is None else x, height / 2 if y is None else y, angle, scale)
        placements = Placements(*(_per_image(value, count) for value in given))
        margin = reach(placements.scale * min(height, width), placements.angle, self.shape)
        room = torch.stack([placements.x, width - placements.x, placements.y, height - placements.y]).amin(dim=0)
        if not ((margin > 0) & (margin <= room + 1e-3)).all():
            raise InputError(
                f"The patch does not lie inside the {height} × {width} px image. x and y are its centre in pixels, "
                "and scale, above 0, is its side over the image's shorter side."
            )
        with float32_arithmetic():
            return render(images.float(), self.rgba[None].to(images.device), placements).clamp(0, 1).to(images.dtype)

    def save(self, path: str | PathLike[str]) -> None:
        if (path := Path(path).expanduser()).exists():
            raise InputError(f"{path} exists, and is not replaced. Choose another name.")
        text = PngImagePlugin.PngInfo()
        header = json.dumps({"format": FORMAT_VERSION, "shape": self.shape, "about": self.about})
        text.add_text(PNG_KEY, header, zip=len(header) < PngImagePlugin.MAX_TEXT_CHUNK)  # Pillow unpacks no more.
        with replacing(path) as partial:
            to_pil_image(self.pixels).save(partial, "PNG", pnginfo=text)

    @staticmethod
    def load(path: Path, *, allow_transparent: bool = False) -> Patch:
        """Read any RGB or RGBA picture. One that is not square is centred on a transparent square."""
        try:
            image = read_image(path)
        except InputError as error:
            raise InputError(f"The patch {error}. Give the path of an RGB or RGBA picture.") from error
        if max(image.size) > MAX_SIDE:
            raise InputError(f"The patch {path} is over the limit of {MAX_SIDE} px a side. Shrink it.")
        pixels = pil_to_tensor(ImageOps.pad(image.convert("RGBA"), (max(image.size),) * 2, color=(0, 0, 0, 0)))
        if not (allow_transparent or pixels[3].any()):
            raise InputError(f"The patch {path} is wholly transparent. Give it opacity, or save it as RGB.")
        header = json.loads(image.info.get(PNG_KEY, "{}"))
        check_format(header.get("format", FORMAT_VERSION), path)
        return Patch(pixels, header.get("shape", "square"), header.get("about", {}))
