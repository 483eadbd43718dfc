"""The samplers' diagnostics for high treewidth, tested on solvable networks under a tiny budget."""

from dataclasses import replace

import numpy as np
import pytest

from engines.bayes.evidence import resolve_query
from engines.bayes.sampling import sampler_choice
from engines.bayes.sampling.methods import importance
from engines.bayes.sampling.methods.bucket_plan import Budget
from engines.bayes.sampling.methods.gibbs import build_small_block_gibbs_sampler
from engines.bayes.sampling.methods.importance import build_importance_sampler, order_children_first
from engines.bayes.sampling.methods.mode_search import ModeSearch
from engines.bayes.sampling.posterior import Posterior
from engines.core.execution import Execution
from tests.engines.bayes.enumeration import make_grid_network
from tests.engines.bayes.hard_networks import (
    make_narrow_mode_network,
    make_nearly_deterministic_network,
    make_noisy_copy_chain,
    observe_sensors,
)
from tests.engines.bayes.known_posteriors import (
    compile_nodes,
    make_binary_node,
    make_possible_evidence,
    make_random_nodes,
    query_engine,
)


def build_poor_proposal(nodes, evidence):
    """Return a poor proposal, and the exact posteriors in the order of an `Estimate`."""
    network = compile_nodes(nodes)
    expected_posteriors = query_engine(network, evidence=evidence, method="exact").posteriors
    proposal = build_importance_sampler(
        Posterior(resolve_query(network, evidence)), Execution(), Budget(0, 300)
    )
    return proposal, np.array(
        [probability for node in network.nodes for probability in expected_posteriors[node.name].values()]
    )


def evaluate_sampler(sampler, expected_posteriors, seed, samples=20_000):
    estimate = sampler.estimate_posterior(samples, False, seed, Execution())
    return estimate.diagnostics.reliable, abs(estimate.probabilities - expected_posteriors) / (
        estimate.std_errors + 1e-12
    )


def test_mode_search_detects_mode_missed_by_proposal():
    nodes = make_nearly_deterministic_network(np.random.default_rng(21))
    first, expected_posteriors = build_poor_proposal(nodes, observe_sensors(nodes))
    proposal = build_importance_sampler(
        first.posterior, Execution(), Budget(0, 2000), order_children_first(first.posterior)
    )
    is_reliable, scores = evaluate_sampler(
        replace(proposal, search_log_max_weight=lambda: -np.inf), expected_posteriors, 21
    )
    assert is_reliable, "the draws alone no longer hide this mode, so the test needs a harder network"
    assert scores.max() > 100
    assert not evaluate_sampler(
        ModeSearch(first, Execution()).attach_to_sampler(proposal), expected_posteriors, 21
    )[0]


@pytest.mark.slow
def test_gibbs_reports_unreliable_when_narrow_mode_is_missed():
    reliability_flags = []
    for seed in range(12):
        nodes = make_narrow_mode_network(np.random.default_rng(seed))
        proposal, expected_posteriors = build_poor_proposal(nodes, observe_sensors(nodes))
        is_reliable, scores = evaluate_sampler(
            build_small_block_gibbs_sampler(proposal, Execution()), expected_posteriors, seed
        )
        assert not is_reliable or scores.max() < 5
        reliability_flags.append(is_reliable)
    assert set(reliability_flags) == {False, True}


@pytest.mark.parametrize("zeros", [0, 0.2])
@pytest.mark.slow
def test_small_block_gibbs_std_errors_have_nominal_coverage(zeros):
    is_covered, runs = [], 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        nodes = make_random_nodes(random, 10, concentration=0.5, zeros=zeros)
        proposal, expected_posteriors = build_poor_proposal(nodes, make_possible_evidence(random, nodes, 3))
        is_reliable, scores = evaluate_sampler(
            build_small_block_gibbs_sampler(proposal, Execution()), expected_posteriors, seed
        )
        if is_reliable:
            assert scores.max() < 5
            is_covered, runs = (
                is_covered + list(scores[(expected_posteriors > 0.02) & (expected_posteriors < 0.98)] < 2),
                runs + 1,
            )
    assert runs > 45
    assert 0.92 < np.mean(is_covered) < 0.985


@pytest.mark.slow
def test_auto_builds_no_proposal_for_weak_evidence_in_large_network(monkeypatch):
    monkeypatch.delattr(sampler_choice, "build_importance_sampler")
    result = query_engine(make_grid_network(40), evidence={"39,39": "t"}, samples=20_000)
    assert (result.method, result.diagnostics.reliable) == ("likelihood_weighting", True)


@pytest.mark.slow
def test_auto_draws_exactly_from_large_network_of_low_treewidth():
    nodes, _ = make_noisy_copy_chain(1500, 0.01)
    query = resolve_query(compile_nodes(nodes), observe_sensors(nodes))
    assert sampler_choice.choose_sampler(query, "auto", Execution()).is_uniform


@pytest.mark.slow
def test_auto_takes_nearly_converged_gibbs_where_weights_are_degenerate(monkeypatch):
    # The large proposals cannot help here, and must not be built.
    monkeypatch.delattr(importance, "_LARGE_BUDGET")
    random, nodes = np.random.default_rng(0), []
    for index in range(1000):
        parents = sorted(set(random.integers(max(0, index - 200), index, 3).tolist())) if index else []
        probabilities = random.uniform(0.05, 0.95, 2 ** len(parents))
        nodes.append(make_binary_node(f"n{index}", [f"n{parent}" for parent in parents], *probabilities))
    evidence = {f"n{index}": "t" for index in random.choice(1000, 100, replace=False)}
    result = query_engine(nodes, evidence=evidence)
    assert (result.method, result.diagnostics.reliable) == ("gibbs", True)
