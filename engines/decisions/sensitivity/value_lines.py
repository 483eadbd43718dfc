"""The values of the first decision's actions as functions of one node's table.

A segment starts at the network as it is. For a chance node it ends at another table. For a utility node it ends at
the diagram whose only utility is a direction, so that the odds of a position are the distance moved.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from engines.core.execution import Execution
from engines.decisions.diagram import Diagram, Tabulation, UtilityFactor, UtilityQuery, select_best_actions
from engines.decisions.row_kernels import group_rows
from engines.decisions.sensitivity.switching_values import START, FindLines, Position, Switch
from engines.decisions.sequential.belief_search import Controller, search_beliefs
from engines.decisions.sequential.beliefs import TERMINAL_LAYER, compute_node_values
from engines.decisions.sequential.limited_memory_search import evaluate_rules, search_rules
from engines.decisions.sequential.model import (
    Transition,
    build_sequential_model,
    differentiate_transition,
    list_new_observations,
)
from engines.decisions.tabular.backward_induction import check_query_sizes
from engines.decisions.tabular.exact_tabulation import ExactTabulator
from engines.decisions.tabular.requisite import (
    StageAnalyzer,
    reduce_information_sets,
    supports_backward_induction,
)
from engines.decisions.variable_elimination import unravel_indices
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.base import check_limit
from schemas.decisions.solve import MAX_TABULATED_CELLS
from schemas.errors import TooLargeError

# In multiplications: the interpreter's overhead for one parameter, and for one decision in one solution.
_PARAMETER_WORK = 150_000
_STEP_WORK = 200_000
# About how many solutions the two ends of a parameter's interval take.
_SOLUTIONS_PER_PARAMETER = 6
# Under limited memory, each rule of the first decision is solved separately.
_MAX_FIRST_RULES = 256
# A table with no smaller entry can be divided out of the joint distribution.
_MIN_DIVISOR = 1e-100

BuildSegment = Callable[[Float64Array], FindLines]
"""From the flat table or direction at a segment's end, over the scope of the node's factor, to its lines."""


class ValueLines(Protocol):
    """The value of each first action along segments of parameter values."""

    best_actions: Int64Array
    """For each configuration; negative for an impossible one."""
    is_linear: bool

    def estimate_parameter_work(self, node: int) -> float:
        """Return the multiplications that one parameter of `node` takes; 0 if `node` cannot affect the decision."""

    def prepare_node(self, node: int) -> BuildSegment: ...

    def get_action(self, switch: Switch) -> int:
        """Return the first decision's action that takes over at `switch`."""


class SingleDecisionLines:
    """For one open decision, the lines are the derivatives that a junction tree gives."""

    is_linear = True

    def __init__(self, diagram: Diagram, nodes: Sequence[int], execution: Execution) -> None:
        self._diagram, self._execution, self._nodes = diagram, execution, nodes
        policy_scope, self._utilities = StageAnalyzer(diagram).find_stage_inputs(0, (), ())
        self._scope, self._action_count = (
            (*policy_scope, *diagram.decisions),
            diagram.cardinalities[diagram.decisions[0]],
        )
        base = UtilityQuery(self._scope, self._utilities, (), ())
        check_query_sizes(diagram, diagram.decisions[0], [base])
        probabilities, self._values = np.reshape(
            self._tabulate_queries(diagram, [base])[base], (2, -1, self._action_count)
        )
        self.best_actions = np.where(probabilities.any(axis=1), select_best_actions(self._values), -1)
        self._is_relevant = diagram.factors.find_relevant_factors(
            [*self._scope, *[node for utility in self._utilities for node in utility.scope]]
        )
        self._is_relevant[diagram.network.utilities] = [
            utility in self._utilities for utility in diagram.utilities
        ]
        self._shared: dict[UtilityQuery, Tabulation] = {}

    def _tabulate_queries(
        self, diagram: Diagram, queries: list[UtilityQuery]
    ) -> dict[UtilityQuery, Tabulation]:
        cell_count = sum(diagram.count_configurations(query.scope) for query in queries)
        check_limit(MAX_TABULATED_CELLS, cell_count, "configurations over all tables", 'Name fewer "nodes".')
        try:
            return ExactTabulator(diagram, self._execution).tabulate_queries(queries)
        except TooLargeError:
            raise TooLargeError(
                'The network is too densely connected for exact inference. Add observed nodes to "evidence".'
            ) from None

    def _build_query(self, node: int) -> UtilityQuery:
        scope = dict.fromkeys([*self._scope, *self._diagram.factors.get_scope(node).tolist()])
        return UtilityQuery(tuple(scope), self._utilities, (), ())

    def estimate_parameter_work(self, node: int) -> float:
        if not self._is_relevant[node]:
            return 0.0
        return _PARAMETER_WORK + 40.0 * self._diagram.count_configurations(self._build_query(node).scope)

    def prepare_node(self, node: int) -> BuildSegment:
        diagram, query = self._diagram, self._build_query(node)
        if not self._shared:
            queries = [self._build_query(other) for other in self._nodes if self._is_relevant[other]]
            self._shared = self._tabulate_queries(diagram, queries)
        scope, table = diagram.factors.get_scope(node).tolist(), diagram.factors.get_table(node)
        entries, cells = (
            diagram.project_indices(query.scope, scope),
            diagram.project_indices(query.scope, self._scope),
        )
        start = self._values
        if diagram.network.nodes[node].kind == "utility":
            derivatives = self._shared[query].probabilities[0]
        elif table.min() >= _MIN_DIVISOR:
            derivatives = self._shared[query].utilities[0] / table[entries]
        else:
            factors = diagram.factors.replace_distributions({node: (scope, np.ones(len(table)))})
            # Ones do not sum to 1, so the factor must not be pruned.
            is_evidence = factors.is_evidence | (np.arange(len(factors.is_evidence)) == node)
            uniform = replace(diagram, factors=factors._replace(is_evidence=is_evidence))
            derivatives = self._tabulate_queries(uniform, [query])[query].utilities[0]
            start = np.bincount(cells, derivatives * table[entries]).reshape(start.shape)

        def build_segment(end_table: Float64Array) -> FindLines:
            end = np.bincount(cells, derivatives * end_table[entries]).reshape(start.shape)
            lines = np.stack((start, end), axis=-1)
            return lambda position: lines

        return build_segment

    def get_action(self, switch: Switch) -> int:
        return switch.action


def _evaluate_roots(
    transitions: Sequence[Transition], controller: Controller, solved_transitions: Sequence[Transition]
) -> Float64Array:
    """Return P(observation) × the value of each root of `controller`, of shape (observations, actions).

    `controller` holds its values under `solved_transitions`, which are reused after the last transition that differs.
    """
    layers, step = [*controller.layers, TERMINAL_LAYER], len(controller.layers)
    while step and transitions[step] is solved_transitions[step]:
        step -= 1
    values = layers[step].values
    for index in reversed(range(step)):
        layer = layers[index]
        values = compute_node_values(transitions[index + 1], layer.actions, layer.successors, values)
    return np.asarray((values[controller.roots] * transitions[0].weights[0, 0][:, None]).sum(axis=2))


def _interpolate_transitions(
    start: Sequence[Transition], end: Sequence[Transition], position: Position
) -> list[Transition]:
    transitions = []
    for first, second in zip(start, end, strict=True):
        weights, rewards = (
            left if left is right else position[0] * left + position[1] * right
            for left, right in zip(first[:2], second[:2], strict=True)
        )
        transitions.append(first if first is second else Transition(weights, rewards, weights))
    return transitions


Evaluate = Callable[[Sequence[Transition]], Float64Array]
"""Returns the values, (configurations, actions), of fixed policies under other transitions."""


class SequentialLines:
    """For several open decisions, the later policies are optimized again at each position."""

    is_linear = False

    def __init__(self, diagram: Diagram, execution: Execution) -> None:
        self._execution, self._work = execution, 0.0
        self._first_rules: Int64Array | None = None
        if supports_backward_induction(diagram):
            diagram = diagram.assume_perfect_recall()
            self._model = build_sequential_model(diagram, list_new_observations(diagram), execution)
        else:
            self._model = build_sequential_model(diagram, reduce_information_sets(diagram), execution)
        transitions = self._model.transitions
        self._is_possible = transitions[0].weights[0, 0].any(axis=1)
        if not diagram.has_perfect_recall:
            # Later decisions couple the first one's configurations, so its whole rules are the alternatives.
            shape = [diagram.cardinalities[diagram.decisions[0]]] * len(self._is_possible)
            rule_count = shape[0] ** min(len(shape), 64)
            hint = 'Put the states of its parents in "evidence".'
            check_limit(
                _MAX_FIRST_RULES, rule_count, "rules of the first decision under limited memory", hint
            )
            self._first_rules = unravel_indices(np.arange(rule_count), shape)
        self._evaluate_start = self._optimize_policies(transitions)
        self._solution_work = self._work + sum(transition.weights.size for transition in transitions) * 20
        self.best_actions = select_best_actions(self._evaluate_start(transitions))
        if self._first_rules is None:
            self.best_actions[~self._is_possible] = -1
        self._indices = {
            factor: index for index, layout in enumerate(self._model.layouts) for factor in layout.factors
        }
        self._utilities = dict(zip(diagram.network.utilities, diagram.utilities, strict=True))
        for node, utility in self._utilities.items():
            self._indices[node] = next(
                index for index, layout in enumerate(self._model.layouts) if utility in layout.utilities
            )

    def _optimize_policies(self, transitions: Sequence[Transition]) -> Evaluate:
        if self._first_rules is None:
            controller = search_beliefs(transitions, 1.0, self._execution)
            self._work += controller.work + _STEP_WORK * len(transitions)
            return lambda others: _evaluate_roots(others, controller, transitions)
        # Rules that differ only in an impossible configuration are one alternative.
        groups, _ = group_rows(self._first_rules[:, self._is_possible])
        candidates: dict[int, list[list[Int64Array]]] = {}
        for group, first_rule in zip(groups.tolist(), self._first_rules, strict=True):
            rules, work = search_rules(transitions, first_rule, 1.0, self._execution)
            self._work += work + _STEP_WORK * len(transitions)
            candidates.setdefault(group, []).append(rules)
        best_rule = [
            max(group, key=lambda rules: evaluate_rules(transitions, rules)) if len(group) > 1 else group[0]
            for group in candidates.values()
        ]
        return lambda others: np.array([[evaluate_rules(others, rules) for rules in best_rule]])

    def estimate_parameter_work(self, node: int) -> float:
        return _SOLUTIONS_PER_PARAMETER * self._solution_work * (node in self._indices)

    def prepare_node(self, node: int) -> BuildSegment:
        model, index, start = self._model, self._indices[node], self._model.transitions
        utility: UtilityFactor | None = self._utilities.get(node)
        scope = model.diagram.factors.get_scope(node).tolist()
        derivatives = differentiate_transition(
            model, index, scope, None if utility else node, self._execution
        )
        start_values = self._evaluate_start(start)

        def build_segment(end_table: Float64Array) -> FindLines:
            weights, rewards = (np.tensordot(end_table, array, 1) for array in derivatives[:2])
            if utility:
                end = [transition._replace(rewards=np.zeros_like(transition.rewards)) for transition in start]
                end[index] = start[index]._replace(rewards=weights.sum(axis=(2, 3)))
            else:
                end = [*start[:index], Transition(weights, rewards, weights), *start[index + 1 :]]

            def find_lines(position: Position) -> Float64Array:
                if position == START:
                    return np.stack((start_values, self._evaluate_start(end)), axis=-1)
                transitions = _interpolate_transitions(start, end, position)
                # Where the evidence is impossible, every policy has the value 0.
                evaluate = (
                    self._optimize_policies(transitions)
                    if transitions[0].weights.any()
                    else self._evaluate_start
                )
                return np.stack((evaluate(start), evaluate(end)), axis=-1)

            return find_lines

        return build_segment

    def get_action(self, switch: Switch) -> int:
        if self._first_rules is None:
            return switch.action
        rules = self._first_rules[:, self._is_possible]
        best_rule, switch_rule = rules[group_rows(rules)[1][[self.best_actions[0], switch.action]]]
        return int(switch_rule[switch_rule != best_rule][0])
