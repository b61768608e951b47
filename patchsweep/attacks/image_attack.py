"""What the attacks share that make a patch for each test image."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from patchsweep.attacks.base import UNTRAINED, Attack, AttackResult, Effort, Perturbation
from patchsweep.attacks.image_patches import ImagePatches
from patchsweep.attacks.stand_in import Model, is_defended
from patchsweep.data.example import Example
from patchsweep.data.results import short_key
from patchsweep.data.splits import Splits
from patchsweep.runtime.hashing import pixels_digest, random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.tasks.base import Region, Task
from patchsweep.transforms.patch import GREY, to_bytes
from patchsweep.transforms.scenarios import enclosing_side
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.clean import references


class ImageAttack(Attack):
    size: Annotated[int, Field(ge=2)] | None

    @abstractmethod
    def method(
        self, model: Model, region: Region, threat: ThreatModel, runtime: Runtime, unaware: ImagePatches | None
    ) -> ImagePatches:
        """Return what makes the patches. A defended model comes with the `unaware` patches of the same images."""

    @abstractmethod
    def describe(self) -> str:
        """Say how hard the attack tries, for the report."""

    def has_converged(self, patches: ImagePatches, examples: Sequence[Example]) -> bool | None:
        return None

    def warnings(self, patches: ImagePatches, examples: Sequence[Example]) -> list[str]:
        return []

    def patch_bound(self, victim: Victim, threat: ThreatModel) -> int:
        return enclosing_side(threat.scenario, self.size) if self.size else super().patch_bound(victim, threat)

    def takes_targets(self, victim: Victim, threat: ThreatModel) -> bool:
        return victim.task.places_on_objects and not threat.any_class

    def unused_settings(self, task: Task) -> tuple[str, ...]:
        return ("location",) if task.places_on_objects else super().unused_settings(task)

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        victim.task.region(threat, victim.image_size, self.size, None, "attack.size")

    def run(
        self, model: Model, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> AttackResult:
        victim, task, perturbations, warnings = model.victim, model.victim.task, [], []
        clean = dict(zip(splits.test, references(victim, splits.test, runtime), strict=True))
        # No rate counts an image that the victim gets wrong unaided, so attacking one would be wasted work.
        right = [e for e in splits.test if e.label is None or [e.label] == task.class_indices(clean[e])]
        for target in list[int | None](targets) or [None]:
            region = task.region(threat, victim.image_size, self.size, target, "attack.size")
            chosen = [e for e in right if task.can_patch(clean[e], target, threat)]
            (patches := self.method(model.without_defense(), region, threat, runtime, None)).fit(chosen)
            if is_defended(model):
                (patches := self.method(model, region, threat, runtime, patches)).fit(chosen)
            warnings += self.warnings(patches, chosen)
            keys = {e: short_key(e.identity, *map(pixels_digest, patches.patch(e))) for e in chosen}
            objects = {e: task.objects(clean[e], target, threat) for e in chosen}
            for kind in ("trained", *UNTRAINED):
                one = Perturbation(
                    kind, target, patches.recipe | {"fill": kind}, keys, partial(_apply, patches, kind), objects
                )
                if chosen and kind == "trained":
                    effort = Effort(fmean(map(patches.passes, chosen)), self.has_converged(patches, chosen))
                    one = replace(one, save=partial(_save, patches, chosen[0]), effort=effort)
                perturbations.append(one)
        return AttackResult(perturbations, [region.describe(), self.describe()], warnings)


def _apply(
    patches: ImagePatches, kind: str, examples: Sequence[Example], images: Tensor, *_: object
) -> tuple[Tensor, None]:
    """Fill each image's patch with its own colours, or with a control's."""
    attacked = images.clone(memory_format=torch.contiguous_format)
    for example, image in zip(examples, attacked, strict=True):
        where, colours = patches.patch(example)
        noise = random_stream(patches.runtime.seed, "noise control", example.identity).integers(0, 256, colours.shape)
        fills = {
            "trained": colours,
            "grey": torch.full_like(colours, GREY / 255),
            "noise": torch.from_numpy(noise) / 255,
        }
        image.view(3, -1).index_copy_(1, where.to(images.device), fills[kind].to(images.device))
    return attacked, None


def _save(patches: ImagePatches, example: Example, path: Path) -> None:
    to_pil_image(to_bytes(patches.layer(example))).save(path)
