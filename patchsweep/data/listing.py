"""From a folder to checked, labelled examples."""

import heapq
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from patchsweep.data.decode import MOST_THREADS, pixel_digest
from patchsweep.data.example import Example
from patchsweep.errors import InputError, some_of
from patchsweep.hashing import digest
from patchsweep.progress import progress_bar

ClassLookup = Callable[[str], int]

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"),
    # These cannot be decoded. They are listed so that they get named instead of passed over.
    *(".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"),
}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


@dataclass(frozen=True)
class Listing:
    """The examples of one folder in a seeded order, and what a reader of the results should know of them."""

    examples: list[Example]
    notes: list[str]


def first_folder(root: Path, names: Sequence[str]) -> Path | None:
    return next((root / name for name in names if (root / name).is_dir()), None)


def image_names(root: Path) -> list[str]:
    """Sorted paths, relative to `root`, of the images at any depth."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot open the folder {error.filename} ({error.strerror}). Check the path.")

    names = []
    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name not in SYSTEM_FOLDERS]
        if _is_our_output(Path(folder), files):
            subfolders.clear()
            continue
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        names += [
            prefix + name
            for name in files
            if not name.startswith(".") and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES
        ]
    if not names:
        raise InputError(f"The folder {root} holds no images. Give one with JPEG, PNG, WebP, BMP or TIFF files.")
    return sorted(names)


def _is_our_output(folder: Path, files: list[str]) -> bool:
    """Runs, reports and stores hold pictures too, among them patched copies of the test images."""
    is_store_entry = folder.parent.name == "patches" and "history.parquet" in files
    return is_store_entry or {"sweep.json", "pooled.csv"} & set(files) != set()


def folder_labels(root: Path, names: Sequence[str], lookup: ClassLookup) -> dict[str, int]:
    """Each image's class, from the name of its top folder. Empty for a flat folder."""
    folders = {name: name.partition("/")[0] for name in names if "/" in name}
    unlabelled = "or add data.labels=false to read the images without labels"
    if folders and len(folders) < len(names):
        loose = some_of((name for name in names if name not in folders), 3)
        raise InputError(f"{root} holds both folders and loose images ({loose}). Move those, {unlabelled}.")
    if "train" in (top := set(folders.values())) and top <= {"train", "val", "valid", "validation", "test"}:
        raise InputError(
            f"{root} is already split. Use data.root={root / 'train'}, and data.test_root= for its test part."
        )
    classes = {}
    for folder in sorted(set(folders.values())):
        try:
            classes[folder] = lookup(folder)
        except InputError as error:
            raise InputError(f"{root / folder} is read as a class folder. {error}\nRename it, {unlabelled}.") from error
    return {name: classes[folder] for name, folder in folders.items()}


def read_listing(root: Path, names: Sequence[str], labels: dict[str, int], seed: int, most: int) -> Listing:
    """Decode up to `most` of the images once, to name the unreadable ones and find the copies."""
    notes = []
    if len(names) > most:
        notes.append(f"A seeded sample of {most:,} of the {len(names):,} images in {root} is used (data.max_images).")
        names = sorted(heapq.nsmallest(most, names, key=lambda name: digest(seed, "sample", name)))
    unique: dict[str, Example] = {}
    copies = []
    for example in _examples(root, names, labels):
        if unique.setdefault(example.digest, example) is not example:
            copies.append(example.name)
    if copies:
        notes.append(f"Copies of other images in {root} count once: {some_of(copies, 3)}.")
    return Listing(sorted(unique.values(), key=lambda example: digest(seed, "order", example.digest)), notes)


def every_image(root: Path, size: tuple[int, int]) -> list[Example]:
    """All the images at any depth, copies too, by name and without labels. Those of `size` are used as they are."""
    return [example.kept_if_sized(size) for example in _examples(root, image_names(root), {})]


def _examples(root: Path, names: Sequence[str], labels: dict[str, int]) -> list[Example]:
    return [
        Example(root / name, os.fsencode(name).decode(errors="backslashreplace"), pixels, labels.get(name))
        for name, pixels in zip(names, _digests(root, names), strict=True)
    ]


def _digests(root: Path, names: Sequence[str]) -> list[str]:
    def attempt(name: str) -> str | InputError:
        try:
            return pixel_digest(root / name)
        except InputError as error:
            return error

    results = []
    with ThreadPoolExecutor(MOST_THREADS) as pool, progress_bar("Checking images", len(names), "image", delay=5) as bar:
        for result in pool.map(attempt, names):
            results.append(result)
            bar.update()
    if problems := [result for result in results if isinstance(result, InputError)]:
        raise InputError(f"{some_of(problems, 10)}.\nReplace, convert or remove each of these files.")
    return [str(result) for result in results]
