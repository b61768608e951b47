"""`victim=detr`: DETR (Carion et al., 2020), through the transformers library."""

from functools import lru_cache
from pathlib import Path

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.ops import box_convert

from patchsweep.errors import InputError
from patchsweep.runtime.devices import to_device_of
from patchsweep.runtime.files import modified
from patchsweep.schema import UserPath
from patchsweep.victims.classes import Classes
from patchsweep.victims.hub import pretrained
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing, Size


class DetrVictim(DetectorSource):
    takes_bfloat16 = True

    name: str
    input_size: Size
    class_names: UserPath | None = None

    def load(self) -> ObjectDetector:
        return _load(self, modified(self.class_names))


class _Proposing(nn.Module):
    def __init__(self, detr: nn.Module) -> None:
        super().__init__()
        self.detr = detr

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs, (height, width) = self.detr(images), images.shape[2:]
        # The last class stands for no object.
        probabilities = outputs.logits.float().softmax(dim=2)
        corners = box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy")
        return corners * to_device_of([width, height] * 2, corners), probabilities[..., :-1], 1 - probabilities[..., -1]


@lru_cache(maxsize=1)
def _load(settings: DetrVictim, _modified: object) -> ObjectDetector:
    detr = pretrained("DetrForObjectDetection", settings.name, key="victim.name", extra="detr")
    preprocessing = Preprocessing.letterbox(
        settings.input_size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, stretch=settings.letterbox is False
    )
    name, folder = settings.name, Path(settings.name)
    source = settings.model_dump(mode="json", exclude={"class_names"}) | {"kind": "detr"}
    if folder.is_dir():
        name, source["name"] = folder.resolve().name, str(folder.absolute())
    classes = _classes(settings, detr.config.id2label, detr.class_labels_classifier.out_features - 1)
    return ObjectDetector(name, _Proposing(detr), preprocessing, classes, settings, source=source)


def _classes(settings: DetrVictim, id2label: dict[int, str], count: int) -> Classes:
    if settings.class_names:
        return Classes.from_file(settings.class_names, count)
    # The model may have been trained on these ids or on their ranks, and nothing in its files tells which.
    if sorted(id2label) != list(range(count)):
        raise InputError(
            f"The id2label of {settings.name} runs from {min(id2label)} to {max(id2label)}, but its outputs from 0 to "
            f"{count - 1}. Set victim.class_names to a file with one name a line, in the order of the outputs."
        )
    return Classes([[id2label[index]] for index in range(count)])
