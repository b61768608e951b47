"""Defenses that map images to images, which is all that most users' own need to do."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import DRAWS, JUDGED_DRAWS, TRIED_DRAWS, DefendedModel, Defense, DefenseState
from patchsweep.errors import InputError
from patchsweep.runtime.devices import float32_arithmetic, seeded
from patchsweep.runtime.hashing import pixels_digest
from patchsweep.runtime.settings import Runtime
from patchsweep.schema import Function
from patchsweep.tasks.base import Predictions
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim
from patchsweep.victims.prepare import gradient_of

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
    # A test sees draw 0 of a random defense. An attack sees only others, so that it cannot pick a lucky one.
    draw: int | None = 0

    def __init__(self, defense: InputDefense, victim: Victim, state: DefenseState) -> None:
        # A network among the settings, such as a denoiser, is the user's, and may be in training mode.
        networks = {key: one for key, one in defense if isinstance(one, nn.Module)}
        self.networks = copy.deepcopy(nn.ModuleDict(networks)).eval().requires_grad_(False)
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

    def differentiable(self, images: Tensor) -> Any:
        return DefendedModel.differentiable(self._drawing(JUDGED_DRAWS + 1), images)

    def stand_ins(self, threat: ThreatModel) -> list[StandIn]:
        fresh = self._drawing(None)
        found = DefendedModel.stand_ins(fresh, threat)
        if self._has_gradient:
            found.insert(0, StandIn("exact gradient", lambda images: self.victim(self._tracked(images))))
        return [replace(one, draws=DRAWS if self.is_random else 1) for one in found]

    def predictors(self) -> list[Callable[[Tensor], Predictions]]:
        return [self._drawing(1 + number).predict for number in range(JUDGED_DRAWS if self.is_random else 1)]

    def _drawing(self, draw: int | None) -> Self:
        """Return the defense with other seeds, or for None with seeds from PyTorch's generator."""
        other = copy.copy(self)
        other.draw = None if self.draw is None else draw
        return other

    @cached_property
    def is_random(self) -> bool:
        first, *others = (self._drawing(draw).purify(self.victim.probe()) for draw in range(TRIED_DRAWS))
        return not all(torch.equal(first, other) for other in others)

    @cached_property
    def _has_gradient(self) -> bool:
        # A defense may mask all of a noise image.
        probes = (self.victim.probe(), 0.5 + self.victim.probe() / 100)
        try:
            with seeded(0, self.victim.device):
                return any(gradient_of(self._tracked, probe).any() for probe in probes)
        except Exception:  # Code that was not written for a gradient fails on one in its own way.
            return False

    def _tracked(self, images: Tensor) -> Tensor:
        """Transform images with the gradient, whose NaN, as of a square root at zero, counts as no slope."""
        self.networks.to(images.device)
        if (images := images.clone()).requires_grad:
            images.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        with float32_arithmetic():
            outputs = torch.cat([self.defense.transform(image[None].clone(), self.value) for image in images]).to(
                images
            )
        # A random defense may take a branch without a gradient.
        return outputs + 0 * images

    def _transformed(self, image: Tensor, value: Any) -> Tensor:
        """Each image goes alone, as a copy, with a seed of its own. So no result depends on its batch or on order."""
        self.networks.to(image.device)
        seed = int(torch.randint(2**60, ())) if self.draw is None else int(pixels_digest(image)[:15], 16) + self.draw
        with torch.no_grad(), float32_arithmetic(), seeded(seed, image.device):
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
