"""Pascal VOC and INRIA Person as they unpack. No annotation is read: the victim's clean boxes are the truth."""

from pathlib import Path

from patchsweep.data.listing import ClassLookup, Listing, first_folder
from patchsweep.data.parts import Part
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.data.walk import find_pictures
from patchsweep.errors import InputError, some_of


class VocData(DataSource):
    """Trains on `trainval` and tests on `test`, or else on `train` and `val`. With no lists it is split by seed."""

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
        return first_folder(year, ["JPEGImages"]) or year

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


class InriaData(DataSource):
    """Trains on Train/pos and tests on Test/pos. Any other folder is read as data=folder reads it."""

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        root = self.required_root()
        parts = [part for name in ("Train", "Test") if (part := _positives(root, name))]
        if len(parts) < 2:
            return self.read_folder(parts[0] if parts else root, seed, lookup)
        return self.apart(*(self.read_part(Part(part, find_pictures(part).pictures), seed, lookup) for part in parts))

    def tested_in(self, test_root: Path) -> Path:
        return _positives(test_root, "Test") or first_folder(test_root, ["pos"]) or test_root


def _positives(root: Path, part: str) -> Path | None:
    return first_folder(root, [f"{above}{name}/pos" for above in ("", "INRIAPerson/") for name in (part, part.lower())])
