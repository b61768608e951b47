"""`victim=detr`: DETR (Carion et al., 2020), through the transformers library."""

from functools import lru_cache
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.ops import box_convert

from patchsweep.errors import InputError, first_line
from patchsweep.victims.classes import Classes
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing, Size


class DetrVictim(DetectorSource):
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
        return corners * corners.new_tensor([width, height] * 2), probabilities[..., :-1], 1 - probabilities[..., -1]


@lru_cache(maxsize=1)
def _load(settings: DetrVictim) -> ObjectDetector:
    detr = _pretrained(settings.name)
    classes = Classes([[detr.config.id2label[index]] for index in range(detr.config.num_labels)])
    preprocessing = Preprocessing.letterbox(settings.input_size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    source = settings.model_dump(mode="json") | {"kind": "detr"}
    return ObjectDetector(settings.name, _Proposing(detr), preprocessing, classes, settings, source=source)


def _pretrained(name: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError("victim=detr needs an optional extra. In the clone, run: pip install '.[detr]'") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = transformers.DetrForObjectDetection.from_pretrained(name, output_loading_info=True)
    except Exception as error:  # The hub client's errors share no base class with its HTTP library's.
        raise InputError(
            f"Cannot get the weights of {name} ({first_line(error)[:160]}).\n"
            "Check the connection to huggingface.co, or give a saved model's folder as victim.name."
        ) from error
    detr, loading = loaded
    # transformers would leave these random.
    if loading["missing_keys"]:
        raise InputError(f"victim.name={name} lacks {len(loading['missing_keys'])} of DETR's weights. Choose a DETR.")
    return detr
