"""Greedy triangulation: eliminate the variable with the lowest score, connect its neighbours, and repeat.

Fill-in scores are updated incrementally for each new edge, so a high-degree variable costs little.
"""

import heapq
from typing import NamedTuple

import numpy as np

from engines.bayes.factor_kernels import RaggedArray
from engines.core.jit import kernel
from schemas.common.arrays import Float64Array, Int64Array

# Over a graph's edges, the smaller degree averages at most twice its treewidth (Chiba and Nishizeki, 1985).
# So with more neighbours than this to scan for each direction of an edge, some clique has over 40 variables.
_MAX_SCANS_PER_EDGE = 40


class Heuristic(NamedTuple):
    """A variable's score is `fill_weight` × its fill + `size_weight` × log₂ of its clique's size + `bias`.

    The fill is the sum of weight(a) × weight(b) over the pairs of its neighbours that are not yet joined.
    """

    weights: Float64Array  # (variables,)
    fill_weight: Float64Array  # (variables,)
    size_weight: Float64Array  # (variables,)
    bias: Float64Array  # (variables,)


class _Graph(NamedTuple):
    """An array has an entry for each variable, unless it says otherwise."""

    weights: Float64Array
    log_cardinalities: Float64Array  # log₂ of its number of states
    is_present: Float64Array  # 1 until it is eliminated
    fill: Float64Array
    neighbor_weights: Float64Array  # the sum of its neighbours' weights
    neighbor_bits: Float64Array  # the sum of its neighbours' `log_cardinalities`
    is_stale: Float64Array  # 1 while it is in `stale_variables`
    scan_count: Float64Array  # (1,): the neighbours looked at so far
    stale_variables: list[int]  # those that need a new score
    neighbors: list[list[int]]  # the eliminated among them
    edges: set[int]  # first × variables + second, both ways round


@kernel(inline="always")
def _mark_stale(is_stale: Float64Array, stale_variables: list[int], variable: int) -> None:
    if not is_stale[variable]:
        is_stale[variable] = 1
        stale_variables.append(variable)


@kernel
def _make_clique(graph: _Graph, members: list[int]) -> None:
    """Connect every pair of `members`, unless the scan count shows that the graph is intractable."""
    (
        weights,
        log_cardinalities,
        is_present,
        fill,
        neighbor_weights,
        neighbor_bits,
        is_stale,
        scan_count,
        stale_variables,
        neighbors,
        edges,
    ) = graph
    count = len(weights)
    for index in range(len(members)):
        _mark_stale(is_stale, stale_variables, members[index])
        for earlier_index in range(index):
            low_degree, high_degree = members[index], members[earlier_index]
            if low_degree * count + high_degree in edges or scan_count[0] > _MAX_SCANS_PER_EDGE * len(edges):
                continue
            if len(neighbors[low_degree]) > len(neighbors[high_degree]):
                low_degree, high_degree = high_degree, low_degree
            common_weight = 0.0
            for variable in neighbors[low_degree]:
                scan_count[0] += 1
                if is_present[variable] and variable * count + high_degree in edges:
                    common_weight += weights[variable]
                    fill[variable] -= weights[low_degree] * weights[high_degree]
                    _mark_stale(is_stale, stale_variables, variable)
            for source, target in ((low_degree, high_degree), (high_degree, low_degree)):
                fill[source] += weights[target] * (neighbor_weights[source] - common_weight)
                neighbor_weights[source] += weights[target]
                neighbor_bits[source] += log_cardinalities[target]
                neighbors[source].append(target)
                edges.add(source * count + target)


@kernel(inline="always")
def _eliminate_variable(graph: _Graph, variable: int) -> None:
    members = [neighbor for neighbor in graph.neighbors[variable] if graph.is_present[neighbor]]
    _make_clique(graph, members)
    for member in members:
        graph.neighbor_weights[member] -= graph.weights[variable]
        graph.neighbor_bits[member] -= graph.log_cardinalities[variable]
        unconnected_weight = graph.neighbor_weights[member] - (
            graph.neighbor_weights[variable] - graph.weights[member]
        )
        graph.fill[member] -= graph.weights[variable] * unconnected_weight


@kernel
def eliminate_greedily(
    scopes: RaggedArray, log_cardinalities: Float64Array, heuristic: Heuristic, max_size: float
) -> tuple[Int64Array, float]:
    """Return an order of the variables in `scopes` under `heuristic`, and the total size of its cliques.

    `log_cardinalities` is in bits. Once the size exceeds `max_size` it is returned as infinity, and the rest of
    the order follows the scores at that point.
    """
    count = len(log_cardinalities)
    is_present, fill, neighbor_weights, neighbor_bits = (
        np.zeros(count),
        np.zeros(count),
        np.zeros(count),
        np.zeros(count),
    )
    is_stale, scores = np.zeros(count), np.zeros(count)
    stale_variables, neighbors = [0 for _ in range(0)], [[0 for _ in range(0)] for _ in range(count)]
    edges = {-count}  # numba needs a member to know the type
    graph = _Graph(
        heuristic.weights,
        log_cardinalities,
        is_present,
        fill,
        neighbor_weights,
        neighbor_bits,
        is_stale,
        np.zeros(1),
        stale_variables,
        neighbors,
        edges,
    )
    for factor in range(len(scopes.starts) - 1):
        members = [0 for _ in range(0)]
        for position in range(scopes.starts[factor], scopes.starts[factor + 1]):
            if log_cardinalities[scopes.items[position]] > 0:
                members.append(scopes.items[position])
                is_present[scopes.items[position]] = 1
        _make_clique(graph, members)

    order, eliminated_count, total = np.empty(count, np.int64), 0, 0.0
    heap = [(0.0, 0) for _ in range(0)]
    while stale_variables or heap:
        for variable in stale_variables:
            is_stale[variable] = 0
            scores[variable] = (
                heuristic.fill_weight[variable] * fill[variable]
                + heuristic.size_weight[variable] * (neighbor_bits[variable] + log_cardinalities[variable])
                + heuristic.bias[variable]
            )
            heapq.heappush(heap, (scores[variable], variable))
        stale_variables.clear()
        score, variable = heapq.heappop(heap)
        if is_present[variable] and score == scores[variable]:
            order[eliminated_count] = variable
            eliminated_count += 1
            total += 2.0 ** (neighbor_bits[variable] + log_cardinalities[variable])
            if total > max_size or graph.scan_count[0] > _MAX_SCANS_PER_EDGE * len(edges):
                total = np.inf
            else:
                _eliminate_variable(graph, variable)
            is_present[variable] = 0
    return order[:eliminated_count], total
