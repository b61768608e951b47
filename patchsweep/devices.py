"""How a job uses its hardware: the CPU's threads, and a GPU's arithmetic and memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import cv2
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

# Steps between two looks at a value on the device. A look makes the host wait, and a GPU then runs out of work.
STEPS_BETWEEN_LOOKS = 25


def use_threads(count: int) -> None:
    threadpool_limits(count)
    torch.set_num_threads(count)
    cv2.setNumThreads(count)


@contextmanager
def cuda_arithmetic(*, tf32: bool = False, tuned: bool = False) -> Iterator[None]:
    """PyTorch's default rounds float32 convolutions to TF32. `tuned` times the kernels first, which pays in a fit."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, tf32
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=tuned, allow_tf32=tf32):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def sent(values: Sequence, like: Tensor) -> Tensor:
    """As `like.new_tensor`, which would wait for all of a GPU's work."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def gpu_memory() -> int:
    """All of it and not what is free, so that a resumed job forms the same banks."""
    return torch.cuda.get_device_properties().total_memory


def bytes_kept_for_gradient(forward: Callable[[Tensor], object], images: Tensor) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(images.clone().requires_grad_())
    return sum(sizes.values())
