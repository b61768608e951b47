"""A patch that already exists, from this program or any other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch

from patchsweep.attacks.stand_in import Model
from patchsweep.attacks.universal import Targets, UniversalAttack, UniversalPatch
from patchsweep.data.example import Example
from patchsweep.data.splits import known_images
from patchsweep.errors import InputError
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import UserPath
from patchsweep.tasks.base import Task
from patchsweep.transforms.patch import Patch, outline, to_bytes
from patchsweep.transforms.ranges import Shape, Support
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.classes import Classes


class FileAttack(UniversalAttack):
    is_fitted: ClassVar[bool] = False

    path: UserPath
    shape: Shape | None

    def _patch(self) -> Patch:
        patch = Patch.load(self.path)
        if self.shape == "circle" and patch.shape != "circle":
            colour, opacity = patch.rgba.split([3, 1])
            patch = replace(patch, pixels=to_bytes(torch.cat([colour, opacity * outline("circle", colour.shape[-1])])))
        return replace(patch, shape=self.shape or patch.shape)

    def patch_shape(self) -> Shape:
        return self._patch().shape

    def aware(self, task: Task) -> None:
        return None

    def known_images(self) -> set[str]:
        return known_images(self._patch().about)

    def trained_for(self, victim: Victim, threat: ThreatModel) -> Support | None:
        about = self._patch().about
        # A scale on boxes and a scale on images are different things.
        if not about or ("scenario" in about) != victim.task.places_on_objects:
            return None
        return Support(tuple(about["rotation"]), tuple(about["scale"]), about["location"])

    def default_targets(self, classes: Classes, threat: ThreatModel) -> list[int] | None:
        if threat.any_class:  # On boxes of any class, the patch's own plays no part.
            return None
        about = self._patch().about
        if "target" not in about:
            raise InputError(f"The patch {self.path} does not say which class it was made for, if any (target=none).")
        if about["target"] is None:
            return []
        # Another victim may number its classes differently; a name alone may be ambiguous.
        same_numbering = classes.names[about["target"] : about["target"] + 1] == [about["target_name"]]
        return [about["target"] if same_numbering else classes.index(about["target_name"])]

    def patches(
        self, model: Model, threat: ThreatModel, targets: Targets, train: Sequence[Example], runtime: Runtime
    ) -> list[UniversalPatch]:
        patch = self._patch()
        return [UniversalPatch(target, patch, obtrusiveness=patch.obtrusiveness) for target in targets]

    def warnings(self, victim: Victim, threat: ThreatModel, patches: Sequence[UniversalPatch]) -> list[str]:
        about, trained = self._patch().about, self.trained_for(victim, threat)
        if not about:
            return []
        # Only a patch that was made on boxes names a scenario.
        made_in = about.get("scenario")
        scenarios = {made_in, threat.scenario if victim.task.places_on_objects else None}
        if len(scenarios) > 1 and scenarios != {"single", "multi_object"}:  # Those two put the same patch on a box.
            made_for = f"a detector, in scenario={made_in}" if made_in else "a classifier"
            return [f"The given patch was trained for {made_for}. It is placed here as this job's settings say."]
        if trained and trained != threat.support:
            return [
                f"The given patch was trained at ±{trained.rotation[1]:g}°, scale {trained.scale[0]:g} to "
                f"{trained.scale[1]:g}, location {trained.location}. It is placed here as transform and location say."
            ]
        return []
