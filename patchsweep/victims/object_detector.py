"""Object detection: the outputs are proposals, and an answer is an image's boxes."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image

from patchsweep.data.example import Example, batches
from patchsweep.errors import InputError, some_of
from patchsweep.geometry.boxes import CLASS, as_boxes, kept, suppressed
from patchsweep.hashing import digest
from patchsweep.schema import Schema
from patchsweep.victims.base import Victim, VictimSource
from patchsweep.victims.classes import Classes
from patchsweep.victims.preprocessing import Preprocessing

MOST_BOXES = 100


class Proposals(NamedTuple):
    """What a detector's model returns, before any threshold or suppression."""

    corners: Tensor  # (N, A, 4): left, top, right and bottom in pixels.
    scores: Tensor  # (N, A, classes), in [0, 1].
    objectness: Tensor  # (N, A), in [0, 1].


class Decision(Schema):
    """How proposals become boxes."""

    confidence: Annotated[float, Field(gt=0, lt=1)]
    nms_iou: Annotated[float, Field(gt=0, le=1)]


class ObjectDetector(Victim):
    finds_boxes, usual_target = True, "person"

    def __init__(
        self,
        name: str,
        model: nn.Module,
        preprocessing: Preprocessing,
        classes: Classes,
        decision: Decision,
        *,
        source: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(name, model, preprocessing, classes, source=source)
        self.decision = Decision(confidence=decision.confidence, nms_iou=decision.nms_iou)
        self.fingerprint = digest(self.fingerprint, self.decision.model_dump())
        self._clean: dict[str, list] = {}

    def check_outputs(self, outputs: object) -> None:
        parts = outputs if isinstance(outputs, tuple) and all(isinstance(part, Tensor) for part in outputs) else ()
        is_shaped = [part.ndim for part in parts] in ([3, 3], [3, 3, 2]) and parts[0].shape[2] == 4
        if not (is_shaped and len({part.shape[:2] for part in parts}) == 1):
            raise InputError(
                "A detector must return a tuple of (N, A, 4) boxes and (N, A, classes) scores, before any threshold. "
                "Wrap it in a module that does."
            )
        if any(part.min() < 0 or part.max() > 1 for part in parts[1:]):
            raise InputError("The detector's scores leave [0, 1]. Return probabilities, not logits.")

    def forward(self, images: Tensor, *, unprepared: bool = False) -> Proposals:
        corners, scores, *objectness = super().forward(images, unprepared=unprepared)
        return Proposals(corners, scores, objectness[0] if objectness else scores.amax(dim=2))

    def decide(self, outputs: Proposals) -> list[Tensor]:
        """Each proposal stands for its best class. Boxes are cut to the image, and those under a pixel are dropped."""
        corners = clip_boxes_to_image(outputs.corners, self.image_size)
        scores, classes = outputs.scores.max(dim=2)
        chosen = (scores > self.decision.confidence) & (corners[..., 2:] - corners[..., :2] >= 1).all(dim=2)
        rows = torch.cat([corners, scores[..., None], classes[..., None]], dim=2).cpu()
        return [suppressed(r[c], self.decision.nms_iou)[:MOST_BOXES] for r, c in zip(rows, chosen.cpu(), strict=True)]

    def gather(self, answers: Sequence[Tensor]) -> list[Tensor]:
        return list(answers)

    def tally(self, answer: Tensor, clean: Tensor) -> int:
        return int(kept(clean, answer).sum())

    def describe(self, answer: Tensor) -> str:
        counts = Counter(self.classes.names[index] for index in answer[:, CLASS].long().tolist())
        return some_of((name if n == 1 else f"{name} × {n}" for name, n in counts.items()), 3) or "nothing"

    def early_layer(self) -> str | None:
        """The second layer that spans several cells, with the normalisation and activation of its block.

        That is the first max-pool of YOLOv2 and of a ResNet, and it exists in networks that have none.
        """
        layers = dict(self.original.named_modules())
        spatial = [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d | nn.MaxPool2d)]
        for name in islice((name for name in spatial if layers[name].kernel_size not in (1, (1, 1))), 1, 2):
            block = name.rpartition(".")[0]
            is_alone = [other for other in spatial if other.startswith(f"{block}.")] == [name]
            return block if is_alone and isinstance(layers[block], nn.Sequential) else name
        return None

    def response(self) -> Tensor:
        proposals = self.outputs(self.probe())
        sizes = clip_boxes_to_image(proposals.corners, self.image_size)[0].mean(dim=0) / max(self.image_size)
        return torch.cat([sizes, proposals.objectness.mean(dim=1), proposals.scores[0].amax(dim=0)]).cpu()

    def clean_boxes(self, examples: Sequence[Example], device: str) -> list[Tensor]:
        """Found once for all the steps, cells and jobs that place a patch by them."""
        unseen = [example for example in dict.fromkeys(examples) if example.identity not in self._clean]
        for batch, images in batches(unseen, self.preprocessing, 8):
            for example, boxes in zip(batch, self.to(device).predict(images.to(device)), strict=True):
                # Lists, because small tensors that are kept between forward passes pin freed heap.
                self._clean[example.identity] = boxes.tolist()
        return [as_boxes(self._clean[example.identity]) for example in examples]


class DetectorSource(VictimSource, Decision):
    """The `victim` group's object detectors."""

    finds_boxes: ClassVar[bool] = True
    # In bfloat16 a sure score rounds to 1, and loses its gradient. True for a model that scores in float32.
    takes_bfloat16: ClassVar[bool] = False

    letterbox: bool | None = None

    @abstractmethod
    def load(self) -> ObjectDetector: ...
