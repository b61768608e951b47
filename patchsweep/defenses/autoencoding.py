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

from patchsweep.runtime.devices import seeded
from patchsweep.runtime.files import write_tensors
from patchsweep.runtime.hashing import random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.runtime.store import Entry, locked
from patchsweep.runtime.training import Progress, train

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
        return loss


def stored_weights(
    recipe: dict[str, Any], build: Callable[[np.random.Generator], AutoencoderTraining], runtime: Runtime
) -> dict[str, Tensor]:
    """Return the weights as the store has them, so that a first run and a repeat agree."""
    entry = Entry(runtime.store, "autoencoders", recipe | {"seed": runtime.seed})
    with locked([entry]):
        log.info("Autoencoder: %s", "from the store" if (is_stored := entry.is_intact()) else "to fit")
        if not is_stored:
            random = random_stream(runtime.seed, "ae")
            with seeded(int(random.integers(2**63))):
                training = build(random)
                steps: Any = range(training.steps)
                with runtime.progress("Fitting the autoencoder", len(steps), "step") as bar:
                    loader, progress = DataLoader(steps, batch_size=None), Progress(bar, lambda _: 1)
                    train(training, runtime.trainer.on_cpu(), loader, callbacks=[progress])
            with entry.writing() as folder:
                write_tensors(folder / WEIGHTS, training.network.state_dict(), {})
    return load_file(entry.folder / WEIGHTS)


def with_weights(build: Callable[[], nn.Module], weights: dict[str, Tensor]) -> nn.Module:
    with torch.device("meta"):
        network = build()
    network.load_state_dict(weights, assign=True)
    return network.eval().requires_grad_(False)
