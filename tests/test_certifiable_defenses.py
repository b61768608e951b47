"""PatchCleanser and ObjectSeeker."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import DBSCAN

from patchsweep.defenses.objectseeker import halves, with_new_boxes
from patchsweep.defenses.patchcleanser import covering_masks, double_masking, is_certified
from patchsweep.hashing import random_stream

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


def test_no_real_attack_flips_a_certified_image(cli):
    attack = ["attack=per_image", "attack.steps=30", "attack.size=9", "data.labels=false", "data.test_fraction=0.7"]
    outcome = cli("-m", "scenario=single,triangle,double", "defense=patchcleanser", "defense.masks=5", *attack)
    single, triangle, double = (pd.read_parquet(outcome.folder / f"{job}/records.parquet") for job in range(3))
    rows = pd.concat([single, triangle]).query("certified and patch == 'trained'")
    assert (rows.undefended_prediction != rows.clean_prediction).sum() >= 3
    assert (rows.prediction == rows.clean_defended_prediction).all() and double.certified.isna().all()
    summary = pd.read_csv(outcome.folder / "summary.csv").query("metric == 'certified_rate'").set_index("scenario")
    assert summary.value.to_dict() == pytest.approx(
        {"single": single.certified.mean(), "triangle": triangle.certified.mean()}
    )


def test_certified_accuracy_counts_images_that_are_right_and_certified(cli):
    folder = cli("defense=patchcleanser", "defense.masks=3", "defense.patch_size=4", "test=as_trained").folder
    rows = pd.read_parquet(folder / "records.parquet").query("patch == 'trained'")
    accuracy = pd.read_csv(folder / "summary.csv").query("metric == 'certified_accuracy'").value.item()
    assert accuracy == pytest.approx((rows.certified & (rows.clean_defended_prediction == rows.label)).mean())


@pytest.mark.parametrize(("size", "lines", "count"), [((416, 416), 30, 116), ((30, 50), 4, 16), ((30, 50), 0, 0)])
def test_the_two_copies_of_a_line_are_complementary(size, lines, count):
    masks = torch.zeros(count, *size, dtype=torch.bool)
    for mask, half in zip(masks, halves(size, lines), strict=True):
        mask[half] = True
    assert (masks[::2] ^ masks[1::2]).all() and masks.flatten(1).any(dim=1).all()


@given(SEEDS, st.integers(0, 3), st.integers(0, 25))
def test_the_merged_boxes_are_those_of_dbscan(seed, kept, found):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 30, (kept + found, 2))
    boxes = np.c_[corners, corners + random.integers(2, 18, corners.shape), random.random(len(corners))]
    boxes = np.c_[boxes, random.integers(0, 3, len(boxes))].astype(np.float32)

    def share(box, other):
        first, second = (set(product(range(int(b[0]), int(b[2])), range(int(b[1]), int(b[3])))) for b in (box, other))
        return len(first & second) / len(first)

    new = np.array([box for box in boxes[kept:] if all(share(box, base) < 0.6 for base in boxes[:kept])])
    expected = list(boxes[:kept])
    if len(new):
        distances = [[1 - max(share(a, b), share(b, a)) for b in new] for a in new]
        labels = DBSCAN(0.1, min_samples=1, metric="precomputed").fit_predict(distances)
        for group in (new[labels == label] for label in range(labels.max() + 1)):
            expected.append([*group[:, :2].min(axis=0), *group[:, 2:5].max(axis=0), group[0, 5]])
    result = with_new_boxes(*torch.from_numpy(boxes).split([kept, found]), 0.6)
    assert np.array_equal(result, np.reshape(expected, (-1, 6)))


def test_objectseeker_loses_no_box_and_without_lines_is_the_plain_detector(detect):
    outcome = detect("-m", "defense=objectseeker", "defense.lines=0,30", "defense.confidence=0.5")
    rates = pd.read_csv(outcome.folder / "summary.csv").query("patch == 'trained'")
    rates = rates.pivot(index="defense.lines", columns="metric", values="value")
    assert (rates.lost_prediction_rate == 0).all() and rates.recovery_rate[0] == 0 < rates.recovery_rate[30]
