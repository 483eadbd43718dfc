"""Marginal MAP: the states of some variables that maximize a product of factors, summed over the other variables.

Variable elimination is exact if it sums before it maximizes, but that constraint can raise the treewidth without
limit: it joins all the parents of a noisy-OR, for example. An unconstrained order gives an upper bound instead,
since Σ max ≥ max Σ, and depth-first branch and bound then finds the exact maximum (Park and Darwiche, 2003).
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from engines.bayes.exact.branch_and_bound import Assignment, BoundingTree, search_branch_and_bound
from engines.bayes.exact.elimination_order import EliminationOrder, find_elimination_order, measure_order
from engines.bayes.exact.junction_tree import (
    check_evidence_possible,
)
from engines.bayes.factors import Factors
from engines.bayes.network import Mask
from engines.core.execution import Execution
from schemas.bayes.exact import MAX_EXACT_WORK
from schemas.common.arrays import Int64Array

# Below this total clique size (some hundredths of a second), no cheaper method is tried.
_MIN_SIZE_TO_OPTIMIZE = 1e6
# How much later than a summed variable a maximized one is eliminated, as a difference of heuristic scores.
_CONSTRAINT_PENALTY = 1e12
_RELAXED_PENALTIES = (0.0, 3.0, 8.0)
# Below this cost of a pass (a few milliseconds), the tightest bound is used whatever it costs.
_MIN_PASS_COST_TO_OPTIMIZE = 2e6


def _delay_until_children(factors: Factors, is_maximized: Mask, order: Int64Array) -> Int64Array:
    """Return `order` with each maximized variable moved behind its summed children, if it precedes them."""
    scopes = factors.scopes
    positions = np.zeros(len(is_maximized))
    positions[order] = np.arange(len(order))
    children = np.repeat(scopes.items[np.maximum(scopes.starts[1:] - 1, 0)], np.diff(scopes.starts))
    is_delayed = is_maximized[scopes.items] & ~is_maximized[children]
    np.maximum.at(positions, scopes.items[is_delayed], positions[children[is_delayed]] + 0.5)
    return order[np.argsort(positions[order], kind="stable")]


def _generate_relaxed_orders(factors: Factors, is_maximized: Mask) -> Iterator[Int64Array]:
    """Yield unconstrained orders whose bounds are likely to be tight.

    A variable that is maximized before its child is summed can choose its state for each outcome of that child,
    which loosens the bound most. A reverse topological order never does that.
    """
    yield np.unique(factors.scopes.items)[::-1]
    for penalty in _RELAXED_PENALTIES:
        order = find_elimination_order(
            factors.scopes, factors.cardinalities, penalties=np.where(is_maximized, penalty, 0.0)
        )
        yield order.variables
        yield _delay_until_children(factors, is_maximized, order.variables)


def _plan_bounding_tree(factors: Factors, is_maximized: Mask, execution: Execution) -> BoundingTree | None:
    """Return the tree with the lowest bound among those that cost little more than the cheapest one."""
    candidates = [
        BoundingTree(factors, is_maximized, order, execution)
        for order in _generate_relaxed_orders(factors, is_maximized)
        if measure_order(factors.scopes, factors.cardinalities, order) <= MAX_EXACT_WORK / 100
    ]
    max_cost = max(_MIN_PASS_COST_TO_OPTIMIZE, 4 * min((tree.pass_cost for tree in candidates), default=0))
    feasible_trees = (tree for tree in candidates if tree.pass_cost <= max_cost)
    return min(feasible_trees, key=BoundingTree.compute_bound, default=None)


def _plan_exact_tree(
    factors: Factors, is_maximized: Mask, order: EliminationOrder, execution: Execution
) -> BoundingTree | None:
    """Return the tree of `order`, or None unless its bound is exact and it fits in memory."""
    if order.size == np.inf:
        return None
    exact = BoundingTree(factors, is_maximized, order.variables, execution)
    return exact if exact.fits_memory and not len(exact.branch_variables) else None


def _find_constrained_order(factors: Factors, is_maximized: Mask) -> EliminationOrder:
    return find_elimination_order(
        factors.scopes, factors.cardinalities, penalties=np.where(is_maximized, 0.0, -_CONSTRAINT_PENALTY)
    )


def _evaluate_exact_tree(exact: BoundingTree) -> Assignment:
    impossible = Assignment(np.zeros(len(exact.is_maximized), np.int64), -np.inf)
    return exact.evaluate_states(np.zeros(0, np.int64)) or impossible


def _solve_component(
    factors: Factors, is_maximized: Mask, order: EliminationOrder, execution: Execution, max_work: float
) -> tuple[Assignment | None, float]:
    """Solve by search, or by elimination in the constrained `order` if that is cheaper.

    Returns the assignment, or None if both methods exceed `max_work`, and the work done.
    """
    exact = _plan_exact_tree(factors, is_maximized, order, execution)
    exact_work = float(exact.tree.work.sum()) if exact else np.inf
    search_work = 0.0
    if (exact is None or order.size > _MIN_SIZE_TO_OPTIMIZE) and not is_maximized[factors.scopes.items].all():
        bounding = _plan_bounding_tree(factors, is_maximized, execution)
        if bounding and not len(bounding.branch_variables):
            exact, exact_work = bounding, float(bounding.tree.work.sum())
        elif bounding:
            best, search_work = search_branch_and_bound(bounding, min(exact_work, max_work))
            if best:
                return best, search_work
    return _evaluate_exact_tree(exact) if exact and exact_work <= max_work else None, search_work + exact_work


def _split_components(factors: Factors, is_maximized: Mask) -> Iterator[Factors]:
    """Yield each connected component of `factors` that both sums and maximizes, and then all the others as one."""
    factor_count, scopes = len(factors.is_evidence), factors.scopes
    owners = np.repeat(np.arange(factor_count), np.diff(scopes.starts))
    size = factor_count + len(is_maximized)
    graph = coo_array((np.ones(len(owners)), (owners, factor_count + scopes.items)), (size, size))
    labels = connected_components(graph, directed=False)[1][:factor_count]
    is_max_item = is_maximized[scopes.items]
    mixed_labels = np.intersect1d(labels[owners[is_max_item]], labels[owners[~is_max_item]])
    for label in mixed_labels:
        yield factors.select_factors(np.flatnonzero(labels == label))
    yield factors.select_factors(np.flatnonzero(~np.isin(labels, mixed_labels)))


def solve_marginal_map(
    factors: Factors, is_maximized: Mask, execution: Execution, default_order: EliminationOrder | None = None
) -> Assignment | None:
    """Maximize over the variables in `is_maximized` the product of `factors`, summed over the other variables.

    `default_order`, if given, must satisfy the constraint, and is used if it is cheap. Returns None if the problem
    exceeds the limits of exact inference. Raises `ImpossibleEvidenceError` if the maximum is 0.
    """
    order = default_order or _find_constrained_order(factors, is_maximized)
    is_cheap = order.size <= _MIN_SIZE_TO_OPTIMIZE
    assignments, remaining_work = [], float(MAX_EXACT_WORK)
    for component in [factors] if is_cheap else _split_components(factors, is_maximized):
        if not is_cheap:
            orders = filter(None, (_find_constrained_order(component, is_maximized), default_order))
            order = min(orders, key=lambda candidate: candidate.size)
        assignment, work = _solve_component(component, is_maximized, order, execution, remaining_work)
        if assignment is None:
            return None
        assignments.append(assignment)
        remaining_work -= work
    log_value = sum(assignment.log_value for assignment in assignments)
    check_evidence_possible(log_value)
    return Assignment(np.sum([assignment.states for assignment in assignments], axis=0), log_value)
