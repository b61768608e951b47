"""Finding every picture under a folder once, and what is passed over on the way."""

import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from patchsweep.data.decode import is_picture
from patchsweep.errors import InputError
from patchsweep.runtime import layout

SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
BROKEN_LINK = "a link that leads nowhere"


@dataclass(frozen=True)
class Found:
    """The pictures under a folder. Paths are relative to it, with / between their parts."""

    pictures: list[str] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)  # The reason for each file or folder.


def find_pictures(root: Path, *, each_once: bool = True) -> Found:
    """Walk `root`. Links are followed last, so that a picture with a real path under `root` goes by that one.

    Without `each_once`, a link is followed even if its target is under `root`, since links may split a data set.
    """
    if layout.is_output_folder(root):
        raise InputError(f"{root} holds the results of a run, whose figures are pictures too. Give a folder of images.")
    found, real_root = Found(), root.resolve()
    waiting = deque((entry.name, entry, real_root) for entry in _entries(root))
    links: deque[tuple[str, os.DirEntry, Path]] = deque()
    seen = {str(folder) for folder in (real_root, *real_root.parents)}
    while waiting or links:
        is_deferred = not waiting
        name, entry, real_parent = (waiting or links).popleft()
        if entry.is_symlink() and not is_deferred:
            links.append((name, entry, real_parent))
            continue
        real = os.path.realpath(entry) if is_deferred else f"{real_parent}{os.sep}{entry.name}"
        is_loop = is_deferred and real_parent.is_relative_to(real)
        if reason := _reason_to_pass_over(entry, is_seen=is_loop or real in seen):
            found.passed_over[name] = reason
            continue
        if each_once or (is_deferred and entry.is_dir()):
            seen.add(real)
        if entry.is_dir():
            folder = Path(real)
            waiting.extend((f"{name}/{inner.name}", inner, folder) for inner in _entries(Path(entry)))
        else:
            found.pictures.append(name)
    if not found.pictures:
        raise InputError(f"The folder {root} holds no images. Give one with JPEG, PNG, WebP, BMP or TIFF files.")
    found.pictures.sort()
    return found


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder} ({error.strerror}). Check the path.") from error


def _reason_to_pass_over(entry: os.DirEntry, *, is_seen: bool) -> str | None:
    if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
        return "hidden"
    if entry.is_symlink() and not Path(entry).exists():
        return BROKEN_LINK
    if is_seen:
        return "a link to what is already read, or to a folder above"
    if entry.is_dir():
        # These hold pictures too, among them patched copies of the test images.
        return "written by patchsweep" if layout.is_output_folder(Path(entry)) else None
    return None if entry.is_file() and is_picture(entry) else "not a picture"
