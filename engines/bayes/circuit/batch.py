"""A batch of cases, planned as one shared circuit or as a circuit for each case, whichever is cheaper.

A shared circuit fills the SIMD lanes, but must sum over every node that any case lacks. A case's own circuit is
small where its evidence disconnects the graph.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from engines.bayes.circuit.compile_kernels import (
    MAX_TERMS,
    MISSING,
    TOO_MANY_TERMS,
    CaseMatrix,
    Circuit,
    Contractions,
    emit_circuit,
    plan_contractions,
)
from engines.bayes.circuit.propagation_kernels import (
    CaseInputs,
    CaseResults,
    propagate_cases,
    propagate_cases_separately,
)
from engines.bayes.exact.elimination_order import find_elimination_order
from engines.bayes.factor_kernels import RaggedArray
from engines.bayes.network import Mask, NetworkArrays, compute_offsets
from engines.bayes.simd import LANES
from engines.core.execution import Execution
from schemas.common.arrays import Float64Array, Int64Array

# Approximate nanoseconds, measured on alarm, hailfinder and andes: for a term of one block, for compiling a term,
# for loading a node of one case, and for compiling a node.
_TERM_WORK = 10
_COMPILED_TERM_WORK = 15
_NODE_WORK = 20
_COMPILED_NODE_WORK = 250
# The work of one kernel call, after which a cancellation is noticed.
_CALL_WORK = 5e7
_SAMPLED_CASE_COUNT = 8
# The Python overhead of planning and running one more group of cases.
_GROUP_WORK = 5_000_000
# The circuits of all groups are held at once, at 12 bytes a term.
_MAX_GROUPED_TERMS = 4 * MAX_TERMS


@dataclass(frozen=True)
class CaseBatch:
    """Cases that are ready for propagation, which may be repeated with other tables."""

    network: NetworkArrays
    cases: CaseMatrix
    is_required: Mask
    order: Int64Array
    circuit: Circuit | None
    """The shared circuit; None if each case gets its own."""
    work_per_case: float
    """In approximate nanoseconds."""

    @cached_property
    def _log_tables(self) -> Float64Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(self.network.tables)

    @property
    def _cases_per_call(self) -> int:
        return LANES * max(1, int(_CALL_WORK / (LANES * self.work_per_case)))

    def replace_tables(self, tables: Float64Array) -> Self:
        """Return this batch with the flat `tables`, (entries,), in place of the network's."""
        return replace(self, network=self.network._replace(tables=tables))

    def replace_cases(self, cases: CaseMatrix) -> Self:
        """Return this batch with `cases`, which must be a subset of its own."""
        return replace(self, cases=cases)

    def partition_rows(self, max_parts: int) -> list[slice]:
        """Split the cases into at most `max_parts` slices, each long enough to amortise a thread."""
        size = max(self._cases_per_call // 4, -(-len(self.cases) // max_parts))
        size += -size % LANES
        return [slice(start, start + size) for start in range(0, len(self.cases), size)]

    def propagate_rows(
        self,
        execution: Execution,
        rows: slice = slice(None),
        targets: Int64Array | None = None,
        gradient_rows: Int64Array | None = None,
        weights: Float64Array | None = None,
        with_moments: bool = False,
    ) -> CaseResults:
        """Propagate the cases `rows`, and return the posteriors of `targets`, which must be required nodes.

        Each case's gradient, times its entry of `weights`, is added to the row of the result that `gradient_rows`
        gives, or to none for -1. Both arrays have an entry for each of `rows`.
        """
        network, cases = self.network, self.cases[rows]
        targets = np.empty(0, np.int64) if targets is None else targets
        inputs = CaseInputs(
            cases,
            np.ones(len(cases)) if weights is None else weights,
            np.full(len(cases), -1) if gradient_rows is None else gradient_rows,
            targets,
            self._log_tables,
        )
        results = CaseResults(
            np.empty(len(cases)),
            np.zeros((len(cases), network.cardinalities[targets].sum())),
            np.zeros((inputs.gradient_rows.max(initial=-1) + 1, len(network.tables))),
            np.zeros((2 * with_moments, len(network.tables))),
        )
        for start in range(0, len(cases), self._cases_per_call):
            execution.report_progress()
            stop = min(start + self._cases_per_call, len(cases))
            if self.circuit:
                propagate_cases(network, self.circuit, inputs, results, start, stop)
            else:
                propagate_cases_separately(
                    network, self.order, self.is_required, inputs, results, start, stop
                )
        return results


def _order_nodes(network: NetworkArrays, is_free: Mask, is_required: Mask) -> Int64Array:
    """Return all nodes in an elimination order for the nodes `is_free` among `is_required` and its ancestors."""
    node_count = len(is_free)
    is_relevant, parents = is_required.tolist(), network.parents.tolist()
    parent_starts = network.parent_starts.tolist()
    for node in reversed(range(node_count)):
        if is_relevant[node]:
            for parent in parents[parent_starts[node] : parent_starts[node + 1]]:
                is_relevant[parent] = True
    members = np.insert(network.parents, network.parent_starts[1:], np.arange(node_count))
    families = np.repeat(np.arange(node_count), np.diff(network.parent_starts) + 1)
    is_kept = is_free[members] & np.array(is_relevant)[families]
    scopes = RaggedArray(
        compute_offsets(np.bincount(families[is_kept], minlength=node_count)), members[is_kept]
    )
    # Minimum degree orders the nodes that the search omits, and all of them if the treewidth is too large for it.
    ranks = np.bincount(members, minlength=node_count) - len(members) - 1
    if is_kept.any() and (order := find_elimination_order(scopes, network.cardinalities)).size < np.inf:
        ranks[order.variables] = np.arange(len(order.variables))
    return np.argsort(ranks, kind="stable")


def _find_free_and_needed_nodes(cases: CaseMatrix, is_required: Mask) -> tuple[Mask, Mask]:
    """Return the masks of the nodes that any of `cases` lacks, and of those that are required or ever observed."""
    return cases.max(axis=0) == MISSING, is_required | (cases.min(axis=0) != MISSING)


def _build_batch(
    network: NetworkArrays, cases: CaseMatrix, is_required: Mask, order: Int64Array, shared: Contractions
) -> CaseBatch:
    """Compile the plan `shared` of all `cases`, unless propagating each case separately is cheaper."""
    case_count, node_count = cases.shape
    block_count = -(-case_count // LANES)
    shared_work = shared.term_count * (_COMPILED_TERM_WORK + _TERM_WORK * block_count) / case_count
    separate_work = float(node_count * _COMPILED_NODE_WORK)
    if shared.term_count == TOO_MANY_TERMS or shared_work > separate_work:
        term_counts = [
            plan_contractions(network, order, case == MISSING, is_required | (case != MISSING)).term_count
            for case in cases[:: -(-case_count // _SAMPLED_CASE_COUNT)]
        ]
        mean_terms = np.mean([MAX_TERMS if count == TOO_MANY_TERMS else count for count in term_counts])
        separate_work += float(mean_terms) * (_COMPILED_TERM_WORK + _TERM_WORK)
    if shared.term_count == TOO_MANY_TERMS or shared_work > separate_work:
        return CaseBatch(network, cases, is_required, order, None, separate_work)
    circuit = emit_circuit(network, shared)
    return CaseBatch(network, cases, is_required, order, circuit, shared_work + node_count * _NODE_WORK)


def plan_batch(network: NetworkArrays, cases: CaseMatrix, is_required: Mask) -> CaseBatch:
    """Plan the propagation of `cases`, (cases, nodes), through `network`, which has only chance nodes.

    Nodes that are not in `is_required`, (nodes,), not observed, and not ancestors of either, are left out.
    """
    masks = _find_free_and_needed_nodes(cases, is_required)
    order = _order_nodes(network, *masks)
    return _build_batch(network, cases, is_required, order, plan_contractions(network, order, *masks))


def _select_split(
    network: NetworkArrays, cases: CaseMatrix, masks: tuple[Mask, Mask], order: Int64Array, plan: Contractions
) -> Mask | None:
    """Return which `cases` observe the node whose conditioning saves the most work; None if none saves any.

    `plan` is that of all `cases`, whose free and needed nodes are `masks`.
    """
    is_free, is_needed = masks
    if plan.term_count == TOO_MANY_TERMS:
        return None
    best_split, best_saving = (
        None,
        _GROUP_WORK + cases.size + plan.term_count * (_COMPILED_TERM_WORK + _TERM_WORK),
    )
    largest_factor = np.diff(plan.slot_starts[: plan.factor_count + 1]).argmax()
    for node in plan.scopes[largest_factor, : plan.scope_sizes[largest_factor]].tolist():
        is_observed, is_still_free = cases[:, node] != MISSING, is_free & (np.arange(len(order)) != node)
        saved_terms = plan.term_count - plan_contractions(network, order, is_still_free, is_needed).term_count
        saving = saved_terms * _TERM_WORK * int(np.count_nonzero(is_observed) // LANES)
        if saving > best_saving:
            best_split, best_saving = is_observed, saving
    return best_split


def plan_case_groups(
    network: NetworkArrays, cases: CaseMatrix, is_required: Mask
) -> list[tuple[Int64Array, CaseBatch]]:
    """Like `plan_batch`, with `cases` grouped by which nodes of the largest factors they observe.

    A node that a whole group observes is not summed over. Returns each group's indices in `cases`, and its batch.
    """
    order = _order_nodes(network, *_find_free_and_needed_nodes(cases, is_required))
    groups, pending, term_count = [], [(np.arange(len(cases)), cases)], 0
    while pending:
        rows, group = pending.pop()
        masks = _find_free_and_needed_nodes(group, is_required)
        plan = plan_contractions(network, order, *masks)
        split = (
            _select_split(network, group, masks, order, plan) if term_count <= _MAX_GROUPED_TERMS else None
        )
        if split is None:
            groups.append((rows, batch := _build_batch(network, group, is_required, order, plan)))
            term_count += len(batch.circuit.terms) if batch.circuit else 0
        else:
            pending += [(rows[mask], group[mask]) for mask in (split, ~split)]
    return groups
