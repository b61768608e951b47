"""A patch that already exists, from this program or any other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch

from patchsweep.attacks.base import Attack, Candidate, Workbench
from patchsweep.geometry.patch import Patch, outline, to_bytes
from patchsweep.geometry.ranges import Shape
from patchsweep.schema import UserPath
from patchsweep.victims.classes import Classes


class FileAttack(Attack):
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

    def default_targets(self, classes: Classes) -> list[int | str]:
        about = self._patch().about
        if "target" not in about:
            return super().default_targets(classes)
        # Another victim may number its classes differently; a name alone may be ambiguous.
        same_numbering = classes.names[about["target"] : about["target"] + 1] == [about["target_name"]]
        return [about["target"] if same_numbering else about["target_name"]]

    def propose(self, bench: Workbench, targets: Sequence[int]) -> list[Candidate]:
        patch = self._patch()
        return [Candidate("trained", target, patch, obtrusiveness=patch.obtrusiveness) for target in targets]

    def review(self, bench: Workbench, candidates: Sequence[Candidate]) -> list[str]:
        about, support = self._patch().about, bench.support
        if "target" not in about:
            return [
                f"{self.path.name} does not say what it was made for. Its target is this command's (target.classes), "
                "and 'as trained' means this command's ranges (transform)."
            ]
        if [about["rotation"], about["scale"], about["location"]] != [
            [*support.rotation],
            [*support.scale],
            support.location,
        ]:
            return [
                f"{self.path.name} was trained at ±{about['rotation'][1]:g}°, scale {about['scale'][0]:g} to "
                f"{about['scale'][1]:g}, location {about['location']}. Here 'as trained' means this command's ranges."
            ]
        return []
