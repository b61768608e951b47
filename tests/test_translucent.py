import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from patchsweep.attacks.bank import PatchBank
from patchsweep.attacks.gamma import GammaBudget, GammaSchedule
from patchsweep.attacks.translucent import TranslucentBank
from tests.test_fitting import fit

TRANSLUCENT = ["attack=translucent", "transform.scale_min=0.6", "transform.scale_max=0.7"]


def test_each_patch_advances_on_its_own_run_of_low_losses_and_the_schedule_ends():
    schedule, seen = GammaSchedule(2, [9, 3, 1], threshold=0.1, patience=2), []
    for losses in zip([0, 0, 0, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0, 0], strict=True):
        schedule.update(torch.tensor(losses), torch.ones(2))
        seen.append(schedule.gamma().tolist())
    assert np.transpose(seen).tolist() == [[9, 3, 3, 1, 1, 1, 1], [9, 9, 9, 9, 9, 3, 3]]


def test_the_budget_moves_each_gamma_in_small_steps_against_the_miss():
    budget = GammaBudget(3, 0.2, start=0.2, glide_steps=1)
    before = budget.gamma()
    budget.update(torch.zeros(3), torch.tensor([0.9, 0.2, 0.01]))
    up, same, down = (budget.gamma() / before).tolist()
    assert 1 < up < 1.25 and same == pytest.approx(1) and 0.8 < down < 1


def test_the_loss_is_cross_entropy_plus_gamma_times_squared_obtrusiveness(job, monkeypatch):
    totals = []
    monkeypatch.setattr(TranslucentBank, "on_before_backward", lambda bank, loss: totals.append(loss.item()))
    history = fit(job(*TRANSLUCENT, "attack.obtrusiveness=0.3"))[0].history
    assert totals == pytest.approx((history.loss + history.gamma * history.obtrusiveness**2).tolist(), rel=1e-5)


def test_a_budget_is_met_and_the_control_covers_as_much(cli):
    outcome = cli(*TRANSLUCENT, "attack.obtrusiveness=0.25", "attack.steps=120", "attack.control_steps=7")
    assert outcome.code == 0 and "was not met" not in outcome.out
    opacity = np.asarray(Image.open(outcome.folder / "patch-2.png"))[..., 3] / 255
    assert opacity.mean() == pytest.approx(0.25, abs=0.02) and opacity.std() > 0.1
    assert np.asarray(Image.open(outcome.folder / "opaque-2.png"))[..., 3].min() == 255

    summary = pd.read_csv(outcome.folder / "summary.csv")
    assert set(summary.patch) == {"trained", "opaque", "grey", "noise"}
    assert summary.query("metric == 'obtrusiveness'").value.tolist() == pytest.approx([opacity.mean()] * 2)
    records = pd.read_parquet(outcome.folder / "records.parquet")
    trained, opaque = (records[records.patch == kind].scale.to_numpy() for kind in ("trained", "opaque"))
    np.testing.assert_allclose(opaque**2, trained**2 * opacity.mean(), rtol=1e-5)
    steps = pd.read_parquet(outcome.folder / "history.parquet").groupby("patch").step.max()
    assert steps.to_dict() == {"trained": 120, "opaque": 7}
    assert {"translucent.png", "obtrusiveness.png", "gamma.png"} <= {path.name for path in outcome.folder.iterdir()}


@pytest.mark.parametrize("budget", [0.05, 0.8, 1])
def test_budgets_far_from_the_start_are_met(job, budget):
    trained, _ = fit(job(*TRANSLUCENT, f"attack.obtrusiveness={budget}", "attack.steps=150", "attack.control_steps=1"))
    assert trained.obtrusiveness == pytest.approx(budget, abs=0.01)


def test_the_control_is_trained_as_long_and_at_its_own_scale(job):
    trained, opaque = fit(job(*TRANSLUCENT))
    assert len(opaque.history) == len(trained.history)
    assert opaque.patch.about["scale"] == pytest.approx(np.sqrt(trained.obtrusiveness) * np.array([0.6, 0.7]))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["attack.schedule.threshold=1e-30"], "never advanced for toaster"),
        (["attack.obtrusiveness=0.95", "attack.shape=circle"], "was not met for toaster"),
        (["attack.schedule.gammas=[1e9]", "attack.steps=30"], "wholly transparent"),
    ],
)
def test_trouble_shows_in_the_terminal_and_the_report_also_on_a_repeat(cli, arguments, words):
    for folder in ("first", "repeat"):
        outcome = cli(*TRANSLUCENT, "test=as_trained", *arguments, folder=folder)
        assert outcome.code == 0
        assert words in outcome.out and words in (outcome.folder / "report.html").read_text()


@pytest.mark.parametrize(
    "attack",
    [
        ["attack=eot"],
        [*TRANSLUCENT, "attack.obtrusiveness=0.2"],
        [*TRANSLUCENT, "attack.schedule.threshold=99", "attack.schedule.patience=7"],
    ],
)
def test_an_interrupted_fit_resumes_to_the_same_patches(job, tmp_path, monkeypatch, attack):
    def interrupt_once(bank, *_):
        steps.append(bank.global_step)
        if len(steps) == 11:
            raise RuntimeError("power cut")

    settings = [
        *attack,
        "attack.steps=25",
        "target.classes=[0,2]",
        "trainer.bank_size=2",
        "trainer.checkpoint_seconds=0",
    ]
    undisturbed, steps = fit(job(*settings, f"store={tmp_path}/undisturbed")), []
    monkeypatch.setattr(PatchBank, "on_train_batch_start", interrupt_once)
    with pytest.raises(RuntimeError, match="power cut"):
        fit(job(*settings))
    [checkpoint] = tmp_path.glob("store/checkpoints/*/*.ckpt")
    assert not any("victim" in name for name in torch.load(checkpoint)["state_dict"])

    for resumed, expected in zip(fit(job(*settings)), undisturbed, strict=True):
        assert torch.equal(resumed.patch.pixels, expected.patch.pixels)
        pd.testing.assert_frame_equal(resumed.history, expected.history)
    assert steps[10:13] == [10, 10, 11] and not checkpoint.exists()
