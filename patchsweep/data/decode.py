"""Image files as a viewer shows them."""

import hashlib
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps

from patchsweep.data.near_copies import Appearance, appearance_of
from patchsweep.errors import InputError, first_line

MAX_PIXELS = 80_000_000
# Resizing the shorter side up would turn a thin strip into a huge image.
MAX_ASPECT_RATIO = 100
# Each thread may hold an image of the largest size.
MOST_THREADS = 4
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"),
    # These cannot be decoded. They are listed so that they get named instead of passed over.
    *(".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"),
}
DEEPEST_BITS = 16
# Cameras and scanners put up to this many bits into a 16-bit file, without saying so.
DEEPEST_SENSOR_BITS = 14


class UnknownDepth(InputError):
    """A 16-bit file may be dark, or may hold fewer bits."""


class Inspected(NamedTuple):
    digest: str  # Identifies a picture whatever its name, format or metadata.
    size: tuple[int, int]  # The upright height and width.
    appearance: Appearance


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_picture(file: os.DirEntry) -> bool:
    """Say whether a file is an image, by its name or else its first bytes, since downloads have odd names."""
    if has_image_suffix(file.name):
        return True
    try:
        with Image.open(file.path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False


def read_image(path: Path, bit_depth: int | None = None) -> Image.Image:
    """Return an upright 8-bit image: RGBA if the file has transparency, else RGB."""
    too_large = f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise InputError(f"{path} is over the limit of {MAX_ASPECT_RATIO}:1 in aspect ratio")
            if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
                raise InputError(f"{path} has 32-bit pixels, whose range is unknown")
            is_grey = image.mode.startswith("I")
            # Pillow reads only the upper bytes of a 16-bit colour file.
            is_deep_colour = not is_grey and any(re.search(r";16[BLN]", str(tile.args)) for tile in image.tile)
            ImageOps.exif_transpose(image, in_place=True)
            if is_grey:
                return _in_8_bits(np.asarray(image), bit_depth, path).convert("RGB")
            if is_deep_colour:
                deep = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
                if deep is None:
                    raise OSError("its 16-bit colours do not decode")
                colours = _in_8_bits(deep[..., ::-1], bit_depth, path)
                return Image.merge("RGBA", (*colours.split(), image.getchannel("A"))) if "A" in image.mode else colours
            return image.convert("RGBA" if image.has_transparency_data else "RGB")
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image in a known format") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)})") from error


def _in_8_bits(values: np.ndarray, bit_depth: int | None, path: Path) -> Image.Image:
    highest = int(values.max())
    if bit_depth is None and 0 < highest < 2**DEEPEST_SENSOR_BITS:
        raise UnknownDepth(
            f"{path} is a 16-bit file whose values reach only {highest}, so it is either dark or has fewer bits. "
            "Save it with 8 bits or, for a data set, set data.bit_depth to its real depth, such as "
            f"{max(8, highest.bit_length() + highest.bit_length() % 2)} or 16"
        )
    if bit_depth and highest >= 2**bit_depth:
        raise InputError(f"{path} has values up to {highest}, which data.bit_depth={bit_depth} cannot hold")
    return Image.fromarray((values >> ((bit_depth or DEEPEST_BITS) - 8)).astype(np.uint8))


def read_photo(path: Path, bit_depth: int | None = None) -> Image.Image:
    """Return an RGB image, with any transparency laid over white."""
    image = read_image(path, bit_depth)
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def inspect(path: Path, bit_depth: int | None = None) -> Inspected:
    """Decode each file once per process."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from error
    return _inspected(path, bit_depth, status.st_mtime_ns, status.st_size)


@cache
def _inspected(path: Path, bit_depth: int | None, _modified: int, _size: int) -> Inspected:
    image = read_photo(path, bit_depth)
    pixels = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
    return Inspected(pixels, (image.height, image.width), appearance_of(image))
