"""Local scores: BIC (Schwarz, 1978) and BDeu (Heckerman, Geiger and Chickering, 1995).

One pass over the rows scores a family together with every family that has one more parent. Each row is a bit
vector of state indicators, which one masked addition per 32 states adds to the counts of the row's family state.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.bayes.network import Mask
from engines.bayes.simd import MASK_BITS, add_masked
from engines.core.jit import kernel
from schemas.common.arrays import Float64Array, Int64Array


class ScoringData(NamedTuple):
    """Complete, weighted rows, the score's parameters, and work buffers."""

    cardinalities: Int64Array  # (variables,)
    columns: NDArray[np.uint16]  # (variables, rows)
    weights: NDArray[np.uint16]  # (rows,)
    chunk_starts: Int64Array  # (chunks + 1,): runs of rows whose total weight fits in 16 bits
    bits: NDArray[
        np.uint32
    ]  # (rows, words): bit 0 is set, and a bit follows for each state but a variable's first
    last_bits: NDArray[np.uint32]  # (variables + 1,): 0, and then each variable's last bit
    penalty: float  # for each free parameter
    equivalent_sample_size: float  # of BDeu; 0 for the penalised log-likelihood
    count_logs: Float64Array  # (total weight + 1,): n log n
    max_cells: int  # in a family's table
    cells: NDArray[np.uint32]  # (rows,)
    chunk_counts: NDArray[
        np.uint16
    ]  # (max_cells × width,), where width is words × MASK_BITS: zeros between calls
    counts: NDArray[np.uint32]  # ((max_cells + 1) × width,): zeros between calls
    cumulative_counts: NDArray[np.uint32]  # (width,)
    bit_terms: Float64Array  # (width,): for each state that has a bit, its part of the log-likelihood


@kernel(inline="always")
def _add_row_bits(data: ScoringData, start: np.uint64, stop: np.uint64, word_count: int) -> None:
    """Add the rows from `start` to `stop` to `chunk_counts`. A constant `word_count` unrolls the inner loop."""
    cells, weights, bits, chunk_counts = data.cells, data.weights, data.bits, data.chunk_counts
    for row in range(start, stop):
        first_vector, weight = np.int64(cells[row]) * word_count, weights[row]
        for word in range(word_count):
            add_masked(chunk_counts, first_vector + word, bits[row, word], weight)


@kernel(_nrt=False)
def _count_cells(data: ScoringData, cell_count: int) -> None:
    """Add the weighted `bits` of each row to `counts`, at its entry of `cells`, which is below `cell_count`."""
    cells, chunk_counts, word_count = data.cells, data.chunk_counts, data.bits.shape[1]
    width = word_count * MASK_BITS
    for chunk in range(len(data.chunk_starts) - 1):
        start, stop = (
            np.uint64(data.chunk_starts[chunk]),
            np.uint64(min(data.chunk_starts[chunk + 1], len(cells))),
        )
        if start >= stop:
            break
        if word_count == 1:
            _add_row_bits(data, start, stop, 1)
        elif word_count == 2:
            _add_row_bits(data, start, stop, 2)
        elif word_count == 3:
            _add_row_bits(data, start, stop, 3)
        else:
            _add_row_bits(data, start, stop, word_count)
        for first in range(0, cell_count * width, width):
            if chunk_counts[first]:
                source, totals = chunk_counts[first : first + width], data.counts[first : first + width]
                for bit in range(width):
                    totals[bit] += source[bit]
                    source[bit] = 0


@kernel(_nrt=False)
def _add_likelihood_terms(
    data: ScoringData, counts: NDArray[np.uint32], sign: float, scores: Float64Array
) -> None:
    """Add `sign` × n log n for one cell's `counts`: to `bit_terms`, and for each first state to `scores`."""
    count_logs, cumulative, terms, last_bits = (
        data.count_logs,
        data.cumulative_counts,
        data.bit_terms,
        data.last_bits,
    )
    running_count = np.uint32(0)
    for bit in range(last_bits[-1] + 1):
        running_count = np.uint32(running_count + counts[bit])
        cumulative[bit] = running_count
        terms[bit] += sign * count_logs[counts[bit]]
    for candidate in range(len(scores) - 1):
        # The cumulative counts wrap around, and their difference is still exact.
        remainder = np.uint32(
            counts[0] + cumulative[last_bits[candidate]] - cumulative[last_bits[1:][candidate]]
        )
        scores[candidate] += sign * count_logs[remainder]


@kernel(_nrt=False)
def _add_bdeu_terms(
    data: ScoringData, counts: NDArray[np.uint32], prior: float, sign: float, scores: Float64Array
) -> None:
    """Add to `scores` the terms of one cell of the table, whose `counts` each candidate parent splits by state."""
    bit, variable_count = 1, len(data.cardinalities)
    for candidate in range(variable_count + 1):
        state_count = data.cardinalities[candidate] if candidate < variable_count else 1
        remainder, total, alpha = np.int64(counts[0]), 0.0, prior / state_count
        log_gamma = math.lgamma(alpha)
        for state in range(state_count):
            count = remainder
            if state < state_count - 1:
                count, bit = np.int64(counts[bit]), bit + 1
            remainder -= count
            if count:
                total += math.lgamma(count + alpha) - log_gamma
        scores[candidate] += sign * total


@kernel(_nrt=False)
def _add_cell_terms(
    data: ScoringData, counts: NDArray[np.uint32], prior: float, sign: float, scores: Float64Array
) -> None:
    if prior:
        _add_bdeu_terms(data, counts, prior, sign, scores)
    else:
        _add_likelihood_terms(data, counts, sign, scores)


@kernel(_nrt=False)
def score_extensions(data: ScoringData, child: int, parents: NDArray[np.int16], scores: Float64Array) -> int:
    """Fill `scores`, (variables + 1,), with the score of `child` given `parents` and each variable, and then none.

    A family with more than `max_cells` scores −∞. Returns the work, in approximate nanoseconds.
    """
    cells, counts, word_count = data.cells, data.counts, data.bits.shape[1]
    cells[:] = 0
    cell_count = 1
    for position in range(len(parents) + 1):
        member = parents[position] if position < len(parents) else child
        radix, column = np.uint32(data.cardinalities[member]), data.columns[member]
        cell_count *= data.cardinalities[member]
        for row in range(len(cells)):
            cells[row] = cells[row] * radix + column[row]
    _count_cells(data, cell_count)

    scores[:] = 0
    data.bit_terms[:] = 0
    width, child_states = word_count * MASK_BITS, data.cardinalities[child]
    row_count, margin = cell_count // child_states, counts[cell_count * width : (cell_count + 1) * width]
    work = len(cells) * (2 + 2 * word_count)
    for table_row in range(row_count):
        for cell in range(table_row * child_states, (table_row + 1) * child_states):
            cell_counts = counts[cell * width : (cell + 1) * width]
            if cell_counts[0]:
                _add_cell_terms(data, cell_counts, data.equivalent_sample_size / cell_count, 1.0, scores)
                for bit in range(width):
                    margin[bit] += cell_counts[bit]
                cell_counts[:] = 0
                work += width * (40 if data.equivalent_sample_size else 5)
        if margin[0]:
            _add_cell_terms(data, margin, data.equivalent_sample_size / row_count, -1.0, scores)
            margin[:] = 0
    scores[-1] += data.bit_terms[0]
    for candidate in range(len(scores) - 1):
        for bit in range(data.last_bits[candidate] + 1, data.last_bits[candidate + 1] + 1):
            scores[candidate] += data.bit_terms[bit]
    for candidate in range(len(scores)):
        state_count = data.cardinalities[candidate] if candidate < len(scores) - 1 else 1
        scores[candidate] -= data.penalty * (cell_count - row_count) * state_count
        if cell_count * state_count > data.max_cells:
            scores[candidate] = -np.inf
    return int(work)


@kernel(_nrt=False)
def find_interacting_parent(
    data: ScoringData,
    child: int,
    parents: NDArray[np.int16],
    candidates: Mask,
    threshold: float,
    scores: Float64Array,
) -> bool:
    """Find a candidate that, together with a later one, gives `child` a score above `threshold`.

    Each of `candidates`, (variables,), is cleared in turn and tried as the last entry of `parents`, where the one
    found remains. Returns whether there is one. `scores` is a work buffer.
    """
    for first in range(len(candidates)):
        if candidates[first]:
            candidates[first], parents[-1] = False, first
            score_extensions(data, child, parents, scores)
            for second in range(first + 1, len(candidates)):
                if candidates[second] and scores[second] > threshold:
                    return True
    return False
