"""On a GPU: patch training against the bare compiled ResNet-50, and the time of the paper's rotation study."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import timm
import torch

from benchmarks.common import fresh_job, measured_command, timed_fit
from patchsweep.attacks.bank import PatchBank

WARM_UP, TIMED = 25, 100
VARIANTS = {"compiled": "true", "not compiled": "false", "CUDA graphs": "reduce-overhead"}
RANGES = "0,36,72,108,144,180"


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def bare_rate(batch: int, device: str, warm_up: int, timed: int) -> float:
    """Images a second, in bfloat16 and channels-last, with the batch already on the device."""
    model = timm.create_model("resnet50.tv_in1k", pretrained=True).eval().requires_grad_(False)
    run: Callable = torch.compile(model.to(device, memory_format=torch.channels_last), disable=device == "cpu")
    images = torch.rand(batch, 3, 224, 224, device=device).to(memory_format=torch.channels_last).requires_grad_()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for step in range(warm_up + timed):
            if step == warm_up:
                start = clock()
            with torch.autocast(device, torch.bfloat16):
                loss = run(images).float().logsumexp(dim=1).sum()
            loss.backward()
            images.grad = None
    return batch * timed / (clock() - start)


def training_rate(overrides: list[str], warm_up: int, timed: int) -> tuple[float, int]:
    """Images a second over the same steps of each bank, with Lightning's loop, rendering and Adam; and the batch."""
    marks, batches = [], []

    def mark(bank: PatchBank, *_: object) -> None:
        if bank.global_step in (warm_up, warm_up + timed):
            marks.append(clock())
            batches.append(len(bank.specs) * bank.settings.batch_size)

    overrides = [*overrides, f"attack.steps={warm_up + timed + 1}"]
    with fresh_job(*overrides) as job, patch.object(PatchBank, "on_train_batch_start", mark):
        timed_fit(job)
    rates = [
        batch * timed / (end - start) for batch, start, end in zip(batches[::2], marks[::2], marks[1::2], strict=True)
    ]
    return statistics.median(rates), batches[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="at least 1,000 photographs")
    parser.add_argument("--ranges", default=RANGES, help="the study's values of transform.rotation_max, a job each")
    parser.add_argument("--rehearse", action="store_true", help="a few steps on any device, to check this script")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.rehearse:
        print("PyTorch sees no GPU, so the GPU path is not measured.")
        return
    study = ["experiment=rotation", "data=folder", f"data.root={arguments.folder.absolute()}", "data.labels=false"]
    study += [
        "data.max_images=1000",
        "data.test_fraction=0.512",
        "data.validation_fraction=0",
        "trainer.accelerator=auto",
        "logger=none",
    ]
    warm_up, timed, variants = WARM_UP, TIMED, VARIANTS
    if arguments.rehearse:
        study += ["target.sample=1", "attack.steps=3", "test.images=2", "data.max_images=10"]
        warm_up, timed, variants = 1, 1, {"not compiled": "false"}

    print(torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU")
    # First, so that its time includes the compiling.
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = measured_command(Path(folder), *study, f"transform.rotation_max={arguments.ranges}")
    print(f"The rotation study, at the ranges {arguments.ranges}: {seconds:.0f} s", flush=True)
    bare = None
    for name, mode in variants.items():
        rate, batch = training_rate([*study, f"trainer.compile={mode}"], warm_up, timed)
        bare = bare or bare_rate(batch, device, warm_up, timed)
        print(
            f"Training in batches of {batch}, {name}: {rate:.0f} images/s, {rate / bare:.0%} of {bare:.0f}", flush=True
        )


if __name__ == "__main__":
    main()
