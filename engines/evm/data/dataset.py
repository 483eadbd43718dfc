"""The training rows, and their division into folds."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from engines.evm.core.arrays import BoolArray, FloatArray, Int32Array, UInt64Array, group_rows
from schemas.common.arrays import Int64Array

REMOVED = -1

_FOLD_COUNT = 5
# From this many distinct rows, one fold is enough for model selection and calibration.
_MIN_ROWS_FOR_ONE_FOLD = 4000
# A rate of 5% then has a standard error of half a point, and further rows are worth more in training.
_HELD_OUT_ROW_COUNT = 2000
# A lower rate needs more rows: enough to expect this many rejections.
_EXPECTED_REJECTION_COUNT = 20
# Several folds are used until they hold this many rows.
_CROSS_VALIDATED_ROW_COUNT = 1000


@dataclass(frozen=True)
class Dataset:
    """Every row received since the first fit, in order, so that an index never changes."""

    vectors: FloatArray  # (rows, dimensions)
    codes: Int32Array
    """(rows,): an index into the model's classes, `class_count` for a known negative, or REMOVED."""
    class_count: int
    fingerprints: UInt64Array  # (rows,)
    duplicate_groups: Int32Array = field(default_factory=lambda: np.empty(0, np.int32))
    """For the rows of the last full fit, a row number that near-duplicates share; empty if there are none."""

    @cached_property
    def active_rows(self) -> Int64Array:
        """The rows that have not been removed."""
        return np.flatnonzero(self.codes != REMOVED)

    @cached_property
    def has_negatives(self) -> bool:
        return bool((self.codes == self.class_count).any())

    @cached_property
    def representatives(self) -> Int32Array:
        """(rows,): the first active row of the same class that each row duplicates, exactly or nearly."""
        rows, representatives = self.active_rows, np.arange(len(self.codes), dtype=np.int32)
        keys = self.fingerprints[rows] + self.codes[rows].astype(np.uint64)
        ordered = np.sort(keys)
        if (ordered[1:] == ordered[:-1]).any():
            representatives[rows] = _find_first_occurrences(rows, keys)
        if len(self.duplicate_groups):
            groups = np.append(self.duplicate_groups, np.arange(len(self.duplicate_groups), len(self.codes)))
            representatives[rows] = _find_first_occurrences(rows, groups[representatives[rows]])
        return representatives

    @cached_property
    def distinct_rows(self) -> Int64Array:
        """The active rows that duplicate no earlier one."""
        return np.compress(self.representatives[self.active_rows] == self.active_rows, self.active_rows)

    @cached_property
    def class_sizes(self) -> Int64Array:
        """(`class_count` + 1,): the number of distinct rows of each class, and then of known negatives."""
        return np.bincount(self.codes[self.distinct_rows], minlength=self.class_count + 1)

    def remove_rows(self, mask: BoolArray) -> Dataset:
        """Return a copy in which the rows of `mask`, shape (rows,), are marked REMOVED."""
        return replace(self, codes=np.where(mask, np.int32(REMOVED), self.codes))

    def select_rows(self, rows: Int64Array) -> Dataset:
        """Return a dataset of only the distinct `rows`, numbered from 0."""
        return Dataset(self.vectors[rows], self.codes[rows], self.class_count, self.fingerprints[rows])

    def group_by_class(self, rows: Int64Array) -> list[Int64Array]:
        """Split the active `rows` by class, keeping their order."""
        return group_rows(rows, self.codes)

    def make_folds(self, false_reject_rate: float, required_rows: Int64Array) -> list[BoolArray]:
        """Return a mask over the rows for each fold: one fold for a large dataset, several for a small one.

        The folds are stratified, and hold neither known negatives nor a class's only row. Duplicates share a
        fold, since a row with a duplicate in training scores higher than a new input would. The distinct
        `required_rows` are all held out, in each class of which they are a minority.
        """
        codes, sizes = self.codes[self.distinct_rows], self.class_sizes
        order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
        eligible = self.distinct_rows[order[(sizes[codes[order]] > 1) & (codes[order] < self.class_count)]]
        if not len(eligible):
            return []
        target_count = _EXPECTED_REJECTION_COUNT / false_reject_rate
        fold_count = max(_FOLD_COUNT, int(len(eligible) / max(_HELD_OUT_ROW_COUNT, target_count)))
        if len(eligible) < _MIN_ROWS_FOR_ONE_FOLD:
            target_count = max(target_count, _CROSS_VALIDATED_ROW_COUNT)
        used_count = math.ceil(min(target_count * fold_count / len(eligible), fold_count, len(eligible)))
        folds = np.full(len(self.codes), -1)
        folds[eligible] = np.arange(len(eligible)) % fold_count
        is_minority = 2 * np.bincount(self.codes[required_rows], minlength=len(sizes)) < sizes
        folds[required_rows[is_minority[self.codes[required_rows]]]] %= used_count
        return [folds[self.representatives] == fold for fold in range(used_count)]


def compute_large_class_size(sizes: Int64Array) -> int:
    """Return the one of the classes' `sizes` that is at the upper quartile of the rows."""
    ordered = np.sort(sizes)
    return int(ordered[np.cumsum(ordered).searchsorted(0.75 * sizes.sum())])


def _find_first_occurrences(rows: Int64Array, keys: NDArray[np.generic]) -> Int64Array:
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first_indices][inverse]
