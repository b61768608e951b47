from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from skimage.restoration import inpaint_biharmonic

from patchsweep.defenses.saliuitl.ensemble import Clustering
from patchsweep.defenses.saliuitl.recovery import Recovery
from patchsweep.transforms.boxes import as_boxes
from patchsweep.victims.object_detector import ObjectDetector

CLUSTERING = Clustering(eps=1, min_samples=4)
IMAGE = torch.rand(3, 20, 24, generator=torch.Generator().manual_seed(0))


def recovery(**changes):
    return Recovery(**{"thresholds": 20, "cells": "clustered", "fill": "zero", "agreeing": 2} | changes)


def scripted(labels):
    """A tap whose cells are pixels, on a victim that gives these labels in turn."""
    answers = iter(labels)
    victim = SimpleNamespace(device="cpu", predict=lambda _: torch.tensor([next(answers)]))
    return SimpleNamespace(victim=victim, receptive_field=lambda cells: cells)


def terraces():
    """Four nested plateaus, one lone peak, and a floor that covers the image."""
    feature_map = np.full((20, 24), 0.2)
    for level, side in [(0.4, 12), (0.6, 9), (0.8, 6), (0.97, 4)]:
        feature_map[2 : 2 + side, 2 : 2 + side] = level
    feature_map[18, 22] = 1
    return feature_map


def test_masks_grow_are_never_repeated_and_stop_before_half_the_image():
    def areas(**changes):
        return [int(mask.sum()) for mask in recovery(**changes).masks(scripted([]), CLUSTERING, terraces())]

    assert areas() == [16, 36, 81, 144]
    assert areas(cells="active") == [17, 37, 82, 145]
    assert areas(thresholds=2) == [81]


@pytest.mark.parametrize(
    ("labels", "agreeing", "expected"),
    [
        ([0, 5, 7, 7], 1, (5, 2, 36)),
        ([0, 5, 7, 7], 2, (7, 4, 144)),
        ([7, 7], 2, (7, 2, 36)),
        ([5, 0, 7, 0], 2, (5, 4, 16)),
        ([0, 0, 0, 0], 2, (0, 4, 144)),
    ],
)
def test_recovery_stops_at_a_new_label_that_holds(labels, agreeing, expected):
    outcome = recovery(agreeing=agreeing).recover(scripted(labels), CLUSTERING, IMAGE, terraces(), torch.tensor(0))
    assert (outcome.prediction, outcome.passes, int(outcome.mask.sum())) == expected


@pytest.mark.parametrize("value", [0, 3, -1])
def test_a_flat_or_negative_map_keeps_the_label_at_no_cost(value):
    outcome = recovery().recover(scripted([]), CLUSTERING, IMAGE, np.full((20, 24), value), torch.tensor(9))
    assert (outcome.prediction, outcome.passes, bool(outcome.mask.any())) == (9, 0, False)


def test_each_fill_changes_the_masked_pixels_alone():
    mask = torch.from_numpy(terraces() > 0.5)
    filled = {fill: recovery(fill=fill).filled(IMAGE, mask) for fill in ("biharmonic", "zero", "mean")}
    assert all(torch.equal(image[:, ~mask], IMAGE[:, ~mask]) for image in filled.values())
    assert (filled["zero"][:, mask] == 0).all()
    for channel, smooth, flat in zip(IMAGE.double(), filled["biharmonic"], filled["mean"], strict=True):
        assert smooth.numpy() == pytest.approx(inpaint_biharmonic(channel.numpy(), mask.numpy()), abs=1e-6)
        assert flat[mask].numpy() == pytest.approx(float(channel[~mask].mean()))


def on_boxes(predict, nms_iou=0.4):
    victim = Mock(ObjectDetector, device="cpu", predict=predict, thresholds=SimpleNamespace(nms_iou=nms_iou))
    return SimpleNamespace(victim=victim, receptive_field=lambda cells: cells)


@pytest.mark.parametrize("nms_iou", [0.46, 1])
def test_recovery_keeps_the_boxes_that_the_victims_own_suppression_allows(nms_iou):
    own = as_boxes([[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 4.5, 0.8, 0]])
    outcome = recovery().recover(on_boxes(lambda _: [own], nms_iou), CLUSTERING, IMAGE, terraces(), own)
    assert torch.equal(outcome.prediction, own)


def test_boxes_are_gathered_class_blind_and_merged_by_class():
    own = as_boxes([[0, 0, 10, 10, 0.6, 0], [30, 0, 40, 10, 0.9, 1]])
    steps = iter(
        [
            [[0, 0, 10, 11, 0.8, 0]],  # Replaces its own class's weaker box.
            [[30, 0, 40, 10, 0.5, 2]],  # Stands beside another class's.
            [[60, 0, 70, 10, 0.7, 3]],  # Gives way to the next, though their classes differ.
            [[60, 0, 70, 11, 0.75, 4]],
        ]
    )
    extractor = on_boxes(lambda _: [as_boxes(next(steps))])
    outcome = recovery().recover(extractor, CLUSTERING, IMAGE, terraces(), own)
    assert outcome.prediction[:, 4:].flatten().tolist() == pytest.approx([0.9, 1, 0.8, 0, 0.75, 4, 0.5, 2])
    assert (outcome.passes, int(outcome.mask.sum())) == (4, 144)
    assert torch.equal(
        recovery().recover(extractor, CLUSTERING, IMAGE, np.zeros((20, 24)), own).prediction, own[[1, 0]]
    )
