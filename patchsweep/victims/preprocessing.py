"""From a photograph to a victim's input, once and before any patch."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat
from timm.data import create_transform
from torch import Tensor, nn

from patchsweep.schema import Schema

Side = Annotated[int, Field(ge=16, le=2048)]
Size = Side | tuple[Side, Side]
LETTERBOX, BARS = "letterbox", (128, 128, 128)


@dataclass(frozen=True)
class Preprocessing:
    """How the weights expect their input, in timm's terms. LETTERBOX is a `crop_mode` of ours."""

    input_size: tuple[int, int, int]
    interpolation: str
    crop_pct: float
    crop_mode: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def of(config: dict[str, Any]) -> "Preprocessing":
        """From its fields, which JSON hands back as lists."""
        tuples: dict[str, Any] = {key: tuple(config[key]) for key in ("input_size", "mean", "std")}
        return Preprocessing(**config | tuples)

    @staticmethod
    def letterbox(
        size: int | tuple[int, int], mean: tuple[float, ...] = (0.0,) * 3, std: tuple[float, ...] = (1.0,) * 3
    ) -> "Preprocessing":
        return Preprocessing(_with_channels(size), "bilinear", 1.0, LETTERBOX, mean, std)

    @cached_property
    def _resize_and_crop(self) -> nn.Module:
        return create_transform(**asdict(self), normalize=False)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """(3, H, W) bytes. Normalising is left to the victim, after the patch."""
        if self.crop_mode != LETTERBOX:
            return self._resize_and_crop(image).numpy()
        corner, size = self._picture_within_bars(image.height, image.width)
        canvas = Image.new("RGB", self.input_size[:0:-1], BARS)
        canvas.paste(image.resize(size, Image.Resampling.BILINEAR), corner)
        return np.asarray(canvas).transpose(2, 0, 1).copy()

    def in_photograph(self, corners: Tensor, height: int, width: int) -> Tensor:
        """(n, 4) boxes of a letterboxed image, in the pixels of its photograph."""
        corner, size, whole = (
            corners.new_tensor(pair * 2) for pair in (*self._picture_within_bars(height, width), (width, height))
        )
        return ((corners - corner) / size).clamp(0, 1) * whole

    def _picture_within_bars(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Its left and top, and its width and height."""
        _, rows, columns = self.input_size
        factor = min(rows / height, columns / width)
        across, down = max(1, round(width * factor)), max(1, round(height * factor))
        return ((columns - across) // 2, (rows - down) // 2), (across, down)


class InputSettings(Schema):
    """A classifier's preprocessing as users set it."""

    input_size: Size | None
    crop_pct: Annotated[float, Field(ge=0.1, le=1)] | None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None
    mean: tuple[float, float, float] | None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None

    def over(self, of_weights: dict[str, Any]) -> Preprocessing:
        """Each setting left unset comes from the weights' own configuration."""
        config = of_weights | self.model_dump(include={"crop_pct", "interpolation", "mean", "std"}, exclude_none=True)
        return Preprocessing.of(config | {"input_size": _with_channels(self.input_size or config["input_size"][1:])})


def _with_channels(size: int | tuple[int, int]) -> tuple[int, int, int]:
    return (3, size, size) if isinstance(size, int) else (3, *size)
