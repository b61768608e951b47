"""DBSCAN on a grid, and its clusters' mean distances, exactly and without a distance matrix.

Grids are flattened inside an inactive frame, so that no run of cells crosses a row's end. Loops over cells count from
zero over shifted views: Numba vectorises only where it can see that no index is negative.
"""

from functools import lru_cache

import numpy as np
from numba import njit

NOISE = -1
compiled = njit(cache=True, nogil=True, error_model="numpy")


@compiled
def grid_clusters(active: np.ndarray) -> np.ndarray:
    """Return the labels that scikit-learn's DBSCAN(eps=1, min_samples=4) gives an (H, W) grid's active cells.

    A cell with three active neighbours is core. Clusters are numbered by their first core cell in row-major order, and
    a border cell goes to the lowest-numbered cluster that it touches. Inactive cells are NOISE too.
    """
    height, width = active.shape
    pitch = width + 1
    on = _framed(active.view(np.uint8), 0)
    core = np.zeros_like(on)
    here, left, right, up, down = _with_neighbours(on, pitch)
    inner = core[pitch:]
    for cell in range(len(here)):
        inner[cell] = here[cell] & (np.uint8(left[cell] + right[cell] + up[cell] + down[cell]) >= 3)

    # Unsigned, NOISE is above every cluster, so the least label around a cell is its own.
    noise = np.uint32(NOISE)
    core_labels = np.full(len(on), noise)
    edges = _changes(core)
    starts, stops = edges[::2], edges[1::2]
    for run, cluster in enumerate(_connected(starts, stops, pitch)):
        core_labels[starts[run] : stops[run]] = cluster
    labels = np.empty((height, width), np.uint32)
    for row in range(height):
        own, left, right, up, down = _with_neighbours(core_labels[row * pitch : (row + 3) * pitch], pitch)
        for cell in range(width):
            least = min(own[cell], left[cell], right[cell], up[cell], down[cell])
            labels[row, cell] = least if active[row, cell] else noise
    return labels.view(np.int32)


@lru_cache(maxsize=4)
def distance_table(height: int, width: int) -> np.ndarray:
    """Return F[dy, width + dx], even in dx, whose second difference along dx is the distance √(dy² + dx²)."""
    distances = np.hypot(np.arange(height)[:, None], np.arange(width))
    distances[:, 0] /= 2
    half = distances.cumsum(axis=1).cumsum(axis=1)
    return np.hstack([half[:, ::-1], np.zeros((height, 1)), half])


@compiled
def cluster_attributes(labels: np.ndarray, table: np.ndarray) -> tuple[float, float, float]:
    """Return the number of clusters, and the mean and population deviation of their mean pairwise distances."""
    starts, stops, bounds = _runs_by_cluster(labels, table.shape[1])
    clusters, flat = len(bounds) - 1, table.ravel()
    means, measured = np.empty(clusters), 0
    for cluster in range(clusters):
        first, last = bounds[cluster], bounds[cluster + 1]
        cells, total = _sum_of_distances(starts[first:last], stops[first:last], flat, labels.shape[1])
        if cells > 1:
            means[measured] = total / (cells * (cells - 1) / 2)
            measured += 1
    return (float(clusters), means[:measured].mean(), means[:measured].std()) if measured else (clusters, 0.0, 0.0)


@compiled
def _framed(grid: np.ndarray, outside: int) -> np.ndarray:
    """Return the grid flattened, with an inactive row above and below, and an inactive cell after each row."""
    height, width = grid.shape
    framed = np.full((height + 2, width + 1), outside, grid.dtype)
    for row in range(height):
        for cell in range(width):
            framed[row + 1, cell] = grid[row, cell]
    return framed.ravel()


@njit(inline="always")
def _with_neighbours(flat: np.ndarray, pitch: int) -> tuple[np.ndarray, ...]:
    """Return all but the first and last row, and the same shifted left, right, up and down."""
    return flat[pitch:-pitch], flat[pitch - 1 :], flat[pitch + 1 :], flat, flat[2 * pitch :]


@compiled
def _changes(flat: np.ndarray) -> np.ndarray:
    """Return the indices whose value differs from the one before. Equal values are skipped eight at a time."""
    differs, following = np.zeros(len(flat) // 8 * 8 + 8, np.uint8), flat[1:]
    for cell in range(len(following)):
        differs[cell] = following[cell] != flat[cell]
    found, count = np.empty(len(differs), np.int32), 0
    for word, eight in enumerate(differs.view(np.uint64)):
        if eight:
            for cell in range(8 * word, 8 * word + 8):
                found[count] = cell + 1
                count += differs[cell]
    return found[:count]


@compiled
def _connected(starts: np.ndarray, stops: np.ndarray, pitch: int) -> np.ndarray:
    """Return each run's component, numbered by its first run, by union-find over the runs that touch."""
    parent = np.arange(len(starts))
    upper = lower = 0
    while lower < len(starts):
        if starts[upper] + pitch < stops[lower] and starts[lower] < stops[upper] + pitch:
            one, other = _root(parent, upper), _root(parent, lower)
            parent[max(one, other)] = min(one, other)
        upper_ends_first = stops[upper] + pitch < stops[lower]
        upper, lower = upper + upper_ends_first, lower + (not upper_ends_first)
    component, count = np.empty_like(parent), 0
    for run in range(len(parent)):
        component[run] = count if parent[run] == run else component[parent[run]]
        count += parent[run] == run
    return component


@njit(inline="always")
def _root(parent: np.ndarray, run: int) -> int:
    while parent[run] != run:
        parent[run] = parent[parent[run]]
        run = parent[run]
    return run


@compiled
def _runs_by_cluster(labels: np.ndarray, table_pitch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the horizontal runs' starts and stops, by cluster and row, and where each cluster's begin.

    A position is row × table_pitch + column, so that the difference of two indexes the flat table.
    """
    flat, pitch = _framed(labels, NOISE), labels.shape[1] + 1
    edges = _changes(flat)
    sizes = np.bincount(flat[edges] - NOISE, minlength=1)
    sizes[0] = 0  # Runs of NOISE are left out.
    bounds = sizes.cumsum()
    starts, stops, filled = np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int64), bounds.copy()
    for edge, start in enumerate(edges):
        cluster = flat[start]
        if cluster != NOISE:
            shift = start // pitch * (table_pitch - pitch)
            starts[filled[cluster]], stops[filled[cluster]] = start + shift, edges[edge + 1] + shift
            filled[cluster] += 1
    return starts, stops, bounds


@njit(inline="always")
def _sum_of_distances(starts: np.ndarray, stops: np.ndarray, table: np.ndarray, width: int) -> tuple[int, float]:
    """Return the number of cells and their summed distances, by four look-ups for each pair of runs."""
    cells, total = 0, 0.0
    for one in range(len(starts)):
        cells += stops[one] - starts[one]
        total += table[width + stops[one] - starts[one]]
        left, right = width + starts[one], width + stops[one]
        for other in range(one):
            outer = table[np.uint64(right - starts[other])] + table[np.uint64(left - stops[other])]
            total += outer - table[np.uint64(left - starts[other])] - table[np.uint64(right - stops[other])]
    return cells, total
