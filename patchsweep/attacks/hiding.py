"""The universal patch that hides objects from a detector, after Thys et al. (2019)."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from patchsweep.attacks.bank import Goal, Optimiser, PatchBank
from patchsweep.attacks.base import Attack, Candidate, Workbench
from patchsweep.attacks.eot import MIN_SIZE, Resolution
from patchsweep.attacks.fitting import fit_patches
from patchsweep.attacks.hiding_loss import visibility
from patchsweep.data.example import Example
from patchsweep.data.steps import Batch
from patchsweep.errors import InputError
from patchsweep.geometry.boxes import mirrored
from patchsweep.geometry.on_boxes import PIECES, cut_for, hosts, lay_out
from patchsweep.geometry.ranges import Shape
from patchsweep.geometry.scenarios import Scenario
from patchsweep.hashing import random_stream
from patchsweep.schema import Many
from patchsweep.victims.base import Victim

Level = Annotated[float, Field(ge=0, le=1)]
# Printers reach neither black nor pure light. A measured palette should replace these.
MUTED_COLOURS = tuple(itertools.product((0.1, 0.5, 0.9), repeat=3))
# Thys et al.'s weights are for a patch of this side, and leave a weighted total variation under the floor alone.
PUBLISHED_SIDE, VARIATION_FLOOR = 300, 0.1
# The diagonal of a typical box, over the image's shorter side.
TYPICAL_DIAGONAL = 0.75


def total_variation(colour: Tensor) -> Tensor:
    """Of a (3, S, S) patch, per value, as if it were enlarged to the published side."""
    steps = colour.diff(dim=1).abs().sum() + colour.diff(dim=2).abs().sum()
    return steps / colour.numel() * colour.shape[-1] / PUBLISHED_SIDE


def non_printability(colour: Tensor, palette: Tensor) -> Tensor:
    """Each pixel's distance to the nearest of the (P, 3) colours, summed, per value."""
    return (colour.flatten(1).T[:, None] - palette).norm(dim=2).amin(dim=1).sum() / colour.numel()


class HidingOptimiser(Optimiser):
    tv_weight: NonNegativeFloat
    nps_weight: NonNegativeFloat
    palette: Many[tuple[Level, Level, Level]]
    jitter: bool


class _InScenario(HidingOptimiser):
    scenario: Scenario


class HidingBank(PatchBank):
    """Holds one patch, because each target has training images of its own."""

    settings: _InScenario
    palette: Tensor

    def __init__(self, victim: Victim, goals: Sequence[Goal], settings: _InScenario, seed: int) -> None:
        super().__init__(victim, goals, settings, seed)
        [self.goal], self.seed = goals, seed
        self.register_buffer("palette", torch.tensor(settings.palette or MUTED_COLOURS))

    def forward(self) -> Tensor:
        return cut_for(self.settings.scenario, super().forward())

    def patched_and_objective(self, batch: Batch) -> tuple[Tensor, Tensor]:
        settings, random = self.settings, random_stream(self.seed, "hiding step", self.global_step)
        images, boxes = batch.images, [hosts(own, self.goal.target, settings.scenario) for own in batch.boxes or ()]
        if random.random() < 1 / 2:
            images, boxes = images.flip(3), [mirrored(own, images.shape[3]) for own in boxes]
        with torch.autocast(self.device.type, enabled=False):
            [patch], drawn = self(), self.placements()
            if settings.jitter:
                noise = torch.from_numpy(random.uniform(-0.1, 0.1, self.colour.shape[1:])).to(patch, non_blocking=True)
                colour = patch[:3] * random.uniform(0.8, 1.2) + random.uniform(-0.1, 0.1) + noise
                patch = torch.cat([colour.clamp(0, 1), patch[3:]])
            pieces = lay_out(boxes, drawn.angle, drawn.scale, settings.scenario, self.goal.shape, images.shape[2:])
            patched = pieces.pasted(images, patch)
        loss = visibility(self.run_victim(patched), boxes, self.victim.image_size, settings.temperature).mean()
        variation, unprintable = total_variation(self.colour[0]), non_printability(self.colour[0], self.palette)
        self.record(loss=loss, total_variation=variation, non_printability=unprintable)
        penalty = settings.nps_weight * unprintable + (settings.tv_weight * variation).clamp(min=VARIATION_FLOOR)
        return patched, (loss + penalty)[None]


class HidingAttack(Attack, HidingOptimiser):
    on_classifiers: ClassVar[bool] = False
    on_detectors: ClassVar[bool] = True

    shape: Shape
    size: Resolution | None

    def patch_shape(self) -> Shape:
        return self.shape

    def check(self, bench: Workbench, targets: Sequence[int]) -> None:
        bench.victim.check_gradient()
        self.check_divides(bench.trainer.devices)
        for target in targets:
            if next(_showing(bench, target), None) is None:
                raise InputError(
                    f"The victim finds no {bench.victim.classes.names[target]} in the {len(bench.examples)} training "
                    "images, so no patch can learn to hide one. Change data.root, or target.classes."
                )

    def propose(self, bench: Workbench, targets: Sequence[int]) -> list[Candidate]:
        settings = _InScenario(**self.model_dump(include=set(HidingOptimiser.model_fields)), scenario=bench.scenario)
        diagonal = TYPICAL_DIAGONAL * min(bench.victim.image_size)
        side = PIECES[bench.scenario][0] * sum(bench.support.scale) / 2 * diagonal
        candidates = []
        for target in targets:
            examples = list(itertools.islice(_showing(bench, target), self.steps * self.batch_size))
            goal = Goal(target, bench.support, self.shape, self.size or max(MIN_SIZE, round(side)))
            [fitted] = fit_patches(replace(bench, examples=examples), [goal], settings, HidingBank)
            patch = replace(fitted.patch, about=fitted.patch.about | {"scenario": bench.scenario})
            candidates.append(replace(fitted, patch=patch))
        return candidates


def _showing(bench: Workbench, target: int) -> Iterator[Example]:
    """The training images in which the victim finds the target. Lazy, since a data set may be far larger than a fit."""
    return (e for e in bench.examples if len(hosts(bench.clean_boxes([e])[0], target, "single")))
