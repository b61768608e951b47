"""`attack=worst_case`: a fixed cascade of attacks on each image, as AutoAttack is for small perturbations."""

from collections.abc import Sequence
from typing import Literal

from patchsweep.attacks.base import Attack
from patchsweep.attacks.black_box import BlackBoxAttack
from patchsweep.attacks.cascade import Cascade, Stage
from patchsweep.attacks.descent import Descent
from patchsweep.attacks.image_attack import ImageAttack
from patchsweep.attacks.image_patches import ImagePatches
from patchsweep.attacks.objective import Objective
from patchsweep.attacks.per_image import PerImageAttack
from patchsweep.attacks.random_search import RandomSearch
from patchsweep.attacks.stand_in import Model
from patchsweep.data.example import Example
from patchsweep.data.splits import Splits
from patchsweep.runtime.settings import Runtime
from patchsweep.tasks.base import Region, Task
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

# Published figures name a version, so its stages never change. The cheap ones come first.
VERSIONS: dict[int, tuple[Stage, ...]] = {
    1: (
        *[Descent(12, "margin", "salient")] * 2,
        *[Descent(16, "margin", "best", resumes=True, probes=12)] * 2,
        Descent(40, "margin", "salient", attention=True),
        Descent(12, "margin", "salient"),
        Descent(24, "margin", "best", resumes=True, probes=24),
        Descent(40, "margin", "best", resumes=True),
        *[Descent(40, "margin", "best", resumes=True, probes=48)] * 2,
        Descent(40, "log_odds", "salient"),
        *[Descent(60, rank, "best") for rank in (1, 2)],
        *[Descent(20, "margin", "random")] * 2,
        Descent(100, "margin", "best", attention=True),
        Descent(100, "margin", "best", resumes=True, probes=96),
        Descent(200, "margin", "best", resumes=True),
        RandomSearch(300, further=2000),
    )
}
# The steps of the per-image attack that a defense is tuned against.
TUNING_STEPS = 30
# A search that defeats more than this share of the images after the white-box stages shows a masked gradient.
MOST_BY_SEARCH = 0.1


class WorstCaseAttack(ImageAttack):
    is_ensemble = True

    version: Literal[1]

    def check(
        self, victim: Victim, threat: ThreatModel, targets: Sequence[int], splits: Splits, runtime: Runtime
    ) -> None:
        victim.check_gradient()
        super().check(victim, threat, targets, splits, runtime)

    def without_gradient(self, victim: Victim, threat: ThreatModel) -> Attack:
        return BlackBoxAttack.parse({"size": self.size})

    def for_tuning(self, task: Task) -> Attack:
        """The cascade stops as soon as it wins, and a defense that was tuned on such frail patches would be too lax."""
        return PerImageAttack.parse({"size": self.size, "steps": TUNING_STEPS})

    def method(
        self, model: Model, region: Region, threat: ThreatModel, runtime: Runtime, unaware: ImagePatches | None
    ) -> ImagePatches:
        stages = [one for one in VERSIONS[self.version] if isinstance(one, Descent) or not model.is_costly]
        return Cascade(model, region, threat, stages, Objective(), runtime, unaware)

    def warnings(self, patches: ImagePatches, examples: Sequence[Example]) -> list[str]:
        assert isinstance(patches, Cascade)
        if (count := patches.count("by_search", examples)) <= MOST_BY_SEARCH * len(examples):
            return []
        return [
            f"{count} of {len(examples)} images withstood every white-box stage and fell to the black-box search, so "
            "the gradient is misleading. The other images may fall to attack=black_box with more attack.queries."
        ]

    def describe(self) -> str:
        return f"Each image goes through version {self.version} of the worst_case cascade, up to its first defeat."
