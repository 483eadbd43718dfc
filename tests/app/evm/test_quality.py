"""Quality with default options. The thresholds are half the error of the `EVM` package."""

import numpy as np
import pytest

from benchmarks.open_set_methods import predict_nearest_neighbor, score_predictions
from benchmarks.open_set_tasks import PUBLIC_TASKS, TASK_KINDS, generate_tasks, load_clinc150
from tests.app.evm.blobs import NPZ, make_archive, read_json
from tests.support.data import needs_data

pytestmark = pytest.mark.slow


def evaluate_task(client, path, task, params=None, **arrays):
    read_json(
        client.put(
            path,
            params=params,
            content=make_archive(vectors=task.vectors, labels=task.labels, **arrays),
            headers=NPZ,
        )
    )
    inputs = make_archive(vectors=task.test_vectors, labels=task.test_labels)
    result = read_json(client.post(f"{path}/evaluate", content=inputs, headers=NPZ))
    client.delete(path)
    return result["oscr"], result["false_reject_rate"]


def evaluate_tasks(client, path, group):
    return np.mean([evaluate_task(client, path, task) for task in group], axis=0)


@needs_data
def test_letter_oscr_and_false_reject_rate(client, path):
    oscr, false_reject_rate = evaluate_tasks(client, path, PUBLIC_TASKS["Letter, 15 known of 26"]())
    assert oscr >= 0.969
    assert 0.03 <= false_reject_rate <= 0.07


@needs_data
@pytest.mark.parametrize("name", ["Letter, 15 known of 26", "BANKING77, 38 known of 77"])
def test_reduction_to_a_tenth_costs_under_one_point(client, path, name):
    task = PUBLIC_TASKS[name]()[0]
    reduced_oscr, _ = evaluate_task(client, path, task, {"max_vectors": len(task.labels) // 10})
    assert reduced_oscr > evaluate_task(client, path, task)[0] - 0.01


@needs_data
def test_clinc150_oscr_with_half_of_intents_known(client, path):
    assert evaluate_tasks(client, path, PUBLIC_TASKS["CLINC150, 75 known of 150"]())[0] >= 0.920


@needs_data
def test_clinc150_out_of_scope_oscr_and_calibrated_rate(client, path):
    vectors, labels = load_clinc150("val")[2:4]
    oscr, rate = evaluate_task(
        client, path, load_clinc150(out_of_scope=True), calibration_vectors=vectors, calibration_labels=labels
    )
    assert oscr >= 0.930
    assert rate == pytest.approx(0.05, abs=3 * np.sqrt(0.05 * 0.95 * (1 / 3_000 + 1 / 4_500)))


@pytest.mark.parametrize("kind", TASK_KINDS)
def test_default_oscr_reaches_nearest_neighbor(client, path, kind):
    group = list(generate_tasks(kind, range(10, 11)))
    baseline = np.mean([score_predictions(task, *predict_nearest_neighbor(task)) for task in group])
    assert 100 * evaluate_tasks(client, path, group)[0] >= baseline


@needs_data
def test_incremental_class_oscr_is_within_one_point_of_full_fit(client, path):
    task = PUBLIC_TASKS["Letter, 15 known of 26"]()[0]
    is_added = task.labels == task.labels[0]
    first, added = (
        make_archive(vectors=task.vectors[rows], labels=task.labels[rows]) for rows in (~is_added, is_added)
    )
    read_json(client.put(path, content=first, headers=NPZ))
    read_json(client.post(f"{path}/samples", content=added, headers=NPZ))
    inputs = make_archive(vectors=task.test_vectors, labels=task.test_labels)
    updated = read_json(client.post(f"{path}/evaluate", content=inputs, headers=NPZ))
    assert updated["oscr"] > evaluate_task(client, path, task)[0] - 0.01
    assert 0.03 <= updated["false_reject_rate"] <= 0.07
