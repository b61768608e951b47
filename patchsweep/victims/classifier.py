"""A victim whose outputs are logits."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from patchsweep.errors import InputError
from patchsweep.tasks import CLASSIFICATION
from patchsweep.victims.base import Victim

# The logarithm of a probability that has rounded to zero is taken to be this one's.
LEAST_PROBABILITY = 1e-37


class Classifier(Victim):
    """The model may return logits or probabilities, as a tensor or in a mapping."""

    task, usual_layer = CLASSIFICATION, "max-pool"
    gives_probabilities = False

    def check_outputs(self, outputs: object) -> Tensor:
        scores = _scores_in(outputs)
        if not (isinstance(scores, Tensor) and scores.ndim == 2 and scores.is_floating_point()):
            raise InputError(
                "The victim must return an (N, classes) tensor of logits, alone or under the key 'logits'. Wrap it in "
                "a module that does. A detector needs victim=detector."
            )
        if scores.shape[1] < 2:
            raise InputError("The victim gives one logit z. Return torch.cat([0 * z, z], dim=1), one for each class.")
        self.gives_probabilities = bool((scores >= 0).all() and ((scores.sum(dim=1) - 1).abs() < 1e-3).all())
        return scores

    def forward(self, images: Tensor, *, unprepared: bool = False) -> Tensor:
        scores = _scores_in(super().forward(images, unprepared=unprepared))
        scores = scores.reshape(len(images), -1)  # A model that ends in squeeze() drops a batch of one.
        # A cross-entropy on probabilities has next to no slope, and their logarithms serve as logits.
        return scores.float().clamp(min=LEAST_PROBABILITY).log() if self.gives_probabilities else scores

    def check_gradient(self) -> None:
        super().check_gradient()
        with torch.enable_grad():
            scores = _scores_in(self.original.to(self.device)(self.normalised(self.probe().requires_grad_())))
        if type(scores.grad_fn).__name__.startswith("Sigmoid"):
            raise InputError("The victim ends in a sigmoid, which weakens every attack. Return the logits before it.")

    def decode(self, outputs: Tensor) -> Tensor:
        if self.gives_probabilities and outputs.min() < math.log(2 * LEAST_PROBABILITY):
            raise InputError("The victim's probabilities round to 0, and lose their gradient. Leave out its softmax.")
        return outputs.argmax(dim=1).cpu()

    def early_layer(self) -> str | None:
        return next((name for name, layer in self.original.named_modules() if isinstance(layer, nn.MaxPool2d)), None)

    def class_count(self) -> int:
        return self.outputs(self.probe()).shape[1]

    def response(self) -> Tensor:
        return self.outputs(self.probe())[0, :32].cpu()


def _scores_in(outputs: Any) -> Any:
    if not isinstance(outputs, Mapping):
        return outputs
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs.get("logits")
