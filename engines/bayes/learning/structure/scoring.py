"""Preparing rows for the scoring kernel."""

import mmap
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from engines.bayes.learning.cases import WeightedCases
from engines.bayes.learning.scores import ScoreFunction
from engines.bayes.learning.structure.score_kernels import ScoringData
from engines.bayes.network import compute_offsets
from engines.bayes.simd import MASK_BITS
from schemas.common.arrays import Int64Array

# A larger table would need millions of rows to be estimated.
_MAX_FAMILY_CELLS = 2**16
# The counts of one pass take at most 96 MB.
_MAX_COUNTERS = 2**24
# Rows are counted in 16-bit lanes, in chunks of this total weight.
_CHUNK_WEIGHT = 2**16 - 1


def allocate_lazy_zeros(length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return `length` page-aligned zeros that cost nothing until used. `np.zeros` may clear recycled memory."""
    return np.frombuffer(mmap.mmap(-1, length * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY), dtype)


def _split_weights(weights: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Split `weights` at each multiple of `_CHUNK_WEIGHT` in their running total.

    Returns the offsets of the parts in that total, followed by the total, and the index in `weights` of each part.
    """
    offsets = compute_offsets(weights)
    candidates = np.sort(np.append(offsets, np.arange(0, offsets[-1], _CHUNK_WEIGHT)), kind="stable")
    part_offsets = candidates[np.diff(candidates, prepend=-1) > 0]
    return part_offsets, np.searchsorted(offsets, part_offsets[:-1], side="right") - 1


def _pack_indicator_bits(columns: NDArray[np.uint16], last_bits: Int64Array) -> NDArray[np.uint32]:
    """Return `ScoringData.bits` for `columns`, (variables, rows), and their `last_bits`."""
    words = np.zeros((last_bits[-1] // MASK_BITS + 1, columns.shape[1]), np.uint32)
    words[0] = 1
    for column, (previous_bit, last_bit) in zip(columns, pairwise(last_bits.tolist()), strict=True):
        bits = np.arange(previous_bit, last_bit + 1)
        word_indices, shifts = np.divmod(bits, MASK_BITS)
        masks = (1 << shifts) * (bits > previous_bit)
        for word in range(word_indices[0], word_indices[-1] + 1):
            words[word] |= (masks * (word_indices == word)).astype(np.uint32).take(column)
    return np.ascontiguousarray(words.T)


def build_scoring_data(data: WeightedCases, cardinalities: Int64Array, score: ScoreFunction) -> ScoringData:
    """Prepare the complete cases `data`, whose variables have `cardinalities`, for scoring by `score`."""
    offsets, rows = _split_weights(data.weights.astype(np.int64))
    columns, last_bits = np.ascontiguousarray(data.cases[rows].T), compute_offsets(cardinalities - 1)
    bits = _pack_indicator_bits(columns, last_bits)
    width, totals = bits.shape[1] * MASK_BITS, np.arange(offsets[-1] + 1.0)
    max_cells = min(_MAX_FAMILY_CELLS, _MAX_COUNTERS // width)
    return ScoringData(
        cardinalities=cardinalities,
        columns=columns,
        weights=np.diff(offsets).astype(np.uint16),
        chunk_starts=np.append(np.flatnonzero(offsets[:-1] % _CHUNK_WEIGHT == 0), len(rows)),
        bits=bits,
        last_bits=last_bits.astype(np.uint32),
        penalty=score.penalty,
        equivalent_sample_size=score.equivalent_sample_size,
        count_logs=totals * np.log(np.maximum(totals, 1)),
        max_cells=max_cells,
        cells=np.empty(len(rows), np.uint32),
        chunk_counts=allocate_lazy_zeros(max_cells * width, np.uint16),
        counts=allocate_lazy_zeros((max_cells + 1) * width, np.uint32),
        cumulative_counts=np.empty(width, np.uint32),
        bit_terms=np.empty(width),
    )
