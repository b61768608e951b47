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
        if len(passes) == len(examples):
            return True
        # One more late defeat than was seen is allowed for, so that a few images cannot show convergence by chance.
        late = 1 + sum(count > self.queries / 2 for count in passes)
        has_started = len(passes) >= NEAR_ZERO * len(examples) and not patches.count("is_flat", examples)
        return has_started and late <= LEAST_GAIN * len(examples)

    def warnings(self, patches: ImagePatches, examples: Sequence[Example]) -> list[str]:
        assert isinstance(patches, Cascade)
        if not (flat := patches.count("is_flat", examples)):
            return []
        return [
            f"On {flat} images the scores did not move with the patch, so the search was blind, and far weaker than it "
            "can be. Return the model's logits, and not a label or rounded scores."
        ]

    def describe(self) -> str:
        return f"Each image gets a search of up to {self.queries:,} queries, which sees the scores and no gradient."
