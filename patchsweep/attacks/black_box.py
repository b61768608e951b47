"""`attack=black_box`: a patch for each image, from the model's scores alone."""

from collections.abc import Sequence

from patchsweep.attacks.bank import Steps
from patchsweep.attacks.base import LEAST_GAIN, NEAR_ZERO
from patchsweep.attacks.cascade import Cascade
from patchsweep.attacks.image_attack import ImageAttack
from patchsweep.attacks.image_patches import ImagePatches
from patchsweep.attacks.objective import Objective
from patchsweep.attacks.random_search import RandomSearch
from patchsweep.attacks.stand_in import Model
from patchsweep.data.example import Example
from patchsweep.runtime.settings import Runtime
from patchsweep.tasks.base import Region
from patchsweep.transforms.threat import ThreatModel


class BlackBoxAttack(ImageAttack):
    queries: Steps

    def method(
        self, model: Model, region: Region, threat: ThreatModel, runtime: Runtime, unaware: ImagePatches | None
    ) -> ImagePatches:
        return Cascade(model, region, threat, [RandomSearch(self.queries)], Objective(), runtime, unaware)

    def has_converged(self, patches: ImagePatches, examples: Sequence[Example]) -> bool:
        assert isinstance(patches, Cascade)
        passes = [patches.passes(example) for example in examples if patches.is_defeated(example)]
        late = sum(count > self.queries / 2 for count in passes)
        # A search that has defeated next to nothing may not have started.
        return len(passes) == len(examples) or (
            late < LEAST_GAIN * len(examples) and len(passes) >= NEAR_ZERO * len(examples)
        )

    def describe(self) -> str:
        return f"Each image gets a search of up to {self.queries:,} queries, which sees the scores and no gradient."
