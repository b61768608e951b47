"""Supervised training that keeps the epoch of the lowest validation loss: for detectors and fine-tuned victims."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from torch import Tensor, nn
from torch.utils.data import DataLoader

from patchsweep.runtime.checkpoints import Checkpoints
from patchsweep.runtime.progress import progress_bar
from patchsweep.runtime.settings import TrainerSettings
from patchsweep.runtime.training import Progress, train


class Supervised(LightningModule):
    """A subclass says how its network's outputs are scored."""

    def __init__(self, network: nn.Module, learning_rate: float, starting_loss: float = math.inf) -> None:
        """The starting weights stay unless an epoch's validation loss is below `starting_loss`."""
        super().__init__()
        self.network, self.learning_rate = network, learning_rate
        self.best = _BestEpoch(network, starting_loss)

    def loss_and_classes(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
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

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), self.learning_rate, fused=True)

    def learn(
        self,
        training: Any,
        validation: Any,
        settings: TrainerSettings,
        *,
        batch_size: int,
        max_epochs: int,
        patience: int,
        seed: int,
        checkpoints: Checkpoints | None = None,
        collate: Callable[[list], Any] | None = None,
        label: str | None = None,
    ) -> pd.DataFrame:
        """Leave the network at its best epoch, and return one row per epoch. `label` asks for a progress bar."""
        order = self.best.order.manual_seed(seed)
        shuffled, held_out = (
            DataLoader(part, batch_size, shuffle=part is training, generator=order, collate_fn=collate)
            for part in (training, validation)
        )
        stopping = EarlyStopping("validation_loss", patience=patience, check_on_train_epoch_end=False)
        show = label is not None and settings.enable_progress_bar
        with progress_bar(label or "", max_epochs * len(training), "image", show=show) as bar:
            callbacks = [stopping, self.best, Progress(bar, lambda batch: len(batch[0]))]
            train(self, settings, shuffled, held_out, epochs=max_epochs, callbacks=callbacks, checkpoints=checkpoints)
        self.network.load_state_dict(self.best.weights)
        self.network.eval()
        return pd.DataFrame(self.best.epochs).assign(epoch=range(1, len(self.best.epochs) + 1))


class _BestEpoch(Callback):
    """Keeps what Lightning's checkpoints lack: the best weights, every epoch's metrics and the order of the images."""

    def __init__(self, network: nn.Module, loss: float) -> None:
        self.weights, self.loss, self.order = deepcopy(network.state_dict()), float(loss), torch.Generator()
        self.epochs: list[dict[str, float]] = []

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.epochs.append({name: float(value) for name, value in trainer.callback_metrics.items()})
        if self.epochs[-1]["validation_loss"] < self.loss:
            self.weights, self.loss = deepcopy(module.network.state_dict()), self.epochs[-1]["validation_loss"]

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "loss": self.loss, "epochs": self.epochs, "order": self.order.get_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.weights, self.loss, self.epochs = (state_dict[key] for key in ("weights", "loss", "epochs"))
        self.order.set_state(state_dict["order"].cpu())
