"""Approximate search, compared with exact search."""

import gc

import numpy as np
import pytest

from engines.core.execution import Execution
from engines.evm import deserialize_model, recalibrate_model, serialize_model
from engines.evm.neighbors import ivf
from engines.evm.scoring import scorer
from schemas.evm.requests import EvmCalibrationRequest
from tests.engines.evm.helpers import add_rows, classify_rows, fit_rows, make_blobs, remove_rows


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["tuned", "textbook"])
def test_approximate_predictions_match_exact_through_updates(variant):
    shape = {"classes": 40, "dimensions": 16}
    (vectors, labels), queries = make_blobs(4400, **shape), make_blobs(500, **shape, seed=1)[0]
    results = []
    for search in ("exact", "approximate"):
        model = fit_rows(vectors[:4300], labels[:4300], variant=variant, search=search)
        model = remove_rows(add_rows(model, vectors[4300:], labels[4300:]), indices=[0, 1, 4350])
        results.append(classify_rows(model, queries, top=40))
    exact, approximate = results
    assert (
        np.mean((exact.codes[:, 0] == approximate.codes[:, 0]) & (exact.is_unknown == approximate.is_unknown))
        >= 0.99
    )
    assert (np.sort(approximate.codes) == np.arange(40)).all()
    assert not np.isin(approximate.indices, [0, 1, 4350]).any()
    assert model.build_summary("blobs", 3).search_recall >= 0.95
    stored = deserialize_model(*serialize_model(model), is_trusted=True)
    np.testing.assert_array_equal(classify_rows(stored, queries, top=40).scores, approximate.scores)


@pytest.mark.slow
def test_threshold_follows_many_small_additions():
    shape = {"classes": 510, "dimensions": 16}  # Too many classes for a kernel.
    vectors, labels = make_blobs(5040, **shape)
    model, thresholds = fit_rows(vectors[:5000], labels[:5000], search="approximate"), set()
    for rows in np.split(np.arange(5000, 5040), 20):
        model = add_rows(model, vectors[rows], labels[rows])
        thresholds.add(model.build_summary("blobs", 1).score_threshold)
    assert 3 < len(thresholds) < 10
    recalibrated = recalibrate_model(model, EvmCalibrationRequest(false_reject_rate=0.05), Execution())
    queries = make_blobs(4000, **shape, seed=1)[0]
    actual, expected = (classify_rows(version, queries).is_unknown for version in (model, recalibrated))
    assert np.mean(actual != expected) < 0.002


@pytest.mark.slow
def test_update_of_a_large_model_builds_no_index_and_keeps_the_shared_one(monkeypatch):
    monkeypatch.setattr(scorer, "_MIN_LAZY_BYTES", 0)
    monkeypatch.setattr(ivf, "_MIN_RETAINED_ROWS", 0)
    vectors, labels = make_blobs(5005, classes=510, dimensions=16)
    model = fit_rows(vectors[:5004], labels[:5004], search="approximate")
    built_sizes, build_segment = [], ivf._build_segment

    def record_segment(partition, points, rows, first_id):
        built_sizes.append(len(rows))
        return build_segment(partition, points, rows, first_id)

    monkeypatch.setattr(ivf, "_build_segment", record_segment)
    model = add_rows(model, vectors[5004:], labels[5004:])
    gc.collect()
    assert built_sizes == []
    assert classify_rows(model, vectors[5004:]).codes.item() == labels[5004]
    assert built_sizes == [1]
