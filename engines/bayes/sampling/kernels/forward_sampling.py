"""The interpreter of sampling programs.

Draws are made node by node for a block of cases, so that each loop is short, has no branch and reads one
table. Indices are unsigned, which removes numba's check for negative indices.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.bayes.sampling.kernels.alias_method import UInt32Array, draw_states, gather_entries
from engines.bayes.simd import LANES, add_slice
from engines.core.jit import kernel
from engines.core.random import Stream, fill_words
from engines.core.vector_math import exp
from schemas.common.arrays import Float64Array, Int64Array

Cases = NDArray[np.uint16]
"""(slots, cases): the state of each variable in each case."""

# Opcodes: what a step does with the table row that its parents' states select.
DRAW = 0  # Draw its node from the row.
ACCEPT = 1  # Keep the case with the row's one probability.
WEIGH = 2  # Multiply the case's weight by the row's one number.
MULTIPLY = 3  # Multiply the row into a running product over its node's states.
DRAW_PRODUCT = 4  # The same; then draw the node from that product, and multiply the weight by its sum.

MAX_THRESHOLD = 2**32 - 1
"""The threshold of probability 1. A random word is made at least 1, so that a threshold of 0 means never."""

# A weight this far below the maximum is negligible at any sample size, and its fourth power is still a float.
_MIN_LOG_WEIGHT = -128.0
# A product of sums cannot overflow until the product of their term counts exceeds this.
_MAX_SCALE = 1e290
# From this row length, one vector addition for each case is faster than a gather for each state.
_MIN_VECTOR_WIDTH = 6


class Program(NamedTuple):
    """A sampler as a list of steps. Each table has a row for each combination of its step's parents."""

    opcodes: Int64Array  # (steps,)
    nodes: Int64Array  # (steps,): the slot that is drawn
    widths: Int64Array  # (steps,): the length of a row
    parent_starts: Int64Array  # (steps + 1,)
    parents: Int64Array  # (arcs,): slots, the last changing fastest
    threshold_starts: Int64Array  # (steps + 1,)
    thresholds: UInt32Array  # alias tables for DRAW; for ACCEPT, probabilities times MAX_THRESHOLD
    log_starts: Int64Array  # (steps + 1,)
    logs: Float64Array  # the tables of the other opcodes, as logarithms, and then `LANES` zeros
    cardinalities: Int64Array  # (slots,)


class Block(NamedTuple):
    """The states and work buffers of an even number of cases."""

    states: Cases
    log_weights: Float64Array  # (cases,)
    rows: UInt32Array  # (cases,)
    words: NDArray[np.uint64]  # (cases / 2,)
    bits: UInt32Array  # (cases,): a view of `words`
    entries: UInt32Array  # (cases,)
    product: Float64Array  # (the widest product + LANES, cases)
    row_sums: Float64Array  # (⌈the widest product / LANES⌉, cases × LANES): zeros between products
    scales: Float64Array  # (cases,): factors of the weights whose logarithms have yet to be taken


@kernel(_nrt=False)
def find_rows(states: Cases, parents: Int64Array, cardinalities: Int64Array, rows: UInt32Array) -> None:
    """Fill `rows`, (cases,), with each case's row index in a table over the slots `parents`."""
    rows[:] = 0
    for parent in parents:
        count, column = np.uint32(cardinalities[parent]), states[parent]
        for case in range(len(rows)):
            rows[case] = rows[case] * count + column[case]


@kernel(inline="always")
def _exponentiate_or_flush(log: float) -> float:
    value = exp(log if log > _MIN_LOG_WEIGHT else _MIN_LOG_WEIGHT)
    return value if log > _MIN_LOG_WEIGHT else 0.0


@kernel(_nrt=False, fastmath={"contract"})
def exponentiate_in_place(logs: Float64Array) -> None:
    """Replace `logs`, which are at most 0, by their exponentials."""
    for case in range(len(logs)):
        logs[case] = _exponentiate_or_flush(logs[case])


@kernel(_nrt=False)
def add_logs(logs: Float64Array, width: int, rows: UInt32Array, sums: Float64Array) -> None:
    """Add `logs[rows * width]` to `sums`, (cases,). Pass `logs[s:]` for column s of the table."""
    stride = np.uint32(width)
    for case in range(len(rows)):
        sums[case] += logs[rows[case] * stride]


@kernel(_nrt=False)
def _add_rows(logs: Float64Array, width: int, rows: UInt32Array, row_sums: Float64Array) -> None:
    """Add each case's row of `logs` to `row_sums`. The lanes past `width` take values that are never used."""
    for first in range(0, width, LANES):
        sums = row_sums[first // LANES]
        for case in range(len(rows)):
            add_slice(sums, case, logs, np.int64(rows[case]) * width + first)


@kernel(_nrt=False)
def _transpose_row_sums(row_sums: Float64Array, width: int, product: Float64Array) -> None:
    """Move `row_sums` to the first `width` rows of `product`, and leave zeros."""
    for first in range(0, width, LANES):
        sums, logs = row_sums[first // LANES], product[first : first + LANES]
        for case in range(product.shape[1]):
            for lane in range(LANES):
                logs[lane, case] = sums[np.uint64(case * LANES + lane)]
        sums[:] = 0


@kernel(_nrt=False, fastmath={"contract"})
def _accumulate_exponentials(logs: Float64Array, maxima: Float64Array, totals: Float64Array) -> None:
    """Add exp(`logs` − `maxima`) to `totals`, and replace `logs` by the new totals."""
    for case in range(len(logs)):
        logs[case] = totals[case] = totals[case] + _exponentiate_or_flush(logs[case] - maxima[case])


@kernel(_nrt=False)
def _draw_product(block: Block, width: int, drawn: Cases) -> None:
    """Draw in proportion to the exponentials of the first `width` rows of the product."""
    product, maxima = block.product, block.product[width]
    log_weights, scales = block.log_weights, block.scales
    maxima[:] = -1e300
    for state in range(width):
        logs = product[state]
        for case in range(len(drawn)):
            maxima[case] = np.fmax(maxima[case], logs[case])  # `max` would be a masked store.
    total, bits = product[width + 1], block.bits
    total[:] = 0
    for state in range(width):
        _accumulate_exponentials(product[state], maxima, total)
    for case in range(len(drawn)):
        log_weights[case] += maxima[case]
        scales[case] *= total[case]
    for case in range(len(drawn)):
        total[case] *= (bits[case] + 0.5) * 2.0**-32
    drawn[:] = 0
    for state in range(width - 1):
        sums = product[state]
        for case in range(len(drawn)):
            drawn[case] += total[case] > sums[case]


@kernel(_nrt=False)
def _absorb_scales(block: Block) -> None:
    for case in range(len(block.scales)):
        block.log_weights[case] += math.log(block.scales[case])
        block.scales[case] = 1.0


@kernel(_nrt=False)
def run_program(program: Program, block: Block, stream: Stream) -> None:
    """Run the steps of `program` on every case of `block`. Slots that no step draws keep their states."""
    states, log_weights = block.states, block.log_weights
    rows, bits, entries = block.rows, block.bits, block.entries
    log_weights[:] = 0
    scale = 1.0
    for step in range(len(program.opcodes)):
        opcode, node, width = program.opcodes[step], program.nodes[step], program.widths[step]
        parents = program.parents[program.parent_starts[step] : program.parent_starts[step + 1]]
        thresholds = program.thresholds[program.threshold_starts[step] : program.threshold_starts[step + 1]]
        logs = program.logs[program.log_starts[step] :]
        find_rows(states, parents, program.cardinalities, rows)
        if opcode != WEIGH and opcode != MULTIPLY:
            fill_words(stream, block.words)
        if opcode == DRAW:
            draw_states(thresholds, width, rows, bits, entries, states[node])
        elif opcode == ACCEPT:
            gather_entries(thresholds, rows, entries)
            for case in range(len(rows)):
                log_weights[case] += 0.0 if max(bits[case], np.uint32(1)) <= entries[case] else -np.inf
        elif opcode == WEIGH:
            add_logs(logs, 1, rows, log_weights)
        else:
            if width >= _MIN_VECTOR_WIDTH:
                _add_rows(logs, width, rows, block.row_sums)
            else:
                for state in range(width):
                    if step == 0 or program.opcodes[step - 1] != MULTIPLY:
                        block.product[state][:] = 0
                    add_logs(logs[state:], width, rows, block.product[state])
            if opcode == DRAW_PRODUCT:
                if width >= _MIN_VECTOR_WIDTH:
                    _transpose_row_sums(block.row_sums, width, block.product)
                _draw_product(block, width, states[node])
                scale *= width + 1
        if scale > (_MAX_SCALE if step + 1 < len(program.opcodes) else 1):
            _absorb_scales(block)
            scale = 1.0
