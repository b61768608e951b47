"""Fitting, bank by bank, the patches that the store does not have yet."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace

from patchsweep.attacks.bank import Optimiser, PatchBank, PatchSpec
from patchsweep.attacks.bank_fit import BankFit
from patchsweep.attacks.objective import Objective
from patchsweep.attacks.ranks import fit_on_ranks
from patchsweep.attacks.stand_in import STAND_IN_VERSION, Model, StandIn
from patchsweep.data.example import Example
from patchsweep.data.steps import training_order
from patchsweep.runtime.fingerprints import code_fingerprint, is_shipped
from patchsweep.runtime.hashing import digest
from patchsweep.runtime.settings import Runtime
from patchsweep.runtime.store import Entry, claimed

log = logging.getLogger(__name__)
# Raise this with any change to the code that alters a fitted patch, so that the old ones are not reused.
METHOD_VERSION = 1


@dataclass(frozen=True)
class Fitter:
    """What all the fits of one attack share."""

    model: Model
    settings: Optimiser
    objective: Objective
    train: Sequence[Example]
    runtime: Runtime
    bank_class: type[PatchBank] = PatchBank

    def fit(
        self, specs: Sequence[PatchSpec], stand_in: StandIn | None, starts: Mapping[PatchSpec, Entry] | None
    ) -> tuple[dict[PatchSpec, Entry], set[Example]]:
        """Return each patch's entry in the store, and the images that trained them. `starts` is as for BankFit."""
        settings, runtime = self.settings, self.runtime
        if stand_in:  # A defense's code need not compile, nor pass to other processes.
            runtime = replace(runtime, trainer=runtime.trainer.model_copy(update={"devices": 1, "compile": False}))
        order = training_order(self.train, settings.steps * settings.batch_size, runtime.seed)
        salient = any(spec.support.location != "random" for spec in specs)
        recipe = self.objective.recipe() | {
            "method": METHOD_VERSION,
            "optimiser": settings.recipe(),
            "seed": runtime.seed,
            "precision": runtime.trainer.arithmetic,
            "victim": self.model.fingerprint,
            "images": digest([(e.identity, e.truth) if salient or e.objects else e.identity for e in order]),
        }
        if not is_shipped(self.bank_class):
            recipe["bank"] = code_fingerprint(self.bank_class)
        if stand_in:
            recipe["stand_in"] = [stand_in.name, STAND_IN_VERSION]

        def entry(spec: PatchSpec) -> Entry:
            start = {} if starts is None else {"start": starts[spec].checksums() if starts else None}
            return Entry(runtime.store, "patches", recipe | asdict(spec) | start)

        entries = {spec: entry(spec) for spec in specs}
        missing = {spec for spec in specs if not entries[spec].is_intact()}
        log.info("Patches: %d from the store, %d to fit", len(specs) - len(missing), len(missing))
        if missing:
            victim = self.model.victim
            fit = BankFit(victim, stand_in, self.bank_class, settings, self.objective, specs[0], order, runtime, starts)
            _fit(fit, [{spec: entries[spec] for spec in bank} for bank in _banks(fit, specs) if missing & {*bank}])
        return entries, set(order)


def _banks(fit: BankFit, specs: Sequence[PatchSpec]) -> Iterator[list[PatchSpec]]:
    """Group the specs into banks, whatever the store holds, since a patch's rounding depends on its bank."""
    for size in sorted({spec.size for spec in specs}):
        alike = [spec for spec in specs if spec.size == size]
        most = fit.runtime.trainer.patches_per_bank(fit.victim.bytes_per_image, len(alike), fit.settings.batch_size)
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
