"""Object detection: a prediction is an image's boxes, and patches lie on the boxes that they should hide."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import ImageDraw
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from patchsweep.errors import InputError, some_of
from patchsweep.metrics.annotated import annotated_metrics
from patchsweep.metrics.records import BOXES
from patchsweep.metrics.summary import box_metrics
from patchsweep.runtime import layout
from patchsweep.tasks.base import Predictions, Region, SearchLoss, Size, Task
from patchsweep.tasks.objectness import Proposals, objectness_loss, score_loss
from patchsweep.transforms.boxes import CLASS, FIELDS, as_boxes, has_match
from patchsweep.transforms.on_boxes import boxes_to_patch, cut_for, lay_out
from patchsweep.transforms.patch import to_bytes
from patchsweep.transforms.placement import DRAWS_PER_PLACEMENT, Placements, place
from patchsweep.transforms.ranges import Shape, Support
from patchsweep.transforms.scenarios import Scenario
from patchsweep.transforms.threat import ThreatModel

# Bright, to stand out on photographs. Classes take them in turn.
COLOURS = ("#00E5FF", "#FFEA00", "#76FF03", "#FF9100", "#F48FB1", "#B388FF", "#FFFFFF")


@dataclass(frozen=True)
class BoxRegion(Region):
    """Patches on the boxes of class `target`, or of any class for None."""

    scenario: Scenario
    support: Support
    target: int | None

    def truth(self, clean: Predictions, device: str = "cpu") -> list[Tensor]:
        # Boxes stay on the host, which lays the patches out.
        return [boxes_to_patch(boxes, self.target, self.scenario) for boxes in clean]

    def mask(self, clean: Tensor, image_size: Size, random: np.random.Generator) -> Tensor:
        drawn = place(torch.from_numpy(random.random((1, DRAWS_PER_PLACEMENT))), self.support, "square", image_size)
        pieces = lay_out(self.truth([clean]), drawn.angle, drawn.scale, self.scenario, "square", image_size)
        white = cut_for(self.scenario, torch.ones(4, min(image_size), min(image_size)))
        cover = pieces.pasted(torch.zeros(1, 3, *image_size), white)
        # These are the pixels that are mostly covered, or for a patch under a pixel the one that is covered most.
        return cover[0, 0] >= cover.max().clamp(1e-12, 1 / 2)

    def describe(self) -> str:
        return "Each attack is fixed to its image and placed as transform says, so the test grid does not apply."


class Detection(Task):
    name, default_target, aim, scale_unit = "detection", "person", "hiding", "box diagonal"
    places_on_objects, prediction_type = True, BOXES
    column_suffix = "boxes"
    attack_advice = "is for classifiers. Choose hiding, worst_case, per_image, black_box, adaptive, file or folder."
    defense_advice = "is for classifiers. On a detector, the certifiable one is objectseeker."

    def check_threat(self, threat: ThreatModel, supports: Collection[Support], shape: Shape | None) -> None:
        if any(support.location != "random" for support in supports):
            raise InputError("On a detector the boxes give the patches' places. Leave out location and test.location.")
        if shape == "circle" and threat.scenario == "triangle":
            raise InputError("scenario=triangle cuts a square patch in half. Set attack.shape=square.")

    def check_fit(self, support: Support, shape: Shape, scale_key: str) -> None:
        """Any scale fits, since a patch that would stick out is moved into the image."""

    def collate(self, predictions: Sequence[Tensor]) -> list[Tensor]:
        return list(predictions)

    def to_plain(self, prediction: Tensor) -> list[dict[str, float]]:
        return [dict(zip(FIELDS, (*numbers, int(index)), strict=True)) for *numbers, index in prediction.tolist()]

    def from_plain(self, value: Sequence[dict[str, float]]) -> Tensor:
        return as_boxes([list(box.values()) for box in value])

    def outcomes(self, predictions: pa.Array, clean: pa.Array) -> pa.Array:
        """Count the clean boxes that each prediction matches."""

        def matched(boxes: pa.Scalar, own: pa.Scalar) -> int:
            return int(has_match(self.from_plain(own.as_py()), self.from_plain(boxes.as_py())).sum())

        pairs = zip(predictions, clean, strict=True)
        return pa.array([matched(boxes, own) if boxes.is_valid else None for boxes, own in pairs], pa.int32())

    def score(self, outcome: pa.Array, clean: pa.Array, label: pa.Array, target: int | None) -> tuple[Any, Any]:
        return pc.greater(clean, 0), pc.not_equal(outcome, clean)

    def columns(
        self, predictions: dict[str, pa.Array], labels: pa.Array, objects: Sequence[Tensor | None]
    ) -> dict[str, Any]:
        # Where it is not known which objects have patches, all of them count.
        pairs = zip(objects, predictions["clean_prediction"], strict=True)
        patched = [self.from_plain(clean.as_py()) if own is None else own for own, clean in pairs]

        def found(column: str) -> list[int | None]:
            rows = zip(patched, predictions[column].to_pylist(), strict=True)
            return [None if boxes is None else int(has_match(own, self.from_plain(boxes)).sum()) for own, boxes in rows]

        right = found("prediction")
        answers = [0 if count is None else len(own) for own, count in zip(patched, right, strict=True)]

        def is_hidden(own: Tensor | None, clean: Any, boxes: Any) -> bool | None:
            """An annotated object that the victim misses unaided has not been hidden by a patch."""
            if own is None or not len(seen := own[has_match(own, self.from_plain(clean))]):
                return None
            return not has_match(seen, self.from_plain(boxes or [])).all()

        hidden = [
            *map(
                is_hidden,
                objects,
                *(predictions[n].to_pylist() for n in ("clean_prediction", "prediction")),
                strict=True,
            )
        ]
        counts = {
            "answers": answers,
            "right_answers": right,
            "undefended_right_answers": found("undefended_prediction"),
        }
        boxes = {name.replace("prediction", self.column_suffix): one for name, one in predictions.items()}
        return boxes | counts | {"hidden": hidden}

    def is_defeated(self, prediction: Tensor, truth: Tensor, target: int | None = None) -> bool:
        return not has_match(truth, prediction).any()

    def harm(self, prediction: Tensor, truth: Tensor) -> int:
        return int((~has_match(truth, prediction)).sum())

    def metrics(self, records: Path) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
        is_annotated = records.with_name(layout.ANNOTATIONS).exists()
        return [box_metrics(records), *([annotated_metrics(records.parent)] if is_annotated else [])]

    def objects(self, clean: Tensor, target: int | None, threat: ThreatModel) -> Tensor:
        return boxes_to_patch(clean, None if threat.any_class else target, threat.scenario)

    def paste(
        self, images: Tensor, patch: Tensor, drawn: Placements, shape: Shape, scenario: Scenario, objects: list[Any]
    ) -> tuple[Tensor, Placements]:
        pieces = lay_out(objects, drawn.angle, drawn.scale, scenario, shape, images.shape[2:])
        x, y = (field[pieces.ranks == 0] for field in pieces.placements[:2])
        return pieces.pasted(images, cut_for(scenario, patch)), drawn._replace(x=x, y=y)

    def patch_bound(self, threat: ThreatModel, image_size: Size, *, is_universal: bool) -> int:
        largest_box = math.hypot(*image_size) * (math.sqrt(2) if threat.scenario == "triangle" else 1)
        return min(math.ceil(threat.support.widest_side() * largest_box), min(image_size))

    def region(self, threat: ThreatModel, image_size: Size, side: int | None, target: int | None, key: str) -> Region:
        if side:
            raise InputError(f"On a detector, patches grow with their boxes, by transform.scale_min. Leave {key} out.")
        return BoxRegion(threat.scenario, threat.support, target)

    def untargeted_loss(self, outputs: Proposals, truth: Sequence[Tensor], image_size: Size) -> Tensor:
        return objectness_loss(outputs, truth, image_size)

    def search_loss(
        self, name: SearchLoss, outputs: Proposals, truth: Sequence[Tensor], clean: Proposals, image_size: Size
    ) -> Tensor:
        """A box has no rival classes to aim at, so the log-odds are its objectness's, and all else is its score's."""
        return (objectness_loss if name == "log_odds" else score_loss)(outputs, truth, image_size)

    def example_truth(self, images: Tensor) -> list[Tensor]:
        return [torch.tensor([[0.0, 0, images.shape[3], images.shape[2]]])] * len(images)

    def class_indices(self, prediction: Tensor) -> list[int]:
        return prediction[:, CLASS].long().tolist()

    def describe(self, prediction: Tensor, names: Sequence[str]) -> str:
        counts = Counter(names[index] for index in self.class_indices(prediction))
        return some_of((name if n == 1 else f"{name} × {n}" for name, n in counts.items()), 3) or "nothing"

    def draw(self, image: Tensor, prediction: Tensor, names: Sequence[str]) -> Tensor:
        picture = to_pil_image(to_bytes(image))
        pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 320))
        for left, top, right, bottom, score, index in reversed(prediction.tolist()):
            colour, label = COLOURS[int(index) % len(COLOURS)], f"{names[int(index)]} {score:.2f}"
            pen.rectangle((left, top, right, bottom), outline=colour, width=2 * unit)
            pen.rectangle(pen.textbbox((left + unit, top), label, font_size=11 * unit), fill=colour)
            pen.text((left + unit, top), label, fill="black", font_size=11 * unit)
        return pil_to_tensor(picture) / 255
