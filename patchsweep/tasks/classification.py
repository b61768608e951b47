"""Classification: the outputs are logits, a prediction is a class index, and a patch may lie anywhere."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.signal import correlate
from torch import Tensor
from torch.nn import functional

from patchsweep.errors import InputError
from patchsweep.tasks.base import Predictions, Region, SearchLoss, Size, Task
from patchsweep.transforms.placement import Placements
from patchsweep.transforms.ranges import Shape, Support
from patchsweep.transforms.render import render
from patchsweep.transforms.scenarios import (
    Scenario,
    check_fit,
    default_side,
    enclosing_side,
    mask_at,
    scenario_mask,
    single_shape,
)
from patchsweep.transforms.threat import ThreatModel


def miss_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """Return −log(1 − p) of each image's class, which falls to 0 as the class is left."""
    others = logits.scatter(1, classes[:, None], -torch.inf)
    return logits.logsumexp(dim=1) - others.logsumexp(dim=1)


@dataclass(frozen=True)
class RandomRegion(Region):
    """side² pixels at a random place."""

    scenario: Scenario
    side: int

    def truth(self, clean: Predictions, device: str = "cpu") -> Tensor:
        return torch.stack(list(clean)).to(device)

    def mask(self, clean: Tensor, image_size: Size, random: np.random.Generator) -> Tensor:
        return scenario_mask(self.scenario, self.side, image_size, random)

    def describe(self) -> str:
        return (
            f"Each attack is untargeted, has {self.side} × {self.side} px in all and is fixed to its image, so "
            "transform, location and the test grid do not apply."
        )

    def at_peak(self, heat: Tensor) -> Tensor | None:
        if (shape := single_shape(self.scenario, self.side)) is None:
            return None
        sums = torch.from_numpy(correlate(heat.double().numpy(), shape.double().numpy(), "valid", "fft"))
        return mask_at(shape, *divmod(int(sums.argmax()), sums.shape[1]), heat.shape)

    def moved(self, mask: Tensor, clean: Tensor, reach: float, random: np.random.Generator) -> Tensor:
        if (shape := single_shape(self.scenario, self.side)) is None:  # The pieces mirror each other.
            return self.mask(clean, (len(mask), mask.shape[1]), random)
        # Both shapes touch the last row and the first column of their square.
        pixels, size = mask.nonzero().numpy(), np.array(mask.shape)
        corner = np.array([pixels[:, 0].max() + 1 - len(shape), pixels[:, 1].min()])
        step = np.maximum(1, (reach * size).astype(int))
        top, left = (corner + random.integers(-step, step + 1)).clip(0, size - len(shape)).tolist()
        return mask_at(shape, top, left, mask.shape)


class Classification(Task):
    name, default_target, aim, scale_unit = "classification", "toaster", "target", "shorter image side"
    places_on_objects, prediction_type = False, pa.int32()
    column_suffix = "prediction"
    attack_advice = "needs a detector. Add victim=darknet or victim=detr."
    defense_advice = "is for detectors. On a classifier, the certifiable one is patchcleanser."

    def check_threat(self, threat: ThreatModel, supports: Collection[Support], shape: Shape | None) -> None:
        if threat.scenario == "multi_object" or threat.any_class:
            raise InputError("This scenario places patches on boxes. Add victim=darknet or victim=detr.")
        if shape and threat.scenario != "single":
            raise InputError(
                f"This attack makes single patches. For scenario={threat.scenario}, add attack=worst_case or per_image."
            )

    def check_fit(self, support: Support, shape: Shape, scale_key: str) -> None:
        support.check_fit(shape, scale_key)

    def collate(self, predictions: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(predictions))

    def to_plain(self, prediction: Tensor) -> int:
        return int(prediction)

    def from_plain(self, value: int) -> Tensor:
        return torch.tensor(int(value))

    def outcomes(self, predictions: pa.Array, clean: pa.Array) -> pa.Array:
        return predictions

    def score(self, outcome: pa.Array, clean: pa.Array, label: pa.Array, target: int | None) -> tuple[Any, Any]:
        if target is None:
            return pc.equal(clean, label).fill_null(True), pc.not_equal(outcome, clean)
        return pc.not_equal(clean, target), pc.equal(outcome, target)

    def columns(
        self, predictions: dict[str, pa.Array], labels: pa.Array, objects: Sequence[Tensor | None]
    ) -> dict[str, Any]:
        truth = pc.coalesce(labels, predictions["clean_prediction"])
        # An image that the victim gets wrong unaided is not attacked, and has no prediction.
        right = {
            f"{whose}right_answers": pc.equal(predictions[f"{whose}prediction"], truth) for whose in ("", "undefended_")
        }
        return {name: one.fill_null(False).cast(pa.int32()) for name, one in right.items()} | {
            "answers": [1] * len(truth)
        }

    def is_defeated(self, prediction: Tensor, truth: Tensor, target: int | None = None) -> bool:
        return int(prediction) != int(truth) if target is None else int(prediction) == target

    def margins(self, outputs: Tensor) -> Tensor:
        best, second = outputs.topk(2).values.unbind(1)
        return best - second

    def paste(
        self, images: Tensor, patch: Tensor, drawn: Placements, shape: Shape, scenario: Scenario, objects: list[Any]
    ) -> tuple[Tensor, Placements]:
        return render(images, patch[None], drawn), drawn

    def patch_bound(self, threat: ThreatModel, image_size: Size, *, is_universal: bool) -> int:
        if not is_universal:
            return enclosing_side(threat.scenario, default_side(image_size))
        # The soft edge can touch one more pixel at either end.
        return min(math.ceil(threat.support.widest_side() * min(image_size)) + 2, min(image_size))

    def region(self, threat: ThreatModel, image_size: Size, side: int | None, target: int | None, key: str) -> Region:
        region = RandomRegion(threat.scenario, side or default_side(image_size))
        check_fit(region.scenario, region.side, image_size, key)
        return region

    def untargeted_loss(self, outputs: Tensor, truth: Tensor, image_size: Size) -> Tensor:
        return -functional.cross_entropy(outputs.float(), truth, reduction="none")

    def search_loss(self, name: SearchLoss, outputs: Tensor, truth: Tensor, clean: Tensor, image_size: Size) -> Tensor:
        logits, classes = outputs.float(), truth[:, None]
        own, others = logits.gather(1, classes)[:, 0], logits.scatter(1, classes, -torch.inf)
        if name == "margin":
            return own - others.amax(dim=1)
        if name == "log_odds":
            return own - others.logsumexp(dim=1)
        rivals = clean.scatter(1, classes, -torch.inf).topk(min(name, logits.shape[1] - 1)).indices
        return own - logits.gather(1, rivals[:, -1:])[:, 0]

    def example_truth(self, images: Tensor) -> Tensor:
        return images.new_zeros(len(images), dtype=torch.long)

    def class_indices(self, prediction: Tensor) -> list[int]:
        return [int(prediction)]

    def describe(self, prediction: Tensor, names: Sequence[str]) -> str:
        return names[int(prediction)]
