"""A quicker input gradient for a model's first convolution.

Back-propagating a stride-2 convolution into three channels leaves most of a CPU's vector lanes idle. The same
gradient is an ordinary convolution into 12 channels, one per colour and position in a 2 × 2 block of pixels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def speed_up_stem(model: nn.Module) -> nn.Module:
    """Replace, in place, each plain odd-sized stride-2 convolution of an RGB image."""
    for name, conv in list(model.named_modules()):
        if type(conv) is nn.Conv2d and _is_stem(conv):
            model.set_submodule(name, Stem(conv))
    return model


def _is_stem(conv: nn.Conv2d) -> bool:
    radius = conv.kernel_size[0] // 2
    layout = (conv.in_channels, conv.groups, conv.stride, conv.dilation, conv.padding_mode)
    centred = conv.kernel_size == (2 * radius + 1,) * 2 and conv.padding == (radius, radius)
    return layout == (3, 1, (2, 2), (1, 1), "zeros") and centred and radius % 2 == 1


class Stem(nn.Module):
    """`conv`, for frozen weights."""

    block_weight: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        # Flipped and padded to an even size, the kernel's odd and even taps serve the two pixels of a block.
        flipped = functional.pad(conv.weight.detach().flip(2, 3), (0, 1, 0, 1))
        blocks = functional.pixel_unshuffle(flipped, 2)
        outputs, _, taps, _ = blocks.shape
        blocks = blocks.view(outputs, 3, 4, taps, taps).flip(2).flatten(1, 2)
        self.register_buffer("block_weight", blocks.transpose(0, 1).contiguous())

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad and images.is_cpu:
            return _StemFunction.apply(images, self)
        return self.conv(images)


class _StemFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, stem: Stem) -> Tensor:
        context.block_weight, context.size = stem.block_weight, images.shape[-2:]
        return stem.conv(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        weight, (height, width) = context.block_weight.to(gradient.dtype), context.size
        blocks = functional.conv2d(gradient, weight, padding=weight.shape[-1] // 2)[..., 1:, 1:]
        return functional.pixel_shuffle(blocks, 2)[..., :height, :width], None
