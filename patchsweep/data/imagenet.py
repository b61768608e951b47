"""ImageNet in its usual layouts, and Imagenette, its downloadable subset."""

import csv
from pathlib import Path
from typing import ClassVar, Literal

from torchvision.datasets import Imagenette

from patchsweep.data.listing import ClassLookup, Listing, first_folder, folder_labels, image_names, read_listing
from patchsweep.data.source import DataSource, Splits
from patchsweep.errors import InputError, first_line, some_of
from patchsweep.files import make_folder, unpack_once

KAGGLE_SOLUTION = "LOC_val_solution.csv"
KAGGLE_IMAGES = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")


class ImageNetData(DataSource):
    """Trains on `train` and tests on `val`. Where there is only one of them, it is split by seed."""

    test_folders: ClassVar[tuple[str, ...]] = ("val", "validation", "ILSVRC2012_img_val")

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        return self.read_layout(self.required_root(), seed, lookup)

    def read_layout(self, root: Path, seed: int, lookup: ClassLookup) -> Splits:
        root = first_folder(root, KAGGLE_IMAGES) or root
        parts = [first_folder(root, ["train"]), first_folder(root, self.test_folders)]
        listings = [self._read_part(part, seed, lookup) for part in [part for part in parts if part] or [root]]
        return self.apart(*listings) if len(listings) == 2 else self.divide(listings[0])

    def _read_part(self, folder: Path, seed: int, lookup: ClassLookup) -> Listing:
        names = image_names(folder)
        labels = (folder_labels(folder, names, lookup) or _kaggle_labels(folder, names, lookup)) if self.labels else {}
        return read_listing(folder, names, labels, seed, self.max_images)


class ImagenetteData(ImageNetData):
    size: Literal["full", "320px", "160px"]

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        root = self.required_root()
        folder = root / ("imagenette2" if self.size == "full" else f"imagenette2-{self.size.removesuffix('px')}")
        if not folder.is_dir():
            make_folder(root, "data.root")
            try:
                unpack_once(folder, lambda aside: Imagenette(aside, size=self.size, download=True))
            except (OSError, RuntimeError) as error:
                raise InputError(
                    f"Cannot download Imagenette ({first_line(error)}). Check the connection, or unpack it as {folder}."
                ) from error
        return self.read_layout(folder, seed, lookup)


def _kaggle_labels(folder: Path, names: list[str], lookup: ClassLookup) -> dict[str, int]:
    candidates = (parent / KAGGLE_SOLUTION for parent in [folder, *folder.absolute().parents][:5])
    solution = next((path for path in candidates if path.is_file()), None)
    if solution is None:
        raise InputError(
            f"{folder} has no class folders, and no {KAGGLE_SOLUTION} lies above it. Sort it into class folders "
            "(torchvision.datasets.ImageNet does that from the archives), or add data.labels=false."
        )
    with solution.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        wordnet_ids = {row[0].strip(): row[1].split()[0] for row in csv.reader(file) if row[1:] and row[1].strip()}
    if missing := [name for name in names if Path(name).stem not in wordnet_ids]:
        raise InputError(f"{solution} has no label for {some_of(missing, 3)}. Use the file as Kaggle ships it.")
    return {name: lookup(wordnet_ids[Path(name).stem]) for name in names}
