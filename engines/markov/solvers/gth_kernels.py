"""The dense steps of GTH elimination."""

import numpy as np

from engines.core.jit import kernel
from engines.markov.solvers.graph_kernels import Graph
from schemas.common.arrays import Float64Array, Int64Array


@kernel
def compute_fundamental_matrix(block: Float64Array, low: int, high: int) -> Float64Array:
    """Entry (i, j) is the expected visits to j from i, before the chain leaves the states `low` to `high`.

    This is Gauss-Jordan inversion in place, but for the pivot: not 1 − Pₖₖ, but the sum of the rest of row k.
    The states before `low` are already eliminated.
    """
    size = high - low
    work, exits = np.empty((size, size)), np.zeros(size)
    for i in range(size):
        for j in range(size):
            work[i, j] = block[low + i, low + j]
        for flow in block[low + i, high:]:
            exits[i] += flow
    row = np.empty(size)
    for k in range(size):
        pivot = exits[k]
        for j in range(k + 1, size):
            pivot += work[k, j]
        work[k, k] = 1.0
        exits[k] /= pivot
        for j in range(size):
            row[j] = work[k, j] = work[k, j] / pivot
        for i in range(size):
            flow = work[i, k]
            if i != k and flow != 0:
                work[i, k] = 0.0
                exits[i] += flow * exits[k]
                for j in range(size):
                    work[i, j] += flow * row[j]
    return work


@kernel
def restrict_chain(transition: Graph, states: Int64Array) -> tuple[Graph, Float64Array]:
    """Return `transition` among the ascending `states`, renumbered, and each one's probability of leaving them."""
    indices = np.full(len(transition.starts) - 1, -1, np.int32)
    for index, state in enumerate(states):
        indices[state] = index
    starts, exits, count = np.zeros(len(states) + 1, np.int32), np.zeros(len(states)), 0
    targets, weights = np.empty(len(transition.targets), np.int32), np.empty(len(transition.targets))
    for index, state in enumerate(states):
        # Unsigned indices spare numba its test for negative ones.
        for edge in range(np.uint32(transition.starts[state]), np.uint32(transition.starts[state + 1])):
            target = indices[np.uint32(transition.targets[edge])]
            if target >= 0:
                targets[count], weights[count] = target, transition.weights[edge]
                count += 1
            else:
                exits[index] += transition.weights[edge]
        starts[index + 1] = count
    return Graph(starts, targets[:count], weights[:count]), exits


@kernel
def add_edges(
    block: Float64Array,
    forward: Graph,
    backward: Graph,
    members: Int64Array,
    pivot_count: int,
    slots: Int64Array,
) -> None:
    """Add the edges that have one end among the first `pivot_count` of `members`, and the other no earlier."""
    for slot, state in enumerate(members):
        slots[state] = slot
    for slot, state in enumerate(members[:pivot_count]):
        row, first_member = block[slot], members[0]
        for edge in range(np.uint32(forward.starts[state]), np.uint32(forward.starts[state + 1])):
            if forward.targets[edge] >= first_member:
                row[np.uint32(slots[np.uint32(forward.targets[edge])])] += forward.weights[edge]
        if pivot_count == len(members):
            continue
        for edge in range(backward.starts[state], backward.starts[state + 1]):
            if backward.targets[edge] > members[pivot_count - 1]:
                block[slots[backward.targets[edge]], slot] += backward.weights[edge]


@kernel
def add_block(block: Float64Array, slots: Int64Array, part: Float64Array) -> None:
    """`block[np.ix_(slots, slots)] += part`, without the copies."""
    for i, row in enumerate(slots):
        for j, column in enumerate(slots):
            block[row, column] += part[i, j]
