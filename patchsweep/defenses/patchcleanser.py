"""PatchCleanser (Xiang et al., 2022): two rounds of masking, which can prove that no patch changes a label."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, combinations, product
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import Candidates, DefendedModel, Defense, DefenseState, PatchSize, patch_side
from patchsweep.errors import InputError
from patchsweep.runtime.settings import Runtime
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

# The first row or column and the one after the last, for each axis.
Mask = tuple[tuple[int, int], tuple[int, int]]
# The labels of one image, each under one or two masks.
Classify = Callable[[Sequence[tuple[Mask, ...]]], list[int]]


class PatchCleanser(Defense):
    tasks = ("classification",)
    hyperparameter = "masks"

    masks: Candidates[Annotated[int, Field(ge=2, le=12)]]
    patch_size: PatchSize
    certify: bool

    def check(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> None:
        if (side := patch_side(self.patch_size, victim, threat)) >= min(victim.image_size):
            raise InputError(f"A mask for patches of {side} px would span the image. Lower defense.patch_size.")

    def learn(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> DefenseState:
        return DefenseState(facts={"bound": patch_side(self.patch_size, victim, threat)})

    def wrap(self, victim: Victim, state: DefenseState) -> PatchCleanserModel:
        return PatchCleanserModel(self, victim, state)


def covering_masks(image_size: Sequence[int], patch: int, per_axis: int) -> list[Mask]:
    """Return at most per_axis² masks, such that any square patch of that side lies wholly in one."""

    def spans(length: int) -> list[tuple[int, int]]:
        stride = math.ceil((length - patch + 1) / per_axis)
        side = min(patch + stride - 1, length)
        return [(start, start + side) for start in dict.fromkeys([*range(0, length - side + 1, stride), length - side])]

    return list(product(spans(image_size[0]), spans(image_size[1])))


def double_masking(classify: Classify, masks: Sequence[Mask], together: int) -> int:
    """Return the label of the first dissenting mask that every second mask confirms, or the majority's."""
    labels = dict(zip(masks, classify([(mask,) for mask in masks]), strict=True))
    [(majority, _)] = Counter(sorted(labels.values())).most_common(1)
    for mask, label in labels.items():
        # Masks that gave a third label are the likeliest to refute this one, so they go first.
        others = sorted((other for other in masks if other != mask), key=lambda m: labels[m] in (majority, label))
        if label != majority and not any(_others(label, classify, [(mask, other) for other in others], together)):
            return label
    return majority


def is_certified(classify: Classify, masks: Sequence[Mask], together: int) -> bool:
    """Say whether every mask and every pair of masks gives one label."""
    return not any(dissenting(classify, masks, together, classify([(masks[0],)])[0]))


def dissenting(classify: Classify, masks: Sequence[Mask], together: int, label: int) -> Iterator[tuple[Mask, ...]]:
    """Yield each mask or pair of masks that gives another label."""
    # Two masks near the centre hide the most of a typical object, so those pairs fail soonest.
    middle = [(first[0] + last[1]) / 2 for first, last in zip(masks[0], masks[-1], strict=True)]
    away = {mask: math.dist([sum(span) / 2 for span in mask], middle) for mask in masks}
    pairs = sorted(combinations(masks, 2), key=lambda pair: away[pair[0]] + away[pair[1]])
    return _others(label, classify, [*((mask,) for mask in masks), *pairs], together)


def _others(
    label: int, classify: Classify, maskings: Sequence[tuple[Mask, ...]], together: int
) -> Iterator[tuple[Mask, ...]]:
    batches = (maskings[start : start + together] for start in range(0, len(maskings), together))
    pairs = (pair for batch in batches for pair in zip(batch, classify(batch), strict=True))
    return (masking for masking, given in pairs if given != label)


class PatchCleanserModel(DefendedModel):
    @property
    def bound(self) -> int:
        return self.state.facts["bound"]

    def predict_at(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        classify, together = self._classifier(image), self.victim.copies_per_batch
        return [torch.tensor(double_masking(classify, self._masks(value), together)) for value in values]

    def can_certify(self, threat: ThreatModel) -> bool:
        # Patches that lie apart carry no guarantee, and a figure beside them would read as one.
        return self.defense.certify and threat.scenario in ("single", "triangle")

    def certify(self, images: Tensor) -> Tensor:
        masks, together = self._masks(self.value), self.victim.copies_per_batch
        return torch.tensor([is_certified(self._classifier(image), masks, together) for image in images])

    @property
    def is_costly(self) -> bool:
        return True

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        """A patch has to win the vote of the masks that miss it, so each step draws one mask."""
        masks = self._masks(self.value)

        def differentiable(images: Tensor) -> Any:
            drawn = torch.randint(len(masks), (len(images),)).tolist()
            return self.victim(
                torch.stack([self._masked(one, [masks[n]]) for one, n in zip(images, drawn, strict=True)])
            )

        is_covered = threat.scenario in ("single", "triangle") and threat.patch_bound <= self.bound
        return [StandIn("sampled masks", differentiable, weak_places=self._weak_places if is_covered else None)]

    def _weak_places(self, image: Tensor) -> Iterator[Tensor]:
        """The mask that covers the patch restores the label, unless it errs alone or with some second mask."""
        label, seen = int(self.victim.predict(image[None])[0]), set[Mask]()
        maskings = dissenting(self._classifier(image), self._masks(self.value), self.victim.copies_per_batch, label)
        for rows, columns in chain.from_iterable(maskings):
            if (rows, columns) not in seen:
                seen.add((rows, columns))
                place = torch.zeros(image.shape[1:], dtype=torch.bool)
                place[slice(*rows), slice(*columns)] = True
                yield place

    def _masks(self, per_axis: float) -> list[Mask]:
        return covering_masks(self.victim.image_size, self.bound, int(per_axis))

    def _classifier(self, image: Tensor) -> Classify:
        known: dict[frozenset[Mask], int] = {}

        def classify(maskings: Sequence[tuple[Mask, ...]]) -> list[int]:
            keys = [frozenset(masks) for masks in maskings]
            new = [key for key in dict.fromkeys(keys) if key not in known]
            labels = self.victim.predict_each(self._masked(image, masks) for masks in new)
            known.update(zip(new, map(int, labels), strict=True))
            return [known[key] for key in keys]

        return classify

    def _masked(self, image: Tensor, masks: Iterable[Mask]) -> Tensor:
        masked = image.clone()
        for rows, columns in masks:
            masked[:, slice(*rows), slice(*columns)] = self.victim.mean
        return masked

    def describe(self) -> dict[str, Any]:
        facts = super().describe()
        summary = f"{facts['summary']} Its masks cover one patch of up to {self.bound} px."
        return facts | {"summary": summary, "patch_bound": self.bound}

    def warnings(self, threat: ThreatModel) -> list[str]:
        if not self.can_certify(threat) or self.bound >= threat.patch_bound:
            return []
        return [
            f"The certificate holds for patches of up to {self.bound} px, "
            f"so it says nothing of this attack's, which are taken to reach {threat.patch_bound} px."
        ]
