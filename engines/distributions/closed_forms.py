"""The families whose cdf and quantile are elementary."""

import numpy as np
from scipy import special

from engines.core.random import Stream
from engines.distributions.base import LocationScaleDistribution, draw_open_uniforms
from engines.distributions.logarithms import (
    compute_generalized_exp,
    compute_generalized_log,
    compute_log_complement,
    compute_log_exponential_cdf,
    compute_log_exponential_quantile,
)
from schemas.common.arrays import Float64Array
from schemas.distributions.families import ScalarOrArray


class UniformDistribution(LocationScaleDistribution):
    def __init__(self, low: ScalarOrArray, high: ScalarOrArray) -> None:
        super().__init__(low, high - low)

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        return np.where((z >= 0) & (z <= 1), 0.0, -np.inf)

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        cdf = np.clip(z, 0, 1)
        return np.log(cdf), np.log1p(-cdf)

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        return np.exp(log_cdf)

    def draw_standard_samples(self, stream: Stream, count: int) -> Float64Array:
        return draw_open_uniforms(stream, count)


class WeibullDistribution(LocationScaleDistribution):
    """P(Z > z) = exp(−zᵏ)."""

    def __init__(self, shape: ScalarOrArray, scale: ScalarOrArray) -> None:
        super().__init__(scale=scale)
        self.shape = shape

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        hazard = np.abs(z) ** self.shape
        density = np.log(self.shape) + special.xlogy(self.shape - 1, z) - hazard
        return np.where((z >= 0) & (hazard < np.inf), density, -np.inf)

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        z = np.maximum(z, 0)
        return compute_log_exponential_cdf(self.shape * np.log(z)), -(z**self.shape)

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        log_hazard = np.where(log_cdf < log_sf, compute_log_exponential_quantile(log_cdf), np.log(-log_sf))
        return np.exp(log_hazard / self.shape)


class _ExtremeValueDistribution(LocationScaleDistribution):
    """A family in which y = log(1 + ξz) / ξ has a distribution free of the shape ξ."""

    def __init__(self, location: ScalarOrArray, scale: ScalarOrArray, shape: ScalarOrArray) -> None:
        super().__init__(location, scale)
        self.shape = shape


class GevDistribution(_ExtremeValueDistribution):
    """P(Z ≤ z) = exp(−exp(−y))."""

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        y = compute_generalized_log(z, self.shape)
        density = -(1 + self.shape) * y - np.exp(-y)
        return np.where(np.isfinite(y) & ~np.isnan(density), density, -np.inf)

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        y = compute_generalized_log(z, self.shape)
        return -np.exp(-y), compute_log_exponential_cdf(-y)

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        y = -np.where(log_cdf < log_sf, np.log(-log_cdf), compute_log_exponential_quantile(log_sf))
        return compute_generalized_exp(y, self.shape)


class GpdDistribution(_ExtremeValueDistribution):
    """P(Z > z) = exp(−y), for z ≥ 0."""

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        y = compute_generalized_log(z, self.shape)
        return np.where((z >= 0) & (y < np.inf), -(1 + self.shape) * y, -np.inf)

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        y = compute_generalized_log(np.maximum(z, 0), self.shape)
        return compute_log_complement(-y), -y

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        return compute_generalized_exp(-log_sf, self.shape)
