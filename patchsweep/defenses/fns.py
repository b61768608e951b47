"""Feature norm suppression (Yu et al., 2023): shrink the unusually long feature vectors inside the victim."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from patchsweep.attacks.base import Workbench
from patchsweep.defenses.base import Defense, Dial
from patchsweep.defenses.dialled import DialledGuard
from patchsweep.errors import InputError
from patchsweep.schema import Many
from patchsweep.victims.base import Victim
from patchsweep.victims.darknet.layers import Convolution, Head, MaxPool, Shortcut
from patchsweep.victims.darknet.network import Darknet
from patchsweep.victims.layers import Splice

Variant = Literal["clip", "exponential", "gaussian"]
# The classes of timm's, torchvision's and transformers' residual blocks.
RESIDUAL_BLOCKS = ("BasicBlock", "Bottleneck", "ResNetBasicLayer", "ResNetBottleNeckLayer")
BEFORE_PREDICTION = 1.1


class Fns(Defense):
    dial = "limit"

    limit: Dial[PositiveFloat]
    variant: Variant
    decay: Annotated[float, Field(ge=1)]
    layers: Many[str]

    def check(self, bench: Workbench) -> None:
        self.guard(bench)

    def guard(self, bench: Workbench) -> "FnsGuard":
        return FnsGuard(self, bench.victim)


def suppress(features: Tensor, limit: Tensor | float, variant: Variant, decay: float) -> Tensor:
    """A vector over `limit` times its image's mean norm keeps its direction, and falls to that length or less."""
    norms = torch.linalg.vector_norm(features, dim=1, keepdim=True)
    ceiling = limit * norms.mean(dim=(2, 3), keepdim=True)
    excess = (norms - ceiling) / ceiling
    falloff = 1 if variant == "clip" else decay ** -(excess if variant == "exponential" else excess**2)
    return features * torch.where(norms > ceiling, ceiling * falloff / norms, 1)


def usual_places(victim: Victim) -> dict[str, float]:
    """The layers that FNS follows, each with a factor on its limit."""
    model = victim.original
    if not isinstance(model, Darknet):
        return {name: 1 for name, layer in model.named_modules() if type(layer).__name__ in RESIDUAL_BLOCKS}

    def numbered(kind: type) -> list[int]:
        return [index for index, layer in enumerate(model.layers) if isinstance(layer, kind)]

    places = numbered(Shortcut)
    if not places and (pools := numbered(MaxPool)):
        late = [index for index in numbered(Convolution) if index > pools[-1]][:2]
        places = [index - 1 for index in pools[1:] + late]
    factors = dict.fromkeys(places, 1.0) | {index - 2: BEFORE_PREDICTION for index in numbered(Head) if index >= 2}
    return {f"layers.{index}": factor for index, factor in factors.items()}


class FnsGuard(DialledGuard):
    def __init__(self, settings: Fns, victim: Victim) -> None:
        super().__init__(settings, victim, depends_on=())
        places = dict.fromkeys(settings.layers, 1.0) or usual_places(victim)
        if not places:
            raise InputError(
                f"FNS follows residual blocks, and {victim.name} has none that it knows. Name layers with "
                "(N, C, H, W) outputs, as in 'defense.layers=[stages.0,stages.1]', or choose another defense."
            )
        self.settings, self.factors = settings, list(places.values())
        self.splice = Splice(victim, list(places), "defense.layers")

    def answer(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        answers: list[Tensor] = []
        for limits in image.new_tensor(values).view(-1, 1, 1, 1).split(self.victim.copies_together):
            answers.extend(self.splice.predict(image.expand(len(limits), -1, -1, -1), partial(self._edited, limits)))
        return answers

    def _edited(self, limits: Tensor, position: int, features: Tensor) -> Tensor:
        return suppress(features, limits * self.factors[position], self.settings.variant, self.settings.decay)
