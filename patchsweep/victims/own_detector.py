"""`victim=detector`: any other detector, from a function of the user's."""

import copy
import pkgutil
from functools import lru_cache

from pydantic import PositiveFloat
from torch import nn

from patchsweep.errors import InputError, first_line
from patchsweep.files import modified
from patchsweep.schema import UserPath
from patchsweep.victims.classes import Classes
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing, Size


class OwnDetector(DetectorSource):
    factory: str
    class_names: UserPath | None
    input_size: Size
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    def load(self) -> ObjectDetector:
        return _load(self, modified(self.class_names))


@lru_cache(maxsize=1)
def _load(settings: OwnDetector, _modified: object) -> ObjectDetector:
    try:
        build = pkgutil.resolve_name(settings.factory)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"victim.factory={settings.factory} cannot be imported ({first_line(error)}). "
            "Give module:function, with the module's folder on PYTHONPATH."
        ) from error
    if not isinstance(model := build() if callable(build) and not isinstance(build, nn.Module) else None, nn.Module):
        raise InputError(f"victim.factory={settings.factory} must be a function or class that makes a torch.nn.Module.")
    preprocessing = Preprocessing.letterbox(
        settings.input_size, settings.mean, settings.std, stretch=settings.letterbox is False
    )
    victim = ObjectDetector(settings.factory, copy.deepcopy(model).cpu().float(), preprocessing, Classes([]), settings)
    count = victim.outputs(victim.probe()).scores.shape[2]
    victim.classes = Classes.from_file(settings.class_names, count) if settings.class_names else Classes.numbered(count)
    victim.add_response_to_fingerprint()
    return victim
