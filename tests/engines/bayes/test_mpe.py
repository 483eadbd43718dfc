import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings

from engines.bayes.exact import branch_and_bound, marginal_map
from engines.bayes.exact.mpe import find_most_probable_explanation
from engines.bayes.network import compile_network
from engines.core.execution import Execution
from engines.io.networks import read_network
from schemas.bayes.exact import MAX_EXACT_WORK, ExplanationRequest
from schemas.errors import ImpossibleEvidenceError, TooLargeError
from tests.engines.bayes.enumeration import (
    JointTable,
    make_chance_node,
    make_dense_network,
    make_grid_network,
    make_noisy_or_node,
    make_random_evidence,
    make_random_network,
    make_random_noisy_network,
    random_generators,
)
from tests.engines.decisions.diagrams import OIL_WELL
from tests.support.data import DATA, needs_data


def find_explanation(nodes, **fields):
    request = ExplanationRequest(network={"nodes": nodes}, **fields)
    return find_most_probable_explanation(compile_network(request.network), request, Execution())


@given(random_generators)
def test_mpe_matches_joint_table_maximum(random):
    nodes = make_random_network(random)
    evidence = make_random_evidence(random, nodes)
    joint = JointTable(nodes, evidence)
    if not joint.table.any():
        with pytest.raises(ImpossibleEvidenceError):
            find_explanation(nodes, evidence=evidence)
        return
    result = find_explanation(nodes, evidence=evidence)
    states = evidence | result.states
    assert math.exp(result.log_probability) == pytest.approx(joint.table.max())
    assert joint.table[
        tuple(joint.states[name].index(states[name]) for name in joint.names)
    ] == pytest.approx(joint.table.max())


@settings(max_examples=10)
@given(random_generators)
def test_mpe_with_large_cliques_matches_joint_table_maximum(random):
    nodes = make_dense_network(random, 0)
    joint, result = JointTable(nodes), find_explanation(nodes)
    cell = tuple(joint.states[name].index(result.states[name]) for name in joint.names)
    assert math.exp(result.log_probability) == pytest.approx(joint.table.max())
    assert joint.table[cell] == joint.table.max()


def test_tied_explanations_are_not_mixed():
    nodes = [make_chance_node("a", [0.5, 0.5]), make_chance_node("b", [[0, 1], [1, 0]], ["a"])]
    assert set(find_explanation(nodes).states.values()) == {"t", "f"}


def test_mpe_probability_below_smallest_float():
    result = find_explanation([make_chance_node(str(index), [0.6, 0.4]) for index in range(2000)])
    assert result.log_probability == pytest.approx(2000 * math.log(0.6))


def test_mpe_excludes_descendants_of_open_decisions():
    assert find_explanation(OIL_WELL).states == {"Oil": "dry"}
    assert find_explanation(OIL_WELL, evidence={"Test": "yes"}).states == {"Oil": "dry", "Result": "diffuse"}


def test_mpe_rejects_high_treewidth_grid():
    with pytest.raises(TooLargeError):
        find_explanation(make_grid_network(40))


def check_marginal_map(nodes, table_nodes, evidence, targets):
    """Compare the marginal MAP of `targets` in `nodes` with enumeration of the equivalent `table_nodes`."""
    joint = JointTable(table_nodes, evidence)
    if not joint.table.any():
        with pytest.raises(ImpossibleEvidenceError):
            find_explanation(nodes, evidence=evidence, targets=targets)
        return
    result = find_explanation(nodes, evidence=evidence, targets=targets)
    targets = targets or [name for name in joint.names if not isinstance(evidence.get(name), str)]
    assert list(result.states) == targets
    marginal = joint.compute_marginal(*targets) * joint.table.sum()
    cell = tuple(joint.states[name].index(result.states[name]) for name in targets)
    assert [math.exp(result.log_probability), marginal[cell]] == pytest.approx(
        [marginal.max()] * 2, rel=1e-9, abs=0
    )


@pytest.fixture(params=["elimination", "search", "probing"])
def select_method(request, monkeypatch):
    """Except under `elimination`, no constrained order is found, as on a network of high constrained treewidth."""
    if request.param == "probing":
        prove_optimum = branch_and_bound._Search.prove_optimum
        monkeypatch.setattr(
            branch_and_bound._Search,
            "prove_optimum",
            lambda search, *_: prove_optimum(search, math.inf, True),
        )
    if request.param != "elimination":
        monkeypatch.setattr(marginal_map, "_RELAXED_PENALTIES", (-3.0,))
        find_order = marginal_map._find_constrained_order

        def find_intractable_order(factors, is_maximized):
            order = find_order(factors, is_maximized)
            return order if is_maximized[factors.scopes.items].all() else order._replace(size=math.inf)

        monkeypatch.setattr(marginal_map, "_find_constrained_order", find_intractable_order)


@pytest.mark.usefixtures("select_method")
@given(random_generators)
def test_marginal_map_matches_enumeration(random):
    nodes = make_random_network(random, 10)
    targets = [node["name"] for node in nodes[: random.integers(1, 9)]]
    check_marginal_map(nodes, nodes, make_random_evidence(random, nodes), targets)


@pytest.mark.slow
@pytest.mark.usefixtures("select_method")
@settings(max_examples=15)
@given(random_generators)
def test_marginal_map_with_large_cliques_and_tiny_entries_matches_enumeration(random):
    nodes = make_dense_network(random, random.choice([0, 1e-290]))
    check_marginal_map(nodes, nodes, {"n12": "s0"}, [f"n{index}" for index in random.permutation(12)[:7]])


@pytest.mark.slow
@pytest.mark.usefixtures("select_method")
@given(random_generators)
def test_mpe_with_noisy_nodes_matches_enumeration(random):
    nodes, table_nodes = make_random_noisy_network(random)
    check_marginal_map(nodes, table_nodes, make_random_evidence(random, nodes), None)


def test_marginal_map_differs_from_projected_mpe():
    nodes = [make_chance_node("a", [0.4, 0.6]), make_chance_node("b", [[1, 0], [0.5, 0.5]], ["a"])]
    assert find_explanation(nodes).states["a"] == "t"
    result = find_explanation(nodes, targets=["a"])
    assert (result.states, result.log_probability) == ({"a": "f"}, pytest.approx(math.log(0.6)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_mpe_of_wide_noisy_ors_matches_search_over_few_active_causes(seed):
    """Four or more active causes have a prior ratio below 0.18⁴, less than any one cause with its effect."""
    random, nodes, evidence, expected = np.random.default_rng(seed), [], {}, 0.0
    for effect in ("e1", "e2", "e3"):
        priors, strengths = random.uniform(0.02, 0.15, 40), random.uniform(0.1, 0.9, 40)
        causes = [
            make_chance_node(f"{effect}-{index}", [prior, 1 - prior]) for index, prior in enumerate(priors)
        ]
        nodes += [*causes, make_noisy_or_node(effect, [cause["name"] for cause in causes], strengths, 0.001)]
        evidence[effect] = "t"
        odds, failures = (priors / (1 - priors)).tolist(), (1 - strengths).tolist()
        best_ratio = max(
            math.prod(odds[index] for index in active)
            * (1 - 0.999 * math.prod(failures[index] for index in active))
            for count in range(4)
            for active in combinations(range(40), count)
        )
        expected += math.log(best_ratio) + np.log1p(-priors).sum()
    assert find_explanation(nodes, evidence=evidence).log_probability == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
@needs_data
def test_intractable_marginal_map_is_rejected_long_before_the_work_limit(monkeypatch):
    results = []

    def record_search(*arguments):
        results.append(branch_and_bound.search_branch_and_bound(*arguments))
        return results[-1]

    monkeypatch.setattr(marginal_map, "search_branch_and_bound", record_search)
    network = read_network((DATA / "networks" / "pigs.bif").read_bytes())
    with pytest.raises(TooLargeError):
        find_explanation(network.nodes, targets=[node.name for node in network.nodes[::3]])
    assert 0 < sum(work for _, work in results) < MAX_EXACT_WORK / 2
