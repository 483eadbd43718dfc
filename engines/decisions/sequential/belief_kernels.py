"""The loops of one step of belief search. Sensitivity analysis takes thousands of steps on very small arrays."""

import numpy as np

from engines.core.jit import kernel
from schemas.common.arrays import Float64Array, Int64Array


@kernel
def normalize_possible_rows(joint: Float64Array) -> tuple[Int64Array, Float64Array, Float64Array]:
    """Return the indices of the nonzero rows of `joint` (rows, states), their sums, and those rows normalized."""
    rows, masses, count = np.empty(len(joint), np.int64), np.empty(len(joint)), 0
    for row in range(len(joint)):
        mass = 0.0
        for state in range(joint.shape[1]):
            mass += joint[row, state]
        rows[count], masses[count] = row, mass
        count += mass != 0
    beliefs = np.empty((count, joint.shape[1]))
    for index in range(count):
        for state in range(joint.shape[1]):
            beliefs[index, state] = joint[rows[index], state] / masses[index]
    return rows[:count].copy(), masses[:count].copy(), beliefs


@kernel
def build_node_keys(
    actions: Int64Array, edges: Int64Array, edge_nodes: Int64Array, action_count: int, observation_count: int
) -> Int64Array:
    """Return a row for each entry of `actions` (beliefs, choices): the action, then each observation's next node.

    `edges` are flat indices into (beliefs, actions, observations), and lead to `edge_nodes`. The default node is 0.
    """
    belief_count, choice_count = actions.shape
    keys = np.zeros((actions.size, 1 + observation_count), np.int64)
    pair_rows = np.full(belief_count * action_count, -1)
    for belief in range(belief_count):
        for choice in range(choice_count):
            row, action = belief * choice_count + choice, actions[belief, choice]
            keys[row, 0], pair_rows[belief * action_count + action] = action, row
    for index, edge in enumerate(edges):
        row = pair_rows[edge // observation_count]
        if row >= 0:
            keys[row, 1 + edge % observation_count] = edge_nodes[index]
    return keys


@kernel
def add_future_values(
    values: Float64Array,
    weights: Float64Array,
    actions: Int64Array,
    successors: Int64Array,
    next_values: Float64Array,
    chunk_size: int,
) -> None:
    """Add Σ weights[s, actions[n], o, t] × next_values[successors[n, o], t], over o and t, to each `values[n, s]`.

    The nodes that share an action are multiplied together, `chunk_size` at a time.
    """
    state_count, action_count, observation_count, next_count = weights.shape
    matrix = np.empty((state_count, observation_count * next_count))
    action_weights = weights.reshape(state_count, action_count, matrix.shape[1])
    future = np.empty((min(chunk_size, len(actions)), matrix.shape[1]))
    # A counting sort of the nodes by action.
    starts, nodes = np.zeros(action_count + 2, np.int64), np.empty(len(actions), np.int64)
    for action in actions:
        starts[action + 2] += 1
    for action in range(action_count):
        starts[action + 2] += starts[action + 1]
    for node, action in enumerate(actions):
        nodes[starts[action + 1]] = node
        starts[action + 1] += 1
    for action in range(action_count):
        for state in range(state_count if starts[action] < starts[action + 1] else 0):
            for column in range(matrix.shape[1]):
                matrix[state, column] = action_weights[state, action, column]
        for start in range(starts[action], starts[action + 1], chunk_size):
            chunk = nodes[start : min(start + chunk_size, starts[action + 1])]
            for row, node in enumerate(chunk):
                for observation in range(observation_count):
                    successor_values = next_values[successors[node, observation]]
                    for state in range(next_count):
                        future[row, observation * next_count + state] = successor_values[state]
            product = np.dot(future[: len(chunk)], matrix.T)
            for row, node in enumerate(chunk):
                for state in range(state_count):
                    values[node, state] += product[row, state]
