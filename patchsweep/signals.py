"""Keeping Lightning's hands off SIGTERM."""

import signal
from typing import Any

from pytorch_lightning import Callback


class KeepSignals(Callback):
    """Slurm sends SIGTERM ahead of a pre-emption. Lightning would end the job on it, before submitit can requeue it."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Outside the main thread, where none can be set, Lightning has left it too.
        if self.handler is not None and signal.getsignal(signal.SIGTERM) is not self.handler:
            signal.signal(signal.SIGTERM, self.handler)
