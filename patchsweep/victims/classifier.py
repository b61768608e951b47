"""Classification: the outputs are logits, and an answer is a class index."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from patchsweep.errors import InputError
from patchsweep.victims.base import Victim


class Classifier(Victim):
    finds_boxes, usual_target = False, "toaster"

    def check_outputs(self, outputs: object) -> None:
        if not (isinstance(outputs, Tensor) and outputs.ndim == 2):
            raise InputError("The victim must return an (N, classes) tensor of logits. Wrap it in a module that does.")

    def decide(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=1).cpu()

    def gather(self, answers: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(answers))

    def tally(self, answer: Tensor, clean: Tensor) -> int:
        return int(answer)

    def describe(self, answer: Tensor) -> str:
        return self.classes.names[int(answer)]

    def early_layer(self) -> str | None:
        return next((name for name, layer in self.original.named_modules() if isinstance(layer, nn.MaxPool2d)), None)

    def response(self) -> Tensor:
        return self.outputs(self.probe())[0, :32].cpu()
