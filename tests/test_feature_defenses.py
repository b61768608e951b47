"""Themis and FNS."""

import copy
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.data.example import load_batch
from patchsweep.defenses.fns import suppress_norms, usual_places
from patchsweep.defenses.themis import dense_windows, merged, voted
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.darknet.cfg import read_sections
from patchsweep.victims.darknet.network import Darknet
from patchsweep.victims.layers import FeatureEditor
from patchsweep.victims.preprocessing import Preprocessing
from tests.conftest import composed

SEEDS, SHARES = st.integers(0, 2**16), st.sampled_from([0.1, 0.3, 0.5, 0.75])
VARIANTS = st.sampled_from(["clip", "exponential", "gaussian"])


def drawn(seed, *shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(SEEDS, st.integers(1, 5), SHARES, SHARES)
def test_the_dense_windows_are_those_found_by_counting(seed, side, beta, theta):
    cells = drawn(seed, 9, 12)
    expected = [
        (row, column)
        for row in range(10 - side)
        for column in range(13 - side)
        if (cells[row : row + side, column : column + side] >= beta * cells.max()).sum().item() > theta * side**2
    ]
    assert dense_windows(cells, side, beta, theta) == dense_windows(4 * cells, side, beta, theta) == expected
    assert dense_windows(0 * cells, side, beta, theta) == dense_windows(-cells, side, beta, theta) == []


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 25)), max_size=80), st.integers(1, 9))
def test_no_merged_windows_overlap_by_over_three_tenths(windows, side):
    canvases = [np.zeros((35, 35), bool) for _ in merged(windows, side)]
    for canvas, (row, column) in zip(canvases, merged(windows, side), strict=True):
        canvas[row : row + side, column : column + side] = True
    assert all((first & second).sum() <= 0.3 * side**2 for first, second in combinations(canvases, 2))
    assert bool(canvases) == bool(windows)


def test_a_group_of_windows_merges_at_its_centre():
    assert merged([(row, column) for row in range(10, 15) for column in range(20, 25)], 12) == [(12, 22)]


@pytest.mark.parametrize(
    ("labels", "expected"), [([7, 7, 2], 2), ([3, 3, 3], 3), ([], 7), ([7, 2], 2), ([7, 7, 7, 1, 2], 7), ([2], 2)]
)
def test_the_vote_heeds_a_lone_dissenter(labels, expected):
    assert voted(labels, own=7) == expected


@pytest.mark.parametrize("occlude", ["input", "features"])
def test_themis_brings_back_a_hidden_box(colour_overrides, tmp_path, occlude):
    themis = ["defense=themis", "defense.patch_size=12", f"defense.occlude={occlude}", f"store={tmp_path}"]
    job = checked_evaluation(composed(*colour_overrides, *themis))
    image = torch.zeros(1, 3, 96, 96)
    image[0, 0, 32:48, 32:48] = 1
    [clean] = job.victim.predict(image)
    image[0, :, 32:44, 28:40] = torch.tensor([0.0, 1, 0]).view(3, 1, 1)
    output = job.fit_defense()(image)
    assert len(output.prediction[0]) == 0 and len(clean) == 1
    assert torch.equal(output.recovered[0][:, :4], clean[:, :4])


def test_themis_50_has_a_window_of_half_the_area(job):
    jobs = [job(f"defense={name}", "defense.patch_size=32") for name in ("themis", "themis_50")]
    assert [one.fit_defense().side for one in jobs] == [8, 5]


@given(SEEDS, VARIANTS, st.floats(0.5, 2), st.floats(1, 3))
def test_suppression_follows_its_formula_at_every_position(seed, variant, limit, decay):
    features = (drawn(seed, 2, 3, 4, 5) - 0.5) * drawn(seed + 1, 2, 1, 4, 5) ** 3
    result = suppress_norms(features, limit, variant, decay)
    for image, own in zip(features.flatten(2).mT.numpy(), result.flatten(2).mT.numpy(), strict=True):
        ceiling = limit * np.mean([np.linalg.norm(vector) for vector in image])
        for vector, shrunk in zip(image, own, strict=True):
            norm = np.linalg.norm(vector)
            power = {"clip": 0, "exponential": (norm - ceiling) / ceiling, "gaussian": (norm / ceiling - 1) ** 2}
            wanted = norm if norm <= ceiling else ceiling * decay ** -power[variant]
            assert shrunk == pytest.approx(vector / norm * wanted)
    assert torch.allclose(suppress_norms(3 * features, limit, variant, decay), 3 * result)
    assert torch.equal(suppress_norms(features, 1000, variant, decay), features)
    assert not suppress_norms(0 * features, limit, variant, decay).any()


def test_fns_equals_a_model_with_the_layer_built_in(job):
    checked = job("defense=fns_g")
    victim, values = checked.victim, [0.3, 0.6, 1.0]
    images = load_batch(checked.splits.test, victim.preprocessing)
    assert list(usual_places(victim)) == [f"layer{number}.0" for number in range(1, 5)]
    answers = checked.fit_defense().predict_batch(images, values)
    for limit, labels in zip(values, answers, strict=True):
        model = copy.deepcopy(victim.original)
        for stage in (model.layer1, model.layer2, model.layer3, model.layer4):
            stage.register_forward_hook(lambda _, __, output, limit=limit: suppress_norms(output, limit, "gaussian", 2))
        assert torch.equal(labels, model((images - victim.mean) / victim.std).argmax(dim=1))
    assert any(not torch.equal(labels, victim.predict(images)) for labels in answers)


@pytest.mark.parametrize(
    ("kinds", "places"), [("cpcpcpccch", {2: 1, 4: 1, 5: 1, 6: 1, 7: 1.1}), ("ccscscch", {2: 1, 4: 1, 5: 1.1})]
)
def test_fns_finds_its_places_in_darknet(tmp_path, kinds, places):
    sections = {"c": "[convolutional]\nfilters=6", "p": "[maxpool]\nstride=2", "s": "[shortcut]\nfrom=-2"}
    sections["h"] = "[yolo]\nanchors=8,8\nclasses=1"
    (tmp_path / "model.cfg").write_text("\n".join(["[net]", *(sections[kind] for kind in kinds)]))
    victim = type("Victim", (), {"original": Darknet(read_sections(tmp_path / "model.cfg")[1:], (32, 32))})
    assert usual_places(victim) == {f"layers.{index}": factor for index, factor in places.items()}


def test_a_splice_edits_the_named_layer_and_not_an_earlier_one_of_equal_output():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.branch = nn.Conv2d(3, 4, 3), nn.Identity()

        def forward(self, images):
            features = self.conv(images)
            return (self.branch(features) + features).flatten(1)

    torch.manual_seed(0)
    victim = Classifier("forked", Forked(), Preprocessing.letterbox((8, 8), (0, 0, 0), (1, 1, 1)), Classes([]))
    images = torch.rand(6, 3, 8, 8)
    assert torch.equal(
        FeatureEditor(victim, ["branch"], "key").predict(images, lambda _, x: 0 * x), victim.predict(images)
    )
