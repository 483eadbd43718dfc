"""Each vector's Weibull, fitted to its margins: the half-distances to its τ nearest vectors of other classes."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from engines.core.execution import Execution, merge_accumulators
from engines.evm.core.arrays import (
    BoolArray,
    FloatArray,
    Int32Array,
    RowEditor,
    concatenate_fields,
    group_rows,
    iterate_slices,
)
from engines.evm.core.transform import Transform
from engines.evm.data.dataset import REMOVED, Dataset
from engines.evm.neighbors.exact import (
    BLOCK_ROWS,
    NeighborIndex,
    Neighbors,
    make_padding,
    search_pool,
    shuffle_rows,
)
from engines.evm.neighbors.partition import POOL_SIZE, InvertedLists, Partition
from engines.evm.scoring.weibull import fit_weibull
from schemas.common.arrays import Float64Array, Int64Array

ROW, SHAPE, SCALE, TAIL_RADIUS = range(4)

# The journal is compacted once it has this many entries per active row.
_MAX_JOURNAL_GROWTH = 3
_CHECKSUM_ROW_COUNT = 256
# Pooling leaves a tuned vector's own Weibull little weight, so approximate search compares it with fewer rows.
_TUNED_POOL_FACTOR, _MIN_POOLED_TAIL = 12, 75


@dataclass(frozen=True)
class Margins:
    """An update only appends to these arrays, so that versions share their storage."""

    negative_neighbors: Int32Array
    """(rows at the last full fit, τ), padded with each row's own index. Approximate search keeps no columns."""
    journal: Float64Array
    """(entries, 4): a row, its κ and λ, and the squared distance to its τth negative neighbor."""

    @cached_property
    def current(self) -> Float64Array:
        """(rows, 4): each row's last journal entry, up to the last row that has one."""
        rows = self.journal[:, ROW].astype(np.int64)
        if np.array_equal(rows, np.arange(len(rows))):
            return self.journal
        last_entries = np.zeros(rows.max() + 1, np.int64)
        np.maximum.at(last_entries, rows, np.arange(len(rows)))
        return self.journal[last_entries]


class _FittedRows(NamedTuple):
    negative_neighbors: Int32Array
    journal: Float64Array
    checksums: Int64Array
    """(chunks,): of the points and cells from which each chunk was fitted."""

    def merge(self, other: Self, /) -> Self:
        return concatenate_fields(self, other)


@dataclass(frozen=True)
class MarginFitter:
    """Fits the Weibulls of the active rows of `dataset`, at `points`. With a `partition` the search is approximate."""

    dataset: Dataset
    points: FloatArray
    transform: Transform
    tail_size: int
    partition: Partition | None
    execution: Execution

    def fit_all(self, progress: tuple[float, float] | None = None) -> Margins:
        """Fit every active row. With a `progress` span, a job may distribute the work among its workers."""
        rows = self.dataset.active_rows
        fitted = self._fit_rows(rows, rows, make_padding(rows, 0), progress)
        negative_neighbors = make_padding(np.arange(len(self.points)), fitted.negative_neighbors.shape[1])
        negative_neighbors[rows] = fitted.negative_neighbors
        return Margins(negative_neighbors, fitted.journal[fitted.journal[:, ROW].argsort()])

    def refit_rows(self, margins: Margins, is_changed: BoolArray, editor: RowEditor) -> Margins:
        """Return `margins` with the rows of `is_changed`, shape (rows,), fitted again.

        While none of a row's stored negative neighbors is removed, its nearest are among those and the added rows.
        """
        active_rows, fitted_count = self.dataset.active_rows, len(margins.negative_neighbors)
        rows, added_rows = active_rows[is_changed[active_rows]], active_rows[active_rows >= fitted_count]
        hinted_rows = rows[rows < fitted_count] if len(added_rows) and not self.partition else rows[:0]
        is_intact = (self.dataset.codes[margins.negative_neighbors[hinted_rows]] != REMOVED).all(axis=1)
        hinted_rows = hinted_rows[is_intact]
        other_rows, journal = np.setdiff1d(rows, hinted_rows, assume_unique=True), margins.journal
        if len(hinted_rows):
            fitted = self._fit_rows(hinted_rows, added_rows, margins.negative_neighbors[hinted_rows])
            journal = editor.append_rows(journal, fitted.journal)
        if len(other_rows):
            fitted = self._fit_rows(other_rows, active_rows, make_padding(other_rows, 0))
            journal = editor.append_rows(journal, fitted.journal[fitted.journal[:, ROW].argsort()])
        updated = Margins(margins.negative_neighbors, journal)
        if len(journal) > _MAX_JOURNAL_GROWTH * len(active_rows):
            return Margins(margins.negative_neighbors, updated.current[active_rows])
        return updated

    def mark_affected_rows(self, margins: Margins, rows: Int64Array, codes: Int32Array) -> BoolArray:
        """Mark the rows of `margins` whose tail has, or would have, one of `rows`, whose classes are `codes`.

        With approximate search, these are taken to be the rows in the same cells.
        """
        if self.partition:
            return np.isin(self.partition.cells, self.partition.cells[rows])
        fitted_rows = self.dataset.active_rows[self.dataset.active_rows < len(margins.current)]
        nearest = NeighborIndex(np.asarray(self.points, np.float64), rows, codes).search_rows(
            fitted_rows, self.dataset.codes[fitted_rows], 1, self.execution
        )
        is_affected = np.zeros(len(self.points), np.bool_)
        is_affected[fitted_rows] = (nearest.rows[:, 0] != fitted_rows) & (
            nearest.squared_distances[:, 0] <= margins.current[fitted_rows, TAIL_RADIUS] * (1 + 1e-9)
        )
        return is_affected

    def _fit_rows(
        self,
        rows: Int64Array,
        pool: Int64Array,
        hints: Int32Array,
        progress: tuple[float, float] | None = None,
    ) -> _FittedRows:
        count = min(self.tail_size, len(self.dataset.active_rows))
        if self.partition:
            fit_chunk, chunk_count = self._plan_approximate_fit(self.partition, rows, pool, count)
        else:
            fit_chunk, chunk_count = self._plan_exact_fit(rows, pool, hints, count)
        if progress:
            fitted = self.execution.map_reduce(_FittedRows, fit_chunk, range(chunk_count), progress)
            # A worker on another type of processor rounds differently, and may have learned another space.
            if (fitted.checksums == self._checksum).all():
                return fitted
        return merge_accumulators(self.execution.map(fit_chunk, range(chunk_count)))

    def _plan_exact_fit(
        self, rows: Int64Array, pool: Int64Array, hints: Int32Array, count: int
    ) -> tuple[Callable[[int], _FittedRows], int]:
        pool, codes, blocks = (
            shuffle_rows(pool),
            self.dataset.codes,
            list(iterate_slices(len(rows), BLOCK_ROWS)),
        )
        index = NeighborIndex(np.asarray(self.points, np.float64), pool, codes[pool])

        def fit_block(block_index: int) -> _FittedRows:
            block = blocks[block_index]
            neighbors = index.search_block(rows[block], codes[rows[block]], count, hints[block])
            return _FittedRows(neighbors.rows, self._build_journal(rows[block], neighbors), self._checksum)

        return fit_block, len(blocks)

    def _plan_approximate_fit(
        self, partition: Partition, rows: Int64Array, pool: Int64Array, count: int
    ) -> tuple[Callable[[int], _FittedRows], int]:
        is_tuned = self.transform.center is not None
        pool_size = (
            min(_TUNED_POOL_FACTOR * max(count, _MIN_POOLED_TAIL), POOL_SIZE) if is_tuned else POOL_SIZE
        )
        lists, codes = InvertedLists(partition, pool, pool_size), self.dataset.codes
        cells = group_rows(rows, partition.cells)

        def fit_cell(cell_index: int) -> _FittedRows:
            members, journals = cells[cell_index], []
            cell, majority_code = partition.cells[members[0]], np.bincount(codes[members]).argmax()
            # The majority class may fill the nearest cells, so its rows get a pool without it.
            is_majority = codes[members] == majority_code
            searches = [
                (members[is_majority], lists.select_pool(cell, lambda rows: codes[rows] != majority_code))
            ]
            if not is_majority.all():
                minority_pool = np.union1d(lists.select_pool(cell), members[is_majority][:count])
                searches.append((members[~is_majority], minority_pool))
            for queries, candidates in searches:
                neighbors = search_pool(self._load_points, queries, candidates, codes, count, self.execution)
                journals.append(self._build_journal(queries, neighbors))
            return _FittedRows(make_padding(members, 0), np.concatenate(journals), self._checksum)

        return fit_cell, len(cells)

    @cached_property
    def _checksum(self) -> Int64Array:
        sample = self.points[:: len(self.points) // _CHECKSUM_ROW_COUNT + 1]
        cells = self.partition.cells.tobytes() if self.partition else b""
        return np.array([zlib.crc32(sample.tobytes() + cells)])

    def _load_points(self, rows: Int64Array) -> Float64Array:
        return self.points[rows].astype(np.float64)

    def _build_journal(self, rows: Int64Array, neighbors: Neighbors) -> Float64Array:
        # A tail that is not full admits any new negative neighbor, at any distance.
        radii = np.where(neighbors.rows[:, -1] == rows, 1e300, neighbors.squared_distances.max(axis=1))
        shapes, scales = fit_weibull(self.transform.convert_to_distances(neighbors.squared_distances) / 2)
        return np.column_stack([rows, shapes, scales, radii])
