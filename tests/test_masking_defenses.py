"""Jedi, PAD and NutNet."""

import logging
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from skimage import data
from sklearn.metrics import mutual_info_score
from torchvision.ops import masks_to_boxes
from torchvision.transforms.functional import resize, to_pil_image

from patchsweep.data.example import load_batch
from patchsweep.defenses.jedi.autoencoder import completed
from patchsweep.defenses.jedi.defense import STATISTICS, entropy_excess, without_specks
from patchsweep.defenses.nutnet.autoencoder import block_autoencoder, with_noise
from patchsweep.defenses.nutnet.defense import joined, split
from patchsweep.defenses.pad import heat, segmenter
from patchsweep.defenses.pad.defense import removed
from patchsweep.defenses.windows import entropy

SEEDS, SIDES = st.integers(0, 2**16), st.integers(1, 40)
PATCH = np.s_[..., 40:72, 48:80]


def grey_noise(seed, height, width, levels=256):
    grey = np.random.default_rng(seed).integers(0, levels, (height, width))
    return grey, torch.from_numpy(grey).expand(3, -1, -1) / 255


def patched_ramp(side=128):
    image = torch.linspace(0.2, 0.5, side).expand(3, side, side).clone()
    image[PATCH] = torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(0))
    return image


def defended_by(job, *overrides):
    checked = job(*overrides)
    return checked.fit_defense()


@given(SEEDS, st.integers(1, 300), st.integers(1, 256))
def test_entropy_and_mutual_information_equal_the_libraries(seed, count, levels):
    first, second = torch.from_numpy(np.random.default_rng(seed).integers(0, levels, (2, count)))
    assert float(entropy(first)) == pytest.approx(stats.entropy(first.bincount(), base=2), abs=1e-9)
    shared = float(heat.mutual_information(first, second))
    assert shared == pytest.approx(mutual_info_score(first, second) / math.log(2), abs=1e-9)
    assert shared == pytest.approx(float(heat.mutual_information(second, first)), abs=1e-9)


@pytest.mark.parametrize(("height", "width"), [(40, 29), (21, 48)])
def test_jedis_mask_equals_sliding_each_window_and_applying_its_threshold(height, width):
    grey, image = grey_noise(height, height, width, 90)
    for tolerance in (-3, -1.5, -0.5):
        expected = np.zeros((height, width), bool)
        for side, (patch_mean, patch_std, clean_mean, clean_std) in zip((8, 12, 16), STATISTICS.values(), strict=True):
            padded, seen = np.pad(grey, half := side // 2, "symmetric"), []
            canvas = np.zeros(padded.shape)
            for top in range(0, padded.shape[0] - side, half):
                for left in range(0, padded.shape[1] - side, half):
                    window = padded[top : top + side + 1, left : left + side + 1]
                    seen.append(stats.entropy(np.bincount(window.ravel()), base=2))
                    canvas[top : top + side + 1, left : left + side + 1] = seen[-1]
            margin = tolerance - 2 * (patch_mean - clean_mean) / patch_mean + (np.mean(seen) - clean_mean) / clean_std
            expected |= canvas[half:-half, half:-half] > patch_mean + patch_std * margin
        assert np.array_equal(entropy_excess(image) > tolerance, expected)
    assert (entropy_excess(image) > -3).any() and not (entropy_excess(image) > -0.5).all()


def test_jedi_drops_regions_under_half_a_percent():
    mask = torch.zeros(100, 100, dtype=torch.bool)
    mask[:7, :7] = mask[50:55, 50:60] = True
    assert without_specks(mask).sum() == 50 and without_specks(mask)[52, 52]


def test_jedi_inpaints_a_patch_and_nothing_far_from_it(job):
    defended, image = defended_by(job, "defense=jedi", "defense.cut=null"), patched_ramp()
    [mask] = defended.masks(image, [0])
    filled = defended.filled(image, mask)
    # Later windows overwrite earlier ones, which moves the mask 4 px up and to the left.
    assert mask[40:68, 48:76].all() and mask.float().mean() < 0.15
    assert torch.equal(filled[:, ~mask], image[:, ~mask]) and filled[:, mask].std() < image[:, mask].std() / 2
    assert not defended.masks(torch.full_like(image, 0.3), [-2])[0].any()
    assert defended.filled(image, torch.ones_like(mask)).std() == 0


def test_jedis_autoencoder_fills_a_hole_and_is_fitted_once(job, caplog):
    caplog.set_level(logging.INFO)
    first, second = (defended_by(job, "defense=jedi", "defense.training.steps=800") for _ in range(2))
    assert [record.message for record in caplog.records][-2:] == ["Autoencoder: to fit", "Autoencoder: from the store"]
    mask = torch.zeros(48, 48, dtype=torch.bool)
    mask[12:28, 20:36] = True
    holed = mask.clone()
    holed[18:22, 26:30] = False
    whole = completed(first.network, holed) > 0.33
    assert whole[18:22, 26:30].all() and (whole & mask).sum() / (whole | mask).sum() > 0.7
    assert torch.equal(completed(first.network, holed), completed(second.network, holed))


def test_pads_information_map_equals_comparing_each_window_with_its_neighbours():
    grey, image = grey_noise(0, 24, 36, 12)
    padded = np.pad(grey, 4, "symmetric")
    windows = {(y, x): padded[y : y + 8, x : x + 8].ravel() for y in range(0, 25, 4) for x in range(0, 37, 4)}
    canvas = np.zeros(padded.shape)
    for (y, x), own in windows.items():
        beside = [windows[at] for at in [(y - 8, x), (y + 8, x), (y, x - 8), (y, x + 8)] if at in windows]
        canvas[y : y + 8, x : x + 8] = np.mean([mutual_info_score(own, other) for other in beside]) / math.log(2)
    assert heat.information_map(image) == pytest.approx(canvas[4:-4, 4:-4], abs=1e-5)


@given(SEEDS, SIDES, SIDES, st.sampled_from([1, 2, 256]))
def test_pads_heat_is_finite_and_a_fifth_at_most_is_hot(seed, height, width, levels):
    heated = heat.heat_map(grey_noise(seed, height, width, levels)[1], 0.5)
    assert heated.shape == (height, width) and 0 <= heated.min() <= heated.max() <= 1 + 1e-6
    assert heat.hottest(heated, 80).sum() <= math.ceil(0.2 * heated.size) and (levels > 1 or not heated.any())


def test_pads_region_is_the_patch():
    region = heat.cleaned(heat.hottest(heat.heat_map(patched_ramp(), 0.5), 92))
    assert region[PATCH].float().mean() > 0.85 and region.sum() < 1.5 * 32**2


def test_pad_removes_whole_segments_that_lie_mostly_in_the_region():
    def span(start, end):
        return ((torch.arange(100) >= start) & (torch.arange(100) < end))[None]

    segments = torch.stack([span(0, 20), span(18, 38), span(19, 39), span(40, 60), span(39, 58)])
    assert torch.equal(removed(segments, span(0, 50), 0.5), span(0, 58))
    assert not removed(segments[:0], span(0, 50), 0.5).any()


class Quarters:
    """Stands in for SAM. A point gets the 16 px square that it lies in: once sure, once unstable and once poor."""

    device, config = "cpu", SimpleNamespace(vision_config=SimpleNamespace(image_size=64))

    def get_image_embeddings(self, pixels):
        assert pixels.shape == (1, 3, 64, 64) and not pixels[..., 32:, :].any()

    def __call__(self, image_embeddings, input_points):
        column, row = (input_points[0, :, 0] // 16).T[..., None, None]
        cells = torch.arange(16) // 4
        square = 2.0 * ((cells == column) & (cells[:, None] == row)) - 1
        masks = torch.stack([99 * square, -0.5 * square, -99 * square], dim=1)
        qualities = torch.stack([0.9 + column.flatten() / 100, *torch.tensor([[1], [0.8]]).expand(2, len(row))], dim=1)
        return SimpleNamespace(pred_masks=masks[None], iou_scores=qualities[None])


def test_the_segments_are_the_good_and_stable_masks_of_the_regions_points_best_first():
    region = torch.zeros(40, 80, dtype=torch.bool)
    region[25:35, 10:30] = True
    some, none = segmenter.segments(Quarters(), torch.rand(3, 40, 80), [region, torch.zeros_like(region)])
    assert masks_to_boxes(some).tolist() == [[20, 20, 39, 39], [0, 20, 19, 39]] and len(none) == 0


@pytest.mark.download
def test_the_segments_are_those_of_transformers_own_generator(monkeypatch, real_data):
    from transformers import pipeline

    monkeypatch.setattr(segmenter, "POINTS_A_SIDE", 6)
    image = resize(torch.from_numpy(data.coffee()).permute(2, 0, 1), [200, 300]) / 255
    sam = segmenter.load_sam("facebook/sam-vit-base")
    [ours] = segmenter.segments(sam, image, [torch.ones(200, 300, dtype=torch.bool)])
    theirs = pipeline("mask-generation", "facebook/sam-vit-base", device="cpu")(to_pil_image(image), points_per_crop=6)
    theirs = torch.stack([torch.as_tensor(mask) for mask in theirs["masks"]])
    overlaps = (ours[:, None] & theirs).sum(dim=(2, 3)) / (ours[:, None] | theirs).sum(dim=(2, 3))
    assert len(ours) == len(theirs) > 1 and overlaps.amax(dim=1).min() > 0.97


@pytest.mark.parametrize(("side", "weights"), [(13, 5395), (26, 5395), (52, 23635)])
def test_nutnets_autoencoder_has_the_published_size(side, weights):
    network = block_autoencoder(side)
    assert sum(weight.numel() for weight in network.parameters()) == weights
    assert network(torch.zeros(2, 3, side, side)).shape == (2, 3, side, side)


@given(SEEDS, SIDES, SIDES)
def test_splitting_into_blocks_loses_nothing(seed, height, width):
    image = torch.rand(3, height, width, generator=torch.Generator().manual_seed(seed))
    blocks = split(image, 13)
    assert torch.equal(joined(blocks, (height, width)), image)
    assert torch.equal(blocks[0, 0, :, :height, :width], image[:, :13, :13])


@given(SEEDS, st.sampled_from([13, 26, 52]), st.sampled_from(["gaussian", "uniform"]))
def test_the_training_noise_is_one_rectangle_of_the_block(seed, side, noise):
    noisy = with_noise(-torch.ones(3, side, side), noise, np.random.default_rng(seed))
    covered = noisy[0] >= 0
    assert noisy.shape == (3, side, side) and noisy.max() <= 1 + 1e-6
    assert covered.sum() == covered.any(dim=0).sum() * covered.any(dim=1).sum() >= (side // 4) ** 2


def test_nutnet_learns_to_grey_out_noise_and_spare_clean_blocks(job):
    checked = job("defense=nutnet", "defense.training.steps=400", "defense.training.batch_size=32")
    defended = checked.fit_defense()
    [image] = load_batch(checked.splits.test[:1], checked.victim.preprocessing)
    image[:, 13:26, 13:26] = torch.rand(3, 13, 13, generator=torch.Generator().manual_seed(0)).round()
    loose, usual, none = defended.masks(image, [0.01, 0.6, 4])
    assert usual[13:26, 13:26].float().mean() > 0.9 and usual.sum() <= 13**2
    assert (loose >= usual).all() and not none.any()
    filled = defended.filled(image, usual)
    assert (filled[:, usual] == 0.5).all() and torch.equal(filled[:, ~usual], image[:, ~usual])
