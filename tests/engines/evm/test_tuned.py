"""The default variant: its false-reject rate, and its behavior on outliers and unusual shapes."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine
from sklearn.neighbors import KNeighborsClassifier

from engines.evm import RowEditor, export_model, import_model
from engines.evm.calibration.conformal import compute_conformal_rank
from schemas.errors import InvalidRequestError
from tests.engines.evm.helpers import add_rows, classify_rows, fit_rows, make_blobs, remove_rows

RATE = 0.05


def assert_rate_holds(rates, calibration_count, test_count):
    error = np.sqrt(RATE * (1 - RATE) * (1 / calibration_count + 1 / test_count) / len(rates))
    assert np.mean(rates) == pytest.approx(RATE, abs=3.5 * error)


def measure_reject_rate(model, vectors):
    return classify_rows(model, vectors).is_unknown.mean()


@pytest.mark.parametrize(
    ("rate", "count", "rank"), [(0.05, 18, 0), (0.05, 19, 1), (0.05, 99, 5), (0.29, 99, 29)]
)
def test_conformal_rank(rate, count, rank):
    assert compute_conformal_rank(rate, count) == rank


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["tuned", "textbook"])
@pytest.mark.parametrize(
    "options", [{}, {"cover_threshold": 0.5}, {"max_vectors": 24}, {"search": "approximate"}], ids=str
)
def test_rate_holds_on_small_dataset(variant, options):
    test_vectors, options = (
        make_blobs(2000, seed=99)[0],
        options | {"variant": variant, "false_reject_rate": RATE},
    )
    rates = [
        measure_reject_rate(fit_rows(*make_blobs(199, seed=seed), **options), test_vectors)
        for seed in range(12)
    ]
    assert_rate_holds(rates, 199, 2000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"cover_threshold": 0.5}, {"max_vectors": 300}, {"search": "approximate"}], ids=str
)
def test_rate_holds_on_large_dataset_through_updates(options):
    vectors, labels = make_blobs(6000, classes=30, dimensions=12, separation=1.2)
    test_vectors, test_labels = make_blobs(6000, classes=30, dimensions=12, separation=1.2, seed=1)
    is_initial = (labels < 29) & (np.arange(6000) < 5900)
    model = fit_rows(vectors[is_initial], labels[is_initial], **options)
    assert_rate_holds([measure_reject_rate(model, test_vectors[test_labels < 29])], 1100, 5800)
    model = add_rows(model, vectors[~is_initial], labels[~is_initial])
    assert_rate_holds([measure_reject_rate(model, test_vectors)], 1200, 6000)
    assert_rate_holds(
        [measure_reject_rate(remove_rows(model, labels=[0]), test_vectors[test_labels > 0])], 1100, 5800
    )


@pytest.mark.slow
def test_rate_holds_with_exact_duplicates():
    samples = [[np.repeat(array, 5, axis=0) for array in make_blobs(199, seed=seed)] for seed in range(8)]
    assert_rate_holds(
        [measure_reject_rate(fit_rows(*sample), make_blobs(2000, seed=99)[0]) for sample in samples],
        199,
        2000,
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["tuned", "textbook"])
@pytest.mark.parametrize(("copies", "noise", "units"), [(2, 1e-7, 1), (3, 0.05, 1), (8, 0.05, 10)])
def test_rate_holds_with_near_duplicates(variant, copies, noise, units):
    units, rates = float(units) ** np.arange(8), []
    for seed in range(6):
        vectors, labels = (
            np.repeat(array, copies, axis=0) for array in make_blobs(199, dimensions=8, seed=seed)
        )
        vectors += noise * np.random.default_rng(seed).normal(size=vectors.shape)
        model = fit_rows(vectors * units, labels, variant=variant, false_reject_rate=RATE)
        model = remove_rows(
            import_model(export_model(remove_rows(model, indices=[0]), RowEditor())), indices=[copies]
        )
        rates.append(measure_reject_rate(model, make_blobs(2000, dimensions=8, seed=99)[0] * units))
    assert_rate_holds(rates, 199, 2000)


def test_tight_clusters_are_not_duplicates():
    (vectors, clusters), test_vectors = (
        make_blobs(count, 12, separation=20, seed=count)[:2] for count in (240, 2400)
    )
    assert_rate_holds([measure_reject_rate(fit_rows(vectors, clusters % 3), test_vectors[0])], 240, 2400)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"variant": "textbook"}, {"cover_threshold": 0.5}], ids=str)
@pytest.mark.parametrize("count", [600, 6000])
def test_rate_holds_when_calibration_rows_are_trained_on(options, count):
    (vectors, labels), test_vectors = make_blobs(1000, seed=1), make_blobs(4000, seed=2)[0]
    calibration = {"vectors": vectors, "labels": labels.tolist()}
    model = fit_rows(*make_blobs(count), calibration=calibration, **options)
    is_rejected = classify_rows(model, vectors).is_unknown
    for updated in (
        add_rows(model, vectors[is_rejected], labels[is_rejected]),
        add_rows(model, vectors.astype(np.float32), labels),
        fit_rows(vectors, labels, calibration=calibration, **options),
    ):
        assert_rate_holds(
            [measure_reject_rate(updated, test_vectors)], len(updated.calibration_set.codes), 4000
        )


def test_insufficient_calibration_set_is_accepted_and_uncalibrated():
    vectors, labels = make_blobs(15, seed=1)
    vectors += 3 * np.random.default_rng(0).normal(size=vectors.shape)
    model = fit_rows(*make_blobs(300), calibration={"vectors": vectors, "labels": labels.tolist()})
    assert (model.build_summary("blobs", 1).calibrated, measure_reject_rate(model, vectors)) == (False, 0)


def test_calibration_labels_of_wrong_type_are_rejected():
    vectors, labels = make_blobs(40, seed=1)
    with pytest.raises(InvalidRequestError, match='the label "0" where the model has 0'):
        fit_rows(*make_blobs(300), calibration={"vectors": vectors, "labels": labels.astype(str).tolist()})


@pytest.mark.parametrize(("dimensions", "separation"), [(5, 300), (60, 1)])
def test_reported_threshold_reproduces_predictions(dimensions, separation):
    shape = {"dimensions": dimensions, "separation": separation}
    model, test_vectors = fit_rows(*make_blobs(400, **shape)), make_blobs(1000, **shape, seed=1)[0]
    summary, result = model.build_summary("blobs", 1), classify_rows(model, test_vectors)
    assert 0 < result.is_unknown.sum() < 100
    np.testing.assert_array_equal(
        classify_rows(model, test_vectors, threshold=summary.threshold).is_unknown, result.is_unknown
    )
    np.testing.assert_array_equal(result.scores[:, 0] < summary.score_threshold, result.is_unknown)


@pytest.mark.slow
def test_dominant_column_is_always_rescaled():
    vectors, labels = load_wine(return_X_y=True)
    for seed in range(30):
        random = np.random.default_rng(seed)
        known_classes = random.permutation(3)[:2]
        rows = np.concatenate(
            [
                random.choice(np.flatnonzero(labels == class_label), 20, replace=False)
                for class_label in known_classes
            ]
        )
        assert fit_rows(vectors[rows], labels[rows]).training.settings.metric != "as sent"


def test_rate_holds_on_shifted_calibration_set():
    def make_noisy_blobs(seed):
        vectors, labels = make_blobs(3000, seed=seed)
        return vectors + np.random.default_rng(seed).normal(size=vectors.shape), labels

    (vectors, labels), test_vectors = make_noisy_blobs(1), make_noisy_blobs(2)[0]
    assert measure_reject_rate(fit_rows(*make_blobs(300)), test_vectors) > 3 * RATE
    model = fit_rows(*make_blobs(300), calibration={"vectors": vectors, "labels": labels.tolist()})
    assert_rate_holds([measure_reject_rate(model, test_vectors)], 3000, 3000)
    assert_rate_holds(
        [measure_reject_rate(add_rows(model, *make_blobs(25, seed=3)), test_vectors)], 3000, 3000
    )


@pytest.mark.slow
def test_p_values_are_uniform_on_known_inputs():
    p_values = classify_rows(fit_rows(*make_blobs(5000)), make_blobs(4000, seed=1)[0]).p_values
    levels = np.linspace(0.1, 0.9, 9)
    fractions = (p_values[:, None] <= levels).mean(axis=0)
    assert (np.abs(fractions - levels) < 3.5 * np.sqrt(levels * (1 - levels) * (1 / 1000 + 1 / 4000))).all()


@pytest.mark.slow
@pytest.mark.parametrize("count", [8, 40, 600])
@pytest.mark.parametrize("noisy_columns", [0, 30])
@pytest.mark.parametrize("options", [{}, {"cover_threshold": 0.5}], ids=str)
def test_outlier_in_any_column_is_unknown(count, noisy_columns, options):
    """This includes uninformative and constant columns, which a learned projection discards."""
    vectors, labels = make_blobs(count, dimensions=2, separation=4.0)
    noise = np.random.default_rng(0).normal(size=(count, noisy_columns))
    vectors = np.hstack([vectors, noise, np.full((count, 1), 7.0)])
    model = fit_rows(vectors, labels, **options)
    for distance in (200, -1e6, 1e99):
        assert classify_rows(model, vectors[0] + distance * np.eye(vectors.shape[1])).is_unknown.all()


@pytest.mark.slow
@pytest.mark.parametrize("count", [40, 1500])
def test_random_directions_are_unknown(count):
    vectors, labels = make_blobs(count, classes=5, dimensions=200, separation=0.7)
    model = fit_rows(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), labels)
    assert model.options.distance == "cosine"
    outliers = np.vstack([np.random.default_rng(0).normal(size=(300, 200)), np.eye(200), -vectors[:40]])
    assert classify_rows(model, outliers).is_unknown.all()


@pytest.mark.slow
def test_wide_data_of_low_rank_is_denoised_without_hiding_outliers():
    """The 8 × 8 digits are enlarged to 24 × 24 pixels, with impulse noise."""
    (digits, labels), random = load_digits(return_X_y=True), np.random.default_rng(0)
    images = np.kron(digits.reshape(-1, 8, 8), np.ones((3, 3))).reshape(-1, 576)
    images += 16 * (random.random(images.shape) < 0.002)
    training, test = np.split(random.permutation(len(images)), [900])
    model = fit_rows(images[training], labels[training])
    assert model.training.settings.metric == "principal components"
    assert_rate_holds([measure_reject_rate(model, images[test])], 900, len(test))
    assert classify_rows(model, images[0] + 2000 * np.eye(576)).is_unknown.all()


@pytest.mark.slow
def test_small_classes_are_classified_as_well_as_by_nearest_neighbor():
    vectors, labels = load_digits(return_X_y=True)
    rows = np.concatenate(
        [np.flatnonzero(labels[:1200] == label)[: 5 if label < 3 else None] for label in range(10)]
    )
    test_rows = 1200 + np.flatnonzero(labels[1200:] < 3)
    model = fit_rows(vectors[rows], labels[rows], max_vectors=200)
    assert model.scorer.kernel
    accuracy = np.mean(classify_rows(model, vectors[test_rows]).codes[:, 0] == labels[test_rows])
    baseline = KNeighborsClassifier(1).fit(vectors[rows], labels[rows])
    assert accuracy >= baseline.score(vectors[test_rows], labels[test_rows])


def test_rare_class_has_larger_scales():
    vectors, labels = make_blobs(900, classes=3, separation=5.0)
    selected = (labels < 2) | (np.arange(900) < 15)
    extreme_vectors = fit_rows(vectors[selected], labels[selected]).scorer.vectors
    assert np.median(extreme_vectors.scales[extreme_vectors.codes == 2]) > 1.1 * np.median(
        extreme_vectors.scales[extreme_vectors.codes < 2]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("count", "classes", "dimensions"), [(600, 3, 2), (60, 3, 4096), (4500, 1500, 24)])
def test_unusual_shapes_are_classified(count, classes, dimensions):
    shape = {"classes": classes, "dimensions": dimensions, "separation": 20 / dimensions**0.6}
    test_vectors, labels = make_blobs(600, **shape, seed=1)
    result = classify_rows(fit_rows(*make_blobs(count, **shape)), test_vectors)
    assert (result.codes[:, 0] == labels).mean() > 0.95
    assert result.is_unknown.mean() < 2 * RATE
