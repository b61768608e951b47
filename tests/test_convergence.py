"""`attack.steps=auto`: when a fit stops, and what is said of one that had not converged."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from patchsweep.attacks.bank import PatchBank
from patchsweep.attacks.convergence import UNAWARE, loss_falls
from patchsweep.attacks.eot import OptimisedPatch
from patchsweep.attacks.stand_in import is_defended
from patchsweep.attacks.translucent import TranslucentAttack
from patchsweep.attacks.validation import TRIALS, Validation
from patchsweep.tasks.classification import miss_loss
from tests.conftest import patches_of
from tests.planted import Planted, evaluate, value


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    for attack in (OptimisedPatch, TranslucentAttack):
        monkeypatch.setattr(attack, "first_steps", 4)


@pytest.fixture
def auto(tiny_overrides, job):
    return lambda *overrides: job("attack.steps=auto", "attack.max_steps=32", *overrides)


@pytest.mark.parametrize(
    ("successes", "steps", "converged"),
    [
        ([0.99], 4, True),
        ([0.5, 0.51], 8, True),
        ([0.3, 0.5, 0.6, 0.58], 32, True),
        ([0.3, 0.4, 0.5, 0.6], 32, False),
        ([0, 0, 0.01, 0.01], 32, False),
    ],
)
def test_a_fit_doubles_until_validation_stops_rising(auto, monkeypatch, successes, steps, converged):
    waiting = iter(successes)
    monkeypatch.setattr(Validation, "success", lambda *_: (next(waiting), TRIALS))
    [fitted] = patches_of(auto("target.classes=0"))
    assert fitted.history.step.tolist() == list(range(1, steps + 1))
    assert (fitted.effort.converged, fitted.effort.passes) == (converged, 2 * steps + TRIALS * len(successes))


def test_a_fit_that_few_images_judge_outlasts_one_round_without_a_gain(auto, monkeypatch):
    waiting = iter([0.5, 0.51, 0.52])
    monkeypatch.setattr(Validation, "success", lambda *_: (next(waiting), 64))
    [fitted] = patches_of(auto("target.classes=0"))
    assert (len(fitted.history), fitted.effort.converged) == (16, True)


@pytest.mark.parametrize(("successes", "steps"), [([0.5, 0.51, 0.52], 16), ([0.5, 0.51, 0.6, 0.6], 32)])
def test_a_fit_behind_a_defense_outlasts_one_round_without_a_gain(auto, monkeypatch, successes, steps):
    waiting, job = iter([*successes, 0]), auto("target.classes=0", "defense=fns", "defense.limit=0.8")
    monkeypatch.setattr(Validation, "success", lambda self, *_: (next(waiting) if is_defended(self.model) else 1, 10))
    attack = job.attack.validated_on(job.splits.validation)
    [fitted] = attack.patches(job.fit_defense(), job.threat, job.targets, job.splits.train, job.runtime)
    assert (len(fitted.history), fitted.effort.converged) == (steps, steps == 16)


@pytest.mark.parametrize(("unaware", "converged"), [(0.2, False), (0.97, True)])
def test_a_stand_in_that_fails_leaves_a_bound_unless_the_defense_has_no_effect(auto, monkeypatch, unaware, converged):
    def success(validation, patch, _):
        if is_defended(validation.model):
            return unaware * any(torch.equal(patch.pixels, one.pixels) for one in undefended), 10
        undefended.append(patch)
        return 1, 10

    job, undefended = auto("target.classes=0", "defense=fns", "defense.limit=0.8"), []
    monkeypatch.setattr(Validation, "success", success)
    attack = job.attack.validated_on(job.splits.validation)
    [fitted] = attack.patches(job.fit_defense(), job.threat, job.targets, job.splits.train, job.runtime)
    assert (fitted.effort.stand_in, fitted.effort.converged) == (UNAWARE, converged)


def test_a_round_that_the_cap_cuts_short_shows_no_plateau(auto, monkeypatch):
    waiting = iter([0.2, 0.5, 0.51])
    monkeypatch.setattr(Validation, "success", lambda *_: (next(waiting), 10))
    [fitted] = patches_of(auto("target.classes=0", "attack.max_steps=9"))
    assert (len(fitted.history), fitted.effort.converged) == (9, False)


@pytest.mark.parametrize("attack", [[], ["attack=translucent", "attack.obtrusiveness=0.3"]])
def test_a_round_goes_on_from_the_last_and_the_best_is_kept(auto, monkeypatch, attack):
    seen, starts, successes = [], [], iter([0.2, 0.6, 0.4, 1])
    monkeypatch.setattr(
        Validation, "success", lambda _, patch, __: (seen.append(patch.pixels), (next(successes), TRIALS))[1]
    )
    monkeypatch.setattr(PatchBank, "on_fit_start", lambda bank: starts.append(bank()[0].detach().clone()))
    fitted = patches_of(auto(*attack))[0]
    assert torch.equal(fitted.patch.pixels, seen[1])
    assert all((start - last / 255).abs().max() < 1 / 255 for start, last in zip(starts[1:3], seen, strict=False))


def test_validation_sees_no_test_image_and_a_repeat_computes_nothing(auto, monkeypatch, tmp_path):
    job, seen, defeats = auto(), set(), Validation._defeats
    monkeypatch.setattr(Validation, "_defeats", lambda *args: (seen.update(args[3]), defeats(*args))[1])
    job.run(tmp_path / "first")
    assert seen & set(job.splits.validation) and not seen & set(job.splits.test)
    assert "training images made up" in " ".join(json.loads((tmp_path / "first/job.json").read_text())["notes"])
    monkeypatch.setattr(Validation, "_defeats", lambda *_: pytest.fail("validated again"))
    monkeypatch.setattr(PatchBank, "training_step", lambda *_: pytest.fail("fitted again"))
    job.run(tmp_path / "second")
    assert (tmp_path / "first/job.json").read_text() == (tmp_path / "second/job.json").read_text()


@pytest.mark.command
@pytest.mark.parametrize("steps", [{"attack__max_steps": 16}, {"attack__steps": 8}])
def test_a_target_out_of_reach_is_a_lower_bound_everywhere(tmp_path, steps):
    result = evaluate(Planted(), "eot", target__classes=2, data__validation_fraction=0, **steps)
    assert (value(result, "success_rate"), value(result, "converged")) == (0, 0)
    for text in (repr(result), result.save(tmp_path).read_text()):
        assert "≥ 0%" in text and "≤ 100%" in text and "no evidence of safety" in text


def test_a_fixed_budget_is_judged_by_its_loss():
    steps = np.arange(1, 401)
    assert loss_falls(pd.Series(5 / steps**0.3)) and loss_falls(pd.Series(np.ones(20)))
    assert not loss_falls(pd.Series(1 + np.exp(-steps / 20))) and not loss_falls(pd.Series(1 / steps))


def test_the_untargeted_loss_is_minus_the_log_of_the_other_classes_share():
    logits = 5 * torch.randn(50, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    classes = torch.arange(50) % 7
    assert torch.allclose(miss_loss(logits, classes), -(1 - logits.softmax(dim=1)[range(50), classes]).log())
