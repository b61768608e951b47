"""Untargeted patches made for one image each, by the signed gradient ascent of PatchGuard (Xiang et al., 2021)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.base import Workbench
from patchsweep.data.example import Example, load_batch
from patchsweep.geometry.patch import to_bytes
from patchsweep.geometry.scenarios import Scenario, scenario_mask
from patchsweep.hashing import random_stream
from patchsweep.store import Entry, locked

# Raise this with any change to the code that alters an attacked image, so that the old ones are not reused.
METHOD_VERSION = 1
PAPER_SIDE, PAPER_IMAGE_SIDE, PAPER_STEPS, PAPER_STEP_SIZE = 31, 224, 500, 0.05


def default_side(image_size: tuple[int, int]) -> int:
    """The paper's patch, in proportion to the image."""
    return max(2, round(min(image_size) * PAPER_SIDE / PAPER_IMAGE_SIDE))


def ascend(
    model: Callable[[Tensor], Tensor], start: Tensor, masks: Tensor, labels: Tensor, steps: int, step_size: float
) -> Tensor:
    """Raise each image's cross-entropy inside its (1, H, W) mask, and return its iterate of the highest loss.

    Every iterate is an 8-bit image, so saving one takes nothing from it.
    """
    current, best, highest = start, start, torch.full((len(start),), -torch.inf, device=start.device)
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            tracked = current.detach().requires_grad_()
            losses = functional.cross_entropy(model(tracked).float(), labels, reduction="none")
            gradient = torch.autograd.grad(losses.sum(), tracked)[0] if step < steps else torch.zeros_like(start)
        if not (losses.isfinite().all() and gradient.sum().isfinite()):
            raise FloatingPointError(f"The loss or its gradient is not finite at step {step}, so no attack was stored.")
        best = torch.where((losses > highest).view(-1, 1, 1, 1), current, best)
        highest = highest.maximum(losses.detach())
        current = torch.where(masks, _in_8_bits(current + step_size * gradient.sign()), current)
    return best


def _in_8_bits(values: Tensor) -> Tensor:
    return (values.clamp(0, 1) * 255).round() / 255


@dataclass(frozen=True)
class Ascent:
    """One kind of attack. Each image's result is a store entry, which holds its patch and none of its own pixels."""

    scenario: Scenario
    side: int
    steps: int
    step_size: float

    def fit(self, bench: Workbench, examples: Sequence[Example]) -> Iterator[int]:
        """Attack the images that the store lacks, and yield how many each batch held."""
        size = bench.trainer.patches_per_bank
        for start in range(0, len(examples), size):
            entries = {example: self._entry(bench, example) for example in examples[start : start + size]}
            with locked(entries.values()):
                if missing := [example for example, entry in entries.items() if not entry.is_intact()]:
                    for example, patch in zip(missing, self._attack(bench, missing), strict=True):
                        with entries[example].writing() as folder:
                            save_file(patch, folder / "patch.safetensors")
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
        victim, images = bench.victim.to(device), load_batch(examples, bench.victim.preprocessing).to(device)
        streams = [random_stream(bench.seed, "per image", example.identity) for example in examples]
        masks = torch.stack([scenario_mask(self.scenario, self.side, victim.image_size, s) for s in streams])
        noise = torch.stack([torch.from_numpy(s.uniform(-1, 1, images.shape[1:])).float() for s in streams])
        masks = masks[:, None].to(device)
        start = torch.where(masks, _in_8_bits(images + noise.to(device)), images)
        labels = victim.predict(images)

        def model(inputs: Tensor) -> Tensor:
            with torch.autocast(device, torch.bfloat16, enabled=bench.trainer.arithmetic == "bf16-mixed"):
                return victim(inputs)

        attacked = to_bytes(ascend(model, start, masks, labels, self.steps, self.step_size))
        for image, mask in zip(attacked, masks.cpu(), strict=True):
            where = mask.flatten().nonzero()[:, 0]
            yield {"where": where.int(), "colours": image.flatten(1)[:, where].contiguous()}
