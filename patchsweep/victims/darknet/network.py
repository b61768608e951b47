"""A Darknet network, built from its sections and filled from its .weights."""

from collections.abc import Sequence, Set
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from patchsweep.errors import InputError, first_line
from patchsweep.victims.darknet.cfg import Section
from patchsweep.victims.darknet.layers import Convolution, Head, Join, MaxPool, Reorg, Route, Shortcut

KINDS = "convolutional, maxpool, route, shortcut, upsample, reorg, dropout, region and yolo"
TRAINING_KEYS = {"stopbackward", "onlyforward", "train_only_bn", "learning_rate", "burnin_update", "dont_update"}
# OpenCV's. Darknet's forks use values from about this to 1e-5.
BATCH_NORM_EPSILON = 1e-6


class Darknet(nn.Module):
    """Maps images in [0, 1] to Proposals. `layers` are numbered as Darknet numbers them."""

    def __init__(self, sections: Sequence[Section], image_size: tuple[int, int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        # Tensors without storage carry the shapes, so a wrong file is refused before anything is allocated.
        current = torch.empty(1, 3, *image_size, device="meta")
        outputs: list[Tensor] = []
        for index, section in enumerate(sections):
            self.layers.append(layer := _layer(section, index, current.shape[1]))
            try:
                if not isinstance(layer, Head):
                    current = layer([outputs[n] for n in layer.sources] if isinstance(layer, Join) else current)
            except RuntimeError as error:
                is_aligned = not any(side % 32 for side in image_size)
                raise section.error(
                    f"its inputs do not fit for images of {image_size[0]} × {image_size[1]} px ({first_line(error)}). "
                    + ("Check the layers that it joins." if is_aligned else "Most networks need multiples of 32.")
                ) from error
            outputs.append(current)
        classes = {layer.classes for layer in self.layers if isinstance(layer, Head)}
        if len(classes) != 1:
            problem = "heads with different numbers of classes" if classes else "no [yolo] or [region] layer"
            raise InputError(f"{sections[0].path} has {problem}. Give the .cfg of a YOLO detector.")
        self.classes = classes.pop()
        self._joined = {source for layer in self.layers if isinstance(layer, Join) for source in layer.sources}
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Head) and layer.new_coords:
                self._leave_sigmoid_to_head(index, sections[index])

    def _leave_sigmoid_to_head(self, index: int, section: Section) -> None:
        """With new_coords the convolution applies it, where bfloat16 would round a sure score's gradient away."""
        before = self.layers[index - 1]
        is_logistic = isinstance(before, Convolution) and isinstance(before[1], nn.Sigmoid)
        if not is_logistic or {index - 1, index} & self._joined:
            raise section.error(
                "new_coords=1 needs a [convolutional] before it, with activation=logistic, that feeds no other layer.",
                "new_coords",
            )
        before[1] = nn.Identity()  # type: ignore[operator]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        current, proposals = images, []
        outputs: dict[int, Tensor] = {}
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Head):
                proposals.append(layer(current, images.shape[2:]))
            else:
                current = layer([outputs[n] for n in layer.sources] if isinstance(layer, Join) else current)
            if index in self._joined:
                outputs[index] = current
        return tuple(torch.cat(part, dim=1) for part in zip(*proposals, strict=True))

    def load_weights(self, path: Path, cfg: Path) -> None:
        blocks = [layer for layer in self.layers if isinstance(layer, Convolution)]
        # Per convolution: biases; with batch normalisation also scales, means and variances; then the kernels.
        counts = [
            [block.conv.out_channels] * (4 if block.is_normalised else 1) + [block.conv.weight.numel()]
            for block in blocks
        ]
        values = _read_weights(path, cfg, sum(map(sum, counts)))
        self.to_empty(device="cpu").requires_grad_(False)
        for block, own, sizes in zip(blocks, values.split([*map(sum, counts)]), counts, strict=True):
            bias, *statistics, kernels = own.double().split(sizes)
            kernels = kernels.view(block.conv.weight.shape)
            if statistics:
                scale, mean, variance = statistics
                if variance.min() < 0:
                    raise InputError(f"{path} does not match {cfg}: its numbers give a negative variance. {_ADVICE}")
                factor = scale / (variance + BATCH_NORM_EPSILON).sqrt()
                bias, kernels = bias - mean * factor, kernels * factor.view(-1, 1, 1, 1)
            block.conv.weight.copy_(kernels)
            block.conv.bias.copy_(bias)


_ADVICE = "Give the .weights that were trained with this .cfg, and check that the download is whole."


def _read_weights(path: Path, cfg: Path, count: int) -> Tensor:
    try:
        major, minor = [*np.fromfile(path, "<i4", 2).tolist(), 0, 0][:2]
        # After the version comes the number of images seen, which version 0.2 widened to 64 bits.
        header = 20 if major * 10 + minor >= 2 else 16
        if (size := path.stat().st_size) != header + 4 * count:
            raise InputError(
                f"{path} does not match {cfg}: it has {size:,} bytes, not {header + 4 * count:,}. {_ADVICE}"
            )
        return torch.from_numpy(np.fromfile(path, "<f4", offset=header))
    except OSError as error:
        raise InputError(f"Cannot read victim.checkpoint={path} ({error.strerror}). Check the path.") from error


def _layer(section: Section, index: int, channels: int) -> nn.Module:
    def only(keys: Set[str]) -> Section:
        section.refuse(section.settings.keys() - keys - TRAINING_KEYS)
        return section

    match section.kind:
        case "convolutional" | "conv":
            return Convolution(only(Convolution.keys), channels)
        case "maxpool" | "max":
            return MaxPool(only(MaxPool.keys))
        case "route":
            return Route(only(Route.keys), index)
        case "shortcut":
            return Shortcut(only(Shortcut.keys), index)
        case "upsample":
            return nn.Upsample(scale_factor=only({"stride"}).whole("stride", 2, most=64))
        case "reorg":
            return Reorg(only(Reorg.keys))
        case "dropout":
            return nn.Identity()
        case "region" | "yolo":
            return Head(section, channels)
    raise section.error(f"this layer is not supported. These are: {KINDS}.")
