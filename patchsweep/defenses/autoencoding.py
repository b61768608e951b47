"""Fitting a defense's small autoencoder, once for the store."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader

from patchsweep.attacks.base import Workbench
from patchsweep.files import write_tensors
from patchsweep.hashing import random_stream
from patchsweep.progress import progress_bar
from patchsweep.store import Entry, locked

log = logging.getLogger(__name__)
WEIGHTS = "autoencoder.safetensors"


class AutoencoderTraining(LightningModule):
    """A subclass draws each step's batch itself, and gives its loss."""

    def __init__(self, network: nn.Module, steps: int, random: np.random.Generator) -> None:
        super().__init__()
        self.network, self.steps, self.random = network, steps, random

    def loss(self, step: int) -> Tensor:
        raise NotImplementedError

    def training_step(self, step: int) -> Tensor:
        if not (loss := self.loss(step)).isfinite():
            raise FloatingPointError(f"The autoencoder's loss is not finite at step {step}; nothing was stored.")
        self._bar.update()
        return loss

    def learn(self, bench: Workbench) -> None:
        # The networks are so small that a CPU is quick, and then every machine fits the same one.
        trainer = bench.trainer.model_copy(update={"accelerator": "cpu", "precision": "32-true", "devices": 1}).build(
            []
        )
        steps: Any = range(self.steps)
        with progress_bar("Fitting the autoencoder", self.steps, "step", show=bench.trainer.enable_progress_bar) as bar:
            self._bar = bar
            trainer.fit(self, DataLoader(steps, batch_size=None))


def stored_autoencoder(
    bench: Workbench,
    recipe: dict[str, Any],
    build: Callable[[], nn.Module],
    training: Callable[[nn.Module, np.random.Generator], AutoencoderTraining],
) -> nn.Module:
    """Read back from the store, so that a first run and a repeat agree."""
    entry, random = Entry(bench.store, "autoencoders", recipe | {"seed": bench.seed}), random_stream(bench.seed, "ae")
    with torch.random.fork_rng(devices=[]), locked([entry]):
        torch.default_generator.manual_seed(int(random.integers(2**63)))
        network, is_stored = build(), entry.is_intact()
        log.info("Autoencoder: %s", "from the store" if is_stored else "to fit")
        if not is_stored:
            training(network, random).learn(bench)
            with entry.writing() as folder:
                write_tensors(folder / WEIGHTS, network.state_dict(), {})
    network.load_state_dict(load_file(entry.folder / WEIGHTS))
    return network.eval().requires_grad_(False)
