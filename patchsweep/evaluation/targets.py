"""The `target` group: the classes that patches aim at."""

from collections.abc import Callable

from pydantic import PositiveInt, StrictInt

from patchsweep.errors import InputError
from patchsweep.runtime.hashing import random_stream
from patchsweep.schema import Many, Schema
from patchsweep.victims.classes import Classes


class Targets(Schema):
    classes: Many[StrictInt | str] | None
    sample: PositiveInt | None
    untargeted: bool = False

    def resolve(self, classes: Classes, default: Callable[[Classes], list[int]]) -> list[int]:
        """Return the classes' indices, of which an untargeted attack has none."""
        if self.untargeted:
            if self.classes is not None or self.sample:
                raise InputError(
                    "target=none has no classes. Leave out either it, or target.classes and target.sample."
                )
            return []
        if self.classes is None and self.sample:
            if self.sample > len(classes):
                raise InputError(f"target.sample={self.sample} is more than the victim's {len(classes)} classes.")
            # Independent of `seed`, so that seeds can be compared, and a smaller sample is part of a larger one.
            return random_stream("target classes").permutation(len(classes))[: self.sample].tolist()
        if self.classes == ():
            raise InputError("target.classes is empty. Give at least one class, as in target.classes=[859,banana].")
        try:
            return list(dict.fromkeys(map(classes.index, self.classes))) if self.classes else default(classes)
        except InputError as error:
            raise InputError(f"{error}\nSet target.classes to indices, names or WordNet ids.") from error
