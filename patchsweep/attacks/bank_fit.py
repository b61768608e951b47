"""One bank's way from its last checkpoint into the store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pytorch_lightning import Callback, Trainer
from tqdm import tqdm

from patchsweep.attacks.bank import Goal, Optimiser, PatchBank
from patchsweep.attacks.base import Workbench
from patchsweep.checkpoints import Checkpoints
from patchsweep.data.example import Example, load_batch
from patchsweep.data.steps import Batch, ResidentSteps, TrainingSteps
from patchsweep.devices import STEPS_BETWEEN_LOOKS
from patchsweep.geometry.patch import Patch, to_bytes
from patchsweep.store import Entry
from patchsweep.victims.compiled import Compiled
from patchsweep.victims.saliency import stored_saliency

BankFactory = Callable[[Any, Sequence[Goal], Any, int], PatchBank]


@dataclass(frozen=True)
class BankFit:
    """What the banks of one attack share. Under DDP each process has a copy with its own `rank`."""

    bench: Workbench
    settings: Optimiser
    make_bank: BankFactory
    order: Sequence[Example]
    rank: int = 0

    def run(self, entries: Mapping[Goal, Entry], compile_mode: str | None, bar: tqdm) -> None:
        """Hold the entries' locks around it."""
        settings = self.bench.trainer
        bank = self.make_bank(self.bench.victim, list(entries), self.settings, self.bench.seed)
        bank.stealth = self.bench.stealth
        bank.keep_share(self.rank, settings.devices)
        if compile_mode:  # Only the victim, since the rendered window changes its size from step to step.
            bank.run_victim = Compiled(self.bench.victim, compile_mode)
        checkpoints = Checkpoints(self.bench.store, entries.values(), settings.checkpoint_seconds)
        trainer = settings.build([_Progress(bar), _Saving(checkpoints)])
        with settings.fitting():
            trainer.fit(bank, datamodule=self._steps, ckpt_path=checkpoints.latest(), weights_only=True)
        if trainer.global_step != self.settings.steps:
            raise RuntimeError(f"The fit stopped after {trainer.global_step} steps, so no patch was stored.")
        if self.rank == 0:
            self._store(bank, entries)
            checkpoints.discard()

    @cached_property
    def _steps(self) -> TrainingSteps:
        trainer, (height, width) = self.bench.trainer, self.bench.victim.image_size
        order, batch_size = self.order[self.rank :: trainer.devices], self.settings.batch_size // trainer.devices
        bytes_per_pixel = 3 if self.bench.support.location == "random" else 7
        if trainer.keeps_on_device(len(set(order)) * height * width * bytes_per_pixel):
            return ResidentSteps(order, batch_size, self._load, trainer.device)
        return TrainingSteps(order, batch_size, self._load)

    def _load(self, examples: Sequence[Example]) -> Batch:
        victim = self.bench.victim
        images = load_batch(examples, victim.preprocessing)
        if victim.finds_boxes:
            return Batch(images, boxes=self.bench.clean_boxes(examples))
        is_salient = self.bench.support.location != "random"
        return Batch(images, stored_saliency(victim, self.bench.store, examples, images) if is_salient else None)

    def _store(self, bank: PatchBank, entries: Mapping[Goal, Entry]) -> None:
        for member, ((goal, entry), pixels) in enumerate(zip(entries.items(), to_bytes(bank()), strict=True)):
            if not entry.is_intact():
                with entry.writing() as folder:
                    Patch(pixels, goal.shape, self.bench.trainer.made_with()).save(folder / "patch.png")
                    bank.history(member).to_parquet(folder / "history.parquet")


class _Saving(Callback):
    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints = checkpoints

    def on_train_batch_end(self, trainer: Trainer, bank: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # The ranks have to agree, and asking them is a look at the device.
        may_ask = trainer.world_size == 1 or trainer.global_step % STEPS_BETWEEN_LOOKS == 0
        if (
            may_ask
            and trainer.global_step < bank.settings.steps
            and trainer.strategy.broadcast(self.checkpoints.is_due)
        ):
            if trainer.is_global_zero:
                self.checkpoints.save(lambda path: trainer.save_checkpoint(path, weights_only=False))
            else:  # Lightning wants every rank to call this, and lets only the first write.
                trainer.save_checkpoint(self.checkpoints.folder / "unused", weights_only=False)


class _Progress(Callback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_train_start(self, trainer: Any, bank: Any) -> None:
        # What a checkpoint already holds is no work, and must not count as speed.
        self.bar.total -= trainer.global_step * bank.settings.batch_size * len(bank.goals)

    def on_train_batch_end(self, trainer: Any, bank: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (done := trainer.global_step) % STEPS_BETWEEN_LOOKS == 0:
            self.bar.set_postfix_str(f"loss {bank.curves['loss'][max(0, done - 50) : done].mean():.2f}", refresh=False)
        self.bar.update(bank.settings.batch_size * len(bank.goals))
