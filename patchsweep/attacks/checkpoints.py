"""Checkpoints that let an interrupted fit go on where it stopped."""

import time
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from patchsweep.files import replacing


class Checkpoints(Callback):
    def __init__(self, path: Path, seconds: float, steps: int) -> None:
        self.path, self.seconds, self.steps = path, seconds, steps
        self.saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, bank: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if time.monotonic() - self.saved_at >= self.seconds and trainer.global_step < self.steps:
            with replacing(self.path) as partial:
                trainer.save_checkpoint(partial, weights_only=False)
            self.saved_at = time.monotonic()
