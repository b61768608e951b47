import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torchvision.datasets import CIFAR10

from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.data.example import load_batch
from tests.conftest import composed

COLOURS = {"10": (200, 40, 40), "9": (40, 200, 40), "blue sky": (40, 40, 200)}
TUNE = ["task=finetune", "data.root=colours", "victim.input_size=32", "data.validation_fraction=0.2"]


@pytest.fixture
def colours(tmp_path):
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (tmp_path / "colours" / name).mkdir(parents=True)
        for number in range(16):
            pixels = random.normal(colour, 25, (20, 20, 3)).clip(0, 255).astype("uint8")
            Image.fromarray(pixels).save(tmp_path / "colours" / name / f"{number}.png")


def attack_on(checkpoint, *overrides):
    victim = ["victim.name=test_resnet", f"victim.checkpoint={checkpoint}"]
    data = ["data=folder", "data.root=colours", "data.validation_fraction=0.2"]
    return checked_evaluation(composed(*victim, *data, "attack=per_image", *overrides))


@pytest.mark.parametrize("mode", ["head", "full"])
def test_a_tuned_victim_brings_its_classes_and_size_and_is_its_best_epoch(cli, colours, tiny_files, mode):
    outcome = cli(*TUNE, f"finetune.mode={mode}", "finetune.epochs=3", "finetune.learning_rate=0.001")
    assert outcome.code == 0 and re.search(r"14 test images.*: 100%", outcome.out)
    before, after = torch.load(tiny_files / "weights.pt"), load_file(outcome.folder / "victim.safetensors")
    assert torch.equal(before["layer1.0.conv1.weight"], after["layer1.0.conv1.weight"]) == (mode == "head")
    assert torch.equal(before["bn1.running_mean"], after["bn1.running_mean"])

    checked = attack_on(outcome.folder / "victim.safetensors")
    victim, validation = checked.victim, checked.splits.validation
    assert victim.classes.names == list(COLOURS) and victim.image_size == (32, 32)
    labels = torch.tensor([example.label for example in validation])
    loss = cross_entropy(victim(load_batch(validation, victim.preprocessing)), labels)
    best = pd.read_parquet(outcome.folder / "epochs.parquet").query("stage == @mode").validation_loss.min()
    assert float(loss) == pytest.approx(best, rel=0.01, abs=1e-6)


def test_a_tuned_victim_is_fitted_once_and_never_tested_on_its_training_images(cli, colours):
    checkpoint = cli(*TUNE).folder / "victim.safetensors"
    assert "Victim: from the store" in cli(*TUNE, "finetune.epochs=3", folder="again").err
    held_out, other_seed = (set(attack_on(checkpoint, f"seed={seed}").splits.test) for seed in (0, 1))
    assert len(held_out) == 14 and other_seed < held_out
    again = cli(*TUNE, f"victim.checkpoint={checkpoint}", "~victim.class_names", "seed=1", folder="twice")
    assert pd.read_csv(again.folder / "accuracy.csv").n.item() == len(other_seed)
    outcome = cli(f"victim.checkpoint={checkpoint}", "~victim.name", folder="wrong")
    assert outcome.code == 2 and "Add victim.name=test_resnet" in outcome.err


def test_training_that_only_does_harm_leaves_the_head_alone(cli, colours):
    head = cli(*TUNE, folder="head")
    full = cli(*TUNE, "finetune.mode=full", "finetune.epochs=1", "finetune.learning_rate=0.3")
    assert "No epoch beat" in full.out
    assert (full.folder / "victim.safetensors").read_bytes() == (head.folder / "victim.safetensors").read_bytes()


def test_a_class_that_only_the_test_part_has_is_refused(cli, colours, tmp_path):
    (tmp_path / "held/Sky").mkdir(parents=True)
    Image.new("RGB", (20, 20)).save(tmp_path / "held/Sky/0.png")
    assert "no training image of Sky" in cli(*TUNE, "data.test_root=held").err


def test_cifar10_is_unpacked_from_torchvisions_archive_into_class_folders(cli, tmp_path, monkeypatch):
    archive, random = tmp_path / "cifar" / CIFAR10.base_folder, np.random.default_rng(0)
    archive.mkdir(parents=True)
    (archive / "batches.meta").write_bytes(pickle.dumps({"label_names": ["airplane", "cat"]}))
    for name, _ in CIFAR10.train_list + CIFAR10.test_list:
        pixels = random.integers(0, 256, (4, 3 * 32 * 32), dtype="uint8")
        (archive / name).write_bytes(pickle.dumps({"data": pixels, "labels": [0, 1, 1, 0]}))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)

    outcome = cli("task=finetune", "data=cifar10", "data.root=cifar")
    assert outcome.code == 0 and "on 4 test images" in outcome.out
    unpacked = np.array(Image.open(tmp_path / "cifar/cifar10/test/cat/00002.png"))
    assert np.array_equal(unpacked.transpose(2, 0, 1).ravel(), pixels[2])
    assert "task=finetune makes one" in cli("data=cifar10", "data.root=cifar/cifar10", folder="other").err


def test_a_failed_download_names_the_way_out(cli, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.datasets.cifar.download_and_extract_archive", offline)
    outcome = cli("task=finetune", "data=cifar10", "data.root=cifar")
    assert outcome.code == 2 and "Cannot download CIFAR-10 (no route)" in outcome.err
