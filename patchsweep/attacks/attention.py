"""A loss that draws a transformer's attention to a patch, after Lovisotto et al. (2022).

The gradient of the output hardly passes through the attention weights, so a plain attack leaves them unused.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

SOFTMAXES = (torch.softmax, Tensor.softmax, functional.softmax)
# Fewer tokens than this are no grid over an image.
FEWEST_TOKENS = 9


class Attention(TorchFunctionMode):
    """Collects the (N, heads, T, T) logits of each global self-attention in a forward pass of N images."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.layers = count, list[Tensor]()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        logits = None
        if func is functional.scaled_dot_product_attention and len(args) >= 2 and args[0].shape == args[1].shape:
            logits = _similarities(args[0], args[1])
        elif func is functional.multi_head_attention_forward and args[0].shape == args[1].shape and args[5] is not None:
            heads, weights, biases = args[4], args[5].chunk(3), [None] * 3 if args[6] is None else args[6].chunk(3)
            projected = (functional.linear(args[n], weights[n], biases[n]) for n in (0, 1))
            logits = _similarities(*(one.unflatten(-1, (heads, -1)).movedim(0, -2) for one in projected))
        elif func in SOFTMAXES and args:
            logits = args[0]
        # Attention within windows has more rows than there are images.
        is_global = logits is not None and logits.ndim == 4 and len(logits) == self.count
        if logits is not None and is_global and logits.shape[2] == logits.shape[3] >= FEWEST_TOKENS:
            self.layers.append(logits)
        return func(*args, **kwargs or {})

    def loss(self, masks: Tensor) -> Tensor:
        """Return (N,) losses that fall as all queries turn to the key that the (N, 1, H, W) masks cover most."""
        losses, (height, width) = [], masks.shape[2:]
        for logits in self.layers:
            rows = max(1, int(math.sqrt(logits.shape[3] * height / width)))
            columns = min(round(rows * width / height), logits.shape[3] // rows)
            cover = functional.adaptive_avg_pool2d(masks.float(), (rows, columns)).flatten(1)
            # Class and register tokens come before the grid.
            keys = cover.argmax(dim=1) + logits.shape[3] - rows * columns
            chosen = logits.float().log_softmax(dim=3)[torch.arange(len(keys), device=keys.device), :, :, keys]
            losses.append(-chosen.mean(dim=(1, 2)))
        return torch.stack(losses).mean(dim=0)


def _similarities(queries: Tensor, keys: Tensor) -> Tensor:
    return queries @ keys.mT / math.sqrt(queries.shape[-1])
