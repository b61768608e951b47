"""Patches made for one image each, by the signed gradient ascent of PatchGuard (Xiang et al., 2021)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.base import Workbench
from patchsweep.attacks.hiding_loss import visibility
from patchsweep.data.example import Example, load_batch
from patchsweep.devices import STEPS_BETWEEN_LOOKS
from patchsweep.files import write_tensors
from patchsweep.geometry.on_boxes import cut_for, hosts, lay_out
from patchsweep.geometry.patch import to_bytes
from patchsweep.geometry.placement import DRAWS_PER_PLACEMENT, place
from patchsweep.geometry.ranges import Support
from patchsweep.geometry.scenarios import Scenario, scenario_mask
from patchsweep.hashing import random_stream
from patchsweep.store import Entry, claimed
from patchsweep.victims.base import UNMASK, Victim

# Raise this with any change to the code that alters an attacked image, so that the old ones are not reused.
METHOD_VERSION = 1
PAPER_STEPS, PAPER_STEP_SIZE = 500, 0.05
Loss = Callable[[Tensor], Tensor]


def ascend(loss: Loss, start: Tensor, masks: Tensor, steps: int, step_size: float) -> Tensor:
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
        if (step == steps or (step + 1) % STEPS_BETWEEN_LOOKS == 0) and not stayed_finite:
            raise FloatingPointError(f"The loss or its gradient is not finite by step {step}, so no attack was stored.")
        best = torch.where((losses > highest).view(-1, 1, 1, 1), current, best)
        highest = highest.maximum(losses.detach())
        current = torch.where(masks, _in_8_bits(current + step_size * gradient.sign()), current)
    return best


def _check_gradient(victim: Victim, loss: Loss, clean: Tensor, attacked: Tensor, masks: Tensor) -> None:
    """An image that keeps its answer only because the attack had no gradient to follow is not robust."""
    tracked = attacked.clone().requires_grad_()
    has_gradient = (torch.autograd.grad(loss(tracked).sum(), tracked)[0] * masks).flatten(1).any(dim=1)
    for own, answer, could_move in zip(victim.predict(clean), victim.predict(attacked), has_gradient, strict=True):
        if not could_move and victim.tally(answer, own) == victim.tally(own, own):
            raise FloatingPointError(
                "The victim's gradient is zero on an image, so no attack was stored. If its outputs saturate, divide "
                f"its logits by a constant. {UNMASK}"
            )


def _in_8_bits(values: Tensor) -> Tensor:
    return (values.clamp(0, 1) * 255).round() / 255


@dataclass(frozen=True)
class Ascent(ABC):
    """One kind of attack. Each image's result is a store entry, which holds its patch and none of its own pixels."""

    scenario: Scenario
    steps: int
    step_size: float

    @abstractmethod
    def mask(self, bench: Workbench, example: Example, random: np.random.Generator) -> Tensor:
        """The (H, W) pixels that the attack may change."""

    @abstractmethod
    def loss(self, bench: Workbench, examples: Sequence[Example], clean: Tensor) -> Loss:
        """Maps the attacked images to the (N,) values to raise."""

    def fit(self, bench: Workbench, examples: Sequence[Example]) -> Iterator[int]:
        """Attack the images that the store lacks, and yield how many of them each batch held.

        Rounding depends on the batch, so one with any image missing is attacked whole.
        """
        size = bench.trainer.on_one_device().patches_per_bank(bench.victim, len(examples))
        parts = (examples[start : start + size] for start in range(0, len(examples), size))
        with closing(claimed({example: self._entry(bench, example) for example in part} for part in parts)) as claims:
            for entries in (entries for entries, is_missing in claims if is_missing):
                patches = zip(entries.values(), self._attack(bench, list(entries)), strict=True)
                missing = [(entry, patch) for entry, patch in patches if not entry.is_intact()]
                for entry, patch in missing:
                    with entry.writing() as folder:
                        write_tensors(folder / "patch.safetensors", patch, bench.trainer.on_one_device().made_with())
                yield len(missing)

    def missing(self, bench: Workbench, examples: Sequence[Example]) -> int:
        return sum(not self._entry(bench, example).is_intact() for example in examples)

    def patch(self, bench: Workbench, example: Example) -> tuple[Tensor, Tensor]:
        """A fitted patch: the flat indices of its n pixels, in rising order, and their (3, n) colours in [0, 1]."""
        stored = load_file(self._entry(bench, example).folder / "patch.safetensors")
        return stored["where"].long(), stored["colours"] / 255

    def layer(self, bench: Workbench, example: Example) -> Tensor:
        """A fitted patch where it lies, as a (4, H, W) RGBA image."""
        where, colours = self.patch(bench, example)
        layer = torch.zeros(4, *bench.victim.image_size)
        layer.flatten(1)[:, where] = functional.pad(colours, (0, 0, 0, 1), value=1)
        return layer

    def _entry(self, bench: Workbench, example: Example) -> Entry:
        recipe = {
            "method": METHOD_VERSION,
            "seed": bench.seed,
            "precision": bench.trainer.arithmetic,
            "victim": bench.victim.fingerprint,
            "image": example.identity,
        }
        return Entry(bench.store, "attacks", recipe | asdict(self))

    def _attack(self, bench: Workbench, examples: Sequence[Example]) -> Iterator[dict[str, Tensor]]:
        device = bench.trainer.device
        images = load_batch(examples, bench.victim.to(device).preprocessing).to(device)
        streams = [random_stream(bench.seed, "per image", example.identity) for example in examples]
        masks = torch.stack([self.mask(bench, example, s) for example, s in zip(examples, streams, strict=True)])
        noise = torch.stack([torch.from_numpy(s.uniform(-1, 1, images.shape[1:])).float() for s in streams])
        masks = masks[:, None].to(device)
        start = torch.where(masks, _in_8_bits(images + noise.to(device)), images)
        loss = self.loss(bench, examples, images)

        def in_precision(inputs: Tensor) -> Tensor:
            with torch.autocast(device, torch.bfloat16, enabled=bench.trainer.arithmetic == "bf16-mixed"):
                return loss(inputs)

        with bench.trainer.fitting():
            best = ascend(in_precision, start, masks, self.steps, self.step_size)
            if (best == start).flatten(1).all(dim=1).any():
                _check_gradient(bench.victim, in_precision, images, best, masks)
        attacked = to_bytes(best)
        for image, mask in zip(attacked, masks.cpu(), strict=True):
            where = mask.flatten().nonzero()[:, 0]
            yield {"where": where.int(), "colours": image.flatten(1)[:, where].contiguous()}


@dataclass(frozen=True)
class LabelAscent(Ascent):
    """On a classifier: side² pixels at a random place, which raise the cross-entropy of the clean label."""

    side: int

    def mask(self, bench: Workbench, example: Example, random: np.random.Generator) -> Tensor:
        return scenario_mask(self.scenario, self.side, bench.victim.image_size, random)

    def loss(self, bench: Workbench, examples: Sequence[Example], clean: Tensor) -> Loss:
        labels = bench.victim.outputs(clean).argmax(dim=1)
        return lambda images: functional.cross_entropy(bench.victim(images).float(), labels, reduction="none")


@dataclass(frozen=True)
class BoxAscent(Ascent):
    """On a detector: patches on the boxes of class `target`, or of any for None, which hide them."""

    support: Support
    target: int | None

    def hosts(self, bench: Workbench, examples: Sequence[Example]) -> list[Tensor]:
        return [hosts(boxes, self.target, self.scenario) for boxes in bench.clean_boxes(examples)]

    def mask(self, bench: Workbench, example: Example, random: np.random.Generator) -> Tensor:
        size = bench.victim.image_size
        drawn = place(torch.from_numpy(random.random((1, DRAWS_PER_PLACEMENT))), self.support, "square", size)
        pieces = lay_out(self.hosts(bench, [example]), drawn.angle, drawn.scale, self.scenario, "square", size)
        cover = pieces.pasted(torch.zeros(1, 3, *size), cut_for(self.scenario, torch.ones(4, min(size), min(size))))
        # The pixels that are mostly covered, or for a patch under a pixel the one that is covered most.
        return cover[0, 0] >= cover.max().clamp(1e-12, 1 / 2)

    def loss(self, bench: Workbench, examples: Sequence[Example], clean: Tensor) -> Loss:
        boxes = self.hosts(bench, examples)
        return lambda images: -visibility(bench.victim(images), boxes, bench.victim.image_size)
