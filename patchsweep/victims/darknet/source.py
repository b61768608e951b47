"""`victim=darknet`: the user's .cfg and .weights."""

from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from patchsweep.schema import UserPath
from patchsweep.victims.classes import Classes
from patchsweep.victims.darknet.cfg import read_sections
from patchsweep.victims.darknet.network import Darknet
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing, Size
from patchsweep.victims.source import StoredVictim

# torchvision's list follows COCO's numbering, which has gaps that Darknet closes.
COCO = [name for name in FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"]


class DarknetVictim(StoredVictim, DetectorSource):
    kind, takes_bfloat16 = "darknet", True

    cfg: UserPath
    checkpoint: UserPath
    class_names: UserPath | None
    input_size: Size | None

    def build(self) -> ObjectDetector:
        return _load(self)


def _load(settings: DarknetVictim) -> ObjectDetector:
    net, *sections = read_sections(settings.cfg)
    net.whole("channels", 3, least=3, most=3)
    size = settings.input_size or (net.whole("height", least=16, most=2048), net.whole("width", least=16, most=2048))
    keeps_shape = net.whole("letter_box", 1, least=0) if settings.letterbox is None else settings.letterbox
    preprocessing = Preprocessing.letterbox(size, stretch=not keeps_shape)
    if not sections:
        raise net.error("no layer follows. Give the whole file.")
    model = Darknet(sections, preprocessing.input_size[1:])
    model.load_weights(settings.checkpoint, settings.cfg)
    if settings.class_names:
        classes = Classes.from_file(settings.class_names, model.classes)
    else:
        classes = Classes([[name] for name in COCO]) if model.classes == len(COCO) else Classes.numbered(model.classes)
    return ObjectDetector(settings.checkpoint.name, model, preprocessing, classes, settings, source=settings.source())
