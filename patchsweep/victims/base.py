"""The model under attack, as the rest of the pipeline sees it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Set
from dataclasses import asdict
from functools import cached_property, partial
from itertools import islice
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.errors import InputError
from patchsweep.runtime.devices import bytes_kept_for_gradient, float32_arithmetic
from patchsweep.runtime.fingerprints import code_fingerprint
from patchsweep.runtime.hashing import digest
from patchsweep.schema import Schema
from patchsweep.tasks import CLASSIFICATION
from patchsweep.tasks.base import Predictions, Task
from patchsweep.victims.classes import Classes
from patchsweep.victims.prepare import gradient_of, prepare, tensors_of
from patchsweep.victims.preprocessing import Preprocessing

UNMASK = (
    "If it should have one, take rounding, no_grad, inference_mode and detach out of its forward (x + (x.round() - x)"
    ".detach() rounds and keeps the gradient). attack=black_box needs none, and has no target."
)


class Victim(nn.Module, ABC):
    """Takes (N, 3, H, W) images in [0, 1]. Frozen, and always in eval mode."""

    task: ClassVar[Task]
    usual_layer: ClassVar[str]  # What `early_layer` looks for, in words.
    # Whether the mean and the std came with the weights, and so cannot be a wrong guess.
    has_own_normalisation = False
    gradient_advice = UNMASK
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        model: nn.Module,
        preprocessing: Preprocessing,
        classes: Classes,
        *,
        source: dict[str, Any] | None = None,
        known_images: Set[str] = frozenset(),
    ) -> None:
        """`source` holds the settings that load it again; `known_images` marks its training photographs."""
        super().__init__()
        self.name, self.preprocessing, self.classes = name, preprocessing, classes
        self.source, self.known_images = source, known_images
        self.image_size = preprocessing.input_size[1:]
        self.weights_digest = weights_digest(model)
        self.fingerprint = digest(repr(model), self.weights_digest, asdict(preprocessing))
        if source is None:  # The model is the user's own code, which may be edited.
            self.fingerprint = digest(self.fingerprint, code_fingerprint(model.eval()))
        self.warnings: list[str] = []
        self.default_target: str | int = self.task.default_target
        self.model = prepare(model, preprocessing.input_size, self.check_outputs)
        self.memory_format = torch.contiguous_format if self.model is model else torch.channels_last
        self._original = [model]  # In a list, so that it is no submodule and stays out of moves and checkpoints.
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1))
        self.eval()

    @abstractmethod
    def check_outputs(self, outputs: object) -> Any:
        """Return the tensors among the model's outputs, or raise InputError unless they are those of this task."""

    @abstractmethod
    def decode(self, outputs: Any) -> Predictions:
        """Turn a batch's raw outputs into predictions."""

    @abstractmethod
    def early_layer(self) -> str | None:
        """Return the name of the layer that gives a defense its feature map, unless the user names another."""

    @abstractmethod
    def response(self) -> Tensor:
        """Return some outputs for the probe. They tell apart models whose weights agree and whose code does not."""

    @abstractmethod
    def class_count(self) -> int:
        """Return the number of classes that the outputs have."""

    def record(self) -> dict[str, Any]:
        """Return what a saved defense needs to load this victim again."""
        return {"victim": self.name, "source": self.source}

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @property
    def original(self) -> nn.Module:
        """The model as it was given, with its own layers."""
        return self._original[0]

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def normalised(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=self.memory_format)

    def forward(self, images: Tensor, *, unprepared: bool = False) -> Any:
        return (self.original.to(self.device) if unprepared else self.model)(self.normalised(images))

    def at_any_size(self, images: Tensor) -> Any:
        """Return the outputs for images that were prepared for another victim."""
        return self(functional.interpolate(images, self.image_size, mode="bilinear"))

    def outputs(self, images: Tensor, *, unprepared: bool = False) -> Any:
        """Return the outputs that results rest on: in float32, with no gradient."""
        with torch.no_grad(), float32_arithmetic():
            outputs = self(images, unprepared=unprepared)
        # NaN would turn into a class, or into no box.
        if not all(tensor.isfinite().all() for tensor in tensors_of(outputs)):
            raise FloatingPointError("The victim's outputs on an image are not finite.")
        return outputs

    def predict(self, images: Tensor) -> Predictions:
        return self.decode(self.outputs(images))

    def describe(self, prediction: Tensor) -> str:
        return self.task.describe(prediction, self.classes.names)

    def draw(self, image: Tensor, prediction: Tensor) -> Tensor:
        return self.task.draw(image, prediction, self.classes.names)

    def predict_each(self, images: Iterable[Tensor]) -> list[Tensor]:
        """Predict (3, H, W) images that are made as they are needed, so that only one batch exists at a time."""
        waiting, predictions = iter(images), list[Tensor]()
        while batch := list(islice(waiting, self.copies_per_batch)):
            predictions.extend(self.predict(torch.stack(batch).to(self.device)))
        return predictions

    @property
    def copies_per_batch(self) -> int:
        """How many altered copies of an image share a batch. A larger one would leave a CPU's cache."""
        return 4 if self.device.type == "cpu" else 64

    def bytes_per_image(self) -> int:
        return self._bytes_per_image

    @cached_property
    def _bytes_per_image(self) -> int:
        """Return an ample guess at the memory of a pass with gradients, in float32 and with no layer folded."""
        if not self.has_gradient:
            return 64 * self.probe().nbytes
        one, two = (
            bytes_kept_for_gradient(partial(self, unprepared=True), self.probe().repeat(count, 1, 1, 1))
            for count in (1, 2)
        )
        # The floor is for rendering.
        return max(two - one, 64 * self.probe().nbytes)

    @cached_property
    def has_gradient(self) -> bool:
        # A dark and a bright probe too, since one image may saturate the scores.
        probes = (self.probe(), self.probe() / 8, 1 - self.probe() / 8)
        try:
            return any(gradient_of(self, probe).any() for probe in probes)
        except RuntimeError as error:
            if "requires grad" not in str(error):  # As from a forward pass through NumPy.
                raise
            return False

    def check_gradient(self) -> None:
        """Refuse a model without a gradient, since a patch would learn nothing and it would pass for robust."""
        if not self.has_gradient:
            raise InputError(
                f"The scores of {self.name} have no gradient, so no patch can be made against it. "
                + self.gradient_advice
            )

    def add_response_to_fingerprint(self) -> None:
        """An edit to a user's forward shows in neither the layers nor the weights. Other rounding at worst refits."""
        self.fingerprint = digest(self.fingerprint, self.response().half().tolist())

    def probe(self) -> Tensor:
        """Return a fixed batch of one noise image."""
        return torch.rand(1, 3, *self.image_size, generator=torch.Generator().manual_seed(0)).to(self.device)


class VictimSource(Schema):
    """The `victim` group."""

    task: ClassVar[Task] = CLASSIFICATION
    takes_bfloat16: ClassVar[bool] = True

    min_accuracy: Annotated[float, Field(ge=0, le=1)] | None = None

    @abstractmethod
    def load(self) -> Victim: ...


def weights_digest(model: nn.Module) -> str:
    hasher = hashlib.sha256()
    for tensor in model.state_dict().values():
        hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
