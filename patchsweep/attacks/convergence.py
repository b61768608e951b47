"""Fitting universal patches until more steps stop helping, against the best stand-in. See docs/attacks.md."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

import pandas as pd

from patchsweep.attacks.bank import WINNING_LOSS, PatchSpec
from patchsweep.attacks.base import LEAST_GAIN, NEAR_ZERO, Effort
from patchsweep.attacks.fitting import Fitter
from patchsweep.attacks.stand_in import StandIn, is_defended, stand_ins_of
from patchsweep.attacks.universal import UniversalPatch
from patchsweep.attacks.validation import TRIALS, Validation
from patchsweep.data.example import Example
from patchsweep.data.splits import training_record
from patchsweep.runtime.store import Entry
from patchsweep.transforms.patch import Patch

log = logging.getLogger(__name__)
# The training loss still falls if a doubling of the steps takes this share off it. Fewer steps cannot tell.
LEAST_FALL, FEWEST_STEPS = 0.05, 100
# Where fewer patched images than usual judge a patch, it takes this many doublings without a gain to rule out chance.
PATIENCE_OF_FEW = 2
UNAWARE = "the unaware patch"


@dataclass
class _Fit:
    """One patch against one stand-in, round by round."""

    spec: PatchSpec
    stand_in: StandIn | None
    entries: list[Entry] = field(default_factory=list)
    successes: list[float] = field(default_factory=list)  # On the validation images, after each round.
    images: set[Example] = field(default_factory=set)
    passes: int = 0
    trials: int = TRIALS  # The patched images behind each of the successes.
    was_cut_short: bool = False  # Whether the cap kept the last round from doubling the steps.

    @property
    def against(self) -> str | None:
        return self.stand_in.name if self.stand_in else None

    @property
    def history(self) -> pd.DataFrame:
        rounds = pd.concat([pd.read_parquet(entry.folder / "history.parquet") for entry in self.entries])
        return rounds.assign(step=range(1, len(rounds) + 1)).reset_index(drop=True)

    @property
    def is_rising(self) -> bool:
        if (last := self.successes[-1]) > 1 - LEAST_GAIN:
            return False
        gains = [now - max(self.successes[:n], default=-1) for n, now in enumerate(self.successes)]
        patience = PATIENCE_OF_FEW if self.trials < TRIALS else 1
        if self.was_cut_short or max(gains[-patience:]) >= LEAST_GAIN:
            return True
        return last < NEAR_ZERO and loss_falls(self.history.loss)

    @property
    def best(self) -> Entry:
        """The round with the highest success. A tie goes to the later one."""
        return self.entries[max(range(len(self.successes)), key=lambda n: (self.successes[n], n), default=-1)]


def loss_falls(loss: pd.Series) -> bool:
    """Compare the fit's last quarter with its second, which ends at half the steps."""
    quarter = max(1, len(loss) // 4)
    earlier, last = loss.iloc[quarter : 2 * quarter].mean(), loss.iloc[-quarter:].mean()
    return bool(last > WINNING_LOSS and (len(loss) < FEWEST_STEPS or last < (1 - LEAST_FALL) * earlier))


@dataclass(frozen=True)
class Rounds:
    """The fitter's steps are the first round's. Without `most_steps`, that is the only one."""

    fitter: Fitter
    validation: Validation
    most_steps: int | None

    def patches(self, specs: Sequence[PatchSpec]) -> list[UniversalPatch]:
        model = self.fitter.model
        if not is_defended(model):
            fits = [_Fit(spec, None) for spec in specs]
            self._train(fits, self.fitter.settings.steps)
            return [self._patch(fit) for fit in self._continued(fits)]
        plain = replace(self.validation, model=model.without_defense())
        unaware = Rounds(replace(self.fitter, model=plain.model), plain, self.most_steps).patches(specs)
        ceilings = [plain.success(one.patch, spec)[0] for one, spec in zip(unaware, specs, strict=True)]
        trials: list[list[_Fit]] = [[] for _ in specs]
        for stand_in in stand_ins_of(model, self.validation.threat):
            # No further stand-in is needed once the defense has next to no effect.
            for rivals, spec, ceiling in zip(trials, specs, ceilings, strict=True):
                if not any(_is_unhindered(fit.successes[0], ceiling) for fit in rivals):
                    rivals.append(_Fit(spec, stand_in))
            if fits := [rivals[-1] for rivals in trials if not rivals[-1].entries]:
                self._train(fits, self.fitter.settings.steps)
        chosen = []
        for rivals in trials:
            chosen.append(winner := max(rivals, key=lambda fit: (fit.successes, -fit.history.loss.tail(50).mean())))
            winner.passes = sum(fit.passes for fit in rivals)
        return list(map(self._stronger, self._continued(chosen), unaware, ceilings, strict=True))

    def _continued(self, fits: list[_Fit]) -> list[_Fit]:
        """Double the steps of the fits that are still rising, up to the cap."""
        done = self.fitter.settings.steps
        while self.most_steps and done < self.most_steps and (rising := [fit for fit in fits if fit.is_rising]):
            steps = min(done, self.most_steps - done)
            for name in dict.fromkeys(fit.against for fit in rising):
                self._train([fit for fit in rising if fit.against == name], steps)
            for fit in rising:
                fit.was_cut_short = steps < done
            done += steps
        return fits

    def _train(self, fits: Sequence[_Fit], steps: int) -> None:
        """Run one round for fits that share their stand-in and their number of rounds."""
        fitter, stand_in, number = self.fitter, fits[0].stand_in, len(fits[0].entries)
        # Each round has an order of images and placements of its own.
        runtime = replace(fitter.runtime, seed=fitter.runtime.seed + (number << 32))
        fitter = replace(fitter, settings=fitter.settings.for_round(number, steps), runtime=runtime)
        starts = {fit.spec: fit.entries[-1] for fit in fits if number} if self.most_steps else None
        entries, images = fitter.fit([fit.spec for fit in fits], stand_in, starts)
        for fit in fits:
            fit.entries.append(entries[fit.spec])
            fit.images |= images
            fit.passes += steps * fitter.settings.batch_size
            if self.most_steps or stand_in or "success" not in fit.history:
                success, fit.trials = self.validation.success(_stored(fit.entries[-1]), fit.spec)
                fit.successes.append(success)
                fit.passes += fit.trials
                against = f", against the stand-in '{stand_in.name}'" if stand_in else ""
                log.info("Validation success after %d steps%s: %.0f%%", len(fit.history), against, 100 * success)

    def _patch(self, fit: _Fit) -> UniversalPatch:
        """Read the stored patch, so that a first run and a repeat test the same bytes. Names are no part of its key."""
        victim, spec, patch, history = self.fitter.model.victim, fit.spec, _stored(fit.best), fit.history
        name = None if spec.target is None else victim.classes.names[spec.target]
        about = {"target": spec.target, "target_name": name, "victim": victim.name} | asdict(spec.support)
        judged_on = self.validation.validation[:TRIALS] if self.most_steps or fit.stand_in else ()
        about |= {"stand_in": fit.against} if fit.stand_in else {}
        patch = replace(patch, about=about | patch.about | training_record(fit.images.union(judged_on)))
        if self.most_steps:
            converged = not fit.is_rising and max(fit.successes) >= NEAR_ZERO
        else:
            success = fit.successes[-1] if fit.successes else history.success.tail(FEWEST_STEPS).mean()
            converged = not loss_falls(history.loss) and bool(success >= NEAR_ZERO)
        effort = Effort(fit.passes, converged, fit.against)
        return UniversalPatch(spec.target, patch, history=history, effort=effort)

    def _stronger(self, fit: _Fit, unaware: UniversalPatch, undefended_success: float) -> UniversalPatch:
        """An attacker who knows the defense may still do best with the patch that ignores it."""
        aware, (success, trials) = self._patch(fit), self.validation.success(unaware.patch, fit.spec)
        assert aware.effort and unaware.effort
        effort = replace(aware.effort, passes=aware.effort.passes + trials)
        if max(fit.successes) > success:
            return replace(aware, effort=effort)
        # A stand-in that failed shows nothing about the defense, unless that hardly stops the unaware patch either.
        is_settled = aware.effort.converged or _is_unhindered(success, undefended_success)
        converged = unaware.effort.converged and is_settled
        return replace(unaware, effort=Effort(effort.passes, converged, UNAWARE))


def _is_unhindered(success: float, undefended_success: float) -> bool:
    return success > max(undefended_success - 2 * LEAST_GAIN, NEAR_ZERO)


def _stored(entry: Entry) -> Patch:
    return Patch.load(entry.folder / "patch.png", allow_transparent=True)
