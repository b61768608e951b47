"""What a user or a defense changes about an attack's optimisation, and how that enters the store's key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patchsweep.errors import InputError
from patchsweep.runtime.devices import float32_arithmetic
from patchsweep.runtime.fingerprints import code_fingerprint, is_shipped
from patchsweep.runtime.hashing import digest
from patchsweep.victims.base import Victim

# Maps the victim's outputs for N images, and their N classes or N tensors of boxes, to (N,) values to minimise.
Loss = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Penalty:
    """A second aim for a patch: a low `score` from a defense, which `fingerprint` identifies."""

    weight: float
    score: Callable[[Tensor], Tensor]
    fingerprint: str


@dataclass(frozen=True)
class Objective:
    """Every field is unset for a shipped attack with its own loss."""

    loss: Loss | None = None
    colours: Callable[[Tensor], Tensor] | None = None
    penalty: Penalty | None = None
    code: str | None = None  # The fingerprint of the user's code.

    @staticmethod
    def of(attack: Any, victim: Victim) -> "Objective":
        if is_shipped(attack) and attack.loss is None:
            return Objective()
        colours, code = getattr(attack, "colours", None), code_fingerprint(attack)
        # Values show what code does not, such as a file or an environment variable that it reads.
        values = [
            _tried(attack.loss, victim) if attack.loss else None,
            colours and colours(victim.probe()).sum().item(),
        ]
        return Objective(attack.loss, colours, code=digest(code, values))

    def recipe(self) -> dict[str, Any]:
        stealth = self.penalty and [self.penalty.weight, self.penalty.fingerprint]
        return {key: value for key, value in {"stealth": stealth, "code": self.code}.items() if value}


def _tried(loss: Loss, victim: Victim) -> list[float]:
    """Return the loss of two fixed images, or raise InputError if an attack could not follow it."""
    images = torch.cat([victim.probe(), 1 - victim.probe()]).requires_grad_()
    with torch.enable_grad(), float32_arithmetic():
        values = loss(victim(images), victim.task.example_truth(images))
    if not (isinstance(values, Tensor) and values.shape == (len(images),)):
        raise InputError("attack.loss must return one value for each image, as reduction='none' does.")
    if not values.requires_grad:
        raise InputError("attack.loss has no gradient. Take argmax, detach and NumPy out of it.")
    return values.detach().half().tolist()
