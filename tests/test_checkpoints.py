"""The model that is measured is the user's, whole, or the run is refused with the cause."""

import argparse
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml
from omegaconf import OmegaConf
from PIL import Image
from timm.data import ImageNetInfo
from torchvision.transforms.functional import rgb_to_grayscale

from patchsweep.errors import InputError
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from tests.conftest import TINY_CLASSES, write_photo
from tests.test_victims import load

IMAGES = torch.rand(2, 3, 48, 48, generator=torch.Generator().manual_seed(0))
MEAN, STD = torch.tensor([0.2, 0.3, 0.4]).view(1, 3, 1, 1), torch.tensor([0.3, 0.2, 0.1]).view(1, 3, 1, 1)
HEAD = {"head.weight": torch.ones(2, 5), "head.bias": torch.ones(2)}


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def spoilt(weights):
    return weights | {"fc.bias": weights["fc.bias"] + 1}


@pytest.fixture
def weights(tiny_files):
    return torch.load(tiny_files / "weights.pt")


@pytest.fixture
def loaded(tmp_path):
    def save_and_load(content, *overrides, name="test_resnet"):
        torch.save(content, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.pt")
        return load(f"victim.name={name}", f"victim.checkpoint={path}", "victim.input_size=48", *overrides)

    return save_and_load


SAME_MODEL = {
    "under net": lambda w: {"net": under("module.", w), "acc": 90.0},
    "compiled": lambda w: {"model": under("_orig_mod.", w), "top1": torch.tensor(0.9)},
    "numpy": lambda w: {"state_dict": w, "best": np.float64(0.9), "curve": np.arange(3, dtype="float32")},
    "arguments": lambda w: {"model": w, "args": argparse.Namespace(data=Path("x"))},
    "hydra": lambda w: {"state_dict": w, "hyper_parameters": OmegaConf.create({"a": {"b": [1, 2.0]}})},
    "optimiser": lambda w: {"model": w, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
    "class weights": lambda w: {"state_dict": under("model.", w) | {"criterion.weight": torch.ones(5)}},
    "timm's average": lambda w: {"state_dict": spoilt(w), "state_dict_ema": w},
    "torchvision's average": lambda w: {
        "model": spoilt(w),
        "model_ema": under("module.", w) | {"n_averaged": torch.tensor(3)},
    },
    "average inside": lambda w: {"state_dict": under("model.", spoilt(w)) | under("ema.module.", w)},
}


@pytest.mark.parametrize("form", SAME_MODEL)
def test_ordinary_checkpoints_give_the_same_victim(form, weights, loaded):
    assert loaded(SAME_MODEL[form](weights)).fingerprint == loaded(weights).fingerprint


def test_the_terminal_says_what_of_a_checkpoint_is_used(cli, weights, tmp_path):
    torch.save({"model": weights, "ema": weights, "criterion": {"weight": torch.ones(5)}}, tmp_path / "own.pt")
    told = cli("victim.checkpoint=own.pt", "test=as_trained").err
    assert "averaged weights are used: ema" in told and "not loaded: criterion.weight" in told


def test_a_key_chooses_among_several_networks(weights, loaded):
    averaged, rivals = SAME_MODEL["timm's average"](weights), {"teacher": weights, "student": spoilt(weights)}
    raw = loaded(spoilt(weights)).fingerprint
    assert loaded(averaged, "victim.checkpoint_key=state_dict").fingerprint == raw
    assert loaded(rivals, "victim.checkpoint_key=student").fingerprint == raw
    for key, words in (("null", "several: teacher, student"), ("pupil", "It has teacher, student")):
        with pytest.raises(InputError, match=words):
            loaded(rivals, f"victim.checkpoint_key={key}")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w: {"normalize.mean": MEAN, "normalize.std": STD} | under("model.", w),
        lambda w: {"state_dict": {"0.mean": MEAN.flatten(), "0.std": STD.flatten()} | under("1.", w)},
        lambda w: {"pixel_mean": 255 * MEAN, "pixel_std": 255 * STD} | w,
        lambda w: {"mu": MEAN, "sigma": STD} | w,
        lambda w: {"model": w, "args": argparse.Namespace(mean=[0.2, 0.3, 0.4], std=[0.3, 0.2, 0.1])},
        lambda w: {"scaler.mean": MEAN, "scaler.std": STD} | under("model.", w),
        lambda w: {"state_dict": w, "hyper_parameters": {"mean": [0.2, 0.3, 0.4], "std": (0.3, 0.2, 0.1)}},
        lambda w: {"model": w, "mean": [0.2, 0.3, 0.4], "std": [0.3, 0.2, 0.1]},
    ],
)
def test_a_stored_normalisation_is_applied(wrap, weights, loaded):
    model = timm.create_model("test_resnet", num_classes=5).eval()
    model.load_state_dict(weights)
    for overrides in ([], ["victim.mean=0", "victim.std=1"]):
        found = loaded(wrap(weights), *overrides).outputs(IMAGES)
        torch.testing.assert_close(found, model((IMAGES - MEAN) / STD), atol=1e-3, rtol=1e-4)
    with pytest.raises(InputError, match="stores the mean"):
        loaded(wrap(weights), "victim.mean=0.5")


@pytest.mark.parametrize(
    ("wrap", "named"),
    [
        (lambda w: {"state_dict": under("backbone.", w) | HEAD}, "state_dict.head.weight"),
        (lambda w: {"model": w, "score": {"weight": torch.ones(2, 5)}}, "score.weight"),
        (lambda w: under("model.", w) | {"temperature": torch.tensor(2.0)}, "temperature"),
        (lambda w: under("model.", w) | {"normalize.mean": MEAN}, "normalize.mean"),
        (lambda w: {"model": w, "ema": {"shadow_params": [torch.ones(3)]}}, "shadow_params"),
        (lambda w: under("net.", w) | {"arcface_loss.weight": torch.ones(2, 5)}, "arcface_loss.weight"),
        (lambda w: {"model": w, "ema": {k: v for k, v in w.items() if "running" not in k}}, "checkpoint_key"),
        (lambda w: w | HEAD, "extra: head.weight"),
        (lambda w: {key.replace("fc.", "fc.1."): value for key, value in w.items()}, "fc.1.weight"),
        (lambda w: timm.create_model("test_resnet", in_chans=4).state_dict(), "4 channels"),
        (lambda w: timm.create_model("test_resnet"), "more than tensors and plain values: .*timm"),
    ],
)
def test_no_tensor_is_dropped_unseen(wrap, named, weights, loaded):
    with pytest.raises(InputError, match=named) as refusal:
        loaded(wrap(weights))
    assert "victim.name" not in str(refusal.value)


def test_a_transformer_for_another_image_size_loads_at_that_size_alone(loaded):
    model = timm.create_model("test_vit", img_size=48, num_classes=3).eval()
    found = loaded(model.state_dict(), name="test_vit").outputs(IMAGES)
    torch.testing.assert_close(found, model(2 * IMAGES - 1), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match=r"pos_embed.*victim.input_size"):
        loaded(model.state_dict(), "victim.input_size=64", name="test_vit")


@pytest.mark.parametrize("settings", [{"img_size": 48}, {"input_size": [3, 48, 48]}])
def test_a_recorded_image_size_and_recorded_classes_are_used(loaded, settings):
    weights = timm.create_model("test_vit", img_size=48, num_classes=2).state_dict()
    content = {"state_dict": weights, "hyper_parameters": settings | {"class_names": ["cat", "frog"]}}
    victim = loaded(content, "victim.input_size=null", name="test_vit")
    assert (victim.image_size, victim.classes.names) == ((48, 48), ["cat", "frog"])


def test_a_model_of_one_channel_sees_the_image_in_grey(loaded):
    model = timm.create_model("test_resnet", in_chans=1, num_classes=3).eval()
    found = loaded(model.state_dict(), "victim.mean=0.3", "victim.std=[0.2]").outputs(IMAGES)
    torch.testing.assert_close(found, model((rgb_to_grayscale(IMAGES) - 0.3) / 0.2), atol=1e-3, rtol=0)


def test_a_layout_that_timm_converts_loads_whole(loaded):
    weights = timm.create_model("test_convnext", num_classes=3).state_dict()
    renames = [
        (r"stages\.(\d)\.downsample", r"downsample_layers.\1"),
        (r"^stem", "downsample_layers.0"),
        *[(r"\.blocks", ""), ("conv_dw", "dwconv"), (r"mlp\.fc", "pwconv"), (r"head\.norm", "norm"), (r"\.fc", "")],
    ]
    original = weights
    for pattern, replacement in renames:
        original = {re.sub(pattern, replacement, key): value for key, value in original.items()}
    assert not set(original) & set(weights)
    converted, plain = (loaded(content, name="test_convnext") for content in ({"model": original}, weights))
    assert converted.fingerprint == plain.fingerprint


def test_files_that_are_no_checkpoint_get_their_own_cause(tmp_path, weights):
    (tmp_path / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    torch.save(weights, tmp_path / "cut.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "cut.pt").read_bytes()[:5000])
    torch.save(weights, tmp_path / "script.pt")
    with zipfile.ZipFile(tmp_path / "script.pt", "a") as archive:  # PyTorch knows a TorchScript file by this entry.
        archive.writestr("script/constants.pkl", b"")
    for name, words in {"lfs": "git lfs pull", "cut": "damaged", "script": "TorchScript"}.items():
        with pytest.raises(InputError, match=words):
            load(f"victim.checkpoint={tmp_path}/{name}.pt")


def test_recorded_classes_are_used_and_another_order_is_refused(weights, loaded, tmp_path):
    content = {"model": weights, "class_to_idx": {name: i for i, name in enumerate(["0", "1", "10", "2", "3"])}}
    assert loaded(content).classes.index("2") == 3
    (tmp_path / "names.txt").write_text("0\n1\n2\n3\n10\n")
    with pytest.raises(InputError, match="2, 3, 10 in another order"):
        loaded(content, f"victim.class_names={tmp_path}/names.txt")
    (tmp_path / "sorted.txt").write_text("\n".join(sorted(ImageNetInfo().label_descriptions())))
    with pytest.raises(InputError, match="another order"):
        load(f"victim.class_names={tmp_path}/sorted.txt")


IDS, NAMES = ImageNetInfo().label_names(), ImageNetInfo().label_descriptions()
FIRST = [name.split(",")[0] for name in NAMES]
IMAGENET_LISTS = {
    "synsets.txt": "".join(f"{wnid} {name}\n" for wnid, name in zip(IDS, NAMES, strict=True)),
    "tabs.txt": "".join(f"{wnid}\t{name}\r\n" for wnid, name in zip(IDS, FIRST, strict=True)),
    "ids.txt": "\n".join(IDS),
    "plain.txt": "\n".join(FIRST),
    "numbered.txt": "".join(f"{index}: {name}\n" for index, name in enumerate(NAMES)),
    "dictionary.txt": repr(dict(enumerate(NAMES))),
    "keras.json": json.dumps({i: [IDS[i], FIRST[i].replace(" ", "_")] for i in range(1000)}, sort_keys=False),
    "list.json": json.dumps(FIRST, indent="\t"),
    "config.json": json.dumps({"model_type": "vit", "id2label": dict(enumerate(NAMES))}),
    "to_index.json": json.dumps({wnid: index for index, wnid in reversed(list(enumerate(IDS)))}),
    "data.yaml": yaml.dump({"nc": 1000, "names": dict(enumerate(FIRST))}),
}


@pytest.mark.parametrize("name", IMAGENET_LISTS)
def test_ids_names_and_indices_work_with_any_list_of_imagenets_classes(name, tmp_path):
    (tmp_path / name).write_text(IMAGENET_LISTS[name], encoding="utf-16" if name == "tabs.txt" else "utf-8")
    classes = Classes.from_file(tmp_path / name, 1000).with_wordnet_ids()
    assert [classes.index(query) for query in ("toaster", "n04442312", 859, "great_white_shark")] == [859] * 3 + [2]
    assert [classes.index(wnid) for wnid in IDS] == list(range(1000)) and classes.names[859] == "toaster"


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [
        ("person\n\ncar\n", 3, ["person", "class 1", "car"]),
        ("person\n\ncar\n", 2, ["person", "car"]),
        ('{"0": "person", "2": "car"}', 3, ["person", "class 1", "car"]),
        ("0 person\n1 car\n", 2, ["person", "car"]),
        ("001.Albatross\n002.Auklet\n", 2, ["001.Albatross", "002.Auklet"]),
        ('{"1": 0, "10": 1, "2": 2}', 3, ["1", "10", "2"]),
        ('{"0": "1", "1": "10", "2": "2"}', 3, ["1", "10", "2"]),
        ("20 km/h\n30 km/h\n", 2, ["20 km/h", "30 km/h"]),
        ("[no, 007]", 2, ["no", "007"]),
    ],
)
def test_gaps_and_numbers_do_not_shift_the_classes(text, count, expected, tmp_path):
    (tmp_path / "own.names").write_text(text)
    assert Classes.from_file(tmp_path / "own.names", count).names == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a\nb\nc", "3 names"),
        (b"a\ncaf\xe9", "line 2.*UTF-8"),
        (b'["a",\n"b"', "line"),
        (b'{"0": "a", "7": "b"}', "beyond"),
    ],
)
def test_an_unusable_class_list_is_refused_with_its_cause(content, words, tmp_path):
    (tmp_path / "own.names").write_bytes(content)
    with pytest.raises(InputError, match=words):
        Classes.from_file(tmp_path / "own.names", 2)


@pytest.fixture
def predicted(tiny_overrides, tmp_path):
    """Class folders whose labels are the tiny victim's own predictions."""
    victim = load(*tiny_overrides)
    for seed in range(120):
        path = write_photo(tmp_path / "flat" / f"{seed}.png", seed)
        with Image.open(path) as photo:
            label = int(victim.predict(torch.tensor(victim.preprocessing(photo))[None] / 255))
        (tmp_path / "predicted" / str(label)).mkdir(parents=True, exist_ok=True)
        path.rename(tmp_path / "predicted" / str(label) / path.name)
    return ["data.root=predicted", "~victim.min_accuracy", "test=as_trained"]


def test_a_victim_that_fails_on_clean_images_is_refused_before_any_fit(cli, predicted, tmp_path):
    renamed = tmp_path / "shifted"
    renamed.mkdir()
    for folder in (tmp_path / "predicted").iterdir():
        (renamed / str((int(folder.name) + 1) % len(TINY_CLASSES))).symlink_to(folder)
    for attack in ("attack=eot", "attack=per_image"):
        shifted = cli("data.root=shifted", *predicted[1:], attack)
        assert shifted.code == 2 and "clean accuracy of 0% on 50 images" in shifted.err and "order" in shifted.err
    assert not (tmp_path / "outputs/store/patches").exists()
    assert cli(*predicted).code == 0
    assert "under the limit of 90%" in cli("victim.min_accuracy=0.9").err


def test_a_wrong_normalisation_is_refused_with_the_right_one(cli, predicted):
    outcome = cli(*predicted, "victim.mean=[0.485,0.456,0.406]", "victim.std=[0.229,0.224,0.225]")
    assert outcome.code == 2 and "100% with victim.mean=[0.5,0.5,0.5] victim.std=[0.5,0.5,0.5]" in outcome.err


@pytest.mark.parametrize("attack", ["attack=eot", "attack=translucent", "attack=adaptive"])
def test_a_victim_that_rounds_its_input_gets_no_targeted_success_rate(cli, monkeypatch, attack, tiny_files, tmp_path):
    normalised = Classifier.normalised
    monkeypatch.setattr(Classifier, "normalised", lambda self, images: normalised(self, (images * 255).round() / 255))
    (tmp_path / "rounding.pt").write_bytes((tiny_files / "weights.pt").read_bytes())
    outcome = cli(attack, "victim.checkpoint=rounding.pt", "target=toaster")
    assert outcome.code == 2 and "no gradient" in outcome.err


@pytest.mark.parametrize("attack", ["attack=eot", "attack=per_image"])
def test_a_gradient_that_vanishes_only_on_the_real_images_fails_the_job(cli, monkeypatch, attack, job):
    assert job().victim.has_gradient
    normalised = Classifier.normalised
    monkeypatch.setattr(Classifier, "normalised", lambda self, images: normalised(self, (images * 255).round() / 255))
    outcome = cli(attack, "data.labels=false")
    assert outcome.code == 1 and "gradient" in outcome.out and not list(outcome.folder.glob("records.*"))
