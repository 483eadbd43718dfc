"""Smoothing and density estimation from each row's nearest neighbors in its class.

A point moves towards the mean of its neighbors, which reduces its noise. Where the neighbors are far apart, as in
a rare or diffuse class, a new input is also far from them, so λ is increased.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from engines.core.execution import Execution
from engines.core.jit import kernel
from engines.evm.core.arrays import BoolArray, Int32Array, PointLoader, group_rows
from engines.evm.core.constants import DENSITY_EXPONENT, SMOOTHING_WEIGHTS
from engines.evm.data.dataset import REMOVED, Dataset
from engines.evm.neighbors.exact import make_padding, search_pool
from engines.evm.neighbors.partition import POOL_SIZE, InvertedLists, Partition
from schemas.common.arrays import Float64Array, Int64Array

DENSITY_NEIGHBOR_COUNT = 5

# A ratio of over 20 to the median distance indicates near-duplicates or outliers.
_MAX_LOG_RATIO = 3.0


class ClassNeighbors(NamedTuple):
    indices: Int32Array  # (rows, width): nearest first, padded with the row's own index
    rms_distances: Float64Array  # (rows,): to the first DENSITY_NEIGHBOR_COUNT; 0 if there are none


def find_class_neighbors(
    load_points: PointLoader,
    dataset: Dataset,
    held_out: BoolArray,
    count: int,
    execution: Execution,
    partition: Partition | None = None,
    start: int = 0,
) -> ClassNeighbors:
    """For each row from `start`, find its `count` nearest distinct rows in its class, or enough for its density.

    A row of `held_out` (rows,) is no row's neighbor: points that had moved towards it would inflate its score.
    With a `partition`, a large class is searched only in the nearest cells.
    """
    keys, codes = dataset.representatives, dataset.codes
    indices = make_padding(np.arange(start, len(codes)), max(count, DENSITY_NEIGHBOR_COUNT))
    rms_distances = np.zeros(len(indices))

    def search_rows(rows: Int64Array, pool: Int64Array) -> None:
        execution.report_progress()
        neighbors = search_pool(load_points, rows, pool, keys, indices.shape[1], execution).sort_by_distance(
            rows
        )
        counts = (neighbors.rows != rows[:, None]).sum(axis=1).clip(1, DENSITY_NEIGHBOR_COUNT)
        totals = neighbors.squared_distances[:, :DENSITY_NEIGHBOR_COUNT].sum(axis=1)
        indices[rows - start], rms_distances[rows - start] = neighbors.rows, np.sqrt(totals / counts)

    relevant_rows = dataset.active_rows[np.isin(codes[dataset.active_rows], codes[start:], kind="table")]
    for members in dataset.group_by_class(relevant_rows):
        rows, pool = members[members >= start], members[(keys[members] == members) & ~held_out[members]]
        if partition and len(pool) > POOL_SIZE:
            lists = InvertedLists(partition, pool)
            for cell_rows in group_rows(rows, partition.cells):
                search_rows(cell_rows, lists.select_pool(partition.cells[cell_rows[0]]))
        elif len(pool):
            search_rows(rows, pool)
    return ClassNeighbors(indices, rms_distances)


def build_smoothing_matrix(
    rows: Int64Array, codes: Int32Array, neighbors: ClassNeighbors, neighbor_count: int
) -> csr_array:
    """Return the matrix, shape (len(rows), all rows), that averages `rows` with their active neighbors."""
    indices = neighbors.indices[rows, :neighbor_count]
    own_weight = neighbor_count * (1 / SMOOTHING_WEIGHTS[neighbor_count] - 1)
    weights = np.column_stack(
        [np.full(len(rows), own_weight), (indices != rows[:, None]) & (codes[indices] != REMOVED)]
    )
    weights /= weights.sum(axis=1, keepdims=True)
    row_starts = np.arange(len(rows) + 1) * (neighbor_count + 1)
    return csr_array(
        (weights.ravel(), np.column_stack([rows, indices]).ravel(), row_starts), shape=(len(rows), len(codes))
    )


def smooth_points[T: np.floating](
    points: NDArray[T], codes: Int32Array, neighbors: ClassNeighbors | None, neighbor_count: int
) -> NDArray[T]:
    """Move all `points` (rows, dimensions) towards their first `neighbor_count` `neighbors`."""
    if not neighbors or not neighbor_count:
        return points
    matrix = build_smoothing_matrix(np.arange(len(points)), codes, neighbors, neighbor_count)
    smoothed: NDArray[T] = matrix.astype(points.dtype, copy=False) @ points
    return smoothed


def compute_median_neighbor_distance(neighbors: ClassNeighbors) -> float:
    """Return the median of the nonzero `rms_distances`, or 0 if no row has a neighbor."""
    distances = neighbors.rms_distances[neighbors.rms_distances > 0]
    return float(np.median(distances)) if len(distances) else 0.0


def compute_density_factors(neighbors: ClassNeighbors, active_rows: Int64Array) -> Float64Array:
    """Return a factor on λ for every row, which is 1 for the median of `active_rows`.

    It depends on the geometric mean of the neighbors' distances. A row's own distance is excluded, since that of
    a mislabeled row is large. A row without neighbors gets the largest factor.
    """
    distances = neighbors.rms_distances
    log_distances = np.log(distances, out=np.full(len(distances), np.nan), where=distances > 0)
    logs = _average_over_neighbors(log_distances, neighbors.indices)
    measured = logs[active_rows]
    measured = measured[~np.isnan(measured)]
    if not len(measured):
        return np.ones(len(logs))
    logs[np.isnan(logs)] = measured.max()
    factors: Float64Array = np.exp(
        DENSITY_EXPONENT * (logs - np.median(measured)).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    )
    return factors


@kernel
def _average_over_neighbors(values: Float64Array, indices: Int32Array) -> Float64Array:
    """Return each row's mean of `values` (rows,) over its first neighbors, omitting NaN; NaN if none remains."""
    means = np.full(len(indices), np.nan)
    for row in range(len(indices)):
        total, count = 0.0, 0
        for slot in range(DENSITY_NEIGHBOR_COUNT):
            neighbor = indices[row, slot]
            if neighbor != row and not np.isnan(values[neighbor]):
                total += values[neighbor]
                count += 1
        if count:
            means[row] = total / count
    return means
