"""Images that are given in Python: tensors, arrays, PIL images or a Dataset of them."""

import operator
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from patchsweep.data.annotations import AnnotatedData, Annotation, Marked
from patchsweep.data.listing import ClassLookup, read_listing
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError
from patchsweep.runtime.hashing import random_stream
from patchsweep.runtime.progress import progress_bar

FORMS = "Give a folder, a Dataset, an (N, 3, H, W) tensor, a list of images, or a pair of images and labels."
CHANNELS = (1, 3)


class GivenImages(DataSource):
    """Images from Python. They are written to a temporary folder, and then read as any folder's are."""

    classes: dict[str, Any]  # Each file's label: an index, a name, a list of objects, or None.
    notes: list[str]

    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        labels = {name: label for name, label in self.classes.items() if label is not None and self.labels}
        given = {name: lookup(label) if isinstance(label, str) else label for name, label in labels.items()}
        listing = read_listing(self.required_root(), list(self.classes), given, seed, self.max_images, None)
        listing.notes.extend(self.notes)
        return self.divide(listing)


class GivenBoxes(AnnotatedData, GivenImages):
    @property
    def has_boxes(self) -> bool:
        return self.labels

    def annotations_of(self, images: Sequence[Path]) -> list[Annotation | None]:
        return [Annotation(f"image {path.name}", self.classes[path.name]) for path in images]


def write_images(
    images: Any, folder: Path, most: int, seed: int, *, task: str | None, by_name: bool, show: bool
) -> dict[str, Any]:
    """Write up to `most` of them as 8-bit files, named by their index, and return the settings that read them.

    Only the labels of `task` are kept. With `by_name`, those of a MAITE data set go by the names that it has for them.
    """
    is_maite = isinstance(metadata := getattr(images, "metadata", None), Mapping) and "id" in metadata
    names = dict(metadata.get("index2label", {})) if by_name and is_maite and metadata else {}
    items, labels = _items_and_labels(images)
    chosen = sorted(random_stream(seed, "sample").permutation(len(items))[:most].tolist())
    folder.mkdir()
    classes, is_dark = {}, True
    with progress_bar("Reading images", len(chosen), "image", show=show, delay=2) as bar:
        for index in chosen:
            image, label = _image_and_label(items[index]) if labels is None else (items[index], labels[index])
            picture = as_picture(image, index)
            picture.save(folder / str(index), "PNG", compress_level=0)
            if hasattr(label, "boxes"):
                classes[str(index)] = _objects(label, names, index) if task == "detection" else None
            else:
                label = _one_hot(label, index) if is_maite and task == "classification" else label
                number = _label(label if task == "classification" else None, index)
                classes[str(index)] = names.get(number, number)
            is_dark = is_dark and np.asarray(picture).max() <= 1
            bar.update()
    if is_dark:
        raise InputError(
            "No image has a value above 1/255. Give bytes in [0, 255] or floats in [0, 1], and scale once."
        )
    note = f"A seeded sample of {most:,} of the {len(items):,} images is used (data.max_images)."
    kind = GivenBoxes if any(isinstance(label, list) for label in classes.values()) else GivenImages
    return {
        "_target_": kind,
        "name": "given",
        "root": folder,
        "classes": classes,
        "notes": [note] * (len(items) > most),
    }


def _items_and_labels(images: Any) -> tuple[Any, Any]:
    if isinstance(images, DataLoader):
        raise InputError("images is a DataLoader. Give its .dataset.")
    if not (isinstance(images, Sized) and hasattr(images, "__getitem__")) or isinstance(images, Mapping):
        raise InputError(f"images is a {type(images).__name__}, which cannot be indexed by number. {FORMS}")
    if isinstance(images, tuple | list) and len(images) == 2 and _are_labels(images[1]):
        if len(items := _items_and_labels(images[0])[0]) != len(images[1]):
            raise InputError(f"There are {len(items)} images and {len(images[1])} labels.")
        return items, images[1]
    if isinstance(images, Tensor | np.ndarray) and images.ndim != 4:
        raise InputError(f"images has the shape {tuple(images.shape)}. {FORMS}")
    if not len(images):
        raise InputError("images is empty.")
    return images, None


def _are_labels(second: Any) -> bool:
    """Tell labels from the second of two images, or of two pairs of an image and its label."""
    if isinstance(second, Tensor | np.ndarray):
        return second.ndim <= 2
    return isinstance(second, Sequence) and not any(
        isinstance(one, Image.Image) or getattr(one, "ndim", 0) > 1 for one in second
    )


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image, label = (
            [item[key] for key in keys if key in item]
            for keys in (("image", "img", "pixel_values"), ("label", "labels"))
        )
        return next(iter(image), item), next(iter(label), None)
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)


def _one_hot(label: Any, index: int) -> Any:
    if (values := as_tensor(label)).ndim != 1 or len(values) == 1:
        return label
    if (values == values.max()).sum() > 1:
        raise InputError(f"The target of image {index} marks no class or several. Give one-hot targets.")
    return values.argmax()


def _objects(target: Any, names: dict[int, str], index: int) -> list[Marked]:
    boxes, labels = as_tensor(target.boxes).reshape(-1, 4).tolist(), as_tensor(target.labels).flatten().long().tolist()
    if len(boxes) != len(labels):
        raise InputError(f"The target of image {index} has {len(boxes)} boxes and {len(labels)} labels.")
    return [Marked(names.get(label, str(label)), tuple(box)) for box, label in zip(boxes, labels, strict=True)]


def as_tensor(values: Any) -> Tensor:
    return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _label(label: Any, index: int) -> int | None:
    if label is None:
        return None
    try:
        number: Any = label.item() if isinstance(label, Tensor | np.ndarray) else label
        return operator.index(number)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The label of image {index} is not a class index. Give one integer an image, or set data.labels to False."
        ) from error


def as_picture(image: Any, index: int) -> Image.Image:
    if isinstance(image, Image.Image):
        return image if image.mode in ("RGB", "RGBA", "L", "LA", "P", "I;16") else image.convert("RGB")
    if not hasattr(image, "__array__"):
        raise InputError(f"Image {index} is a {type(image).__name__}. Give tensors, arrays or PIL images.")
    pixels = as_tensor(image)
    if pixels.ndim != 3 or (pixels.shape[0] in CHANNELS) == (pixels.shape[2] in CHANNELS):
        raise InputError(f"Image {index} has the shape {tuple(pixels.shape)}, not (3, H, W) or (H, W, 3).")
    if pixels.dtype != torch.uint8:
        low, high = float(pixels.min()), float(pixels.max())
        if not (pixels.is_floating_point() and -0.01 <= low <= high <= 1.01):
            fix = "Leave out Normalize, and set victim.mean and victim.std." if low < 0 else "Divide them by 255."
            raise InputError(f"Image {index} has values from {low:.3g} to {high:.3g}, not floats in [0, 1]. {fix}")
        pixels = (pixels.float().clamp(0, 1) * 255).round().byte()
    channels_last = pixels.permute(1, 2, 0) if pixels.shape[0] in CHANNELS else pixels
    return Image.fromarray(channels_last.expand(-1, -1, 3).contiguous().numpy())
