"""On a GPU: patch training against the bare compiled ResNet-50, and the time of the paper's rotation study."""

import argparse
import shutil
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
VARIANTS = {"default": "auto", "not compiled": "false", "CUDA graphs": "reduce-overhead"}


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def bare_rate(batch: int, device: str, warm_up: int, timed: int, *, weight_gradients: bool) -> float:
    """Images a second, in bfloat16 and channels-last, with the batch already on the device."""
    model = timm.create_model("resnet50.tv_in1k", pretrained=True).eval().requires_grad_(weight_gradients)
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

    with fresh_job(*overrides) as job, patch.object(PatchBank, "on_train_batch_start", mark):
        timed_fit(job)
    rates = [
        batch * timed / (end - start) for batch, start, end in zip(batches[::2], marks[::2], marks[1::2], strict=True)
    ]
    return statistics.median(rates), batches[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="at least 1,000 photographs")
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
    ]
    warm_up, timed, variants = WARM_UP, TIMED, VARIANTS
    if arguments.rehearse:
        study += ["target.sample=1", "attack.steps=3", "test.images=2", "data.max_images=10"]
        warm_up, timed, variants = 1, 1, {"default": "auto"}

    print(torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU")
    # First, so that its time includes the compiling.
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = measured_command(Path(folder), *study)
        shutil.rmtree(Path(folder, "outputs/store/results"))
        testing, _ = measured_command(Path(folder), *study, "transform.rotation_max=0")
    print(f"The rotation study: {seconds / 60:.1f} minutes", flush=True)
    print(f"One of its six jobs with stored patches, which only tests: {testing / 60:.1f} minutes", flush=True)
    rates = {
        name: training_rate([*study, f"trainer.compile={mode}"], warm_up, timed) for name, mode in variants.items()
    }
    batch = rates["default"][1]
    frozen, whole = (bare_rate(batch, device, warm_up, timed, weight_gradients=too) for too in (False, True))
    print(f"Bare, in batches of {batch}: {frozen:.0f} images/s, or {whole:.0f} with the weights' gradients too")
    for name, (rate, _) in rates.items():
        print(f"Patch training, {name}: {rate:.0f} images/s, {rate / frozen:.0%} and {rate / whole:.0%} of those")


if __name__ == "__main__":
    main()
