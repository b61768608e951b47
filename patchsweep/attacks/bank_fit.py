"""Fitting one bank of patches, from its last checkpoint into the store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pytorch_lightning import Callback, Trainer
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from patchsweep.attacks.bank import Optimiser, PatchBank, PatchSpec
from patchsweep.attacks.objective import Objective
from patchsweep.attacks.stand_in import StandIn
from patchsweep.data.example import Example
from patchsweep.data.steps import ResidentSteps, TrainingSteps
from patchsweep.runtime.checkpoints import Checkpoints
from patchsweep.runtime.devices import STEPS_BETWEEN_SYNCS
from patchsweep.runtime.settings import Runtime
from patchsweep.runtime.store import Entry
from patchsweep.runtime.training import train
from patchsweep.transforms.patch import Patch, to_bytes
from patchsweep.victims.base import Victim
from patchsweep.victims.compiled import Compiled

PARAMETERS = "parameters.safetensors"


@dataclass(frozen=True)
class BankFit:
    """What the banks of one attack share. Under DDP each process has a copy with its own `rank`."""

    victim: Victim
    stand_in: StandIn | None
    bank_class: type[PatchBank]
    settings: Optimiser
    objective: Objective
    spec: PatchSpec  # Any one of the patches', for what they share.
    order: Sequence[Example]
    runtime: Runtime
    starts: Mapping[PatchSpec, Entry] | None  # The fits to go on from. None if no later fit goes on from these.
    rank: int = 0

    def run(self, entries: Mapping[PatchSpec, Entry], compile_mode: str | None, bar: tqdm) -> None:
        """Fit one bank and store its patches. The caller holds the entries' locks."""
        trainer = self.runtime.trainer
        bank = self.bank_class(
            list(entries), self.settings, self.victim, self.stand_in, self.objective, self.runtime.seed
        )
        if self.starts:
            bank.resume([load_file(self.starts[spec].folder / PARAMETERS) for spec in entries])
        bank.keep_share(self.rank, trainer.devices)
        if compile_mode:  # Only the model, since the rendered window changes its size from step to step.
            bank.run_victim = Compiled(bank.run_victim, compile_mode)
        checkpoints = Checkpoints(self.runtime.store, entries.values(), trainer.checkpoint_seconds)
        train(bank, trainer, self._steps, callbacks=[_LossProgress(bar)], checkpoints=checkpoints)
        if bank.global_step != self.settings.steps:
            raise RuntimeError(f"The fit stopped after {bank.global_step} steps, so no patch was stored.")
        if self.rank == 0:
            self._store(bank, entries)
            checkpoints.discard()

    @cached_property
    def _steps(self) -> TrainingSteps:
        trainer, (height, width) = self.runtime.trainer, self.victim.image_size
        order, batch_size = self.order[self.rank :: trainer.devices], self.settings.batch_size // trainer.devices
        load = partial(self.bank_class.batch, self.victim, self.spec, self.runtime)
        bytes_per_pixel = 3 if self.spec.support.location == "random" else 7
        if trainer.keeps_on_device(len(set(order)) * height * width * bytes_per_pixel):
            return ResidentSteps(order, batch_size, load, trainer.device)
        return TrainingSteps(order, batch_size, load)

    def _store(self, bank: PatchBank, entries: Mapping[PatchSpec, Entry]) -> None:
        for member, ((spec, entry), pixels) in enumerate(zip(entries.items(), to_bytes(bank()), strict=True)):
            if not entry.is_intact():
                with entry.writing() as folder:
                    Patch(pixels, spec.shape, self.runtime.trainer.made_with()).save(folder / "patch.png")
                    bank.history(member).to_parquet(folder / "history.parquet")
                    if self.starts is not None:
                        learned = {
                            name: one[member].detach().cpu() for name, one in bank.named_parameters(recurse=False)
                        }
                        save_file(learned, folder / PARAMETERS)


class _LossProgress(Callback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_train_start(self, trainer: Trainer, bank: Any) -> None:
        # What a checkpoint already holds is no work, and must not count as speed.
        self.bar.total -= trainer.global_step * bank.settings.batch_size * len(bank.specs)

    def on_train_batch_end(self, trainer: Trainer, bank: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (done := trainer.global_step) % STEPS_BETWEEN_SYNCS == 0:
            self.bar.set_postfix_str(f"loss {bank.curves['loss'][max(0, done - 50) : done].mean():.2f}", refresh=False)
        self.bar.update(bank.settings.batch_size * len(bank.specs))
