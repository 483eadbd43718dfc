"""A k-means partition of the points into cells: the coarse quantizer of an inverted file (Jégou et al., 2011).

Approximate training compares the rows of a cell with a pool of rows from the nearest cells.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from engines.core.execution import Execution
from engines.evm.core.arrays import BoolArray, Float32Array, iterate_slices, sample_rows
from schemas.common.arrays import Int64Array

POOL_SIZE = 3072
_KMEANS_ROWS_PER_CELL, _KMEANS_ITERATIONS = 32, 8
# The centroid of fewer rows would disclose them after they are erased.
_MIN_CELL_ROWS = 4
_CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Partition:
    centroids: Float32Array  # (cells, dimensions)
    cells: NDArray[np.uint16]  # (rows,)
    fitted_row_count: int
    """The number of rows at the last full fit. Later rows are indexed separately."""
    probe_count: int = 1
    """The number of cells that a prediction scans."""


class InvertedLists:
    """`rows`, grouped by their cell of `partition`, from which pools of `pool_size` rows are selected."""

    def __init__(self, partition: Partition, rows: Int64Array, pool_size: int = POOL_SIZE) -> None:
        self._pool_size = pool_size
        self._centroids, cells = partition.centroids, partition.cells[rows]
        self._rows = rows[np.argsort(cells, kind="stable")]
        sizes = np.bincount(cells, minlength=len(partition.centroids))
        self._starts, self._nonempty_cells = np.append(0, np.cumsum(sizes)), np.flatnonzero(sizes)

    def select_pool(self, cell: int, accept: Callable[[Int64Array], BoolArray] | None = None) -> Int64Array:
        """Return up to `pool_size` rows that `accept` allows, from the cells nearest to `cell`."""
        differences = self._centroids[self._nonempty_cells] - self._centroids[cell]
        chunks, size = [self._rows[:0]], 0
        for other in self._nonempty_cells[np.argsort(np.vecdot(differences, differences), kind="stable")]:
            rows = self._rows[self._starts[other] : self._starts[other + 1]]
            chunks.append(sample_rows(rows[accept(rows)] if accept else rows, self._pool_size - size))
            size += len(chunks[-1])
            if size == self._pool_size:
                break
        return np.concatenate(chunks)


def import_faiss() -> ModuleType:
    """Import faiss, which is large, and limit it to the calling thread, so that results are reproducible."""
    import faiss

    faiss.omp_set_num_threads(1)
    return faiss


def fit_partition(points: Float32Array, rows: Int64Array, execution: Execution) -> Partition:
    """Run k-means on a sample of `points[rows]`, with about 2√n cells, and assign all `points` to them."""
    cell_count = max(1, min(2 * math.isqrt(len(rows)), len(rows) // _KMEANS_ROWS_PER_CELL))
    sample = points[sample_rows(rows, cell_count * _KMEANS_ROWS_PER_CELL)]
    center = sample.mean(axis=0)
    sample -= center
    kmeans = import_faiss().Kmeans(
        sample.shape[1], cell_count, niter=_KMEANS_ITERATIONS, seed=0, min_points_per_centroid=1
    )
    kmeans.train(sample)
    sizes = np.bincount(assign_cells(kmeans.centroids, sample, execution), minlength=cell_count)
    centroids = kmeans.centroids[sizes >= min(_MIN_CELL_ROWS, int(sizes.max()))] + center
    return Partition(centroids, assign_cells(centroids, points, execution), len(points))


def assign_cells(centroids: Float32Array, points: Float32Array, execution: Execution) -> NDArray[np.uint16]:
    """Return the index of the nearest of `centroids` (cells, dimensions) for each of `points` (n, dimensions)."""
    center = centroids.mean(axis=0)
    centered = centroids - center
    half_norms = np.vecdot(centered, centered) / 2

    def assign_chunk(chunk: slice) -> NDArray[np.uint16]:
        products = (points[chunk] - center) @ centered.T
        products -= half_norms
        cells: NDArray[np.uint16] = products.argmax(axis=1).astype(np.uint16)
        return cells

    return np.concatenate(execution.map(assign_chunk, list(iterate_slices(len(points), _CHUNK_ROWS))))
