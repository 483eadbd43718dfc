"""The forward and backward passes of a circuit, over `LANES` cases at a time.

Every value and every derivative of a Bayesian network's circuit is at most 1, so underflow loses at most 1e-308
per term. A case whose roots are all above `_MIN_ROOT` is therefore accurate without rescaling. Any other case is
recomputed alone in log space.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from engines.bayes.circuit.compile_kernels import (
    MISSING,
    TOO_MANY_TERMS,
    CaseMatrix,
    Circuit,
    emit_circuit,
    plan_contractions,
)
from engines.bayes.network import Mask, NetworkArrays
from engines.bayes.simd import LANES, multiply_add
from engines.core.jit import kernel
from schemas.common.arrays import Float64Array, Int64Array

_MIN_ROOT = 1e-250
# The derivative in an entry of 0 is unbounded. This cap keeps sums of derivatives finite.
_MAX_LOG_DERIVATIVE = 600.0


class CaseInputs(NamedTuple):
    """The cases, and what to compute for each."""

    cases: CaseMatrix
    weights: Float64Array  # (cases,)
    gradient_rows: Int64Array  # (cases,): the row of `gradients` that a case adds to, or -1
    targets: Int64Array
    log_tables: Float64Array  # (entries,)


class CaseResults(NamedTuple):
    """An impossible case has a `log_evidence` of −∞, and one beyond `MAX_TERMS` NaN. Neither has other results."""

    log_evidence: Float64Array  # (cases,)
    posteriors: Float64Array  # (cases, the targets' states)
    gradients: Float64Array  # (gradient rows, entries): Σ weight × ∂ log P(case) / ∂ entry
    moments: Float64Array  # (2, entries), or (0, entries) to skip them
    """With c = P(entry's family state | case) and m its sum over the table row: Σ weight × c (c − 2 m entry), and
    Σ weight × m², at the row's first entry."""


class _Workspace(NamedTuple):
    """A slot has `width` consecutive values: `LANES`, or one in log space."""

    width: Any
    values: Float64Array
    derivatives: Float64Array
    offsets: Int64Array  # (nodes × LANES,): what the observed variables add to a table's `entries`


@kernel
def _allocate_aligned(size: int) -> Float64Array:
    """Return `size` zeros that start at a cache line."""
    buffer = np.zeros(size + LANES)
    start = -np.int64(buffer.ctypes.data // 8) % LANES
    return buffer[start : start + size]


@kernel(_nrt=False)
def _add_logs(first: float, second: float) -> float:
    high, low = max(first, second), min(first, second)
    return high if low == -np.inf else high + math.log1p(math.exp(low - high))


@kernel(_nrt=False)
def _load_leaves(
    network: NetworkArrays,
    tables: Float64Array,
    circuit: Circuit,
    cases: CaseMatrix,
    workspace: _Workspace,
    is_reload: bool,
) -> None:
    """Fill the slots of the tables and indicators. With `is_reload`, tables common to all cases are kept."""
    width, values, _, offsets = workspace
    node_count, slot_starts = len(network.cardinalities), circuit.slot_starts
    zero, one = (0.0, 1.0) if width == LANES else (-np.inf, 0.0)
    for node in range(node_count):
        first, last = slot_starts[node], slot_starts[node + 1]
        is_constant = last - first == network.table_starts[node + 1] - network.table_starts[node]
        for lane in range(0 if first == last or (is_constant and is_reload) else len(cases)):
            offset = 0
            for arc in range(network.parent_starts[node], network.parent_starts[node + 1]):
                parent = network.parents[arc]
                offset = (
                    offset * network.cardinalities[parent]
                    + (not circuit.is_free[parent]) * cases[lane, parent]
                )
            offset = offset * network.cardinalities[node] + (not circuit.is_free[node]) * cases[lane, node]
            offsets[node * LANES + lane] = offset
            for slot in range(first, last):
                values[np.uint64(slot * width + lane)] = tables[
                    np.uint64(circuit.entries[np.uint64(slot)] + offset)
                ]
        first = slot_starts[node_count + node]
        for state in range(slot_starts[node_count + node + 1] - first):
            for lane in range(len(cases)):
                is_possible = (cases[lane, node] == state) | (cases[lane, node] == MISSING)
                values[np.uint64((first + state) * width + lane)] = one if is_possible else zero


@kernel(_nrt=False)
def _run_forward(circuit: Circuit, workspace: _Workspace, log_evidence: Float64Array) -> None:
    """Evaluate the terms, and fill `log_evidence`, (cases,), with NaN where a root may have underflowed."""
    terms, width, values = circuit.terms, workspace.width, workspace.values
    values[circuit.slot_starts[2 * len(circuit.is_free)] * width :] = 0.0 if width == LANES else -np.inf
    if width == 1:
        for term in range(len(terms)):
            product = values[terms[term, 1]] + values[terms[term, 2]]
            values[terms[term, 0]] = _add_logs(values[terms[term, 0]], product)
        log_evidence[0] = 0.0
        for root in circuit.roots:
            log_evidence[0] += values[root]
        return
    for term in range(len(terms)):
        multiply_add(values, terms[term, 0], values, terms[term, 1], values, terms[term, 2])
    for lane in range(len(log_evidence)):
        log_total, product = 0.0, 1.0
        for root in circuit.roots:
            value = values[root * LANES + lane]
            product *= value if value >= _MIN_ROOT else np.nan
            if product < 1e-50:  # The next root could make it subnormal.
                log_total, product = log_total + math.log(product), 1.0
        log_evidence[lane] = log_total + math.log(product)


@kernel(_nrt=False)
def _run_backward(circuit: Circuit, workspace: _Workspace) -> None:
    """Fill `derivatives` with ∂ log P(case) / ∂ slot. In log space, both arrays' leaves are then exponentiated."""
    width, values, derivatives, _ = workspace
    terms = circuit.terms
    derivatives[:] = 0.0 if width == LANES else -np.inf
    for root in circuit.roots:
        for index in range(root * width, (root + 1) * width):
            derivatives[index] = 1 / values[index] if width == LANES else -values[index]
    if width == LANES:
        for term in range(len(terms) - 1, -1, -1):
            product, left, right = (
                terms[np.uint64(term), 0],
                terms[np.uint64(term), 1],
                terms[np.uint64(term), 2],
            )
            multiply_add(derivatives, left, derivatives, product, values, right)
            multiply_add(derivatives, right, derivatives, product, values, left)
        return
    for term in range(len(terms) - 1, -1, -1):
        product, left, right = terms[term, 0], terms[term, 1], terms[term, 2]
        derivatives[left] = _add_logs(derivatives[left], derivatives[product] + values[right])
        derivatives[right] = _add_logs(derivatives[right], derivatives[product] + values[left])
    for slot in range(circuit.slot_starts[2 * len(circuit.is_free)]):
        values[slot] = math.exp(values[slot])
        derivatives[slot] = math.exp(min(derivatives[slot], _MAX_LOG_DERIVATIVE))


@kernel(_nrt=False)
def _collect_results(
    network: NetworkArrays,
    circuit: Circuit,
    inputs: CaseInputs,
    results: CaseResults,
    workspace: _Workspace,
    first_case: int,
    case_count: int,
) -> None:
    """Write the posteriors, gradients and moments of each case of the block that has a finite `log_evidence`."""
    width, values, derivatives, offsets = workspace
    node_count, slot_starts = len(circuit.is_free), circuit.slot_starts
    for lane in range(case_count):
        case = first_case + lane
        if not results.log_evidence[case] > -np.inf:
            continue
        posteriors, column = results.posteriors[case], 0
        for target in inputs.targets:
            state_count, first = network.cardinalities[target], slot_starts[node_count + target]
            if inputs.cases[case, target] != MISSING:
                posteriors[column + inputs.cases[case, target]] = 1.0
            else:
                for state in range(state_count):
                    derivative = derivatives[np.uint64((first + state) * width + lane)]
                    posteriors[np.uint64(column + state)] = min(derivative, 1.0)
            column += state_count
        if inputs.gradient_rows[case] < 0:
            continue
        gradient, weight = results.gradients[inputs.gradient_rows[case]], inputs.weights[case]
        for node in range(node_count):
            offset = offsets[node * LANES + lane]
            for slot in range(slot_starts[node], slot_starts[node + 1]):
                entry = np.uint64(circuit.entries[np.uint64(slot)] + offset)
                gradient[entry] += weight * derivatives[np.uint64(slot * width + lane)]
        for node in range(node_count if len(results.moments) else 0):
            row_length = network.cardinalities[node] if circuit.is_free[node] else 1
            for first in range(slot_starts[node], slot_starts[node + 1], row_length):
                mass, sum_of_squares, cross_term = 0.0, 0.0, 0.0
                for index in range(first * width + lane, (first + row_length) * width, width):
                    probability = values[index] * derivatives[index]
                    mass, sum_of_squares = mass + probability, sum_of_squares + probability**2
                    cross_term += probability * values[index]
                row_start = circuit.entries[first] + offsets[node * LANES + lane]
                row_start -= (not circuit.is_free[node]) * inputs.cases[case, node]
                results.moments[0, row_start] += weight * (sum_of_squares - 2 * mass * cross_term)
                results.moments[1, row_start] += weight * mass**2


@kernel
def propagate_cases(
    network: NetworkArrays, circuit: Circuit, inputs: CaseInputs, results: CaseResults, start: int, stop: int
) -> None:
    """Run the cases from `start` to `stop` of `inputs` through `circuit`, and add to `results`."""
    slot_count, offset_count = circuit.slot_starts[-1], len(circuit.is_free) * LANES
    values, derivatives = _allocate_aligned(slot_count * LANES), _allocate_aligned(slot_count * LANES)
    linear = _Workspace(np.int64(LANES), values, derivatives, np.zeros(offset_count, np.int64))
    logarithmic = _Workspace(np.int64(1), np.empty(slot_count), np.empty(slot_count), linear.offsets)
    for block_start in range(start, stop, LANES):
        block_stop = min(block_start + LANES, stop)
        # The first iteration is the whole block, and the others recompute single cases.
        for case in range(block_start - 1, block_stop):
            is_block = case < block_start
            if is_block or math.isnan(results.log_evidence[case]):
                first, last = (block_start, block_stop) if is_block else (case, case + 1)
                workspace, tables = (linear, network.tables) if is_block else (logarithmic, inputs.log_tables)
                _load_leaves(
                    network, tables, circuit, inputs.cases[first:last], workspace, is_block and first > start
                )
                _run_forward(circuit, workspace, results.log_evidence[first:last])
                if is_block or results.log_evidence[case] > -np.inf:
                    _run_backward(circuit, workspace)
                    _collect_results(network, circuit, inputs, results, workspace, first, last - first)


@kernel
def propagate_cases_separately(
    network: NetworkArrays,
    order: Int64Array,
    is_required: Mask,
    inputs: CaseInputs,
    results: CaseResults,
    start: int,
    stop: int,
) -> None:
    """Like `propagate_cases`, with a circuit for each case, over its evidence, `is_required` and their ancestors."""
    is_missing, is_needed = is_required.copy(), is_required.copy()
    for case in range(start, stop):
        for node in range(len(order)):
            is_missing[node] = inputs.cases[case, node] == MISSING
            is_needed[node] = is_required[node] or not is_missing[node]
        plan = plan_contractions(network, order, is_missing, is_needed)
        if plan.term_count == TOO_MANY_TERMS:
            results.log_evidence[case] = np.nan
        else:
            propagate_cases(network, emit_circuit(network, plan), inputs, results, case, case + 1)
