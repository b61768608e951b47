"""Telling a data set's segmentation masks from its photographs."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from patchsweep.data.decode import DEEPEST_BITS, read_photo
from patchsweep.errors import InputError

MASK_WORDS = r"masks?|seg(ment\w*|s|m|maps?)?|annot\w*|labels?|label_?ids|gt|gtfine|ground_?truth|trimaps?|panoptic"
MASK_FOLDER = re.compile(rf"({MASK_WORDS})(?![a-z])", re.IGNORECASE)
MASK_ENDING = re.compile(rf"[-_. ]({MASK_WORDS})([-_]\w*)?$", re.IGNORECASE)
SAMPLED_FILES = 5
# In a mask, a few colours cover nearly everything, in large regions.
MOST_COLOURS, LEAST_COVER, LEAST_FLAT_SHARE = 32, 0.97, 0.75


def find_masks(root: Path, names: Sequence[str], *, labelled: bool) -> set[str]:
    """Return the masks among `names`. A file has to look like one, and be named like one or after another picture.

    Files are judged in series: those of one folder, ending and extension. Class folders that number their files alike
    are no sign of masks.
    """
    series, owners = defaultdict(list), Counter[tuple[str, str]]()
    for name in names:
        folder, _, file = name.rpartition("/")
        stem, _, extension = file.rpartition(".")
        ending = MASK_ENDING.search(stem)
        key = (folder if labelled else "", stem[: ending.start()] if ending else stem)
        series[folder, bool(ending), extension].append((name, key))
        owners[key] += 1
    masks: set[str] = set()
    for (folder, has_ending, _), members in series.items():
        sample = members[:: max(1, len(members) // SAMPLED_FILES)][:SAMPLED_FILES]
        is_named = has_ending or MASK_FOLDER.search(folder) or all(owners[key] > 1 for _, key in sample)
        if is_named and all(_looks_like_a_mask(root / name) for name, _ in sample):
            masks.update(name for name, _ in members)
    # With nothing else there, they are the drawings or silhouettes that the user means.
    return masks if len(masks) < len(names) else set()


def _looks_like_a_mask(path: Path) -> bool:
    try:
        image = read_photo(path, DEEPEST_BITS)
    except InputError:  # It is named when the images are checked.
        return False
    pixels = np.asarray(image)
    if path.suffix.lower() in (".jpg", ".jpeg"):
        pixels = pixels >> 4  # Compression leaves ripples along the outlines.
    colours = pixels @ np.array([2**16, 2**8, 1])
    counts = np.sort(np.unique(colours, return_counts=True)[1])
    flat_share = np.mean(colours[1:, 1:] == colours[:-1, :-1]) if min(colours.shape) > 1 else 0
    return bool(counts[-MOST_COLOURS:].sum() >= LEAST_COVER * colours.size and flat_share >= LEAST_FLAT_SHARE)
