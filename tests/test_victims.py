import copy
import fractions

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.data import create_transform, resolve_model_data_config
from torch import nn

from patchsweep.commands.settings import Settings
from patchsweep.errors import InputError
from patchsweep.victims.classes import Classes
from patchsweep.victims.frozen_conv import FrozenConv
from patchsweep.victims.prepare import prepare
from tests.conftest import composed, write_photo


def load(*overrides):
    return Settings.parse(composed(*overrides)).victim.load()


def logits_and_gradient(model, images):
    images = images.clone().requires_grad_()
    logits = model(images)
    return logits, torch.autograd.grad(logits[:, 1].sum(), images)[0]


@pytest.mark.parametrize("name", ["resnet18", "test_resnet", "test_efficientnet", "test_vit", "test_convnext"])
def test_the_prepared_model_computes_what_the_plain_one_does(name):
    torch.manual_seed(0)
    plain, images = timm.create_model(name), torch.randn(2, 3, 160, 160)
    for module in plain.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.running_mean, module.running_var, module.weight.data):
                values.uniform_(0.5, 1.5)
    prepared = prepare(copy.deepcopy(plain), (3, 160, 160), lambda outputs: outputs)
    for found, expected in zip(*(logits_and_gradient(m, images) for m in (prepared, plain.eval())), strict=True):
        assert (found - expected).norm() <= 5e-3 * expected.norm()
    assert not any(parameter.requires_grad for parameter in prepared.parameters())
    if "resnet" in name:
        assert not any(isinstance(module, nn.BatchNorm2d) for module in prepared.modules())


@pytest.mark.parametrize(("kernel", "stride"), [(1, 2), (5, 2), (3, 2), (7, 2), (11, 2), (1, 1), (3, 1), (5, 1)])
@pytest.mark.parametrize("size", [(16, 16), (17, 22), (22, 15)])
def test_a_frozen_convolutions_gradient_is_autograds(kernel, stride, size):
    torch.manual_seed(0)
    conv, images = nn.Conv2d(3, 5, kernel, stride, kernel // 2), torch.randn(2, 3, *size, requires_grad=True)
    upstream = torch.randn_like(conv(images))
    found, expected = (torch.autograd.grad(layer(images), images, upstream)[0] for layer in (FrozenConv(conv), conv))
    torch.testing.assert_close(found, expected)


def test_a_model_that_cannot_be_traced_still_runs():
    class Branching(nn.Sequential):
        def forward(self, images):
            return super().forward(images if images.sum() > 0 else -images)

    model, images = Branching(nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Flatten()).eval(), torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(prepare(copy.deepcopy(model), (3, 8, 8), lambda outputs: outputs)(images), model(images))


@pytest.mark.download
def test_the_default_victim_gives_timms_logits_for_a_file(tmp_path):
    victim, model = load(), timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
    with Image.open(write_photo(tmp_path / "photo.png", 0, (400, 300))) as photo:
        expected = model(create_transform(**resolve_model_data_config(model))(photo)[None])
        torch.testing.assert_close(
            victim(torch.tensor(victim.preprocessing(photo))[None] / 255), expected, atol=1e-4, rtol=0
        )


def test_a_checkpoint_gets_its_architectures_preprocessing_unless_told_otherwise(tiny_overrides):
    assert load(*tiny_overrides).preprocessing.mean == (0.5, 0.5, 0.5)
    victim = load(*tiny_overrides, "victim.mean=[0,0.1,0.2]", "victim.input_size=[32,64]")
    assert (victim.preprocessing.mean, victim.image_size) == ((0, 0.1, 0.2), (32, 64))


WRAPPERS = {
    "lightning": lambda weights: {"epoch": 3, "state_dict": {f"net.{k}": v for k, v in weights.items()}},
    "data parallel": lambda weights: {f"module.{k}": v for k, v in weights.items()},
    "tutorial": lambda weights: {"epoch": 3, "model_state_dict": weights},
}


@pytest.mark.parametrize("form", [*WRAPPERS, "safetensors"])
def test_the_same_weights_in_any_wrapping_are_one_victim(form, tiny_files, tiny_overrides, tmp_path):
    weights, path = torch.load(tiny_files / "weights.pt"), tmp_path / f"weights.{form}"
    save_file(weights, path) if form == "safetensors" else torch.save(WRAPPERS[form](weights), path)
    assert load(*tiny_overrides, f"victim.checkpoint={path}").fingerprint == load(*tiny_overrides).fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights | {"extra": fractions.Fraction(1, 3)}, "more than tensors"),
        (lambda weights: {k: v for k, v in weights.items() if "layer2" not in k}, "does not match"),
        (lambda weights: {f"{net}.{k}": v for k, v in weights.items() for net in "ab"}, "does not match"),
        (lambda weights: weights | {"fc.bias": weights["fc.bias"] * torch.nan}, "not finite"),
    ],
)
def test_unusable_checkpoints_are_refused(change, message, tiny_files, tiny_overrides, tmp_path):
    torch.save(change(torch.load(tiny_files / "weights.pt")), tmp_path / "bad.pt")
    with pytest.raises(InputError, match=message):
        load(*tiny_overrides, f"victim.checkpoint={tmp_path}/bad.pt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_class_names_from_windows_read_the_same(encoding, tiny_overrides, tmp_path):
    (tmp_path / "names.txt").write_bytes("a \r\nb\r\n\r\nc\r\né\r\ne\r\n\r\n".encode(encoding))
    assert load(*tiny_overrides, f"victim.class_names={tmp_path}/names.txt").classes.names == list("abcée")


@pytest.fixture(scope="module")
def imagenet():
    return Classes.imagenet("imagenet-1k")


@pytest.mark.parametrize(
    ("query", "index"),
    [
        *[(859, 859), ("859", 859), ("Toaster", 859), ("n04442312", 859), ("n01440764_tench", 0)],
        *[("great_white_shark", 2), ("Tinca tinca", 0), ("tench, Tinca tinca", 0), ("jack-o'-lantern", 607)],
    ],
)
def test_classes_are_found_by_index_name_or_wordnet_id(imagenet, query, index):
    assert imagenet.index(query) == index


@pytest.mark.parametrize(("query", "message"), [("crane", "134.*517"), ("toster", "toaster"), (-1, "0 to 999")])
def test_unclear_classes_are_refused(imagenet, query, message):
    with pytest.raises(InputError, match=message):
        imagenet.index(query)
