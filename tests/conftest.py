import logging
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hydra import compose, initialize_config_module
from hypothesis import settings
from matplotlib.figure import Figure
from omegaconf import OmegaConf
from PIL import Image
from torchvision.transforms import Normalize

from patchsweep.cli.arguments import for_hydra
from patchsweep.cli.main import main
from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.runtime.quiet import quieten_libraries
from tests.detectors import write_colour_detector, write_scenes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

TINY_CLASSES = ["cat", "dog", "toaster", "<b>crème brûlée</b>", "=1+1"]


def pytest_collection_modifyitems(items):
    """`make test-quick` leaves out the tests that run a whole command or evaluation, or fit a defense."""
    for item in items:
        if {"program", "job", "tiny_model", "checked", "recovery", "saved_defense", "saved_on_boxes"} & set(
            item.fixturenames
        ):
            item.add_marker(pytest.mark.command)


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Rendering is a third of a command's time, so only the tests that are marked `figures` wait for it."""
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: Image.new("RGB", (1, 1)).save(path, "PNG"))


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


@pytest.fixture
def tiny_model(tiny_files):
    """The same network behind its normalisation, for images in [0, 1]."""
    model = timm.create_model("test_resnet", num_classes=len(TINY_CLASSES))
    model.load_state_dict(torch.load(tiny_files / "weights.pt"))
    return torch.nn.Sequential(Normalize([0.5] * 3, [0.5] * 3), model).eval()


@pytest.fixture(scope="session")
def tiny_images():
    """Forty smooth images of 48 px, in 8-bit steps."""
    blocks = torch.rand(40, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(blocks, 48, mode="bicubic").clamp(0, 1).mul(255).round() / 255


@pytest.fixture(scope="session")
def tiny_overrides(tiny_files):
    return [
        *("victim.name=test_resnet", f"victim.checkpoint={tiny_files}/weights.pt", "victim.input_size=48"),
        *(f"victim.class_names={tiny_files}/classes.txt", "data=folder", f"data.root={tiny_files}/images"),
        *("attack.steps=4", "test.rotation=[0,90]", "test.scale=[0.3]", "logger=none", "trainer.accelerator=cpu"),
        # Its weights are random, so the labels mean nothing to it.
        *("trainer.enable_progress_bar=false", "victim.min_accuracy=0", "test.timed=1", "aware=false"),
    ]


QUICK_DETECTOR = [
    *("defense=saliuitl", "defense.training.steps=2", "defense.training.attacks=2", "defense.training.samples=200"),
    *("defense.training.size=12", "defense.training.epochs=6", "defense.training.learning_rate=0.002"),
]
QUICK_ON_BOXES = [*(key for key in QUICK_DETECTOR if "size" not in key), "defense.training.steps=15"]


def quick_defense(option, kind, sam=None):
    """The overrides for a defense that fits and runs in a moment."""
    quick = {
        "saliuitl": (QUICK_ON_BOXES if kind == "detector" else QUICK_DETECTOR)[1:],
        "jedi": ["defense.training.steps=100"],
        "nutnet": ["defense.training.steps=40", "defense.training.batch_size=16"],
        "pad": [f"defense.segmenter={sam}"],
    }
    return [f"defense={option}", *quick.get(option, [])]


@pytest.fixture(scope="session")
def tiny_sam(tmp_path_factory):
    """A Segment Anything with random weights, which is sure of every mask."""
    from transformers import SamConfig, SamModel

    vision = {"hidden_size": 16, "output_channels": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 64, "num_pos_feats": 8, "mlp_dim": 16, "global_attn_indexes": [0]}
    decoder = {"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 1, "iou_head_hidden_dim": 16}
    prompts = {"hidden_size": 16, "image_size": 64}
    torch.manual_seed(0)
    sam = SamModel(SamConfig(vision_config=vision, prompt_encoder_config=prompts, mask_decoder_config=decoder))
    with torch.no_grad():
        sam.mask_decoder.iou_prediction_head.proj_out.bias.fill_(0.95)
    sam.save_pretrained(folder := tmp_path_factory.mktemp("sam"))
    return folder


def composed(*overrides):
    with initialize_config_module("patchsweep.conf", version_base="1.3"):
        return OmegaConf.to_container(compose("config", for_hydra(overrides)), resolve=True)


def patches_of(job):
    return job.attack.patches(job.undefended, job.threat, job.targets, job.splits.train, job.runtime)


@pytest.fixture
def job(tiny_overrides, tmp_path):
    """Builds a checked job on the tiny victim."""
    quieten_libraries()
    return lambda *overrides: checked_evaluation(composed(*tiny_overrides, f"store={tmp_path}/store", *overrides))


@pytest.fixture(scope="session")
def saved_defense(tiny_overrides, tmp_path_factory):
    """The path of a detector for the tiny victim, fitted on the default split of its images."""
    return _fitted(tmp_path_factory.mktemp("defense"), *tiny_overrides, *QUICK_DETECTOR)


def _fitted(folder, *overrides):
    quieten_libraries()
    checked = checked_evaluation(composed(*overrides, f"store={folder}/store"))
    checked.fit_defense().export(folder)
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
    return partial(_with_defaults, program, tiny_overrides)


def _with_defaults(program, overrides, *arguments, **options):
    given = {argument.partition("=")[0].lstrip("~") for argument in arguments}
    defaults = [override for override in overrides if override.partition("=")[0] not in given]
    return program(*defaults, *(argument for argument in arguments if argument[0] != "~"), **options)


@pytest.fixture
def real_data():
    if "PATCHSWEEP_TEST_DATA" not in os.environ:
        pytest.skip("PATCHSWEEP_TEST_DATA is not set")
    return Path(os.environ["PATCHSWEEP_TEST_DATA"])


@pytest.fixture(scope="session")
def colour_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colour")
    write_colour_detector(folder)
    write_scenes(folder)
    return folder


@pytest.fixture(scope="session")
def colour_overrides(colour_files):
    return [
        *(
            "victim=darknet",
            f"victim.cfg={colour_files}/colour.cfg",
            f"victim.checkpoint={colour_files}/colour.weights",
        ),
        *(f"victim.class_names={colour_files}/colour.names", "data=folder", f"data.root={colour_files}/train"),
        *(f"data.test_root={colour_files}/test", "attack.steps=30", "test=as_trained", "logger=none"),
        *("trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "test.timed=1", "aware=false"),
    ]


@pytest.fixture
def detect(program, colour_overrides):
    """As `cli`, on the detector of red people and blue cars."""
    return partial(_with_defaults, program, colour_overrides)


@pytest.fixture(scope="session")
def saved_on_boxes(colour_overrides, tmp_path_factory):
    """The path of a Saliuitl detector for the same victim."""
    return _fitted(tmp_path_factory.mktemp("defense"), *colour_overrides, *QUICK_ON_BOXES)
