"""How a job uses its hardware: the CPU's threads, and a GPU's arithmetic and memory."""

import gc
import logging
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
from pytorch_lightning.utilities.seed import isolate_rng
from threadpoolctl import threadpool_limits
from torch import Tensor, backends

from patchsweep.errors import first_line

log = logging.getLogger(__name__)
# Steps between two looks at a value on the device. A look makes the host wait, and a GPU then runs out of work.
STEPS_BETWEEN_SYNCS = 25
# This many take the largest automatic batch down to one image.
MOST_HALVINGS = 8
# Whether a CPU may use convolutions that are quicker and round more.
quick_kernels = ContextVar("quick_kernels", default=False)
# How often the running job has run out of GPU memory.
halvings = ContextVar("halvings", default=0)


def use_threads(count: int) -> None:
    threadpool_limits(count)
    torch.set_num_threads(count)
    cv2.setNumThreads(count)


@cache
def gpu_problem() -> str | None:
    """Return why no GPU can be used, or None if one can.

    A kernel is run, because PyTorch also reports a GPU that it was not built for. That takes a share of the GPU.
    """
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return first_line(Exception(complaints[0].message)) if complaints else "PyTorch sees no CUDA device"
        try:
            torch.ones(2, device="cuda").square().sum().item()
        except (RuntimeError, AssertionError) as error:
            return first_line(error)
    return None


@contextmanager
def float32_arithmetic(*, tf32: bool = False, tuned: bool = False) -> Iterator[None]:
    """Compute in true float32, or in TF32, whatever the caller has set, and put the caller's settings back.

    `tuned` allows the quickest kernels, as cuDNN's timed ones and Winograd's. PyTorch has older flags for TF32 beside
    `fp32_precision`, and raises on reading one that disagrees with it. Lightning reads them, so both kinds are set.
    """
    cuda: list[Any] = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]  # type: ignore[attr-defined]
    cpu: list[Any] = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]  # type: ignore[attr-defined]
    precisions, benchmark = [operator.fp32_precision for operator in cuda + cpu], backends.cudnn.benchmark
    # With these precisions the older flags can be read, except that cuDNN's raises if it is on.
    _set_precision(cuda + cpu, "ieee")
    matmul = torch.get_float32_matmul_precision()
    try:
        cudnn_tf32 = backends.cudnn.allow_tf32
    except RuntimeError:
        cudnn_tf32 = True
    token = quick_kernels.set(tuned)
    try:
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = tf32
        _set_precision(cuda, "tf32" if tf32 else "ieee")
        backends.cudnn.benchmark = tuned
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        quick_kernels.reset(token)
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32, backends.cudnn.benchmark = cudnn_tf32, benchmark
        for operator, precision in zip(cuda + cpu, precisions, strict=True):
            operator.fp32_precision = "none"  # It then follows the global setting again, if it did before.
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision


def _set_precision(operators: Sequence[Any], precision: str) -> None:
    for operator in operators:
        operator.fp32_precision = precision


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Switch cuDNN off. PyTorch's own `cudnn.flags` would also read and reset the TF32 settings."""
    was_enabled, backends.cudnn.enabled = backends.cudnn.enabled, False
    try:
        yield
    finally:
        backends.cudnn.enabled = was_enabled


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed Python's, NumPy's and PyTorch's generators, also for `device`, and put the caller's states back."""
    with isolate_rng(include_cuda=(on_gpu := device is not None and device.type == "cuda")):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield


def to_device_of(values: Sequence, like: Tensor) -> Tensor:
    """Do what `like.new_tensor` does, without waiting for all of a GPU's work."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def has_bfloat16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def gpu_memory() -> int:
    """Return the bytes that this process can still use: what is free, and what PyTorch holds in reserve."""
    try:
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    except RuntimeError:  # Some virtual GPUs do not tell. A job that then runs out goes on in smaller batches.
        return torch.cuda.get_device_properties().total_memory


def with_smaller_batches_if_needed(work: Callable[[], None]) -> None:
    """Run `work`, and again with the automatic batch sizes halved for as long as the GPU runs out of memory."""
    for count in range(MOST_HALVINGS + 1):
        token = halvings.set(count)
        try:
            return work()
        except torch.OutOfMemoryError as error:
            if count == MOST_HALVINGS:
                advice = "Free it, or lower attack.batch_size, trainer.bank_size or test.batch_size."
                raise torch.OutOfMemoryError(f"The GPU's memory is too small for this job. {advice}") from error
        finally:
            halvings.reset(token)
        log.warning("The GPU ran out of memory. The job goes on from the store, in smaller batches.")
        gc.collect()
        torch.cuda.empty_cache()
    return None


def bytes_kept_for_gradient(forward: Callable[[Tensor], object], images: Tensor) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(images.clone().requires_grad_())
    return sum(sizes.values())
