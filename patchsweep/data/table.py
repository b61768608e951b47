"""`data=csv`: a folder of images, whose classes stand in a CSV file."""

import csv
import io
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from patchsweep.data.listing import ClassLookup, photograph_names
from patchsweep.data.matching import ImageIndex
from patchsweep.data.parts import Part, role_of
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.files import modified, read_text
from patchsweep.schema import UserPath

MOST_BYTES, MOST_TITLE_LINES = 500_000_000, 20
# The first of these that a header has is taken. Case, spaces and underscores do not count.
IMAGE_COLUMNS = (
    "path",
    "filepath",
    "filepaths",
    "imagepath",
    "file",
    "filename",
    "image",
    "imagename",
    "img",
    "imageid",
    "id",
)
CLASS_COLUMNS = ("label", "labels", "class", "classname", "labelname", "category", "target", "classid")
PART_COLUMNS = ("split", "set", "subset", "dataset", "partition")


class _Row(NamedTuple):
    label: str
    part: str  # train, val or test, if the file says so.


class CsvData(DataSource):
    annotations: UserPath

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        root, rows = self.required_root(), self._rows()
        (names, notes), parts = self.names_in(root), defaultdict(list)
        for name in names:
            parts[rows[root / name].part].append(name)
        if "" in parts or len(parts) < 2:
            return self.read_folder(root, seed, lookup)
        roles = [role for role in ("train", "val", "test") if role in parts]
        splits = self.read_parts([Part(root, parts[role]) for role in roles], seed, lookup)
        return replace(splits, notes=[*notes, f"The CSV file's split is followed: {', '.join(roles)}.", *splits.notes])

    def names_in(self, root: Path) -> tuple[list[str], list[str]]:
        (names, notes), known = photograph_names(root, labelled=False), self._rows()
        if not (listed := [name for name in names if root / name in known]):
            raise InputError(f"{self.annotations} lists no image of {root}. Add them to it, or check the path.")
        note = f"Images left out for not being in the CSV file: {len(names) - len(listed):,}."
        return listed, notes + [note] * (len(listed) < len(names))

    def labels_of(self, part: Part, lookup: ClassLookup) -> dict[str, int]:
        known, indices, problems = {path: row.label for path, row in self._rows().items()}, {}, {}
        for name in dict.fromkeys(known[part.folder / image] for image in part.names):
            try:
                indices[name] = lookup(name)
            except InputError as error:
                problems[name] = error
        if problems:
            first, *others = problems
            also = f" So it is with {some_of(others, 20)}." * bool(others)
            raise InputError(f"{self.annotations}: {problems[first]}{also}")
        return {image: indices[known[part.folder / image]] for image in part.names}

    def _rows(self) -> dict[Path, _Row]:
        roots = tuple(root for root in (self.root, self.test_root) if root)
        return _read(
            self.annotations, roots, modified(self.annotations), *(r.is_dir() and r.stat().st_mtime_ns for r in roots)
        )


def _columns(header: list[str]) -> list[int | None]:
    """Return the positions of the images, the classes and the split."""
    cells = [cell.lower().replace("_", "").replace(" ", "") for cell in header]
    kinds = (IMAGE_COLUMNS, CLASS_COLUMNS, PART_COLUMNS)
    return [next((cells.index(name) for name in names if name in cells), None) for names in kinds]


@lru_cache(maxsize=1)
def _read(file: Path, roots: tuple[Path, ...], *_modified: object) -> dict[Path, _Row]:
    text = read_text(file, "data.annotations", MOST_BYTES).strip()
    # Counted by lines, since a class's name may hold more commas than its line has delimiters.
    first_lines = text.split("\n", MOST_TITLE_LINES)[:MOST_TITLE_LINES]
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in first_lines))
    try:
        lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(lines.line_num, [cell.strip() for cell in row]) for row in lines if any(row)]
    except csv.Error as error:
        raise InputError(f"{file} is no CSV file ({error}). Save it again.") from error
    if len(rows) < 2:
        raise InputError(f"{file} has no rows. Give a file with a column of images and a column of classes.")
    index = ImageIndex([root / name for root in roots for name in photograph_names(root, labelled=False)[0]])
    # A spreadsheet may have a title above its header.
    rows = rows[next((n for n, (_, row) in enumerate(rows[:MOST_TITLE_LINES]) if None not in _columns(row)[:2]), 0) :]
    header, (image, label, part) = rows[0][1], _columns(rows[0][1])
    has_header = image is not None or not index.find(header[0], file)
    if len(header) == 2:
        image = 0 if image is None and label != 0 else 1 if image is None else image
        label = 1 - image
    if image is None or label is None:
        raise InputError(f"{file} has the columns {some_of(header, 10)}. Call two of them file and label.")
    rows = rows[has_header:]
    rows = [(line, row + [""] * (len(header) - len(row))) for line, row in rows]
    if short := [line for line, row in rows if any(row[len(header) :]) or not (row[image] and row[label])]:
        raise InputError(f"{file}, line {short[0]}, needs {len(header)} cells, with an image and a class. Mend it.")
    classes: dict[Path, _Row] = {}
    paths = index.find_all([row[image] for _, row in rows], file, some_of(roots))
    for path, (line, row) in zip(paths, rows, strict=True):
        own = _Row(row[label], "" if part is None else role_of(row[part]))
        if classes.setdefault(path, own).label != own.label:
            raise InputError(f"{file}, line {line}, gives {row[image]} a second class. Keep one.")
    return classes
