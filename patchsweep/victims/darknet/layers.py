"""Darknet's layers, each made from its section of a .cfg."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.runtime.devices import to_device_of
from patchsweep.victims.darknet.cfg import Section

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, 0.1, inplace=True),
    "relu": nn.ReLU,
    "logistic": nn.Sigmoid,
    "mish": nn.Mish,
    "swish": nn.SiLU,
}
# A box of e¹⁰ anchors is cut to the image anyway, and a larger exponent could overflow.
LARGEST_EXPONENT = 10


def _activation(section: Section, default: str) -> nn.Module:
    name = section.text("activation", default).lower()
    if name not in ACTIVATIONS:
        raise section.error(f"activation={name} is not supported. These are: {', '.join(ACTIVATIONS)}.", "activation")
    return ACTIVATIONS[name]()


class Convolution(nn.Sequential):
    """Its weights stay unallocated until a file fills them. Batch normalisation is folded into them then."""

    keys = frozenset({"filters", "size", "stride", "pad", "padding", "groups", "batch_normalize", "activation"})

    def __init__(self, section: Section, channels: int) -> None:
        size, filters, groups = section.whole("size", 1), section.whole("filters", 1), section.whole("groups", 1)
        if channels % groups or filters % groups:
            raise section.error(f"groups={groups} must divide its {channels} inputs and {filters} filters.", "groups")
        padding = size // 2 if section.whole("pad", 0, least=0) else section.whole("padding", 0, least=0)
        conv = nn.Conv2d(channels, filters, size, section.whole("stride", 1), padding, groups=groups, device="meta")
        super().__init__(conv, _activation(section, "logistic"))
        self.is_normalised = bool(section.whole("batch_normalize", 0, least=0))

    @property
    def conv(self) -> Any:
        return self[0]


class MaxPool(nn.MaxPool2d):
    """Darknet pads by size − 1 in all, the odd cell going to the right and the bottom."""

    keys = frozenset({"size", "stride", "padding"})

    def __init__(self, section: Section) -> None:
        stride = section.whole("stride", 1)
        size = section.whole("size", stride)
        total = section.whole("padding", size - 1, least=0, most=size - 1)
        super().__init__(size, stride)
        self.margins = (total // 2, total - total // 2) * 2

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(functional.pad(input, self.margins, value=-math.inf))

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, {self.stride}, {self.margins}"


class Reorg(nn.Module):
    """YOLOv2's is no space-to-depth: it reads the memory as fewer and larger planes, and the weights rely on that."""

    keys = frozenset({"stride"})

    def __init__(self, section: Section) -> None:
        super().__init__()
        self.stride = section.whole("stride", 1)

    def forward(self, input: Tensor) -> Tensor:
        (count, channels, height, width), step = input.shape, self.stride
        planes = input.reshape(count, channels // step**2, height, step, width, step).permute(0, 3, 5, 1, 2, 4)
        return planes.reshape(count, channels * step**2, height // step, width // step)

    def extra_repr(self) -> str:
        return str(self.stride)


class Join(nn.Module):
    """A layer that takes the outputs of the earlier layers `sources`."""

    def __init__(self, section: Section, key: str, index: int) -> None:
        super().__init__()
        self.sources = [number if number >= 0 else index + number for number in section.numbers(key, int)]
        if not all(0 <= source < index for source in self.sources):
            raise section.error(f"{key}={section.text(key)} must name earlier layers; this is layer {index}.", key)


class Route(Join):
    keys = frozenset({"layers", "groups", "group_id"})

    def __init__(self, section: Section, index: int) -> None:
        super().__init__(section, "layers", index)
        self.groups = section.whole("groups", 1)
        self.group = section.whole("group_id", 0, least=0, most=self.groups - 1)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.unflatten(1, (self.groups, -1))[:, self.group] for tensor in inputs], dim=1)

    def extra_repr(self) -> str:
        return f"{self.sources}, {self.group} of {self.groups}"


class Shortcut(Join):
    keys = frozenset({"from", "activation"})

    def __init__(self, section: Section, index: int) -> None:
        super().__init__(section, "from", index)
        self.sources.append(index - 1)
        self.activation = _activation(section, "linear")

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """As in Darknet, the sum has the previous layer's channels, of which the first ones get the others added."""
        *earlier, total = inputs
        for tensor in earlier:
            if tensor.shape[2:] != total.shape[2:]:
                raise RuntimeError("a shortcut between feature maps of different sizes is not supported")
            if lacking := total.shape[1] - tensor.shape[1]:
                tensor = functional.pad(tensor, (0, 0, 0, 0, 0, lacking))  # A negative amount cuts channels off.
            total = total + tensor
        return self.activation(total)

    def extra_repr(self) -> str:
        return str(self.sources)


class Head(nn.Module):
    """[region], whose anchors are in cells, or [yolo], whose anchors are in pixels."""

    def __init__(self, section: Section, channels: int) -> None:
        super().__init__()
        # Most of a head's many keys serve training alone, so it names those that it cannot honour.
        section.refuse({"tree", "map", "background", "classfix", "embedding_layer"})
        section.whole("coords", 4, least=4, most=4)
        self.classes, self.in_cells = section.whole("classes", 20), section.kind == "region"
        self.exclusive = self.in_cells and bool(section.whole("softmax", 0, least=0))
        self.new_coords = not self.in_cells and bool(section.whole("new_coords", 0, least=0))
        self.stretch = section.numbers("scale_x_y", float, 1)[0]
        sides, count = section.numbers("anchors", float), section.whole("num", 1)
        mask = section.numbers("mask", int) if "mask" in section.settings else range(count)
        if len(sides) != 2 * count or not all(0 <= index < count for index in mask):
            raise section.error(f"num={count} needs {count} pairs of anchors, and a mask below {count}.", "anchors")
        self.anchors = [sides[2 * index : 2 * index + 2] for index in mask]
        if channels != (needed := len(mask) * (5 + self.classes)):
            raise section.error(
                f"{len(mask)} anchors with classes={self.classes} need filters={needed} before it, not {channels}."
            )

    def forward(self, input: Tensor, image_size: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return corners, scores and objectness in float32, by row, column and anchor."""
        rows, columns = input.shape[2:]
        raw = input.permute(0, 2, 3, 1).float().unflatten(3, (len(self.anchors), -1))
        offset, size, objectness, classes = raw.split([2, 2, 1, self.classes], dim=4)
        cell = to_device_of([image_size[1] / columns, image_size[0] / rows], raw)
        grid = torch.meshgrid(*(torch.arange(n, device=raw.device) for n in (columns, rows)), indexing="xy")
        centre = (torch.stack(grid, dim=2)[:, :, None] + 0.5 + self.stretch * (offset.sigmoid() - 0.5)) * cell
        growth = (2 * size.sigmoid()) ** 2 if self.new_coords else size.clamp(max=LARGEST_EXPONENT).exp()
        half = growth * to_device_of(self.anchors, raw) * (cell if self.in_cells else 1) / 2
        objectness = objectness.sigmoid()
        scores = objectness * (classes.softmax(dim=4) if self.exclusive else classes.sigmoid())
        corners = torch.cat([centre - half, centre + half], dim=4)
        return corners.flatten(1, 3), scores.flatten(1, 3), objectness.flatten(1)

    def extra_repr(self) -> str:
        return f"{self.anchors}, {self.classes}, {self.in_cells}, {self.exclusive}, {self.stretch}" + (
            ", new_coords" * self.new_coords
        )
