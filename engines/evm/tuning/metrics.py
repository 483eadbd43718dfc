"""The linear metrics among which `tuned` selects."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from engines.core.execution import Execution
from engines.evm.core.arrays import Float32Array
from engines.evm.core.constants import (
    COMPRESSION_EXPONENT_AND_OFFSET,
    COMPRESSION_MIN_CLASS_COUNT,
    COMPRESSION_MIN_DIMENSIONS,
    MIN_SHRINKAGE,
    PRINCIPAL_COMPONENT_COUNT,
    RETAINED_SINGULAR_VALUE,
)
from engines.evm.core.subspace import estimate_principal_subspace
from engines.evm.core.transform import RadialCompression, ResidualPenalty, Transform, compute_residual_norms
from engines.evm.data.dataset import Dataset
from engines.evm.tuning.nca import fit_nca
from schemas.common.arrays import Float64Array, Int64Array
from schemas.evm.model import Metric

# The prior weight, in rows, that keeps a within-class variance positive.
_PRIOR_ROW_COUNT = 3
# The residual penalty is zero for this fraction of known inputs.
_UNPENALIZED_FRACTION = 0.99
_PRINCIPAL_SAMPLE_SIZE = 4096


class PrincipalSubspace(NamedTuple):
    basis: Float32Array  # (dimensions, rank)
    variance_fraction: float


class MetricLearner:
    """Learns transforms from the distinct `rows` of `dataset`, whose column statistics they share."""

    def __init__(self, dataset: Dataset, rows: Int64Array, cosine: bool) -> None:
        points, codes = Transform(cosine).map_vectors(dataset.vectors[rows]), dataset.codes[rows]
        self.cosine, self.codes = cosine, codes
        self.center = points.mean(axis=0)
        self.centered = points - self.center
        self.stds = np.sqrt(np.einsum("ij,ij->j", self.centered, self.centered) / len(points))
        self.is_constant = self.stds <= 1e-10 * np.abs(self.center) + 1e-120
        self.class_sizes = np.bincount(codes)
        averaging = csr_array((1 / self.class_sizes[codes], (codes, np.arange(len(codes)))))
        self.class_means: Float64Array = averaging @ self.centered

    def fit_transform(self, metric: Metric, execution: Execution) -> Transform:
        """Return the transform for `metric`, under which the rows have a mean squared norm of 1."""
        if metric in ("as sent", "principal components") or (metric == "learned" and self.cosine):
            scales = np.full_like(self.stds, np.sqrt(np.mean(self.stds**2)))
        elif metric in ("standardised", "learned"):
            scales = self.stds
        else:
            scales = self._estimate_within_class_stds()
        factors = 1 / self._fill_constant_columns(scales)
        factors /= np.linalg.norm(self.stds * factors) or 1
        transform = Transform(self.cosine, self.center, factors)
        if (
            np.count_nonzero(self.class_sizes) >= COMPRESSION_MIN_CLASS_COUNT
            and np.count_nonzero(~self.is_constant) >= COMPRESSION_MIN_DIMENSIONS
            and not (metric == "learned" and self.cosine)
        ):
            transform = replace(transform, compression=RadialCompression(*COMPRESSION_EXPONENT_AND_OFFSET))
        if metric == "learned":
            points = self.centered * factors
            matrix = fit_nca(points.astype(np.float32), self.codes, self.cosine, execution)
            return _add_projection(transform, points, matrix)
        if metric == "principal components":
            return _add_projection(transform, self.centered * factors, self.principal_subspace.basis)
        if metric in MIN_SHRINKAGE:
            return replace(transform, projection=self._fit_whitening(factors, MIN_SHRINKAGE[metric]))
        return transform

    @cached_property
    def principal_subspace(self) -> PrincipalSubspace:
        """The first `PRINCIPAL_COMPONENT_COUNT` principal components of a sample of the rows."""
        rows = self.centered[:: len(self.centered) // _PRINCIPAL_SAMPLE_SIZE + 1]
        sample = (rows / (np.linalg.norm(rows) or 1)).astype(np.float32)
        basis = estimate_principal_subspace(sample, PRINCIPAL_COMPONENT_COUNT, np.random.default_rng(0))
        return PrincipalSubspace(basis, float(np.linalg.norm(sample @ basis)) ** 2)

    def _estimate_within_class_stds(self) -> Float64Array:
        total_squares = len(self.codes) * self.stds**2
        within_squares = np.maximum(total_squares - self.class_sizes @ self.class_means**2, 0)
        prior = max(np.mean(within_squares / (total_squares + 1e-300)), 0.01) * self.stds**2
        degrees_of_freedom = len(self.codes) - np.count_nonzero(self.class_sizes)
        stds: Float64Array = np.sqrt(
            (within_squares + _PRIOR_ROW_COUNT * prior) / (degrees_of_freedom + _PRIOR_ROW_COUNT)
        )
        return stds

    def _fill_constant_columns(self, scales: Float64Array) -> Float64Array:
        """Give constant columns a small scale, so that any change beyond rounding is an outlier.

        In sparse data, where some column varies in a single row, a constant column gets the median scale.
        """
        if not self.is_constant.any():
            return scales
        others = np.ones(1) if self.is_constant.all() else scales[~self.is_constant]
        modes = np.median(self.centered[:3], axis=0)
        is_sparse = (np.count_nonzero(self.centered != modes, axis=0) == 1).any()
        scale = np.median(others) if is_sparse else others.min() / 100
        return np.where(self.is_constant, np.maximum(scale, 1e-3 * np.abs(self.center)), scales)

    def _fit_whitening(self, factors: Float64Array, min_shrinkage: float) -> Float64Array:
        """Return the inverse square root of the within-class covariance, with Ledoit-Wolf (2004) shrinkage."""
        residuals = (self.centered - self.class_means[self.codes]) * factors
        count = len(residuals)
        variances, directions = np.linalg.eigh(residuals.T @ residuals / count)
        mean = variances.mean() + 1e-30
        sampling_error = (np.mean(np.vecdot(residuals, residuals) ** 2) - variances @ variances) / count
        shrinkage = np.clip(sampling_error / (np.sum((variances - mean) ** 2) + 1e-300), min_shrinkage, 1)
        matrix: Float64Array = directions / np.sqrt(
            (1 - shrinkage) * np.maximum(variances, 0) / mean + shrinkage
        )
        return matrix / (_compute_rms_norm(self.centered * factors @ matrix) or 1)


def _add_projection(transform: Transform, points: Float64Array, matrix: Float32Array) -> Transform:
    """Return `transform` with the projection `matrix` (dimensions, rank), and a residual penalty for `points`."""
    directions, singular_values, _ = np.linalg.svd(matrix.astype(np.float64), full_matrices=False)
    projected = points @ (directions * singular_values)
    norm = _compute_rms_norm(projected) or 1
    projected /= norm
    singular_values /= norm
    weights = 1 / np.maximum(singular_values, RETAINED_SINGULAR_VALUE * singular_values[0])
    residual_norms = compute_residual_norms(points, projected, weights)
    median, quantile = np.quantile(residual_norms, [0.5, _UNPENALIZED_FRACTION])
    # Directions that were fitted to these rows leave a larger residual for a new row.
    overfit = len(singular_values) / len(points)
    radius = quantile * np.sqrt((1 + overfit) / (1 - overfit))
    slope = 0.5 / max(quantile - median, 0.1 / np.sqrt(points.shape[1]))
    penalty = ResidualPenalty(weights, float(radius), float(slope))
    return replace(transform, projection=directions * singular_values, residual_penalty=penalty)


def _compute_rms_norm(points: Float64Array) -> float:
    return float(np.sqrt(np.vecdot(points, points).mean()))
