"""Telling a data set's segmentation masks and depth maps from its photographs."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from patchsweep.data.decode import DEEPEST_BITS, read_photo
from patchsweep.errors import InputError

MASK_WORD = re.compile(
    r"(masks?|seg(ment\w*|s|m|maps?)?|annot\w*|labels?|gt|gtfine|ground_?truth|trimaps?|panoptic)(?![a-z])",
    re.IGNORECASE,
)
DEPTH_WORD = re.compile(r"(?<![a-z])(depths?|disparity)(?![a-z])", re.IGNORECASE)
LAST_WORD, FIRST_WORD = (
    re.compile(r"(?P<rest>.+)(?P<word>[-_. ][^-_. ]+)"),
    re.compile(r"(?P<word>[^-_. ]+[-_. ])(?P<rest>.+)"),
)
SAMPLED_FILES = 5
# In a mask, a few colours cover nearly everything, in large regions.
MOST_COLOURS, LEAST_COVER, LEAST_FLAT_SHARE = 32, 0.97, 0.85
JPEG_RIPPLE = 24


def find_masks(root: Path, names: Sequence[str], *, labelled: bool) -> set[str]:
    """Return the masks among `names`. A file has to look like one, and be named like one or after another picture.

    Files are judged in series: those of one folder and extension that add the same word to another picture's name.
    Class folders that number their files alike are no sign of masks.
    """
    files = [(folder, *file.rpartition(".")[::2]) for folder, _, file in (name.rpartition("/") for name in names)]
    stems = Counter((folder if labelled else "", stem) for folder, stem, _ in files)
    series = defaultdict(list)
    for name, (folder, stem, extension) in zip(names, files, strict=True):
        scope = folder if labelled else ""
        word = _added_word(stem, scope, stems)
        series[folder, word, extension].append((name, bool(word) or stems[scope, stem] > 1))
    masks: set[str] = set()
    for (folder, word, _), members in series.items():
        sample = members[:: max(1, len(members) // SAMPLED_FILES)][:SAMPLED_FILES]
        has_partners = all(has_partner for _, has_partner in sample)
        is_depth = has_partners and DEPTH_WORD.search(word if labelled else f"{folder}/{word}")
        is_named = has_partners or MASK_WORD.search(folder)
        if is_depth or (is_named and _look_like_masks([root / name for name, _ in sample])):
            masks.update(name for name, _ in members)
    # With nothing else there, they are the drawings or silhouettes that the user means.
    return masks if len(masks) < len(names) else set()


def _added_word(stem: str, scope: str, stems: Container[tuple[str, str]]) -> str:
    """Return the _mask of 12_mask, or the _L of 12_L where there is a picture called 12, or else nothing."""
    for pattern in (LAST_WORD, FIRST_WORD):
        if (match := pattern.fullmatch(stem)) and ((scope, match["rest"]) in stems or MASK_WORD.search(match["word"])):
            return match["word"]
    return ""


def _look_like_masks(paths: Sequence[Path]) -> bool:
    has_contrast = False
    for path in paths:
        try:
            pixels = np.asarray(read_photo(path, DEEPEST_BITS))
        except InputError:  # It is named when the images are checked.
            return False
        colours = pixels @ np.array([2**16, 2**8, 1])
        covered = np.sort(np.unique(colours, return_counts=True)[1])[-MOST_COLOURS:].sum() / colours.size
        # Compression blurs a mask's levels, and flattens a dim photograph, so a JPEG has to be black and white.
        if is_jpeg := path.suffix.lower() in (".jpg", ".jpeg"):
            is_white, is_black = pixels.min(axis=2) > 255 - JPEG_RIPPLE, pixels.max(axis=2) < JPEG_RIPPLE
            colours, covered = is_white, (is_white | is_black).mean()
        has_contrast |= not is_jpeg or bool(np.ptp(pixels) > 255 - 2 * JPEG_RIPPLE)
        if covered < LEAST_COVER or (colours == np.roll(colours, (1, 1), (0, 1))).mean() < LEAST_FLAT_SHARE:
            return False
    return has_contrast
