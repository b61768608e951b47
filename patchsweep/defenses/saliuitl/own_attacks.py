"""The patches that the detector learns from. They are made on training images, apart from any attack under test."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from patchsweep.attacks.ascent import Ascent
from patchsweep.attacks.bank import Steps
from patchsweep.attacks.hiding import HidingAttack
from patchsweep.attacks.objective import Objective
from patchsweep.data.example import Example
from patchsweep.defenses.none import Undefended
from patchsweep.errors import InputError, UnsuitableDefense
from patchsweep.runtime.hashing import random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Many, Schema
from patchsweep.tasks import DETECTION
from patchsweep.transforms.boxes import CLASS
from patchsweep.transforms.on_boxes import cut_for, lay_out
from patchsweep.transforms.ranges import Support
from patchsweep.transforms.scenarios import Scenario
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.clean import references, with_references

# Puts a patch on a (3, H, W) image, at a random place.
Paste = Callable[[Tensor, np.random.Generator], Tensor]
# The share of the patches that only validation images get, and of the samples that validate.
HELD_OUT = 1 / 4
PAPER_STEP_SIZE = 0.05
ON_BOXES = Support((-20, 20), (0.15, 0.25))
# The sides of the boxes that universal patches are pasted as if on, over the image's shorter side.
BOX_SIDES = (0.2, 0.8)


class OwnAttacks(Schema):
    scenarios: Annotated[Many[Scenario], Field(min_length=1)]
    size: Annotated[int, Field(ge=2)] | None
    attacks: Annotated[int, Field(ge=2, le=1000)]
    steps: Steps

    def check_attacks(self, victim: Victim, examples: Sequence[Example], runtime: Runtime) -> None:
        if not victim.has_gradient:
            raise UnsuitableDefense(
                f"Saliuitl trains on attacks of its own, and {victim.name} has no gradient. {victim.gradient_advice}"
            )
        victim.check_gradient()
        self._ascents(victim, runtime)
        if len(self._attackable(victim, examples, runtime)) < 2:
            raise InputError(
                "The defense needs two training images in which the victim finds something, to make its own attacks "
                "on. Change data.root, or lower victim.confidence."
            )

    def pastes(self, victim: Victim, train: Sequence[Example], runtime: Runtime) -> tuple[list[Paste], list[Paste]]:
        """Return the patches for the training images, and those for the validation images."""
        examples, ascents = self._attackable(victim, train, runtime), self._ascents(victim, runtime)
        for ascent in ascents:
            ascent.fit(examples)
        cut = math.ceil(HELD_OUT * len(examples))
        learned, held_out = (
            [partial(_shifted, ascent.layer(example)) for ascent in ascents for example in part]
            for part in (examples[cut:], examples[:cut])
        )
        if victim.task is DETECTION:
            universal = self._universal(victim, examples, train, runtime)
            for pastes, patches in ((learned, universal[cut:]), (held_out, universal[:cut])):
                pastes += [partial(_as_on_a_box, patch, one.region.scenario) for one in ascents for patch in patches]
        return [*learned], [*held_out]

    def _attackable(self, victim: Victim, examples: Sequence[Example], runtime: Runtime) -> list[Example]:
        pairs = with_references(victim, examples, runtime)
        return list(islice((e for e, clean in pairs if victim.task.class_indices(clean)), self.attacks))

    def _ascents(self, victim: Victim, runtime: Runtime) -> list[Ascent]:
        threats = (ThreatModel(ON_BOXES, scenario) for scenario in dict.fromkeys(self.scenarios))
        regions = (victim.task.region(t, victim.image_size, self.size, None, "defense.training.size") for t in threats)
        return [Ascent(Undefended(victim), one, self.steps, PAPER_STEP_SIZE, Objective(), runtime) for one in regions]

    def _universal(
        self, victim: Victim, examples: Sequence[Example], train: Sequence[Example], runtime: Runtime
    ) -> list[Tensor]:
        """Return short fits against the commonest class. Such patches are smoother than those made for one image."""
        found = references(victim, examples, runtime)
        [(target, _)] = Counter(int(boxes[0, CLASS]) for boxes in found).most_common(1)
        seeds = random_stream(runtime.seed, "own universal patches").integers(2**62, size=len(examples)).tolist()
        runtimes = (Runtime(runtime.store, seed, runtime.trainer.on_one_device()) for seed in seeds)
        attack = HidingAttack.parse({"steps": self.steps, "published": True})
        fit = partial(attack.patches, Undefended(victim), ThreatModel(ON_BOXES))
        return [fit([target], train, one)[0].patch.rgba for one in runtimes]


def _shifted(layer: Tensor, image: Tensor, random: np.random.Generator) -> Tensor:
    """Roll a patch to a random place. What leaves at one edge comes back at the other, which adds new shapes."""
    shifted = layer.roll([int(random.integers(side)) for side in image.shape[1:]], dims=[1, 2])
    return torch.where(shifted[3] > 0, shifted[:3], image)


def _as_on_a_box(patch: Tensor, scenario: Scenario, image: Tensor, random: np.random.Generator) -> Tensor:
    size = image.shape[1:]
    sides = random.uniform(*BOX_SIDES, 2) * min(size)
    corner = random.uniform(0, size[::-1] - sides)
    box = torch.tensor([[*corner, *(corner + sides)]], dtype=torch.float32)
    angle, scale = (torch.tensor([random.uniform(*limits)]) for limits in (ON_BOXES.rotation, ON_BOXES.scale))
    return lay_out([box], angle, scale, scenario, "square", size).pasted(image[None], cut_for(scenario, patch))[0]
