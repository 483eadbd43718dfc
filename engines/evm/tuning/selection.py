"""Model selection for `tuned` on held-out rows: the metric, the smoothing and the kernel.

Training data holds no unknown inputs, so each held-out row also serves as a pseudo-unknown: its best score among
the other classes is what it would get if its class were unknown. That gives an open-set classification rate
(OSCR). The likeliest candidates come first, and a later one is selected only if its gain is statistically significant.
"""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from engines.core.execution import Execution
from engines.evm.core.arrays import BoolArray, Float32Array, sample_rows
from engines.evm.core.constants import (
    HULL_MAX_COSINE_CLASS_COUNT,
    METRIC_MIN_Z_SCORE,
    NCA_MIN_COSINE_CLASS_COUNT,
    PRINCIPAL_COMPONENT_COUNT,
    PRINCIPAL_MIN_VARIANCE_FRACTION,
    REFINEMENT_MIN_Z_SCORE,
    SMOOTHING_WEIGHTS,
)
from engines.evm.core.kernel_ridge import KernelRidge, estimate_gamma, load_features
from engines.evm.core.transform import Transform
from engines.evm.data.dataset import Dataset
from engines.evm.scoring.inclusion import ExactRanker, ExtremeVectors
from engines.evm.scoring.landmarks import fit_dataset_kernel, select_landmarks
from engines.evm.scoring.smoothing import compute_density_factors, find_class_neighbors, smooth_points
from engines.evm.scoring.training import TunedSettings
from engines.evm.tuning.metrics import MetricLearner
from schemas.common.arrays import Float64Array
from schemas.evm.model import Metric

# Wider data has too few rows per entry of a covariance matrix, which would also cost more than the search.
_MAX_WHITENED_DIMENSIONS = 256
# With fewer rows, a learned projection or a kernel cannot be shown to help.
_MIN_LEARNING_ROWS = 100
# With smaller classes, the projections of the folds differ too much for their scores to calibrate the final one.
_MIN_ROWS_PER_CLASS = 5
# With fewer rows, any data has most of its variance in the first principal components.
_MIN_ROWS_PER_COMPONENT = 8
# Beyond these limits the landmarks are too small a part of the data, or of each class.
_MAX_KERNEL_ROWS, _MAX_KERNEL_CLASSES = 60_000, 500
_MIN_CLASSES_TO_GENERALIZE = 30
_TRIAL_LANDMARK_COUNT = 1536
_MAX_VALIDATION_ROWS = 1000
# A larger dataset is sampled down to the second number.
_MAX_UNSAMPLED_ROWS, _SAMPLED_ROW_COUNT = 60_000, 30_000
# No further candidate is tried once this OSCR is reached.
_SUFFICIENT_OSCR = 0.9995


class _Trial(NamedTuple):
    """The scores of the validation rows, as minus the logarithm of a distance."""

    best: Float64Array
    best_other_class: Float64Array


class _Fold:
    def __init__(self, dataset: Dataset, held_out: BoolArray, cosine: bool, execution: Execution) -> None:
        self.dataset, self.held_out, self.cosine, self.execution = dataset, held_out, cosine, execution
        rows = dataset.distinct_rows
        self.training_rows = rows[~held_out[rows]]
        self.validation_rows = np.random.default_rng(0).permutation(rows[held_out[rows]])[
            :_MAX_VALIDATION_ROWS
        ]
        self.learner = MetricLearner(dataset, self.training_rows, cosine)
        self.landmarks = select_landmarks(dataset, self.training_rows, _TRIAL_LANDMARK_COUNT)
        self.transforms: dict[Metric, Transform] = {}

    def evaluate_metric(self, metric: Metric) -> _Trial:
        self.transforms[metric] = self.learner.fit_transform(metric, self.execution)
        points = self.transforms[metric].map_vectors(self.dataset.vectors)
        return self._run_trial(points, points[self.validation_rows], np.ones(len(self.training_rows)), None)

    def estimate_gamma(self, metric: Metric) -> float:
        return estimate_gamma(load_features(self.transforms[metric], self.dataset.vectors[self.landmarks]))

    def evaluate_smoothings(self, metric: Metric) -> dict[int, _Trial]:
        """Return a trial for each number of smoothing neighbors."""
        points = self.transforms[metric].map_vectors(self.dataset.vectors)
        self.neighbors = find_class_neighbors(
            points.__getitem__, self.dataset, self.held_out, max(SMOOTHING_WEIGHTS), self.execution
        )
        return {count: self._run_smoothed_trial(points, count, None) for count in SMOOTHING_WEIGHTS}

    def fit_kernel(self, metric: Metric, gamma: float) -> KernelRidge:
        return fit_dataset_kernel(self.dataset, self.transforms[metric], self.landmarks, gamma, self.held_out)

    def evaluate_kernel(self, metric: Metric, neighbor_count: int, kernel: KernelRidge) -> _Trial:
        """Return a trial with `kernel`. It follows `evaluate_smoothings` for the same `metric`."""
        dataset, transform = self.dataset, self.transforms[metric]
        offsets = kernel.compute_offsets(load_features(transform, dataset.vectors[self.validation_rows]))
        return self._run_smoothed_trial(transform.map_vectors(dataset.vectors), neighbor_count, offsets)

    def _run_smoothed_trial(
        self, points: Float64Array, neighbor_count: int, offsets: Float32Array | None
    ) -> _Trial:
        scales = compute_density_factors(self.neighbors, self.training_rows)[self.training_rows]
        smoothed = smooth_points(points, self.dataset.codes, self.neighbors, neighbor_count)
        return self._run_trial(smoothed, points[self.validation_rows], scales, offsets)

    def _run_trial(
        self, points: Float64Array, queries: Float64Array, scales: Float64Array, offsets: Float32Array | None
    ) -> _Trial:
        self.execution.report_progress()
        codes, rows = self.dataset.codes, self.training_rows
        vectors = ExtremeVectors(rows, codes[rows], np.ones(len(rows)), scales)
        columns, scores = ExactRanker(Transform(self.cosine), points, vectors).rank_classes(
            queries, 2, offsets
        )
        is_correct = vectors.codes[columns[:, 0]] == codes[self.validation_rows]
        return _Trial(scores[:, 0], np.where(is_correct, scores[:, 1], scores[:, 0]))


def select_settings(
    dataset: Dataset, masks: list[BoolArray], cosine: bool, is_reduced: bool, execution: Execution
) -> tuple[TunedSettings, list[Transform]]:
    """Return the settings with the best OSCR on the folds `masks`, and their transform as fitted without each.

    A model that `is_reduced` is smoothed most, since each of its vectors represents many rows, and has a kernel.
    """
    if not masks:
        return TunedSettings("as sent" if cosine else "standardised", 0, 0.0, 0.0), []
    row_count = len(dataset.distinct_rows)
    tries_kernel = (
        _MIN_LEARNING_ROWS <= row_count <= _MAX_KERNEL_ROWS and dataset.class_count <= _MAX_KERNEL_CLASSES
    )
    if len(dataset.active_rows) > _MAX_UNSAMPLED_ROWS:
        dataset, masks = _sample_dataset(dataset, masks)
    folds = execution.map(lambda mask: _Fold(dataset, mask, cosine, execution), masks)
    codes = dataset.codes[np.concatenate([fold.validation_rows for fold in folds])]
    # A compromise between weighting rows equally and weighting classes equally.
    weights = np.bincount(codes)[codes] ** -0.5
    weights /= weights.sum()

    def evaluate_metric(metric: Metric) -> tuple[Metric, _Trial]:
        return metric, _concatenate_trials(execution.map(lambda fold: fold.evaluate_metric(metric), folds))

    incumbent = _select_candidate(
        map(evaluate_metric, _list_fixed_metrics(folds[0])), weights, METRIC_MIN_Z_SCORE
    )
    finalists, has_few_classes = [incumbent[0]], dataset.class_count < _MIN_CLASSES_TO_GENERALIZE
    if weights @ _compute_row_oscr(incumbent[1]) >= _SUFFICIENT_OSCR:
        tries_kernel = False
    elif (
        row_count >= _MIN_LEARNING_ROWS
        and (len(folds) == 1 or row_count >= _MIN_ROWS_PER_CLASS * dataset.class_count)
        and (not cosine or dataset.class_count >= NCA_MIN_COSINE_CLASS_COUNT)
        and not (incumbent[0] == "principal components" and has_few_classes)
    ):
        learned = evaluate_metric("learned")
        if _select_candidate(iter([incumbent, learned]), weights, METRIC_MIN_Z_SCORE) is learned:
            # A kernel may gain more than a projection, if that has too few classes to generalize from.
            finalists = [incumbent[0], "learned"] if tries_kernel and has_few_classes else ["learned"]
    execution.report_progress(0.4)
    settings, _ = _select_candidate(
        (_refine_metric(metric, folds, weights, is_reduced, tries_kernel) for metric in finalists),
        weights,
        0.0,
    )
    return settings, [fold.transforms[settings.metric] for fold in folds]


def _refine_metric(
    metric: Metric, folds: list[_Fold], weights: Float64Array, is_reduced: bool, tries_kernel: bool
) -> tuple[TunedSettings, _Trial]:
    """Select the smoothing and the kernel for `metric`, and return the trial by which metrics are compared."""
    dataset, execution = folds[0].dataset, folds[0].execution
    by_fold = execution.map(lambda fold: fold.evaluate_smoothings(metric), folds)
    trials = (
        (count, _concatenate_trials(fold_trials[count] for fold_trials in by_fold))
        for count in SMOOTHING_WEIGHTS
    )
    neighbor_count, trial = (
        max(trials, key=itemgetter(0)) if is_reduced else _select_candidate(trials, weights)
    )
    linear = TunedSettings(metric, neighbor_count, *_summarize_distances(trial)), trial
    if not tries_kernel:
        return linear
    gamma = folds[0].estimate_gamma(metric)
    # Pseudo-unknowns underrate local hulls, so a rule selects them, and candidates are compared without them.
    has_hulls = not is_reduced and not (folds[0].cosine and dataset.class_count > HULL_MAX_COSINE_CLASS_COUNT)

    def evaluate_kernels(fold: _Fold) -> list[_Trial]:
        kernel = fold.fit_kernel(metric, gamma)
        kernels = [kernel, kernel.add_hulls(dataset.codes[kernel.rows])] if has_hulls else [kernel]
        return [fold.evaluate_kernel(metric, neighbor_count, variant) for variant in kernels]

    kernel_trials = list(map(_concatenate_trials, zip(*execution.map(evaluate_kernels, folds), strict=True)))
    distances = _summarize_distances(kernel_trials[-1])
    nonlinear = TunedSettings(metric, neighbor_count, *distances, gamma, has_hulls), kernel_trials[0]
    # The kernel is the incumbent: on validation splits it helps more often than pseudo-unknowns show.
    return nonlinear if is_reduced else _select_candidate(iter([nonlinear, linear]), weights)


def _summarize_distances(trial: _Trial) -> tuple[float, float]:
    """Return the median and the 99th percentile of the distances from the rows to their best vectors."""
    median, tail = np.exp(-np.quantile(trial.best, [0.5, 0.01])).tolist()
    return median, tail


def _sample_dataset(dataset: Dataset, masks: list[BoolArray]) -> tuple[Dataset, list[BoolArray]]:
    """Sample the distinct rows, keeping the first row of every class and some held-out rows of each fold."""
    rows = dataset.distinct_rows
    training_rows = rows[~np.any(masks, axis=0)[rows]]
    first_rows = training_rows[np.unique(dataset.codes[training_rows], return_index=True)[1]]
    held_out_rows = [sample_rows(rows[mask[rows]], _MAX_VALIDATION_ROWS) for mask in masks]
    rows = np.unique(
        np.concatenate([sample_rows(training_rows, _SAMPLED_ROW_COUNT), first_rows, *held_out_rows])
    )
    return dataset.select_rows(rows), [mask[rows] for mask in masks]


def learn_transform(dataset: Dataset, metric: Metric, cosine: bool, execution: Execution) -> Transform:
    """Fit the transform for `metric` to the distinct rows of `dataset`."""
    rows = sample_rows(dataset.distinct_rows, _MAX_UNSAMPLED_ROWS)
    return MetricLearner(dataset, rows, cosine).fit_transform(metric, execution)


def _list_fixed_metrics(fold: _Fold) -> list[Metric]:
    """Omit "as sent" if one column has most of the variance: it may separate the known classes, but not unknowns."""
    variances = fold.learner.stds**2
    unscaled: list[Metric] = ["as sent"] if 2 * variances.max() <= variances.sum() else []
    is_narrow = len(variances) <= _MAX_WHITENED_DIMENSIONS
    scaled: list[Metric] = ["half whitened", "whitened"] if is_narrow else ["scaled within classes"]
    if fold.cosine:
        return ["as sent", *scaled]
    has_low_rank = (
        not is_narrow
        and len(fold.training_rows) >= _MIN_ROWS_PER_COMPONENT * PRINCIPAL_COMPONENT_COUNT
        and fold.learner.principal_subspace.variance_fraction >= PRINCIPAL_MIN_VARIANCE_FRACTION
    )
    denoised: list[Metric] = ["principal components"] if unscaled and has_low_rank else []
    return [*scaled, *denoised, *unscaled, "standardised"]


def _concatenate_trials(trials: Iterable[_Trial]) -> _Trial:
    return _Trial(*np.concatenate(list(trials), axis=1))


def _select_candidate[T](
    candidates: Iterator[tuple[T, _Trial]],
    row_weights: Float64Array,
    min_z_score: float = REFINEMENT_MIN_Z_SCORE,
) -> tuple[T, _Trial]:
    """Return the last of `candidates` to beat the incumbent by `min_z_score` standard errors."""
    incumbent = next(candidates)
    while row_weights @ _compute_row_oscr(incumbent[1]) < _SUFFICIENT_OSCR and (
        challenger := next(candidates, None)
    ):
        gains = _compute_row_oscr(challenger[1]) - _compute_row_oscr(incumbent[1])
        mean_gain = row_weights @ gains
        if mean_gain > min_z_score * np.linalg.norm(row_weights * (gains - mean_gain)):
            incumbent = challenger
    return incumbent


def _compute_row_oscr(trial: _Trial) -> Float64Array:
    """Return the fraction of pseudo-unknowns that each row outscores, or 0 if the row is misclassified."""
    fractions = np.searchsorted(np.sort(trial.best_other_class), trial.best) / len(trial.best)
    return np.where(trial.best > trial.best_other_class, fractions, 0.0)
