"""Patches made for one image each, by the signed gradient ascent of PatchGuard (Xiang et al., 2021)."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.base import Model
from patchsweep.attacks.objective import Objective
from patchsweep.data.example import Example, load_batch
from patchsweep.runtime.devices import STEPS_BETWEEN_SYNCS
from patchsweep.runtime.files import write_tensors
from patchsweep.runtime.hashing import random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.runtime.store import Entry, claimed
from patchsweep.tasks.base import Region
from patchsweep.transforms.patch import to_bytes
from patchsweep.victims.base import UNMASK, Victim
from patchsweep.victims.clean import clean_predictions

log = logging.getLogger(__name__)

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
        current = torch.where(masks, _in_8_bits(current + step_size * gradient.sign()), current)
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


def _in_8_bits(values: Tensor) -> Tensor:
    return (values.clamp(0, 1) * 255).round() / 255


@dataclass(frozen=True)
class Ascent:
    """One kind of attack. Each image's result is a store entry, which holds its patch and none of its own pixels."""

    model: Model
    region: Region
    steps: int
    step_size: float
    objective: Objective
    runtime: Runtime

    def fit(self, examples: Sequence[Example]) -> None:
        """Attack the images that the store lacks.

        Rounding depends on the batch, so one with any image missing is attacked whole.
        """
        trainer, entries = self.runtime.trainer.on_one_device(), {e: self._entry(e) for e in examples}
        count = sum(not entry.is_intact() for entry in entries.values())
        log.info("Attacked images: %d from the store, %d to make", len(examples) - count, count)
        size = trainer.patches_per_bank(self.model.victim.bytes_per_image, len(examples) * bool(count))
        parts = ({e: entries[e] for e in examples[start : start + size]} for start in range(0, len(examples), size))
        with self.runtime.progress("Attacking", count) as bar, closing(claimed(parts)) as claims:
            for part in (part for part, is_missing in claims if is_missing):
                for entry, patch in zip(part.values(), self._attack(list(part)), strict=True):
                    if not entry.is_intact():
                        with entry.writing() as folder:
                            write_tensors(folder / "patch.safetensors", patch, trainer.made_with())
                        bar.update()

    def patch(self, example: Example) -> tuple[Tensor, Tensor]:
        """Return the flat indices of a fitted patch's n pixels, in rising order, and their (3, n) colours in [0, 1]."""
        stored = load_file(self._entry(example).folder / "patch.safetensors")
        return stored["where"].long(), stored["colours"] / 255

    def layer(self, example: Example) -> Tensor:
        """Return a fitted patch where it lies, as a (4, H, W) RGBA image."""
        where, colours = self.patch(example)
        layer = torch.zeros(4, *self.model.victim.image_size)
        layer.flatten(1)[:, where] = functional.pad(colours, (0, 0, 0, 1), value=1)
        return layer

    @property
    def recipe(self) -> dict[str, Any]:
        method = {"method": METHOD_VERSION, "steps": self.steps, "step_size": self.step_size}
        inputs = {
            "seed": self.runtime.seed,
            "precision": self.runtime.trainer.arithmetic,
            "victim": self.model.fingerprint,
        }
        return method | inputs | asdict(self.region) | self.objective.recipe()  # type: ignore[call-overload]

    def _entry(self, example: Example) -> Entry:
        return Entry(self.runtime.store, "attacks", self.recipe | {"image": example.identity})

    def _attack(self, examples: Sequence[Example]) -> Iterator[dict[str, Tensor]]:
        runtime, device = self.runtime, self.runtime.device
        victim = self.model.victim.to(device)
        images, clean = (
            load_batch(examples, victim.preprocessing).to(device),
            clean_predictions(victim, examples, runtime),
        )
        streams = [random_stream(runtime.seed, "per image", example.identity) for example in examples]
        masks = torch.stack(
            [self.region.mask(own, victim.image_size, s) for own, s in zip(clean, streams, strict=True)]
        )
        noise = torch.stack([torch.from_numpy(s.uniform(-1, 1, images.shape[1:])).float() for s in streams])
        masks, truth = masks[:, None].to(device), self.region.truth(clean, device)
        start = torch.where(masks, _in_8_bits(images + noise.to(device)), images)
        loss = self.objective.loss or partial(victim.task.untargeted_loss, image_size=victim.image_size)

        def gain(inputs: Tensor) -> Tensor:
            with torch.autocast(device, torch.bfloat16, enabled=runtime.trainer.arithmetic == "bf16-mixed"):
                return -loss(self.model.differentiable(inputs), truth)

        with runtime.trainer.fitting():
            best = ascend(gain, start, masks, self.steps, self.step_size)
            if (best == start).flatten(1).all(dim=1).any():
                _check_gradient(victim, gain, images, best, masks)
        for image, mask in zip(to_bytes(best), masks.cpu(), strict=True):
            where = mask.flatten().nonzero()[:, 0]
            yield {"where": where.int(), "colours": image.flatten(1)[:, where].contiguous()}
