"""What the formats of object annotations share: classes by name, EXIF rotation, and the checks on each box."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from PIL import ExifTags, Image

from patchsweep.data.example import Example, LabelledBox
from patchsweep.data.listing import ClassLookup
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError, some_of

Corners = tuple[float, float, float, float]
# Pascal VOC's names, which Darknet's list also uses, and COCO's for the same classes.
SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "diningtable": "dining table",
    "pottedplant": "potted plant",
}
SYNONYMS |= {second: first for first, second in SYNONYMS.items()}
# The EXIF orientations that swap the axes, and that then mirror x and y.
SWAPPED, MIRRORED_X, MIRRORED_Y = {5, 6, 7, 8}, {2, 3, 6, 7}, {3, 4, 7, 8}
# A box sticks out if less than this share of it lies in its image.
LEAST_INSIDE, FEWEST_CUT = 0.9, 5


class Marked(NamedTuple):
    """An object as its file gives it."""

    name: str
    corners: Corners
    is_ignored: bool = False


@dataclass(frozen=True)
class Annotation:
    """One image's objects. `size` is the width and the height that the file states."""

    where: str
    objects: Sequence[Marked]
    size: tuple[float, float] | None = None
    is_relative: bool = False  # Whether corners are shares of the upright image's sides.
    is_absent: bool = False  # Whether the image has no file, in a format where that means no object.


class AnnotatedData(DataSource):
    """A data set whose images may have annotated objects. It is split as if they had none."""

    labelled_task = "detection"

    skip_unknown_classes: bool = False
    boxes_drawn_on: Literal["upright", "stored"] | None = None

    @abstractmethod
    def annotations_of(self, images: Sequence[Path]) -> list[Annotation | None]:
        """Return each image's annotation, if it has one."""

    def splits(self, seed: int, lookup: ClassLookup, *, test_images: int | None, fitting: bool) -> Splits:
        splits = DataSource.splits(self.unlabelled(), seed, lookup, test_images=test_images, fitting=fitting)
        if not self.has_boxes:
            return splits
        parts = (splits.train, splits.validation, splits.test)
        examples = [example for part in parts for example in part]
        found = {
            e: one for e, one in zip(examples, self.annotations_of([e.path for e in examples]), strict=True) if one
        }
        labels, notes = self._classes(list(found.values()), lookup)
        boxes = {e: self._boxes(e, one, labels) for e, one in found.items()}
        notes += _overhang_notes([(found[e], share) for e, own in boxes.items() for _, share in own])
        done = {e: replace(e, objects=tuple(box for box, _ in own)) for e, own in boxes.items()}
        # A patch can learn from the victim's own boxes, but a test needs the truth.
        train, validation = ([done.get(e, e) for e in part] for part in parts[:2])
        if not (test := [done[e] for e in splits.test if e in done]):
            raise InputError(
                f"No test image has an annotation, among them {splits.test[0].path}. docs/annotations.md says where "
                f"data={self.name} looks for one. To do without, add data.labels=false."
            )
        if absent := sum(found[e].is_absent for e in splits.test if e in found):
            notes.append(f"Test images taken to show no object, for having no file of labels: {absent:,}.")
        if left_out := len(splits.test) - len(test):
            notes.append(f"Test images left out for having no annotation: {left_out:,}.")
        return Splits(train, validation, test, splits.notes + notes)

    def _classes(self, annotations: Sequence[Annotation], lookup: ClassLookup) -> tuple[dict[str, int], list[str]]:
        counts = Counter(marked.name for one in annotations for marked in one.objects)
        labels = {name: index for name in counts if (index := class_of(name, lookup)) is not None}
        if not (unknown := [name for name in counts if name not in labels]):
            return labels, []
        if self.skip_unknown_classes and labels:
            skipped = sum(counts[name] for name in unknown)
            return labels, [f"Objects left out for a class that the victim lacks: {skipped:,}, of {some_of(unknown)}."]
        first = next(one.where for one in annotations if any(marked.name == unknown[0] for marked in one.objects))
        raise InputError(
            f"The victim has no one class for {some_of(map(repr, unknown), 20)} (first in {first}). Give its classes "
            "these names with victim.class_names, or leave such objects out with data.skip_unknown_classes=true. "
            "With data.labels=false, the victim's own boxes are the truth."
        )

    def _boxes(
        self, example: Example, annotation: Annotation, labels: dict[str, int]
    ) -> list[tuple[LabelledBox, float]]:
        """Return each box, cut to the upright photograph, with the share that is left. No file decides the order."""
        height, width = example.size
        orientation = self._orientation_to_apply(example, annotation)
        sides = (1, 1) if annotation.is_relative else (height, width) if orientation in SWAPPED else (width, height)
        boxes = []
        for name, corners, is_ignored in annotation.objects:
            left, top, right, bottom = (value / side for value, side in zip(corners, sides * 2, strict=True))
            about = f"{annotation.where}: the {name} at ({', '.join(f'{value:g}' for value in corners)})"
            if not (all(map(math.isfinite, corners)) and left <= right and top <= bottom):
                raise InputError(f"{about} has a negative or undefined size. Mend that box.")
            if max(left, top) > 1 or min(right, bottom) < 0:
                raise InputError(f"{about} lies outside its image of {width} × {height} px. Mend that box.")
            area = (right - left) * (bottom - top) * width * height
            xs, ys = ((top, bottom), (left, right)) if orientation in SWAPPED else ((left, right), (top, bottom))
            (left, right), (top, bottom) = (
                sorted(round(side * min(1, max(0, 1 - v if orientation in mirrored else v)), 2) + 0.0 for v in values)
                for values, side, mirrored in ((xs, width, MIRRORED_X), (ys, height, MIRRORED_Y))
            )
            if name in labels:
                share = (right - left) * (bottom - top) / area if area else 1
                boxes.append((LabelledBox(left, top, right, bottom, labels[name], is_ignored), share))
        return sorted(boxes)

    def _orientation_to_apply(self, example: Example, annotation: Annotation) -> int:
        """Return the EXIF orientation if the boxes were drawn on the pixels as they are stored, and else 1."""
        upright, orientation = example.size[::-1], _orientation(example.path, example.digest)
        stored = upright[::-1] if orientation in SWAPPED else upright
        if annotation.size not in (None, upright, stored):
            raise InputError(
                f"{annotation.where} is for an image of {annotation.size[0]:g} × {annotation.size[1]:g} px, and "
                f"{example.path} has {upright[0]} × {upright[1]}. Give the images that were annotated."
            )
        if orientation == 1 or not annotation.objects:
            return 1
        by_size = None if annotation.size is None or stored == upright else annotation.size == stored
        if (drawn_on := self.boxes_drawn_on) is None and by_size is None:
            raise InputError(
                f"{example.path} is turned by its EXIF data, and {annotation.where} does not show whether its boxes "
                "are. Set data.boxes_drawn_on to upright if the labelling tool showed it turned, and else to stored."
            )
        return orientation if (by_size if drawn_on is None else drawn_on == "stored") else 1


def _overhang_notes(shares: Sequence[tuple[Annotation, float]]) -> list[str]:
    """Count the boxes that stick out. Many mean another layout of the numbers, whose figures would look plausible."""
    cut = [annotation for annotation, share in shares if share < LEAST_INSIDE]
    if len(cut) >= max(FEWEST_CUT, len(shares) / 3):
        raise InputError(
            f"{len(cut):,} of {len(shares):,} boxes stick out of their images, as in {cut[0].where}. Their numbers "
            "may be in another format's order: COCO has left, top, width and height, YOLO the centre and the size, "
            "and VOC two corners. If they are right, cut them to the images."
        )
    return [f"Annotated boxes that stick out of their images, and are cut: {len(cut):,}."] * bool(cut)


def class_of(name: str, lookup: ClassLookup) -> int | None:
    for candidate in (name, SYNONYMS.get(name.lower(), name)):
        try:
            return lookup(candidate)
        except InputError:
            continue
    return None


def around(points: Sequence[float]) -> Corners:
    """Return the box around a polygon's x, y, x, y and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


@cache
def _orientation(path: Path, _digest: str) -> int:
    with Image.open(path) as image:
        return found if (found := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9) else 1
