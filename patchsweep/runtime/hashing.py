"""Digests of plain data, and the random streams derived from them."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def digest(*parts: object) -> str:
    """Return the SHA-256 of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def pixels_digest(image: Tensor) -> str:
    return hashlib.sha256(image.cpu().contiguous().numpy().data).hexdigest()


def random_stream(*parts: object) -> np.random.Generator:
    """Return a generator that depends on `parts` alone, so no draw depends on what was drawn elsewhere."""
    return np.random.default_rng(int(digest(*parts), 16))
