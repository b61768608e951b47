"""The split that a folder already has: train, val and test, wherever in the paths they stand."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from patchsweep.errors import InputError, some_of

PART_FOLDER = re.compile(
    r"(?:.*[-_ ])?(train|val|test|eval|dev|holdout)(?:ing|id|idation|uation|val)?"
    r"(?:[-_ ]?(?:set|data|images?|imgs?|split|dir|folder|\d+|[ab]))?",
    re.IGNORECASE,
)
ROLES = {"eval": "val", "dev": "val", "holdout": "test"}


class Part(NamedTuple):
    """Images, by their paths relative to `folder`."""

    folder: Path
    names: list[str]

    @property
    def has_subfolders(self) -> bool:
        return any("/" in name for name in self.names)


def split_parts(root: Path, names: Sequence[str], *, labelled: bool) -> dict[str, Part]:
    """Return the parts under the keys train, val and test, or nothing for a folder that is not split."""
    part_of = cache(_part_of)
    grouped: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        role, folder = part_of(name.rpartition("/")[0])
        grouped[role][folder].append(name)
    outside = [name for members in grouped.pop("", {}).values() for name in members]
    is_mostly_inside = 2 * len(outside) <= len(names)
    # A class may well be called train. Without classes, a large train folder means a split with other names.
    if outside and len(grouped) < 2 and (labelled or not is_mostly_inside):
        return {}
    if outside and (len(grouped) < 2 or not is_mostly_inside):
        folders = some_of(folder for part in grouped.values() for folder in part)
        raise InputError(
            f"{root} has a split ({folders}), but {len(outside):,} images lie outside it, such as {outside[0]}. "
            "Set data.root and data.test_root to the folders that you mean."
        )
    return {role: _part(root, folders) for role, folders in grouped.items()}


def role_of(folder: str) -> str:
    """Return train, val or test for the first name in this path that means one, and else nothing."""
    return _part_of(folder)[0]


def _part_of(folder: str) -> tuple[str, str]:
    """Return the role of the first subfolder in this path that names a part, and the path up to there."""
    steps = folder.split("/")
    for depth, step in enumerate(steps, 1):
        if match := PART_FOLDER.fullmatch(step):
            return ROLES.get(match[1].lower(), match[1].lower()), "/".join(steps[:depth])
    return "", ""


def _part(root: Path, folders: dict[str, list[str]]) -> Part:
    if len(folders) > 1:  # As in cat/train and dog/train, whose first folder is the class.
        return Part(root, sorted(name for members in folders.values() for name in members))
    [(folder, members)] = folders.items()
    # Archives often unpack into a folder of their own name, as in train/train.
    if all(name.startswith(doubled := f"{folder}/{folder.rpartition('/')[2]}/") for name in members):
        folder = doubled.removesuffix("/")
    return Part(root / folder, [name.removeprefix(f"{folder}/") for name in members])
