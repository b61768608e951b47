"""From a photograph to a victim's input, once and before any patch."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field, PositiveFloat
from timm.data import create_transform
from torch import Tensor, nn

from patchsweep.schema import Schema

SMALLEST_SIDE = 16
Side = Annotated[int, Field(ge=SMALLEST_SIDE, le=2048)]
Size = Side | tuple[Side, Side]
LETTERBOX, STRETCH, BARS = "letterbox", "stretch", (128, 128, 128)
# A patch of up to this share of a tile's side lies whole in some tile.
TILE_OVERLAP = 1 / 3


@dataclass(frozen=True)
class Preprocessing:
    """How the weights expect their input, in timm's terms. LETTERBOX and STRETCH are crop modes of ours."""

    input_size: tuple[int, int, int]
    interpolation: str
    crop_pct: float
    crop_mode: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def of(config: dict[str, Any]) -> Preprocessing:
        """Rebuild it from its fields, which JSON hands back as lists."""
        tuples: dict[str, Any] = {key: tuple(config[key]) for key in ("input_size", "mean", "std")}
        return Preprocessing(**config | tuples)

    @staticmethod
    def letterbox(
        size: int | tuple[int, int],
        mean: tuple[float, ...] = (0.0,) * 3,
        std: tuple[float, ...] = (1.0,) * 3,
        *,
        stretch: bool = False,
    ) -> Preprocessing:
        """Return a detector's preprocessing, which keeps the image's proportions between grey bars or stretches it."""
        return Preprocessing(_with_channels(size), "bilinear", 1.0, STRETCH if stretch else LETTERBOX, mean, std)

    @cached_property
    def _resize_and_crop(self) -> nn.Module:
        return create_transform(**asdict(self), normalize=False)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return (3, H, W) bytes. Normalising is left to the victim, after the patch."""
        if self.crop_mode not in (LETTERBOX, STRETCH):
            return self._resize_and_crop(image).numpy()
        corner, size = self._picture_within_bars(image.height, image.width)
        canvas = Image.new("RGB", self.input_size[:0:-1], BARS)
        canvas.paste(image.resize(size, Image.Resampling.BILINEAR), corner)
        return np.asarray(canvas).transpose(2, 0, 1).copy()

    def tiles(self, image: Image.Image) -> np.ndarray:
        """Return (n, 3, H, W) bytes: overlapping crops at the victim's scale, which cover the whole picture."""
        size, whole = np.array(self.input_size[:0:-1]), np.array(image.size)
        scaled = np.maximum(size, (whole * (size / self.crop_pct / whole).max()).astype(int))
        if self.crop_mode in (LETTERBOX, STRETCH) or (scaled == size).all():
            return np.empty((0, *self.input_size), np.uint8)
        pixels = np.asarray(image.resize(tuple(scaled), Image.Resampling[self.interpolation.upper()])).transpose(
            2, 0, 1
        )
        counts = 1 + np.ceil((scaled - size) / (size * (1 - TILE_OVERLAP))).astype(int)
        lefts, tops = (
            np.linspace(0, room, count).astype(int) for room, count in zip(scaled - size, counts, strict=True)
        )
        return np.stack([pixels[:, top : top + size[1], left : left + size[0]] for top in tops for left in lefts])

    def in_photograph(self, corners: Tensor, height: int, width: int) -> Tensor:
        """Map (n, 4) boxes of a detector's input to the pixels of its photograph."""
        corner, size, whole = self._frames(corners, height, width)
        return ((corners - corner) / size).clamp(0, 1) * whole

    def in_input(self, corners: Tensor, height: int, width: int) -> Tensor:
        """Map (n, 4) boxes of a photograph to the pixels of a detector's input."""
        corner, size, whole = self._frames(corners, height, width)
        return corner + corners / whole * size

    def _frames(self, like: Tensor, height: int, width: int) -> list[Tensor]:
        return [like.new_tensor(pair * 2) for pair in (*self._picture_within_bars(height, width), (width, height))]

    def _picture_within_bars(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the picture's left and top, and its width and height."""
        _, rows, columns = self.input_size
        if self.crop_mode == STRETCH:
            return (0, 0), (columns, rows)
        factor = min(rows / height, columns / width)
        across, down = max(1, round(width * factor)), max(1, round(height * factor))
        return ((columns - across) // 2, (rows - down) // 2), (across, down)


def _for_each_colour(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    return list(values) * 3 if len(values) == 1 else value


Mean = Annotated[tuple[float, float, float], BeforeValidator(_for_each_colour)]
Std = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_for_each_colour)]


class InputSettings(Schema):
    """A classifier's preprocessing as users set it."""

    input_size: Size | None
    crop_pct: Annotated[float, Field(ge=0.1, le=1)] | None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None
    mean: Mean | None
    std: Std | None

    @property
    def image_size(self) -> tuple[int, int] | None:
        return _with_channels(self.input_size)[1:] if self.input_size else None

    def over(self, of_weights: dict[str, Any]) -> Preprocessing:
        """Return the preprocessing, with each unset key taken from the weights' own configuration."""
        config = of_weights | self.model_dump(include={"crop_pct", "interpolation", "mean", "std"}, exclude_none=True)
        return Preprocessing.of(config | {"input_size": _with_channels(self.input_size or config["input_size"][1:])})


def _with_channels(size: int | tuple[int, int]) -> tuple[int, int, int]:
    return (3, size, size) if isinstance(size, int) else (3, *size)
