"""PatchCleanser and ObjectSeeker."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import DBSCAN
from torch import nn
from torch.nn.functional import cross_entropy

from patchsweep.attacks.ascent import ascend
from patchsweep.commands.evaluate import checked as checked_evaluation
from patchsweep.defenses.base import DefenseState
from patchsweep.defenses.objectseeker import halves, with_new_boxes
from patchsweep.defenses.patchcleanser import PatchCleanser, covering_masks, double_masking, is_certified
from patchsweep.runtime.hashing import random_stream
from patchsweep.transforms.boxes import has_match
from patchsweep.transforms.scenarios import scenario_mask
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.preprocessing import Preprocessing
from tests.conftest import composed

SEEDS = st.integers(0, 2**16)


def holds(mask, row, column, side):
    return all(
        start <= corner and corner + side <= end for (start, end), corner in zip(mask, (row, column), strict=True)
    )


def test_the_masks_are_those_of_the_authors_example():
    assert {rows for rows, _ in covering_masks((224, 224), 32, 6)} == {(s, s + 64) for s in (0, 33, 66, 99, 132, 160)}


@given(st.integers(2, 30), st.integers(2, 30), st.integers(1, 29), st.integers(2, 7))
def test_some_mask_holds_a_patch_at_every_position(height, width, side, per_axis):
    side = min(side, height, width)
    masks = covering_masks((height, width), side, per_axis)
    assert len(masks) <= per_axis**2
    for corner in product(range(height - side + 1), range(width - side + 1)):
        assert any(holds(mask, *corner, side) for mask in masks)


def random_classifier(seed, loyalty):
    def label(masks):
        random = random_stream(seed, sorted(set(masks)))
        return 0 if random.random() < loyalty else int(random.integers(1, 3))

    return lambda maskings: [label(masks) for masks in maskings]


@given(SEEDS, st.sampled_from([0.02, 0.1, 0.5, 0.9, 0.99]), st.integers(1, 5))
def test_the_early_exits_change_neither_label_nor_certificate(seed, loyalty, together):
    masks, classify = covering_masks((12, 12), 3, 2), random_classifier(seed, loyalty)
    table = np.array([classify([(first, second) for second in masks]) for first in masks])
    majority = np.bincount(table.diagonal()).argmax()
    confirmed = [
        row[0] for own, row in zip(table.diagonal(), table, strict=True) if own != majority and np.ptp(row) == 0
    ]
    assert double_masking(classify, masks, together) == [*confirmed, majority][0]
    assert is_certified(classify, masks, together) == (np.ptp(table) == 0)


@given(SEEDS, st.integers(0, 14), st.integers(0, 14), st.sampled_from([0, 0.3, 0.9]))
def test_a_certified_label_survives_an_attacker_who_picks_every_answer_that_sees_the_patch(seed, row, column, loyalty):
    masks, attacker = covering_masks((20, 20), 6, 3), random_classifier(seed, loyalty)

    def classify(maskings):
        return [0 if any(holds(m, row, column, 6) for m in on) else attacker([on])[0] for on in maskings]

    assert double_masking(classify, masks, 4) == 0


def test_no_real_attack_flips_a_certified_image():
    """The class is the channel with the highest peak, so a patch of any size that is seen decides it."""
    model = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())
    victim = Classifier("peak", model, Preprocessing.letterbox((24, 30), (0, 0, 0), (1, 1, 1)), Classes([]))
    model = PatchCleanser(masks=4).wrap(victim, DefenseState(facts={"bound": 5}))
    images, random = torch.rand(30, 3, 24, 30, generator=torch.Generator().manual_seed(0)) / 2, np.random.default_rng(0)
    images[:20, 1] += 0.2
    clean, certified = victim.predict(images), model.certify(images)
    assert certified[:20].all() and not certified.all()

    def defended(scenario, side):
        masks = torch.stack([scenario_mask(scenario, side, (24, 30), random) for _ in images])[:, None]
        start = torch.where(masks, torch.tensor([0.8, 0, 0]).view(3, 1, 1), images)
        attacked = ascend(lambda x: cross_entropy(victim(x), clean, reduction="none"), start, masks, 5, 0.1)
        assert (victim.predict(attacked) != clean)[:20].all()
        return (model(attacked).recovered == clean)[certified]

    assert defended("single", 5).all() and defended("triangle", 3).all() and not defended("quadruple", 5).all()


def test_the_certified_figures_count_the_records_and_only_for_one_patch(cli):
    small = ["attack=per_image", "attack.size=2", "defense=patchcleanser", "defense.masks=5", "test.timed=0"]
    folder = cli("-m", "scenario=single,double", *small).folder
    rows = pd.read_parquet(folder / "0/records.parquet").query("patch == 'trained'")
    summary = pd.read_csv(folder / "summary.csv").query("metric.str.startswith('certified')").set_index("metric")
    right = rows.certified & (rows.clean_defended_prediction == rows.label)
    assert summary.value.to_dict() == pytest.approx(
        {"certified_accuracy": right.mean(), "certified_rate": rows.certified.mean()}
    )
    assert set(summary.scenario) == {"single"} and rows.certified.any()


@pytest.mark.parametrize(("size", "lines", "count"), [((416, 416), 30, 116), ((30, 50), 4, 16), ((30, 50), 0, 0)])
def test_the_two_copies_of_a_line_are_complementary(size, lines, count):
    masks = torch.zeros(count, *size, dtype=torch.bool)
    for mask, half in zip(masks, halves(size, lines), strict=True):
        mask[half] = True
    assert (masks[::2] ^ masks[1::2]).all() and masks.flatten(1).any(dim=1).all()


@given(SEEDS, st.integers(0, 3), st.integers(0, 25))
def test_the_merged_boxes_are_those_of_dbscan(seed, own, found):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 30, (own + found, 2))
    boxes = np.c_[corners, corners + random.integers(2, 18, corners.shape), random.random(len(corners))]
    boxes = np.c_[boxes, random.integers(0, 3, len(boxes))].astype(np.float32)

    def share(box, other):
        first, second = (set(product(range(int(b[0]), int(b[2])), range(int(b[1]), int(b[3])))) for b in (box, other))
        return len(first & second) / len(first)

    new = np.array([box for box in boxes[own:] if all(share(box, base) < 0.6 for base in boxes[:own])])
    expected = list(boxes[:own])
    if len(new):
        distances = [[1 - max(share(a, b), share(b, a)) for b in new] for a in new]
        labels = DBSCAN(0.1, min_samples=1, metric="precomputed").fit_predict(distances)
        for group in (new[labels == label] for label in range(labels.max() + 1)):
            expected.append([*group[:, :2].min(axis=0), *group[:, 2:5].max(axis=0), group[0, 5]])
    result = with_new_boxes(*torch.from_numpy(boxes).split([own, found]), 0.6)
    assert np.array_equal(result, np.reshape(expected, (-1, 6)))


@pytest.mark.parametrize(("lines", "boxes"), [(0, 1), (30, 2)])
def test_objectseeker_keeps_the_victims_boxes_and_finds_one_that_a_patch_beside_it_hid(
    colour_overrides, tmp_path, lines, boxes
):
    job = checked_evaluation(
        composed(*colour_overrides, "defense=objectseeker", f"defense.lines={lines}", f"store={tmp_path}")
    )
    image = torch.zeros(1, 3, 96, 96)
    image[0, 0, 32:48, 32:48] = image[0, 2, 64:80, 64:80] = 1
    [clean] = job.victim.predict(image)
    image[0, :, 32:48, 32:38] = torch.tensor([0.0, 1, 0]).view(3, 1, 1)
    output = job.fit_defense()(image)
    [own], [defended] = output.prediction, output.recovered
    assert (
        len(own) == 1 and torch.equal(defended[:1], own) and len(defended) == has_match(clean, defended).sum() == boxes
    )


def test_objectseekers_threshold_lies_between_the_victims_and_one(colour_overrides, tmp_path, monkeypatch):
    changes = ["defense=objectseeker", "victim.confidence=0.9", f"store={tmp_path}"]
    job = checked_evaluation(composed(*colour_overrides, *changes))
    found = torch.tensor([[0, 0, 9, 9, 0.92, 0], [20, 20, 29, 29, 0.97, 0]])
    monkeypatch.setattr(job.victim, "predict_each", lambda _: [found])
    answers = job.fit_defense().predict_at(torch.zeros(3, 96, 96), [0, 0.5, 0.85])
    assert [len(boxes) for boxes in answers] == [2, 1, 0]


def test_a_certificate_for_less_than_the_attacks_patch_says_so(job):
    for size, warnings in ((8, 1), (16, 0)):
        checked = job("attack=per_image", "attack.size=16", "defense=patchcleanser", f"defense.patch_size={size}")
        assert len(checked.fit_defense().warnings(checked.threat)) == warnings
