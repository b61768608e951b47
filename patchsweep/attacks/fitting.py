"""Fitting, bank by bank, the patches that the store does not have yet."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
from pytorch_lightning import Callback
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from patchsweep.attacks.bank import Goal, Optimiser, PatchBank
from patchsweep.attacks.base import Candidate, Workbench
from patchsweep.attacks.checkpoints import Checkpoints
from patchsweep.data.example import Example, load_batch
from patchsweep.data.steps import TrainingSteps, training_order
from patchsweep.geometry.patch import Patch, to_bytes
from patchsweep.hashing import digest
from patchsweep.progress import progress_bar
from patchsweep.store import Entry, locked
from patchsweep.victims.base import Victim
from patchsweep.victims.saliency import stored_saliency

log = logging.getLogger(__name__)
# Raise this with any change to the code that alters a fitted patch, so that the old ones are not reused.
METHOD_VERSION = 1
BankFactory = Callable[[Any, Sequence[Goal], Any, int], PatchBank]


def fit_patches(
    bench: Workbench, goals: Sequence[Goal], settings: Optimiser, make_bank: BankFactory = PatchBank
) -> list[Candidate]:
    """One candidate per goal, read back from the store so that a first run and a repeat test the same bytes."""
    order = training_order(bench.examples, settings.steps * settings.batch_size, bench.seed)
    salient = bench.support.location != "random"
    recipe = {
        "method": METHOD_VERSION,
        "optimiser": settings.model_dump(mode="json"),
        "seed": bench.seed,
        "precision": bench.trainer.arithmetic,
        "victim": bench.victim.fingerprint,
        "images": digest([(example.identity, example.label) if salient else example.identity for example in order]),
    }
    if bench.stealth:
        recipe["stealth"] = [bench.stealth.weight, bench.stealth.fingerprint]
    entries = {goal: Entry(bench.store, "patches", recipe | asdict(goal)) for goal in goals}
    missing = [goal for goal in goals if not entries[goal].is_intact()]
    log.info("Patches: %d from the store, %d to fit", len(goals) - len(missing), len(missing))

    def load(examples: Sequence[Example]) -> list[Tensor]:
        images = load_batch(examples, bench.victim.preprocessing)
        if bench.victim.finds_boxes:  # No target has the padding's class.
            return [images, pad_sequence(bench.clean_boxes(examples), batch_first=True, padding_value=-1)]
        return [images, stored_saliency(bench.victim, bench.store, examples, images)] if salient else [images]

    steps = TrainingSteps(order, settings.batch_size, load)
    show = bench.trainer.enable_progress_bar and bool(missing)
    with progress_bar("Fitting", len(missing) * len(order), "image", show=show) as bar:
        for members in _banks(missing, bench.trainer.patches_per_bank):
            with locked(entries[goal] for goal in members):
                # Another process may have fitted some while this one waited for the lock.
                if still_missing := [goal for goal in members if not entries[goal].is_intact()]:
                    bank = make_bank(bench.victim, still_missing, settings, bench.seed)
                    bank.stealth = bench.stealth
                    _fit(bank, steps, [entries[goal] for goal in still_missing], bench, bar)
    trained_on = sorted({example.short_digest for example in order})
    return [_load(goal, entries[goal], bench.victim, trained_on) for goal in goals]


def _banks(goals: Sequence[Goal], bank_size: int) -> Iterator[list[Goal]]:
    for size in sorted({goal.size for goal in goals}):
        alike = [goal for goal in goals if goal.size == size]
        yield from (alike[start : start + bank_size] for start in range(0, len(alike), bank_size))


def _fit(bank: PatchBank, steps: TrainingSteps, entries: list[Entry], bench: Workbench, bar: tqdm) -> None:
    checkpoint = entries[0].folder.with_name(f"{digest([entry.recipe for entry in entries])[:32]}.ckpt")
    saving = Checkpoints(checkpoint, bench.trainer.checkpoint_seconds, bank.settings.steps)
    trainer = bench.trainer.build([_Progress(bar), saving])
    trainer.fit(bank, datamodule=steps, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    if trainer.global_step != bank.settings.steps:
        raise RuntimeError(f"The fit stopped after {trainer.global_step} steps, so no patch was stored.")
    _store(bank, entries, bench)
    checkpoint.unlink(missing_ok=True)


def _store(bank: PatchBank, entries: list[Entry], bench: Workbench) -> None:
    for member, (goal, pixels) in enumerate(zip(bank.goals, to_bytes(bank()), strict=True)):
        about = {"device": bench.trainer.device, "precision": bench.trainer.arithmetic}
        with entries[member].writing() as folder:
            Patch(pixels, goal.shape, about).save(folder / "patch.png")
            bank.history(member).to_parquet(folder / "history.parquet")


def _load(goal: Goal, entry: Entry, victim: Victim, trained_on: list[str]) -> Candidate:
    """Names are added here and not stored, because they are no part of the key."""
    patch = Patch.load(entry.folder / "patch.png", allow_transparent=True)
    names = {"target": goal.target, "target_name": victim.classes.names[goal.target], "victim": victim.name}
    patch = replace(patch, about=names | asdict(goal.support) | patch.about | {"trained_on": trained_on})
    return Candidate("trained", goal.target, patch, pd.read_parquet(entry.folder / "history.parquet"))


class _Progress(Callback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_train_start(self, trainer: Any, bank: Any) -> None:
        # What a checkpoint already holds is no work, and must not count as speed.
        self.bar.total -= trainer.global_step * bank.settings.batch_size * len(bank.goals)

    def on_train_batch_end(self, trainer: Any, bank: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (done := trainer.global_step) % 10 == 0:
            self.bar.set_postfix_str(f"loss {bank.curves['loss'][max(0, done - 50) : done].mean():.2f}", refresh=False)
        self.bar.update(bank.settings.batch_size * len(bank.goals))
