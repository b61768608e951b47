"""patchsweep.evaluate, on what users hand it."""

import copy
import os
import pickle
import signal
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_module
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_pil_image

import patchsweep
from patchsweep.attacks.bank import PatchBank
from patchsweep.errors import InputError
from tests.conftest import TINY_CLASSES

QUICK = {"attack.steps": 4, "test": "as_trained", "test.timed": 0, "target.classes": 2, "trainer.accelerator": "cpu"}


class Wrapped(nn.Module):
    def __init__(self, model, change):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, images):
        return self.change(self.model(images))


def run(model, images, defense="none", **changes):
    return patchsweep.evaluate(model, images, defense=defense, settings=QUICK | changes)


def assert_alike(first, second):
    pd.testing.assert_frame_equal(
        first.records.drop(columns="attacked_digest"), second.records.drop(columns="attacked_digest")
    )


@pytest.mark.parametrize("by_name", [True, False])
def test_python_gives_the_command_lines_figures(cli, tiny_files, tiny_model, tmp_path, by_name):
    outcome = cli("-m", "defense=none,fns", "~aware", "victim.crop_pct=0.875", "victim.interpolation=bilinear")
    settings = {
        "attack.steps": 4,
        "test.rotation": [0, 90],
        "test.scale": [0.3],
        "test.timed": 1,
        "victim.min_accuracy": 0,
    }
    settings |= {"victim": {"input_size": 48, "crop_pct": 0.875, "interpolation": "bilinear"}}
    if by_name:
        settings |= {"victim.checkpoint": tiny_files / "weights.pt", "victim.class_names": tiny_files / "classes.txt"}
    else:
        settings |= {"victim.mean": 0.5, "victim.std": 0.5, "victim.class_names": TINY_CLASSES}
    model = "test_resnet" if by_name else tiny_model[1]
    result = patchsweep.evaluate(model, tiny_files / "images", "eot", ["none", "fns"], settings)
    pd.testing.assert_frame_equal(result.summary, patchsweep.read_sweep(outcome.folder))
    assert torch.equal(result.patches[1].pixels, patchsweep.load_patch(outcome.folder / "1/patch-2.png").pixels)

    assert pickle.loads(pickle.dumps(result)).save(tmp_path / "saved").is_file()
    for name in ("summary.csv", "pooled.csv", "tradeoff.csv", "1/records.parquet"):
        assert (tmp_path / "saved" / name).read_bytes() == (outcome.folder / name).read_bytes()


def test_a_call_leaves_no_file_and_changes_neither_the_model_nor_the_callers_state(
    tiny_model, tiny_images, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    expected = run(tiny_model, tiny_images)
    before, random = copy.deepcopy(tiny_model.train().state_dict()), torch.get_rng_state()
    with initialize_config_module("patchsweep.conf", version_base="1.3"), torch.inference_mode():
        result = run(tiny_model, tiny_images)
        assert compose("config").seed == 0
    assert_alike(result, expected)
    assert tiny_model.training and all(
        weight.requires_grad and weight.grad is None for weight in tiny_model.parameters()
    )
    assert all(torch.equal(value, before[key]) for key, value in tiny_model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random) and not list(tmp_path.rglob("*.*"))
    assert "Success rate" in repr(result)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: (x * 255).round().byte(),
        lambda x: x.permute(0, 2, 3, 1).double().numpy(),
        lambda x: x.contiguous(memory_format=torch.channels_last).requires_grad_(),
        lambda x: [to_pil_image((one * 255).round().byte()) for one in x],
        TensorDataset,
    ],
)
def test_every_form_of_the_same_images_gives_the_same_records(tiny_model, tiny_images, form):
    assert_alike(run(tiny_model, form(tiny_images.clone())), run(tiny_model, tiny_images))


def test_labels_reach_the_records_by_index_and_are_checked(tiny_model, tiny_images):
    labels = tiny_model(tiny_images).argmax(dim=1)
    result = run(tiny_model, (tiny_images, labels))
    assert_alike(result, run(tiny_model, TensorDataset(tiny_images, labels)))
    assert result.records.label.tolist() == labels[result.records.image.astype(int).tolist()].tolist()
    with pytest.raises(InputError, match="clean accuracy of 0%"):
        run(tiny_model, (tiny_images, (labels + 1) % 5), **{"victim.min_accuracy": 0.5})


@pytest.mark.parametrize(
    "change", [lambda z: z.softmax(dim=1), lambda z: {"logits": z, "other": z[:, :1]}, torch.squeeze]
)
def test_probabilities_and_a_mapping_are_attacked_as_their_logits(tiny_model, tiny_images, change):
    plain, wrapped = (run(model, tiny_images) for model in (tiny_model, Wrapped(tiny_model, change)))
    assert (plain.patches[0].rgba - wrapped.patches[0].rgba).abs().max() <= 2 / 255
    pd.testing.assert_frame_equal(plain.summary, wrapped.summary)


def test_a_defense_that_works_in_place_is_the_one_that_does_not(tiny_model, tiny_images):
    result = run(tiny_model, tiny_images, ["none", lambda x: x.mul_(0.2), lambda x: x * 0.2])
    none, first, second = (rows.reset_index() for _, rows in result.records.query("patch == 'trained'").groupby("job"))
    assert list(result.summary.defense.unique()) == ["none", "lambda", "lambda 2"]
    assert first.prediction.equals(second.prediction) and not first.prediction.equals(none.prediction)
    assert first.undefended_prediction.equals(none.prediction)


def test_a_random_defense_gives_the_same_figures_in_any_batch(tiny_model, tiny_images):
    def noisy(images):
        return (images + torch.randn_like(images) + np.random.randn()).clamp(0, 1)

    assert_alike(run(tiny_model, tiny_images, noisy), run(tiny_model, tiny_images, noisy, **{"test.batch_size": 3}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: (x - 0.5) / 0.25, "Leave out Normalize"),
        (lambda x: x * 255, "Divide them by 255"),
        (lambda x: x / 255, "scale once"),
        (lambda x: x[0], r"shape \(3, 48, 48\)"),
        (lambda x: [*x[:-1], x[-1, :, :40]], "different sizes"),
        (lambda x: x[:, :, :9], "9 × 48 px"),
        (lambda x: (x, torch.zeros(3)), "40 images and 3 labels"),
        (lambda x: (x, torch.eye(40)), "not a class index"),
        (lambda x: (x, [7] * 40), "lie outside"),
        (DataLoader, r"its \.dataset"),
    ],
)
def test_bad_images_are_refused(tiny_model, tiny_images, change, words):
    with pytest.raises(InputError, match=words):
        run(tiny_model, change(tiny_images))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"defense": "jedy"}, "no defense=jedy"),
        ({"settings": {"target": 3}}, "no target=3"),
        ({"defense": lambda x: None}, "has to return its input"),
        ({"defense": lambda x: x * 255}, "before any normalisation"),
        ({"settings": {"test.imges": 3}}, "Did you mean test.images"),
        ({"settings": {"attack.loss": nn.functional.cross_entropy}}, "one value for each image"),
        ({"settings": {"attack.loss": lambda z, y: (z.argmax(dim=1) != y).float()}}, "no gradient"),
        ({"settings": {"logger.mode": "online"}}, "setting of the command line"),
    ],
)
def test_bad_arguments_are_refused(tiny_model, tiny_images, arguments, words):
    with pytest.raises(InputError, match=words):
        patchsweep.evaluate(tiny_model, tiny_images, **arguments)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (torch.sigmoid, "sigmoid"),
        (lambda z: (z, z), "tensor of logits"),
        (lambda z: (z * 1000).softmax(1), "softmax|gradient"),
    ],
)
def test_outputs_that_would_weaken_the_attack_are_refused(tiny_model, tiny_images, change, words):
    with pytest.raises(InputError, match=words):
        run(Wrapped(tiny_model, change), tiny_images)


def test_ctrl_c_in_a_fit_is_a_keyboard_interrupt_and_works_again(tiny_model, tiny_images, monkeypatch):
    monkeypatch.setattr(PatchBank, "on_after_backward", lambda _: os.kill(os.getpid(), signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run(tiny_model, tiny_images)
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def test_saving_keeps_the_users_files_and_the_page_keeps_text_as_text(tiny_model, tiny_images, tmp_path):
    result = run(tiny_model, tiny_images, **{"victim.class_names": TINY_CLASSES, "target.classes": 3})
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(InputError, match=r"summary\.csv"):
        result.save(tmp_path)
    assert (tmp_path / "summary.csv").read_text() == "mine" and "&lt;b&gt;crème" in result._repr_html_()
