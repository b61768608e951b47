import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hydra import compose, initialize_config_module
from hypothesis import settings
from omegaconf import OmegaConf
from PIL import Image

from patchsweep.cli.arguments import for_hydra
from patchsweep.cli.main import main
from patchsweep.cli.quiet import quieten_libraries
from patchsweep.tasks.evaluate import Evaluation

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

TINY_CLASSES = ["cat", "dog", "toaster", "<b>crème brûlée</b>", "=1+1"]


def write_photo(path, seed, size=(56, 48)):
    """A smooth picture that differs with the seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


@pytest.fixture(scope="session")
def tiny_files(tmp_path_factory):
    """A five-class network with BatchNorm, its class names, and 40 labelled pictures."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=len(TINY_CLASSES), zero_init_last=False)
    with torch.no_grad():
        for _ in range(30):
            model(torch.nn.functional.interpolate(torch.rand(16, 3, 3, 3) * 2 - 1, size=48, mode="bicubic"))
        model.fc.weight.mul_(8)
    torch.save(model.state_dict(), folder / "weights.pt")
    (folder / "classes.txt").write_text("\n".join(TINY_CLASSES), encoding="utf-8")
    for number in range(40):
        write_photo(folder / "images" / TINY_CLASSES[number % 2] / f"{number}.png", number)
    return folder


@pytest.fixture(scope="session")
def tiny_overrides(tiny_files):
    return [
        *("victim.name=test_resnet", f"victim.checkpoint={tiny_files}/weights.pt", "victim.input_size=48"),
        *(f"victim.class_names={tiny_files}/classes.txt", "data=folder", f"data.root={tiny_files}/images"),
        *("attack.steps=4", "test.rotation=[0,90]", "test.scale=[0.3]", "logger=none", "trainer.accelerator=cpu"),
        "trainer.enable_progress_bar=false",
    ]


QUICK_DETECTOR = [
    *("defense=saliuitl", "defense.training.steps=2", "defense.training.attacks=2", "defense.training.samples=200"),
    *("defense.training.size=12", "defense.training.epochs=6", "defense.training.learning_rate=0.002"),
]


def composed(*overrides):
    with initialize_config_module("patchsweep.conf", version_base="1.3"):
        return OmegaConf.to_container(compose("config", for_hydra(overrides)), resolve=True)


@pytest.fixture
def job(tiny_overrides, tmp_path):
    """Builds a checked job on the tiny victim."""
    quieten_libraries()
    return lambda *overrides: Evaluation.checked(composed(*tiny_overrides, f"store={tmp_path}/store", *overrides))


@pytest.fixture(scope="session")
def saved_defense(tiny_overrides, tmp_path_factory):
    """The path of a detector for the tiny victim, fitted on the default split of its images."""
    quieten_libraries()
    folder = tmp_path_factory.mktemp("defense")
    checked = Evaluation.checked(composed(*tiny_overrides, *QUICK_DETECTOR, f"store={folder}/store"))
    checked.settings.defense.guard(checked.bench).export(folder)
    return folder / "detector.safetensors"


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    folder: Path


@pytest.fixture
def program(tmp_path, monkeypatch, capfd):
    """Runs the command line in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def run(*arguments, folder="out"):
        places = [f"hydra.run.dir={tmp_path / folder}", f"hydra.sweep.dir={tmp_path / folder}"]
        monkeypatch.setattr(sys, "argv", ["patchsweep", *arguments, *places])
        capfd.readouterr()
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code
        logging.getLogger().handlers.clear()  # Hydra's hold on to this test's streams.
        return Outcome(code, *capfd.readouterr(), tmp_path / folder)

    return run


@pytest.fixture
def cli(program, tiny_overrides):
    """The command line on the tiny victim. An argument replaces the default for its key, and `~key` drops it."""

    def run(*arguments, **options):
        given = {argument.partition("=")[0].lstrip("~") for argument in arguments}
        defaults = [override for override in tiny_overrides if override.partition("=")[0] not in given]
        return program(*defaults, *(argument for argument in arguments if argument[0] != "~"), **options)

    return run


@pytest.fixture
def real_data():
    if "PATCHSWEEP_TEST_DATA" not in os.environ:
        pytest.skip("PATCHSWEEP_TEST_DATA is not set")
    return Path(os.environ["PATCHSWEEP_TEST_DATA"])
