"""ImageNet in its usual layouts, and Imagenette, its downloadable subset."""

import csv
from pathlib import Path
from typing import Literal

from torchvision.datasets import Imagenette

from patchsweep.data.listing import ClassLookup, first_folder
from patchsweep.data.parts import Part
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError, first_line, some_of
from patchsweep.runtime.files import make_folder, unpack_once

KAGGLE_SOLUTION = "LOC_val_solution.csv"
KAGGLE_IMAGES = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")


class ImageNetData(DataSource):
    """A folder whose validation images may lie flat, with their labels in Kaggle's table."""

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        root = self.required_root()
        return self.read_folder(first_folder(root, KAGGLE_IMAGES) or root, seed, lookup)

    def labels_of(self, part: Part, lookup: ClassLookup) -> dict[str, int]:
        # A data.test_root may be any flat folder.
        is_own = self.test_root is None or not part.folder.is_relative_to(self.test_root)
        return super().labels_of(part, lookup) or (_kaggle_labels(*part, lookup) if is_own else {})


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
        return self.read_folder(folder, seed, lookup)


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
