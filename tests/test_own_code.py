"""Users' own attacks, defenses and models, in the forms that could give a plausible wrong figure."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import pytest
import torch
from torch import nn

import patchsweep
from patchsweep import Candidates, EotAttack, InputDefense
from patchsweep.attacks.base import Attack, AttackResult, Perturbation
from patchsweep.defenses.base import Defense, DefenseState
from patchsweep.defenses.masking import MaskingModel
from patchsweep.errors import InputError
from patchsweep.runtime.fingerprints import code_fingerprint
from patchsweep.victims.prepare import gradient_of, prepare

QUICK = {"test": "as_trained", "test.timed": 0, "trainer.accelerator": "cpu", "aware": False}


@pytest.fixture
def records(tiny_model, tiny_images, tmp_path):
    def run(attack=None, defense="none", **changes):
        settings = QUICK | {"store": tmp_path / "store"} | changes
        return patchsweep.evaluate(tiny_model, tiny_images, attack or EotAttack(steps=2), defense, settings).records

    return run


class Square(Attack):
    side: int

    def run(self, model, threat, targets, splits, runtime):
        def apply(_examples, images, *_):
            images[..., : self.side, : self.side] = 1
            return images, None

        return AttackResult([Perturbation("trained", None, {}, {e: e.name for e in splits.test}, apply)])


def test_two_attacks_with_one_recipe_get_results_of_their_own(records):
    rows = records([Square(side=0), Square(side=48)])
    untouched, white = (own for _, own in rows.groupby("job"))
    assert not untouched.success.any() and white.prediction.nunique() == 1 and white.success.any()


def test_colours_are_tried_at_the_patchs_size_and_need_a_gradient(records):
    class Masked(EotAttack):
        def colours(self, parameters):
            return parameters * torch.eye(8)

    class Rounded(EotAttack):
        def colours(self, parameters):
            return (parameters * 4).round() / 4

    assert set(records(Masked(size=8, steps=2)).patch) == {"trained", "grey", "noise"}
    with pytest.raises(InputError, match="`colours` has no gradient"):
        records(Rounded())


def test_a_models_own_backward_survives_its_preparation():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda _, values: values.round())
        backward = staticmethod(lambda _, gradient: gradient)

    class Quantised(nn.Sequential):
        def forward(self, images):
            return super().forward(StraightThrough.apply(images) + images / 100)

    torch.manual_seed(0)
    model, images = Quantised(nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Flatten()).eval(), torch.rand(1, 3, 8, 8)
    prepared = prepare(model, (3, 8, 8), lambda outputs: outputs)
    torch.testing.assert_close(gradient_of(prepared, images), gradient_of(model, images))


class Dimmed(InputDefense):
    network: Any = None
    _gain: float = 1.0

    def transform(self, images, value):
        return (self.network(images) if self.network else images) * self._gain


def test_private_attributes_and_networks_are_part_of_a_defense(records):
    dark = Dimmed()
    dark._gain = 0.0
    rows = records(defense=[Dimmed(), dark, Dimmed(network=nn.Threshold(2, 0))])
    plain, first, second = (own.prediction.tolist() for _, own in rows.groupby("job"))
    assert len(set(plain)) > 1 and len(set(first)) == 1 and first == second


def test_a_masking_defense_may_work_in_place(records, tiny_model, tiny_images, tmp_path):
    class Model(MaskingModel):
        def masks(self, image, values):
            return [image.mean(dim=0) > value for value in values]

        def filled(self, image, mask):
            return image.masked_fill_(mask, 0) if self.defense.in_place else image.masked_fill(mask, 0)

    class Masking(Defense):
        hyperparameter = "level"
        level: Candidates[float] = (0.5, 0.1, 0.9)
        in_place: bool

        def wrap(self, victim, state):
            return Model(self, victim, state)

    rows = records(defense=[Masking(in_place=False), Masking(in_place=True)])
    first, second = (own.drop(columns=["job", "defense"]).reset_index(drop=True) for _, own in rows.groupby("job"))
    assert first.astype(str).equals(second.astype(str))
    model = patchsweep.fit_defense(tiny_model, tiny_images, defense=Masking(in_place=True), store=tmp_path)
    assert torch.equal(model(given := tiny_images.clone()).prediction, tiny_model(tiny_images).argmax(dim=1))
    assert torch.equal(given, tiny_images)


def test_a_fitted_defense_is_not_tested_on_its_training_images(records, tiny_model, tiny_images, tmp_path):
    class Learning(Dimmed):
        is_fitted = property(lambda _: True)

        def learn(self, victim, threat, splits, runtime):
            return DefenseState(facts={"names": [example.name for example in splits.train]})

    model = patchsweep.fit_defense(tiny_model, tiny_images[:20], defense=Learning(), store=tmp_path)
    assert set(model.state.facts["names"]) & set(records(seed=1).image)
    assert not set(model.state.facts["names"]) & set(records(defense=model, seed=1).image)


def test_a_saved_defense_refuses_a_namesake(tiny_model, tiny_images, tmp_path):
    model = patchsweep.fit_defense(tiny_model, tiny_images, defense=partial(torch.clamp, max=0.9), store=tmp_path)
    model.save(path := tmp_path / "mine.safetensors")
    with pytest.raises(InputError, match="gave other images"):
        patchsweep.load_defense(path, tiny_model, partial(torch.clamp, max=0.5))


def test_a_networks_weights_are_saved_with_its_defense_and_no_other_file_is_replaced(tiny_model, tiny_images, tmp_path):
    model = patchsweep.fit_defense(tiny_model, tiny_images, defense=nn.PReLU(init=0.1), store=tmp_path)
    model.save(path := tmp_path / "new/mine.safetensors")
    assert patchsweep.load_defense(path, tiny_model, nn.PReLU()).defense.function.weight.item() == pytest.approx(0.1)
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not replaced"):
        model.save(notes)
    assert notes.read_text() == "mine"


def test_a_defense_that_normalises_or_has_words_for_a_hyperparameter_is_refused(records):
    class Resized(Dimmed):
        hyperparameter = "mode"
        mode: Candidates[str] = ("bilinear", "nearest")

    with pytest.raises(InputError, match="before any normalisation"):
        records(defense=lambda images: (images - 0.5) / 0.5)
    with pytest.raises(InputError, match="field of numbers"):
        records(defense=Resized)


def test_a_module_of_settings_is_part_of_the_code_that_hands_it_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_settings", settings := ModuleType("my_settings"))
    digests = set()
    for settings.LIMIT in (1, 2, 2):
        digests.add(code_fingerprint(lambda images: (lambda own: images * vars(own)["LIMIT"])(settings)))
    assert len(digests) == 2


def test_unscreened_testing_does_not_take_the_screened_results(job):
    assert job().undefended.fit_fingerprint != job("test.screen=false").undefended.fit_fingerprint
