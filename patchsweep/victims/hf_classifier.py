"""`victim=hf`: an image classifier of the transformers library, with its own image processor's settings."""

import math
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from patchsweep.errors import InputError
from patchsweep.schema import UserPath
from patchsweep.victims import hub
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.preprocessing import InputSettings, Preprocessing
from patchsweep.victims.source import StoredVictim

WITHOUT_PROCESSOR = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bilinear"}
# The mean difference in [0, 1] that a crop one pixel aside, or other resampling, leaves in a smooth picture.
TOLERANCE = 0.01


class HfClassifier(StoredVictim, InputSettings):
    kind = "hf"

    name: str
    class_names: UserPath | None

    def build(self) -> Classifier:
        model, processor = hub.hub_victim("ForImageClassification", self.name), hub.image_processor(self.name)
        if processor is None:
            hub.require(self, "input_size", "mean", "std")
            own, is_bgr = WITHOUT_PROCESSOR, False
        else:
            normalisation, is_bgr = hub.normalisation_of(processor)
            own = self._geometry(processor, normalisation, is_bgr) | normalisation
        classes = hub.hub_classes(self, model.config.id2label, model.config.num_labels).with_wordnet_ids()
        name = hub.display_name(self.name)
        victim = Classifier(name, _Logits(model, is_bgr), self.over(own), classes, source=self.source())
        victim.has_own_normalisation = self.mean is None and self.std is None
        return victim

    def _geometry(self, processor: Any, normalisation: dict[str, Any], is_bgr: bool) -> dict[str, Any]:
        """Return the resizing and cropping that give the processor's own pixels, on a wide and on a tall picture."""
        blocks = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8))
        pictures = [blocks.resize(size, Image.Resampling.BICUBIC) for size in ((600, 400), (400, 600))]
        mean, std = (np.array(normalisation[key])[:, None, None] for key in ("mean", "std"))
        expected = [hub.processed(processor, one)[:: -1 if is_bgr else 1] * std + mean for one in pictures]
        size, sides = expected[0].shape, dict(processor.size)
        side = sides.get("shortest_edge") or sides.get("height") or size[1]
        # Rounded down, since the resized side is the crop over this share, rounded down too.
        shares = [getattr(processor, "crop_pct", None), math.floor(min(1, size[1] / side) * 1e4) / 1e4, 1.0]
        common = {"input_size": size, "interpolation": Image.Resampling(int(processor.resample)).name.lower()}
        options = [common | {"crop_pct": s, "crop_mode": mode} for s in shares if s for mode in ("center", "squash")]

        def difference(option: dict[str, Any]) -> float:
            ours = map(Preprocessing.of(option | normalisation), pictures)
            pairs = zip(ours, expected, strict=True)
            return max(np.abs(a / 255 - b).mean() if a.shape == b.shape else math.inf for a, b in pairs)

        if difference(best := min(options, key=difference)) > TOLERANCE and not (self.input_size and self.crop_pct):
            raise InputError(
                f"The {type(processor).__name__} of {self.name} does more than resize and crop to one size. "
                "Set victim.input_size and victim.crop_pct to what comes closest."
            )
        return best


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, is_bgr: bool) -> None:
        super().__init__()
        self.model, self.is_bgr = model, is_bgr

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images.flip(1) if self.is_bgr else images).logits

    def extra_repr(self) -> str:
        return f"is_bgr={self.is_bgr}"
