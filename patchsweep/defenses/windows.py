"""Statistics of the grey levels in sliding windows, which Jedi and PAD share."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from patchsweep.transforms.patch import to_bytes


def as_array(image: Tensor) -> np.ndarray:
    """Return an image as (H, W, 3) bytes."""
    return to_bytes(image).permute(1, 2, 0).contiguous().numpy()


def smallest_window(image: Tensor) -> int:
    return max(8, 2 * math.ceil(max(image.shape[1:]) / 200))


def grey_windows(image: Tensor, stride: int, side: int) -> Tensor:
    """Return (rows, columns, side²) grey levels, with the image mirrored by at least `stride` at each edge."""
    grey = cv2.cvtColor(as_array(image), cv2.COLOR_RGB2GRAY)
    margins = [(stride, max(stride, side - stride - length)) for length in grey.shape]
    padded = torch.from_numpy(np.pad(grey, margins, "symmetric")).int()
    return padded.unfold(0, side, stride).unfold(1, side, stride).flatten(2)


def entropy(samples: Tensor) -> Tensor:
    """Return the entropy in bits along the last axis. Counting by rank saves a histogram of 65,536 bins."""
    ordered = torch.from_numpy(np.sort(samples.numpy(), axis=-1))
    counts = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)
    return (samples.shape[-1] / counts.double()).log2().mean(dim=-1)


def painted(values: Tensor, stride: int, image: Tensor) -> Tensor:
    """Return (H, W) values, each that of the last window that covers the pixel."""
    rows, columns = (
        (torch.arange(length) // stride + 1).clamp(max=count - 1)
        for length, count in zip(image.shape[1:], values.shape, strict=True)
    )
    return values[rows][:, columns]
