"""A patch for each test image: the Saliuitl paper's untargeted attack on classifiers, or one that hides boxes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from patchsweep.attacks.ascent import Ascent
from patchsweep.attacks.bank import Steps
from patchsweep.attacks.base import UNTRAINED, Attack, AttackResult, Model, Perturbation
from patchsweep.attacks.objective import Objective
from patchsweep.data.example import Example
from patchsweep.data.results import short_key
from patchsweep.data.splits import Splits
from patchsweep.runtime.hashing import pixels_digest, random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Function
from patchsweep.tasks.base import Task
from patchsweep.transforms.patch import GREY, to_bytes
from patchsweep.transforms.scenarios import enclosing_side
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.clean import clean_predictions


class PerImageAttack(Attack):
    size: Annotated[int, Field(ge=2)] | None
    steps: Steps
    # A smaller step would be lost to rounding.
    step_size: Annotated[float, Field(ge=0.002, le=1)]
    loss: Function | None

    def patch_bound(self, victim: Victim, threat: ThreatModel) -> int:
        return enclosing_side(threat.scenario, self.size) if self.size else super().patch_bound(victim, threat)

    def takes_targets(self, victim: Victim, threat: ThreatModel) -> bool:
        return victim.task.places_on_objects and not threat.any_class

    def unused_settings(self, task: Task) -> tuple[str, ...]:
        return ("location",) if task.places_on_objects else super().unused_settings(task)

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        victim.check_gradient()
        victim.task.region(threat, victim.image_size, self.size, None, "attack.size")
        Objective.of(self, victim)

    def run(
        self, model: Model, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> AttackResult:
        victim, task, perturbations = model.victim, model.victim.task, []
        clean = dict(zip(splits.test, clean_predictions(victim, splits.test, runtime), strict=True))
        # No rate counts an image that the victim gets wrong unaided, so attacking one would be wasted work.
        right = [e for e in splits.test if e.label is None or [e.label] == task.class_indices(clean[e])]
        for target in list[int | None](targets) or [None]:
            region = task.region(threat, victim.image_size, self.size, target, "attack.size")
            ascent = Ascent(model, region, self.steps, self.step_size, Objective.of(self, victim), runtime)
            ascent.fit(chosen := [e for e in right if task.can_patch(clean[e], target, threat)])
            keys = {e: short_key(e.identity, *map(pixels_digest, ascent.patch(e))) for e in chosen}
            objects = {e: task.objects(clean[e], target, threat) for e in chosen}
            for kind in ("trained", *UNTRAINED):
                save = partial(_save, ascent, chosen[0]) if chosen and kind == "trained" else None
                recipe, apply = ascent.recipe | {"fill": kind}, partial(_apply, ascent, kind)
                perturbations.append(Perturbation(kind, target, recipe, keys, apply, objects, save=save))
        return AttackResult(perturbations, region.describe(self.steps))


def _apply(ascent: Ascent, kind: str, examples: Sequence[Example], images: Tensor, *_: object) -> tuple[Tensor, None]:
    """Fill each image's patch with its own colours, or with a control's."""
    attacked = images.clone(memory_format=torch.contiguous_format)
    for example, image in zip(examples, attacked, strict=True):
        where, colours = ascent.patch(example)
        noise = random_stream(ascent.runtime.seed, "noise control", example.identity).integers(0, 256, colours.shape)
        fills = {
            "trained": colours,
            "grey": torch.full_like(colours, GREY / 255),
            "noise": torch.from_numpy(noise) / 255,
        }
        image.view(3, -1).index_copy_(1, where.to(images.device), fills[kind].to(images.device))
    return attacked, None


def _save(ascent: Ascent, example: Example, path: Path) -> None:
    to_pil_image(to_bytes(ascent.layer(example))).save(path)
