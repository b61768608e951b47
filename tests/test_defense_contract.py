"""What must hold for every shipped defense, on each kind of victim that it suits."""

import sys
from dataclasses import replace
from importlib.resources import files

import pytest
import timm
import torch

from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.data.example import load_batch
from patchsweep.defenses import dialled
from patchsweep.defenses.pad.segmenter import load_sam
from patchsweep.runtime.quiet import quieten_libraries
from patchsweep.victims.base import weights_digest
from tests.conftest import composed, quick_defense

OPTIONS = sorted(path.name.removesuffix(".yaml") for path in (files("patchsweep.conf") / "defense").iterdir())
UNSUITED = {("objectseeker", "classifier"), ("patchcleanser", "detector")}
# These only set a number of Saliuitl's, and each would fit a detector.
SIZES = {"none", "saliuitl_4", "saliuitl_10", "saliuitl_50", "saliuitl_fixed"}
CASES = [
    (option, kind)
    for option in OPTIONS
    for kind in ("classifier", "detector")
    if option not in SIZES and (option, kind) not in UNSUITED
]


@pytest.fixture(scope="module")
def checked(tiny_overrides, colour_overrides, tiny_sam, tmp_path_factory):
    quieten_libraries()
    store = f"store={tmp_path_factory.mktemp('store')}"

    def build(option, kind, *changes):
        victim = colour_overrides if kind == "detector" else tiny_overrides
        return checked_evaluation(composed(*victim, store, *quick_defense(option, kind, tiny_sam), *changes))

    return build


def same(first, second):
    pairs = list(zip(first, second, strict=True))
    return all(a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, atol=1e-3) for a, b in pairs)


def speckled(job):
    images = load_batch(job.splits.test[:3], job.victim.preprocessing)
    images[1:, :, 18:34, 20:36] = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).round()
    return images


@pytest.mark.parametrize(("option", "kind"), CASES)
def test_a_defense_keeps_the_contract(checked, option, kind):
    job = checked(option, kind)
    defense, victim, images = job.defense, job.victim, speckled(job)
    weights, plain, given = weights_digest(victim.model), victim.predict(images), images.clone()
    defended, values = defense.defended(job.bench), defense.candidates
    assert len(values) > 1

    together = defended.answers(images, values)
    for value, answers in list(zip(values, together, strict=True))[::-2]:
        defended.turn(value)
        verdict = defended(images, recover_all=True)
        assert same(verdict.prediction, plain) and same(verdict.recovered, answers)
        assert same([defended.defend(image[None])[0] for image in images], answers)

    dialled._known.cache_clear()
    assert all(map(same, defense.defended(job.bench).predict_batch(images, values), together))
    assert torch.equal(images, given) and same(victim.predict(images), plain)
    assert weights_digest(victim.model) == weights and defended.describe()["summary"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", ["[16,16]", "[17,40]", "[52,20]"])
@pytest.mark.parametrize("option", [option for option, kind in CASES if kind == "classifier" and option != "saliuitl"])
def test_flat_tiny_and_oblong_images_get_an_answer(checked, option, size):
    layer = ["defense.layer=conv1.0"] * option.startswith("themis")
    job = checked(option, "classifier", f"victim.input_size={size}", *layer)
    shape = (3, *job.victim.image_size)
    images = torch.stack([torch.zeros(shape), torch.full(shape, 0.5), torch.ones(shape), torch.rand(shape)])
    # The victim raises on any output that is not finite.
    verdict = job.fit_defense()(images, recover_all=True)
    assert all(((answers >= 0) & (answers < 5)).all() for answers in verdict.by_dial)


@pytest.mark.parametrize("option", [option for option, kind in CASES if kind == "detector"])
def test_an_image_with_nothing_in_it_gets_no_box(checked, option):
    job = checked(option, "detector")
    verdict = job.fit_defense()(torch.zeros(1, 3, 96, 96), recover_all=True)
    assert verdict.recovered[0].shape == (0, 6)


def test_remembered_answers_are_not_given_to_other_settings(checked):
    def passes(job, **changes):
        bench, counted = replace(job.bench, **changes), []
        defended = job.defense.defended(bench)
        with bench.victim.register_forward_hook(lambda *_: counted.append(1)):
            defended.answers(speckled(job), [2])
        return len(counted)

    dialled._known.cache_clear()
    job = checked("patchcleanser", "classifier")
    assert passes(job) > 0 and passes(job) == 0 and passes(job, patch_bound=5) > 0
    assert passes(checked("patchcleanser", "classifier", "victim.mean=[0.1,0.1,0.1]")) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "defense=jedi,objectseeker"], "certifiable one is patchcleanser"),
        (["defense=themis", "defense.layer=fc"], "no (N, C, H, W)"),
        (["defense=fns", "defense.layers=[layer9]"], "defense.layers=layer9 is not a layer"),
        (["defense=patchcleanser", "defense.patch_size=48"], "Lower defense.patch_size"),
        (["defense=themis", "defense.patch_size=500"], "exceeds the image's side"),
        (["defense=themis", "defense.beta=[]"], "defense.beta"),
        (["defense=nutnet", "defense.block=16"], "13, 26 or 52"),
        (["defense=jedi", "data.validation_fraction=0"], "defense.tolerance=1.5"),
    ],
)
def test_a_defense_that_cannot_run_is_refused_before_any_job(cli, arguments, message):
    outcome = cli(*arguments)
    assert outcome.code == 2 and message in outcome.err and not outcome.folder.exists()


def test_patchcleanser_is_refused_on_a_detector(detect):
    outcome = detect("-m", "defense=jedi,patchcleanser")
    assert outcome.code == 2 and "objectseeker" in outcome.err


@pytest.mark.parametrize(("option", "fix"), [("fns", "defense.layers="), ("themis", "defense.layer")])
def test_a_transformer_is_refused_by_the_defenses_that_need_convolutions(program, tmp_path, option, fix):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pt")
    outcome = program("victim.name=test_vit", f"victim.checkpoint={tmp_path}/vit.pt", f"defense={option}")
    assert outcome.code == 2 and fix in outcome.err


def test_pad_names_its_extra(cli, monkeypatch):
    load_sam.cache_clear()
    monkeypatch.setitem(sys.modules, "transformers", None)
    outcome = cli("-m", "defense=jedi,pad")
    assert outcome.code == 2 and "pip install '.[pad]'" in outcome.err
