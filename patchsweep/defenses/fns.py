"""Feature norm suppression (Yu et al., 2023): shrink the unusually long feature vectors inside the victim."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import Candidates, DefendedModel, Defense, DefenseState
from patchsweep.errors import UnsuitableDefense
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Many
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.darknet.layers import Convolution, Head, MaxPool, Shortcut
from patchsweep.victims.darknet.network import Darknet
from patchsweep.victims.layers import FeatureEditor

Variant = Literal["clip", "exponential", "gaussian"]
# The classes of timm's, torchvision's and transformers' residual blocks.
RESIDUAL_BLOCKS = re.compile(
    r"BasicBlock|Bottleneck|\w*ResNet(Basic|BottleNeck)Layer|\w*(Inverted|Edge)Residual|(Fused)?MBConv"
    r"|EfficientNetBlock|ConvNeXtBlock|CNBlock|ConvNext(V2)?Layer"
)
BEFORE_PREDICTION = 1.1


class Fns(Defense):
    hyperparameter = "limit"

    limit: Candidates[PositiveFloat]
    variant: Variant
    decay: Annotated[float, Field(ge=1)]
    layers: Many[str]

    def check(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> None:
        self.wrap(victim, DefenseState())

    def wrap(self, victim: Victim, state: DefenseState) -> FnsModel:
        return FnsModel(self, victim, state)


def suppress_norms(features: Tensor, limit: Tensor | float, variant: Variant, decay: float) -> Tensor:
    """Shrink each feature vector that is over `limit` times its image's mean norm to that length or less."""
    norms = torch.linalg.vector_norm(features, dim=1, keepdim=True)
    ceiling = limit * norms.mean(dim=(2, 3), keepdim=True)
    excess = (norms - ceiling) / ceiling
    falloff = 1 if variant == "clip" else decay ** -(excess if variant == "exponential" else excess**2)
    return features * torch.where(norms > ceiling, ceiling * falloff / norms, 1)


def usual_places(victim: Victim) -> dict[str, float]:
    """Return the layers that FNS follows, each with a factor on its limit."""
    model = victim.original
    if not isinstance(model, Darknet):
        return {name: 1 for name, layer in model.named_modules() if RESIDUAL_BLOCKS.fullmatch(type(layer).__name__)}

    def numbered(kind: type) -> list[int]:
        return [index for index, layer in enumerate(model.layers) if isinstance(layer, kind)]

    places = numbered(Shortcut)
    if not places and (pools := numbered(MaxPool)):
        late = [index for index in numbered(Convolution) if index > pools[-1]][:2]
        places = [index - 1 for index in pools[1:] + late]
    factors = dict.fromkeys(places, 1.0) | {index - 2: BEFORE_PREDICTION for index in numbered(Head) if index >= 2}
    return {f"layers.{index}": factor for index, factor in factors.items()}


class FnsModel(DefendedModel):
    def __init__(self, defense: Fns, victim: Victim, state: DefenseState) -> None:
        super().__init__(defense, victim, state)
        places = dict.fromkeys(defense.layers, 1.0) or usual_places(victim)
        if not places:
            raise UnsuitableDefense(
                f"FNS follows convolutional residual blocks, and {victim.name} has none that it knows. Name "
                "layers with (N, C, H, W) outputs, as in 'defense.layers=[stages.0,stages.1]', or choose another "
                "defense."
            )
        self.factors = list(places.values())
        self.editor = FeatureEditor(victim, list(places), "defense.layers")

    def predict_at(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        predictions: list[Tensor] = []
        for limits in image.new_tensor(values).view(-1, 1, 1, 1).split(self.victim.copies_per_batch):
            predictions.extend(
                self.editor.predict(image.expand(len(limits), -1, -1, -1), partial(self._edited, limits))
            )
        return predictions

    def differentiable(self, images: Tensor) -> Any:
        """The suppression has a gradient of its own."""
        return self.editor.outputs(images, partial(self._edited, self.value), self.victim)

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        return [StandIn("exact gradient", self.differentiable)]

    def _edited(self, limits: Tensor | float, position: int, features: Tensor) -> Tensor:
        return suppress_norms(features, limits * self.factors[position], self.defense.variant, self.defense.decay)
