"""PAD's two heat maps, and the coarse region that it takes from them."""

from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchsweep.defenses.windows import as_array, entropy, grey_windows, painted, smallest_window

QUALITIES, SMOOTHING, SHRINKAGE = range(51, 101), 17, 4
# The operation, its kernel's side in eightieths of the image, and its repeats.
CLEANING = [(cv2.MORPH_OPEN, 2, 1), (cv2.MORPH_CLOSE, 1, 2), (cv2.MORPH_OPEN, 3, 2)]


def mutual_information(first: Tensor, second: Tensor) -> Tensor:
    """Return the mutual information, in bits, of grey levels that are paired along the last axis."""
    return (entropy(first) + entropy(second) - entropy(256 * first + second)).clamp(min=0)


def information_map(image: Tensor) -> np.ndarray:
    """Return each window's mean mutual information with its four neighbours.

    A high value is suspicious, since so few samples mostly measure entropy.
    """
    stride = smallest_window(image) // 2
    windows = grey_windows(image, stride, 2 * stride)
    total, neighbours = torch.zeros(2, *windows.shape[:2], dtype=torch.float64)
    # Two strides make one window's width.
    pairs: list[tuple[Any, Any]] = [(np.s_[:-2], np.s_[2:]), (np.s_[:, :-2], np.s_[:, 2:])]
    for near, far in pairs:
        shared = mutual_information(windows[near], windows[far])
        for part in (near, far):
            total[part] += shared
            neighbours[part] += 1
    return painted(total / neighbours.clamp(min=1), stride, image).float().numpy()


def recompression_map(image: Tensor) -> np.ndarray:
    """Return how much saving as a JPEG changes each place, averaged over the qualities."""
    pixels = cv2.cvtColor(as_array(image), cv2.COLOR_RGB2BGR)
    (height, width), maps = pixels.shape[:2], []
    trim = min(SMOOTHING // 2, (min(height, width) - 1) // 2)
    for quality in QUALITIES:
        saved: Any = cv2.imdecode(
            cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR
        )
        squares = np.square(pixels.astype(np.float32) - saved).sum(axis=2)
        smooth = _stretched(cv2.blur(squares, (SMOOTHING, SMOOTHING))[trim : height - trim, trim : width - trim])
        maps.append(smooth[::SHRINKAGE, ::SHRINKAGE])
    mean = torch.from_numpy(np.mean(maps, axis=0))
    return functional.interpolate(mean[None, None], (height, width), mode="bilinear")[0, 0].numpy()


def heat_map(image: Tensor, information_weight: float) -> np.ndarray:
    information, recompression = _stretched(information_map(image)), _stretched(recompression_map(image))
    return information_weight * information + (1 - information_weight) * recompression


def hottest(heat: np.ndarray, percentile: float) -> np.ndarray:
    return heat > np.percentile(heat, percentile)


def cleaned(mask: np.ndarray) -> Tensor:
    region: Any = mask.astype(np.uint8)
    unit = max(1, min(mask.shape) // 80)
    for operation, side, repeats in CLEANING:
        region = cv2.morphologyEx(region, operation, np.ones((side * unit,) * 2, np.uint8), iterations=repeats)
    return torch.from_numpy(region > 0)


def _stretched(values: np.ndarray) -> np.ndarray:
    """Rescale a map to [0, 1]. A flat map stays flat, since what varies in it is rounding."""
    span = np.ptp(values)
    return (values - values.min()) / span if span > 1e-5 * np.abs(values).max() else np.zeros_like(values)
