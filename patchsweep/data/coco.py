"""`data=coco`: a folder of images, and a JSON file in COCO's format."""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from pycocotools import mask
from pydantic import model_validator

from patchsweep.data.annotations import AnnotatedData, Annotation, Corners, Marked, around
from patchsweep.data.listing import ClassLookup, Listing, photograph_names
from patchsweep.data.matching import ImageIndex
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.runtime.files import modified, read_text
from patchsweep.schema import UserPath

MOST_BYTES = 1_000_000_000


class CocoData(AnnotatedData):
    annotations: UserPath | None
    test_annotations: UserPath | None

    @model_validator(mode="before")
    @classmethod
    def _share_folder(cls, given: Any) -> Any:
        """Two files may divide the images of one folder."""
        if isinstance(given, dict) and given.get("test_annotations") and not given.get("test_root"):
            return given | {"test_root": given.get("root")}
        return given

    @property
    def has_boxes(self) -> bool:
        return self.labels

    def splits(self, seed: int, lookup: ClassLookup, *, test_images: int | None, fitting: bool) -> Splits:
        if self.labels and not self._test_file:
            key = "test_annotations" if self.root and self.test_root else "annotations"
            raise InputError(f"The test images need their JSON file. Add data.{key}=/path/to/instances.json.")
        return super().splits(seed, lookup, test_images=test_images, fitting=fitting)

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        return self.read_folder(self.required_root(), seed, lookup)

    def read_test_root(self, seed: int, lookup: ClassLookup, most: int) -> Listing:
        return DataSource.read_test_root(self.model_copy(update={"annotations": self._test_file}), seed, lookup, most)

    def names_in(self, root: Path) -> tuple[list[str], list[str]]:
        names, notes = photograph_names(root, labelled=False)
        if self.annotations is None:
            return names, notes
        known = _annotations(self.annotations, root)
        listed = [name for name in names if root / name in known]
        note = f"Images left out for not being in the annotations: {len(names) - len(listed):,}."
        return listed, notes + [note] * (len(listed) < len(names) and self.root != self.test_root)

    def annotations_of(self, images: Sequence[Path]) -> list[Annotation | None]:
        known: dict[Path, Annotation] = {}
        for file, root in ((self.annotations, self.root), (self._test_file, self.test_root)):
            known |= _annotations(file, root) if file and root else {}
        return [known.get(path) for path in images]

    @property
    def _test_file(self) -> Path | None:
        return self.test_annotations or (None if self.root and self.test_root else self.annotations)


def _annotations(file: Path, root: Path) -> dict[Path, Annotation]:
    return _read(file, root, modified(file), root.is_dir() and root.stat().st_mtime_ns)


@lru_cache(maxsize=2)
def _read(file: Path, root: Path, *_modified: object) -> dict[Path, Annotation]:
    try:
        content = json.loads(read_text(file, "data.annotations", MOST_BYTES))
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}: {error.msg}" if error.doc.strip() else "it is empty"
        raise InputError(f"{file} is not valid JSON ({problem}). Export it again.") from error
    for key in ("images", "annotations", "categories"):
        if not (isinstance(content, dict) and isinstance(content.get(key), list) and content[key]):
            raise InputError(f"{file} has no {key}. Give a file of labelled objects, such as instances_val2017.json.")
    entry: Any = None
    try:
        names, images = dict[str, Any](), dict[str, Any]()
        for known, entries in ((names, content["categories"]), (images, content["images"])):
            for entry in entries:
                if known.setdefault(str(entry["id"]), entry) != entry:
                    raise ValueError("another entry has this id")
        objects: dict[str, list[Marked]] = {key: [] for key in images}
        for entry in content["annotations"]:
            for key, known in (("category_id", names), ("image_id", images)):
                if str(entry[key]) not in known:
                    raise ValueError(f"the file lists no such {key}")
            name, is_crowd = str(names[str(entry["category_id"])]["name"]), bool(int(entry.get("iscrowd") or 0))
            objects[str(entry["image_id"])].append(Marked(name, _corners(entry), is_crowd))
        written, annotations = [], []
        for key, entry in images.items():
            written.append(str(entry.get("file_name") or entry["coco_url"]))
            size = (float(entry.get("width") or 0), float(entry.get("height") or 0))
            annotations.append(Annotation(f"{file}, image {written[-1]}", objects[key], size if all(size) else None))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{file} cannot be read at the entry {entry!s:.200}: {problem}. Mend it.") from error
    index = ImageIndex([root / name for name in photograph_names(root, labelled=False)[0]])
    found: dict[Path, Annotation] = {}
    for path, annotation in zip(index.find_all(written, file, root), annotations, strict=True):
        if found.setdefault(path, annotation) is not annotation:
            raise InputError(f"{file} has two entries for {path}. Keep one, or add the image that the other means.")
    return found


def _corners(entry: dict[str, Any]) -> Corners:
    if not (box := entry.get("bbox")):
        if not (outline := entry.get("segmentation")):
            raise KeyError("bbox")
        if isinstance(outline, list):
            return around([*map(float, chain(*outline) if isinstance(outline[0], list) else outline)])
        box = mask.toBbox(
            mask.frPyObjects(outline, *outline["size"]) if isinstance(outline["counts"], list) else outline
        )
    if len(box) != 4:
        raise ValueError("a bbox is left, top, width and height")
    left, top, width, height = map(float, box)
    return left, top, left + width, top + height
