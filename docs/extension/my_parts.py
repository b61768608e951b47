"""A defense, an attack and a victim from outside the package. docs/extending.md explains them."""

from collections.abc import Sequence

import torch
import torchvision
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from patchsweep.attacks.base import Attack, UniversalPatch, Workbench
from patchsweep.defenses.base import Defense, Dial
from patchsweep.defenses.masking import DialledGuard
from patchsweep.transforms.patch import Patch
from patchsweep.transforms.ranges import Shape
from patchsweep.schema import UserPath
from patchsweep.victims.base import VictimSource
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.preprocessing import Preprocessing


class Blur(Defense):
    dial = "sigma"

    sigma: Dial[PositiveFloat]

    def guard(self, bench: Workbench) -> DialledGuard:
        return BlurGuard(self, bench.victim)


class BlurGuard(DialledGuard):
    def answer(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        return self.victim.predict_each(gaussian_blur(image, [9, 9], [sigma]) for sigma in values)


class Checkerboard(Attack):
    is_fitted, on_detectors = False, True

    squares: PositiveInt

    def patch_shape(self) -> Shape:
        return "square"

    def propose(self, bench: Workbench, targets: Sequence[int]) -> list[UniversalPatch]:
        line = torch.arange(64) * self.squares // 64
        pixels = torch.full((4, 64, 64), 255, dtype=torch.uint8)
        pixels[:3, (line + line[:, None]) % 2 == 0] = 0
        return [UniversalPatch("trained", target, Patch(pixels, "square")) for target in targets]


class TorchvisionVictim(VictimSource):
    name: str
    checkpoint: UserPath

    def load(self) -> Classifier:
        model = torchvision.models.get_model(self.name)
        model.load_state_dict(torch.load(self.checkpoint, map_location="cpu", weights_only=True))
        preprocessing = Preprocessing(
            input_size=(3, 224, 224),
            interpolation="bilinear",
            mean=(0.485, 0.456, 0.406),
            std=(0.229, 0.224, 0.225),
            crop_pct=0.875,
            crop_mode="center",
        )
        victim = Classifier(self.name, model, preprocessing, Classes.imagenet("imagenet-1k"))
        # So that an edit to the model's forward does not reuse the patches that were stored for it.
        victim.add_response_to_fingerprint()
        return victim
