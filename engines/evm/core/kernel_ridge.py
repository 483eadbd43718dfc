"""The nonlinear part of the learned space: Gaussian kernel ridge regression on one-hot labels.

With outputs f(x), the squared distance from x to a vector of class c is multiplied by exp(w (1 − f_c(x))). The
space therefore expands near class boundaries, as in Amari and Wu's (1999) conformal transformation of a kernel.
Rasmussen and Williams (2006) give the regression (section 6.5) and its leave-one-out outputs (section 5.4.2).
With local hulls, the multiplier also has a power of the distance to the class's hull, relative to its median.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lapack

from engines.evm.core.arrays import (
    BoolArray,
    Float32Array,
    FloatArray,
    Int32Array,
    iterate_slices,
    sample_rows,
)
from engines.evm.core.constants import (
    HULL_CLASS_COUNT,
    HULL_EXPONENT,
    HULL_NEIGHBOR_COUNT,
    KERNEL_GAMMA_RANGE,
    KERNEL_NEIGHBOR_EXPONENT,
    KERNEL_OUTPUT_WEIGHT,
    KERNEL_RIDGE_PENALTY,
)
from engines.evm.core.local_hull import Landmarks, compute_hull_distances, group_landmarks
from engines.evm.core.transform import Transform, convert_to_float32
from schemas.common.arrays import Float64Array, Int64Array

# Training rows have norm about 1. The limit bounds the rounding error of a float32 squared distance.
MAX_FEATURE = 30.0
# Smaller kernel values would become subnormal in the Cholesky factor, which is slow.
_MIN_EXPONENT = -20.0
_TRIANGLE_BLOCK_ROWS = 192
_SAMPLE_SIZE = 256
_MAX_HULL_RATIO = 50.0


def compute_features(transform: Transform, vectors: FloatArray, points: Float64Array) -> Float32Array:
    """Return the kernel's inputs for `vectors` (n, dimensions), whose `points` under `transform` are given.

    A projection of embeddings discards directions that distinguish unknown classes, so both are used.
    """
    if transform.cosine and transform.residual_penalty:
        points = np.hstack([points, transform.drop_projection().map_vectors(vectors)]) * np.sqrt(0.5)
    return convert_to_float32(points, MAX_FEATURE)


def load_features(transform: Transform, vectors: FloatArray) -> Float32Array:
    """Like `compute_features`, for `vectors` whose points are not at hand."""
    return compute_features(transform, vectors, transform.map_vectors(vectors))


class LocalHulls(NamedTuple):
    codes: Int32Array  # (landmarks,)
    median: float
    """The median squared distance from a landmark to the nearest hull of the others."""


@dataclass(frozen=True)
class KernelRidge:
    gamma: float
    rows: Int64Array  # (landmarks,): training rows, ascending
    features: Float32Array  # (landmarks, features)
    weights: Float32Array  # (landmarks, classes)
    inverse_diagonal: Float32Array
    """(landmarks,): the diagonal of (K + penalty × I)⁻¹. Zero for a row that is not held out."""
    hulls: LocalHulls | None = None
    biases: Float32Array | None = None  # (classes,): added to the offsets

    @cached_property
    def _squared_norms(self) -> Float32Array:
        return np.asarray(np.vecdot(self.features, self.features))

    @cached_property
    def _hull_landmarks(self) -> Landmarks:
        assert self.hulls
        return group_landmarks(self.features, self.hulls.codes, self.weights.shape[1], self.gamma)

    @property
    def work_per_query(self) -> int:
        """The number of multiplications in `compute_offsets` for one input."""
        hull_work = HULL_CLASS_COUNT * HULL_NEIGHBOR_COUNT**2 * self.features.shape[1] if self.hulls else 0
        return int(self.features.size + self.weights.size + hull_work)

    def compute_offsets(self, features: Float32Array) -> Float32Array:
        """Return minus the log of the multiplier, shape (n, classes), for `features` (n, features)."""
        similarities = compute_kernel(features, self.features, self._squared_norms, self.gamma)
        excluded = np.full(len(features), -1)
        return self._convert_to_offsets(similarities @ self.weights, features, similarities, excluded)

    def compute_leave_one_out_offsets(
        self, features: Float32Array, rows: Int64Array, codes: Int32Array
    ) -> Float32Array:
        """Like `compute_offsets`, for the training `rows` (n,) with `codes` (n,), leaving out each held-out one."""
        similarities = compute_kernel(features, self.features, self._squared_norms, self.gamma)
        outputs = similarities @ self.weights
        indices = np.where(np.isin(rows, self.rows), self.rows.searchsorted(rows), -1)
        queries = np.flatnonzero((indices >= 0) & (self.inverse_diagonal[indices] > 0))
        outputs[queries] = -self.weights[indices[queries]] / self.inverse_diagonal[indices[queries], None]
        outputs[queries, codes[queries]] += 1
        return self._convert_to_offsets(outputs, features, similarities, indices)

    def add_hulls(self, codes: Int32Array) -> KernelRidge:
        """Return this regression with the local hulls of its landmarks, whose classes are `codes` (landmarks,)."""
        indices = sample_rows(np.arange(len(codes)), _SAMPLE_SIZE)
        features = self.features[indices]
        similarities = compute_kernel(features, self.features, self._squared_norms, self.gamma)
        landmarks = group_landmarks(self.features, codes, self.weights.shape[1], self.gamma)
        distances = compute_hull_distances(features, similarities, indices, landmarks)
        return replace(self, hulls=LocalHulls(codes, float(np.median(distances.min(axis=1)))))

    def extend_hulls(self, rows: Int64Array, features: Float32Array, codes: Int32Array) -> KernelRidge:
        """Append `rows` (n,), with `features` and `codes`, as landmarks that only the hulls use."""
        assert self.hulls
        return replace(
            self,
            rows=np.append(self.rows, rows),
            features=np.vstack([self.features, features]),
            weights=np.pad(self.weights, [(0, len(rows)), (0, 0)]),
            inverse_diagonal=np.pad(self.inverse_diagonal, (0, len(rows))),
            hulls=self.hulls._replace(codes=np.append(self.hulls.codes, codes)),
        )

    def _convert_to_offsets(
        self, outputs: Float32Array, features: Float32Array, similarities: Float32Array, excluded: Int64Array
    ) -> Float32Array:
        offsets: Float32Array = KERNEL_OUTPUT_WEIGHT * (np.clip(outputs, -0.5, 1.5) - 1)
        if self.biases is not None:
            offsets += self.biases
        if self.hulls:
            ratios = (
                compute_hull_distances(features, similarities, excluded, self._hull_landmarks)
                / self.hulls.median
            )
            offsets -= HULL_EXPONENT * np.log(ratios.clip(1 / _MAX_HULL_RATIO, _MAX_HULL_RATIO))
        return offsets


def estimate_gamma(features: Float32Array) -> float:
    """Choose γ from the median nearest-neighbor distance among `features` (n, features)."""
    queries = features[:: len(features) // _SAMPLE_SIZE + 1]
    squared = np.vecdot(queries, queries)[:, None] + np.vecdot(features, features) - 2 * queries @ features.T
    median = float(np.median(np.partition(squared, 1)[:, 1]))
    return float(np.clip(KERNEL_NEIGHBOR_EXPONENT / max(median, 1e-9), *KERNEL_GAMMA_RANGE))


def fit_kernel_ridge(
    rows: Int64Array, features: Float32Array, targets: Float32Array, gamma: float, is_held_out: BoolArray
) -> KernelRidge:
    """Solve (K + penalty × I) W = `targets` (n, classes) for the training `rows` (n,) with `features`.

    The rows of `is_held_out` (n,) get leave-one-out outputs. They are factored last, so that only the trailing
    block of the Cholesky factor must be inverted.
    """
    order, split = np.argsort(is_held_out, kind="stable"), np.count_nonzero(~is_held_out)
    ordered = features[order]
    matrix = _compute_lower_triangle(ordered, gamma)
    np.fill_diagonal(matrix, 1 + KERNEL_RIDGE_PENALTY)
    factor = cho_factor(matrix, lower=True, overwrite_a=True, check_finite=False)
    weights, diagonal = np.empty_like(targets), np.zeros(len(rows), np.float32)
    weights[order] = cho_solve(factor, targets[order], check_finite=False)
    if split < len(rows):
        inverse = np.tril(lapack.strtri(factor[0][split:, split:], lower=1)[0])
        diagonal[order[split:]] = np.einsum("ij,ij->j", inverse, inverse)
    return KernelRidge(gamma, rows, features, weights, diagonal)


def _compute_lower_triangle(features: Float32Array, gamma: float) -> Float32Array:
    """Return the lower triangle of the kernel matrix of `features`, in Fortran order, which LAPACK factors in place."""
    matrix, squared_norms = np.zeros((len(features),) * 2, np.float32), np.vecdot(features, features)
    for block in iterate_slices(len(features), _TRIANGLE_BLOCK_ROWS):
        trailing = slice(block.start, None)
        matrix[block, trailing] = compute_kernel(
            features[block], features[trailing], squared_norms[trailing], gamma
        )
    return matrix.T


def compute_kernel(
    features: Float32Array, landmarks: Float32Array, squared_norms: Float32Array, gamma: float
) -> Float32Array:
    """Return exp(−`gamma` ‖x − z‖²), shape (n, landmarks), for `features` x and `landmarks` z of `squared_norms`."""
    exponents = (2 * gamma * features) @ landmarks.T
    exponents -= gamma * squared_norms
    exponents -= gamma * np.vecdot(features, features)[:, None]
    np.clip(exponents, _MIN_EXPONENT, 0, out=exponents)
    return np.exp(exponents, out=exponents)
