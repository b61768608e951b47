"""Convolutions that are quicker on a CPU because their weights never change.

PyTorch lays a convolution's weights out for oneDNN anew in every pass, which is costly at small batches.
Here that happens once, for the forward pass and for the input gradient, which is a convolution too.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def freeze_convolutions(model: nn.Module) -> nn.Module:
    """Replace, in place, each convolution that FrozenConv can stand in for."""
    if torch.backends.mkldnn.is_available():
        for name, conv in list(model.named_modules()):
            if type(conv) is nn.Conv2d and _is_suitable(conv):
                model.set_submodule(name, FrozenConv(conv))
    return model


def _is_suitable(conv: nn.Conv2d) -> bool:
    radius = conv.kernel_size[0] // 2
    centred = conv.kernel_size == (2 * radius + 1,) * 2 and conv.padding == (radius, radius)
    plain = (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
    is_stem = conv.stride == (2, 2) and conv.in_channels == 3 and radius % 2 == 1
    return centred and plain and (conv.stride == (1, 1) or is_stem)


class FrozenConv(nn.Module):
    """Gives `conv`'s output and input gradient, and no gradient for its weights."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self._packed: dict[tuple[bool, torch.dtype], tuple[Tensor, Tensor | None]] = {}

    def forward(self, images: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype
        if images.is_cpu and (dtype == torch.float32 or (dtype == torch.bfloat16 and _has_bfloat16())):
            return _Convolve.apply(images.to(dtype), self)
        return self.conv(images)

    def run(self, inputs: Tensor, *, backward: bool) -> Tensor:
        size, step = self.conv.kernel_size[0], self.conv.stride[0]
        padding, stride = (((size + 1) // 4 if step == 2 else size // 2), 1) if backward else (size // 2, step)
        geometry = ([padding] * 2, [stride] * 2, [1, 1], 1)
        if (key := (backward, inputs.dtype)) not in self._packed:
            weight, bias = (self._backward_weight(), None) if backward else (self.conv.weight, self.conv.bias)
            weight = weight.detach().to(inputs.dtype).contiguous(memory_format=torch.channels_last)
            packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(inputs.shape))
            self._packed[key] = packed, None if bias is None else bias.detach().to(inputs.dtype)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(inputs, *self._packed[key], *geometry, "none", [], "")

    def _backward_weight(self) -> Tensor:
        """At stride 2, one output channel per colour and place in a 2 × 2 block of pixels.

        Twelve channels also fill the CPU's vector lanes far better than three.
        """
        flipped = self.conv.weight.flip(2, 3)
        if self.conv.stride == (2, 2):
            taps = functional.pixel_unshuffle(functional.pad(flipped, (0, 1, 0, 1)), 2)
            flipped = taps.unflatten(1, (-1, 4)).flip(2).flatten(1, 2)
        return flipped.transpose(0, 1)


def _has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, layer: FrozenConv) -> Tensor:
        context.layer, context.size = layer, images.shape[-2:]
        return layer.run(images, backward=False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient, (height, width) = context.layer.run(gradient, backward=True), context.size
        if context.layer.conv.stride == (2, 2):
            gradient = functional.pixel_shuffle(gradient, 2)[..., 2 : 2 + height, 2 : 2 + width]
        return gradient, None
