"""Where and how work runs: the `trainer` group, the seed and the store."""

import math
import os
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from tqdm import tqdm

from patchsweep.errors import InputError, first_line
from patchsweep.runtime.devices import float32_arithmetic, gpu_memory, gpu_problem, halvings, has_bfloat16
from patchsweep.runtime.progress import progress_bar
from patchsweep.schema import Schema

# An estimate of the batch beyond which a GPU gets no quicker.
MOST_IMAGES_AT_ONCE = 256
# The shares of a GPU's free memory for a batch's activations, and for the decoded training images.
BATCH_SHARE, IMAGES_SHARE = 1 / 2, 1 / 8
# An estimate of the training images that win back the time of compiling.
WORTH_COMPILING = 200_000
TEST_BATCH_SIZE = 16


class TrainerSettings(Schema):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: Annotated[int, Field(ge=1, le=64)]
    strategy: Literal["auto", "ddp"]
    threads: Annotated[int, Field(ge=1, le=1024)] | None
    precision: Literal["32-true", "32", 32, "tf32", "bf16-mixed", "auto"] | None
    compile: Literal["auto", "reduce-overhead", True, False]
    checkpoint_seconds: Annotated[float, Field(ge=0)]
    enable_progress_bar: bool
    bank_size: PositiveInt | None

    def check_hardware(self) -> None:
        """Refuse a device that this machine lacks. It is called where the job runs, and not on a login node."""
        if self.accelerator in ("gpu", "cuda") and (problem := gpu_problem()):
            raise InputError(f"trainer.accelerator={self.accelerator}, but no GPU works ({problem}). Use cpu.")
        if self.device == "cuda" and self.devices > (seen := torch.cuda.device_count()):
            raise InputError(f"trainer.devices={self.devices}, but PyTorch sees {seen}. Lower it.")

    def describe_device(self) -> str:
        if self.device == "cuda":
            return f"Device: {torch.cuda.get_device_name()} (cuda)"
        reason = "" if self.accelerator == "cpu" else f" ({gpu_problem()})"
        return f"Device: CPU, {torch.get_num_threads()} threads{reason}"

    def warnings(self) -> list[str]:
        was_given_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1")
        if self.accelerator == "auto" and was_given_gpu and self.device == "cpu":
            return ["The job was given a GPU that PyTorch cannot use, and ran on the CPU. Check the node's driver."]
        return []

    def check_picklable(self, value: object, name: str) -> None:
        """Refuse a victim or an attack that cannot be sent to DDP's ranks."""
        if self.devices == 1:
            return
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"trainer.devices={self.devices} cannot hand {name} to other processes ({first_line(error)}). "
                "Define its classes and functions at the top of a module, or leave trainer.devices out."
            ) from error

    @property
    def device(self) -> str:
        return "cuda" if self.accelerator != "cpu" and gpu_problem() is None else "cpu"

    @property
    def arithmetic(self) -> Literal["32-true", "tf32", "bf16-mixed"]:
        on_gpu = self.device == "cuda"
        is_free = self.precision == "auto" or (self.precision is None and on_gpu)
        if self.precision == "bf16-mixed" or (is_free and has_bfloat16(self.device)):
            return "bf16-mixed"
        # TF32 came with the same generation of GPUs as bfloat16.
        return "tf32" if self.precision == "tf32" and on_gpu and has_bfloat16(self.device) else "32-true"

    def fitting(self, *, batch_shrinks: bool = False) -> AbstractContextManager:
        # cuDNN would time its kernels anew for each size of batch, which takes longer than the steps at that size.
        return float32_arithmetic(tf32=self.arithmetic == "tf32", tuned=not batch_shrinks or self.device == "cpu")

    def autocast(self) -> AbstractContextManager:
        """Return the context of a forward pass in a fit that Lightning does not run."""
        return torch.autocast(self.device, torch.bfloat16, enabled=self.arithmetic == "bf16-mixed")

    def made_with(self) -> dict[str, Any]:
        """Return what a stored patch records of the fit's hardware and precision."""
        gpu = {"gpu": torch.cuda.get_device_name()} if self.device == "cuda" else {}
        several = {"devices": self.devices} if self.devices > 1 else {}
        return {"device": self.device, "precision": self.arithmetic} | gpu | several

    def images_at_once(self, bytes_per_image: int) -> int:
        """Return what the GPU's free memory holds, as a power of two."""
        fitting = max(1, int(BATCH_SHARE * gpu_memory() / bytes_per_image))
        return max(1, min(MOST_IMAGES_AT_ONCE, 2 ** int(math.log2(fitting))) >> halvings.get())

    def test_batch_size(self, bytes_per_image: Callable[[], int], is_undefended: bool) -> int:
        # A defense works image by image, and needs memory of its own.
        fills_gpu = self.device == "cuda" and is_undefended
        return self.images_at_once(bytes_per_image()) if fills_gpu else max(1, TEST_BATCH_SIZE >> halvings.get())

    def patches_per_bank(self, bytes_per_image: Callable[[], int], count: int, batch_size: int = 1) -> int:
        """Return how many of `count` patches to fit together, if each sees `batch_size` images a step."""
        if self.bank_size or self.device == "cpu" or count == 0:
            # A CPU gains little from a larger batch, and a patch alone is the same to the bit whatever else is fitted.
            return self.bank_size or 1
        most = max(1, self.images_at_once(bytes_per_image()) * self.devices // batch_size)
        # Banks of one size share their compiled kernels.
        return math.ceil(count / math.ceil(count / most))

    def keeps_on_device(self, size: int) -> bool:
        """Whether training images of this many bytes stay decoded on the device."""
        return self.device == "cuda" and not halvings.get() and size <= IMAGES_SHARE * gpu_memory()

    def compile_mode(self, training_images: int) -> str | None:
        if self.compile == "auto":
            return "default" if self.device == "cuda" and training_images >= WORTH_COMPILING else None
        if isinstance(self.compile, bool):
            return "default" if self.compile else None
        return self.compile

    @property
    def backend(self) -> str:
        """DDP's backend. PyTorch for Windows has no NCCL."""
        return "nccl" if self.device == "cuda" and torch.distributed.is_nccl_available() else "gloo"

    def on_one_device(self) -> TrainerSettings:
        return self.model_copy(update={"devices": 1})

    def on_cpu(self) -> TrainerSettings:
        """Return the settings for a network so small that a CPU is quick. Every machine then fits the same one."""
        return self.model_copy(update={"accelerator": "cpu", "precision": "32-true", "devices": 1})


@dataclass(frozen=True)
class Runtime:
    store: Path
    seed: int
    trainer: TrainerSettings

    @property
    def device(self) -> str:
        return self.trainer.device

    def progress(self, label: str, total: int, unit: str = "image", delay: float = 0) -> tqdm:
        return progress_bar(label, total, unit, show=self.trainer.enable_progress_bar and total > 0, delay=delay)
