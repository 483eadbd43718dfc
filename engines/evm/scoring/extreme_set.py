"""The part of a training that predicts: all its rows, or a reduction of them, and the kernel regression.

Set cover selects the rows of a reduced model. For `tuned`, Lloyd's algorithm then moves each to the mean of the
rows that are nearest to it in its class, so that it represents them with less noise.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from engines.core.execution import Execution
from engines.evm.core.arrays import Float32Array, group_rows, sample_rows
from engines.evm.core.constants import LLOYD_ITERATION_COUNT, MIN_COVER_FRACTION
from engines.evm.core.kernel_ridge import KernelRidge, load_features
from engines.evm.core.nystrom import fit_nystrom_ridge
from engines.evm.neighbors.partition import assign_cells
from engines.evm.scoring.inclusion import convert_to_score
from engines.evm.scoring.landmarks import (
    MAX_LANDMARK_COUNT,
    compute_class_biases,
    encode_one_hot,
    fit_dataset_kernel,
    select_landmarks,
)
from engines.evm.scoring.set_cover import SetCover
from engines.evm.scoring.training import Training
from schemas.common.arrays import Float64Array, Int64Array
from schemas.evm.model import EvmOptions

_MAX_NYSTROM_LANDMARK_COUNT, _MAX_NYSTROM_ROW_COUNT = 1536, 20_000


class Prototypes(NamedTuple):
    """What the extreme vectors of a reduced, tuned model have instead of their rows' points and λ."""

    points: Float32Array  # (extreme vectors, rank)
    scales: Float64Array  # (extreme vectors,)


class ExtremeSet(NamedTuple):
    rows: Int64Array  # (extreme vectors,): ascending
    prototypes: Prototypes | None
    kernel: KernelRidge | None


def fit_extreme_set(
    training: Training, options: EvmOptions, execution: Execution, kernel: KernelRidge | None = None
) -> ExtremeSet:
    """Reduce `training` as `options` require, and fit its kernel. An unreduced model keeps a given `kernel`."""
    dataset, gamma = training.dataset, training.settings and training.settings.kernel_gamma
    rows = dataset.active_rows
    if options.requires_set_cover(len(rows)):
        # Held-out rows are excluded: the score of a row that the cover was built to include is biased.
        class_rows = [
            members if training.held_out[members].all() else members[~training.held_out[members]]
            for members in dataset.group_by_class(rows)
        ]
        rows = _cover_rows(training, class_rows, options, execution)
        if training.settings and len(rows) < len(dataset.active_rows):
            prototypes, clusters = _fit_prototypes(training, class_rows, rows, execution)
            kernel = _fit_reduced_kernel(training, rows, clusters, gamma, execution) if gamma else None
            return ExtremeSet(rows, prototypes, kernel)
    if gamma and not kernel:
        landmarks = select_landmarks(dataset, dataset.distinct_rows, MAX_LANDMARK_COUNT)
        kernel = fit_dataset_kernel(dataset, training.transform, landmarks, gamma, training.held_out)
        if training.settings and training.settings.has_hulls:
            kernel = kernel.add_hulls(dataset.codes[landmarks])
    return ExtremeSet(rows, None, kernel)


def _cover_rows(
    training: Training, class_rows: list[Int64Array], options: EvmOptions, execution: Execution
) -> Int64Array:
    (shapes, scales), transform = training.weibulls, training.transform
    slopes, offsets = shapes * transform.power, transform.convert_to_log_squared(scales)
    set_cover = SetCover(class_rows, training.points, slopes, offsets, execution)
    row_count = len(training.dataset.active_rows)
    if options.cover_threshold is None:
        return set_cover.cover_within_budget(options.max_vectors or row_count)
    rows = set_cover.cover_at_score(convert_to_score(options.cover_threshold))
    min_count = int(MIN_COVER_FRACTION * row_count) if training.settings else 0
    return max(rows, set_cover.cover_within_budget(min_count), key=len) if len(rows) < min_count else rows


def _fit_prototypes(
    training: Training, class_rows: list[Int64Array], rows: Int64Array, execution: Execution
) -> tuple[Prototypes, Int64Array]:
    """Return the prototypes of the extreme `rows`, and every row's index into them, or −1 if it has none.

    An extreme row stays in its own cluster. Its smoothed point counts as one more member, so that a cluster of one
    row is smoothed too.
    """
    dataset, log_scales = training.dataset, np.log(training.weibulls[1])
    prototypes = Prototypes(training.points[rows].astype(np.float32), np.empty(len(rows)))
    clusters = np.full(len(dataset.codes), -1)
    class_indices = group_rows(np.arange(len(rows)), dataset.codes[rows])
    for members, indices in zip(class_rows, class_indices, strict=True):
        points = training.transform.map_to_float32(dataset.vectors[members])
        means = smoothed = prototypes.points[indices]
        for _ in range(LLOYD_ITERATION_COUNT):
            cells = assign_cells(means, points, execution).astype(np.int64)
            cells[members.searchsorted(rows[indices])] = np.arange(len(indices))
            sizes = np.bincount(cells)
            means = (_sum_by_cluster(points, cells) + smoothed) / (sizes[:, None] + 1).astype(np.float32)
        prototypes.points[indices], clusters[members] = means, indices[cells]
        prototypes.scales[indices] = np.exp(np.bincount(cells, log_scales[members]) / sizes)
    return prototypes, clusters


def _fit_reduced_kernel(
    training: Training, rows: Int64Array, clusters: Int64Array, gamma: float, execution: Execution
) -> KernelRidge:
    """Fit a kernel with at most one landmark for each of the extreme `rows`, starting at its cluster's mean."""
    dataset = training.dataset
    distinct_rows = dataset.distinct_rows[clusters[dataset.distinct_rows] >= 0]
    sample = np.union1d(sample_rows(distinct_rows, _MAX_NYSTROM_ROW_COUNT), rows)
    features = load_features(training.transform, dataset.vectors[sample])
    sizes = np.bincount(clusters[sample]).astype(np.float32)
    means = _sum_by_cluster(features, clusters[sample]) / sizes[:, None]
    landmark_rows = select_landmarks(dataset, rows, _MAX_NYSTROM_LANDMARK_COUNT)
    landmarks, targets = means[clusters[landmark_rows]], encode_one_hot(dataset, sample)
    kernel = fit_nystrom_ridge(landmark_rows, landmarks, features, targets, gamma, execution)
    return replace(kernel, biases=compute_class_biases(dataset, sample))


def _sum_by_cluster(points: Float32Array, clusters: Int64Array) -> Float32Array:
    membership = csr_array((np.ones(len(points), np.float32), (clusters, np.arange(len(points)))))
    sums: Float32Array = membership @ points
    return sums
