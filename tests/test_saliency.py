import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from patchsweep.attacks import bank
from patchsweep.data.example import load_batch
from patchsweep.transforms.placement import Placements, place, reach
from patchsweep.transforms.ranges import Support
from patchsweep.transforms.salient import relocate
from patchsweep.victims import saliency
from patchsweep.victims.saliency import saliency_map

salient_locations = st.sampled_from(["max_saliency", "min_saliency"])
image_sizes = st.sampled_from([(20, 31), (31, 20), (25, 25)])


def upright(scale):
    return Placements(torch.zeros(1), torch.zeros(1), torch.zeros(1), torch.tensor([scale]))


@given(salient_locations, image_sizes, st.sampled_from([2, 6, 14]), st.integers(0, 999))
def test_the_position_is_the_one_that_an_exhaustive_search_finds(location, size, side, seed):
    values = np.random.default_rng(seed).random(size)
    sums = np.lib.stride_tricks.sliding_window_view(values, (side, side)).sum(axis=(2, 3))
    top, left = np.unravel_index(sums.argmax() if location == "max_saliency" else sums.argmin(), sums.shape)
    found = relocate(upright(side / min(size)), location, "square", torch.from_numpy(values)[None])
    assert (found.x.item(), found.y.item()) == pytest.approx((left + side / 2, top + side / 2), abs=1e-4)


def test_the_footprint_turns_with_the_patch():
    values = torch.zeros(1, 60, 60)
    values[0, [10, 10, 28, 28], [10, 28, 10, 28]] = 1  # Only an upright square covers all four corners,
    values[0, [28, 40, 40, 51], [40, 28, 51, 40]] = 1  # and only a diamond all four of these.
    found = [
        relocate(upright(1 / 3)._replace(angle=torch.tensor([a])), "max_saliency", "square", values) for a in (0, 45.0)
    ]
    assert [(round(p.x.item() / 10), round(p.y.item() / 10)) for p in found] == [(2, 2), (4, 4)]


@given(salient_locations, image_sizes, st.sampled_from([("circle", 1), ("circle", 0.98), ("square", 0.7)]))
def test_the_patch_always_fits(location, size, patch):
    shape, scale = patch
    torch.manual_seed(0)
    drawn = place(torch.rand(8, 4), Support((-180, 180), (scale, scale)), shape, size)
    found = relocate(drawn, location, shape, torch.rand(8, *size))
    margin = reach(found.scale * min(size), found.angle, shape) - 1e-4
    assert (
        (margin <= found.x) & (found.x <= size[1] - margin) & (margin <= found.y) & (found.y <= size[0] - margin)
    ).all()


@pytest.mark.parametrize("label", [1, None])
def test_the_map_is_the_softmax_gradient_even_when_that_rounds_to_zero(job, label):
    checked = job()
    victim, [image] = checked.victim, load_batch(checked.splits.test[:1], checked.victim.preprocessing)
    probabilities = victim(image.requires_grad_()[None])[0].softmax(dim=0)
    chosen = probabilities.argmax() if label is None else label
    expected = torch.autograd.grad(probabilities[chosen], image)[0].norm(dim=0)
    torch.testing.assert_close(saliency_map(victim, image, label), expected / expected.max(), atol=1e-3, rtol=0)

    certain = copy.copy(victim)
    certain.forward = lambda images: victim(images) + 500 * (torch.arange(5) == chosen)
    torch.testing.assert_close(saliency_map(certain, image, label), expected / expected.max(), atol=1e-3, rtol=0)


def test_training_and_testing_use_each_images_own_map_computed_once(job, tmp_path, monkeypatch):
    def bright_spot(victim, image, label):
        computed.append(image.sum().item())
        spot = torch.zeros(48, 48)
        spot[24, 10 if label else 38] = 1
        return spot

    def watched(images, patches, placements):
        trained_at.extend(placements.x.tolist())
        return render(images, patches, placements)

    computed, trained_at, render = [], [], bank.render
    monkeypatch.setattr(saliency, "saliency_map", bright_spot)
    monkeypatch.setattr(bank, "render", watched)
    job(
        "location=max_saliency",
        "test=location",
        "test.location=[max_saliency,min_saliency]",
        "attack.steps=30",
        "target.classes=[0,1]",
    ).run(tmp_path)
    assert len(computed) == len(set(computed)) == 24 + 12
    assert len(trained_at) == 120 and all(min(abs(x - 10), abs(x - 38)) < 9 for x in trained_at)
    rows = pd.read_parquet(tmp_path / "records.parquet")
    covers = np.hypot(rows.x - np.where(rows.label, 10.5, 38.5), rows.y - 24.5) < rows.scale * 24
    assert (covers == (rows.test_location != "min_saliency")).all()
