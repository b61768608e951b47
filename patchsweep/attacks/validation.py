"""Judging universal patches during a fit: by the real model, on images that are no test images, with fixed draws."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from statistics import fmean
from typing import Any

from torch import Tensor

from patchsweep.attacks.bank import PatchSpec
from patchsweep.attacks.base import Perturbation
from patchsweep.attacks.stand_in import Model, is_defended
from patchsweep.attacks.universal import UniversalPatch, placed
from patchsweep.data.example import Example
from patchsweep.data.results import Request, compute_missing
from patchsweep.runtime.chunks import ChunkedTable
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.patch import Patch
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.clean import clean_predictions, references, with_references

# The patched images that judge a patch: without a defense, behind one, and behind a costly one.
TRIALS, DEFENDED_TRIALS, COSTLY_TRIALS = 256, 128, 32
# Training images make up a shortfall. Success on them levels off later, so a fit errs towards going on.
FEWEST_IMAGES = 64
# The report says so when the validation images are fewer than this.
FEW_IMAGES = 16


@dataclass(frozen=True)
class Validation:
    model: Model
    threat: ThreatModel
    validation: Sequence[Example]
    train: Sequence[Example]
    runtime: Runtime
    companions: Sequence[Model] = ()  # Further models that the patch is trained on.

    def success(self, patch: Patch, spec: PatchSpec) -> tuple[float, int]:
        """Return the patch's mean success rate over the models, and the number of patched images behind it."""
        results = [self._success(patch, spec)]
        for other in self.companions:
            target = None if spec.target is None else other.victim.classes.match(self.model.victim.classes, spec.target)
            parts = ([e.kept_if_sized(other.victim.image_size) for e in part] for part in (self.validation, self.train))
            results.append(
                Validation(other, self.threat, next(parts), next(parts), self.runtime)._success(
                    patch, replace(spec, target=target)
                )
            )
        return fmean(rate for rate, _ in results), sum(trials for _, trials in results)

    def _success(self, patch: Patch, spec: PatchSpec) -> tuple[float, int]:
        model, victim, runtime = self.model, self.model.victim, self.runtime
        trials = COSTLY_TRIALS if model.is_costly else DEFENDED_TRIALS if is_defended(model) else TRIALS
        examples = self._suitable(self.validation, spec.target, trials)
        examples += self._suitable(self.train, spec.target, max(0, min(trials, FEWEST_IMAGES) - len(examples)))
        if not examples:
            return 0, 0
        low, high = zip(spec.support.rotation, spec.support.scale, strict=True)
        has_one_placement = victim.task.places_on_objects and low == high
        requests = []
        for repeat in range(1 if has_one_placement else min(math.ceil(trials / len(examples)), 8)):
            [one] = placed(
                [UniversalPatch(spec.target, patch)], victim, self.threat, examples, replace(runtime, seed=-1 - repeat)
            )
            recipe = {"validation": model.fingerprint, "attack": one.recipe, "target": spec.target}
            table = ChunkedTable(runtime.store, recipe | asdict(spec.support))
            requests.append(Request(table, [one.keys[e] for e in examples], {"": partial(self._defeats, one, spec)}))
        compute_missing(requests, examples, victim.preprocessing, runtime, "Validating")
        wins = list(chain.from_iterable(request.read()["success"].to_pylist() for request in requests))
        return sum(wins) / len(wins), len(wins)

    def _suitable(self, examples: Sequence[Example], target: int | None, most: int) -> list[Example]:
        """Return the first images on which the patch has something to change."""
        victim, task, threat = self.model.victim, self.model.victim.task, self.threat
        suitable = (
            example
            for example, reference in with_references(victim, examples, self.runtime)
            if task.can_patch(reference, target, threat)
            for clean in clean_predictions(victim, [example], self.runtime)
            if not task.is_defeated(clean, task.truth(reference, target, threat), target)
        )
        return list(islice(suitable, most))

    def _defeats(self, patch: Perturbation, spec: PatchSpec, batch: list[Example], images: Tensor) -> dict[str, Any]:
        victim, device = self.model.victim, self.runtime.device
        truths = [victim.task.truth(one, patch.target, self.threat) for one in references(victim, batch, self.runtime)]
        victim.to(device)
        predictions = self.model.predict(patch.apply(batch, images.to(device), (), spec.support)[0])
        pairs = zip(predictions, truths, strict=True)
        return {"success": [victim.task.is_defeated(one, truth, patch.target) for one, truth in pairs]}
