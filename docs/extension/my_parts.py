"""Defenses, a loss, attacks and a victim from outside the package. docs/extending.md explains them."""

import torch
import torchvision
from torchvision.transforms.functional import gaussian_blur

from patchsweep import Candidates, EotAttack, InputDefense
from patchsweep.attacks.universal import UniversalAttack, UniversalPatch
from patchsweep.defenses.base import DefendedModel, Defense
from patchsweep.schema import UserPath
from patchsweep.transforms.patch import Patch
from patchsweep.victims.base import VictimSource
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.preprocessing import Preprocessing


def posterise(images):
    return (images * 7).round() / 7


class Blur(InputDefense):
    hyperparameter = "sigma"
    sigma: Candidates[float] = (1, 0.5, 2, 4)

    def transform(self, images, sigma):
        return gaussian_blur(images, [9, 9], [sigma])


class Voting(Defense):
    tasks = ("classification",)

    def wrap(self, victim, state):
        return VotingModel(self, victim, state)


class VotingModel(DefendedModel):
    def predict_at(self, image, values):
        shifted = [image.roll(step, dims=2) for step in (-4, 0, 4)]
        return [torch.stack(self.victim.predict_each(shifted)).mode().values]


def margin_loss(logits, targets):
    others = logits.scatter(1, targets[:, None], -torch.inf)
    return others.amax(dim=1) - logits.gather(1, targets[:, None])[:, 0]


class GreyPatch(EotAttack):
    def colours(self, parameters):
        return parameters.mean(dim=1, keepdim=True).expand_as(parameters)


class Checkerboard(UniversalAttack):
    def patches(self, model, threat, targets, train, runtime):
        line = torch.arange(64) // 8
        pixels = torch.full((4, 64, 64), 255, dtype=torch.uint8)
        pixels[:3, (line + line[:, None]) % 2 == 0] = 0
        return [UniversalPatch(target, Patch(pixels, "square")) for target in targets]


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
        # The model's code is in the store's key already. This adds its outputs, which also show what that code reads.
        victim.add_response_to_fingerprint()
        return victim
