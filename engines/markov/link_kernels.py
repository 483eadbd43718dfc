"""Building the link matrix by counting sort, and the Gauss-Seidel sweep of PageRank."""

import numpy as np

from engines.core.jit import kernel
from engines.markov.solvers.graph_kernels import Graph
from schemas.common.arrays import Float64Array, Int64Array

SUMMATION_BLOCK_LINKS = 1024
"""A page's links are summed in blocks of this size, which bounds the rounding error of millions."""


@kernel
def group_links_by_target(ends: Int64Array, weights: Float64Array, page_count: int) -> Graph:
    """Return each page's incoming links, with each one's fraction of its source's total weight.

    `ends` has shape (links, 2), `weights` has shape (links,) or is empty for equal weights, and `page_count` is the
    number of pages.
    """
    is_weighted = len(weights) > 0
    # A page's weights are first scaled to at most 1, so that their sum cannot overflow.
    largest, totals = np.zeros(page_count), np.zeros(page_count)
    starts = np.zeros(page_count + 2, np.int32)
    for link in range(len(ends)):
        if is_weighted:
            largest[ends[link, 0]] = max(largest[ends[link, 0]], weights[link])
        starts[ends[link, 1] + 2] += not is_weighted or weights[link] > 0
    for page in range(page_count):
        starts[page + 2] += starts[page + 1]
    sources, fractions = np.empty(starts[-1], np.int32), np.empty(starts[-1])
    for link in range(len(ends)):
        source, target = ends[link, 0], ends[link, 1]
        if not is_weighted or weights[link] > 0:
            slot, weight = starts[target + 1], 1.0
            starts[target + 1] += 1
            sources[slot] = source
            if is_weighted:
                fractions[slot] = weight = weights[link] / largest[source]
            totals[source] += weight
    for slot in range(len(sources)):
        fractions[slot] = (fractions[slot] if is_weighted else 1.0) / totals[sources[slot]]
    return Graph(starts[:-1], sources, fractions)


@kernel(_nrt=False)
def _sum_inflow(inward: Graph, ranks: Float64Array, first: int, end: int) -> float:
    total = 0.0
    # Unsigned indices spare numba its test for negative ones.
    for link in range(np.uint32(first), np.uint32(end)):
        total += inward.weights[link] * ranks[np.uint32(inward.targets[link])]
    return total


@kernel(_nrt=False)
def sweep_ranks(inward: Graph, damping: float, teleport_mass: Float64Array, ranks: Float64Array) -> float:
    """Set each of `ranks` in turn to its `teleport_mass` plus its damped inflow. Return the L1 change."""
    change = 0.0
    for page in range(len(ranks)):
        link, end = inward.starts[page], inward.starts[page + 1]
        inflow = 0.0
        while end - link > SUMMATION_BLOCK_LINKS:
            inflow += _sum_inflow(inward, ranks, link, link + SUMMATION_BLOCK_LINKS)
            link += SUMMATION_BLOCK_LINKS
        inflow += _sum_inflow(inward, ranks, link, end)
        rank = teleport_mass[page] + damping * inflow
        change += abs(rank - ranks[page])
        ranks[page] = rank
    return change
