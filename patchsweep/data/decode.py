"""Image files as a viewer shows them."""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from patchsweep.errors import InputError, first_line

MAX_PIXELS = 80_000_000
# Resizing the shorter side up would turn a thin strip into a huge image.
MAX_ASPECT_RATIO = 100
# Each thread may hold an image of the largest size.
MOST_THREADS = 4
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")


def read_image(path: Path) -> Image.Image:
    """An upright 8-bit image: RGBA if the file has transparency, else RGB."""
    too_large = f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise InputError(f"{path} is over the limit of {MAX_ASPECT_RATIO}:1 in aspect ratio")
            if image.mode in ("I", "F"):
                raise InputError(f"{path} has 32-bit pixels, whose range is unknown")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            return image.convert("RGBA" if image.has_transparency_data else "RGB")
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image in a known format") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)})") from error


def read_photo(path: Path) -> Image.Image:
    """An RGB image, with any transparency laid over white."""
    image = read_image(path)
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def pixel_digest(path: Path) -> str:
    """Identifies a picture whatever its name, format or metadata."""
    return _inspect(path)[0]


def image_size(path: Path) -> tuple[int, int]:
    """The upright height and width."""
    return _inspect(path)[1]


def _inspect(path: Path) -> tuple[str, tuple[int, int]]:
    """Decodes each file once per process."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from error
    return _digest_and_size(path, status.st_mtime_ns, status.st_size)


@cache
def _digest_and_size(path: Path, _modified: int, _size: int) -> tuple[str, tuple[int, int]]:
    image = read_photo(path)
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest(), (image.height, image.width)
