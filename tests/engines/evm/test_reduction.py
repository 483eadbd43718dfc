"""The prototypes and the kernel of a reduced, tuned model."""

import numpy as np
import pytest
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from engines.core.execution import Execution
from engines.evm import serialize_model
from engines.evm.core.constants import KERNEL_OUTPUT_WEIGHT, KERNEL_RIDGE_PENALTY
from engines.evm.core.nystrom import fit_nystrom_ridge
from tests.engines.evm.helpers import classify_rows, fit_rows, make_blobs, remove_rows

GAMMA = 0.5


def predict_with_scikit_learn(landmarks, features, targets, queries):
    mapping = Nystroem(gamma=GAMMA, n_components=len(landmarks), random_state=0).fit(landmarks)
    ridge = Ridge(KERNEL_RIDGE_PENALTY, fit_intercept=False).fit(mapping.transform(features), targets)
    return ridge.predict(mapping.transform(queries)).clip(-0.5, 1.5)


def test_nystrom_ridge_matches_scikit_learn_and_improves_its_landmarks():
    vectors, labels = make_blobs(900, separation=1.0)
    features, targets = (vectors / 2).astype(np.float32), np.eye(4, dtype=np.float32)[labels]
    training, queries, initial = (features[:600], targets[:600]), features[600:], features[:12]
    kernel = fit_nystrom_ridge(np.arange(12), initial, *training, GAMMA, Execution())
    outputs = kernel.compute_offsets(queries) / KERNEL_OUTPUT_WEIGHT + 1
    expected = predict_with_scikit_learn(kernel.features, *training, queries)
    np.testing.assert_allclose(outputs, expected, atol=0.01)
    initial_outputs, exact_outputs = (
        predict_with_scikit_learn(landmarks, *training, queries) for landmarks in (initial, training[0])
    )
    error, initial_error, exact_error = (
        np.mean((values - targets[600:]) ** 2) for values in (outputs, initial_outputs, exact_outputs)
    )
    assert error < (initial_error + exact_error) / 2


def test_single_prototype_of_a_class_is_its_mean():
    vectors, labels = make_blobs(800, separation=4.0)
    model = fit_rows(vectors, labels, max_vectors=4)
    points, prototypes = model.training.transform.map_vectors(vectors), model.scorer.extreme_set.prototypes
    for code, prototype in zip(model.scorer.vectors.codes, prototypes.points, strict=True):
        members = points[labels == code]
        assert np.linalg.norm(prototype - members.mean(axis=0)) < 0.02 * np.sqrt(members.var(axis=0).sum())


@pytest.mark.slow
@pytest.mark.parametrize("search", ["exact", "approximate"])
def test_removed_row_leaves_no_prototype_or_landmark(search):
    vectors, labels = make_blobs(4400, classes=8, dimensions=10, separation=1.0)
    row = np.flatnonzero(~fit_rows(vectors, labels, threshold=0.5).training.held_out)[0]
    vectors[row] += 12
    model = fit_rows(vectors, labels, max_vectors=440, search=search)
    assert classify_rows(model, vectors[[row]]).indices.item() == row
    updated = remove_rows(model, indices=[int(row)])
    assert classify_rows(updated, vectors[[row]]).is_unknown.item()
    point = model.training.transform.map_vectors(vectors[[row]])
    for name in ("prototype_points", "kernel_landmarks"):
        before, after = (
            np.linalg.norm(serialize_model(version)[1][name] - point, axis=1).min()
            for version in (model, updated)
        )
        assert after > before
