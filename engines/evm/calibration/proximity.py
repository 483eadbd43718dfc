"""The proximity of an input to a small class: minus the logarithm of the distance to its nearest row.

A learned projection fits the large classes better than a small one, so it is not used. Embeddings are instead
centered, whitened within classes and normalized again, which transfers to classes of one row (Wang et al., 2019;
Hatch, Kajarekar and Stolcke, 2006), and each row is averaged with the mean of its class.
"""

from typing import NamedTuple

import numpy as np

from engines.core.execution import Execution
from engines.evm.calibration.conformal import LOWEST_SCORE
from engines.evm.core.arrays import BoolArray, FloatArray, Int32Array, iterate_slices, sample_rows
from engines.evm.core.constants import PROXIMITY_WHITENING_RANK, PROXIMITY_WHITENING_WEIGHT, SIZE_GROUP_BOUNDS
from engines.evm.core.subspace import estimate_principal_subspace
from engines.evm.core.transform import Transform, normalize_rows
from engines.evm.data.dataset import Dataset
from engines.evm.neighbors.exact import BLOCK_ROWS
from engines.evm.neighbors.kernels import MIN_SQUARED_DISTANCE
from engines.evm.scoring.inclusion import ExactRanker, Exclusion, ExtremeVectors
from engines.evm.scoring.landmarks import select_landmarks
from schemas.common.arrays import Float64Array

NOT_SMALL = -1
GROUP_COUNT = len(SIZE_GROUP_BOUNDS)

_WHITENING_CLASS_COUNT, _WHITENING_ROW_COUNT = 200, 3000


class Whitening(NamedTuple):
    """Maps a unit vector x to (I − `directions` `directions`ᵀ)(x − `center`)."""

    center: Float64Array  # (dimensions,)
    directions: Float64Array  # (dimensions, rank): orthogonal, of norm below 1


def fit_whitening(dataset: Dataset, is_used: BoolArray) -> Whitening:
    """Shrink the directions in which the unit vectors vary most within the classes of `is_used` (classes,)."""
    codes = sample_rows(np.flatnonzero(is_used & (dataset.class_sizes[:-1] > 1)), _WHITENING_CLASS_COUNT)
    rows = dataset.distinct_rows[np.isin(dataset.codes[dataset.distinct_rows], codes)]
    transform, dimensions = Transform(cosine=True), dataset.vectors.shape[1]
    center = transform.map_vectors(
        dataset.vectors[sample_rows(dataset.distinct_rows, _WHITENING_ROW_COUNT)]
    ).mean(axis=0)
    if not len(rows):
        return Whitening(center, np.empty((dimensions, 0)))
    class_points = (
        transform.map_vectors(dataset.vectors[members])
        for members in dataset.group_by_class(select_landmarks(dataset, rows, _WHITENING_ROW_COUNT))
    )
    residuals = np.concatenate([points - points.mean(axis=0) for points in class_points], dtype=np.float32)
    rank = min(PROXIMITY_WHITENING_RANK, *residuals.shape)
    basis = estimate_principal_subspace(residuals, rank, np.random.default_rng(0))
    projected = (residuals @ basis).astype(np.float64)
    variances, rotation = np.linalg.eigh(projected.T @ projected)
    ratios = np.maximum(variances, 0) * dimensions / (float(np.vdot(residuals, residuals)) + 1e-30)
    return Whitening(
        center, basis @ rotation * np.sqrt(1 - (1 + PROXIMITY_WHITENING_WEIGHT * ratios) ** -0.5)
    )


class ProximityIndex:
    """An index over the distinct rows of the small classes of `dataset`, whose size groups are `class_groups`.

    `whitening` is None unless the distance of `transform` is cosine.
    """

    def __init__(
        self, dataset: Dataset, transform: Transform, whitening: Whitening | None, class_groups: Int32Array
    ) -> None:
        self.dataset, self._whitening = dataset, whitening
        self._transform = Transform(cosine=True) if whitening else transform.drop_projection()
        row_groups = np.append(class_groups, np.int32(NOT_SMALL))[dataset.codes]
        members = dataset.group_by_class(
            dataset.distinct_rows[row_groups[dataset.distinct_rows] != NOT_SMALL]
        )
        rows = np.concatenate(members)
        self._codes, self._groups, ones = dataset.codes[rows], row_groups[rows], np.ones(len(rows))
        self._group_count = len(np.unique(self._groups))
        points = [self._smooth_class(self.map_vectors(dataset.vectors[class_rows])) for class_rows in members]
        self.ranker = ExactRanker(
            Transform(cosine=False),
            np.concatenate(points),
            ExtremeVectors(np.arange(len(rows)), self._groups, ones, ones),
        )

    def map_vectors(self, vectors: FloatArray) -> Float64Array:
        """Map `vectors`, shape (n, dimensions), to the points of this index."""
        points = self._transform.map_vectors(vectors)
        if self._whitening:
            points -= self._whitening.center
            points -= points @ self._whitening.directions @ self._whitening.directions.T
            normalize_rows(points)
        return points

    def compute_proximities(
        self, vectors: FloatArray, execution: Execution, excluded_codes: Int32Array | None = None
    ) -> Float64Array:
        """Return the proximities, shape (n, GROUP_COUNT), of `vectors`, each without its class in `excluded_codes`."""
        proximities = np.full((len(vectors), GROUP_COUNT), LOWEST_SCORE)
        for block in iterate_slices(len(vectors), BLOCK_ROWS):
            execution.report_progress()
            columns, scores = self.ranker.rank_classes(
                self.map_vectors(vectors[block]),
                self._group_count,
                exclusion=None if excluded_codes is None else Exclusion(excluded_codes[block], self._codes),
            )
            queries, slots = np.nonzero(np.isfinite(scores))
            proximities[block.start + queries, self._groups[columns[queries, slots]]] = scores[queries, slots]
        return proximities

    def compute_class_proximity(self, point: Float64Array, class_points: Float64Array) -> float:
        """Return the proximity of `point` (dimensions,) to a class whose rows map to `class_points`."""
        differences = self._smooth_class(class_points) - point
        return -float(np.log(np.vecdot(differences, differences).min() + MIN_SQUARED_DISTANCE)) / 2

    def _smooth_class(self, points: Float64Array) -> Float64Array:
        if self._whitening:
            points = points + points.mean(axis=0)
            normalize_rows(points)
        return points
