"""ObjectSeeker (Xiang et al., 2023): detect on each side of many lines, and add the boxes that only then appear."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torchvision.ops import box_area

from patchsweep.attacks.stand_in import StandIn
from patchsweep.defenses.base import Candidates, DefendedModel, Defense, DefenseState
from patchsweep.transforms.boxes import CLASS, CORNERS, SCORE
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.object_detector import ObjectDetector

CLUSTERING_IOA = 0.9


class ObjectSeeker(Defense):
    tasks = ("detection",)
    hyperparameter = "margin"

    margin: Candidates[Annotated[float, Field(ge=0, lt=1)]]
    lines: Annotated[int, Field(ge=0, le=100)]
    fragment_ioa: Annotated[float, Field(gt=0, le=1)]

    def wrap(self, victim: Victim, state: DefenseState) -> ObjectSeekerModel:
        return ObjectSeekerModel(self, victim, state)


def halves(image_size: Sequence[int], lines: int) -> Iterator[tuple[slice, slice]]:
    """Return the rows and the columns that each masked copy loses."""
    for axis, length in enumerate(image_size):
        for line in range(step := math.ceil(length / (lines + 1)), length, step):
            for side in (slice(line), slice(line, None)):
                yield (slice(None), side) if axis else (side, slice(None))


def ioa(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the (n, m) intersections over area: the share of each box that lies in each of the others."""
    low, high = torch.maximum(boxes[:, None, :2], others[:, :2]), torch.minimum(boxes[:, None, 2:4], others[:, 2:4])
    return (high - low).clamp(min=0).prod(dim=2) / box_area(boxes[:, CORNERS])[:, None]


def with_new_boxes(base: Tensor, masked: Tensor, fragment_ioa: float) -> Tensor:
    """Return the base boxes, and a box around each cluster of masked boxes that are no fragments of them."""
    new = masked[~(ioa(masked, base) >= fragment_ioa).any(dim=1)]
    count, labels = connected_components((ioa(new, new) >= CLUSTERING_IOA).numpy(), directed=False)
    clusters = (new[labels == label] for label in range(count))
    enclosing = [
        torch.cat([boxes[:, :2].amin(dim=0), boxes[:, 2:CLASS].amax(dim=0), boxes[0, CLASS:]])[None]
        for boxes in clusters
    ]
    return torch.cat([base, *enclosing])


class ObjectSeekerModel(DefendedModel):
    victim: ObjectDetector

    @property
    def is_costly(self) -> bool:
        return True

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        """An object has to stay hidden in the whole image and in every masked copy, so each step draws one of them."""
        masks = list(halves(self.victim.image_size, self.defense.lines))
        masks += [(slice(0), slice(0))] * max(1, len(masks) // 2)

        def differentiable(images: Tensor) -> Any:
            drawn = torch.randint(len(masks), (len(images),)).tolist()
            return self.victim(torch.stack([_blackened(one, *masks[n]) for one, n in zip(images, drawn, strict=True)]))

        return [StandIn("sampled masks", differentiable, draws=2)]

    def predict_at(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        [base] = self.victim.predict(image[None])
        copies = (_blackened(image, *half) for half in halves(self.victim.image_size, self.defense.lines))
        masked = torch.cat([base[:0], *self.victim.predict_each(copies)])
        usual = self.victim.thresholds.confidence
        confident = (masked[masked[:, SCORE] > usual + margin * (1 - usual)] for margin in values)
        return [with_new_boxes(base, boxes, self.defense.fragment_ioa) for boxes in confident]


def _blackened(image: Tensor, rows: slice, columns: slice) -> Tensor:
    copy = image.clone()
    copy[:, rows, columns] = 0
    return copy
