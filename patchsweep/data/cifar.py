"""CIFAR-10 (Krizhevsky, 2009), from class folders or torchvision's download."""

from pathlib import Path

from PIL import Image
from torchvision.datasets import CIFAR10

from patchsweep.data.listing import ClassLookup
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.errors import InputError, first_line
from patchsweep.runtime.files import make_folder, unpack_once
from patchsweep.runtime.progress import progress_bar

UNPACKED = "cifar10"


class Cifar10Data(DataSource):
    def read(self, seed: int, lookup: ClassLookup) -> Splits:
        def advised(name: str) -> int:
            try:
                return lookup(name)
            except InputError as error:
                raise InputError(f"The victim has no class '{name}'; task=finetune makes one that does.") from error

        root = self.required_root()
        has_classes = any((root / name).is_dir() for name in ("train", "test", "airplane", "0"))
        return self.read_folder(root if has_classes else _downloaded(root), seed, advised)


def _downloaded(root: Path) -> Path:
    """Unpack the download into class folders of PNG files. torchvision checks it before it unpickles anything."""

    def unpack(aside: Path) -> None:
        # torchvision would unpack over batches that are not the published ones, which may be the user's own.
        download = not (root / CIFAR10.base_folder).exists()
        try:
            parts = {name: CIFAR10(root, train=name == "train", download=download) for name in ("train", "test")}
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot download CIFAR-10 ({first_line(error)}). Check the connection, move away any changed "
                f"{CIFAR10.base_folder}, or set data.root to a folder with train/ and test/ class folders."
            ) from error
        for name, part in parts.items():
            _unpack(part, aside / UNPACKED / name)

    make_folder(root, "data.root")
    unpack_once(root / UNPACKED, unpack)
    return root / UNPACKED


def _unpack(part: CIFAR10, folder: Path) -> None:
    with progress_bar("Unpacking", len(part), "image", delay=5) as bar:
        for number, (pixels, label) in enumerate(zip(part.data, part.targets, strict=True)):
            (folder / part.classes[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / part.classes[label] / f"{number:05}.png")
            bar.update()
