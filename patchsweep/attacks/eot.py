"""The universal targeted patch of Brown et al. (2017)."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from patchsweep.attacks.bank import Goal, Optimiser
from patchsweep.attacks.base import Attack, Candidate, Workbench
from patchsweep.attacks.fitting import fit_patches
from patchsweep.geometry.patch import MAX_SIDE
from patchsweep.geometry.ranges import Shape

MIN_SIZE = 4
Resolution = Annotated[int, Field(ge=MIN_SIZE, le=MAX_SIDE)]


class EotAttack(Attack, Optimiser):
    shape: Shape
    size: Resolution | None

    def patch_shape(self) -> Shape:
        return self.shape

    def check(self, bench: Workbench, targets: Sequence[int]) -> None:
        bench.victim.check_gradient()
        self.check_divides(bench.trainer.devices)

    def propose(self, bench: Workbench, targets: Sequence[int]) -> list[Candidate]:
        return fit_patches(bench, self.goals(bench, targets), self.optimiser())

    def optimiser(self) -> Optimiser:
        return Optimiser(**self.model_dump(include=set(Optimiser.model_fields)))

    def goals(self, bench: Workbench, targets: Sequence[int]) -> list[Goal]:
        middle_scale = sum(bench.support.scale) / 2
        size = self.size or max(MIN_SIZE, round(middle_scale * min(bench.victim.image_size)))
        return [Goal(target, bench.support, self.shape, size) for target in targets]
