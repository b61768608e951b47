import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import pdist
from sklearn.cluster import DBSCAN

from patchsweep import ensemble_attributes
from patchsweep.defenses.saliuitl.kernel import grid_clusters
from patchsweep.defenses.saliuitl.network import normalised

SIDES = st.integers(1, 24)
SEEDS = st.integers(0, 2**32)


def by_the_book(feature_map, thresholds, eps=1, min_samples=4):
    curves = []
    for step in range(thresholds):
        points = np.argwhere(feature_map >= step / thresholds * feature_map.max())
        labels = DBSCAN(eps, min_samples=min_samples).fit_predict(points) if len(points) else np.array([])
        clusters = [points[labels == label] for label in set(labels) - {-1}]
        means = [pdist(cluster).mean() for cluster in clusters if len(cluster) > 1] or [0]
        curves.append([len(points), len(clusters), np.mean(means), np.std(means)])
    return np.transpose(curves)


def random_map(seed, height, width, blur):
    return gaussian_filter(np.random.default_rng(seed).uniform(-0.2, 1, (height, width)), blur)


@settings(max_examples=200)
@given(SEEDS, SIDES, SIDES, st.floats(0.3, 0.95))
def test_the_kernel_labels_each_cell_as_scikit_learn_does(seed, height, width, density):
    active = np.random.default_rng(seed).random((height, width)) < density
    active[0, 0] = True
    labels = grid_clusters(active)
    assert labels[active].tolist() == DBSCAN(1, min_samples=4).fit_predict(np.argwhere(active)).tolist()
    assert (labels[~active] == -1).all()


@given(SEEDS, SIDES, SIDES, st.sampled_from([0, 0.6, 1.5]), st.integers(2, 12))
def test_the_attributes_are_those_of_dbscan_and_a_distance_matrix(seed, height, width, blur, thresholds):
    feature_map = random_map(seed, height, width, blur)
    [curves] = ensemble_attributes(torch.from_numpy(feature_map)[None], thresholds)
    assert curves.numpy() == pytest.approx(by_the_book(feature_map, thresholds), abs=1e-8)


@pytest.mark.parametrize(("eps", "min_samples"), [(1.5, 4), (1, 1), (2, 9)])
def test_other_clusterings_agree_too(eps, min_samples):
    feature_map = random_map(1, 13, 21, 0.6)
    [curves] = ensemble_attributes(torch.from_numpy(feature_map)[None], 8, eps=eps, min_samples=min_samples)
    assert curves.numpy() == pytest.approx(by_the_book(feature_map, 8, eps, min_samples), abs=1e-8)


def test_ties_with_a_threshold_count_and_rescaling_changes_nothing():
    maps = torch.randint(0, 5, (3, 12, 9), generator=torch.Generator().manual_seed(0))
    curves = ensemble_attributes(maps, 4)
    assert curves[:, 0, 1].tolist() == (maps >= 1).sum(dim=(1, 2)).tolist()
    assert torch.equal(curves, ensemble_attributes((maps * 8.0).requires_grad_(), 4))


@pytest.mark.parametrize(("value", "active"), [(0, 30), (7, 30), (-1, 0)])
def test_flat_and_negative_maps_have_defined_attributes(value, active):
    curves = ensemble_attributes(torch.full((1, 5, 6), float(value)))
    assert curves.shape == (1, 4, 20) and (curves[0, 0] == active).all()
    assert (normalised(curves.numpy()).abs() == 1).all()


@pytest.mark.parametrize(
    ("maps", "thresholds", "words"),
    [
        (torch.full((1, 4, 4), torch.nan), 20, "NaN"),
        (torch.ones(1, 2, 4, 4), 20, "Sum over the channels"),
        (torch.ones(1, 600, 600), 20, "over the limit"),
        (torch.ones(1, 4, 4), 0, "thresholds=0"),
    ],
)
def test_bad_maps_are_refused(maps, thresholds, words):
    with pytest.raises(ValueError, match=words):
        ensemble_attributes(maps, thresholds)
