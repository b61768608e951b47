"""The classifier under attack, as the rest of the pipeline sees it."""

import hashlib
from abc import abstractmethod
from collections.abc import Set
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat
from timm.data import create_transform
from torch import Tensor, nn

from patchsweep.hashing import digest
from patchsweep.schema import Schema
from patchsweep.victims.classes import Classes
from patchsweep.victims.prepare import prepare

Side = Annotated[int, Field(ge=16, le=2048)]


@dataclass(frozen=True)
class Preprocessing:
    """How the weights expect their input, in timm's terms."""

    input_size: tuple[int, int, int]
    interpolation: str
    crop_pct: float
    crop_mode: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def of(config: dict[str, Any]) -> "Preprocessing":
        """From its fields, which JSON hands back as lists."""
        tuples: dict[str, Any] = {key: tuple(config[key]) for key in ("input_size", "mean", "std")}
        return Preprocessing(**config | tuples)

    @cached_property
    def _resize_and_crop(self) -> nn.Module:
        return create_transform(**asdict(self), normalize=False)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Resize and crop to (3, H, W) bytes. Normalising is left to the classifier, after the patch."""
        return self._resize_and_crop(image).numpy()


class InputSettings(Schema):
    """The preprocessing as users set it."""

    input_size: Side | tuple[Side, Side] | None
    crop_pct: Annotated[float, Field(ge=0.1, le=1)] | None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None
    mean: tuple[float, float, float] | None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None

    def over(self, of_weights: dict[str, Any]) -> Preprocessing:
        """Each setting left unset comes from the weights' own configuration."""
        config = of_weights | self.model_dump(include={"crop_pct", "interpolation", "mean", "std"}, exclude_none=True)
        size = self.input_size or config["input_size"][1:]
        return Preprocessing.of(config | {"input_size": (3, size, size) if isinstance(size, int) else (3, *size)})


class Classifier(nn.Module):
    """Maps (N, 3, H, W) images in [0, 1] to logits. Frozen, and always in eval mode."""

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
        """`source` holds the settings that load it again; `known_images`, short digests of its training photographs."""
        super().__init__()
        self.name, self.preprocessing, self.classes = name, preprocessing, classes
        self.source, self.known_images = source, known_images
        self.image_size = preprocessing.input_size[1:]
        self.weights_digest = weights_digest(model)
        self.fingerprint = digest(repr(model), self.weights_digest, asdict(preprocessing))
        self.model = prepare(model, preprocessing.input_size)
        self.memory_format = torch.contiguous_format if self.model is model else torch.channels_last
        self._original = [model]  # In a list, so that it is no submodule and stays out of moves and checkpoints.
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1))
        self.eval()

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

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.normalised(images))

    def logits(self, images: Tensor, *, unprepared: bool = False) -> Tensor:
        """The forward pass that results are judged by: float32, with no gradient."""
        # cuDNN would otherwise round convolutions to TF32.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits = self.original.to(self.device)(self.normalised(images)) if unprepared else self(images)
        # argmax would turn NaN into a class.
        if not logits.isfinite().all():
            raise FloatingPointError("The victim's outputs on an image are not finite.")
        return logits

    def predict(self, images: Tensor) -> Tensor:
        return self.logits(images).argmax(dim=1)

    def probe(self) -> Tensor:
        """A fixed batch of one noise image."""
        return torch.rand(1, 3, *self.image_size, generator=torch.Generator().manual_seed(0)).to(self.device)

    def response(self) -> Tensor:
        """Some logits of the probe. They tell apart models whose weights agree and whose `forward` does not."""
        return self.logits(self.probe())[0, :32].cpu()


class VictimSource(Schema):
    """The `victim` group."""

    @abstractmethod
    def load(self) -> Classifier: ...


def weights_digest(model: nn.Module) -> str:
    hasher = hashlib.sha256()
    for tensor in model.state_dict().values():
        hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
