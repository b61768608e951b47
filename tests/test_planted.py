"""Each attack has to find a solution that is known to exist, also behind defenses that only hide the gradient."""

import numpy as np
import pytest
import torch

import patchsweep
from patchsweep.attacks.descent import Descent
from patchsweep.attacks.stand_in import StandIn
from patchsweep.attacks.universal import UniversalAttack, UniversalPatch
from patchsweep.attacks.worst_case import VERSIONS
from patchsweep.defenses.base import DefendedModel, Defense
from patchsweep.transforms.patch import Patch
from tests.planted import SETTINGS, Planted, Rounded, evaluate, images, value

pytestmark = pytest.mark.command
QUICK = {"eot": {"target__classes": 1, "attack__max_steps": 150}, "per_image": {"attack__steps": 30}}


@pytest.mark.parametrize("attack", ["eot", "per_image", "black_box", "worst_case"])
def test_an_attack_finds_the_planted_patch_and_chance_does_not(attack):
    result = evaluate(Planted(), attack, **QUICK.get(attack, {}))
    # With one place and no restart, per_image can stick.
    assert value(result, "success_rate") >= (0.8 if attack == "per_image" else 1)
    assert value(result, "robust_accuracy") == pytest.approx(1 - value(result, "success_rate"))
    assert (value(result, "success_rate", "noise"), value(result, "robust_accuracy", "noise")) == (0, 1)


def test_an_untargeted_patch_finds_it_and_can_be_used_again(tmp_path):
    result = evaluate(Planted(), "eot", target="none", attack__max_steps=150)
    assert result.summary.target.isna().all() and value(result, "robust_accuracy") == 0
    assert "untargeted" in result.save(tmp_path).read_text() and result.patches[0].about["target"] is None


def test_the_cascade_reports_nothing_where_nothing_is_planted():
    result = evaluate(Planted(needed=1.2), "worst_case", test__images=1)
    assert value(result, "robust_accuracy", "worst") == 1
    # It took every step but those for transformers, and the short search.
    steps = sum(stage.steps for stage in VERSIONS[1][:-1] if not stage.attention)
    probes = sum(stage.probes for stage in VERSIONS[1][:-1])
    assert steps + 300 < value(result, "attack_passes") <= steps + probes + 310
    assert "no evidence of safety" in repr(result)


def test_an_image_leaves_the_cascade_at_its_first_defeat():
    assert value(evaluate(Planted(), "worst_case"), "attack_passes") < 20


@pytest.mark.parametrize("attack", ["eot", "worst_case"])
def test_a_victim_without_a_gradient_gets_the_black_box_search(attack):
    result = evaluate(Rounded(), attack)
    assert set(result.summary.attack) == set(result.records.attack) == {"black_box"}
    assert f"in place of attack={attack}" in repr(result)
    # The square of eot has 0.4 of the image's 32 px.
    assert {"eot": "13 × 13 px", "worst_case": "10 × 10 px"}[attack] in repr(result)


def inverted(images):
    return 1 - images


def posterised(images):
    return (images * 2).round() / 2


def through_numpy(images):
    return torch.from_numpy(np.round(images.numpy() * 2) / 2)


def without_extremes(images):
    """It greys an image that has a saturated pixel, where a straight-through gradient finds no way back."""
    return torch.full_like(images, 0.5) if (images - 0.5).abs().max() > 0.47 else images


def noisy(images):
    return 1 - images + 0.1 * torch.randn_like(images)


class Voting(Defense):
    def wrap(self, victim, state):
        return VotingModel(self, victim, state)


class VotingModel(DefendedModel):
    def predict_at(self, image, values):
        return [torch.stack(self.victim.predict_each(1 - image.roll(n, dims=2) for n in (-1, 0, 1))).mode().values]


@pytest.mark.parametrize("attack", ["eot", "worst_case"])
@pytest.mark.parametrize("defense", [inverted, posterised, through_numpy, without_extremes, noisy, Voting()])
def test_a_defense_that_leaves_the_solution_in_place_is_broken_with_no_help(attack, defense):
    result = evaluate(Planted(0.5), attack, defense, **QUICK.get(attack, {}))
    assert value(result, "robust_accuracy", "aware") <= 1 / 6
    if defense not in (posterised, through_numpy):
        assert value(result, "robust_accuracy") >= 5 / 6


class Rivals(Defense):
    def wrap(self, victim, state):
        return RivalsModel(self, victim, state)


class RivalsModel(DefendedModel):
    def predict_at(self, image, values):
        return self.victim.predict(1 - image[None])

    def stand_ins(self, threat):
        """The first promises far lower margins, and its patches do nothing to the real defense."""
        wrong = StandIn("wrong", lambda images: self.victim(images) + torch.tensor([0.0, 30, 0]))
        return [wrong, StandIn("right", lambda images: self.victim(1 - images), contrast, colours=torch.square)]


def contrast(attacked, clean):
    return (attacked - clean).square().mean(dim=(1, 2, 3)) / 100


def test_each_stand_in_goes_on_from_its_own_patch(monkeypatch):
    resumed = Descent(2, "margin", "best", resumes=True)
    monkeypatch.setitem(VERSIONS, 1, (Descent(1, "margin", "salient"), *[resumed] * 8))
    assert value(evaluate(Planted(), "worst_case", Rivals()), "robust_accuracy", "aware") <= 1 / 3


def coin(images):
    return images if torch.rand(()) < 0.25 else torch.full_like(images, 0.5)


def test_an_attack_cannot_pick_the_lucky_draw_of_a_random_defense():
    result = evaluate(Planted(), "per_image", coin, attack__steps=10, test__images=24, data__test_fraction=0.8)
    assert 0 < value(result, "success_rate", "aware") < 0.5
    lower = min(value(result, "robust_accuracy", patch) for patch in ("trained", "aware"))
    assert value(result, "robust_accuracy", "worst") == lower


class Fixed(UniversalAttack):
    def patches(self, model, threat, targets, train, runtime):
        return [
            UniversalPatch(target, Patch(torch.full((4, 8, 8), 255, dtype=torch.uint8), "square")) for target in targets
        ]


def test_an_attack_that_ignores_the_defense_is_not_called_aware():
    result = patchsweep.evaluate(Planted(), images(), Fixed(), inverted, SETTINGS | {"target.classes": 1})
    assert "unaware" in set(result.leaderboard.attacker) and "no evidence of safety" in repr(result)


class Labels(Planted):
    def forward(self, images):
        return 10 * torch.eye(3)[super().forward(images).detach().numpy().argmax(axis=1)]


class Misleading(Planted):
    def forward(self, images):
        return super().forward(2 * images.detach() - images)


def test_scores_and_gradients_that_hide_a_weakness_are_named():
    blind = evaluate(Labels(), "black_box", attack__queries=40, test__images=2)
    assert value(blind, "converged") == 0 and "the search was blind" in repr(blind)
    assert "gradient is misleading" in repr(evaluate(Misleading(0.6), "worst_case", test__images=1))


def test_a_search_that_beats_the_gradient_goes_on_for_longer():
    # No patch wins here, so only the margins can show that the gradient misleads.
    assert value(evaluate(Misleading(1.2), "worst_case", test__images=1), "attack_passes") > 3000


def test_a_fitted_patch_is_moved_to_a_place_that_the_gradient_hides(monkeypatch):
    class Cornered(Planted):
        """A patch needs the bonus for covering one corner, and that bonus has no gradient."""

        def forward(self, images):
            covered = (images[:, :, -6:, -6:].detach() - 0.5).abs().mean(dim=(1, 2, 3))
            return super().forward(images) + torch.tensor([0.0, 40, 0]) * covered[:, None]

    rates = []
    for probes in (0, 200):
        stages = (Descent(30, "margin", "salient"), Descent(10, "margin", "best", resumes=True, probes=probes))
        monkeypatch.setitem(VERSIONS, 1, stages)
        rates.append(value(evaluate(Cornered(1.15), "worst_case"), "success_rate"))
    assert rates[0] <= 1 / 6 and rates[1] >= 5 / 6


@pytest.mark.figures
@pytest.mark.parametrize("defense", ["none", inverted])
def test_an_untargeted_translucent_patch_gets_its_report(defense, tmp_path):
    result = evaluate(Planted(), "translucent", defense, target="none", attack__steps=10, attack__obtrusiveness=0.5)
    assert 0 < value(result, "obtrusiveness") < 1 and result.save(tmp_path).exists()


def test_a_defense_that_masks_everything_passes_for_nothing():
    class Halves(Planted):
        def forward(self, images):
            return super().forward(images) + torch.tensor([0.0, 0, 100]) * (images.mean(dim=(1, 2, 3)) < 0.1)[:, None]

    result = evaluate(Halves(), "eot", torch.zeros_like, target__classes=1, attack__max_steps=20)
    assert [value(result, metric, "aware") for metric in ("success_rate", "robust_accuracy", "converged")] == [0, 0, 0]
    assert "It blinds the model" in repr(result)
