"""The Saliuitl paper's attack on classifiers: an untargeted patch for each test image."""

import logging
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from patchsweep.attacks.ascent import PAPER_STEPS, Ascent, default_side
from patchsweep.attacks.bank import Steps
from patchsweep.attacks.base import AttackedImages, ImageAttack, Workbench
from patchsweep.data.example import Example, batches
from patchsweep.geometry.patch import GREY, to_bytes
from patchsweep.geometry.scenarios import check_fit
from patchsweep.hashing import random_stream
from patchsweep.progress import progress_bar

log = logging.getLogger(__name__)


class PerImageAttack(ImageAttack):
    size: Annotated[int, Field(ge=2)] | None
    steps: Steps
    # A smaller step would be lost to rounding.
    step_size: Annotated[float, Field(ge=0.002, le=1)]

    def _ascent(self, bench: Workbench) -> Ascent:
        return Ascent(bench.scenario, self.size or default_side(bench.victim.image_size), self.steps, self.step_size)

    def check(self, bench: Workbench) -> None:
        check_fit(bench.scenario, self._ascent(bench).side, bench.victim.image_size, "attack.size")

    def make(self, bench: Workbench, examples: Sequence[Example]) -> AttackedImages:
        ascent, chosen = self._ascent(bench), _rightly_classified(bench, examples)
        missing = ascent.missing(bench, chosen)
        log.info("Attacked images: %d from the store, %d to make", len(chosen) - missing, missing)
        with progress_bar("Attacking", missing, "image", show=bench.trainer.enable_progress_bar and missing > 0) as bar:
            for done in ascent.fit(bench, chosen):
                bar.update(done)
        return _StoredPatches(bench, ascent, set(chosen))

    def describe(self, bench: Workbench) -> list[str]:
        side = self._ascent(bench).side
        budget = f"Each image is attacked for {self.steps} steps with no early stop, on {side} × {side} px in all."
        if self.steps < PAPER_STEPS:
            budget += f" The Saliuitl paper's attack takes {PAPER_STEPS}; a weaker attack flatters every defense."
        return [budget]


def _rightly_classified(bench: Workbench, examples: Sequence[Example]) -> list[Example]:
    """No rate counts an image that the victim gets wrong unaided, so attacking one would be wasted work."""
    victim = bench.victim.to(bench.trainer.device)
    return [
        example
        for batch, images in batches(examples, victim.preprocessing)
        for example, prediction in zip(batch, victim.predict(images.to(victim.device)).tolist(), strict=True)
        if example.label in (None, prediction)
    ]


class _StoredPatches(AttackedImages):
    kinds = ("trained", "grey", "noise")

    def __init__(self, bench: Workbench, ascent: Ascent, attacked: set[Example]) -> None:
        self.bench, self.ascent, self.attacked = bench, ascent, attacked

    def versions(self, example: Example, clean: Tensor) -> list[Tensor]:
        if example not in self.attacked:
            return []
        where, colours = self.ascent.patch(self.bench, example)
        noise = random_stream(self.bench.seed, "noise control", example.identity).integers(0, 256, colours.shape)
        fills = [colours, torch.full_like(colours, GREY / 255), torch.from_numpy(noise) / 255]
        return [clean.flatten(1).index_copy(1, where, fill).view(clean.shape) for fill in fills]

    def first_patch(self, examples: Sequence[Example]) -> Tensor | None:
        example = next((example for example in examples if example in self.attacked), None)
        return None if example is None else to_bytes(self.ascent.layer(self.bench, example))
