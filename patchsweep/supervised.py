"""Supervised training that keeps the epoch of the lowest validation loss: for detectors and fine-tuned victims."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.utils.data import DataLoader

from patchsweep.progress import progress_bar


class Supervised(LightningModule):
    """A subclass says how its network's outputs are scored."""

    def __init__(self, network: nn.Module, learning_rate: float, starting_loss: float = math.inf) -> None:
        """The starting weights stay unless an epoch's validation loss is below `starting_loss`."""
        super().__init__()
        self.network, self.learning_rate = network, learning_rate
        self.epochs: list[dict[str, float]] = []
        self._best, self._lowest = deepcopy(network.state_dict()), starting_loss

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

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), self.learning_rate, fused=True)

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
        precision: Any = "32-true",
        collate: Callable[[list], Any] | None = None,
        label: str | None = None,
    ) -> pd.DataFrame:
        """Leave the network at its best epoch, and return one row per epoch. `label` asks for a progress bar."""
        trainer = Trainer(
            accelerator=device,
            devices=1,
            precision=precision,
            max_epochs=max_epochs,
            callbacks=[EarlyStopping("validation_loss", patience=patience)],
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            plugins=[LightningEnvironment()],
        )
        order = torch.Generator().manual_seed(seed)
        shuffled = DataLoader(train, batch_size, shuffle=True, generator=order, collate_fn=collate)
        with progress_bar(label or "", max_epochs * len(train), "image", show=label is not None) as self._bar:
            trainer.fit(self, shuffled, DataLoader(validation, batch_size, generator=order, collate_fn=collate))
        self.network.load_state_dict(self._best)
        self.network.eval()
        return pd.DataFrame(self.epochs).assign(epoch=range(1, len(self.epochs) + 1))
