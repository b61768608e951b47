"""The `test` group: the cells in which a patch is tested."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from patchsweep.errors import InputError
from patchsweep.schema import Many, Schema
from patchsweep.tasks.base import Task
from patchsweep.transforms.axes import AXES, SCALE, Axis, Cell
from patchsweep.transforms.ranges import Location, RotationLimit, Scale, Shape, Support

MOST_CELLS = 10_000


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
    screen: bool = True
    timed: Annotated[int, Field(ge=0, le=1000)]

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        lengths = [len(values) for values in self._lists()]
        if (count := math.prod(lengths) if self.joint else sum(lengths)) > MOST_CELLS:
            raise InputError(f"The test grid has {count:,} cells, over the limit of {MOST_CELLS:,}. Shorten its lists.")
        return self

    def _lists(self) -> list[list[tuple[Axis, Any]]]:
        # Adding zero turns -0.0, which would be a second name for 0.0, into that.
        lists = ([(axis, v if axis.choices else v + 0.0) for v in getattr(self, axis.name)] for axis in AXES)
        return [values for values in lists if values]

    def cells(self, training: Support) -> dict[Cell, Support]:
        """Return each cell with the ranges that its placements are drawn from, the as-in-training cell first."""
        cells = itertools.product(*self._lists()) if self.joint else zip(itertools.chain(*self._lists()))
        base, supports = self.base.over(training), dict[Cell, Support]({(): training})
        for cell in filter(None, cells):
            supports[cell] = reduce(lambda support, fixed: fixed[0].fixed(support, fixed[1]), cell, base)
        return supports

    def check_fit(self, task: Task, training: Support, shape: Shape) -> None:
        base_key = "test.base.scale_max" if self.base.scale_max else "transform.scale_max"
        for cell, support in self.cells(training).items():
            task.check_fit(
                support, shape, "test.scale" if SCALE in dict(cell) else base_key if cell else "transform.scale_max"
            )
