"""The distributions that placements are drawn from."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from patchsweep.errors import InputError
from patchsweep.schema import Schema

Shape = Literal["circle", "square"]
Location = Literal["max_saliency", "random", "min_saliency"]
Scale = Annotated[float, Field(gt=0, le=1)]
RotationLimit = Annotated[float, Field(ge=0, le=180)]


@dataclass(frozen=True)
class Support:
    """Uniform ranges of angle (degrees, counter-clockwise) and scale, and the rule that picks the position."""

    rotation: tuple[float, float]
    scale: tuple[float, float]
    location: Location = "random"

    def scaled(self, factor: float) -> Support:
        return replace(self, scale=(self.scale[0] * factor, self.scale[1] * factor))

    def widest_side(self) -> float:
        """Return the side, in units of scale, of the upright square that holds the largest patch at any angle."""
        # A circle counts as its square: resampling smears a small or coarse one into the corners.
        angle = math.radians(min(45, max(map(abs, self.rotation))))
        return self.scale[1] * (math.cos(angle) + math.sin(angle))

    def check_fit(self, shape: Shape, scale_key: str) -> None:
        """Refuse a range in which some patch would stick out of the image."""
        low, high = self.rotation
        first_diagonal = 45 + 90 * math.ceil((low - 45) / 90)
        angles = [low, high, min(first_diagonal, high)]
        widest = max(abs(math.cos(math.radians(a))) + abs(math.sin(math.radians(a))) for a in angles)
        limit = 1 / widest if shape == "square" else 1
        if self.scale[1] > limit + 1e-9:
            raise InputError(
                f"A {shape} patch of scale {self.scale[1]:g} does not fit in the image at every angle from "
                f"{low:g}° to {high:g}°. Lower {scale_key} to {math.floor(limit * 1000) / 1000:g} or less."
            )


class TransformSettings(Schema):
    """The `transform` group."""

    rotation_max: RotationLimit
    scale_min: Scale
    scale_max: Scale

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.scale_min > self.scale_max:
            raise InputError(
                f"transform.scale_min={self.scale_min:g} is above transform.scale_max={self.scale_max:g}. "
                "Set both, with the smaller one as scale_min."
            )
        return self

    def support(self, location: Location) -> Support:
        return Support((0 - self.rotation_max, self.rotation_max), (self.scale_min, self.scale_max), location)
