"""Fitting, bank by bank, the patches that the store does not have yet."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd
from pytorch_lightning import Callback
from tqdm import tqdm

from patchsweep.attacks.bank import Goal, Optimiser, PatchBank
from patchsweep.attacks.base import Candidate, Workbench
from patchsweep.data.steps import TrainingSteps, training_order
from patchsweep.geometry.patch import Patch, to_bytes
from patchsweep.hashing import digest
from patchsweep.progress import progress_bar
from patchsweep.store import Entry, locked

log = logging.getLogger(__name__)
# Raise this with any change to the code that alters a fitted patch, so that the old ones are not reused.
METHOD_VERSION = 1
BankFactory = Callable[[Any, Sequence[Goal], Any, int], PatchBank]


def fit_patches(
    bench: Workbench, goals: Sequence[Goal], settings: Optimiser, make_bank: BankFactory = PatchBank
) -> list[Candidate]:
    """One candidate per goal, read back from the store so that a first run and a repeat test the same bytes."""
    order = training_order(bench.examples, settings.steps * settings.batch_size, bench.seed)
    recipe = {
        "method": METHOD_VERSION,
        "optimiser": settings.model_dump(mode="json"),
        "seed": bench.seed,
        "precision": bench.trainer.arithmetic,
        "victim": bench.victim.fingerprint,
        "images": digest([example.identity for example in order]),
    }
    entries = {goal: Entry(bench.store, "patches", recipe | asdict(goal)) for goal in goals}
    missing = [goal for goal in goals if not entries[goal].is_intact()]
    log.info("Patches: %d from the store, %d to fit", len(goals) - len(missing), len(missing))

    steps = TrainingSteps(order, settings.batch_size, bench.victim.preprocessing)
    show = bench.trainer.enable_progress_bar and bool(missing)
    with progress_bar("Fitting", len(missing) * len(order), "image", show=show) as bar:
        for members in _banks(missing, bench.trainer.patches_per_bank):
            with locked(entries[goal] for goal in members):
                # Another process may have fitted some while this one waited for the lock.
                if still_missing := [goal for goal in members if not entries[goal].is_intact()]:
                    bank = make_bank(bench.victim, still_missing, settings, bench.seed)
                    bench.trainer.build([_Progress(bar)]).fit(bank, datamodule=steps)
                    _store(bank, entries, bench)
    return [_load(goal, entries[goal]) for goal in goals]


def _banks(goals: Sequence[Goal], bank_size: int) -> Iterator[list[Goal]]:
    for size in sorted({goal.size for goal in goals}):
        alike = [goal for goal in goals if goal.size == size]
        yield from (alike[start : start + bank_size] for start in range(0, len(alike), bank_size))


def _store(bank: PatchBank, entries: dict[Goal, Entry], bench: Workbench) -> None:
    for member, (goal, pixels) in enumerate(zip(bank.goals, to_bytes(bank()), strict=True)):
        about = {
            "target": goal.target,
            "target_name": bench.victim.classes.names[goal.target],
            "victim": bench.victim.name,
            "device": bench.trainer.device,
            "precision": bench.trainer.arithmetic,
            **asdict(goal.support),
        }
        with entries[goal].writing() as folder:
            Patch(pixels, goal.shape, about).save(folder / "patch.png")
            bank.history(member).to_parquet(folder / "history.parquet")


def _load(goal: Goal, entry: Entry) -> Candidate:
    patch = Patch.load(entry.folder / "patch.png")
    return Candidate("trained", goal.target, patch, pd.read_parquet(entry.folder / "history.parquet"))


class _Progress(Callback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_train_batch_end(self, trainer: Any, bank: Any, outputs: Any, batch: Any, step: int) -> None:
        if step % 10 == 0:
            recent = bank.curves["loss"][max(0, step - 49) : step + 1]
            self.bar.set_postfix_str(f"loss {recent.mean():.2f}", refresh=False)
        self.bar.update(len(batch) * len(bank.goals))
