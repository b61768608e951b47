"""`data=voc`: Pascal VOC as it unpacks, or any images with an XML file each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from patchsweep.data.annotations import AnnotatedData, Annotation, Marked, around
from patchsweep.data.listing import ClassLookup, Listing, first_folder
from patchsweep.data.parts import Part
from patchsweep.data.splits import Splits
from patchsweep.data.walk import find_pictures
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.files import read_text

MOST_BYTES = 10_000_000
IMAGE_FOLDERS = ("JPEGImages", "images")
LABEL_FOLDERS = ("Annotations", "annotations", "labels", "xml")


class VocData(AnnotatedData):
    """Trains on `trainval` and tests on `test`, or else on `train` and `val`. With no lists it is split by seed."""

    @property
    def has_boxes(self) -> bool:
        root = self.test_root or self.root
        return self.labels and root is not None and next(_xml_files(root), None) is not None

    def splits(self, seed: int, lookup: ClassLookup, *, test_images: int | None, fitting: bool) -> Splits:
        splits = super().splits(seed, lookup, test_images=test_images, fitting=fitting)
        note = "The test images have no XML files, so the victim's clean boxes are the truth."
        return replace(splits, notes=splits.notes + [note] * (self.labels and not self.has_boxes))

    def annotations_of(self, images: Sequence[Path]) -> list[Annotation | None]:
        roots = [root for root in (self.root, self.test_root) if root]
        files = {_place(path): path for root in roots for path in _xml_files(root)}
        found = [files.get(_place(image)) for image in images]
        present = {
            _place(one)
            for folder in {image.parent for image in images}
            for one in folder.iterdir()
            if one.suffix.lower() != ".xml"
        }
        # A folder of XML files may serve several of images, and only those in use are known here.
        used = {_place(image)[:-1] for image, file in zip(images, found, strict=True) if file}
        if lost := [path for place, path in files.items() if place[:-1] in used and place not in present]:
            raise InputError(f"There is no image for {some_of(lost, 3)}. Add it, or remove its annotation.")
        return [_read_xml(file) if file else None for file in found]

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        year = _voc_year(self.required_root())
        for parts in (("trainval", "test"), ("train", "val")):
            lists = [year / "ImageSets" / "Main" / f"{part}.txt" for part in parts]
            if all(path.is_file() for path in lists):
                return self.apart(*(self._listed(self.tested_in(year), path, seed) for path in lists))
        return self.read_folder(self.tested_in(year), seed, lookup)

    def tested_in(self, test_root: Path) -> Path:
        """Return the folder of the photographs alone, since the segmentation masks are images too."""
        year = _voc_year(test_root)
        return first_folder(year, IMAGE_FOLDERS) or year

    def _listed(self, folder: Path, stems: Path, seed: int) -> Listing:
        files = {Path(name).stem: name for name in find_pictures(folder).pictures}
        wanted = sorted(set(stems.read_text(encoding="utf-8-sig", errors="replace").split()))
        if missing := [stem for stem in wanted if stem not in files]:
            raise InputError(f"{stems} lists {some_of(missing, 3)}, which {folder} lacks. Unpack the whole archive.")
        return self.unlabelled().read_part(Part(folder, [files[stem] for stem in wanted]), seed, int)


def _voc_year(root: Path) -> Path:
    years = sorted(path.parent for above in ("*", "*/*") for path in root.glob(f"{above}/JPEGImages"))
    if len(years) > 1:
        raise InputError(f"{root} holds several data sets: {some_of(years, 3)}. Give one of them.")
    return years[0] if years else root


def _xml_files(root: Path) -> Iterator[Path]:
    year = _voc_year(root)
    year = year.parent if year.name in IMAGE_FOLDERS and first_folder(year.parent, LABEL_FOLDERS) else year
    # Named apart, since a search does not follow a link to a folder.
    files = (first_folder(year, LABEL_FOLDERS[:2]) or year).rglob("*.xml", case_sensitive=False)
    return (path for path in files if not path.name.startswith("."))


def _place(path: Path) -> tuple[str, ...]:
    """Return what an image's path and its annotation's have in common."""
    return (*(part for part in path.absolute().parent.parts if part not in IMAGE_FOLDERS + LABEL_FOLDERS), path.stem)


def _read_xml(path: Path) -> Annotation:
    text = read_text(path, "an annotation", MOST_BYTES).strip()
    try:
        # The text is decoded already, whatever its first line declares.
        root = ElementTree.fromstring(re.sub(r"^<\?xml.*?\?>", "", text))
        if root.tag != "annotation":
            raise ValueError(f"it holds <{root.tag}>, not <annotation>")
        size = (float(root.findtext("size/width") or 0), float(root.findtext("size/height") or 0))
        return Annotation(str(path), [*map(_object, root.findall("object"))], size if all(size) else None)
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{path} is no VOC annotation ({error if text else 'it is empty'}). Mend it.") from error


def _object(node: ElementTree.Element) -> Marked:
    name, is_difficult = (node.findtext("name") or "").strip(), (node.findtext("difficult") or "").strip().lower()
    sides = [node.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
    points = [float(one.text or "") for one in node.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", one.tag)]
    if not name or not (all(sides) or len(points) >= 6):
        raise ValueError("an object needs a name, and a bndbox with xmin, ymin, xmax and ymax")
    left, top, right, bottom = (float(side or "") for side in sides) if all(sides) else around(points)
    # VOC counts pixels from 1, and includes the last.
    return Marked(name, (left - 1, top - 1, right, bottom), is_difficult in ("1", "true"))
