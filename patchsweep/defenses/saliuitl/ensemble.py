"""The ensemble of binary feature maps, and its attribute curves."""

from typing import Annotated, Literal, get_args

import numpy as np
from pydantic import Field, PositiveInt, field_validator
from sklearn.cluster import DBSCAN

from patchsweep.defenses.saliuitl.kernel import NOISE, cluster_attributes, distance_table, grid_clusters
from patchsweep.errors import InputError
from patchsweep.schema import Many, Schema

Attribute = Literal["active_cells", "clusters", "distance_mean", "distance_std"]
ATTRIBUTES: tuple[Attribute, ...] = get_args(Attribute)
Thresholds = Annotated[int, Field(ge=2, le=1000)]
# The time grows with the square of the number of runs of cells.
MOST_CELLS = 512 * 512


class Clustering(Schema):
    eps: Annotated[float, Field(gt=0, le=16)]
    min_samples: PositiveInt

    def labels(self, active: np.ndarray) -> np.ndarray:
        """Return DBSCAN's cluster for each cell of a binary map, or NOISE."""
        if (self.eps, self.min_samples) == (1, 4):
            return grid_clusters(active)
        labels = np.full(active.shape, NOISE, np.int32)
        if active.any():
            labels[active] = DBSCAN(self.eps, min_samples=self.min_samples).fit_predict(np.argwhere(active))
        return labels


class Ensemble(Clustering):
    """The settings that turn a feature map into the detector's input."""

    thresholds: Thresholds
    attributes: Many[Attribute]

    @field_validator("attributes")
    @classmethod
    def _in_order(cls, attributes: tuple[Attribute, ...]) -> tuple[Attribute, ...]:
        if not attributes:
            raise InputError(f"defense.attributes is empty. Choose from {', '.join(ATTRIBUTES)}.")
        return tuple(name for name in ATTRIBUTES if name in attributes)

    def curves(self, feature_maps: np.ndarray) -> np.ndarray:
        """Return the (N, attributes, T) curves of the chosen attributes."""
        return attribute_curves(feature_maps, self.thresholds, self)[:, [*map(ATTRIBUTES.index, self.attributes)]]


def binary_maps(feature_map: np.ndarray, thresholds: int) -> np.ndarray:
    """Return (T, H, W) masks of the cells at or above β times the maximum, for β = 0, 1/T, … (T − 1)/T."""
    levels = np.arange(thresholds) / thresholds * float(feature_map.max())
    return feature_map.astype(np.float64) >= levels[:, None, None]


def attribute_curves(feature_maps: np.ndarray, thresholds: int, clustering: Clustering) -> np.ndarray:
    """Return the raw (N, 4, T) ATTRIBUTES of (N, H, W) maps."""
    _, height, width = feature_maps.shape
    if height * width > MOST_CELLS:
        raise InputError(f"A feature map of {height} × {width} is over the limit of {MOST_CELLS:,} cells.")
    if not np.isfinite(feature_maps).all():
        raise InputError("A feature map holds NaN or infinite values, so it has no thresholds.")
    table = distance_table(height, width)
    curves = np.empty((len(feature_maps), len(ATTRIBUTES), thresholds))
    for feature_map, curve in zip(feature_maps, curves, strict=True):
        previous = -1
        for step, active in enumerate(binary_maps(feature_map, thresholds)):
            # The maps are nested, so one with as many cells as the last is the same map.
            if (count := int(np.count_nonzero(active))) != previous:
                values, previous = (count, *cluster_attributes(clustering.labels(active), table)), count
            curve[:, step] = values
    return curves
