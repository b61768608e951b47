"""Finding the images that show one photograph: re-encoded, resized, brightened, turned or a neighbouring frame.

A perceptual hash (pHash, from the ImageHash library) proposes pairs, and the edges of their thumbnails decide.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import imagehash
import numpy as np
from PIL import Image, ImageChops
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

THUMBNAIL_SIDE = 16
# Of the hash's 64 bits, this many may differ in a pair whose thumbnails are compared.
MOST_DIFFERING_BITS = 14
# Where only the hashes are known, they have to be this close.
MOST_DIFFERING_BITS_UNCONFIRMED = 4
# Two pictures that both have a plain margin are alike in that alone, so they have to agree more closely.
LEAST_CORRELATION, LEAST_CORRELATION_WITH_MARGINS = 0.75, 0.97
# A margin is plain if its corners agree to this many grey levels.
MARGIN_TOLERANCE = 10
# The middle of a picture lacks this share at each side, and so resembles its usual centre crops.
TRIMMED_SHARE = 1 / 16
# Each look-up yields this many hashes, which keeps the time linear even for the frames of a fixed camera.
NEIGHBOURS = 8
PAIRS_TOGETHER = 4096
# The cosines that change sign when a picture is turned upside down.
ODD_ROWS = np.arange(8)[:, None] % 2 == 1


class View(NamedTuple):
    """One region of a picture. `phashes` follow the order of `_orientations`."""

    phashes: tuple[int, ...]
    thumbnail: bytes
    has_margin: bool


# The middle of the picture, the whole of it and, if it has bars or a plain backdrop, the part inside them.
Appearance = tuple[View, ...]


def appearance_of(image: Image.Image) -> Appearance:
    whole = image.reduce((max(1, image.width // 96), max(1, image.height // 96)))
    inside = _inside_margin(whole)
    middle = [share * side for share in (TRIMMED_SHARE, 1 - TRIMMED_SHARE) for side in whole.size]
    views = _view(whole, inside is not None, tuple(middle)), _view(whole, inside is not None)
    return views if inside is None else (*views, _view(inside, has_margin=False))


def innermost(picture: Appearance) -> View:
    return picture[-1]


def _view(image: Image.Image, has_margin: bool, middle: Any = None) -> View:
    """The middle of a picture is only looked up among the others, so it needs no orientations."""
    small = image.resize((32, 32), Image.Resampling.BILINEAR, middle)
    grey = small.convert("L")
    bits = [imagehash.phash(grey).hash]
    if middle is None:
        bits.append(imagehash.phash(grey.transpose(Image.Transpose.FLIP_LEFT_RIGHT)).hash)
        # The bits are nearly the signs of a cosine transform, which spares six more calls.
        bits += [one ^ ODD_ROWS for one in bits]
        bits += [bits[position].T for position in (0, 2, 1, 3)]
    phashes = tuple(np.packbits(bits).view(">u8").tolist())
    return View(phashes, small.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR).tobytes(), has_margin)


def _orientations(pixels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the array as it is, and then its seven flips and quarter turns."""
    for side in (pixels, pixels.swapaxes(0, 1)):
        yield from (side, side[:, ::-1], side[::-1], side[::-1, ::-1])


def _inside_margin(image: Image.Image) -> Image.Image | None:
    corners: list[Any] = [image.getpixel((x, y)) for x in (0, -1) for y in (0, -1)]
    if any(max(levels) - min(levels) > MARGIN_TOLERANCE for levels in zip(*corners, strict=True)):
        return None
    difference = ImageChops.difference(image, Image.new("RGB", image.size, image.getpixel((0, 0))))
    box = difference.convert("L").point(lambda level: level > 2 * MARGIN_TOLERANCE).getbbox()
    return None if box in (None, (0, 0, *image.size)) else image.crop(box)


@lru_cache(maxsize=4)  # The jobs of a sweep mostly read the same images.
def group_numbers(pictures: tuple[Appearance, ...]) -> list[int]:
    """Return a number for each picture, which is equal for those that a chain of near-copies connects."""
    views = [view for picture in pictures for view in picture]
    owners = np.repeat(np.arange(len(pictures)), [len(picture) for picture in pictures])
    has_margin = np.array([view.has_margin for view in views])
    thumbnails = np.frombuffer(b"".join(view.thumbnail for view in views), np.uint8).reshape(len(views), -1, 3)
    cells = np.arange(THUMBNAIL_SIDE**2).reshape(THUMBNAIL_SIDE, -1)
    cell_orders = np.stack(list(_orientations(cells)))
    # Each view, upright, is looked up among all the orientations of the views that have them.
    oriented = np.flatnonzero([len(view.phashes) > 1 for view in views])
    queries = np.array([view.phashes[0] for view in views], np.uint64)
    hashes = np.array([views[position].phashes for position in oriented], np.uint64).ravel()

    def confirmed(pairs: np.ndarray) -> np.ndarray:
        first, second, orientation = pairs
        least = np.where(has_margin[first] & has_margin[second], LEAST_CORRELATION_WITH_MARGINS, LEAST_CORRELATION)
        both = thumbnails[first[:, None, None], cells], thumbnails[second[:, None, None], cell_orders[orientation]]
        return pairs[:2, np.vecdot(*map(_edges, both)) > least]

    groups = np.arange(len(pictures))
    for asking, answering in _close_pairs(queries, hashes, MOST_DIFFERING_BITS):
        pairs = np.stack([asking, oriented[answering // 8], answering % 8])
        # Pairs that are already connected need no second look.
        first, second = groups[owners[pairs[:2]]]
        unconnected = pairs[:, first != second]
        parts = (unconnected[:, at : at + PAIRS_TOGETHER] for at in range(0, unconnected.shape[1], PAIRS_TOGETHER))
        if alike := [found for part in parts if (found := confirmed(part)).size]:
            ends = groups[owners[np.hstack(alike)]]
            links = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(pictures),) * 2)
            groups = connected_components(links, directed=False)[1][groups]
    return groups.tolist()


def resembling(pictures: Sequence[Appearance], phashes: Sequence[int]) -> set[int]:
    """Return the positions of the pictures whose innermost view has a hash close to one of `phashes`."""
    own = np.array([innermost(picture).phashes for picture in pictures], np.uint64).ravel()
    pairs = _close_pairs(own, np.array(phashes, np.uint64), MOST_DIFFERING_BITS_UNCONFIRMED)
    return {position // 8 for found, _ in pairs for position in found.tolist()}


def _close_pairs(queries: np.ndarray, hashes: np.ndarray, most_bits: int) -> Iterator[np.ndarray]:
    """Yield (2, n) positions in `queries` and in `hashes`, of values that differ in at most `most_bits` bits.

    This is multi-index hashing (Norouzi et al., 2012): two close hashes nearly agree in one of their four quarters.
    """
    if not len(hashes):
        return
    flips = np.flatnonzero(np.bitwise_count(np.arange(2**16)) <= min(2, most_bits // 4)).astype(np.uint64)
    for _quarter in range(4):
        queries, hashes = (values << 16 | values >> 48 for values in (queries, hashes))
        query_order, order = np.argsort(queries, kind="stable"), np.argsort(hashes, kind="stable")
        asked, table = queries[query_order], hashes[order]
        for flip in flips:
            start = np.searchsorted(table, asked ^ (flip << 48)) - NEIGHBOURS // 2
            places = (np.arange(NEIGHBOURS)[:, None] + start).clip(0, len(table) - 1)
            found = np.flatnonzero(np.bitwise_count(table[places] ^ asked) <= most_bits)
            yield np.stack([query_order[found % len(asked)], order[places.flat[found]]])


def _edges(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors. The square root keeps a few strong edges, such as a horizon, from outweighing the rest."""
    steps = np.hstack(
        [np.diff(thumbnails.astype(np.float32), axis=axis).reshape(len(thumbnails), -1) for axis in (1, 2)]
    )
    steps = np.sign(steps) * np.sqrt(np.abs(steps))
    return steps / np.linalg.norm(steps, axis=1, keepdims=True).clip(min=1e-6)
