"""`data=yolo`: a YAML file that names the classes and the splits, and a text file of boxes for each image."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from patchsweep.data.annotations import AnnotatedData, Annotation, Marked, around
from patchsweep.data.listing import ClassLookup, Listing, photograph_names
from patchsweep.data.matching import ImageIndex
from patchsweep.data.parts import Part
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.files import read_text

MOST_BYTES = 100_000_000
# A box may stick out of its image. A share beyond this is a number of pixels.
MOST_SHARE = 2
NO_LABELS = ("classes.txt", "labels.txt")


class YoloData(AnnotatedData):
    @property
    def has_boxes(self) -> bool:
        return self.labels

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        parts = self._own_parts(self.required_root())
        splits = self.read_parts(parts, seed, lookup)
        note = "The YAML file has one set of images, which is split by seed. As data.test_root, all of it is tested."
        return replace(splits, notes=splits.notes + [note] * (len(parts) == 1 and not self.test_root))

    def read_test_root(self, seed: int, lookup: ClassLookup, most: int) -> Listing:
        assert self.test_root is not None
        if self.root and not _descriptions(self.test_root):
            return super().read_test_root(seed, lookup, most)
        *others, last = self._own_parts(self.test_root)
        listing = self.read_part(last, seed, lookup, most)
        return Listing(listing.examples, listing.notes + ["Only the YAML file's last part is tested."] * bool(others))

    def annotations_of(self, images: Sequence[Path]) -> list[Annotation | None]:
        roots = [root for root in (self.root, self.test_root) if root and _descriptions(root)]
        (file, first), *others = map(_description, roots)
        if differing := [other for other, content in others if _names(other, content) != _names(file, first)]:
            raise InputError(f"{file} and {differing[0]} name different classes. Give two parts of one data set.")
        files = list(map(_label_file, images))
        _check_folders(images, files)
        # An image without a file shows no object, but a whole folder without any has not been annotated.
        annotated = {path.parent for path in files if path.is_file()}
        names, has_keypoints = _names(file, first), "kpt_shape" in first
        return [_read_labels(path, names, has_keypoints) if path.parent in annotated else None for path in files]

    def _own_parts(self, root: Path) -> list[Part]:
        """Return the different ones among train, val and test."""
        file, content = _description(root)
        listed = {key: content[key] for key in ("train", "val", "test") if content.get(key)}
        parts: dict[str, list[Path]] = {}
        for key, entries in listed.items():
            places = [_place(file, content, one) for one in ([entries] if isinstance(entries, str) else entries)]
            # Exports name a test part whether or not they have one.
            if None in places and key != "test":
                raise InputError(f"{file} gives {key}: {entries}, which does not exist. Mend that path.")
            images = sorted({image for place in places if place for image in _images_in(place, file)})
            is_labelled = key != "test" or any(_label_file(image).is_file() for image in images)
            if images and is_labelled and images not in parts.values():
                parts[key] = images
        if not parts:
            raise InputError(f"{file} names no images. Add a line such as val: images/val.")
        folders = [Path(os.path.commonpath([image.parent for image in images])) for images in parts.values()]
        pairs = zip(folders, parts.values(), strict=True)
        return [Part(folder, [image.relative_to(folder).as_posix() for image in images]) for folder, images in pairs]


def _descriptions(root: Path) -> list[Path]:
    return [root] if root.is_file() else sorted(p for p in root.glob("*.y*ml") if not p.name.startswith("."))


def _description(root: Path) -> tuple[Path, dict[str, Any]]:
    if len(files := _descriptions(root)) != 1:
        found = f"holds {some_of(file.name for file in files)}" if files else "holds no YAML file"
        raise InputError(f"{root} {found if root.exists() else 'does not exist'}. Give the data set's YAML file.")
    try:
        # This loader leaves every value as text, so that a class may be called no or 007.
        content = yaml.load(read_text(files[0], "data.root", MOST_BYTES).expandtabs(1), yaml.CBaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{files[0]} is not valid YAML ({' '.join(str(error).split())[:200]}). Mend it.") from error
    if not (isinstance(content, dict) and isinstance(content.get("names"), list | dict)):
        raise InputError(f"{files[0]} has no names. Give the data set's YAML file, which lists its classes there.")
    return files[0].absolute(), content


def _names(file: Path, content: dict[str, Any]) -> dict[int, str]:
    names = content["names"]
    entries = names.items() if isinstance(names, dict) else enumerate(names)
    if not all(str(key).isdecimal() and isinstance(name, str) for key, name in entries):
        raise InputError(f"{file} must give its names as a list, or as lines such as 0: person.")
    return {int(key): name for key, name in (names.items() if isinstance(names, dict) else enumerate(names))}


def _place(file: Path, content: dict[str, Any], entry: object) -> Path | None:
    """`path` is often that of another machine, and Roboflow's paths start one folder too high."""
    written, base = str(entry).replace("\\", "/"), Path(str(content.get("path", "")).replace("\\", "/")).expanduser()
    places = [file.parent / base / written, file.parent / written.removeprefix("../"), file.parent / written]
    places.append(file.parent / base.name / written)
    return next((Path(os.path.normpath(place)) for place in places if place.exists()), None)


def _images_in(place: Path, file: Path) -> list[Path]:
    if place.is_dir():
        return [place / name for name in photograph_names(place, labelled=False)[0]]
    written = [
        line.strip() for line in read_text(place, f"{file.name}'s list", MOST_BYTES).splitlines() if line.strip()
    ]
    if all((place.parent / name).is_file() for name in written):
        return [Path(os.path.normpath(place.parent / name)) for name in written]
    return ImageIndex(_images_in(place.parent, file)).find_all(written, place, place.parent)


def _label_file(image: Path) -> Path:
    """Return the file under `labels` in place of the path's last `images`, or else the one beside the image."""
    beside = image.with_suffix(".txt")
    folder = next((parent for parent in image.parents if parent.name == "images"), None)
    if folder and folder.with_name("labels").is_dir():
        return folder.with_name("labels") / beside.relative_to(folder)
    return beside


def _check_folders(images: Sequence[Path], files: Sequence[Path]) -> None:
    for folder, labels in dict(zip((image.parent for image in images), (f.parent for f in files), strict=True)).items():
        stems = {path.stem for path in folder.iterdir()}
        texts = (path for path in sorted(labels.glob("*.txt")) if path.name not in NO_LABELS and path.name[0] != ".")
        if lost := [path for path in texts if path.stem not in stems]:
            raise InputError(f"{folder} has no image for {some_of(lost, 3)}. Add it, or remove its labels.")


def _read_labels(path: Path, names: dict[int, str], has_keypoints: bool) -> Annotation:
    objects = []
    lines = read_text(path, "a label file", MOST_BYTES).splitlines() if path.is_file() else []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                objects.append(_object(line.split()[: 5 if has_keypoints else None], names))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}.") from error
    # Ultralytics drops repeated lines too.
    return Annotation(str(path), list(dict.fromkeys(objects)), is_relative=True, is_absent=not path.is_file())


def _object(words: list[str], names: dict[int, str]) -> Marked:
    index, *values = map(float, words)
    if len(values) < 4 or len(values) % 2:
        raise ValueError("a line is a class and either x, y, width and height or a polygon's points, with no score")
    if index not in names:
        hint = " If the labels count from 1, number the names so too" * (index == len(names))
        raise ValueError(
            f"the YAML file names no class {words[0]}, only {min(names)} to {max(names)}.{hint}".rstrip(".")
        )
    if max(values) > MOST_SHARE:
        raise ValueError("the numbers must be shares of the image's sides, and these look like pixels")
    if len(values) > 4:
        return Marked(names[int(index)], around(values))
    x, y, width, height = values
    return Marked(names[int(index)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
