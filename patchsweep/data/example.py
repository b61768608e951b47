"""One image of a data set, held by reference so that memory does not grow with the set."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchsweep.data.decode import MOST_THREADS, read_photo

Preprocess = Callable[[Image.Image], np.ndarray]
_photo_for_crops = lru_cache(maxsize=32)(read_photo)


@dataclass(frozen=True, slots=True)
class Example:
    path: Path
    source: str  # The photograph's name. Examples with one source are not independent samples.
    digest: str  # Of the photograph's pixels.
    label: int | None = None
    crop: tuple[int, int, int, int] | None = None

    @property
    def name(self) -> str:
        return self.source + self._crop_suffix

    @property
    def identity(self) -> str:
        """The same for the same picture, wherever its file lies."""
        return self.digest + self._crop_suffix

    @property
    def short_digest(self) -> str:
        """What a patch file records of each photograph that it was trained on."""
        return self.digest[:12]

    @property
    def _crop_suffix(self) -> str:
        return f"@{','.join(map(str, self.crop))}" if self.crop else ""

    def read(self) -> Image.Image:
        return _photo_for_crops(self.path).crop(self.crop) if self.crop else read_photo(self.path)


def load_batch(examples: Sequence[Example], preprocess: Preprocess) -> Tensor:
    """(N, 3, H, W) in [0, 1]. Pillow releases the interpreter's lock, so threads decode in parallel."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS)) as pool:
        pixels = np.stack(list(pool.map(lambda example: preprocess(example.read()), examples)))
    return torch.from_numpy(pixels).float().div_(255)
