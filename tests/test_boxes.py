import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from patchsweep.attacks.hiding import non_printability, total_variation
from patchsweep.metrics.precision import nmap
from patchsweep.tasks.objectness import objectness_loss
from patchsweep.transforms.boxes import FIELDS, as_boxes, has_match, mirrored
from patchsweep.transforms.on_boxes import PIECES, boxes_to_patch, cut_for, lay_out
from patchsweep.transforms.zoom import zoomed
from patchsweep.victims.object_detector import Proposals

SIZE = (200, 300)


def cover(boxes, scenario, angle=0.0, scale=0.2):
    pieces = lay_out(
        [torch.tensor(boxes).float()], torch.tensor([angle]), torch.tensor([scale]), scenario, "square", SIZE
    )
    return pieces.pasted(torch.zeros(1, 3, *SIZE), cut_for(scenario, torch.ones(4, 64, 64)))[0, 0]


def centroid(covered):
    rows, columns = torch.meshgrid(*(torch.arange(side) + 0.5 for side in covered.shape), indexing="ij")
    return [float((covered * axis).sum() / covered.sum()) for axis in (columns, rows)]


@given(st.sampled_from(list(PIECES)), st.floats(-180, 180), st.integers(0, 210), st.integers(0, 80))
def test_every_scenario_covers_the_single_patchs_area_wherever_the_box_lies(scenario, angle, left, top):
    assert float(cover([[left, top, left + 90, top + 120]], scenario, angle).sum()) == pytest.approx(30**2, rel=0.02)


def test_the_pieces_lie_where_the_paper_puts_them():
    box = [[100, 40, 190, 160]]
    assert centroid(cover(box, "single")) == pytest.approx([145, 100], abs=0.01)
    double = cover(box, "double")
    assert centroid(double[:100]) == pytest.approx([145 - 18, 100 - 24], abs=0.05)
    assert centroid(double[100:]) == pytest.approx([145 + 18, 24], abs=0.05)
    legs = 30 * math.sqrt(2)
    assert centroid(cover(box, "triangle")) == pytest.approx([130 + legs / 3, 85 + 2 * legs / 3], abs=0.1)
    assert float(cover([*box, [0, 0, 30, 40]], "multi_object").sum()) == pytest.approx(30**2 + 10**2, rel=0.01)


@pytest.mark.parametrize(
    "box", [[0, 0, 2, 200], [298, 0, 300, 200], [0, 199, 300, 200], [50, 50, 51, 51], [299, 199, 300, 200]]
)
def test_thin_and_tiny_boxes_at_the_border_get_their_whole_patch(box):
    side = 0.2 * math.dist(box[:2], box[2:])
    assert float(cover([box], "single").sum()) == pytest.approx(side**2, rel=0.02)


def test_a_patch_larger_than_the_image_covers_it():
    assert cover([[0, 0, 300, 200]], "single", scale=1.0).min() == pytest.approx(1)


def test_a_mirrored_box_gets_the_mirrored_patch():
    box = [[20, 40, 110, 160]]
    flipped = cover(mirrored(torch.tensor(box), SIZE[1]).tolist(), "single")
    torch.testing.assert_close(flipped, cover(box, "single").flip(1))


def test_each_image_gets_its_own_pieces():
    boxes = [torch.tensor([[0.0, 0, 30, 40]]), torch.tensor([[0.0, 0, 60, 80], [100, 100, 130, 140]])]
    pieces = lay_out(boxes, torch.zeros(2), torch.tensor([0.2, 0.4]), "multi_object", "square", SIZE)
    areas = pieces.pasted(torch.zeros(2, 3, *SIZE), torch.ones(4, 8, 8))[:, 0].sum(dim=(1, 2))
    assert areas.tolist() == pytest.approx([10**2, 40**2 + 20**2], rel=0.01)


def test_hosts_are_the_best_box_of_the_target_or_all_of_them():
    boxes = as_boxes([[0, 0, 1, 1, 0.9, 2], [0, 0, 2, 2, 0.8, 0], [0, 0, 3, 3, 0.7, 0]])
    cases = [(0, "single"), (0, "multi_object"), (None, "double"), (5, "single")]
    assert [boxes_to_patch(boxes, *case)[:, 2].tolist() for case in cases] == [[2], [2, 3], [1], []]


def test_a_box_is_kept_by_any_class_at_half_overlap():
    clean = as_boxes([[0, 0, 10, 10, 0.9, 0]])
    others = [[[0, 0, 10, 20, 0.5, 7]], [[0, 0, 10, 20.1, 0.9, 0]], []]
    assert [has_match(clean, as_boxes(boxes)).item() for boxes in others] == [True, False, False]


def test_only_matching_proposals_count_towards_the_hiding_loss():
    corners, objectness = torch.tensor([[[0.0, 0, 10, 10], [50, 50, 60, 60]]]), torch.tensor([[0.8, 0.99]])
    proposals = Proposals(corners, objectness[..., None], objectness)
    assert objectness_loss(proposals, [corners[0, :1]], SIZE).item() == pytest.approx(-math.log(0.2))
    assert objectness_loss(proposals, [corners[0, :1] + 100], SIZE).item() == pytest.approx(0, abs=1e-9)


def test_the_penalties_are_those_of_the_patch_at_300_px():
    random = torch.Generator().manual_seed(0)
    patch, palette = torch.rand(3, 20, 20, generator=random), torch.rand(5, 3, generator=random)
    large = np.kron(patch.numpy(), np.ones((1, 15, 15)))
    steps = sum(np.abs(np.diff(large, axis=axis)).sum() for axis in (1, 2))
    distances = np.min([np.linalg.norm(large - colour[:, None, None], axis=0) for colour in palette.numpy()], axis=0)
    assert total_variation(patch).item() == pytest.approx(steps / (3 * 300**2), rel=1e-5)
    assert non_printability(patch, palette).item() == pytest.approx(distances.sum() / (3 * 300**2), rel=1e-5)
    flat = palette[0].view(3, 1, 1).repeat(1, 4, 4).requires_grad_()
    (penalty := total_variation(flat) + non_printability(flat, palette)).backward()
    assert penalty == 0 and flat.grad.isfinite().all()


def box(place, score, index=0):
    return dict(zip(FIELDS, [20 * place, 0, 20 * place + 10, 10, score, index], strict=True))


def plain_map(truth, found):
    """101-point average precision, for boxes that either coincide or lie apart."""
    precisions = []
    for index in {b["class"] for boxes in truth for b in boxes}:
        real = {(n, b["left"]) for n, boxes in enumerate(truth) for b in boxes if b["class"] == index}
        ranked = sorted(
            (-b["score"], n, b["left"]) for n, boxes in enumerate(found) for b in boxes if b["class"] == index
        )
        hits = np.cumsum([key[1:] in real for key in ranked])
        precision = hits / np.arange(1, len(hits) + 1)
        precisions += [precision[hits / len(real) >= level].max(initial=0) for level in np.linspace(0, 1, 101)]
    return np.mean(precisions)


@given(st.integers(0, 10**6))
def test_nmap_agrees_with_a_plain_implementation(seed):
    random = np.random.default_rng(seed)

    def boxes(least):
        return [
            box(p, random.random(), int(random.integers(3))) for p in random.permutation(4)[: random.integers(least, 5)]
        ]

    truth, found = [boxes(1) for _ in range(5)], [boxes(0) for _ in range(5)]
    assert nmap(truth, found)[0] == pytest.approx(plain_map(truth, found))
    assert nmap(truth, truth)[0] == pytest.approx(1)


def test_nmaps_interval_is_over_photographs_and_empty_without_variation():
    truth, found = [[box(0, 0.9)]] * 40, [[box(0, 0.9)]] * 20 + [[]] * 20
    value, low, high, n = nmap(truth, found, [str(n) for n in range(40)])
    assert (value, n) == (pytest.approx(0.5, abs=0.01), 40) and [low, high] == pytest.approx([0.35, 0.65], abs=0.04)
    assert np.diff(nmap(truth, found, [str(n // 10) for n in range(40)])[1:3]) > 1.5 * (high - low)
    assert np.isnan(nmap(truth, truth, [str(n) for n in range(40)])[1:3]).all()
    assert nmap(truth, [[]] * 40)[0] == 0 and np.isnan(nmap([], [])).all()


@pytest.mark.parametrize("seed", range(8))
def test_a_zoomed_box_stays_on_its_object(seed):
    image, box = torch.zeros(3, 60, 80), torch.tensor([[5.0 + 6 * seed, 20, 25 + 6 * seed, 50]])
    image[:, 20:50, 5 + 6 * seed : 25 + 6 * seed] = 1
    new, [moved] = zoomed(image, box, np.random.default_rng(seed))
    rows, columns = (new[0] > 0.6).numpy().nonzero()
    assert moved.tolist() == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)
