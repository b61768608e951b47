"""Defenses that replace the pixels that they suspect, and then ask the victim."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from patchsweep.defenses.base import DefendedModel


class MaskingModel(DefendedModel, ABC):
    @abstractmethod
    def masks(self, image: Tensor, values: Sequence[float]) -> Sequence[Tensor]:
        """Return an (H, W) mask for each value of the hyperparameter. The image and the masks are on the CPU."""

    @abstractmethod
    def filled(self, image: Tensor, mask: Tensor) -> Tensor:
        """Return the image with its masked pixels replaced."""

    def predict_at(self, image: Tensor, values: Sequence[float]) -> list[Tensor]:
        image = image.cpu()
        masks = self.masks(image.clone(), values)
        keys = [mask.numpy().tobytes() for mask in masks]
        distinct = dict(zip(keys, masks, strict=True))
        copies = (self._masked(image, mask) for mask in distinct.values())
        predictions = dict(zip(distinct, self.victim.predict_each(copies), strict=True))
        return [predictions[key] for key in keys]

    def purify(self, images: Tensor) -> Tensor:
        return torch.stack([self._masked(one, self.masks(one, [self.value])[0]) for one in images.cpu()]).to(images)

    def _masked(self, image: Tensor, mask: Tensor) -> Tensor:
        return self.filled(image.clone(), mask) if mask.any() else image
