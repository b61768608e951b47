"""Per-image attacks in stages, each of which gets the images that the earlier ones left standing."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from patchsweep.attacks.descent import Descent, WhiteBoxAttack
from patchsweep.attacks.image_patches import ImagePatches, patch_tensors
from patchsweep.attacks.objective import Objective
from patchsweep.attacks.places import Places, Survey
from patchsweep.attacks.random_search import RandomSearch
from patchsweep.attacks.search import Search
from patchsweep.attacks.stand_in import STAND_IN_VERSION, Model, stand_ins_of
from patchsweep.data.example import Example, load_batch
from patchsweep.runtime.hashing import digest, random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.tasks.base import Region
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.clean import references

# Raise this with any change to the code that alters an attacked image, so that the old ones are not reused.
METHOD_VERSION = 3
Stage = Descent | RandomSearch


@dataclass(frozen=True)
class Cascade(ImagePatches):
    model: Model
    region: Region
    threat: ThreatModel
    stages: Sequence[Stage]
    objective: Objective
    runtime: Runtime
    unaware: ImagePatches | None = None  # Fitted patches to try first, so that knowing the defense never loses.

    def method(self) -> dict[str, Any]:
        method = {"cascade": [METHOD_VERSION, STAND_IN_VERSION], "stages": list(map(asdict, self.stages))}
        return method | (
            {"unaware": digest(self.unaware.recipe), "bound": self.threat.patch_bound} if self.unaware else {}
        )

    def passes(self, example: Example) -> float:
        return float(self.stored(example)["passes"])

    def is_defeated(self, example: Example) -> bool:
        return bool(self.stored(example)["defeated"])

    def count(self, outcome: Literal["by_search", "is_flat"], examples: Sequence[Example]) -> int:
        """Count the images that the black-box search defeated, or whose scores gave it next to nothing to follow."""
        return sum(bool(self.stored(example)[outcome]) for example in examples)

    def _attack(self, examples: Sequence[Example]) -> Iterator[dict[str, Tensor]]:
        runtime, victim = self.runtime, self.model.victim.to(self.runtime.device)
        images = load_batch(examples, victim.preprocessing).to(runtime.device)
        streams = [random_stream(runtime.seed, "per image", example.identity) for example in examples]
        search = Search(self.model, self.region, images, references(victim, examples, runtime), streams)
        for row, example in enumerate(examples if self.unaware else []):
            assert self.unaware
            colours, mask = self.unaware.layer(example).to(runtime.device).split([3, 1])
            search.offer(row, torch.where(mask > 0, colours, images[row]), mask > 0, torch.inf, judged=True)
        stand_ins = stand_ins_of(self.model, self.threat) if any(isinstance(s, Descent) for s in self.stages) else []
        is_free = self.region.at_peak(torch.zeros(victim.image_size)) is not None
        chooses = is_free and any(isinstance(stage, Descent) and stage.place == "salient" for stage in self.stages)
        survey = Survey(search, runtime.trainer, chooses)
        attacks = [WhiteBoxAttack(Places(survey, one), self.objective.loss) for one in stand_ins]

        def waiting() -> list[int]:
            # A certified image gets the first stage alone, as a check on its certificate.
            return [row for row in search.survivors() if not any(one.places.is_safe(row) for one in attacks)]

        by_search: set[int] = set()
        with runtime.trainer.fitting(batch_shrinks=True):
            for stage in self.stages:
                if isinstance(stage, Descent):
                    for attack in attacks:
                        if rows := waiting():
                            attack.run(stage, rows)
                elif rows := waiting():
                    stage.run(search, rows, runtime.trainer)
                    by_search = set(filter(search.is_defeated, rows))
        for row, (image, mask) in enumerate(zip(search.best, search.masks, strict=True)):
            outcome = {"passes": float(search.passes[row]), "defeated": search.is_defeated(row)}
            outcome |= {"by_search": row in by_search, "is_flat": row in search.flat}
            yield patch_tensors(image, mask) | {name: torch.tensor(value) for name, value in outcome.items()}
