"""The detector's clean and attacked examples.

It sees only an early layer, where a patch looks the same whichever image it was made for. So a few optimised patches,
pasted on many images, teach it as much as attacking each of them would.
"""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from patchsweep.data.example import Example
from patchsweep.defenses.saliuitl.ensemble import Ensemble
from patchsweep.defenses.saliuitl.own_attacks import Paste
from patchsweep.runtime.hashing import random_stream
from patchsweep.victims.features import FeatureExtractor

SMALLEST_CROP, PAIRS_TOGETHER = 0.7, 8


def paired_curves(
    extractor: FeatureExtractor,
    ensemble: Ensemble,
    examples: Sequence[Example],
    pastes: Sequence[Paste],
    views: int,
    seed: int,
    bar: tqdm,
) -> np.ndarray:
    """Return (N, views, 2, attributes, T) curves of each view, clean and patched. The first is uncropped."""
    preprocess = extractor.victim.preprocessing
    # Allocated once: small arrays kept between forward passes can pin gigabytes of freed heap.
    curves = np.empty((len(examples), 2 * views, len(ensemble.attributes), ensemble.thresholds))
    for example, rows in zip(examples, curves, strict=True):
        random, photo = random_stream(seed, "detector samples", example.identity), example.read()
        for start in range(0, views, PAIRS_TOGETHER):
            images = []
            for view in range(start, min(views, start + PAIRS_TOGETHER)):
                pixels = preprocess(_cropped(photo, random)) if view else example.pixels(preprocess)
                clean = torch.from_numpy(pixels) / 255
                images += [clean, pastes[int(random.integers(len(pastes)))](clean, random)]
            maps = extractor.maps(torch.stack(images).to(extractor.victim.device)).cpu().numpy()
            rows[2 * start : 2 * start + len(images)] = ensemble.curves(maps)
            bar.update(len(images))
    return curves.reshape(len(examples), views, 2, *curves.shape[2:])


def _cropped(photo: Image.Image, random: np.random.Generator) -> Image.Image:
    width, height = (max(1, round(side * random.uniform(SMALLEST_CROP, 1))) for side in photo.size)
    left, top = int(random.integers(photo.width - width + 1)), int(random.integers(photo.height - height + 1))
    return photo.crop((left, top, left + width, top + height))
