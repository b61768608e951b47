"""Patches made for one image each, by the signed gradient ascent of PatchGuard (Xiang et al., 2021)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from patchsweep.attacks.image_patches import ImagePatches, in_8_bits, patch_tensors
from patchsweep.attacks.objective import Objective
from patchsweep.attacks.stand_in import Model
from patchsweep.data.example import Example, load_batch
from patchsweep.runtime.devices import STEPS_BETWEEN_SYNCS
from patchsweep.runtime.hashing import random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.tasks.base import Region
from patchsweep.victims.base import UNMASK, Victim
from patchsweep.victims.clean import references

# Raise this with any change to the code that alters an attacked image, so that the old ones are not reused.
METHOD_VERSION = 1
# Maps the attacked images to the (N,) values to raise.
Gain = Callable[[Tensor], Tensor]


def ascend(loss: Gain, start: Tensor, masks: Tensor, steps: int, step_size: float) -> Tensor:
    """Raise each image's loss inside its (1, H, W) mask, and return its iterate of the highest loss.

    Every iterate is an 8-bit image, so saving one takes nothing from it.
    """
    current, best, highest = start, start, torch.full((len(start),), -torch.inf, device=start.device)
    stayed_finite = torch.ones((), dtype=torch.bool, device=start.device)
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            tracked = current.detach().requires_grad_()
            losses = loss(tracked)
            gradient = torch.autograd.grad(losses.sum(), tracked)[0] if step < steps else torch.zeros_like(start)
        stayed_finite &= losses.isfinite().all() & gradient.sum().isfinite()
        if (step == steps or (step + 1) % STEPS_BETWEEN_SYNCS == 0) and not stayed_finite:
            raise FloatingPointError(f"The loss or its gradient is not finite by step {step}, so no attack was stored.")
        best = torch.where((losses > highest).view(-1, 1, 1, 1), current, best)
        highest = highest.maximum(losses.detach())
        current = torch.where(masks, in_8_bits(current + step_size * gradient.sign()), current)
    return best


def _check_gradient(victim: Victim, loss: Gain, clean: Tensor, attacked: Tensor, masks: Tensor) -> None:
    """Raise if an image keeps its prediction only because the attack had no gradient to follow."""
    tracked = attacked.clone().requires_grad_()
    has_gradient = (torch.autograd.grad(loss(tracked).sum(), tracked)[0] * masks).flatten(1).any(dim=1)
    for own, new, could_move in zip(victim.predict(clean), victim.predict(attacked), has_gradient, strict=True):
        if not could_move and victim.task.agrees(new, own):
            raise FloatingPointError(
                "The victim's gradient is zero on an image, so no attack was stored. If its outputs saturate, divide "
                f"its logits by a constant. {UNMASK}"
            )


@dataclass(frozen=True)
class Ascent(ImagePatches):
    model: Model
    region: Region
    steps: int
    step_size: float
    objective: Objective
    runtime: Runtime

    def method(self) -> dict[str, Any]:
        return {"method": METHOD_VERSION, "steps": self.steps, "step_size": self.step_size}

    def passes(self, example: Example) -> float:
        return self.steps + 1

    def _attack(self, examples: Sequence[Example]) -> Iterator[dict[str, Tensor]]:
        runtime, device = self.runtime, self.runtime.device
        victim = self.model.victim.to(device)
        images, clean = (
            load_batch(examples, victim.preprocessing).to(device),
            references(victim, examples, runtime),
        )
        streams = [random_stream(runtime.seed, "per image", example.identity) for example in examples]
        masks = torch.stack(
            [self.region.mask(own, victim.image_size, s) for own, s in zip(clean, streams, strict=True)]
        )
        noise = torch.stack([torch.from_numpy(s.uniform(-1, 1, images.shape[1:])).float() for s in streams])
        masks, truth = masks[:, None].to(device), self.region.truth(clean, device)
        start = torch.where(masks, in_8_bits(images + noise.to(device)), images)
        loss = self.objective.loss or partial(victim.task.untargeted_loss, image_size=victim.image_size)

        def gain(inputs: Tensor) -> Tensor:
            with runtime.trainer.autocast():
                return -loss(self.model.differentiable(inputs), truth)

        with runtime.trainer.fitting():
            best = ascend(gain, start, masks, self.steps, self.step_size)
            if (best == start).flatten(1).all(dim=1).any():
                _check_gradient(victim, gain, images, best, masks)
        yield from map(patch_tensors, best, masks, strict=True)
