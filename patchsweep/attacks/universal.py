"""Universal patches: one picture for each target, placed anew on every image and in every cell of the test grid."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from patchsweep.attacks.base import UNTRAINED, Attack, AttackResult, Effort, Perturbation
from patchsweep.attacks.stand_in import Model
from patchsweep.data.example import Example
from patchsweep.data.results import short_key
from patchsweep.data.splits import Splits
from patchsweep.runtime.hashing import pixels_digest, random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.axes import Cell, placement_draws
from patchsweep.transforms.patch import GREY, Patch
from patchsweep.transforms.placement import Placements, place
from patchsweep.transforms.ranges import Shape, Support
from patchsweep.transforms.salient import relocate
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.clean import references
from patchsweep.victims.saliency import stored_saliency

# Classes, or None alone for an untargeted patch.
Targets = Sequence[int | None]


@dataclass(frozen=True, eq=False)
class UniversalPatch:
    """A patch for one target or none. `scale_factor` multiplies every test scale, to match another patch's cover."""

    target: int | None
    patch: Patch
    kind: str = "trained"
    history: pd.DataFrame | None = None
    obtrusiveness: float | None = None
    scale_factor: float = 1
    effort: Effort | None = None


class UniversalAttack(Attack):
    """A subclass gives the patches, and never sees a test image."""

    is_universal: ClassVar[bool] = True
    is_fitted: ClassVar[bool] = True

    @abstractmethod
    def patches(
        self, model: Model, threat: ThreatModel, targets: Targets, train: Sequence[Example], runtime: Runtime
    ) -> list[UniversalPatch]:
        """Return one patch for each target, and any controls that have to be fitted."""

    def patch_shape(self) -> Shape:
        return "square"

    def takes_targets(self, victim: Victim, threat: ThreatModel) -> bool:
        return True

    def validated_on(self, validation: Sequence[Example]) -> UniversalAttack:
        """Return this attack with the images by which it may judge its patches."""
        return self

    def trained_for(self, victim: Victim, threat: ThreatModel) -> Support | None:
        return threat.support

    def notes(self, splits: Splits) -> list[str]:
        return []

    def warnings(self, victim: Victim, threat: ThreatModel, patches: Sequence[UniversalPatch]) -> list[str]:
        return []

    def run(
        self, model: Model, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> AttackResult:
        victim = model.victim
        patches = self.validated_on(splits.validation).patches(model, threat, targets or [None], splits.train, runtime)
        controls = [one for patch in patches if patch.kind == "trained" for one in _controls(patch, runtime.seed)]
        perturbations = placed(patches + controls, victim, threat, splits.test, runtime)
        warnings = self.warnings(victim, threat, patches)
        return AttackResult(perturbations, self.notes(splits), warnings, self.trained_for(victim, threat))


def placed(
    patches: Sequence[UniversalPatch], victim: Victim, threat: ThreatModel, test: Sequence[Example], runtime: Runtime
) -> list[Perturbation]:
    task, clean = victim.task, dict(zip(test, references(victim, test, runtime), strict=True))

    @cache
    def places(target: int | None) -> tuple[dict[Example, str], dict[Example, Tensor | None]]:
        objects = {e: task.objects(clean[e], target, threat) for e in test if task.can_patch(clean[e], target, threat)}
        # The label decides an image's most salient place.
        return {e: short_key(e.identity, e.label, b if b is None else b.tolist()) for e, b in objects.items()}, objects

    @lru_cache(maxsize=1)
    def saliency(examples: tuple[Example, ...]) -> Tensor:
        return stored_saliency(victim, runtime.store, examples).to(runtime.device)

    def apply(
        one: UniversalPatch, objects: dict, examples: Sequence[Example], images: Tensor, cell: Cell, support: Support
    ) -> tuple[Tensor, Placements]:
        draws, shape = np.stack([placement_draws(runtime.seed, e.identity, cell) for e in examples]), one.patch.shape
        drawn = place(torch.from_numpy(draws), support.scaled(one.scale_factor), shape, victim.image_size)
        if support.location != "random":
            drawn = relocate(drawn, support.location, shape, saliency(tuple(examples)))
        rgba = one.patch.rgba.to(images.device)
        return task.paste(images, rgba, drawn, shape, threat.scenario, [objects[e] for e in examples])

    def perturbation(one: UniversalPatch) -> Perturbation:
        keys, objects = places(one.target if task.places_on_objects else None)
        looks = [pixels_digest(one.patch.pixels), one.patch.shape, one.scale_factor]
        recipe = {"patch": looks, "scenario": threat.scenario, "seed": runtime.seed}
        extras = (
            objects,
            one.obtrusiveness,
            one.history,
            None if one.kind in UNTRAINED else one.patch.save,
            one.effort,
        )
        return Perturbation(one.kind, one.target, recipe, keys, partial(apply, one, objects), *extras)

    return list(map(perturbation, patches))


def _controls(trained: UniversalPatch, seed: int) -> Iterator[UniversalPatch]:
    """Yield a grey and a uniform-noise patch with the trained one's resolution and opacity."""
    colour, opacity = trained.patch.pixels.split([3, 1])
    noise = torch.from_numpy(random_stream(seed, "noise control").integers(0, 256, colour.shape, dtype="uint8"))
    for kind, fill in zip(UNTRAINED, [torch.full_like(colour, GREY), noise], strict=True):
        yield UniversalPatch(trained.target, Patch(torch.cat([fill, opacity]), trained.patch.shape), kind)
