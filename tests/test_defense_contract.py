"""What must hold for every shipped defense, on each kind of victim that it suits."""

import sys
from importlib.resources import files

import pandas as pd
import pytest
import timm
import torch

import patchsweep
from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.data.example import load_batch
from patchsweep.defenses.pad.segmenter import load_sam
from patchsweep.errors import InputError
from patchsweep.runtime.quiet import quieten_libraries
from patchsweep.victims.base import weights_digest
from patchsweep.victims.prepare import tensors_of
from tests import textures
from tests.conftest import composed, quick_defense

OPTIONS = sorted(path.name.removesuffix(".yaml") for path in (files("patchsweep.conf") / "defense").iterdir())
UNSUITED = {("objectseeker", "classifier"), ("patchcleanser", "detector")}
# These only set a number of Saliuitl's, or stand for another defense.
SIZES = {"none", "saved", "function", "saliuitl_4", "saliuitl_10", "saliuitl_50", "saliuitl_fixed"}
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
def test_a_defense_keeps_the_contract(checked, option, kind, tmp_path):
    job = checked(option, kind)
    defense, victim, images = job.defense, job.victim, speckled(job)
    weights, plain, given = weights_digest(victim.model), victim.predict(images), images.clone()
    model, values = job.fit_defense(), defense.candidates
    assert len(values) > 1
    together = model.run(images, all_values=True).by_value
    for value, predictions in list(zip(values, together, strict=True))[::-4]:
        output = model.at(value)(images)
        assert same(output.prediction, plain) and same(output.recovered, predictions)
        assert same([model.at(value).predict(image[None])[0] for image in images], predictions)
    assert model.value == values[0] and model.at(values[-1]).fingerprint != model.fingerprint

    model.at(values[-1]).save(tmp_path / "saved.safetensors")
    assert same(patchsweep.load_defense(tmp_path / "saved.safetensors")(images).recovered, together[-1])
    assert str(tmp_path.parent).encode() not in (tmp_path / "saved.safetensors").read_bytes()

    tracked = images.clone().requires_grad_()
    assert torch.autograd.grad(tensors_of(model.differentiable(tracked))[-1].sum(), tracked)[0].any()
    assert torch.equal(images, given) and same(victim.predict(images), plain)
    assert weights_digest(victim.model) == weights and model.describe()["summary"]


@pytest.mark.parametrize(("option", "kind"), [case for case in CASES if case[0][-2:] not in ("_e", "_g", "50")])
def test_each_stand_in_gives_an_attack_a_gradient_that_lowers_its_penalty(checked, option, kind):
    job = checked(option, kind)
    model, attacked = job.fit_defense(), speckled(job)[1:]
    clean = load_batch(job.splits.test[1:3], job.victim.preprocessing)
    # The last value is the strictest for some defenses, and the first for others.
    for stand_in in (
        one for value in model.values[:: len(model.values) - 1] for one in model.at(value).stand_ins(job.threat)
    ):
        tracked = attacked.clone().requires_grad_()
        assert torch.autograd.grad(tensors_of(stand_in.differentiable(tracked))[-1].sum(), tracked)[0].any()
        if stand_in.penalty and (penalty := stand_in.penalty(tracked, clean).sum()) > 0 and option != "saliuitl":
            slope = torch.autograd.grad(penalty, tracked)[0] * (attacked != clean)
            assert stand_in.penalty(attacked - 0.01 * slope / slope.abs().max(), clean).sum() < penalty


@pytest.fixture(scope="module")
def recovery(tmp_path_factory):
    """Gives a defense's recovery rate minus its lost prediction rate, on a victim that any noisy patch fools."""
    folder = tmp_path_factory.mktemp("textures")
    textures.write_noise(folder / "noise.png")
    settings = {
        "attack.path": folder / "noise.png",
        "target.classes": 2,
        "store": folder / "store",
        **textures.SETTINGS,
    }

    def gain(defense, changes):
        result = patchsweep.evaluate(textures.Network(), textures.images(), "file", defense, settings | changes)
        rates = result.summary.query("patch == 'trained'").set_index("metric")
        assert rates.n["recovery_rate"] >= 6
        return rates.value["recovery_rate"] - rates.value["lost_prediction_rate"]

    return gain


# Segment Anything with random weights finds no patch, and ObjectSeeker's case is in test_certifiable_defenses.py.
@pytest.mark.parametrize("option", [option for option, kind in CASES if kind == "classifier" and option != "pad"])
def test_a_defense_undoes_a_glaring_patch(recovery, option):
    assert recovery(option, textures.QUICK.get(option, {})) >= 0.5


@pytest.mark.command
@pytest.mark.parametrize("option", ["nutnet", "jedi", "themis"])
def test_an_attacker_who_knows_a_defense_gets_past_it(option):
    settings = textures.SETTINGS | textures.QUICK.get(option, {}) | {"attack.size": 24, "test.images": 4}
    result = patchsweep.evaluate(textures.Network(), textures.images(), "worst_case", option, settings)
    assert result.leaderboard.set_index("defense").robust_accuracy[option] <= 0.25


def test_the_identity_fails_that_test(recovery):
    assert recovery(lambda images: images, {}) == 0


@pytest.mark.parametrize("option", ["nutnet", "patchcleanser"])
def test_a_runs_saved_defense_gives_its_records_again_and_scans(cli, tiny_files, option):
    first = cli(*quick_defense(option, "classifier"), "test.images=3")
    saved = ["defense=saved", f"defense.path={first.folder}/defense.safetensors"]
    again = cli(*saved, "test.images=3", "store=other", folder="again")
    columns = ["prediction", "clean_defended_prediction", "certified"]
    pd.testing.assert_frame_equal(*(pd.read_parquet(o.folder / "records.parquet")[columns] for o in (first, again)))
    scanned = cli("task=scan", *saved, f"data.test_root={tiny_files}/images/cat", folder="scan")
    assert pd.read_csv(scanned.folder / "scan.csv").recovered.count() == 20
    assert "victim.mean" in cli(*saved, "victim.mean=0.1", folder="wrong").err


def test_a_saved_function_is_never_imported_from_the_file(tiny_model, tiny_images, tmp_path):
    model = patchsweep.fit_defense(tiny_model, tiny_images, defense=torch.sqrt, store=tmp_path)
    model.save(path := tmp_path / "mine.safetensors")
    with pytest.raises(InputError, match="your own defense"):
        patchsweep.load_defense(path, tiny_model)
    with pytest.raises(InputError, match="another defense"):
        patchsweep.load_defense(path, tiny_model, torch.square)
    loaded = patchsweep.load_defense(path, tiny_model, torch.sqrt)
    assert torch.equal(loaded(tiny_images).recovered, tiny_model(tiny_images.sqrt()).argmax(dim=1))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", ["[16,16]", "[17,40]", "[52,20]"])
@pytest.mark.parametrize("option", [option for option, kind in CASES if kind == "classifier" and option != "saliuitl"])
def test_flat_tiny_and_oblong_images_get_a_prediction(checked, option, size):
    layer = ["defense.layer=conv1.0"] * option.startswith("themis")
    job = checked(option, "classifier", f"victim.input_size={size}", *layer)
    shape = (3, *job.victim.image_size)
    images = torch.stack([torch.zeros(shape), torch.full(shape, 0.5), torch.ones(shape), torch.rand(shape)])
    # The victim raises on any output that is not finite.
    output = job.fit_defense().run(images, all_values=True)
    assert all(((predictions >= 0) & (predictions < 5)).all() for predictions in output.by_value)


@pytest.mark.parametrize("option", [option for option, kind in CASES if kind == "detector"])
def test_an_image_with_nothing_in_it_gets_no_box(checked, option):
    job = checked(option, "detector")
    output = job.fit_defense()(torch.zeros(1, 3, 96, 96))
    assert output.recovered[0].shape == (0, 6)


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


def test_fns_alone_refuses_a_transformer(program, tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pt")
    outcome = program(
        "-m", "victim.name=test_vit", f"victim.checkpoint={tmp_path}/vit.pt", "defense=fns,themis,saliuitl"
    )
    assert outcome.code == 2 and "defense.layers=" in outcome.err and "themis" not in outcome.err


def test_pad_names_its_extra(cli, monkeypatch):
    load_sam.cache_clear()
    monkeypatch.setitem(sys.modules, "transformers", None)
    outcome = cli("-m", "defense=jedi,pad")
    assert outcome.code == 2 and "pip install '.[pad]'" in outcome.err
