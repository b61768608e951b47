"""From a folder to checked, labelled examples."""

import heapq
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patchsweep.data.decode import UnknownDepth, has_image_suffix, inspect
from patchsweep.data.example import Example, decoding_threads
from patchsweep.data.masks import find_masks
from patchsweep.data.walk import BROKEN_LINK, find_pictures
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.progress import progress_bar

ClassLookup = Callable[[str], int]
# A task for each file would cost as much as decoding a small one.
DECODED_TOGETHER = 32


@dataclass(frozen=True)
class Listing:
    """The examples of one folder in a seeded order, and what a reader of the results should know of them."""

    examples: list[Example]
    notes: list[str]


def first_folder(root: Path, names: Sequence[str]) -> Path | None:
    return next((root / name for name in names if (root / name).is_dir()), None)


def photograph_names(root: Path, *, labelled: bool) -> tuple[list[str], list[str]]:
    """Return the sorted paths, relative to `root`, of a data set's photographs, and notes on what is left out."""
    found, notes = find_pictures(root, each_once=False), []
    broken = [name for name, reason in found.passed_over.items() if reason == BROKEN_LINK]
    if masks := find_masks(root, found.pictures, labelled=labelled):
        notes.append(f"Depth maps and segmentation masks left out: {len(masks):,}.")
    # A missing image stays in the list, so that it is named with the unreadable ones.
    missing = list(filter(has_image_suffix, broken))
    if len(broken) > len(missing):
        notes.append(f"Links passed over because they lead nowhere: {len(broken) - len(missing):,}.")
    return sorted([name for name in found.pictures if name not in masks] + missing), notes


def folder_labels(root: Path, names: Sequence[str], lookup: ClassLookup) -> dict[str, int]:
    """Return each image's class, from the name of its top folder, or nothing for a flat folder."""
    folders = {name: name.partition("/")[0] for name in names if "/" in name}
    unlabelled = "or add data.labels=false to read the images without labels"
    if folders and len(folders) < len(names):
        loose = some_of((name for name in names if name not in folders), 3)
        raise InputError(f"{root} holds both folders and loose images ({loose}). Move those, {unlabelled}.")
    classes = {}
    for folder in sorted(set(folders.values())):
        try:
            classes[folder] = lookup(folder)
        except InputError as error:
            raise InputError(f"{root / folder} is read as a class folder. {error}\nRename it, {unlabelled}.") from error
    return {name: classes[folder] for name, folder in folders.items()}


def read_listing(
    root: Path, names: Sequence[str], labels: dict[str, int], seed: int, most: int, bit_depth: int | None
) -> Listing:
    """Decode up to `most` of the images once, to name the unreadable ones and find the copies."""
    notes = []
    if len(names) > most:
        notes.append(f"A seeded sample of {most:,} of the {len(names):,} images is used (data.max_images).")
        names = sorted(heapq.nsmallest(most, names, key=lambda name: digest(seed, "sample", name)))
    unique: dict[str, Example] = {}
    for name, example in zip(names, checked_examples(root, names, bit_depth), strict=True):
        unique.setdefault(example.digest, replace(example, label=labels.get(name)))
    if copies := len(names) - len(unique):
        notes.append(f"Exact copies count once, which leaves out {copies:,} of {len(names):,} images.")
    return Listing(sorted(unique.values(), key=lambda example: digest(seed, "order", example.digest)), notes)


def every_image(root: Path, size: tuple[int, int]) -> list[Example]:
    """Return all the pictures at any depth, copies too, without labels. Those of `size` are used as they are."""
    return [example.kept_if_sized(size) for example in checked_examples(root, find_pictures(root).pictures, None)]


def checked_examples(root: Path, names: Sequence[str], bit_depth: int | None) -> list[Example]:
    """Return an example for each name, or refuse with the files that cannot be read."""

    def attempt(name: str) -> Example | InputError:
        try:
            pixels = inspect(path := root / name, bit_depth).digest
        except InputError as error:
            return error
        return Example(path, os.fsencode(name).decode(errors="backslashreplace"), pixels, bit_depth=bit_depth)

    results, starts = [], range(0, len(names), DECODED_TOGETHER)
    with decoding_threads() as pool, progress_bar("Checking images", len(names), "image", delay=5) as bar:
        for part in pool.map(lambda start: [*map(attempt, names[start : start + DECODED_TOGETHER])], starts):
            results += part
            bar.update(len(part))
    if problems := [result for result in results if isinstance(result, InputError)]:
        if shallow := [problem for problem in problems if isinstance(problem, UnknownDepth)]:
            raise InputError(f"{shallow[0]}. Files like it: {len(shallow):,}.")
        raise InputError(f"{some_of(problems, 10)}.\nReplace, convert or remove each of these files.")
    return [result for result in results if isinstance(result, Example)]
