"""Selection of a sampler by the method's name, or by pilot runs if the method is `auto`."""

import contextlib
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engines.bayes.evidence import Query
from engines.bayes.sampling.estimates import MIN_EFFECTIVE_SAMPLES, Sampler
from engines.bayes.sampling.methods.gibbs import build_gibbs_sampler
from engines.bayes.sampling.methods.importance import (
    DEFAULT_BUDGET,
    build_importance_sampler,
    build_support_sampler,
    can_draw_exactly,
    iterate_alternative_proposals,
)
from engines.bayes.sampling.methods.likelihood_weighting import build_likelihood_weighting_sampler
from engines.bayes.sampling.methods.mode_search import ModeSearch
from engines.bayes.sampling.methods.rejection import build_prior_sampler, build_rejection_sampler
from engines.bayes.sampling.posterior import Posterior
from engines.bayes.sampling.weighted import PILOT_SEED, WeightedSampler
from engines.core.execution import Execution
from schemas.bayes.queries import MAX_SAMPLED_STATES, Diagnostics, Method
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError, NoEstimateError, TooLargeError

# Above this ratio of effective to drawn samples, a better proposal would cost more than it saves.
_SUFFICIENT_EFFICIENCY = 0.1
# With more upstream nodes than this, building and checking a mini-bucket proposal takes seconds.
_LARGE_NODE_COUNT = 1_000
# Enough for Gibbs to show whether its chains mix.
_TRIAL_SAMPLES = 20_000
# R̂ − 1 falls as 1 / samples, so chains within this converge in the default five times as many.
_MAX_TRIAL_R_HAT = 1.2


class _Selection(NamedTuple):
    sampler: WeightedSampler
    mode_search: ModeSearch | None = None
    """None if `sampler` draws from the posterior itself."""


def _rank_proposal(sampler: WeightedSampler) -> tuple[float, float]:
    """Return a sort key: the efficiency, then a lower confidence bound on the log evidence."""
    pilot = sampler.pilot
    if not pilot.effective_samples:
        return 0.0, -math.inf
    return sampler.efficiency, sampler.log_scale + pilot.log_mean - 3 / math.sqrt(pilot.effective_samples)


def _select_proposal(posterior: Posterior, execution: Execution, is_exhaustive: bool) -> _Selection:
    """Return the first efficient proposal, or else the best. Under weak evidence that may be the prior."""
    initial_sampler = build_importance_sampler(posterior, execution)
    if initial_sampler.is_uniform:
        return _Selection(initial_sampler)
    mode_search = ModeSearch(initial_sampler, execution)
    best = max(
        mode_search.attach_to_sampler(initial_sampler),
        build_likelihood_weighting_sampler(posterior, execution),
        key=_rank_proposal,
    )
    alternatives = iterate_alternative_proposals(initial_sampler, execution, is_exhaustive)
    while best.efficiency < _SUFFICIENT_EFFICIENCY and (alternative := next(alternatives, None)):
        best = max(best, mode_search.attach_to_sampler(alternative), key=_rank_proposal)
    return _Selection(best, mode_search)


def _check_support(sampler: WeightedSampler, execution: Execution) -> WeightedSampler:
    """Return `sampler`. If its pilot has no positive weight, reject evidence that is provably impossible."""
    if not sampler.is_uniform and not sampler.pilot.effective_samples:
        build_support_sampler(sampler.posterior, execution)
    return sampler


def _build_named_sampler(posterior: Posterior, method: Method, execution: Execution) -> WeightedSampler:
    """Build the sampler of `posterior` for any `method` but `auto` and `gibbs`."""
    if method == "prior":
        if posterior.has_evidence:
            raise InvalidRequestError(
                "The method prior takes no evidence. Use auto, or likelihood_weighting."
            )
        return build_prior_sampler(posterior)
    if method == "rejection":
        return _check_support(build_rejection_sampler(posterior), execution)
    if method == "likelihood_weighting":
        return _check_support(build_likelihood_weighting_sampler(posterior, execution), execution)
    if method == "importance":
        sampler = _select_proposal(posterior, execution, is_exhaustive=True).sampler
        return replace(_check_support(sampler, execution), method="importance")
    sampler = build_importance_sampler(posterior, execution)
    if not sampler.is_uniform:
        raise TooLargeError(
            f"The network is too densely connected for exact draws: its tables would exceed the limit of "
            f"{DEFAULT_BUDGET.exact:,} entries. Use the method importance, whose rows have weights."
        )
    return sampler


def _run_trial(sampler: Sampler, execution: Execution) -> Diagnostics:
    try:
        return sampler.estimate_posterior(_TRIAL_SAMPLES, False, PILOT_SEED, execution, 0.0).diagnostics
    except NoEstimateError:
        return Diagnostics(samples=_TRIAL_SAMPLES, effective_samples=0.0, reliable=False)


def _choose_automatically(posterior: Posterior, execution: Execution) -> Sampler:
    """Take Gibbs if it alone passes a trial run, or nearly converges where the weights are degenerate.

    In a large network, efficient likelihood weighting is taken without building any other proposal.
    """
    if not posterior.has_evidence:
        return build_prior_sampler(posterior)
    if np.count_nonzero(posterior.upstream & posterior.free) > _LARGE_NODE_COUNT:
        sampler = build_likelihood_weighting_sampler(posterior, execution)
        if sampler.efficiency >= _SUFFICIENT_EFFICIENCY and not can_draw_exactly(posterior):
            return sampler
    sampler, mode_search = _select_proposal(posterior, execution, is_exhaustive=False)
    if mode_search is None or sampler.efficiency >= _SUFFICIENT_EFFICIENCY:
        return sampler
    if not (trial := _run_trial(_check_support(sampler, execution), execution)).reliable:
        with contextlib.suppress(TooLargeError):
            gibbs_trial = _run_trial(mode_search.gibbs_sampler, execution)
            is_degenerate = trial.effective_samples < MIN_EFFECTIVE_SAMPLES
            if gibbs_trial.reliable or (
                is_degenerate and (gibbs_trial.r_hat or math.inf) <= _MAX_TRIAL_R_HAT
            ):
                return mode_search.gibbs_sampler
    return sampler


def choose_sampler(query: Query, method: Method, execution: Execution) -> Sampler:
    """Build the sampler of `query` for `method`. Rejects evidence that is provably impossible."""
    states = int(query.network.arrays.state_starts[-1])
    check_limit(MAX_SAMPLED_STATES, states, "states in the nodes to be sampled", "Reduce targets.")
    posterior = Posterior(query)
    if method == "auto":
        return _choose_automatically(posterior, execution)
    if method == "gibbs":
        return build_gibbs_sampler(posterior, execution)
    return _build_named_sampler(posterior, method, execution)
