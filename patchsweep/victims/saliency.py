"""Saliency maps: how much each pixel moves the victim's belief in an image's class."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from patchsweep.data.example import Example, load_batch
from patchsweep.runtime.devices import float32_arithmetic
from patchsweep.runtime.store import Entry, locked
from patchsweep.victims.base import Victim

METHOD_VERSION = 1


def saliency_map(victim: Victim, image: Tensor, label: int | None) -> Tensor:
    """Return the (H, W) gradient length of the label's, or else the top, softmax output, with a maximum of 1."""
    with torch.enable_grad(), float32_arithmetic():
        image = image.detach().to(victim.mean.device).requires_grad_()
        [logits] = victim(image[None])
        own = torch.arange(len(logits), device=logits.device) == (logits.argmax() if label is None else label)
        # The log-odds' gradient is a multiple of the softmax's, and survives a probability that rounds to 1.
        [gradient] = torch.autograd.grad(logits[own].sum() - logits[~own].logsumexp(dim=0), image)
    length = gradient.norm(dim=0).cpu()
    if not length.isfinite().all() or length.max() == 0:
        raise FloatingPointError("The victim has no usable gradient on an image, so saliency cannot place a patch.")
    return length / length.max()


def stored_saliency(victim: Victim, store: Path, examples: Sequence[Example]) -> Tensor:
    """Return (N, H, W) maps, each computed once for all the steps, cells and jobs that need it."""
    maps = []
    for example in examples:
        recipe = {"method": METHOD_VERSION, "victim": victim.fingerprint, "image": [example.identity, example.label]}
        entry = Entry(store, "saliency", recipe)
        with locked([entry]):
            if not entry.is_intact():
                [image] = load_batch([example], victim.preprocessing)
                with entry.writing() as folder:
                    save_file({"map": saliency_map(victim, image, example.label).half()}, folder / "map.safetensors")
        maps.append(load_file(entry.folder / "map.safetensors")["map"].float())
    return torch.stack(maps)
