"""The transform from an input vector to a point of the model's space, and the distance in that space."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from engines.core.jit import kernel
from engines.evm.core.arrays import Float32Array, FloatArray, iterate_slices
from schemas.common.arrays import Float64Array
from schemas.evm.model import MAX_MAGNITUDE

_CHUNK_ROWS = 4096
MAX_FLOAT32_COORDINATE = 1e15
"""Squared distances between such points are finite in float32."""


class ResidualPenalty(NamedTuple):
    """An extra coordinate that keeps a projection from hiding outliers.

    The projection shrinks the directions in which the known classes agree, and an unknown input may differ in
    only those. The coordinate is `slope` × max(0, norm of the discarded component − `radius`).
    """

    weights: Float64Array  # (rank,): map a projected point to the retained component of the input
    radius: float
    slope: float


class RadialCompression(NamedTuple):
    """Divides a centered point x by ((‖x‖² + `offset`) / (1 + `offset`))^(`exponent` / 2).

    Inputs of a new class tend to lie nearer the center of the data than those of the known classes, so the space
    is expanded there. The norm still increases with ‖x‖, so an outlier stays one.
    """

    exponent: float
    offset: float


@dataclass(frozen=True)
class Transform:
    """Normalization, column scaling, projection and compression, in that order. `textbook` uses only the first."""

    cosine: bool
    center: Float64Array | None = None  # (dimensions,)
    factors: Float64Array | None = None  # (dimensions,)
    projection: Float64Array | None = None  # (dimensions, rank)
    residual_penalty: ResidualPenalty | None = None
    compression: RadialCompression | None = None

    def map_vectors(self, vectors: FloatArray) -> Float64Array:
        """Map `vectors`, shape (n, dimensions), to points."""
        points = vectors.astype(np.float64, order="C", copy=self.cosine or self.center is not None)
        if self.cosine:
            normalize_rows(points)
        if self.center is None or self.factors is None:
            return points
        _scale_columns(points, self.center, self.factors)
        projected = points if self.projection is None else points @ self.projection
        penalty = self.residual_penalty
        if penalty is None:
            return self._compress_points(projected)
        excess = compute_residual_norms(points, projected, penalty.weights) - penalty.radius
        projected = self._compress_points(projected)
        if self.cosine:
            normalize_rows(projected)
        return np.concatenate([projected, penalty.slope * np.maximum(excess, 0)[:, None]], axis=1)

    def _compress_points(self, points: Float64Array) -> Float64Array:
        """Apply any `compression` to `points` (n, rank) in place, and return them."""
        if self.compression:
            exponent, offset = self.compression
            points *= (((np.vecdot(points, points) + offset) / (1 + offset)) ** (-exponent / 2))[:, None]
        return points

    def map_to_float32(self, vectors: FloatArray) -> Float32Array:
        """Like `map_vectors`, without holding all the points in float64."""
        points = np.empty((len(vectors), self.map_vectors(vectors[:1]).shape[1]), np.float32)
        for chunk in iterate_slices(len(vectors), _CHUNK_ROWS):
            points[chunk] = convert_to_float32(self.map_vectors(vectors[chunk]))
        return points

    def drop_projection(self) -> Transform:
        """Return the transform that only normalizes and scales."""
        return replace(self, projection=None, residual_penalty=None, compression=None)

    @property
    def power(self) -> float:
        """The distance is proportional to this power of the squared Euclidean distance."""
        return 1.0 if self.cosine else 0.5

    def convert_to_distances(self, squared_distances: Float64Array) -> Float64Array:
        """Convert Euclidean `squared_distances` between points to the model's distances."""
        return squared_distances / 2 if self.cosine else np.sqrt(squared_distances)

    def convert_to_log_squared(self, distances: Float64Array) -> Float64Array:
        """Convert the model's `distances` to logarithms of squared Euclidean distances."""
        return np.log(2 * distances) if self.cosine else 2 * np.log(distances)


def convert_to_float32(points: FloatArray, limit: float = MAX_FLOAT32_COORDINATE) -> Float32Array:
    """Return `points` in float32, clipped to ±`limit`."""
    return np.asarray(np.clip(points, -limit, limit), np.float32)


def compute_residual_norms(
    points: Float64Array, projected: Float64Array, weights: Float64Array
) -> Float64Array:
    """Return the norm of the component of each of `points` (n, dimensions) that `projected` (n, rank) discards."""
    retained = projected * weights
    norms: Float64Array = np.sqrt(np.abs(np.vecdot(points, points) - np.vecdot(retained, retained)))
    return norms


@kernel(fastmath={"reassoc", "contract"})
def normalize_rows(points: Float64Array) -> None:
    """Scale each row to unit norm in place. A zero row stays zero."""
    for i in range(len(points)):
        point, squared_norm = points[i], 0.0
        for j in range(len(point)):
            squared_norm += point[j] * point[j]
        factor = max(squared_norm, 1e-300) ** -0.5
        for j in range(len(point)):
            point[j] *= factor


@kernel
def _scale_columns(points: Float64Array, center: Float64Array, factors: Float64Array) -> None:
    for i in range(len(points)):
        point = points[i]
        for j in range(len(point)):
            point[j] = min(max((point[j] - center[j]) * factors[j], -MAX_MAGNITUDE), MAX_MAGNITUDE)
