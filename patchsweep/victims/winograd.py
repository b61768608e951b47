"""3 × 3 convolutions by Winograd's F(4 × 4, 3 × 3), as in Lavin and Gray (2016), with a quarter of the multiplications.

The two transforms are sparse matrices over the pixels, and the products between them are 36 groups of a 1 × 1
convolution. The result is float32 with about ten times the usual rounding, so it serves fits and screening only.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

POINTS = 36
# The paper's Bᵀ, G and Aᵀ.
INPUT = [
    *([4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0]),
    *([0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]),
]
KERNEL = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], dtype=torch.float64) / 24
)
OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
# Every output of a tile takes this point with the weight 1, so it can carry the bias.
BIAS_POINT = 7
# With fewer channels the transforms cost more than they save. With more, the fourfold weights take too much memory.
FEWEST_CHANNELS, MOST_CHANNELS, SMALLEST_SIDE = 64, 512, 7
VALUES_PER_THREAD = 200_000  # So many stay in a core's cache between the three steps.

SparseRows = tuple[Tensor, Tensor, Tensor]


def suits(conv: nn.Conv2d) -> bool:
    is_narrow_enough = all(FEWEST_CHANNELS <= count <= MOST_CHANNELS for count in (conv.in_channels, conv.out_channels))
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and is_narrow_enough and (conv.kernel_size, conv.stride) == ((3, 3), (1, 1))


def transformed_weight(weight: Tensor) -> Tensor:
    """Return the (36 K, C, 1, 1) weight of the grouped convolution, for a (K, C, 3, 3) one."""
    points = torch.kron(KERNEL, KERNEL).float() @ weight.flatten(0, 1).flatten(1).T
    return points.view(-1, weight.shape[1], 1, 1)


def transformed_bias(bias: Tensor) -> Tensor:
    return functional.pad(bias.detach()[None], (0, 0, BIAS_POINT, POINTS - 1 - BIAS_POINT)).flatten()


def convolve(images: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    """`multiply` is the grouped convolution, on a (1, 36 C, tiles, 1) tensor. The padding is 1."""
    _, channels, height, width = images.shape
    most, outputs = max(1, round(torch.get_num_threads() * VALUES_PER_THREAD / images[0].numel())), []
    size = max(size for size in range(1, most + 1) if len(images) % size == 0)  # Equal parts share one weight layout.
    to_points, to_pixels = _transforms(size, height, width)
    for part in images.detach().split(size):
        points = _product(to_points, part.permute(0, 2, 3, 1).reshape(-1, channels))
        products = multiply(points.view(1, -1, 1, POINTS * channels).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        outputs.append(_product(to_pixels, products.reshape(len(points), -1)))
    pixels = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return pixels.view(len(images), height, width, -1).permute(0, 3, 1, 2).detach()


def _product(matrix: SparseRows, dense: Tensor) -> Tensor:
    """PyTorch's kernel for embeddings is several times quicker than its sparse product."""
    columns, starts, values = matrix
    return functional.embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=values)


@lru_cache(maxsize=32)
def _transforms(count: int, height: int, width: int) -> tuple[SparseRows, SparseRows]:
    """Return the matrices from a batch's pixels to its tiles' points, and back."""
    (rows_in, rows_out), (columns_in, columns_out) = _along_axis(height), _along_axis(width)
    order = np.arange(len(rows_in) * len(columns_in)).reshape(len(rows_in) // 6, 6, -1, 6).swapaxes(1, 2).ravel()
    matrices = (sparse.kron(rows_in, columns_in, "csr")[order], sparse.kron(rows_out, columns_out, "csr")[:, order])
    batched = (sparse.block_diag([matrix] * count, "csr", np.float32) for matrix in matrices)
    to_points, to_pixels = (
        (torch.tensor(m.indices), torch.tensor(m.indptr[:-1]), torch.tensor(m.data)) for m in batched
    )
    return to_points, to_pixels


def _along_axis(length: int) -> tuple[np.ndarray, np.ndarray]:
    tiles = -(-length // 4)
    inputs = np.concatenate([np.pad(INPUT, [(0, 0), (4 * tile, 4 * (tiles - 1 - tile))]) for tile in range(tiles)])
    return inputs[:, 1 : length + 1], np.kron(np.eye(tiles), OUTPUT)[:length]
