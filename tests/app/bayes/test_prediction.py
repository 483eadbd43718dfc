"""Posteriors for the rows of a table, and their evaluation."""

import csv
import io
import math

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import confusion_matrix, log_loss

from tests.engines.bayes.enumeration import JointTable, make_grid_network
from tests.engines.bayes.known_posteriors import make_binary_node, make_random_nodes
from tests.engines.bayes.learning_oracles import draw_table, get_row_evidence

NODES = [make_binary_node("Cause", [], 0.2), make_binary_node("Symptom", ["Cause"], 1, 0.25)]


@pytest.mark.parametrize("seed", range(3))
def test_predict_matches_enumeration(post_bayes, seed):
    random = np.random.default_rng(seed)
    nodes = make_random_nodes(random, 7, zeros=0.1)
    table = draw_table(random, nodes, 21, 0.4, latent=["n1"])
    result = post_bayes("predict", nodes, data=table).json()
    assert "n1" in result["posteriors"]
    for index, row in enumerate(table["rows"]):
        joint = JointTable(nodes, get_row_evidence(table, row))
        assert result["log_evidence"][index] == pytest.approx(math.log(joint.table.sum()), abs=1e-12)
        for name, posteriors in result["posteriors"].items():
            assert posteriors["probabilities"][index] == pytest.approx(
                joint.compute_marginal(name), abs=1e-12
            )


def test_impossible_row_is_null_and_named_target_is_not_evidence(post_bayes):
    table = {"columns": ["id", "Cause", "Symptom"], "rows": [[1, "t", "f"], [2, None, "t"]]}
    result = post_bayes("predict", NODES, data=table).json()
    assert result["posteriors"] == {
        "Cause": {"states": ["t", "f"], "probabilities": [None, pytest.approx([0.5, 0.5])]}
    }
    assert result["log_evidence"] == [None, pytest.approx(math.log(0.4))]
    assert [(error["row"], error["code"]) for error in result["errors"]] == [(0, "impossible_evidence")]
    assert result["ignored_columns"] == ["id"]
    result = post_bayes("predict", NODES, data=table, targets=["Cause"]).json()
    assert (result["posteriors"]["Cause"]["probabilities"][0], result["errors"]) == ([0, 1], [])


def test_predict_handles_evidence_below_smallest_float(post_bayes):
    """The first 300 sensors alone make t less probable than any float, and the other 300 cancel them."""
    sensors = [
        make_binary_node(f"s{index}", ["A"], *[(1e-3, 0.5), (0.5, 1e-3)][index // 300])
        for index in range(600)
    ]
    table = {"columns": [sensor["name"] for sensor in sensors], "rows": [["t"] * 600, [None] * 600]}
    result = post_bayes(
        "predict", [make_binary_node("A", [], 0.2), *sensors], data=table, targets=["A"]
    ).json()
    assert result["posteriors"]["A"]["probabilities"] == pytest.approx(np.array([[0.2, 0.8]] * 2), abs=1e-9)
    assert result["log_evidence"] == pytest.approx([300 * math.log(5e-4), 0], abs=1e-9)


@pytest.mark.slow
def test_row_of_high_treewidth_is_sampled_with_std_errors(post_bayes, run_http_query):
    nodes, corner = make_grid_network(30), "29,29"
    table = draw_table(np.random.default_rng(0), nodes, 2, 0.3)
    table["rows"][1] = [None] * 900
    result = post_bayes("predict", nodes, data=table, targets=[corner]).json()
    (sampled,), (exact_row, sampled_row) = (
        result["sampled_rows"],
        result["posteriors"][corner]["probabilities"],
    )
    assert sampled["row"] == 1
    assert abs(sampled_row[0] - 0.5) < 4 * sampled["std_errors"][corner][0] < 0.01  # The grid is symmetric.
    evidence = {
        name: state for name, state in get_row_evidence(table, table["rows"][0]).items() if name != corner
    }
    expected = run_http_query(nodes, evidence=evidence, targets=[corner])["posteriors"][corner]
    assert exact_row == pytest.approx(list(expected.values()), abs=1e-9)


def test_predict_takes_numbers_for_interval_nodes_and_noisy_or_evidence(post_bayes):
    dose = {"name": "Dose", "intervals": [0, 5, 10], "table": [0.5, 0.5]}
    effect = {
        "name": "Effect",
        "states": ["t", "f"],
        "parents": ["Dose", "Cause"],
        "noisy_or": {"probabilities": [0.5, 0.9]},
    }
    table = {"columns": ["Dose", "Effect"], "rows": [[1.5, "f"], [7.5, "t"], ["0 to 5", "t"]]}
    result = post_bayes("predict", [dose, NODES[0], effect], data=table).json()
    assert list(result["posteriors"]) == ["Cause"]
    expected = [0.02 / 0.82, 1, 0.2 * 0.95 / (0.2 * 0.95 + 0.8 * 0.5)]
    assert [row[0] for row in result["posteriors"]["Cause"]["probabilities"]] == pytest.approx(expected)
    table["rows"][1][0] = 11
    assert (
        "outside the intervals"
        in post_bayes("predict", [dose, NODES[0], effect], data=table).json()["detail"]
    )


def test_predict_reads_and_writes_csv_and_arrow(client, network_name):
    client.put(f"/v1/networks/{network_name}", json={"nodes": NODES})
    content, arrow_type = b"Cause,Symptom\nt,f\nNA,t\n", "application/vnd.apache.arrow.stream"

    def post_csv(accept):
        headers = {"Content-Type": "text/csv", "Accept": accept}
        return client.post(f"/v1/bayes/predict?network={network_name}", content=content, headers=headers)

    header, impossible, possible = csv.reader(io.StringIO(post_csv("text/csv").text))
    assert header == ["Cause=t", "Cause=f", "log_evidence", "error"]
    assert (impossible, float(possible[0])) == (["", "", "", "impossible_evidence"], pytest.approx(0.5))
    assert pa.ipc.open_stream(post_csv(arrow_type).content).read_all()["Cause=t"].to_pylist() == [
        None,
        pytest.approx(0.5),
    ]


def test_csv_row_without_evidence_keeps_its_position(client, network_name):
    client.put(f"/v1/networks/{network_name}", json={"nodes": NODES})
    content, headers = b"Cause,Symptom\n,\n,t\n\n,\nf,\nNA,\n,\n", {"Content-Type": "text/csv"}
    result = client.post(f"/v1/bayes/predict?network={network_name}", content=content, headers=headers).json()
    assert [row[0] for row in result["posteriors"]["Cause"]["probabilities"]] == pytest.approx(
        [0.2, 0.5, 0.2, 0, 0.2]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Cause,Symptom\nt,t\nf,maybe\n", 'Line 3, column "Symptom": "maybe" is not a state'),
        (b"Cause,Symptoms\nt,t\n", 'The column "Symptoms" is not a node'),
        (b"x,y\nt,t\n", "no column that is named as a node"),
        (b"Cause,Cause\nt,t\n", "both named"),
    ],
)
def test_predict_rejects_invalid_table(client, network_name, content, message):
    client.put(f"/v1/networks/{network_name}", json={"nodes": NODES})
    response = client.post(
        f"/v1/bayes/predict?network={network_name}", content=content, headers={"Content-Type": "text/csv"}
    )
    assert response.status_code == 422
    assert message in response.json()["detail"]


def test_evaluate_matches_scikit_learn(post_bayes):
    random = np.random.default_rng(1)
    nodes = make_random_nodes(random, 5)
    table, states = draw_table(random, nodes, 150, 0.2), nodes[0]["states"]
    rows = [row for row in table["rows"] if row[0] is not None]
    labels = [row[0] for row in rows]
    expected = np.array(
        [JointTable(nodes, get_row_evidence(table, [None, *row[1:]])).compute_marginal("n0") for row in rows]
    )
    predicted = np.array(states)[expected.argmax(axis=1)]
    result = post_bayes("evaluate", nodes, data=table, targets=["n0"]).json()["targets"]["n0"]
    assert (result["count"], result["accuracy"]) == (len(rows), pytest.approx(np.mean(predicted == labels)))
    assert result["log_loss"] == pytest.approx(log_loss(labels, expected, labels=states))
    assert result["brier_score"] == pytest.approx(
        ((expected - np.equal.outer(labels, states)) ** 2).sum(axis=1).mean()
    )
    assert result["confusion_matrix"] == confusion_matrix(labels, predicted, labels=states).tolist()
    assert sum(item["frequency"] * item["count"] for item in result["calibration"]) == pytest.approx(
        len(rows)
    )


def test_evaluate_reports_infinite_log_loss_as_null(post_bayes):
    fields = {
        "data": {"columns": ["Cause", "Symptom"], "rows": [["t", "f"], ["f", "f"]]},
        "targets": ["Cause"],
    }
    result = post_bayes("evaluate", NODES, **fields).json()["targets"]["Cause"]
    assert (result["log_loss"], result["zero_probability_count"], result["brier_score"]) == (None, 1, 1)
    assert "log loss ∞" in post_bayes("evaluate", NODES, {"Accept": "image/svg+xml"}, **fields).text


def test_evaluate_requires_values_of_targets(post_bayes):
    table = {"columns": ["Symptom"], "rows": [["t"]]}
    assert "targets is required" in post_bayes("evaluate", NODES, data=table).json()["detail"]
    assert (
        'no values of "Cause"'
        in post_bayes("evaluate", NODES, data=table, targets=["Cause"]).json()["detail"]
    )
