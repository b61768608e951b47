"""Guards that treat every image alike, with no verdict on whether it is attacked, and have a dial."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from patchsweep.defenses.base import Defense, Guard, Verdict
from patchsweep.hashing import pixels_digest
from patchsweep.victims.base import Answers, Victim

REMEMBERED_IMAGES = 20_000


class DialledGuard(Guard):
    """A subclass answers for one image at several values of the dial, and shares what work it can between them."""

    def __init__(self, defense: Defense, victim: Victim, *, depends_on: tuple[Hashable, ...] | None = None) -> None:
        """`depends_on` is all that shapes the answers besides these two. If given, a sweep's jobs share answers."""
        settings = defense.model_dump_json(exclude={"name", str(defense.dial)})
        self._key = None if depends_on is None else (type(self), settings, victim.fingerprint, depends_on)
        self.victim, self.dial, self.values = victim, defense.dial, defense.candidates
        self.value = self.values[0]

    @abstractmethod
    def answer(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        """The defended answers for one (3, H, W) image."""

    def answers(self, images: Tensor, values: Sequence[float]) -> list[Answers]:
        rows = [self._remembered(image, values) for image in images]
        return [self.victim.gather(column) for column in zip(*rows, strict=True)]

    def defend(self, images: Tensor) -> Answers:
        return self.victim.gather([self.answer(image, [self.value])[0] for image in images])

    def turn(self, value: float) -> None:
        self.value = value

    def judge(self, images: Tensor, *, recover_all: bool = False) -> Verdict:
        values = self.values if recover_all else (self.value,)
        answers = self.answers(images, values)
        by_dial = answers if recover_all else None
        return Verdict(self.victim.predict(images), answers[values.index(self.value)], by_dial=by_dial)

    def describe(self) -> dict[str, Any]:
        dial = {"key": self.dial, "values": self.values, "value": self.value}
        return {"dial": dial, "summary": f"It runs with defense.{self.dial}={self.value:g}."}

    def _remembered(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        if self._key is None:
            return self.answer(image, values)
        known = _known(self._key, image.device, pixels_digest(image))
        if missing := [value for value in values if value not in known]:
            # Lists, because small tensors that are kept between forward passes pin freed heap.
            answers = self.answer(image, missing)
            known |= {value: (one.tolist(), one.shape) for value, one in zip(missing, answers, strict=True)}
        return [torch.tensor(known[value][0]).view(known[value][1]) for value in values]


@lru_cache(maxsize=REMEMBERED_IMAGES)
def _known(*_key: Hashable) -> dict[float, tuple[Any, torch.Size]]:
    return {}


class MaskingGuard(DialledGuard):
    """Replaces the pixels that it suspects, and lets the victim answer."""

    @abstractmethod
    def masks(self, image: Tensor, values: Sequence[float]) -> Sequence[Tensor]:
        """An (H, W) mask for each value. The image and the masks are on the CPU."""

    @abstractmethod
    def filled(self, image: Tensor, mask: Tensor) -> Tensor: ...

    def answer(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        image = image.cpu()
        masks = self.masks(image, values)
        keys = [mask.numpy().tobytes() for mask in masks]
        distinct = dict(zip(keys, masks, strict=True))
        copies = (self.filled(image, mask) if mask.any() else image for mask in distinct.values())
        answers = dict(zip(distinct, self.victim.predict_each(copies), strict=True))
        return [answers[key] for key in keys]
