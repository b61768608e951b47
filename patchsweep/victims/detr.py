"""`victim=detr`: DETR (Carion et al., 2020), through the transformers library."""

from functools import lru_cache

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.ops import box_convert

from patchsweep.devices import sent
from patchsweep.victims.classes import Classes
from patchsweep.victims.hub import pretrained
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing, Size


class DetrVictim(DetectorSource):
    takes_bfloat16 = True

    name: str
    input_size: Size

    def load(self) -> ObjectDetector:
        return _load(self)


class _Proposing(nn.Module):
    def __init__(self, detr: nn.Module) -> None:
        super().__init__()
        self.detr = detr

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs, (height, width) = self.detr(images), images.shape[2:]
        # The last class stands for no object.
        probabilities = outputs.logits.float().softmax(dim=2)
        corners = box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy")
        return corners * sent([width, height] * 2, corners), probabilities[..., :-1], 1 - probabilities[..., -1]


@lru_cache(maxsize=1)
def _load(settings: DetrVictim) -> ObjectDetector:
    detr = pretrained("DetrForObjectDetection", settings.name, key="victim.name", extra="detr")
    classes = Classes([[detr.config.id2label[index]] for index in range(detr.config.num_labels)])
    preprocessing = Preprocessing.letterbox(settings.input_size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    source = settings.model_dump(mode="json") | {"kind": "detr"}
    return ObjectDetector(settings.name, _Proposing(detr), preprocessing, classes, settings, source=source)
