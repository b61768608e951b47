"""A patch for each test image: the Saliuitl paper's untargeted attack on classifiers, or one that hides boxes."""

import logging
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from patchsweep.attacks.ascent import PAPER_STEPS, Ascent, BoxAscent, LabelAscent
from patchsweep.attacks.bank import Steps
from patchsweep.attacks.base import AttackedImages, ImageAttack, Workbench
from patchsweep.data.example import Example, batches
from patchsweep.errors import InputError
from patchsweep.geometry.patch import GREY, to_bytes
from patchsweep.geometry.scenarios import check_fit, default_side, enclosing_side
from patchsweep.hashing import random_stream
from patchsweep.progress import progress_bar

log = logging.getLogger(__name__)


class PerImageAttack(ImageAttack):
    on_detectors = is_placed_on_boxes = True

    size: Annotated[int, Field(ge=2)] | None
    steps: Steps
    # A smaller step would be lost to rounding.
    step_size: Annotated[float, Field(ge=0.002, le=1)]

    def _side(self, bench: Workbench) -> int:
        return self.size or default_side(bench.victim.image_size)

    def _ascent(self, bench: Workbench) -> Ascent:
        if bench.victim.finds_boxes:
            return BoxAscent(bench.scenario, self.steps, self.step_size, bench.support, bench.target)
        return LabelAscent(bench.scenario, self.steps, self.step_size, self._side(bench))

    def patch_bound(self, bench: Workbench) -> int:
        return enclosing_side(bench.scenario, self.size) if self.size else super().patch_bound(bench)

    def check(self, bench: Workbench) -> None:
        bench.victim.check_gradient()
        if not bench.victim.finds_boxes:
            check_fit(bench.scenario, self._side(bench), bench.victim.image_size, "attack.size")
        elif self.size:
            raise InputError("On a detector, patches grow with their boxes. Set transform.scale_min and scale_max.")

    def make(self, bench: Workbench, examples: Sequence[Example]) -> AttackedImages:
        ascent = self._ascent(bench)
        if isinstance(ascent, BoxAscent):
            chosen = [e for e, boxes in zip(examples, ascent.hosts(bench, examples), strict=True) if len(boxes)]
        else:
            chosen = _rightly_classified(bench, examples)
        missing = ascent.missing(bench, chosen)
        log.info("Attacked images: %d from the store, %d to make", len(chosen) - missing, missing)
        with progress_bar("Attacking", missing, "image", show=bench.trainer.enable_progress_bar and missing > 0) as bar:
            for done in ascent.fit(bench, chosen):
                bar.update(done)
        return _StoredPatches(bench, ascent, set(chosen))

    def describe(self, bench: Workbench) -> list[str]:
        if bench.victim.finds_boxes:
            return [f"Each image is attacked for {self.steps} steps with no early stop, placed as transform says."]
        side = self._side(bench)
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
        for example, prediction in zip(batch, map(int, victim.predict(images.to(victim.device))), strict=True)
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

    def hosts(self, examples: Sequence[Example]) -> list[Tensor] | None:
        return self.ascent.hosts(self.bench, examples) if isinstance(self.ascent, BoxAscent) else None

    def first_patch(self, examples: Sequence[Example]) -> Tensor | None:
        example = next((example for example in examples if example in self.attacked), None)
        return None if example is None else to_bytes(self.ascent.layer(self.bench, example))
