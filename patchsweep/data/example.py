"""One image of a data set, held by reference so that memory does not grow with the set."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchsweep.data.decode import MOST_THREADS, inspect, read_photo
from patchsweep.data.near_copies import Appearance
from patchsweep.errors import InputError

Preprocess = Callable[[Image.Image], np.ndarray]
SHORT_DIGEST = 12
_photo_for_crops = lru_cache(maxsize=32)(read_photo)


class LabelledBox(NamedTuple):
    """An annotated object, in the pixels of its upright photograph."""

    left: float
    top: float
    right: float
    bottom: float
    label: int
    is_ignored: bool  # A crowd, or a difficult object. Finding it is neither right nor wrong.


@dataclass(frozen=True, slots=True)
class Example:
    path: Path
    source: str  # The file's path within the folder that it was listed from.
    digest: str  # Of the photograph's pixels.
    label: int | None = None
    crop: tuple[int, int, int, int] | None = None
    is_sized: bool = False  # It has the victim's size, and is not resized or cropped again.
    near_copy_of: str | None = None  # The source that names all the near-copies of this photograph.
    bit_depth: int | None = None  # Of a 16-bit file's values, where the user has said so.
    objects: tuple[LabelledBox, ...] | None = field(default=None, hash=False)  # None where it has no annotation.

    @property
    def truth(self) -> int | tuple[LabelledBox, ...] | None:
        return self.label if self.objects is None else self.objects

    @property
    def photograph(self) -> str:
        """The name of the photograph that it shows. Examples of one photograph are not independent samples."""
        return self.near_copy_of or self.source

    @property
    def size(self) -> tuple[int, int]:
        """The upright file's height and width."""
        return inspect(self.path, self.bit_depth).size

    @property
    def appearance(self) -> Appearance:
        return inspect(self.path, self.bit_depth).appearance

    @property
    def name(self) -> str:
        return self.source + self._crop_suffix

    @property
    def root(self) -> Path:
        """The folder that it was listed from."""
        return self.path.parents[self.source.count("/")]

    @property
    def identity(self) -> str:
        """A digest that is the same for the same picture, wherever its file lies."""
        return self.digest + self._crop_suffix + ("@sized" if self.is_sized else "")

    @property
    def short_digest(self) -> str:
        """What a patch file records of each photograph that it was trained on."""
        return self.digest[:SHORT_DIGEST]

    @property
    def _crop_suffix(self) -> str:
        return f"@{','.join(map(str, self.crop))}" if self.crop else ""

    def read(self) -> Image.Image:
        return _photo_for_crops(self.path).crop(self.crop) if self.crop else read_photo(self.path, self.bit_depth)

    def kept_if_sized(self, size: tuple[int, int]) -> Example:
        return replace(self, is_sized=not self.crop and self.size == size)

    def pixels(self, preprocess: Preprocess) -> np.ndarray:
        return np.asarray(self.read()).transpose(2, 0, 1).copy() if self.is_sized else preprocess(self.read())

    def tiles(self, cut: Preprocess) -> Tensor:
        """Return (n, 3, H, W) crops in [0, 1] that cover the whole picture, or none if the victim sees it whole."""
        return torch.empty(0) if self.is_sized else torch.from_numpy(cut(self.read())) / 255


def decoding_threads() -> ThreadPoolExecutor:
    """Return a pool with a thread for each core. Pillow releases the GIL, so they decode in parallel."""
    return ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS))


def load_batch(examples: Sequence[Example], preprocess: Preprocess) -> Tensor:
    """Return (N, 3, H, W) images in [0, 1]."""
    with decoding_threads() as pool:
        pixels = np.stack(list(pool.map(lambda example: example.pixels(preprocess), examples)))
    return torch.from_numpy(pixels).float().div_(255)


def batches(
    examples: Sequence[Example], preprocess: Preprocess, size: int = 16
) -> Iterator[tuple[Sequence[Example], Tensor]]:
    for start in range(0, len(examples), size):
        yield examples[start : start + size], load_batch(examples[start : start + size], preprocess)


def check_batch(images: Tensor) -> None:
    """Raise InputError unless a user's tensor is a batch of (N, 3, H, W) floats in [0, 1]."""
    is_batch = isinstance(images, Tensor) and images.ndim == 4 and images.shape[1] == 3 and images.numel() > 0
    if not (is_batch and images.is_floating_point() and -1e-4 <= images.min() <= images.max() <= 1 + 1e-4):
        raise InputError("images must be an (N, 3, H, W) float tensor in [0, 1], before any normalisation.")
