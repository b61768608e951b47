"""The conditions that a test varies. The grid, the records' columns and the figures all derive from `AXES`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, get_args

import numpy as np

from patchsweep.runtime.hashing import random_stream
from patchsweep.transforms.placement import DRAWS_PER_PLACEMENT
from patchsweep.transforms.ranges import Location, Support


@dataclass(frozen=True)
class Axis:
    """`name` is its field of `Support` and its list in `test`. It has a range of numbers, or one of `choices`."""

    name: str
    title: str
    unit: str = ""
    period: float | None = None
    choices: tuple[str, ...] = ()

    @property
    def column(self) -> str:
        return f"test_{self.name}"

    def fixed(self, support: Support, value: Any) -> Support:
        return replace(support, **{self.name: value if self.choices else (value, value)})  # type: ignore[arg-type]

    def contains(self, trained: Any, value: Any) -> bool:
        """Say whether `value` lies in a training range of this axis."""
        if self.choices:
            return value == trained
        if self.period:
            value = (value + self.period / 2) % self.period - self.period / 2
        return trained[0] - 1e-9 <= value <= trained[1] + 1e-9

    def tick(self, value: Any) -> str:
        return value.replace("_", " ") if self.choices else f"{value:g}".replace("-", "−") + self.unit

    def ordered(self, values: Iterable[Any]) -> list[Any]:
        return sorted(set(values), key=self.choices.index if self.choices else None)


ROTATION = Axis("rotation", "Test angle", "°", period=360)
SCALE = Axis("scale", "Test scale (patch side / {scale_unit})")
LOCATION = Axis("location", "Test location", choices=get_args(Location))
AXES = (ROTATION, SCALE, LOCATION)
# The values that a test cell fixes, in the order of AXES. The empty cell is drawn as in training.
Cell = tuple[tuple[Axis, Any], ...]


def fixed_values(cell: Cell) -> dict[str, Any]:
    return {axis.name: value for axis, value in cell}


@lru_cache(maxsize=2**14)
def placement_draws(seed: int, image: str, cell: Cell) -> np.ndarray:
    """Return an image's uniform draws for `place`, which every job and patch gets alike.

    Only the three geometric axes enter this stream, so an axis that is added with a stream of its own moves no patch.
    """
    geometry = [dict(cell).get(axis) for axis in (ROTATION, SCALE, LOCATION)]
    return random_stream(seed, "test placement", image, geometry).random(DRAWS_PER_PLACEMENT)
