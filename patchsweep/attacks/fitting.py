"""Fitting, bank by bank, the patches that the store does not have yet."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace

import pandas as pd

from patchsweep.attacks.bank import Goal, Optimiser, PatchBank
from patchsweep.attacks.bank_fit import BankFactory, BankFit
from patchsweep.attacks.base import Candidate, Workbench
from patchsweep.attacks.ranks import fit_on_ranks
from patchsweep.data.splits import training_record
from patchsweep.data.steps import training_order
from patchsweep.geometry.patch import Patch
from patchsweep.hashing import digest
from patchsweep.progress import progress_bar
from patchsweep.store import Entry, claimed
from patchsweep.victims.base import Victim

log = logging.getLogger(__name__)
# Raise this with any change to the code that alters a fitted patch, so that the old ones are not reused.
METHOD_VERSION = 1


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
    missing = {goal for goal in goals if not entries[goal].is_intact()}
    log.info("Patches: %d from the store, %d to fit", len(goals) - len(missing), len(missing))
    if missing:
        banks = [{goal: entries[goal] for goal in bank} for bank in _banks(bench, goals, settings) if missing & {*bank}]
        _fit(BankFit(bench, settings, make_bank, order), banks)
    trained_on = training_record(set(order))
    return [_load(goal, entries[goal], bench.victim, trained_on) for goal in goals]


def _banks(bench: Workbench, goals: Sequence[Goal], settings: Optimiser) -> Iterator[list[Goal]]:
    """A patch's rounding depends on its bank, so banks are formed and fitted whole, whatever the store holds."""
    for size in sorted({goal.size for goal in goals}):
        alike = [goal for goal in goals if goal.size == size]
        most = bench.trainer.patches_per_bank(bench.victim, len(alike), settings.batch_size)
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


def _fit(fit: BankFit, banks: list[dict[Goal, Entry]]) -> None:
    trainer, images = fit.bench.trainer, len(fit.order)
    # The victim is compiled anew for each size of bank.
    sizes = Counter(map(len, banks))
    show = trainer.enable_progress_bar and trainer.devices == 1
    total = sum(map(len, banks)) * images
    with progress_bar("Fitting", total, "image", show=show) as bar, closing(claimed(banks)) as claims:
        for bank, is_missing in claims:
            compile_mode = trainer.compile_mode(sizes[len(bank)] * len(bank) * images)
            if not is_missing:
                bar.total -= len(bank) * images
            elif trainer.devices > 1:
                fit_on_ranks(fit, bank, compile_mode)
            else:
                fit.run(bank, compile_mode, bar)


def _load(goal: Goal, entry: Entry, victim: Victim, trained_on: dict[str, list[str]]) -> Candidate:
    """Names are added here and not stored, because they are no part of the key."""
    patch = Patch.load(entry.folder / "patch.png", allow_transparent=True)
    names = {"target": goal.target, "target_name": victim.classes.names[goal.target], "victim": victim.name}
    patch = replace(patch, about=names | asdict(goal.support) | patch.about | trained_on)
    return Candidate("trained", goal.target, patch, pd.read_parquet(entry.folder / "history.parquet"))
