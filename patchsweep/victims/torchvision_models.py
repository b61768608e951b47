"""`victim=torchvision`: torchvision's classifiers, and the loading that its detectors share."""

import inspect
import math
from contextlib import suppress
from typing import Any

from torch import nn
from torchvision import models

from patchsweep.errors import InputError, first_line, some_of, suggestion
from patchsweep.schema import UserPath
from patchsweep.victims.checkpoint import Checkpoint, load_into
from patchsweep.victims.checkpoint_file import named_tensors, read_checkpoint
from patchsweep.victims.class_file import aliases_from
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.preprocessing import InputSettings
from patchsweep.victims.source import StoredVictim

# What the builders set for their published weights, and so what a model that was fine-tuned from those has.
AS_PRETRAINED = {
    "inception_v3": {"transform_input": True, "init_weights": False},
    "googlenet": {"transform_input": True, "init_weights": False},
}
WITHOUT_EPSILON = [f"{name}_resnet50_fpn" for name in ("fasterrcnn", "retinanet", "maskrcnn", "keypointrcnn")]


class TorchvisionSource(StoredVictim):
    name: str
    weights: str
    checkpoint: UserPath | None
    checkpoint_key: str | None
    class_names: UserPath | None

    def published(self, family: Any, advice: str) -> Any:
        """Return torchvision's entry for the weights, which has their preprocessing and their classes."""
        if self.name not in (known := models.list_models(family)):
            hint = f" {advice}" if self.name in models.list_models() else suggestion(self.name, known)
            raise InputError(f"victim.name={self.name} is not one of the models of {family.__name__}.{hint}")
        options = models.get_model_weights(self.name).__members__
        if self.weights.upper() not in options:
            raise InputError(f"victim.weights={self.weights} is not known. {self.name} has {some_of(options)}.")
        return options[self.weights.upper()]

    def loaded(self, published: Any, **options: Any) -> Checkpoint:
        if self.checkpoint is None:
            try:
                return Checkpoint(models.get_model(self.name, weights=published, progress=False), {}, None, False, None)
            except OSError as error:
                raise InputError(
                    f"Cannot get the weights of {self.name} ({first_line(error)[:160]}).\n"
                    f"Check the connection, or download {published.url} and give it as victim.checkpoint=."
                ) from error
        if "weights_backbone" in inspect.signature(models.get_model_builder(self.name)).parameters:
            options["weights_backbone"] = None

        def build(classes: int | None) -> Any:
            return models.get_model(self.name, **options, **({"num_classes": classes} if classes else {}))

        if self.name == "googlenet":  # Its published weights load without the auxiliary heads.
            options["aux_logits"] = any("aux1." in name for name, _ in named_tensors(read_checkpoint(self.checkpoint)))
        own = load_into(build, self.name, self.checkpoint, self.checkpoint_key, len(published.meta["categories"]))
        if self.name in WITHOUT_EPSILON:
            for layer in own.model.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eps = 1e-30  # BatchNorm2d takes no zero.
        return own

    def classes(self, own: Checkpoint, count: int, usual: Classes) -> Classes:
        if self.class_names:
            return Classes.from_file(self.class_names, count)
        with suppress(InputError):  # A list that does not fit the outputs is about something else.
            return Classes(aliases_from(own.classes, count))
        return usual if len(usual) == count else Classes.numbered(count)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.checkpoint.name})" if self.checkpoint else self.name


class TorchvisionClassifier(TorchvisionSource, InputSettings):
    kind = "torchvision"

    def build(self) -> Classifier:
        published = self.published(models, "For a detector, use victim=torchvision_detector.")
        own, transform = self.loaded(published, **AS_PRETRAINED.get(self.name, {})), published.transforms()
        [crop], [resize] = transform.crop_size, transform.resize_size
        usual = {
            "input_size": (3, *(own.image_size or (crop, crop))),
            # Rounded down, since the resized side is the crop over this share, rounded down too.
            "crop_pct": math.floor(min(1, crop / resize) * 1e4) / 1e4,
            "crop_mode": "center",
            "interpolation": transform.interpolation.value,
            "mean": transform.mean,
            "std": transform.std,
        }
        preprocessing = self.over(usual | own.normalisation)
        victim = Classifier(self.title, own.model, preprocessing, Classes([]), source=self.source())
        victim.classes = self.classes(own, victim.class_count(), Classes.imagenet("imagenet-1k")).with_wordnet_ids()
        is_recorded = not self.checkpoint or bool(own.normalisation)
        victim.has_own_normalisation = is_recorded and self.mean is None and self.std is None
        return victim
