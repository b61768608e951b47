"""Patches that have learned nothing, to show what covering the image does by itself."""

import torch

from patchsweep.attacks.base import Candidate
from patchsweep.geometry.patch import GREY, Patch
from patchsweep.hashing import random_stream

UNTRAINED = ("grey", "noise")


def controls(trained: Candidate, seed: int) -> list[Candidate]:
    """A grey and a uniform-noise patch with the trained one's resolution and opacity."""
    colour, opacity = trained.patch.pixels.split([3, 1])
    noise = torch.from_numpy(random_stream(seed, "noise control").integers(0, 256, colour.shape, dtype="uint8"))
    return [
        Candidate(kind, trained.target, Patch(torch.cat([fill, opacity]), trained.patch.shape))
        for kind, fill in zip(UNTRAINED, [torch.full_like(colour, GREY), noise], strict=True)
    ]
