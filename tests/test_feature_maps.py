import pytest
import timm
import torch
from torch import nn

from patchsweep.errors import InputError
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.features import FeatureExtractor
from patchsweep.victims.preprocessing import Preprocessing


def victim_of(model, size=(64, 96)):
    preprocessing = Preprocessing((3, *size), "bilinear", 1, "center", (0.5,) * 3, (0.25,) * 3)
    return Classifier("model", model, preprocessing, Classes([]))


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", stem_type="", num_classes=4, zero_init_last=False)
    # Negative values and a fold that matters, so that a layer next to the right one would not pass.
    model.bn1.running_mean.normal_()
    model.bn1.running_var.uniform_(0.5, 2)
    return victim_of(model)


@pytest.mark.parametrize("layer", [None, "conv1", "bn1", "act1", "layer1"])
def test_the_map_is_that_of_the_named_layer_in_the_users_model(resnet, layer):
    images, seen = torch.rand(2, 3, 64, 96), []
    module = resnet.original.get_submodule(layer or "maxpool")
    with module.register_forward_hook(lambda *call: seen.append(call[2].sum(dim=1))):
        logits = resnet.original((images - 0.5) / 0.25)
    extractor = FeatureExtractor(resnet, layer)
    prediction, maps = extractor(images)
    assert torch.equal(prediction, logits.argmax(dim=1))
    assert torch.allclose(maps, seen[0], atol=1e-3) and torch.equal(maps, extractor.maps(images))


def test_a_resnet_cell_sees_five_pixels_to_each_side(resnet):
    cells, expected = torch.zeros(16, 24, dtype=torch.bool), torch.zeros(64, 96, dtype=torch.bool)
    cells[3, 20] = cells[0, 0] = True
    expected[12 - 5 : 12 + 6, 80 - 5 : 80 + 6] = expected[:6, :6] = True
    assert torch.equal(FeatureExtractor(resnet, None).receptive_field(cells), expected)


def test_receptive_fields_are_those_of_the_gradient():
    stem = nn.Sequential(nn.Conv2d(3, 2, (3, 5), stride=(2, 3)), nn.AvgPool2d(2), nn.Conv2d(2, 2, 3, padding=1))
    victim = victim_of(nn.Sequential(stem, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    extractor, image = FeatureExtractor(victim, "0"), torch.rand(1, 3, 64, 96, requires_grad=True)
    cells = torch.rand(extractor.size, generator=torch.Generator().manual_seed(0)) < 0.02
    [gradient] = torch.autograd.grad(stem(image)[0][:, cells].sum(), image)
    assert cells.any() and torch.equal(extractor.receptive_field(cells), gradient[0].any(dim=0))


def test_a_transformers_map_is_the_size_of_its_token_embeddings():
    victim = victim_of(timm.create_model("test_vit", img_size=64), (64, 64))
    extractor, image = FeatureExtractor(victim, None), victim.probe()
    expected = victim.original.patch_embed.proj(victim.normalised(image)).abs().sum(dim=1)
    assert extractor.layer == "abs:patch_embed.proj" and torch.allclose(extractor.maps(image), expected, atol=1e-4)
    with pytest.raises(InputError, match="cannot locate"):
        FeatureExtractor(victim, "blocks.0.attn.q_norm")
    assert (
        FeatureExtractor(victim, "patch_embed.proj").receptive_field(torch.eye(4, dtype=torch.bool)).sum()
        == 4 * 16 * 16
    )
