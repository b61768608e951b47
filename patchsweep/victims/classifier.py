"""The classifier under attack, as the rest of the pipeline sees it."""

import hashlib
from abc import abstractmethod
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor, nn

from patchsweep.hashing import digest
from patchsweep.schema import Schema
from patchsweep.victims.classes import Classes
from patchsweep.victims.prepare import prepare


@dataclass(frozen=True)
class Preprocessing:
    """How the weights expect their input, in timm's terms."""

    input_size: tuple[int, int, int]
    interpolation: str
    crop_pct: float
    crop_mode: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @cached_property
    def _resize_and_crop(self) -> nn.Module:
        return create_transform(**asdict(self), normalize=False)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Resize and crop to (3, H, W) bytes. Normalising is left to the classifier, after the patch."""
        return self._resize_and_crop(image).numpy()


class Classifier(nn.Module):
    """Maps (N, 3, H, W) images in [0, 1] to logits. Frozen, and always in eval mode."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, model: nn.Module, preprocessing: Preprocessing, classes: Classes) -> None:
        super().__init__()
        self.name, self.preprocessing, self.classes = name, preprocessing, classes
        self.image_size = preprocessing.input_size[1:]
        self.fingerprint = digest(repr(model), _weights_digest(model), asdict(preprocessing))
        self.model = prepare(model, preprocessing.input_size)
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1))
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))


class VictimSource(Schema):
    """The `victim` group."""

    @abstractmethod
    def load(self) -> Classifier: ...


def _weights_digest(model: nn.Module) -> str:
    hasher = hashlib.sha256()
    for tensor in model.state_dict().values():
        hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
