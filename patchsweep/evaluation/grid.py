"""The `test` group: the cells in which a patch is tested."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from patchsweep.errors import InputError
from patchsweep.geometry.ranges import Location, RotationLimit, Scale, Shape, Support
from patchsweep.schema import Many, Schema

MOST_CELLS = 10_000


class Cell(NamedTuple):
    """The values that a cell fixes. `Cell()` fixes none, and is drawn as in training."""

    rotation: float | None = None
    scale: float | None = None
    location: Location | None = None


class Base(Schema):
    """The ranges of the axes that a cell leaves free. Unset keys follow training."""

    rotation_max: RotationLimit | None
    scale_min: Scale | None
    scale_max: Scale | None
    location: Location | None

    def over(self, training: Support) -> Support:
        rotation = training.rotation if self.rotation_max is None else (-self.rotation_max, self.rotation_max)
        low, high = self.scale_min or training.scale[0], self.scale_max or training.scale[1]
        if low > high:
            raise InputError(f"test.base has the reversed scales {low:g} to {high:g}. Set scale_min and scale_max.")
        return Support(rotation, (low, high), self.location or training.location)


def shared_base(trainings: Sequence[Support]) -> dict[str, Any]:
    """Return the keys of `Base` that test jobs with these training ranges alike.

    On an axis where they differ, that is the range that they share, or else all of them together.
    """
    base: dict[str, Any] = {}
    if len({training.rotation for training in trainings}) > 1:
        base["rotation_max"] = min(training.rotation[1] for training in trainings)
    if len({training.scale for training in trainings}) > 1:
        lows, highs = zip(*(training.scale for training in trainings), strict=True)
        base["scale_min"], base["scale_max"] = (
            (max(lows), min(highs)) if max(lows) <= min(highs) else (min(lows), max(highs))
        )
    if len({training.location for training in trainings}) > 1:
        base["location"] = "random"
    return base


class Grid(Schema):
    rotation: Many[Annotated[float, Field(ge=-360, le=360)]]
    scale: Many[Scale]
    location: Many[Location]
    joint: bool
    base: Base
    images: PositiveInt
    batch_size: Annotated[int, Field(gt=0, le=4096)] | None
    controls: bool
    timed: Annotated[int, Field(ge=0, le=1000)]

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        lengths = [len(axis) for axis in (self.rotation, self.scale, self.location) if axis]
        if (count := math.prod(lengths) if self.joint else sum(lengths)) > MOST_CELLS:
            raise InputError(f"The test grid has {count:,} cells, over the limit of {MOST_CELLS:,}. Shorten its lists.")
        return self

    def cells(self, training: Support) -> dict[Cell, Support]:
        """Each cell with the distribution of its placements, the as-in-training cell first."""
        angles = [angle + 0.0 for angle in self.rotation]  # -0.0 would be a second name for 0.0.
        if self.joint:
            axes: list[Any] = [axis or [None] for axis in (angles, self.scale, self.location)]
            cells = [Cell(*values) for values in itertools.product(*axes)]
        else:
            cells = [Cell(rotation=angle) for angle in angles] + [Cell(scale=scale) for scale in self.scale]
            cells += [Cell(location=location) for location in self.location]
        base = self.base.over(training)
        return {Cell(): training} | {cell: _narrowed(base, cell) for cell in cells if cell != Cell()}

    def check_fit(self, training: Support, shape: Shape) -> None:
        base_key = "test.base.scale_max" if self.base.scale_max else "transform.scale_max"
        training.check_fit(shape, "transform.scale_max")
        for cell, support in self.cells(training).items():
            support.check_fit(shape, "test.scale" if cell.scale else base_key)


def _narrowed(base: Support, cell: Cell) -> Support:
    if cell.rotation is not None:
        base = replace(base, rotation=(cell.rotation, cell.rotation))
    if cell.scale is not None:
        base = replace(base, scale=(cell.scale, cell.scale))
    return replace(base, location=cell.location or base.location)
