"""The patches that the detector learns from. They are made on training images, apart from any attack under test."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from patchsweep.attacks.ascent import PAPER_STEP_SIZE, Ascent, BoxAscent, LabelAscent
from patchsweep.attacks.bank import Steps
from patchsweep.attacks.base import Workbench
from patchsweep.attacks.hiding import HidingAttack
from patchsweep.data.example import Example
from patchsweep.errors import InputError
from patchsweep.geometry.boxes import CLASS
from patchsweep.geometry.on_boxes import cut_for, lay_out
from patchsweep.geometry.ranges import Support
from patchsweep.geometry.scenarios import Scenario, check_fit, default_side
from patchsweep.hashing import random_stream
from patchsweep.progress import progress_bar
from patchsweep.schema import Many, Schema, shipped

# Puts a patch on a (3, H, W) image, at a random place.
Paste = Callable[[Tensor, np.random.Generator], Tensor]
# The share of the patches that only validation images get, and of the samples that validate.
HELD_OUT = 1 / 4
ON_BOXES = Support((-20, 20), (0.15, 0.25))
# The sides of the boxes that universal patches are pasted as if on, over the image's shorter side.
BOX_SIDES = (0.2, 0.8)


class OwnAttacks(Schema):
    scenarios: Annotated[Many[Scenario], Field(min_length=1)]
    size: Annotated[int, Field(ge=2)] | None
    attacks: Annotated[int, Field(ge=2, le=1000)]
    steps: Steps

    def check(self, bench: Workbench) -> None:
        bench.victim.check_gradient()
        if not bench.victim.finds_boxes:
            for scenario in self.scenarios:
                check_fit(scenario, self._side(bench), bench.victim.image_size, "defense.training.size")
        elif self.size:
            raise InputError("On a detector, patches grow with their boxes. Leave defense.training.size out.")
        elif len(self._attackable(bench)) < 2:
            raise InputError(
                "The defense needs two training images in which the victim finds something, to make its own attacks "
                "on. Change data.root, or lower victim.confidence."
            )

    def pastes(self, bench: Workbench) -> tuple[list[Paste], list[Paste]]:
        """Those for the training images and those for the validation images."""
        examples, ascents = self._attackable(bench), self._ascents(bench)
        missing = sum(ascent.missing(bench, examples) for ascent in ascents)
        show = bench.trainer.enable_progress_bar and missing > 0
        with progress_bar("Attacking for the detector", missing, "image", show=show) as bar:
            for done in (done for ascent in ascents for done in ascent.fit(bench, examples)):
                bar.update(done)
        cut = math.ceil(HELD_OUT * len(examples))
        train, validation = (
            [partial(_shifted, ascent.layer(bench, example)) for ascent in ascents for example in part]
            for part in (examples[cut:], examples[:cut])
        )
        if bench.victim.finds_boxes:
            universal = self._universal(bench, examples)
            for pastes, patches in ((train, universal[cut:]), (validation, universal[:cut])):
                pastes += [partial(_as_on_a_box, patch, ascent.scenario) for ascent in ascents for patch in patches]
        return [*train], [*validation]

    def _side(self, bench: Workbench) -> int:
        return self.size or default_side(bench.victim.image_size)

    def _attackable(self, bench: Workbench) -> list[Example]:
        usable = (e for e in bench.examples if not bench.victim.finds_boxes or len(bench.clean_boxes([e])[0]))
        return list(islice(usable, self.attacks))

    def _ascents(self, bench: Workbench) -> list[Ascent]:
        return [
            BoxAscent(scenario, self.steps, PAPER_STEP_SIZE, ON_BOXES, None)
            if bench.victim.finds_boxes
            else LabelAscent(scenario, self.steps, PAPER_STEP_SIZE, self._side(bench))
            for scenario in dict.fromkeys(self.scenarios)
        ]

    def _universal(self, bench: Workbench, examples: Sequence[Example]) -> list[Tensor]:
        """Short fits against the commonest class. Such patches are smoother than those made for one image."""
        [(target, _)] = Counter(int(boxes[0, CLASS]) for boxes in bench.clean_boxes(examples)).most_common(1)
        attack = HidingAttack.parse(shipped("attack/hiding", {"steps": self.steps}))
        seeds = random_stream(bench.seed, "own universal patches").integers(2**62, size=len(examples)).tolist()
        plain = replace(bench, support=ON_BOXES, scenario="single", stealth=None, trainer=bench.trainer.on_one_device())
        return [attack.propose(replace(plain, seed=seed), [target])[0].patch.rgba for seed in seeds]


def _shifted(layer: Tensor, image: Tensor, random: np.random.Generator) -> Tensor:
    """What leaves at one edge comes back at the other, which adds pieces of new shapes."""
    shifted = layer.roll([int(random.integers(side)) for side in image.shape[1:]], dims=[1, 2])
    return torch.where(shifted[3] > 0, shifted[:3], image)


def _as_on_a_box(patch: Tensor, scenario: Scenario, image: Tensor, random: np.random.Generator) -> Tensor:
    size = image.shape[1:]
    sides = random.uniform(*BOX_SIDES, 2) * min(size)
    corner = random.uniform(0, size[::-1] - sides)
    box = torch.tensor([[*corner, *(corner + sides)]], dtype=torch.float32)
    angle, scale = (torch.tensor([random.uniform(*limits)]) for limits in (ON_BOXES.rotation, ON_BOXES.scale))
    return lay_out([box], angle, scale, scenario, "square", size).pasted(image[None], cut_for(scenario, patch))[0]
