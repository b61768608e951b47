"""The one way in which a LightningModule is trained: patches, autoencoders, detectors and fine-tuned victims."""

import signal
from collections.abc import Callable, Sequence
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from tqdm import tqdm

from patchsweep.runtime.checkpoints import Checkpoints
from patchsweep.runtime.devices import STEPS_BETWEEN_SYNCS
from patchsweep.runtime.settings import TrainerSettings


def train(
    module: LightningModule,
    settings: TrainerSettings,
    data: Any,
    validation: Any = None,
    *,
    epochs: int | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoints: Checkpoints | None = None,
) -> None:
    """Fit `module` on a data loader or a data module, resuming from its newest checkpoint.

    Without `epochs`, one pass over the data is the whole fit, and Lightning's logging is off for speed.
    """
    saving = [_SaveCheckpoints(checkpoints, by_epoch=epochs is not None)] if checkpoints else []
    ddp = DDPStrategy(process_group_backend=settings.backend, broadcast_buffers=False)
    trainer = Trainer(
        accelerator=settings.device,
        devices=settings.devices,
        strategy=ddp if settings.devices > 1 else "auto",
        precision="bf16-mixed" if settings.arithmetic == "bf16-mixed" else "32-true",
        max_epochs=epochs or 1,
        callbacks=[*callbacks, *saving, signals := _KeepSignalHandlers()],
        barebones=epochs is None,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        # Without this, Lightning takes over the tasks of an enclosing Slurm job.
        plugins=[LightningEnvironment()],
    )
    latest = checkpoints.latest() if checkpoints else None
    try:
        with settings.fitting():
            trainer.fit(module, data, validation, ckpt_path=latest, weights_only=True)
    except SystemExit as error:  # On Ctrl-C, Lightning ignores further ones and exits, which would end a notebook.
        signals.restore()
        raise KeyboardInterrupt from error


class Progress(Callback):
    """Advances a progress bar that may span several fits, by the `size` of each batch."""

    def __init__(self, bar: tqdm, size: Callable[[Any], int]) -> None:
        self.bar, self.size = bar, size

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.bar.update(self.size(batch))


class _SaveCheckpoints(Callback):
    """Lightning's ModelCheckpoint writes no checksum, so it would resume from a damaged file."""

    def __init__(self, checkpoints: Checkpoints, *, by_epoch: bool) -> None:
        self.checkpoints, self.by_epoch = checkpoints, by_epoch

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # The ranks have to agree on when to save, and asking them waits for the device.
        may_ask = trainer.world_size == 1 or trainer.global_step % STEPS_BETWEEN_SYNCS == 0
        if may_ask and not self.by_epoch and not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if self.by_epoch and not trainer.should_stop and trainer.current_epoch + 1 != trainer.max_epochs:
            self._save_if_due(trainer)

    def _save_if_due(self, trainer: Trainer) -> None:
        if not trainer.strategy.broadcast(self.checkpoints.is_due):
            return
        if trainer.is_global_zero:
            self.checkpoints.save(lambda path: trainer.save_checkpoint(path, weights_only=False))
        else:  # Lightning wants every rank to call this, and lets only the first write.
            trainer.save_checkpoint(self.checkpoints.folder / "unused", weights_only=False)


class _KeepSignalHandlers(Callback):
    """Slurm sends SIGTERM ahead of a pre-emption. Lightning would end the job on it, before submitit can requeue it."""

    def __init__(self) -> None:
        self.handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.restore()

    def restore(self) -> None:
        for number, handler in self.handlers.items():
            # Outside the main thread no handler can be set, and Lightning has changed none.
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
