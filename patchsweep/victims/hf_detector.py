"""`victim=hf_detector` and its preset `detr`: DETR (Carion et al., 2020) and its successors, through transformers."""

from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.ops import box_convert

from patchsweep.runtime.devices import to_device_of
from patchsweep.schema import UserPath
from patchsweep.victims import hub
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Mean, Preprocessing, Size, Std
from patchsweep.victims.source import StoredVictim


class HfDetector(StoredVictim, DetectorSource):
    kind, takes_bfloat16 = "hf_detector", True

    name: str
    input_size: Size | None
    class_names: UserPath | None = None
    mean: Mean | None = None
    std: Std | None = None

    def build(self) -> ObjectDetector:
        detr, preprocessing = hub.hub_victim("ForObjectDetection", self.name).eval(), self._preprocessing()
        with torch.no_grad():
            outputs = detr(torch.zeros(1, *preprocessing.input_size)).logits.shape[2]
        # DETR and YOLOS have one more output, for no object. Their successors score each class on its own.
        is_exclusive = outputs > detr.config.num_labels
        classes = hub.hub_classes(self, detr.config.id2label, outputs - is_exclusive)
        model = _Proposing(detr, is_exclusive)
        return ObjectDetector(hub.display_name(self.name), model, preprocessing, classes, self, source=self.source())

    def _preprocessing(self) -> Preprocessing:
        own: dict[str, Any] = {"stretch": False}
        is_complete = self.input_size and self.mean and self.std
        if not is_complete and (processor := hub.image_processor(self.name)):
            sides = {key: value for key, value in dict(processor.size).items() if value}
            fixed = tuple(sides[key] for key in ("height", "width", "max_height", "max_width") if key in sides)
            own = {"size": fixed or sides["shortest_edge"], "stretch": "height" in sides}
            own |= hub.normalisation_of(processor)[0]
        else:
            hub.require(self, "input_size", "mean", "std")
        given: dict[str, Any] = {"size": self.input_size, "mean": self.mean, "std": self.std}
        given["stretch"] = None if self.letterbox is None else not self.letterbox
        return Preprocessing.letterbox(**own | {key: value for key, value in given.items() if value is not None})


class DetrVictim(HfDetector):
    """It needs no image processor."""

    kind = "detr"

    mean: Mean | None = IMAGENET_DEFAULT_MEAN
    std: Std | None = IMAGENET_DEFAULT_STD


class _Proposing(nn.Module):
    def __init__(self, detr: nn.Module, is_exclusive: bool) -> None:
        super().__init__()
        self.detr, self.is_exclusive = detr, is_exclusive

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs, (height, width) = self.detr(images), images.shape[2:]
        corners = box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy")
        corners = corners * to_device_of([width, height] * 2, corners)
        if not self.is_exclusive:
            return corners, outputs.logits.float().sigmoid()
        probabilities = outputs.logits.float().softmax(dim=2)
        return corners, probabilities[..., :-1], 1 - probabilities[..., -1]
