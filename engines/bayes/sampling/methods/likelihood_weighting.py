"""Likelihood weighting (Fung and Chang, 1990; Shachter and Peot, 1990)."""

from functools import cache, partial

from engines.bayes.evidence import UNOBSERVED
from engines.bayes.sampling.kernels.forward_sampling import WEIGH
from engines.bayes.sampling.methods.bucket_plan import Budget, plan_buckets
from engines.bayes.sampling.methods.mini_buckets import eliminate_mini_buckets
from engines.bayes.sampling.posterior import Posterior, compute_logarithm
from engines.bayes.sampling.program import Step, pack_program
from engines.bayes.sampling.weighted import WeightedSampler
from engines.core.execution import Execution

# Bounding the weights should cost no more than a usual run of draws.
_MOMENT_BUDGET = Budget(exact=2**20, split=2**20)


def build_likelihood_weighting_sampler(posterior: Posterior, execution: Execution) -> WeightedSampler:
    """Fix the observed nodes of `posterior`, and weight each draw by their probability given their parents."""
    network, evidence = posterior.network, posterior.query.evidence
    weight_steps = [
        Step(
            WEIGH,
            node,
            network.get_parents(node).tolist(),
            compute_logarithm(network.get_table(node)[:, [state]]),
        )
        for node, state in enumerate(evidence.observed.tolist())
        if state != UNOBSERVED
    ]
    weight_steps += [
        Step(WEIGH, node, [node], compute_logarithm(soft[:, None])) for node, soft in evidence.soft.items()
    ]
    draw_steps = posterior.get_table_steps(posterior.upstream & (evidence.observed == UNOBSERVED))
    return WeightedSampler(
        "likelihood_weighting",
        posterior,
        pack_program(draw_steps + weight_steps + posterior.downstream_steps, network.arrays.cardinalities),
        evidence.log_scale,
        log_bound=sum(float(step.table.max()) for step in weight_steps),
        bound_log_moment=cache(partial(_bound_log_moment, posterior, execution)),
    )


def _bound_log_moment(posterior: Posterior, execution: Execution, power: int) -> float:
    """Bound log E[w^`power`], which is the log evidence with each likelihood raised to `power`."""
    factors = [
        factor._replace(logs=factor.logs * power) if factor.is_evidence else factor
        for factor in posterior.factors
    ]
    cardinalities = posterior.network.arrays.cardinalities
    plan = plan_buckets(factors, cardinalities, _MOMENT_BUDGET, execution, posterior.elimination_order)
    return eliminate_mini_buckets(factors, plan, execution).log_bound
