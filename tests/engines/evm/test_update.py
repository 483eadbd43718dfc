import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.core.execution import Execution
from engines.evm.scoring.margins import MarginFitter
from tests.engines.evm import helpers
from tests.engines.evm.helpers import add_rows, classify_rows, fit_rows, fit_textbook, make_blobs, remove_rows

# A positive number of rows is added, and a negative number removed.
CHANGES = st.lists(st.integers(-6, 6).filter(bool), min_size=1, max_size=6)


def apply_changes(model, changes, random):
    """The model after `changes`, which bring new classes too, and the indices, vectors and labels remaining."""
    vectors = model.dataset.vectors
    labels = np.array(model.classes)[model.dataset.codes]
    remaining = np.arange(len(labels))
    for change in changes:
        if change > 0:
            added = 2 * random.normal(size=(change, vectors.shape[1])), random.integers(10, size=change)
            model = add_rows(model, *added)
            remaining = np.append(remaining, len(labels) + np.arange(change))
            vectors, labels = np.vstack([vectors, added[0]]), np.append(labels, added[1])
        else:
            removed = random.choice(remaining, -change, replace=False)
            model, remaining = remove_rows(model, indices=removed.tolist()), np.setdiff1d(remaining, removed)
    return model, remaining, vectors[remaining], labels[remaining]


@pytest.mark.slow
@settings(max_examples=25)
@given(changes=CHANGES, tail_size=st.sampled_from([4, 75, 178, 500]), seed=st.integers(0, 1000))
def test_textbook_updates_match_reference_weibulls(changes, tail_size, seed):
    model = fit_textbook(*make_blobs(200, classes=8, seed=seed), tail_size=tail_size)
    model, remaining, vectors, labels = apply_changes(model, changes, np.random.default_rng(seed))
    extreme_vectors = model.scorer.vectors
    assert extreme_vectors.rows.tolist() == remaining.tolist()
    assert np.array(model.classes)[extreme_vectors.codes].tolist() == labels.tolist()
    expected = helpers.compute_weibulls(vectors, labels, tail_size)
    np.testing.assert_allclose([extreme_vectors.shapes, extreme_vectors.scales], expected, rtol=1e-8)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    changes=CHANGES,
    options=st.sampled_from([{"cover_threshold": 0.5}, {"max_vectors": 40}, {"false_reject_rate": 0.1}]),
)
def test_textbook_updates_match_refit_reduction_and_calibration(changes, options):
    model = fit_textbook(*make_blobs(200, classes=8), **options)
    model, remaining, vectors, labels = apply_changes(model, changes, np.random.default_rng(0))
    queries = make_blobs(200, classes=8, seed=1)[0]
    updated, refitted = (
        classify_rows(model, queries),
        classify_rows(fit_textbook(vectors, labels, **options), queries),
    )
    assert updated.indices.tolist() == remaining[refitted.indices].tolist()
    assert updated.is_unknown.tolist() == refitted.is_unknown.tolist()
    np.testing.assert_allclose(updated.scores, refitted.scores, 1e-8, 1e-8)


@pytest.mark.slow
def test_tuned_updates_leave_no_stale_margin():
    initial_model = fit_rows(*make_blobs(4200, classes=12, separation=1.0))
    model = apply_changes(remove_rows(initial_model, labels=[11]), [6, 1, 5], np.random.default_rng(0))[0]
    training, rows = model.training, model.scorer.vectors.rows
    assert training.transform is initial_model.training.transform
    refitted = MarginFitter(
        model.dataset, training.points, training.transform, 75, None, Execution()
    ).fit_all()
    np.testing.assert_allclose(training.margins.current[rows], refitted.current[rows], rtol=1e-8)


def test_update_refits_only_nearby_vectors():
    vectors, labels = make_blobs(1000, dimensions=2, separation=0.1)
    original_model = fit_textbook(vectors, labels, tail_size=10)
    updated_model = add_rows(original_model, np.zeros((1, 2)), [0])
    is_changed = ~np.isclose(
        updated_model.scorer.vectors.scales[:-1], original_model.scorer.vectors.scales, rtol=1e-12
    )
    assert 0 < is_changed.sum() == len(updated_model.training.margins.journal) - 1001 < 50


@pytest.mark.parametrize("variant", ["textbook", "tuned"])
def test_removed_class_is_unknown_until_added_again(variant):
    vectors, labels = make_blobs(600, classes=12, dimensions=8, separation=5.0)
    queries = make_blobs(600, classes=12, dimensions=8, separation=5.0, seed=1)[0][labels == 3]
    reduced = remove_rows(fit_rows(vectors, labels, variant=variant), labels=[3])
    assert classify_rows(reduced, queries).is_unknown.all()
    result = classify_rows(add_rows(reduced, vectors[labels == 3], labels[labels == 3]), queries)
    assert ((result.codes[:, 0] == 3) & ~result.is_unknown).mean() > 0.8


@pytest.mark.slow
def test_rows_added_in_a_new_region_of_their_class_are_accepted_there():
    shape = {"classes": 5, "dimensions": 20, "separation": 0.6}
    model = fit_rows(*make_blobs(2000, **shape))
    assert model.scorer.kernel.hulls
    region = 10 * np.eye(20)[0] + 0.4 * np.random.default_rng(0).normal(size=(230, 20))
    assert classify_rows(model, region[30:]).is_unknown.mean() > 0.9
    result = classify_rows(add_rows(model, region[:30], np.full(30, 2)), region[30:])
    assert np.mean((result.codes[:, 0] == 2) & ~result.is_unknown) > 0.9
