"""Fitting, bank by bank, the patches that the store does not have yet."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace

import pandas as pd

from patchsweep.attacks.bank import Optimiser, PatchBank, PatchSpec
from patchsweep.attacks.bank_fit import BankFit
from patchsweep.attacks.base import Model
from patchsweep.attacks.objective import Objective
from patchsweep.attacks.ranks import fit_on_ranks
from patchsweep.attacks.universal import UniversalPatch
from patchsweep.data.example import Example
from patchsweep.data.splits import training_record
from patchsweep.data.steps import training_order
from patchsweep.runtime.fingerprints import code_fingerprint, is_shipped
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.settings import Runtime
from patchsweep.runtime.store import Entry, claimed
from patchsweep.transforms.patch import Patch
from patchsweep.victims.base import Victim

log = logging.getLogger(__name__)
# Raise this with any change to the code that alters a fitted patch, so that the old ones are not reused.
METHOD_VERSION = 1


def fit_patches(
    model: Model,
    specs: Sequence[PatchSpec],
    settings: Optimiser,
    objective: Objective,
    train: Sequence[Example],
    runtime: Runtime,
    bank_class: type[PatchBank] = PatchBank,
) -> list[UniversalPatch]:
    """Return one patch per spec, read back from the store so that a first run and a repeat test the same bytes."""
    order = training_order(train, settings.steps * settings.batch_size, runtime.seed)
    salient = any(spec.support.location != "random" for spec in specs)
    recipe = objective.recipe() | {
        "method": METHOD_VERSION,
        "optimiser": settings.model_dump(mode="json"),
        "seed": runtime.seed,
        "precision": runtime.trainer.arithmetic,
        "victim": model.fingerprint,
        "images": digest([(example.identity, example.label) if salient else example.identity for example in order]),
    }
    if not is_shipped(bank_class):
        recipe["bank"] = code_fingerprint(bank_class)
    entries = {spec: Entry(runtime.store, "patches", recipe | asdict(spec)) for spec in specs}
    missing = {spec for spec in specs if not entries[spec].is_intact()}
    log.info("Patches: %d from the store, %d to fit", len(specs) - len(missing), len(missing))
    if missing:
        fit = BankFit(model, bank_class, settings, objective, specs[0].support, order, runtime)
        _fit(fit, [{spec: entries[spec] for spec in bank} for bank in _banks(fit, specs) if missing & {*bank}])
    trained_on = training_record(set(order))
    return [_load(spec, entries[spec], model.victim, trained_on) for spec in specs]


def _banks(fit: BankFit, specs: Sequence[PatchSpec]) -> Iterator[list[PatchSpec]]:
    """Group the specs into banks, whatever the store holds, since a patch's rounding depends on its bank."""
    for size in sorted({spec.size for spec in specs}):
        alike = [spec for spec in specs if spec.size == size]
        most = fit.runtime.trainer.patches_per_bank(
            fit.model.victim.bytes_per_image, len(alike), fit.settings.batch_size
        )
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


def _fit(fit: BankFit, banks: list[dict[PatchSpec, Entry]]) -> None:
    trainer, images = fit.runtime.trainer, len(fit.order)
    # The victim is compiled anew for each size of bank.
    sizes = Counter(map(len, banks))
    total = sum(map(len, banks)) * images * (trainer.devices == 1)  # Under DDP the first rank shows the progress.
    with fit.runtime.progress("Fitting", total) as bar, closing(claimed(banks)) as claims:
        for bank, is_missing in claims:
            compile_mode = trainer.compile_mode(sizes[len(bank)] * len(bank) * images)
            if not is_missing:
                bar.total -= len(bank) * images
            elif trainer.devices > 1:
                fit_on_ranks(fit, bank, compile_mode)
            else:
                fit.run(bank, compile_mode, bar)


def _load(spec: PatchSpec, entry: Entry, victim: Victim, trained_on: dict[str, list[str]]) -> UniversalPatch:
    """Read a stored patch, and add the names, which are no part of its key."""
    patch = Patch.load(entry.folder / "patch.png", allow_transparent=True)
    names = {"target": spec.target, "target_name": victim.classes.names[spec.target], "victim": victim.name}
    patch = replace(patch, about=names | asdict(spec.support) | patch.about | trained_on)
    return UniversalPatch(spec.target, patch, history=pd.read_parquet(entry.folder / "history.parquet"))
