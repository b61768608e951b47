"""Convolutions that are quicker on a CPU because their weights never change.

PyTorch lays a convolution's weights out for oneDNN anew in every pass, which is costly at small batches.
Here that happens once, for the forward pass and for the input gradient, which is a convolution too.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.runtime.devices import quick_kernels
from patchsweep.victims import winograd

# The operators that torch.compile itself uses for frozen weights.
ONEDNN = torch.ops.mkldnn
NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
Weight = Callable[[], Tensor]


def freeze_convolutions(model: nn.Module) -> nn.Module:
    """Replace, in place, each convolution that FrozenConv can stand in for."""
    if _operators_work():
        for name, conv in list(model.named_modules()):
            if type(conv) is nn.Conv2d and _is_suitable(conv):
                model.set_submodule(name, FrozenConv(conv))
    return model


def _operators_work() -> bool:
    """Try each path against autograd, since the operators are private and may differ in another PyTorch."""
    try:
        dtypes = [torch.float32] + [torch.bfloat16] * ONEDNN._is_mkldnn_bf16_supported()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            for dtype, (channels, stride) in itertools.product(dtypes, [(3, 2), (4, 2), (4, 1)]):
                conv, images = nn.Conv2d(channels, 4, 3, stride, 1), torch.randn(1, channels, 6, 6, requires_grad=True)
                outputs = (_Convolve.apply(images.to(dtype), FrozenConv(conv)).float(), conv(images))
                gradients = [torch.autograd.grad(output.square().sum(), images)[0] for output in outputs]
                for ours, expected in (outputs, gradients):
                    torch.testing.assert_close(ours, expected, atol=0.05, rtol=0.05)
    except Exception:  # A missing or changed operator can raise anything.
        return False
    return True


def _is_suitable(conv: nn.Conv2d) -> bool:
    radius = conv.kernel_size[0] // 2
    centred = conv.kernel_size == (2 * radius + 1,) * 2 and conv.padding == (radius, radius)
    plain = (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
    return centred and plain and conv.stride in [(1, 1), (2, 2)]


class FrozenConv(nn.Module):
    """Gives `conv`'s output and input gradient, and no gradient for its weights."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv, self.radius, self.stride = conv, conv.kernel_size[0] // 2, conv.stride[0]
        self.suits_winograd = winograd.suits(conv)
        self.point_bias = (
            winograd.transformed_bias(conv.bias) if self.suits_winograd and conv.bias is not None else None
        )
        self._packed: dict[tuple[str, torch.dtype], tuple[object, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": {}}  # oneDNN's layouts cannot be pickled for a DDP rank.

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_cpu or torch.compiler.is_compiling():
            return self.conv(images)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype
        has_kernel = dtype == torch.float32 or (dtype == torch.bfloat16 and ONEDNN._is_mkldnn_bf16_supported())
        if not has_kernel:
            return self.conv(images)
        return _Convolve.apply(images.to(dtype), self)

    def output(self, images: Tensor) -> Tensor:
        bias = None if self.conv.bias is None else self.conv.bias.to(images.dtype)
        return self._plain_or_winograd("forward", images, lambda: self.conv.weight, bias)

    def input_gradient(self, gradient: Tensor, height: int, width: int) -> Tensor:
        if self.stride == 1:
            return self._plain_or_winograd("backward", gradient, self._flipped, None)
        if self.conv.in_channels == 3 and self.radius % 2 == 1:
            blocks = self._convolve("backward", gradient, self._by_block, None, (self.radius + 1) // 2, 1)
            return functional.pixel_shuffle(blocks.contiguous(), 2)[..., 2 : 2 + height, 2 : 2 + width]
        geometry = ([self.radius] * 2, [1 - height % 2, 1 - width % 2], [2, 2], [1, 1], 1)
        packed = self._pack(
            "backward", ONEDNN._reorder_convolution_transpose_weight, gradient, lambda: self.conv.weight, geometry
        )
        return ONEDNN._convolution_transpose_pointwise(
            _channels_last(gradient), packed, None, *geometry, *NO_ACTIVATION
        )

    def _plain_or_winograd(self, name: str, inputs: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        is_allowed = self.suits_winograd and quick_kernels.get() and inputs.dtype == torch.float32
        if not is_allowed or min(inputs.shape[2:]) < winograd.SMALLEST_SIDE:
            return self._convolve(name, inputs, weight, bias, self.radius, self.stride)
        grouped = (lambda: winograd.transformed_weight(weight()), None if bias is None else self.point_bias)
        return winograd.convolve(
            inputs, lambda x: self._convolve(f"{name} winograd", x, *grouped, 0, 1, winograd.POINTS)
        )

    def _convolve(
        self, name: str, inputs: Tensor, weight: Weight, bias: Tensor | None, padding: int, stride: int, groups: int = 1
    ) -> Tensor:
        geometry = ([padding] * 2, [stride] * 2, [1, 1], groups)
        packed = self._pack(name, ONEDNN._reorder_convolution_weight, inputs, weight, geometry)
        return ONEDNN._convolution_pointwise(_channels_last(inputs), packed, bias, *geometry, *NO_ACTIVATION)

    def _pack(self, name: str, reorder: Any, inputs: Tensor, weight: Weight, geometry: tuple) -> Tensor:
        # The best layout depends on the threads and, for many groups, the shape. Another is converted in every pass.
        key, suited = (name, inputs.dtype), (torch.get_num_threads(), geometry[-1] > 1 and inputs.shape)
        if key not in self._packed or self._packed[key][0] != suited:
            packed = reorder(_channels_last(weight().detach().to(inputs.dtype)), *geometry, [*inputs.shape])
            self._packed[key] = suited, packed
        return self._packed[key][1]

    def _flipped(self) -> Tensor:
        return self.conv.weight.flip(2, 3).transpose(0, 1)

    def _by_block(self) -> Tensor:
        """One output per colour and place in a 2 × 2 block: twelve channels fill the CPU's lanes better than three."""
        taps = functional.pixel_unshuffle(functional.pad(self.conv.weight.flip(2, 3), (0, 1, 0, 1)), 2)
        return taps.unflatten(1, (-1, 4)).flip(2).flatten(1, 2).transpose(0, 1)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, layer: FrozenConv) -> Tensor:
        context.layer, context.size = layer, images.shape[-2:]
        return layer.output(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.input_gradient(gradient, *context.size), None
