"""`victim=torchvision_detector`: SSD, RetinaNet, FCOS and Faster R-CNN, before their thresholds."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList

from patchsweep.victims.classes import Classes
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing, Size
from patchsweep.victims.torchvision_models import TorchvisionSource

# Faster R-CNN gives a region one box for each class. Only those of its best classes become proposals.
CLASSES_PER_REGION = 3


class TorchvisionDetector(TorchvisionSource, DetectorSource):
    kind = "torchvision_detector"

    input_size: Size | None

    def build(self) -> ObjectDetector:
        published = self.published(detection, "For a classifier, use victim=torchvision.")
        own = self.loaded(published)
        transform = own.model.transform
        size = self.input_size or (transform.fixed_size[::-1] if transform.fixed_size else transform.min_size[-1])
        stretch = bool(transform.fixed_size) if self.letterbox is None else not self.letterbox
        mean, std = tuple(transform.image_mean), tuple(transform.image_std)
        model = (_TwoStages if isinstance(own.model, detection.FasterRCNN) else _OneStage)(own.model)
        preprocessing = Preprocessing.letterbox(size, mean, std, stretch=stretch)
        victim = ObjectDetector(self.title, model, preprocessing, Classes([]), self, source=self.source())
        victim.classes = self.classes(own, victim.class_count(), Classes([[n] for n in published.meta["categories"]]))
        return victim


class _Proposing(nn.Module):
    """Classes keep torchvision's numbers, in which 0 is the background."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def padded(self, images: Tensor) -> ImageList:
        (height, width), step = images.shape[2:], self.model.transform.size_divisible
        return ImageList(functional.pad(images, (0, -width % step, 0, -height % step)), [(height, width)] * len(images))


class _OneStage(_Proposing):
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        model, batch = self.model, self.padded(images)
        features = list(model.backbone(batch.tensors).values())
        head = {name: values.float() for name, values in model.head(features).items()}
        is_fcos, logits = isinstance(model, detection.FCOS), head["cls_logits"]
        decode = model.box_coder.decode if is_fcos else model.box_coder.decode_single
        corners = torch.stack(
            [*map(decode, head["bbox_regression"], model.anchor_generator(batch, features), strict=True)]
        )
        if is_fcos:  # The geometric mean of two sigmoids, in a form whose gradient stays finite at 0.
            return corners, ((functional.logsigmoid(logits) + functional.logsigmoid(head["bbox_ctrness"])) / 2).exp()
        return corners, _without_background(logits) if isinstance(model, detection.ssd.SSD) else logits.sigmoid()


class _TwoStages(_Proposing):
    """The gradient passes through the regions' features, and not through the choice of regions."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        model, heads, batch = self.model, self.model.roi_heads, self.padded(images)
        features = model.backbone(batch.tensors)
        with torch.no_grad():
            regions, _ = model.rpn(batch, features)
        logits, offsets = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, regions, batch.image_sizes)))
        corners, scores = heads.box_coder.decode(offsets.float(), regions), _without_background(logits.float())
        best = scores.topk(min(CLASSES_PER_REGION, scores.shape[1] - 1)).indices
        corners = corners.gather(1, best[..., None].expand(-1, -1, 4))
        scores = scores[:, None] * functional.one_hot(best, scores.shape[1])

        def by_image(values: Tensor) -> Tensor:
            """Fill each image's regions up to the most that it can have, with empty ones."""
            parts, most = values.split([*map(len, regions)]), model.rpn.post_nms_top_n()
            return torch.stack([functional.pad(one, (0, 0, 0, 0, 0, most - len(one))) for one in parts]).flatten(1, 2)

        return by_image(corners), by_image(scores)


def _without_background(logits: Tensor) -> Tensor:
    return functional.pad(logits.softmax(dim=-1)[..., 1:], (1, 0))
