"""`victim=detector`: any other detector, from a function of the user's."""

from functools import lru_cache

from pydantic import InstanceOf, PositiveFloat
from torch import nn

from patchsweep.errors import InputError
from patchsweep.runtime.files import modified
from patchsweep.schema import UserPath, imported
from patchsweep.victims.module import victim_from
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Preprocessing, Size


class OwnDetector(DetectorSource):
    factory: str
    class_names: UserPath | None
    input_size: Size
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    def load(self) -> ObjectDetector:
        return built_by_factory(self, modified(self.class_names))

    def wrap(self, model: nn.Module) -> ObjectDetector:
        preprocessing = Preprocessing.letterbox(self.input_size, self.mean, self.std, stretch=self.letterbox is False)
        return victim_from(model, preprocessing, self, self.class_names, self.factory)


@lru_cache(maxsize=1)
def built_by_factory(settings: OwnDetector, _modified: object) -> ObjectDetector:
    build = imported(settings.factory)
    if not isinstance(model := build() if callable(build) and not isinstance(build, nn.Module) else None, nn.Module):
        raise InputError(f"victim.factory={settings.factory} must be a function or class that makes a torch.nn.Module.")
    return settings.wrap(model)


class ModuleDetector(OwnDetector):
    """The same for a module that is given in Python. `factory` is only its name."""

    module: InstanceOf[nn.Module]

    def load(self) -> ObjectDetector:
        return self.wrap(self.module)
