"""Interventions and decisions on a learned network that has undirected arcs."""

import numpy as np
import pytest

from tests.engines.bayes.enumeration import make_decision_node, make_utility_node
from tests.engines.bayes.known_posteriors import make_binary_node
from tests.engines.bayes.learning_oracles import draw_table

# The data direct B → D ← C, and not A → B.
NODES = [
    make_binary_node("A", [], 0.4),
    make_binary_node("B", ["A"], 0.9, 0.2),
    make_binary_node("C", [], 0.5),
    make_binary_node("D", ["B", "C"], 0.95, 0.6, 0.5, 0.05),
]
TABLE = draw_table(np.random.default_rng(0), NODES, 4000)


@pytest.fixture
def undirected_child(fit_table, read_nodes):
    """Fit the network, and return the stored child of its undirected arc."""
    fit_table(TABLE)
    (node,) = [node for node in read_nodes().values() if "undirected_parents" in node]
    assert {node["name"], *node["undirected_parents"]} == {"A", "B"}
    return node


@pytest.fixture
def patch_nodes(client, network_name):
    return lambda *nodes: client.patch(
        f"/v1/networks/{network_name}", json={"nodes": nodes}
    ).raise_for_status()


def assert_ambiguous(response):
    assert response.status_code == 422, response.text
    assert "the training data do not determine" in response.json()["detail"]


@pytest.mark.parametrize("route", ["query", "sample"])
def test_do_is_rejected_only_if_undirected_arc_matters(undirected_child, post_bayes, network_name, route):
    assert_ambiguous(post_bayes(route, network_name, do={"A": "t"}, targets=["D"]))
    assert_ambiguous(post_bayes(route, network_name, do={"B": "t"}))
    assert post_bayes(route, network_name, do={"B": "t"}, targets=["D"]).status_code == 200
    assert post_bayes(route, network_name, do={"C": "t"}).status_code == 200


def test_ambiguous_evidence_probability_is_not_reported(
    undirected_child, run_http_query, post_bayes, network_name
):
    fields = {"do": {"A": "t"}, "evidence": {"B": "t"}, "targets": ["D"]}
    result = run_http_query(network_name, **fields)
    assert result["posteriors"]["D"]["t"] == pytest.approx((0.95 + 0.6) / 2, abs=0.03)
    assert result["log_evidence"] is None
    assert post_bayes("sample", network_name, **fields).status_code == 200
    assert_ambiguous(post_bayes("sample", network_name, method="likelihood_weighting", **fields))


def test_undirected_arcs_survive_update_refit_patch_and_json(
    undirected_child, client, fit_table, patch_nodes, post_bayes, read_nodes, network_name
):
    exported = client.get(f"/v1/networks/{network_name}").json()
    for fields in ({"update": True}, {"network": network_name}, {"network": exported}):
        assert [arc["directed"] for arc in fit_table(TABLE, **fields)["arcs"]].count(False) == 1
    patch_nodes({key: undirected_child[key] for key in ("name", "states", "parents", "table")})
    assert_ambiguous(post_bayes("query", network_name, do={"A": "t"}))
    assert_ambiguous(post_bayes("query", list(read_nodes().values()), do={"A": "t"}))


@pytest.mark.parametrize("format", ["bif", "xmlbif", "net", "xdsl", "dne", "uai"])
def test_undirected_arcs_survive_file_export(client, post_bayes, network_name, format):
    # Most formats need an alias for these names.
    nodes = [
        make_binary_node("effect #1", ["the cause"], 0.9, 0.2) | {"undirected_parents": ["the cause"]},
        make_binary_node("the cause", [], 0.4),
    ]
    path = f"/v1/networks/{network_name}"
    client.put(path, json={"nodes": nodes}).raise_for_status()
    client.put(path, content=client.get(path, params={"format": format}).content).raise_for_status()
    effect, cause = client.get(path).json()["nodes"]
    assert effect["undirected_parents"] == [cause["name"]]
    assert_ambiguous(post_bayes("query", network_name, do={cause["name"]: cause["states"][0]}))


def test_patch_or_required_arc_directs_the_arc(
    undirected_child, fit_table, patch_nodes, post_bayes, run_http_query, network_name
):
    patch_nodes(undirected_child | {"undirected_parents": []})
    assert post_bayes("query", network_name, do={"A": "t"}).status_code == 200
    assert_ambiguous(post_bayes("query", network_name, do={"A": "t"}, version=1))
    fit_table(TABLE, required_arcs=[["A", "B"]])
    assert run_http_query(network_name, do={"A": "t"})["posteriors"]["B"]["t"] == pytest.approx(0.9, abs=0.03)


def test_decision_is_rejected_only_if_it_controls_undirected_arc(
    undirected_child, client, patch_nodes, post_bayes, network_name
):
    def post_decisions(route):
        return client.post(f"/v1/decisions/{route}", json={"network": network_name})

    patch_nodes(
        make_decision_node("act"),
        make_binary_node("C", ["act"], 0.9, 0.1),
        make_utility_node("gain", ["D"], [1, 0]),
    )
    assert post_decisions("solve").status_code == post_decisions("vpi").status_code == 200
    patch_nodes(
        make_binary_node(undirected_child["name"], [*undirected_child["parents"], "act"], 0.9, 0.1, 0.7, 0.2)
    )
    for route in ("solve", "vpi", "sensitivity"):
        assert_ambiguous(post_decisions(route))
    assert_ambiguous(post_bayes("query", network_name, evidence={"act": "yes"}, targets=["D"]))
    assert post_bayes("query", network_name, evidence={"act": "yes"}, targets=["C"]).status_code == 200


def test_undirected_parents_must_be_parents(post_bayes):
    response = post_bayes("query", [NODES[0], NODES[1] | {"undirected_parents": ["C"]}])
    assert response.status_code == 422
    assert 'undirected_parents has "C"' in response.json()["detail"]
