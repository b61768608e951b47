"""DETR, a detector that is plugged in, and the data sets of detection."""

import re
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from skimage import data
from torch import nn

from patchsweep.commands.settings import Settings
from patchsweep.errors import InputError
from patchsweep.victims.factory import built_by_factory
from patchsweep.victims.features import FeatureExtractor
from tests.conftest import composed, write_photo


def load(*overrides):
    return Settings.parse(composed(*overrides)).victim.load()


@pytest.mark.download
def test_detr_gives_the_boxes_of_its_own_library():
    victim = load("victim=detr", "victim.input_size=256")
    image = torch.from_numpy(data.astronaut()[::2, ::2].copy()).permute(2, 0, 1) / 255
    processor = transformers.AutoImageProcessor.from_pretrained(victim.name, do_resize=False, do_rescale=False)
    with torch.no_grad():
        outputs = victim.original.detr(**processor(image, return_tensors="pt"))
    [expected] = processor.post_process_object_detection(outputs, 0.9, [(256, 256)])
    [boxes], order = victim.predict(image[None]), expected["scores"].argsort(descending=True)
    assert victim.describe(boxes).startswith("person") and boxes[:, 5].tolist() == expected["labels"][order].tolist()
    torch.testing.assert_close(boxes[:, :4], expected["boxes"][order].clamp(0, 256), rtol=0, atol=0.05)
    assert victim.early_layer().endswith("maxpool")


@pytest.mark.download
def test_detr_is_attacked_with_no_files_at_hand(program):
    briefly = ["victim.input_size=192", "attack.steps=1", "data.train_crops=3", "data.test_crops=2", "test=as_trained"]
    outcome = program("victim=detr", *briefly, "logger=none")
    assert outcome.code == 0 and pd.read_parquet(outcome.folder / "records.parquet").eligible.any()


def test_detr_without_its_extra_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install '\.\[hf\]'"):
        load("victim=detr", "victim.input_size=64")


def test_the_manuals_example_plugs_in(tmp_path, monkeypatch):
    manual = (Path(__file__).parent.parent / "docs/detectors.md").read_text()
    [example] = re.findall(r"```python\n(# my_detector.py.*?)```", manual, re.DOTALL)
    # Its weights are on a host that tests do not reach.
    (tmp_path / "my_detector.py").write_text(example.replace('weights="DEFAULT"', "weights_backbone=None"))
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    victim = load(
        "victim=detector", "victim.factory=my_detector:Ssd", "victim.input_size=320", "victim.confidence=0.001"
    )
    images = victim.probe().requires_grad_()
    proposals = victim(images)
    assert proposals.scores.shape[2] == len(victim.classes) == 91 - 1 and len(victim.predict(images)[0])
    assert torch.autograd.grad(proposals.objectness.sum(), images)[0].shape == images.shape
    assert FeatureExtractor(victim, None).size == (160, 160)


class Logits(nn.Module):
    def forward(self, images):
        return images.flatten(2)[..., :4], images.flatten(2)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("torch.nn:Flatten", "must return a tuple"),
        (f"{__name__}:Logits", "probabilities, not logits"),
        ("builtins:dict", "makes a torch.nn.Module"),
        ("no_such_module:build", "PYTHONPATH"),
    ],
)
def test_a_detector_that_breaks_the_contract_is_told_how(factory, message):
    with pytest.raises(InputError, match=message):
        load("victim=detector", f"victim.factory={factory}", "victim.input_size=32")


class OneBox(nn.Module):
    objectness = staticmethod(lambda score: score)

    def forward(self, images):
        score = images.mean(dim=(1, 2, 3)).sigmoid().view(-1, 1, 1)
        return torch.tensor([10.0, 10, 50, 50]).expand(len(images), 1, 4), score, self.objectness(score[..., 0])


ONE_BOX = ["victim=detector", f"victim.factory={__name__}:OneBox", "victim.input_size=64", "target.classes=0"]


@pytest.mark.parametrize("attack", ["hiding", "per_image"])
def test_a_detector_without_a_gradient_does_not_pass_for_robust(program, monkeypatch, attack):
    monkeypatch.setattr(OneBox, "objectness", staticmethod(torch.Tensor.detach))
    outcome = program(*ONE_BOX, "victim.confidence=0.3", f"attack={attack}", "test.images=1")
    assert outcome.code == 0 and f"ran in place of attack={attack}" in outcome.out


def test_an_edit_to_the_objectness_changes_the_stores_key(monkeypatch):
    before = load(*ONE_BOX).fingerprint
    monkeypatch.setattr(OneBox, "objectness", staticmethod(lambda score: 1 - score))
    built_by_factory.cache_clear()
    assert load(*ONE_BOX).fingerprint != before


def names(*overrides):
    splits = Settings.parse(composed(*overrides)).data.splits(0, int, test_images=None, fitting=True)
    return [sorted(example.path.stem for example in part) for part in (splits.train + splits.validation, splits.test)]


def test_voc_follows_its_lists_and_skips_the_masks(tmp_path):
    year = tmp_path / "VOCdevkit/VOC2007"
    for number in range(6):
        write_photo(year / f"JPEGImages/{number}.jpg", number)
        write_photo(year / f"SegmentationClass/mask-{number}.png", 50 + number)
    train, test = names("data=voc", f"data.root={tmp_path}")
    assert sorted(train + test) == list("012345")

    (lists := year / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"train": "0\n1\n", "val": "2\r\n", "trainval": "0\n1\n2\n"}.items():
        (lists / f"{name}.txt").write_text(text)
    assert names("data=voc", f"data.root={year}") == [["0", "1"], ["2"]]
    (lists / "test.txt").write_text("3\n4\n")
    assert names("data=voc", f"data.root={year.parent}") == [["0", "1", "2"], ["3", "4"]]
    (lists / "test.txt").write_text("3\n9\n")
    with pytest.raises(InputError, match="lists 9"):
        names("data=voc", f"data.root={year}")
    write_photo(tmp_path / "VOCdevkit/VOC2012/JPEGImages/7.jpg", 7)
    with pytest.raises(InputError, match="several data sets"):
        names("data=voc", f"data.root={tmp_path}")


def test_inria_uses_its_positive_images(tmp_path):
    for seed, name in enumerate(["Train/pos/a", "Train/pos/b", "Train/neg/c", "Test/pos/d", "96X160H96/Train/pos/e"]):
        write_photo(tmp_path / f"INRIAPerson/{name}.png", seed)
    assert names("data=inria", f"data.root={tmp_path}") == [["a", "b"], ["d"]]
    write_photo(tmp_path / "elsewhere/f.png", 10)
    write_photo(tmp_path / "elsewhere/g.png", 11)
    assert names("data=inria", f"data.root={tmp_path}/elsewhere", "data.test_fraction=0", f"data.test_root={tmp_path}")[
        1
    ] == ["d"]


class Sure(nn.Module):
    """Finds one box in any image, with a logit at which a sigmoid in bfloat16 gives exactly 1."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 1)
        nn.init.constant_(self.head.weight, 0.5)
        nn.init.constant_(self.head.bias, 8)

    def forward(self, images):
        scores = self.head(images.mean(dim=(2, 3)))[:, None].sigmoid()
        return images.new_tensor([4, 4, 28, 28]).expand(len(images), 1, 4), scores


def test_an_own_detector_is_never_attacked_through_a_sigmoid_in_bfloat16(program, monkeypatch):
    monkeypatch.setattr("patchsweep.runtime.settings.has_bfloat16", lambda _: True)
    own = ["victim=detector", f"victim.factory={__name__}:Sure", "victim.input_size=32", "target.classes=0"]
    own += ["attack.steps=2", "data.train_crops=1", "data.test_crops=1", "test=as_trained", "logger=none"]
    assert program(*own, "trainer.precision=auto").code == 0
    forced = program(*own, "trainer.precision=bf16-mixed")
    assert forced.code == 1 and "Call .float()" in forced.out


def small_detr(folder, id2label, dtype=torch.float32):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=4, id2label=id2label, **sizes)
    transformers.DetrForObjectDetection(config).to(dtype).save_pretrained(folder)
    return ["victim=detr", f"victim.name={folder}", "victim.input_size=32"]


def test_a_detr_in_half_precision_loads_and_goes_by_its_folders_name(tmp_path):
    victim = load(*small_detr(tmp_path / "mine", {0: "cat", 1: "dog"}, torch.float16))
    assert victim.outputs(victim.probe()).scores.dtype == torch.float32
    assert (victim.name, victim.classes.names) == ("mine", ["cat", "dog"])


def test_a_detr_whose_ids_start_at_one_needs_its_names_in_order(tmp_path):
    own = small_detr(tmp_path / "mine", {1: "cat", 2: "dog"})
    with pytest.raises(InputError, match=r"runs from 1 to 2.*victim.class_names"):
        load(*own)
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    assert load(*own, f"victim.class_names={tmp_path}/names.txt").classes.index("dog") == 1
