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
TRIED_SIZE = 32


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
    companions: tuple[Victim, ...] = ()  # Further victims, which take turns with the first from step to step.

    @staticmethod
    def of(attack: Any, victim: Victim) -> Objective:
        if is_shipped(attack) and attack.loss is None:
            return Objective()
        loss, colours, code = attack.loss, getattr(attack, "colours", None), code_fingerprint(attack)
        # Values show what code does not, such as a file or an environment variable that it reads.
        values = [loss and _tried_loss(loss, victim), colours and _tried_colours(colours, attack.size or TRIED_SIZE)]
        return Objective(loss, colours, code=digest(code, values))

    def recipe(self) -> dict[str, Any]:
        stealth = self.penalty and [self.penalty.weight, self.penalty.fingerprint]
        parts = {"stealth": stealth, "code": self.code, "companions": [one.fingerprint for one in self.companions]}
        return {key: value for key, value in parts.items() if value}


def _tried_loss(loss: Loss, victim: Victim) -> list[float]:
    """Return the loss of two fixed images, or raise InputError if an attack could not follow it."""
    images = torch.cat([victim.probe(), 1 - victim.probe()]).requires_grad_()
    with torch.enable_grad(), float32_arithmetic():
        values = loss(victim(images), victim.task.example_truth(images))
    if not (isinstance(values, Tensor) and values.shape == (len(images),)):
        raise InputError("attack.loss must return one value for each image, as reduction='none' does.")
    if not values.requires_grad:
        raise InputError("attack.loss has no gradient. Take argmax, detach and NumPy out of it.")
    return values.detach().half().tolist()


def _tried_colours(colours: Callable[[Tensor], Tensor], size: int) -> float:
    """Return the sum of the colours of a fixed patch, or raise InputError if a fit could not leave its grey start."""
    noise = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    with torch.enable_grad():
        values = colours(start := torch.full_like(noise, 0.5, requires_grad=True)).clamp(0, 1)
        if values.shape != noise.shape:
            raise InputError(f"`colours` must keep the shape {tuple(noise.shape)}, and gave {tuple(values.shape)}.")
        if not (values.requires_grad and torch.autograd.grad(values, start, noise)[0].any()):
            raise InputError("`colours` has no gradient. To round and keep one, return x + (x.round() - x).detach().")
    return colours(noise).sum().item()
