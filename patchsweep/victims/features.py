"""A layer's feature map, read off the forward pass that gives the prediction."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from patchsweep.errors import InputError, UnsuitableDefense
from patchsweep.runtime.devices import without_cudnn
from patchsweep.tasks.base import Predictions
from patchsweep.victims.base import Victim
from patchsweep.victims.layers import channel_sums_of, early_layers, find_layers, first_coarse_convolution

PROBES_TOGETHER, STRIP = 8, 32
# Before a layer's name, this asks for the sum of absolute values. Without an activation, the signs would cancel.
ABSOLUTE = "abs:"


class FeatureExtractor:
    """The output of `layer`, named as in the model that the user gave, summed over its channels."""

    def __init__(self, victim: Victim, layer: str | None) -> None:
        self.victim, self.layer = victim, layer or _default_layer(victim)
        self.module_name = self.layer.removeprefix(ABSOLUTE)
        self._module, self._unprepared = self._locate()
        self._sums = partial(channel_sums_of, [self._module], absolute=self.layer.startswith(ABSOLUTE))
        self._rows, self._columns = self._lines_seen(2), self._lines_seen(3)
        if max(self._rows.float().mean(), self._columns.float().mean()) >= 1 / 2:
            raise InputError(
                f"Each cell of the layer {self.layer} sees much of the image, so it cannot locate a patch. "
                f"Set defense.layer to an earlier one, such as {early_layers(victim)}."
            )

    @property
    def size(self) -> tuple[int, int]:
        return len(self._rows), len(self._columns)

    def __call__(self, images: Tensor) -> tuple[Predictions, Tensor]:
        """Return the victim's predictions and the (N, h, w) maps."""
        with self._sums() as collected:
            outputs = self.victim.outputs(images, unprepared=self._unprepared)
        return self.victim.decode(outputs), collected[self._module]

    def maps(self, images: Tensor) -> Tensor:
        """Return the maps alone, for the price of the layers up to this one."""
        with self._sums(stop=True) as collected:
            self.victim.outputs(images, unprepared=self._unprepared)
        return collected[self._module]

    def tracked_maps(self, images: Tensor) -> Tensor:
        """Return the maps with their gradient."""
        with self._sums(stop=True) as collected:
            self.victim(images, unprepared=self._unprepared)
        return collected[self._module]

    def receptive_field(self, cells: Tensor) -> Tensor:
        """Return the (H, W) mask of the receptive fields of the chosen (h, w) cells."""
        return self._rows.T.float() @ cells.float() @ self._columns.float() > 0

    def _locate(self) -> tuple[nn.Module, bool]:
        """If no prepared layer gives the named one's output, the unprepared model has to run."""
        [named], [twin] = find_layers(self.victim, [self.module_name], "defense.layer")
        return (named, True) if twin is None else (twin, False)

    def _lines_seen(self, dimension: int) -> Tensor:
        """Return which pixels each cell sees along one axis.

        A line of NaN shows in just the cells that depend on it.
        """
        length, across = self.victim.image_size[:: 1 if dimension == 2 else -1]
        lines = torch.eye(length, dtype=torch.bool)
        # A strip is far quicker than the whole image, if the model takes one and treats it alike.
        trial = lines[[0, length // 2, -1]]
        with suppress(RuntimeError, AssertionError, ValueError):
            if torch.equal(*(self._spread(trial, dimension, width) for width in (across, min(across, STRIP)))):
                across = min(across, STRIP)
        return torch.cat([self._spread(part, dimension, across) for part in lines.split(PROBES_TOGETHER)]).T

    def _spread(self, lines: Tensor, dimension: int, across: int) -> Tensor:
        """Return the (N, cells) that (N, pixels) lines reach."""
        probes = torch.where(lines, torch.nan, 0.5)[:, None, :, None].expand(-1, 3, -1, across)
        model = self.victim.original if self._unprepared else self.victim.model
        # cuDNN may convolve through a transform, which would spread NaN further.
        with self._sums(stop=True) as collected, torch.no_grad(), without_cudnn():
            model(self.victim.normalised((probes if dimension == 2 else probes.mT).to(self.victim.device)))
        return collected[self._module].isnan().any(dim=2 if dimension == 2 else 1).cpu()


# Every job of a sweep asks for the same one, and finding the receptive fields takes a probe for each line.
feature_extractor: Callable[[Victim, str | None], FeatureExtractor] = lru_cache(maxsize=1)(FeatureExtractor)


def _default_layer(victim: Victim) -> str:
    if layer := victim.early_layer() or first_coarse_convolution(victim):
        return ABSOLUTE * isinstance(victim.original.get_submodule(layer), nn.Conv2d) + layer
    raise UnsuitableDefense(
        f"{victim.name} has no {victim.usual_layer} and no strided convolution to take the feature map from. "
        f"Set defense.layer to an early layer, such as {early_layers(victim)}."
    )
