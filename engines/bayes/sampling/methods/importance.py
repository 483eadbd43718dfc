"""Importance sampling from a weighted mini-bucket proposal (Liu, Fisher and Ihler, 2015).

The upstream nodes are eliminated in mini-buckets, and then drawn in reverse order, each from the product of
its mini-buckets. If no bucket was split, the proposal is the posterior. A split bucket's product sums to at
most 1, and that sum is its factor of the weight, so no weight exceeds the elimination's bound.
"""

from collections.abc import Iterator

import numpy as np

from engines.bayes.exact.elimination_order import (
    EliminationOrder,
    find_elimination_order,
    find_tractable_order,
)
from engines.bayes.sampling.methods.bucket_plan import BucketPlan, Budget, fits_budget, plan_buckets
from engines.bayes.sampling.methods.mini_buckets import eliminate_mini_buckets
from engines.bayes.sampling.posterior import (
    IMPOSSIBLE_EVIDENCE_MESSAGE,
    LogFactor,
    Posterior,
    compute_logarithm,
    list_scopes,
)
from engines.bayes.sampling.program import Step, build_draw_step, build_product_steps, pack_program
from engines.bayes.sampling.weighted import WeightedSampler
from engines.core.execution import Execution
from schemas.errors import ImpossibleEvidenceError

# A pass over 2²⁰ entries takes some hundredths of a second; over 2²⁴, about a second and 400 MB.
DEFAULT_BUDGET = Budget(exact=2**24, split=2**20)
_LARGE_BUDGET = Budget(exact=0, split=2**23)
_SMALL_BUDGET = Budget(exact=0, split=2**17)
# The gap is the excess of the bound over the log evidence. On random graphs and the UAI benchmarks, the large budget
# helped only below this gap, or where the last eightfold budget had reduced the bound by this fraction of the gap.
_MAX_PROMISING_GAP, _MIN_BOUND_IMPROVEMENT = 40.0, 0.25
# Further passes hardly tighten the bound.
_TIGHTENING_PASSES = 4


def _build_proposal(
    factors: list[LogFactor], plan: BucketPlan, posterior: Posterior, execution: Execution
) -> WeightedSampler:
    log_bound, conditionals = eliminate_mini_buckets(factors, plan, execution, _TIGHTENING_PASSES)
    if log_bound == -np.inf:
        raise ImpossibleEvidenceError(IMPOSSIBLE_EVIDENCE_MESSAGE)
    steps: list[Step] = []
    for node, mini_buckets in zip(reversed(plan.order), reversed(plan.buckets), strict=True):
        execution.report_progress()
        tables = [
            (
                [plan.order[variable] for variable in sorted(mini_bucket.scope)[1:]],
                conditionals.pop(mini_bucket.factor_id).T / len(mini_buckets),
            )
            for mini_bucket in mini_buckets
        ]
        if len(mini_buckets) == 1:
            steps.append(build_draw_step(node, tables[0][0], np.exp(tables[0][1])))
        else:
            steps += build_product_steps(node, tables)
    program = pack_program(steps + posterior.downstream_steps, posterior.network.arrays.cardinalities)
    log_scale = log_bound + posterior.query.evidence.log_scale
    return WeightedSampler("importance", posterior, program, log_scale)


def _plan_elimination(
    posterior: Posterior, execution: Execution, budget: Budget, order: list[int] | None
) -> BucketPlan:
    selected = (
        posterior.elimination_order if order is None else EliminationOrder(np.array(order, np.int64), np.inf)
    )
    return plan_buckets(
        posterior.factors, posterior.network.arrays.cardinalities, budget, execution, selected
    )


def build_importance_sampler(
    posterior: Posterior,
    execution: Execution,
    budget: Budget = DEFAULT_BUDGET,
    order: list[int] | None = None,
) -> WeightedSampler:
    """Build the proposal for `posterior` within `budget`, eliminating in `order` or else in a searched order."""
    plan = _plan_elimination(posterior, execution, budget, order)
    return _build_proposal(posterior.factors, plan, posterior, execution)


def can_draw_exactly(posterior: Posterior) -> bool:
    """Return whether the default proposal would be `posterior` itself. No table is built."""
    order = find_tractable_order(list_scopes(posterior.factors), posterior.network.arrays.cardinalities)
    return fits_budget(posterior.factors, order, DEFAULT_BUDGET)


def order_children_first(posterior: Posterior) -> list[int]:
    """Order the free upstream nodes by decreasing depth, so that splits approximate only the likelihoods."""
    depths: list[int] = []
    for node in range(len(posterior.network)):
        depths.append(
            max([depths[parent] + 1 for parent in posterior.network.get_parents(node).tolist()], default=0)
        )
    nodes: list[int] = np.flatnonzero(posterior.upstream & posterior.free).tolist()
    return sorted(nodes, key=depths.__getitem__)[::-1]


def _benefits_from_larger_budget(
    proposal: WeightedSampler, order: list[int] | None, execution: Execution
) -> bool:
    """Predict whether `_LARGE_BUDGET` would improve on `proposal`, which eliminates in `order`.

    The bound on the log evidence is expected to fall as much as it did from `_SMALL_BUDGET` to the default.
    """
    pilot, posterior = proposal.pilot, proposal.posterior
    # The mean weight is the evidence's probability divided by the bound.
    if not pilot.effective_samples or (gap := -pilot.log_mean) <= _MAX_PROMISING_GAP:
        return True
    plan = _plan_elimination(posterior, execution, _SMALL_BUDGET, order)
    loose_bound = eliminate_mini_buckets(posterior.factors, plan, execution, _TIGHTENING_PASSES).log_bound
    improvement = loose_bound + posterior.query.evidence.log_scale - proposal.log_scale
    return improvement >= _MIN_BOUND_IMPROVEMENT * gap


def iterate_alternative_proposals(
    initial: WeightedSampler, execution: Execution, is_exhaustive: bool
) -> Iterator[WeightedSampler]:
    """Lazily yield the proposals to try if the default one, `initial`, is inefficient, cheapest first.

    Unless `is_exhaustive`, an expensive proposal is skipped if it is predicted to be hardly better.
    """
    posterior = initial.posterior
    children_first = order_children_first(posterior)
    reordered = build_importance_sampler(posterior, execution, DEFAULT_BUDGET, children_first)
    yield reordered
    for proposal, order in ((reordered, children_first), (initial, None)):
        if is_exhaustive or _benefits_from_larger_budget(proposal, order, execution):
            yield build_importance_sampler(posterior, execution, _LARGE_BUDGET, order)


def build_support_sampler(posterior: Posterior, execution: Execution) -> WeightedSampler:
    """Build a near-uniform sampler over the support of `posterior`, or prove that the support is empty.

    Only tables with zeros are factors, and their graph often has a small treewidth.
    """
    cardinalities = posterior.network.arrays.cardinalities
    nodes = np.flatnonzero(posterior.upstream & posterior.free).tolist()
    factors = [LogFactor((node,), np.zeros(cardinalities[node])) for node in nodes]
    factors += [
        LogFactor(scope, compute_logarithm(logs > -np.inf))
        for scope, logs, _ in posterior.factors
        if logs.min() == -np.inf
    ]
    order = find_elimination_order(list_scopes(factors), cardinalities)
    plan = plan_buckets(factors, cardinalities, DEFAULT_BUDGET, execution, order)
    return _build_proposal(factors, plan, posterior, execution)
