"""The Saliuitl paper's scenarios: one patch area, laid out in one, two or four pieces, or as a triangle."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from patchsweep.errors import InputError

Scenario = Literal["single", "double", "quadruple", "triangle", "multi_object"]
PAPER_SIDE, PAPER_IMAGE_SIDE = 31, 224


def default_side(image_size: tuple[int, int]) -> int:
    """Return the side of the paper's patch, in proportion to the image."""
    return max(2, round(min(image_size) * PAPER_SIDE / PAPER_IMAGE_SIDE))


def enclosing_side(scenario: Scenario, side: int) -> int:
    """Return the side of the square that holds the triangle, or that the pieces would fill together."""
    return _legs(side) if scenario == "triangle" else side


def check_fit(scenario: Scenario, side: int, image_size: tuple[int, int], key: str) -> None:
    if scenario == "multi_object":
        raise InputError("The scenario multi_object puts a patch on each box, so it needs a detector as the victim.")
    needed = {"single": side, "triangle": _legs(side)}.get(scenario, side + side % 2)
    if needed > min(image_size):
        raise InputError(
            f"scenario={scenario} with a side of {side} px needs {needed} px, and the image has "
            f"{image_size[0]} × {image_size[1]}. Lower {key}."
        )


def scenario_mask(scenario: Scenario, side: int, image_size: tuple[int, int], random: np.random.Generator) -> Tensor:
    """Return an (H, W) mask of exactly side² pixels at a random place. Its pieces never overlap."""
    height, width = image_size
    mask = torch.zeros(height, width, dtype=torch.bool)
    if (shape := single_shape(scenario, side)) is not None:
        mask[_span(len(shape), height, random), _span(len(shape), width, random)] = shape
    elif scenario == "double":
        rows, (left, right) = _span(side, height, random), _halves(side, width, random)
        mask[rows, left] = mask[height - rows.stop : height - rows.start, right] = True
    else:
        columns = _halves(side, width, random)
        for rows in _halves(side, height, random):
            mask[rows, columns[0]] = mask[rows, columns[1]] = True
    return mask


def single_shape(scenario: Scenario, side: int) -> Tensor | None:
    """Return the square mask of a patch that is in one piece."""
    if scenario == "triangle":
        return _triangle(side)
    return torch.ones(side, side, dtype=torch.bool) if scenario == "single" else None


def mask_at(shape: Tensor, top: int, left: int, image_size: Sequence[int]) -> Tensor:
    mask = torch.zeros(*image_size, dtype=torch.bool)
    mask[top : top + len(shape), left : left + len(shape)] = shape
    return mask


def _span(length: int, limit: int, random: np.random.Generator) -> slice:
    start = int(random.integers(limit - length + 1))
    return slice(start, start + length)


def _halves(length: int, limit: int, random: np.random.Generator) -> tuple[slice, slice]:
    """Cut `length` in two, and mirror the parts about the middle of the axis."""
    first = _span(math.ceil(length / 2), limit // 2, random)
    return first, slice(limit - first.start - length // 2, limit - first.start)


def _legs(side: int) -> int:
    return math.ceil((math.sqrt(8 * side**2 + 1) - 1) / 2)


def _triangle(side: int) -> Tensor:
    """Return the side² pixels of a square that come first along diagonals from its lower left corner."""
    index = torch.arange(_legs(side))
    rank = (index - index[:, None]).flatten().argsort(stable=True).argsort()
    return (rank < side**2).view(len(index), len(index))
