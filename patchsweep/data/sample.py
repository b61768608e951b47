"""The demonstration set: crops of photographs that scikit-image and scikit-learn install."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from PIL import Image
from pydantic import Field

from patchsweep.data.decode import inspect
from patchsweep.data.example import Example
from patchsweep.data.listing import ClassLookup, Listing
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.runtime.hashing import digest, random_stream

# The right view of the motorcycle is left out: it shows the same scene as the left.
PHOTOGRAPHS = {
    ("skimage", "data"): (
        *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "grass.png"),
        *("gravel.png", "hubble_deep_field.jpg", "ihc.png", "moon.png", "motorcycle_left.png", "retina.jpg"),
        "rocket.jpg",
    ),
    ("sklearn", "datasets/images"): ("china.jpg", "flower.jpg"),
}
SMALLEST_CROP = 0.45
Crops = Annotated[int, Field(gt=0, le=10_000)]


class SampleData(DataSource):
    """Split by photograph, so no test crop shares a scene with a training crop."""

    train_crops: Crops
    test_crops: Crops

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        if self.root:
            raise InputError("data.root is set, and data=sample has its own images. Add data=folder to read yours.")
        paths = [
            Path(str(files(package))) / folder / name
            for (package, folder), names in PHOTOGRAPHS.items()
            for name in names
        ]
        photos = [Example(path, path.name, inspect(path).digest) for path in paths]
        split = self.divide(Listing(sorted(photos, key=lambda photo: digest(seed, "order", photo.source)), []))
        note = (
            f"This is the demonstration set: crops of {len(photos)} unlabelled photographs, split by photograph. "
            "For figures to publish, use data=folder or data=imagenet."
        )
        return Splits(
            _crops(split.train, self.train_crops, seed),
            _crops(split.validation, self.test_crops, seed),
            _crops(split.test, self.test_crops, seed),
            [note],
        )


def _crops(photos: list[Example], count: int, seed: int) -> list[Example]:
    """Return `count` square crops of each photograph, taking the photographs in turn."""
    columns = []
    for photo in photos:
        with Image.open(photo.path) as image:
            width, height = image.size
        crops = []
        for for_side, for_left, for_top in random_stream(seed, "crops", photo.source).random((count, 3)):
            side = int(min(width, height) * (SMALLEST_CROP + (1 - SMALLEST_CROP) * for_side))
            left, top = int((width - side) * for_left), int((height - side) * for_top)
            crops.append(replace(photo, crop=(left, top, left + side, top + side)))
        columns.append(crops)
    return list(dict.fromkeys(crop for row in zip(*columns, strict=True) for crop in row))
