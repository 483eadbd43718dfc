"""Prior (ancestral) sampling, and rejection sampling, which filters its draws by the evidence."""

import numpy as np

from engines.bayes.sampling.posterior import Posterior
from engines.bayes.sampling.program import build_accept_step, pack_program
from engines.bayes.sampling.weighted import WeightedSampler


def build_prior_sampler(posterior: Posterior) -> WeightedSampler:
    """Draw each node from its table. The only evidence in `posterior` may be interventions."""
    program = pack_program(posterior.downstream_steps, posterior.network.arrays.cardinalities)
    return WeightedSampler("prior", posterior, program)


def build_rejection_sampler(posterior: Posterior) -> WeightedSampler:
    """Accept a draw if it matches the hard evidence of `posterior`, with each soft likelihood as a probability."""
    evidence, cardinalities = posterior.query.evidence, posterior.network.arrays.cardinalities
    steps = posterior.get_table_steps(posterior.upstream) + posterior.downstream_steps
    for node in np.flatnonzero(evidence.node_mask).tolist():
        indicator = 1.0 * (np.arange(cardinalities[node]) == evidence.observed[node])
        steps.append(build_accept_step(node, evidence.soft.get(node, indicator)))
    return WeightedSampler("rejection", posterior, pack_program(steps, cardinalities), evidence.log_scale)
