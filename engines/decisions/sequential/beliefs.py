"""Operations on sets of belief states, and on the value vectors (α-vectors) of a finite-state controller."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from engines.decisions.row_kernels import find_undominated_rows, group_rows, quantize_floats
from engines.decisions.sequential.belief_kernels import (
    add_future_values,
    build_node_keys,
    normalize_possible_rows,
)
from engines.decisions.sequential.model import SIZE_HINT, Transition
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.base import check_limit
from schemas.decisions.solve import MAX_BELIEF_CELLS

# Entries of a temporary array; it then fits in the processor's cache.
_CHUNK_CELLS = 2**18
# Exhaustive backups stop at this many vectors, or at this many entries in a cross sum.
_MAX_EXHAUSTIVE_VECTORS = 512
_MAX_CROSS_SUM_CELLS = 100_000


class ControllerLayer(NamedTuple):
    """The nodes of a finite-state controller at one decision."""

    actions: Int64Array  # (nodes,)
    successors: Int64Array  # (nodes, observations): a node of the next layer
    values: Float64Array  # (nodes, states): the expected remaining reward


TERMINAL_LAYER = ControllerLayer(np.zeros(1, np.int64), np.zeros((1, 1), np.int64), np.zeros((1, 1)))


class Expansion(NamedTuple):
    """The edges of positive probability that leave a set of beliefs."""

    beliefs: Float64Array  # (beliefs, states)
    edges: Int64Array  # (edges,): flat indices into (beliefs, actions, observations)
    masses: Float64Array  # (edges,): the observation's weight, given the belief and the action


def _compute_chunk_size(row_cells: int) -> int:
    return max(1, _CHUNK_CELLS // row_cells)


def iterate_chunks(row_count: int, row_cells: int) -> Iterator[slice]:
    """Yield slices that cover `row_count` rows, each small enough for a temporary of `row_cells` per row."""
    size = _compute_chunk_size(row_cells)
    return (slice(start, start + size) for start in range(0, row_count, size))


def expand_beliefs(
    beliefs: Float64Array, weights: Float64Array, max_cells: int = MAX_BELIEF_CELLS
) -> tuple[Expansion, Float64Array]:
    """Apply Bayes' rule to `beliefs` (beliefs, states) for every action and observation of a transition's `weights`.

    Returns the edges, and the belief that each leads to, of shape (edges, next states).
    """
    matrix, next_state_count = weights.reshape(len(weights), -1), weights.shape[-1]
    branch_count, cell_count, parts = matrix.shape[1] // next_state_count, 0, []
    for rows in iterate_chunks(len(beliefs), matrix.shape[1]):
        edges, masses, successors = normalize_possible_rows(
            (beliefs[rows] @ matrix).reshape(-1, next_state_count)
        )
        cell_count += len(edges) * (next_state_count + 2)
        check_limit(max_cells, cell_count, "entries in the belief states", SIZE_HINT)
        parts.append((edges + rows.start * branch_count, masses, successors))
    edges, masses, successors = map(np.concatenate, zip(*parts, strict=True))
    return Expansion(beliefs, edges, masses), successors


def merge_beliefs(beliefs: Float64Array) -> tuple[Float64Array, Int64Array]:
    """Return the rows of `beliefs` that differ by more than rounding error, and the index of each row among them."""
    groups, first_rows = group_rows(quantize_floats(beliefs))
    return beliefs[first_rows], groups


def evaluate_beliefs(beliefs: Float64Array, layer: ControllerLayer) -> tuple[Float64Array, Int64Array]:
    """Return the value of each of `beliefs` under its best node of `layer`, and that node, both (beliefs,)."""
    values, nodes = np.empty(len(beliefs)), np.empty(len(beliefs), np.int64)
    for rows in iterate_chunks(len(beliefs), len(layer.values)):
        scores = beliefs[rows] @ layer.values.T
        nodes[rows] = scores.argmax(axis=1)
        values[rows] = scores[np.arange(len(scores)), nodes[rows]]
    return values, nodes


def compute_q_values(expansion: Expansion, transition: Transition, edge_values: Float64Array) -> Float64Array:
    """Return the Bellman backup of `edge_values` (edges,), of shape (beliefs, actions)."""
    rewards = expansion.beliefs @ transition.rewards
    pairs = expansion.edges // transition.weights.shape[2]
    return rewards + np.bincount(pairs, expansion.masses * edge_values, rewards.size).reshape(rewards.shape)


def compute_node_values(
    transition: Transition, actions: Int64Array, successors: Int64Array, next_values: Float64Array
) -> Float64Array:
    """Return the α-vectors, (nodes, states), of nodes with `actions` and `successors` (nodes, observations)."""
    values = np.ascontiguousarray(transition.rewards.T[actions])
    add_future_values(
        values,
        np.ascontiguousarray(transition.weights),
        np.ascontiguousarray(actions),
        np.ascontiguousarray(successors),
        np.ascontiguousarray(next_values),
        _compute_chunk_size(successors.shape[1] * next_values.shape[1]),
    )
    return values


def build_layer(
    expansion: Expansion,
    transition: Transition,
    actions: Int64Array,
    edge_nodes: Int64Array,
    next_layer: ControllerLayer,
) -> tuple[ControllerLayer, Int64Array]:
    """Return the distinct nodes that take `actions` (beliefs, choices) and continue at `edge_nodes` (edges,).

    Also returns the node of each entry of `actions`. An impossible observation leads to node 0.
    """
    _, action_count, observation_count, _ = transition.weights.shape
    keys = build_node_keys(
        np.ascontiguousarray(actions), expansion.edges, edge_nodes, action_count, observation_count
    )
    nodes, first_rows = group_rows(keys)
    node_actions, successors = keys[first_rows, 0], keys[first_rows, 1:]
    values = compute_node_values(transition, node_actions, successors, next_layer.values)
    return ControllerLayer(node_actions, successors, values), nodes.reshape(actions.shape)


def back_up_exhaustively(transition: Transition, next_layer: ControllerLayer) -> ControllerLayer | None:
    """Return a layer that is optimal for every belief, or None if it is too large.

    This is incremental pruning (Cassandra, Littman and Zhang, 1997) with pointwise dominance.
    """
    state_count, action_count, observation_count, _ = transition.weights.shape
    if action_count * observation_count * state_count * len(next_layer.values) > _MAX_CROSS_SUM_CELLS:
        return None
    parts = []
    for action in range(action_count):
        values, successors = transition.rewards[None, :, action], np.zeros((1, 0), np.int64)
        for observation in range(observation_count):
            projected = next_layer.values @ transition.weights[:, action, observation].T
            nodes = find_undominated_rows(projected)
            if len(values) * len(nodes) * state_count > _MAX_CROSS_SUM_CELLS:
                return None
            values = (values[:, None] + projected[nodes]).reshape(-1, state_count)
            undominated_rows = find_undominated_rows(values)
            values, successors = (
                values[undominated_rows],
                np.column_stack(
                    (successors[undominated_rows // len(nodes)], nodes[undominated_rows % len(nodes)])
                ),
            )
        parts.append((np.full(len(values), action), successors, values))
    actions, successors, values = map(np.concatenate, zip(*parts, strict=True))
    undominated_rows = find_undominated_rows(values)
    return (
        ControllerLayer(actions[undominated_rows], successors[undominated_rows], values[undominated_rows])
        if len(undominated_rows) <= _MAX_EXHAUSTIVE_VECTORS
        else None
    )
