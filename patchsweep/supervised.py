"""Supervised training that keeps the epoch of the lowest validation loss: for detectors and fine-tuned victims."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.utils.data import DataLoader

from patchsweep.checkpoints import Checkpoints
from patchsweep.devices import float32_arithmetic
from patchsweep.progress import progress_bar
from patchsweep.signals import KeepSignals


class Supervised(LightningModule):
    """A subclass says how its network's outputs are scored."""

    def __init__(self, network: nn.Module, learning_rate: float, starting_loss: float = math.inf) -> None:
        """The starting weights stay unless an epoch's validation loss is below `starting_loss`."""
        super().__init__()
        self.network, self.learning_rate = network, learning_rate
        self.epochs: list[dict[str, float]] = []
        self._best, self._lowest = deepcopy(network.state_dict()), float(starting_loss)
        self._order = torch.Generator()
        self._optimizer_state: dict[str, Any] | None = None

    def loss_and_classes(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        self._bar.update(len(batch[0]))
        return self._step(batch, "train")

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self._step(batch, "validation")

    def _step(self, batch: Sequence[Tensor], part: str) -> Tensor:
        inputs, labels = batch
        loss, classes = self.loss_and_classes(self.network(inputs).float(), labels)
        if not loss.isfinite():
            raise FloatingPointError(f"The loss is not finite in epoch {self.current_epoch + 1}; nothing was stored.")
        values = {f"{part}_loss": loss, f"{part}_accuracy": (classes == labels).float().mean()}
        self.log_dict(values, on_step=False, on_epoch=True, batch_size=len(labels))
        return loss

    def on_train_epoch_end(self) -> None:
        epoch = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        if epoch["validation_loss"] < self._lowest:
            self._best, self._lowest = deepcopy(self.network.state_dict()), epoch["validation_loss"]
        self.epochs.append(epoch)
        losses = [epoch["validation_loss"] for epoch in self.epochs]
        self.trainer.should_stop = len(losses) - 1 - losses.index(min(losses)) >= self._patience
        goes_on = not self.trainer.should_stop and self.current_epoch + 1 != self.trainer.max_epochs
        if goes_on and self._checkpoints and self._checkpoints.is_due:
            self._checkpoints.save(self._save)

    def _save(self, path: Path) -> None:
        """Lightning's own checkpoints hold neither the best weights nor the order of the images."""
        state = [self.network.state_dict(), self.trainer.optimizers[0].state_dict(), self._order.get_state()]
        with path.open("wb") as file:  # Given a path, PyTorch would hide a full disk in an error of its own.
            torch.save([*state, self._best, self._lowest, self.epochs], file)

    def _resume(self, path: Path) -> None:
        weights, self._optimizer_state, order, *rest = torch.load(path, map_location="cpu", weights_only=True)
        self._best, self._lowest, self.epochs = rest
        self.network.load_state_dict(weights)
        self._order.set_state(order)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.Adam(self.network.parameters(), self.learning_rate, fused=True)
        if self._optimizer_state:
            optimizer.load_state_dict(self._optimizer_state)
        return optimizer

    def learn(
        self,
        train: Any,
        validation: Any,
        *,
        batch_size: int,
        max_epochs: int,
        patience: int,
        seed: int,
        device: str = "cpu",
        precision: str = "32-true",
        checkpoints: Checkpoints | None = None,
        collate: Callable[[list], Any] | None = None,
        label: str | None = None,
    ) -> pd.DataFrame:
        """Leave the network at its best epoch, and return one row per epoch. `label` asks for a progress bar."""
        self._patience, self._checkpoints, order = patience, checkpoints, self._order.manual_seed(seed)
        if checkpoints and (latest := checkpoints.latest()):
            self._resume(latest)
        epochs_left = max_epochs - len(self.epochs)
        trainer = Trainer(
            accelerator=device,
            devices=1,
            precision="bf16-mixed" if precision == "bf16-mixed" else "32-true",
            max_epochs=epochs_left,
            callbacks=[KeepSignals()],
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            plugins=[LightningEnvironment()],
        )
        shuffled = DataLoader(train, batch_size, shuffle=True, generator=order, collate_fn=collate)
        self._bar = progress_bar(label or "", epochs_left * len(train), "image", show=label is not None)
        with self._bar, float32_arithmetic(tf32=precision == "tf32", tuned=True):
            trainer.fit(self, shuffled, DataLoader(validation, batch_size, generator=order, collate_fn=collate))
        self.network.load_state_dict(self._best)
        self.network.eval()
        return pd.DataFrame(self.epochs).assign(epoch=range(1, len(self.epochs) + 1))
