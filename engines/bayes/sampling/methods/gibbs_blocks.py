"""The blocks of a Gibbs sweep, and the steps that redraw them (Jensen, Kjærulff and Kong, 1995).

A node that is strongly coupled to another rarely changes while that one is fixed, and never across a
deterministic table. So each strongly coupled pair is in some block, which is extended along the strongest
couplings while its number of possible joint states is small. Blocks may overlap. A block is redrawn as one
variable:

    P(block | the rest) ∝ the product of the factors that contain any of its nodes,

which for a single node are its own table and its children's: its Markov blanket.
"""

from collections import Counter, defaultdict
from itertools import combinations
from typing import NamedTuple

import numpy as np

from engines.bayes.sampling.posterior import LogFactor, Posterior
from engines.bayes.sampling.program import Step, build_draw_step, build_product_steps
from engines.core.execution import Execution
from schemas.bayes.queries import MAX_GIBBS_ENTRIES
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.base import check_limit

# The coupling between a node and a copy of it with an error rate of 1/13.
_MIN_COUPLING = 2.5
# In a coupling, a zero counts as this far below the maximum logarithm of its table.
_ZERO_LOG_RANGE = 40.0
# A sweep's cost grows with each block's combinations, and the cost of planning it with the square of its nodes.
_MAX_COMBINATIONS = 32
_MAX_BLOCK_NODES = 64
# A factor's table gets a column for each of the block's combinations.
_MAX_TABLE_ENTRIES = 2**16


class _Block(NamedTuple):
    nodes: list[int]
    states: Int64Array  # (combinations, nodes)


def _measure_couplings(factors: list[LogFactor], execution: Execution) -> dict[int, Counter[int]]:
    """Return, for each pair of nodes, the range of their interaction term in the log factors."""
    couplings: dict[int, Counter[int]] = defaultdict(Counter)
    factors_by_shape: dict[tuple[int, ...], list[LogFactor]] = defaultdict(list)
    for factor in factors:
        factors_by_shape[factor.logs.shape].append(factor)
    for shape, group in factors_by_shape.items():
        logs, axes = np.stack([factor.logs for factor in group], axis=-1), tuple(range(len(shape)))
        finite = np.maximum(logs, logs.max(axis=axes) - _ZERO_LOG_RANGE)
        for first, second in combinations(axes, 2):
            execution.report_progress()
            residuals = finite - finite.mean(axis=first, keepdims=True)
            ranges = np.ptp(residuals - residuals.mean(axis=second, keepdims=True), axis=axes)
            # A Counter adds floats too, though its type says integers.
            for (scope, _, _), coupling in zip(group, ranges.tolist(), strict=True):
                couplings[scope[first]][scope[second]] += coupling
                couplings[scope[second]][scope[first]] += coupling
    return couplings


def _condition_on_blanket(factor: LogFactor, block: _Block) -> tuple[tuple[int, ...], Float64Array]:
    """Return the nodes of `factor` outside `block`, and its logarithms as (their joint states, the
    block's).
    """
    block_axes = [axis for axis, node in enumerate(factor.scope) if node in block.nodes]
    boundary_axes = [axis for axis in range(len(factor.scope)) if axis not in block_axes]
    columns = [block.states[:, block.nodes.index(factor.scope[axis])] for axis in block_axes]
    logs = factor.logs.transpose(block_axes + boundary_axes)[tuple(columns)].reshape(len(block.states), -1)
    return tuple(factor.scope[axis] for axis in boundary_axes), logs.T


def _extend_block(block: _Block, node: int, states: Int64Array, factors: list[LogFactor]) -> _Block | None:
    """Return `block` with `node`, whose `states` and `factors` are given, or None if it would be too large."""
    count = len(block.states) * len(states)
    if (
        count * max(factor.logs.size for factor in factors) > _MAX_TABLE_ENTRIES * len(states) ** 2
        or count > _MAX_TABLE_ENTRIES
    ):
        return None
    crossed = np.column_stack((block.states.repeat(len(states), axis=0), np.tile(states, len(block.states))))
    extended = _Block([*block.nodes, node], crossed)
    allowed = np.ones(count, np.bool_)
    for factor in factors:
        if factor.logs.min() == -np.inf:
            allowed &= _condition_on_blanket(factor, extended)[1].max(axis=0) > -np.inf
    fits = 0 < allowed.sum() <= max(_MAX_COMBINATIONS, len(block.states), len(states))
    return _Block(extended.nodes, crossed[allowed]) if fits else None


def _build_blocks(
    posterior: Posterior, node_factors: dict[int, list[LogFactor]], execution: Execution
) -> list[_Block]:
    couplings = _measure_couplings(posterior.factors, execution)
    states = {
        node: np.flatnonzero(posterior.possible[posterior.network.get_state_slice(node)])
        for node in node_factors
    }
    singletons = {node: _Block([node], states[node][:, None]) for node in sorted(node_factors)}
    pairs = [
        (coupling, first, second)
        for first in couplings
        for second, coupling in couplings[first].items()
        if first < second and coupling > _MIN_COUPLING
    ]
    blocks: list[_Block] = []
    node_blocks: dict[int, set[int]] = defaultdict(set)
    for _, first, second in sorted(pairs, reverse=True):
        if node_blocks[first] & node_blocks[second]:
            continue
        execution.report_progress()
        block, node, block_couplings = (
            singletons[first],
            second,
            Counter(dict(couplings[first].most_common(_MAX_BLOCK_NODES))),
        )
        while extended := _extend_block(block, node, states[node], node_factors[node]):
            block = extended
            block_couplings.update(dict(couplings[node].most_common(_MAX_BLOCK_NODES)))
            strength, node = max(
                (
                    (strength, neighbor)
                    for neighbor, strength in block_couplings.items()
                    if neighbor not in block.nodes
                ),
                default=(0, node),
            )
            if strength <= _MIN_COUPLING or len(block.nodes) == _MAX_BLOCK_NODES:
                break
        if len(block.nodes) > 1:
            for member in block.nodes:
                node_blocks[member].add(len(blocks))
            blocks.append(block)
    return blocks + [block for node, block in singletons.items() if not node_blocks[node]]


def build_sweep_steps(posterior: Posterior, execution: Execution) -> list[Step]:
    """Build one sweep over the upstream nodes of `posterior`. A block's joint state uses one extra slot."""
    node_factors: dict[int, list[LogFactor]] = defaultdict(list)
    for factor in posterior.factors:
        for node in factor.scope:
            node_factors[node].append(factor)
    cardinalities, slot = posterior.network.arrays.cardinalities, len(posterior.network)
    steps, entries = [], 0
    for block in _build_blocks(posterior, node_factors, execution):
        execution.report_progress()
        if len(block.nodes) == 1:
            block = _Block(block.nodes, np.arange(cardinalities[block.nodes[0]])[:, None])
        tables: dict[tuple[int, ...], Float64Array] = {}
        for factor in {id(factor): factor for node in block.nodes for factor in node_factors[node]}.values():
            blanket, logs = _condition_on_blanket(factor, block)
            tables[blanket] = tables.get(blanket, 0.0) + logs
            entries += logs.size
            check_limit(MAX_GIBBS_ENTRIES, entries, "table entries for Gibbs", "Use the method importance.")
        if len(block.nodes) == 1:
            steps += build_product_steps(block.nodes[0], list(tables.items()))
            continue
        steps += build_product_steps(slot, list(tables.items()))
        for node, states in zip(block.nodes, block.states.T, strict=True):
            steps.append(
                build_draw_step(node, [slot], 1.0 * (np.arange(cardinalities[node]) == states[:, None]))
            )
    return steps
