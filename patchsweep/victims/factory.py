"""`victim=classifier` and `victim=detector`: any other model, from a function of the user's."""

from functools import lru_cache
from typing import Any

from pydantic import InstanceOf
from torch import nn

from patchsweep.errors import InputError
from patchsweep.runtime.files import modified
from patchsweep.schema import UserPath, imported
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.module import OwnClassifier, victim_from
from patchsweep.victims.object_detector import DetectorSource, ObjectDetector
from patchsweep.victims.preprocessing import Mean, Preprocessing, Size, Std


class FactoryClassifier(OwnClassifier):
    factory: str
    class_names: UserPath | None
    input_size: Size

    def load(self) -> Classifier:
        return built_by_factory(self, modified(self.class_names))


class OwnDetector(DetectorSource):
    factory: str
    class_names: UserPath | None
    input_size: Size
    mean: Mean
    std: Std

    def load(self) -> ObjectDetector:
        return built_by_factory(self, modified(self.class_names))

    def wrap(self, model: nn.Module, name: str) -> ObjectDetector:
        preprocessing = Preprocessing.letterbox(self.input_size, self.mean, self.std, stretch=self.letterbox is False)
        return victim_from(model, preprocessing, self, self.class_names, name)


@lru_cache(maxsize=1)
def built_by_factory(settings: FactoryClassifier | OwnDetector, _modified: object) -> Any:
    build = imported(settings.factory)
    if not isinstance(model := build() if callable(build) and not isinstance(build, nn.Module) else None, nn.Module):
        raise InputError(f"victim.factory={settings.factory} must be a function or class that makes a torch.nn.Module.")
    return settings.wrap(model, settings.factory)


class ModuleDetector(OwnDetector):
    """The same for a module that is given in Python. `factory` is only its name."""

    module: InstanceOf[nn.Module]

    def load(self) -> ObjectDetector:
        return self.wrap(self.module, self.factory)
