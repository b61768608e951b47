"""Themis (Han et al., 2024), for single images: occlude each dense window of salient cells, and heed the dissenter."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import Candidates, DefendedModel, Defense, DefenseState, PatchSize, patch_side
from patchsweep.runtime.settings import Runtime
from patchsweep.tasks import DETECTION
from patchsweep.transforms.boxes import MATCHING_IOU, has_match, non_max_suppression
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.features import feature_extractor
from patchsweep.victims.layers import FeatureEditor

MOST_OVERLAP = 0.3
# The width of the stand-in's soft threshold, over the map's maximum, and how far under θ it keeps each window.
SOFTNESS, SAFE_MARGIN = 0.03, 0.2
# The top row and the left column, in cells.
Window = tuple[int, int]


class Themis(Defense):
    hyperparameter = "beta"

    beta: Candidates[Annotated[float, Field(gt=0, le=1)]]
    theta: Annotated[float, Field(ge=0, lt=1)]
    patch_size: PatchSize
    area_factor: Annotated[float, Field(gt=0, le=1)]
    layer: str | None
    occlude: Literal["features", "input"]

    def check(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> None:
        patch_side(self.patch_size, victim, threat)
        feature_extractor(victim, self.layer)

    def learn(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> DefenseState:
        bound = math.sqrt(self.area_factor) * patch_side(self.patch_size, victim, threat)
        return DefenseState(facts={"bound": bound, "layer": feature_extractor(victim, self.layer).layer})

    def wrap(self, victim: Victim, state: DefenseState) -> ThemisModel:
        return ThemisModel(self, victim, state)


def dense_windows(feature_map: Tensor, side: int, beta: float, theta: float) -> list[Window]:
    """Return the windows in which more than θ of the cells reach β times a positive maximum."""
    important = (feature_map >= beta * feature_map.max()) & (feature_map > 0)
    sums = functional.pad(important.cumsum(dim=0).cumsum(dim=1), (1, 0, 1, 0))
    counts = sums[side:, side:] - sums[side:, :-side] - sums[:-side, side:] + sums[:-side, :-side]
    return [(row, column) for row, column in (counts.double() > theta * side**2).nonzero().tolist()]


def merged(windows: Sequence[Window], side: int) -> list[Window]:
    """Replace overlapping pairs by their midpoint, which joins the queue's end, so a group ends near its centre."""

    def overlaps(first: Window, second: Window) -> bool:
        rows, columns = side - abs(first[0] - second[0]), side - abs(first[1] - second[1])
        return rows > 0 and rows * columns > MOST_OVERLAP * side**2

    waiting, alone = deque(windows), deque[Window]()
    while waiting:
        window = waiting.popleft()
        partner = next((other for other in chain(alone, waiting) if overlaps(window, other)), None)
        if partner is None:
            alone.append(window)
        else:
            (alone if partner in alone else waiting).remove(partner)
            waiting.append((round((window[0] + partner[0]) / 2), round((window[1] + partner[1]) / 2)))
    return list(alone)


def voted(labels: Sequence[int], own: int) -> int:
    """Return the one label that occurs once, or else the commonest. A tie goes against the victim's `own`."""
    counts = Counter(labels)
    lone = [label for label, count in counts.items() if count == 1]
    return lone[0] if len(lone) == 1 else max(counts, key=lambda label: (counts[label], label != own), default=own)


class ThemisModel(DefendedModel):
    def __init__(self, defense: Themis, victim: Victim, state: DefenseState) -> None:
        super().__init__(defense, victim, state)
        self.bound = state.facts["bound"]
        self.extractor = feature_extractor(victim, state.facts.get("layer", defense.layer))
        self.editor = FeatureEditor(victim, [self.extractor.module_name], "defense.layer")
        stride = round(self.victim.image_size[0] / self.extractor.size[0])
        self.side = min(max(1, int(self.bound // stride)), *self.extractor.size)

    def predict_at(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        [own], [feature_map] = self.extractor(image[None])
        chosen = [merged(dense_windows(feature_map, self.side, b, self.defense.theta), self.side) for b in values]
        distinct = list(dict.fromkeys(chain(*chosen)))
        occluded = dict(zip(distinct, self._occluded(image, distinct), strict=True))
        return [self._combined(own, [occluded[window] for window in windows]) for windows in chosen]

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        return [StandIn("sparse features", self.victim, self._penalty)]

    def _penalty(self, attacked: Tensor, clean: Tensor) -> Tensor:
        """Measure the densest window. One high peak also makes the other cells unimportant."""
        maps = self.extractor.tracked_maps(attacked)[:, None]
        relative = maps / maps.amax(dim=(2, 3), keepdim=True).clamp(min=1e-12)
        density = ((relative - self.value) / SOFTNESS).sigmoid()
        for shape in ((self.side, 1), (1, self.side)):
            density = functional.avg_pool2d(density, shape, 1)
        return (density.amax(dim=(1, 2, 3)) - self.defense.theta + SAFE_MARGIN).relu() / SAFE_MARGIN

    def _occluded(self, image: Tensor, windows: Sequence[Window]) -> list[Tensor]:
        predictions: list[Tensor] = []
        for start in range(0, len(windows), step := self.victim.copies_per_batch):
            batch = windows[start : start + step]
            visible = image.new_ones(len(batch), 1, *self.extractor.size)
            for cells, (row, column) in zip(visible, batch, strict=True):
                cells[:, row : row + self.side, column : column + self.side] = 0
            if self.defense.occlude == "input":
                hidden = torch.stack([self.extractor.receptive_field(cells[0].cpu() == 0) for cells in visible]).to(
                    image.device
                )
                predictions.extend(self.victim.predict(torch.where(hidden[:, None], self.victim.mean, image)))
            else:
                predictions.extend(self.editor.predict(image.expand(len(batch), -1, -1, -1), partial(_times, visible)))
        return predictions

    def _combined(self, own: Tensor, occluded: Sequence[Tensor]) -> Tensor:
        if self.victim.task is not DETECTION:  # The paper votes on labels, and pools boxes.
            return torch.tensor(voted([int(label) for label in occluded], int(own)))
        found = torch.cat([own[:0], *occluded])
        return torch.cat([own, non_max_suppression(found[~has_match(found, own)], MATCHING_IOU, class_blind=True)])

    def describe(self) -> dict[str, Any]:
        facts = super().describe()
        summary = f"{facts['summary']} It expects patches of up to {self.bound:.0f} px."
        return facts | {"summary": summary, "patch_bound": round(self.bound)}


def _times(factor: Tensor, _position: int, features: Tensor) -> Tensor:
    return features * factor
