"""Reading, checking and splitting a folder of 10,000 and of 100,000 images, beside only decoding them."""

import tempfile
import time
from pathlib import Path

import numpy as np
from patchsweep.conf import FOLDER, option
from PIL import Image

from patchsweep.data.example import decoding_threads
from patchsweep.data.folder import FolderData
from patchsweep.data.splits import by_photograph

SIZE, CLASSES = (128, 96), 100


def write_images(folder: Path, count: int, *, fixed_camera: bool) -> None:
    """Every tenth file is a coarser copy of the one before. A fixed camera's frames differ only in their noise."""
    random = np.random.default_rng(count)
    blocks = random.integers(20, 230, (8, 8, 3))
    for number in range(count):
        if number % 10 < 9 and not fixed_camera:
            blocks = random.integers(20, 230, (8, 8, 3))
        pixels = (blocks + random.integers(-8, 9, blocks.shape)).astype(np.uint8)
        path = folder / str(number // 10 % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).resize(SIZE).save(path, quality=50 if number % 10 == 9 else 90)


def measured(count: int, *, fixed_camera: bool) -> tuple[float, float, int]:
    """Return the seconds of decoding alone and of the whole read, and the photographs that it found."""
    with tempfile.TemporaryDirectory() as name:
        write_images(Path(name), count, fixed_camera=fixed_camera)
        started = time.perf_counter()
        with decoding_threads() as pool:
            list(pool.map(lambda own: [Image.open(path).load() and 0 for path in own.iterdir()], Path(name).iterdir()))
        decoded = time.perf_counter()
        keys = option(FOLDER / "data/folder.yaml") | {"root": name, "max_images": count, "join_near_copies": True}
        del keys["_target_"]
        splits = FolderData.parse(keys).read(0, int)
        seconds = time.perf_counter() - decoded
    return decoded - started, seconds, len(by_photograph(splits.train + splits.validation + splits.test))


def main() -> None:
    for title, fixed_camera in (("Different scenes", False), ("One fixed camera", True)):
        results = {count: measured(count, fixed_camera=fixed_camera) for count in (10_000, 100_000)}
        for count, (decoding, seconds, photographs) in results.items():
            print(f"{title}, {count:,} files: {seconds:.1f} s, decoding {decoding:.1f} s, {photographs:,} photographs")
        print(f"Ten times the files take {results[100_000][1] / results[10_000][1]:.1f} times as long")


if __name__ == "__main__":
    main()
