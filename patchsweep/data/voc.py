"""`data=voc`: Pascal VOC as it unpacks, or any images with an XML file each."""

import re
from collections.abc import Sequence
from functools import cache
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


class VocData(AnnotatedData):
    """Trains on `trainval` and tests on `test`, or else on `train` and `val`. With no lists it is split by seed."""

    @property
    def has_boxes(self) -> bool:
        root = self.test_root or self.root
        return self.labels and root is not None and next(_voc_year(root).rglob("*.[xX][mM][lL]"), None) is not None

    def annotations_of(self, images: Sequence[Path]) -> list[Annotation | None]:
        files_for = cache(_xml_files)
        for folder in {image.parent for image in images}:
            stems = {path.stem for path in folder.iterdir() if path.suffix.lower() != ".xml"}
            if lost := [path for stem, path in files_for(folder).items() if stem not in stems]:
                raise InputError(f"{folder} has no image for {some_of(lost, 3)}. Add it, or remove its annotation.")
        return [_read_xml(file) if (file := files_for(one.parent).get(one.stem)) else None for one in images]

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        year = _voc_year(self.required_root())
        for parts in (("trainval", "test"), ("train", "val")):
            lists = [year / "ImageSets" / "Main" / f"{part}.txt" for part in parts]
            if all(path.is_file() for path in lists):
                return self.apart(*(self._listed(year / "JPEGImages", path, seed) for path in lists))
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


def _annotation_folder(folder: Path) -> Path:
    """Return where the XML files of a folder of images lie: under Annotations, or else among the images."""
    holders = [folder.parent] if folder.name in IMAGE_FOLDERS else []
    return next(filter(None, (first_folder(one, ["Annotations", "annotations"]) for one in [*holders, folder])), folder)


def _xml_files(folder: Path) -> dict[str, Path]:
    files = _annotation_folder(folder).glob("*.[xX][mM][lL]")
    return {path.stem: path for path in sorted(files) if not path.name.startswith(".")}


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
