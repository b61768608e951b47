"""DBSCAN on a grid, and its clusters' mean distances, exactly and without a distance matrix."""

from functools import lru_cache

import numpy as np
from numba import njit

NOISE = -1


@njit(cache=True, nogil=True)
def grid_clusters(active: np.ndarray) -> np.ndarray:
    """The labels that scikit-learn's DBSCAN(eps=1, min_samples=4) gives the active cells of an (H, W) grid.

    A cell with three active neighbours is core. Clusters grow from core cells in row-major order, so a border cell
    stays with the lowest-numbered cluster that it touches. Inactive cells are NOISE too.
    """
    height, width = active.shape
    pitch = width + 2  # An inactive frame saves checking for the edge.
    framed = np.zeros((height + 2, pitch), np.uint8)
    framed[1:-1, 1:-1] = active
    on = framed.ravel()
    core = np.zeros(on.size, np.uint8)
    for cell in range(pitch, on.size - pitch):
        core[cell] = on[cell] & (on[cell - 1] + on[cell + 1] + on[cell - pitch] + on[cell + pitch] >= 3)

    labels, stack, cluster = np.full(on.size, NOISE, np.int32), np.empty(on.size, np.int32), 0
    for seed in range(on.size):
        if core[seed] and labels[seed] == NOISE:
            labels[seed], stack[0], waiting = cluster, seed, 1
            while waiting:
                waiting -= 1
                cell = stack[waiting]
                for neighbour in (cell - 1, cell + 1, cell - pitch, cell + pitch):
                    if on[neighbour] and labels[neighbour] == NOISE:
                        labels[neighbour], stack[waiting] = cluster, neighbour
                        waiting += core[neighbour]
            cluster += 1
    return labels.reshape(framed.shape)[1:-1, 1:-1].copy()


@lru_cache(maxsize=4)
def distance_table(height: int, width: int) -> np.ndarray:
    """F[dy, dx], whose second difference along dx is the distance √(dy² + dx²), with F even in dx."""
    distances = np.hypot(np.arange(height)[:, None], np.arange(width))
    distances[:, 0] /= 2
    return np.pad(distances.cumsum(axis=1).cumsum(axis=1), ((0, 0), (1, 0)))


@njit(cache=True, nogil=True)
def cluster_attributes(labels: np.ndarray, table: np.ndarray) -> tuple[float, float, float]:
    """The number of clusters, and the mean and population deviation of their mean pairwise distances."""
    runs = _runs_by_cluster(labels)
    means, measured, first = np.empty(len(runs)), 0, 0
    for last in range(len(runs)):
        if last + 1 == len(runs) or runs[last + 1, 0] != runs[last, 0]:
            cells, total = _sum_of_distances(runs[first : last + 1], table)
            if cells > 1:
                means[measured] = total / (cells * (cells - 1) / 2)
                measured += 1
            first = last + 1
    clusters = runs[-1, 0] + 1.0 if len(runs) else 0.0
    return (clusters, means[:measured].mean(), means[:measured].std()) if measured else (clusters, 0.0, 0.0)


@njit(cache=True, nogil=True)
def _runs_by_cluster(labels: np.ndarray) -> np.ndarray:
    """Each horizontal run of one cluster's cells as (cluster, row, start, stop), by cluster and then by row."""
    height, width = labels.shape
    runs, count = np.empty((labels.size, 4), np.int64), 0
    for row in range(height):
        start = 0
        for stop in range(1, width + 1):
            if stop == width or labels[row, stop] != labels[row, start]:
                if labels[row, start] != NOISE:
                    runs[count, 0], runs[count, 1], runs[count, 2], runs[count, 3] = (
                        labels[row, start],
                        row,
                        start,
                        stop,
                    )
                    count += 1
                start = stop
    return runs[np.argsort(runs[:count, 0], kind="mergesort")]


@njit(cache=True, nogil=True)
def _sum_of_distances(runs: np.ndarray, table: np.ndarray) -> tuple[int, float]:
    """The number of cells, and the sum over their pairs: four look-ups for each pair of runs."""
    cells, total = 0, 0.0
    for one in range(len(runs)):
        row, start, stop = runs[one, 1], runs[one, 2], runs[one, 3]
        cells += stop - start
        total += table[0, stop - start]
        for other in range(one + 1, len(runs)):
            down, left, right = runs[other, 1] - row, runs[other, 2], runs[other, 3]
            outer = table[down, abs(stop - left)] + table[down, abs(start - right)]
            total += outer - table[down, abs(start - left)] - table[down, abs(stop - right)]
    return cells, total
