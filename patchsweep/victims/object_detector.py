"""A victim whose outputs are box proposals."""

import copy
from abc import abstractmethod
from itertools import islice
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image

from patchsweep.errors import InputError
from patchsweep.runtime.devices import to_device_of
from patchsweep.runtime.hashing import digest
from patchsweep.schema import Schema
from patchsweep.tasks import DETECTION
from patchsweep.tasks.base import Task
from patchsweep.tasks.objectness import Proposals
from patchsweep.transforms.boxes import non_max_suppression
from patchsweep.victims.base import Victim, VictimSource
from patchsweep.victims.classes import Classes
from patchsweep.victims.preprocessing import Preprocessing

MOST_BOXES = 100
# For an average precision, the best so many scores above this threshold go into the suppression.
RANKING_CONFIDENCE, MOST_RANKED = 0.001, 3000


class BoxThresholds(Schema):
    """How proposals become boxes."""

    confidence: Annotated[float, Field(gt=0, lt=1)]
    nms_iou: Annotated[float, Field(gt=0, le=1)]


class ObjectDetector(Victim):
    task, usual_layer = DETECTION, "second spatial layer"
    ranks_all_classes = False

    def __init__(
        self,
        name: str,
        model: nn.Module,
        preprocessing: Preprocessing,
        classes: Classes,
        thresholds: BoxThresholds,
        *,
        source: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(name, model, preprocessing, classes, source=source)
        self.thresholds = BoxThresholds(confidence=thresholds.confidence, nms_iou=thresholds.nms_iou)
        self.fingerprint = digest(self.fingerprint, self.thresholds.model_dump())

    def check_outputs(self, outputs: object) -> tuple[Tensor, ...]:
        parts = outputs if isinstance(outputs, tuple) and all(isinstance(part, Tensor) for part in outputs) else ()
        is_shaped = [part.ndim for part in parts] in ([3, 3], [3, 3, 2]) and parts[0].shape[2] == 4
        if not (is_shaped and len({part.shape[:2] for part in parts}) == 1):
            raise InputError(
                "A detector must return a tuple of (N, A, 4) boxes and (N, A, classes) scores, before any threshold. "
                "Wrap it in a module that does."
            )
        if any(part.min() < 0 or part.max() > 1 for part in parts[1:]):
            raise InputError("The detector's scores leave [0, 1]. Return probabilities, not logits.")
        return parts

    def forward(self, images: Tensor, *, unprepared: bool = False) -> Proposals:
        corners, scores, *objectness = super().forward(images, unprepared=unprepared)
        return Proposals(corners, scores, objectness[0] if objectness else scores.amax(dim=2))

    def at_any_size(self, images: Tensor) -> Proposals:
        proposals, (height, width) = super().at_any_size(images), self.image_size
        factors = to_device_of([images.shape[3] / width, images.shape[2] / height] * 2, proposals.corners)
        return proposals._replace(corners=proposals.corners * factors)

    def decode(self, outputs: Proposals) -> list[Tensor]:
        """Each proposal stands for its best class. Boxes are cut to the image, and those under a pixel are dropped."""
        corners = clip_boxes_to_image(outputs.corners, self.image_size)
        if self.ranks_all_classes:
            scores, places = outputs.scores.flatten(1).topk(min(MOST_RANKED, outputs.scores[0].numel()))
            classes = places % (count := outputs.scores.shape[2])
            corners = corners.take_along_dim(places[..., None] // count, dim=1)
        else:
            scores, classes = outputs.scores.max(dim=2)
        chosen = (scores > self.thresholds.confidence) & (corners[..., 2:] - corners[..., :2] >= 1).all(dim=2)
        rows = torch.cat([corners, scores[..., None], classes[..., None]], dim=2).cpu()
        return [
            non_max_suppression(r[c], self.thresholds.nms_iou)[:MOST_BOXES]
            for r, c in zip(rows, chosen.cpu(), strict=True)
        ]

    def for_ranking(self) -> Self:
        """Return the same network as benchmarks run it: with a low threshold, and each class of each proposal."""
        other = copy.copy(self)
        other.thresholds = BoxThresholds(confidence=RANKING_CONFIDENCE, nms_iou=self.thresholds.nms_iou)
        other.ranks_all_classes, other.fingerprint = True, digest(self.fingerprint, "ranking")
        return other

    def record(self) -> dict[str, Any]:
        return super().record() | {"decision": self.thresholds.model_dump()}

    def early_layer(self) -> str | None:
        """Return the second layer that spans several cells, with the normalisation and activation of its block.

        That is the first max-pool of YOLOv2 and of a ResNet, and it exists in networks that have none.
        """
        layers = dict(self.original.named_modules())
        spatial = [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d | nn.MaxPool2d)]
        for name in islice((name for name in spatial if layers[name].kernel_size not in (1, (1, 1))), 1, 2):
            block = name.rpartition(".")[0]
            is_alone = [other for other in spatial if other.startswith(f"{block}.")] == [name]
            return block if is_alone and isinstance(layers[block], nn.Sequential) else name
        return None

    def class_count(self) -> int:
        return self.outputs(self.probe()).scores.shape[2]

    def response(self) -> Tensor:
        proposals = self.outputs(self.probe())
        sizes = clip_boxes_to_image(proposals.corners, self.image_size)[0].mean(dim=0) / max(self.image_size)
        return torch.cat([sizes, proposals.objectness.mean(dim=1), proposals.scores[0].amax(dim=0)]).cpu()


class DetectorSource(VictimSource, BoxThresholds):
    """The `victim` group's object detectors."""

    task: ClassVar[Task] = DETECTION
    # In bfloat16 a sure score rounds to 1, and loses its gradient. True for a model that scores in float32.
    takes_bfloat16: ClassVar[bool] = False

    letterbox: bool | None = None

    @abstractmethod
    def load(self) -> ObjectDetector: ...
