"""Peak memory of the whole command, training on and testing 1,000 and 10,000 images."""

import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.common import measured_command


def write_images(folder: Path, count: int, seed: int) -> None:
    folder.mkdir()
    for number, blocks in enumerate(np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(blocks).resize((320, 256)).save(folder / f"{number}.jpg")


def peak_megabytes(count: int, *defense: str) -> float:
    """A small victim at the usual 224 px: it is quick, and does not hide the data's memory behind its own."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_images(folder / "train", count, seed=0)
        write_images(folder / "test", count, seed=1)
        torch.save(timm.create_model("test_resnet").state_dict(), folder / "weights.pt")
        overrides = [
            *("victim.name=test_resnet", "victim.checkpoint=weights.pt", "victim.input_size=224", "data=folder"),
            *("data.root=train", "data.test_root=test", "data.test_fraction=0", "data.validation_fraction=0"),
            *(f"attack.steps={count // 8}", "attack.batch_size=8", f"test.images={count}", "test=as_trained"),
            *("trainer.accelerator=cpu", "trainer.enable_progress_bar=false"),
        ]
        return measured_command(folder, *overrides, *defense)[1]


def main() -> None:
    for name, defense in {"no defense": [], "FNS": ["defense=fns", "defense.limit=1.2"]}.items():
        small, large = (peak_megabytes(count, *defense) for count in (1_000, 10_000))
        print(
            f"Peak with {name}: {small:.0f} MB for 1,000 images, {large:.0f} for 10,000, {large / small:.2f}×",
            flush=True,
        )


if __name__ == "__main__":
    main()
