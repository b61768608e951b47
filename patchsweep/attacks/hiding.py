"""The universal patch that hides objects from a detector, after Thys et al. (2019)."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from patchsweep.attacks.bank import Optimiser, PatchBank, PatchSpec
from patchsweep.attacks.eot import MIN_SIZE, OptimisedPatch
from patchsweep.attacks.stand_in import Model
from patchsweep.attacks.universal import Targets, UniversalPatch
from patchsweep.data.example import Example
from patchsweep.data.splits import Splits
from patchsweep.data.steps import Batch
from patchsweep.errors import InputError
from patchsweep.runtime.hashing import random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Many
from patchsweep.tasks.objectness import objectness_loss, score_loss
from patchsweep.transforms.boxes import mirrored
from patchsweep.transforms.on_boxes import PIECES, boxes_to_patch, cut_for, lay_out
from patchsweep.transforms.scenarios import Scenario
from patchsweep.transforms.threat import ThreatModel
from patchsweep.transforms.zoom import zoomed
from patchsweep.victims.base import Victim
from patchsweep.victims.clean import missing_from, with_references

Level = Annotated[float, Field(ge=0, le=1)]
# Printers reach neither black nor pure light. A measured palette should replace these.
MUTED_COLOURS = tuple(itertools.product((0.1, 0.5, 0.9), repeat=3))
# Thys et al.'s weights are for a patch of this side, and leave a weighted total variation under the floor alone.
PUBLISHED_SIDE, VARIATION_FLOOR = 300, 0.1
# The diagonal of a typical box, over the image's shorter side.
TYPICAL_DIAGONAL = 0.75
PUBLISHED_RATE = 0.05


def total_variation(colour: Tensor) -> Tensor:
    """Return a (3, S, S) patch's total variation per value, as if it were enlarged to the published side."""
    steps = colour.diff(dim=1).abs().sum() + colour.diff(dim=2).abs().sum()
    return steps / colour.numel() * colour.shape[-1] / PUBLISHED_SIDE


def non_printability(colour: Tensor, palette: Tensor) -> Tensor:
    """Return the pixels' summed distance to the nearest of the (P, 3) printable colours, per value."""
    return (colour.flatten(1).T[:, None] - palette).norm(dim=2).amin(dim=1).sum() / colour.numel()


class HidingOptimiser(Optimiser):
    tv_weight: NonNegativeFloat
    nps_weight: NonNegativeFloat
    palette: Many[tuple[Level, Level, Level]]
    jitter: bool
    published: bool

    def recipe(self) -> dict[str, Any]:
        # Stored patches from before this key existed are of the published attack.
        return self.model_dump(mode="json", exclude={"published"} if self.published else None)


class _InScenario(HidingOptimiser):
    scenario: Scenario


class HidingBank(PatchBank):
    """Holds one patch, because each target has training images of its own."""

    settings: _InScenario
    palette: Tensor

    def __init__(self, specs: Sequence[PatchSpec], settings: _InScenario, *others: Any) -> None:
        super().__init__(specs, settings, *others)
        [self.spec] = specs
        self.register_buffer("palette", torch.tensor(settings.palette or MUTED_COLOURS))

    def forward(self) -> Tensor:
        return cut_for(self.settings.scenario, super().forward())

    def patched_and_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        settings, random = self.settings, random_stream(self.seed, "hiding step", self.global_step)
        images, boxes = (
            batch.images,
            [boxes_to_patch(own, self.spec.target, settings.scenario) for own in batch.clean or ()],
        )
        if random.random() < 1 / 2:
            images, boxes = images.flip(3), [mirrored(own, images.shape[3]) for own in boxes]
        with torch.autocast(self.device.type, enabled=False):
            if not settings.published:
                streams = (random_stream(self.seed, "zoom", self.global_step, n) for n in self.positions)
                pairs = list(map(zoomed, images, boxes, streams, strict=True))
                images, boxes = torch.stack([image for image, _ in pairs]), [own for _, own in pairs]
            self.clean_images = images
            [patch], drawn = self(), self.placements()
            if settings.jitter:
                noise = torch.from_numpy(random.uniform(-0.1, 0.1, self.colour.shape[1:])).to(patch, non_blocking=True)
                colour = patch[:3] * random.uniform(0.8, 1.2) + random.uniform(-0.1, 0.1) + noise
                patch = torch.cat([colour.clamp(0, 1), patch[3:]])
            pieces = lay_out(boxes, drawn.angle, drawn.scale, settings.scenario, self.spec.shape, images.shape[2:])
            patched = pieces.pasted(images, patch)
        usual = partial(
            objectness_loss if settings.published else score_loss,
            image_size=self.victim.image_size,
            temperature=settings.temperature,
        )
        loss = (self.objective.loss or usual)(self.outputs(patched), boxes).mean()
        variation, unprintable = total_variation(self.colour[0]), non_printability(self.colour[0], self.palette)
        self.record(loss=loss, total_variation=variation, non_printability=unprintable)
        penalty = settings.nps_weight * unprintable + (settings.tv_weight * variation).clamp(min=VARIATION_FLOOR)
        return patched, (loss + penalty)[None]


class HidingAttack(OptimisedPatch, HidingOptimiser):
    tasks = ("detection",)
    first_steps = 800

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        super().check(victim, threat, targets, splits, runtime)
        for target in list[int | None](targets) or [None]:
            if next(_images_with(target, victim, splits.train, runtime), None) is None:
                name = "object" if target is None else victim.classes.names[target]
                raise InputError(
                    f"{missing_from(splits.train)} no {name} in the {len(splits.train)} training "
                    "images, so no patch can learn to hide one. Change data.root, or target.classes."
                )

    def patches(
        self, model: Model, threat: ThreatModel, targets: Targets, train: Sequence[Example], runtime: Runtime
    ) -> list[UniversalPatch]:
        victim, keys = model.victim, self.optimiser_keys(HidingOptimiser)
        if self.published and self.optimizer == "adam":
            keys["learning_rate"] = self.learning_rate or PUBLISHED_RATE
        settings = _InScenario(**keys, scenario=threat.scenario)
        diagonal = TYPICAL_DIAGONAL * min(victim.image_size)
        side = PIECES[threat.scenario][0] * sum(threat.support.scale) / 2 * diagonal
        patches = []
        for target in targets:
            examples = list(
                itertools.islice(_images_with(target, victim, train, runtime), self.longest * self.batch_size)
            )
            spec = PatchSpec(target, threat.support, self.shape, self.size or max(MIN_SIZE, round(side)))
            [fitted] = self.fit(model, threat, [spec], examples, runtime, settings, HidingBank)
            patch = replace(fitted.patch, about=fitted.patch.about | {"scenario": threat.scenario})
            patches.append(replace(fitted, patch=patch))
        return patches


def _images_with(
    target: int | None, victim: Victim, examples: Sequence[Example], runtime: Runtime
) -> Iterator[Example]:
    pairs = with_references(victim, examples, runtime)
    return (example for example, boxes in pairs if len(boxes_to_patch(boxes, target, "single")))
