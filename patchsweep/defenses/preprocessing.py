"""Defenses that map images to images, which is all that most users' own need to do."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from patchsweep.data.splits import Splits
from patchsweep.defenses.base import DefendedModel, Defense, DefenseState
from patchsweep.errors import InputError
from patchsweep.runtime.devices import float32_arithmetic, seeded
from patchsweep.runtime.hashing import pixels_digest
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Function
from patchsweep.tasks.base import Predictions
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

# Added noise may leave [0, 1]. Values beyond these are on another scale.
LOWEST, HIGHEST = -1, 2
UNNORMALISED = "It must return images in [0, 1], before any normalisation."


class InputDefense(Defense):
    @abstractmethod
    def transform(self, images: Tensor, value: Any) -> Tensor:
        """Map (N, 3, H, W) images in [0, 1] to images of that shape, at one value of the hyperparameter."""

    def check(self, victim: Victim, threat: ThreatModel, splits: Splits, runtime: Runtime) -> None:
        self.wrap(victim, DefenseState()).response()

    def wrap(self, victim: Victim, state: DefenseState) -> DefendedModel:
        return _InputModel(self, victim, state)


class FunctionDefense(InputDefense):
    function: Function

    def transform(self, images: Tensor, value: Any) -> Tensor:
        return self.function(images)


class _InputModel(DefendedModel):
    def __init__(self, defense: InputDefense, victim: Victim, state: DefenseState) -> None:
        # A network among the settings, such as a denoiser, is the user's, and may be in training mode.
        networks = {key: one for key, one in defense if isinstance(one, nn.Module)}
        self.networks = copy.deepcopy(nn.ModuleDict(networks)).eval()
        weights = {name: tensor.clone() for name, tensor in self.networks.state_dict().items()}
        # A network that the saved weights do not suit keeps its own, and `load` then notices its other response.
        saved = {k: one for k, one in state.tensors.items() if k in weights and one.shape == weights[k].shape}
        self.networks.load_state_dict(saved, strict=False)
        state = replace(state, tensors=weights | state.tensors)
        super().__init__(defense.model_copy(update=dict(self.networks.items())), victim, state)

    def response(self) -> Tensor:
        output = self._transformed(self.victim.probe()[0].cpu(), self.value)
        if output.mean() < 0.1 and output.min() < -0.25:
            raise InputError(f"defense={self.defense.name} centres images on 0. {UNNORMALISED}")
        return output

    def predict_batch(self, images: Tensor, values: Sequence[Any]) -> list[Predictions]:
        return [self.victim.predict(self.at(value).purify(images)) for value in values]

    def purify(self, images: Tensor) -> Tensor:
        return torch.stack([self._transformed(image, self.value) for image in images])

    def _transformed(self, image: Tensor, value: Any) -> Tensor:
        """Each image goes alone, as a copy, with a seed of its own. So no result depends on its batch or on order."""
        self.networks.to(image.device)
        with torch.no_grad(), float32_arithmetic(), seeded(int(pixels_digest(image)[:15], 16), image.device):
            output = self.defense.transform(image[None].clone(), value)
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.shape == (1, *image.shape)):
            found = f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"defense={self.defense.name} must return floats of the shape that it is given, {(1, *image.shape)}, "
                f"and returned {found}." + " One that works in place has to return its input." * (output is None)
            )
        if not LOWEST <= output.min() <= output.max() <= HIGHEST:
            raise InputError(
                f"defense={self.defense.name} returned values from {output.min():.3g} to {output.max():.3g}. "
                + UNNORMALISED
            )
        return output[0].to(image)
