"""Branch and bound for marginal MAP, with bounds from an unconstrained order (Park and Darwiche, 2003)."""

from typing import NamedTuple

import numpy as np

from engines.bayes.exact.junction_tree import (
    build_junction_tree,
    compute_log_total,
    propagate_messages,
)
from engines.bayes.exact.message_kernels import compute_log_offsets, trace_back_states
from engines.bayes.exact.tree_kernels import JunctionTree
from engines.bayes.factors import Factors, build_singleton_lists, to_ragged_array
from engines.bayes.network import Mask, compute_offsets
from engines.core.execution import Execution
from schemas.bayes.exact import MAX_MESSAGE_ENTRIES
from schemas.common.arrays import Float64Array, Int64Array

_NO_QUERIES = to_ragged_array([])
# Log probabilities that differ by less are ties, which the search does not enumerate.
_TIE_TOLERANCE = 1e-10
# The costs of a pass, in the unit of `JunctionTree.work`: for each unit of that work, each bucket, and each call.
_LOG_SPACE_COST, _BUCKET_COST, _CALL_COST = 3, 1_000, 40_000
# A search node needs both passes for its bounds, and an upward pass to evaluate an assignment.
_PASSES_PER_NODE = 3
# Below the root, a node probes at most this many variables again.
_MAX_PROBES = 2
# Probing is skipped if at the root alone it would take more than this fraction of the allowed work.
_MAX_PROBING_FRACTION = 0.25
# A search stops early if its estimated work is this many times the limit. On random targets in the networks andes
# and pigs, no search that finished had such an estimate.
_MAX_OVERESTIMATE = 2
# The estimate's resolution, and a cap that keeps its counts finite.
_GAP_BINS, _MAX_NODE_COUNT = 1024, 1e30


class Assignment(NamedTuple):
    """A maximizing assignment."""

    states: Int64Array
    """(variables,): 0 for a variable that is not maximized."""
    log_value: float


class BoundingTree:
    """A bucket tree that maximizes over some variables and sums over the others, in any order."""

    def __init__(self, factors: Factors, is_maximized: Mask, order: Int64Array, execution: Execution) -> None:
        self.execution, self.is_maximized = execution, is_maximized
        self.tree = build_junction_tree(factors, _NO_QUERIES, order)
        is_max_bucket = is_maximized[self.tree.order]
        starts = self.tree.scopes.starts[self.tree.first_up : self.tree.first_down + 1]
        summed_counts = compute_offsets((~is_maximized[self.tree.scopes.items]).astype(np.int64))
        self.is_max_only = is_max_bucket & (np.diff(summed_counts[starts]) == 0)
        self.branch_variables = self.tree.order[is_max_bucket & ~self.is_max_only]
        """The maximized variables that are eliminated before a summed neighbour. Fixing them makes the bound exact."""
        self.sizes = factors.cardinalities[self.branch_variables]
        self.starts = compute_offsets(self.sizes)
        # The search restricts a variable's domain through a factor of zeros and ones.
        self.factors = factors.append_likelihoods(
            [
                ([variable], np.ones(size))
                for variable, size in zip(self.branch_variables, self.sizes, strict=True)
            ]
        )
        if len(self.branch_variables):
            self.tree = build_junction_tree(self.factors, _NO_QUERIES, order)
        # A downward step may eliminate any of its bucket's variables, so it maximizes only if all are maximized.
        self.is_max_step = np.concatenate((is_max_bucket, self.is_max_only[::-1]))

    @property
    def fits_memory(self) -> bool:
        return bool(self.tree.table_starts[-1] <= MAX_MESSAGE_ENTRIES)

    @property
    def pass_cost(self) -> float:
        return float(
            _LOG_SPACE_COST * self.tree.work.sum() + _BUCKET_COST * len(self.tree.order) + _CALL_COST
        )

    def restrict_domains(self, domains: Mask) -> None:
        """Allow only `domains`, which has an entry for each state of each branch variable."""
        self.factors.tables[len(self.factors.tables) - len(domains) :] = domains

    def compute_bound(self) -> float:
        """Return the log of an upper bound on the maximum within the current domains."""
        messages = propagate_messages(self.tree, self.factors, self.execution, self.is_max_step)
        return compute_log_total(self.tree, messages)

    def evaluate_states(self, branch_states: Int64Array, log_threshold: float = -np.inf) -> Assignment | None:
        """Return the best assignment that has `branch_states`, or None unless its value exceeds `log_threshold`."""
        domains = np.zeros(self.starts[-1], np.bool_)
        domains[self.starts[:-1] + branch_states] = True
        if len(domains):
            self.restrict_domains(domains)
        messages = propagate_messages(self.tree, self.factors, self.execution, self.is_max_step)
        log_value = compute_log_total(self.tree, messages)
        if log_value <= log_threshold:
            return None
        states = np.zeros(len(self.is_maximized), np.int64)
        states[self.branch_variables] = branch_states
        trace_back_states(self.tree, messages.memory, self.is_max_only, states)
        return Assignment(states, log_value)

    def compute_state_bounds(self, query_tree: JunctionTree, domains: Mask) -> tuple[float, Float64Array]:
        """Return log upper bounds within `domains`: on all assignments, and on those that have each state."""
        self.restrict_domains(domains)
        messages = propagate_messages(query_tree, self.factors, self.execution, self.is_max_step)
        log_total = compute_log_total(query_tree, messages)
        if log_total == -np.inf:
            return log_total, np.full(len(domains), -np.inf)
        queries = slice(query_tree.first_query, query_tree.first_up)
        bounds = messages.memory[
            query_tree.table_starts[queries.start] : query_tree.table_starts[queries.stop]
        ]
        with np.errstate(divide="ignore"):
            np.log(bounds, out=bounds, where=np.repeat(~messages.is_log[queries], self.sizes))
        log_offsets = compute_log_offsets(query_tree, messages.log_scales)[queries]
        return log_total, log_total + bounds + np.repeat(log_offsets, self.sizes)


class _Search:
    """Depth-first branch and bound over the domains of the branch variables of `bounding`.

    A node's downward pass bounds every state at once, but loosely. *Probing* a variable bounds each of its states
    by an upward pass of its own. Branching on the variable whose probe lowers the bound most is strong branching
    (Applegate, Bixby, Chvátal and Cook, 1995), which takes far fewer nodes on a hard problem.
    """

    def __init__(self, bounding: BoundingTree) -> None:
        self.bounding, self.work = bounding, 0.0
        self.best = Assignment(np.zeros(len(bounding.is_maximized), np.int64), -np.inf)
        self.pass_cost = bounding.pass_cost
        self.variable_of_state = np.repeat(np.arange(len(bounding.sizes)), bounding.sizes)
        queries = build_singleton_lists(bounding.branch_variables)
        self.query_tree = build_junction_tree(bounding.factors, queries, bounding.tree.order, can_merge=False)
        self.gains = np.full(len(bounding.sizes), np.inf)
        """By how much each variable's last probe lowered the bound; infinite before its first."""

    @property
    def log_threshold(self) -> float:
        return self.best.log_value + _TIE_TOLERANCE

    def prove_optimum(self, max_work: float, is_probing: bool) -> bool:
        """Search from the root, improving `best`. Return False if `work` exceeds `max_work`, or evidently will."""
        starts, variable_of_state = self.bounding.starts[:-1], self.variable_of_state
        stack = [(np.inf, np.ones(len(variable_of_state), np.bool_))]
        root: tuple[float, Float64Array] | None = None
        depth = 0
        while stack:
            # The first descent usually ends near the optimum, which the estimate needs.
            has_backtracked, depth = len(stack) <= depth, len(stack)
            log_bound, domains = stack.pop()
            if log_bound <= self.log_threshold:
                continue
            if root and has_backtracked and self.best.log_value > -np.inf:
                if self._estimate_work(*root) > _MAX_OVERESTIMATE * max_work:
                    return False
                root = None
            is_root = log_bound == np.inf
            self.work += _PASSES_PER_NODE * self.pass_cost
            if self.work > max_work:
                return False
            log_bound, bounds = self.bounding.compute_state_bounds(self.query_tree, domains)
            top_states = np.lexsort((-bounds, variable_of_state))[starts]
            if min(log_bound, bounds[top_states].min()) <= self.log_threshold:
                continue
            self.best = self.bounding.evaluate_states(top_states - starts, self.best.log_value) or self.best
            top_bounds = np.minimum(bounds[top_states], log_bound)
            open_counts = np.add.reduceat(bounds > self.log_threshold, starts, dtype=np.int64)
            open_variables = np.flatnonzero(open_counts > 1)
            if not len(open_variables) or top_bounds.min() <= self.log_threshold:
                continue
            if is_probing:
                variable = self._probe_variables(open_variables, log_bound, bounds)
                if is_root:
                    root = log_bound, bounds
                state = starts[variable] + bounds[variable_of_state == variable].argmax()
            else:
                # Among ties, the bounds nearest the root are tightest.
                variable = open_variables[
                    (top_bounds[open_variables] - _TIE_TOLERANCE * open_variables).argmin()
                ]
                state = top_states[variable]
            domains, is_other_variable = bounds > self.log_threshold, variable_of_state != variable
            with_state, without_state = domains & is_other_variable, domains
            with_state[state], without_state[state] = True, False
            alternative_bound = bounds[without_state & ~is_other_variable].max(initial=-np.inf)
            stack += [
                (min(log_bound, alternative_bound), without_state),
                (min(log_bound, bounds[state]), with_state),
            ]
        return True

    def _probe_variables(self, variables: Int64Array, log_bound: float, bounds: Float64Array) -> int:
        """Tighten the `bounds` (states,) of the most promising of `variables`, and return the one of highest gain."""
        best_variable, best_gain = -1, -np.inf
        for count, variable in enumerate(
            variables[np.argsort(-self.gains[variables], kind="stable")].tolist()
        ):
            if self.gains[variable] <= best_gain or (count >= _MAX_PROBES and self.gains[variable] < np.inf):
                break
            is_own_state, is_open = self.variable_of_state == variable, bounds > self.log_threshold
            for state in np.flatnonzero(is_open & is_own_state):
                domains = is_open & ~is_own_state
                domains[state] = True
                self.bounding.restrict_domains(domains)
                bounds[state] = min(bounds[state], log_bound, self.bounding.compute_bound())
                self.work += self.pass_cost
            top_bound = bounds[is_own_state].max()
            self.gains[variable] = log_bound - max(top_bound, self.best.log_value)
            if top_bound <= self.log_threshold:
                return int(variable)
            if self.gains[variable] > best_gain:
                best_variable, best_gain = variable, self.gains[variable]
        return best_variable

    def _estimate_work(self, log_bound: float, bounds: Float64Array) -> float:
        """Return the work of a search from a root with `log_bound` and the probed `bounds` (states,).

        As in Le Bodic and Nemhauser (2017), each state is taken to lower the bound as much at any node as at the
        root. A node is then open while the sum of its states' losses is below the gap between `log_bound` and `best`.
        """
        losses = np.rint((log_bound - bounds) / (log_bound - self.best.log_value) * _GAP_BINS)
        node_counts, node_total = np.eye(1, _GAP_BINS)[0], 0.0  # Open nodes of one depth, by their loss.
        for state_losses in sorted(np.split(losses, self.bounding.starts[1:-1]), key=np.min, reverse=True):
            histogram = np.bincount(
                state_losses[state_losses < _GAP_BINS].clip(0).astype(np.int64), minlength=1
            )
            node_total += node_counts.sum() * (histogram.sum() > 1)
            node_counts = np.convolve(node_counts, histogram)[:_GAP_BINS].clip(max=_MAX_NODE_COUNT)
        return float(node_total) * (_PASSES_PER_NODE + 2 * _MAX_PROBES) * self.pass_cost


def search_branch_and_bound(bounding: BoundingTree, max_work: float) -> tuple[Assignment | None, float]:
    """Return the exact maximum of the problem in `bounding`, or None if that exceeds `max_work`, and the work done."""
    search = _Search(bounding)
    # Most problems are solved with less work than it takes to probe every state once.
    probing_work = len(search.variable_of_state) * search.pass_cost
    if probing_work > _MAX_PROBING_FRACTION * max_work:
        is_solved = search.prove_optimum(max_work, False)
    else:
        is_solved = search.prove_optimum(probing_work, False) or search.prove_optimum(max_work, True)
    return search.best if is_solved else None, search.work
