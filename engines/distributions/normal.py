"""The normal, lognormal and Student's t distributions."""

import numpy as np
from scipy import special

from engines.core.random import Stream
from engines.core.vector_math import compute_log
from engines.distributions.base import LocationScaleDistribution, create_generator
from engines.distributions.logarithms import LOG_SQRT_TWO_PI, compute_log_complement
from engines.distributions.normal_kernels import add_normal_log_densities, fill_normals, sum_normal_tails
from schemas.common.arrays import Float64Array
from schemas.distributions.families import ScalarOrArray


class NormalDistribution(LocationScaleDistribution):
    def __init__(self, mean: ScalarOrArray, sd: ScalarOrArray) -> None:
        super().__init__(mean, sd)

    def add_log_density(self, x: float, totals: Float64Array) -> None:
        means, sds = self._get_parameter_arrays()
        add_normal_log_densities(x, means, sds, compute_log(sds), totals)

    def sum_tails(self, x: float, weights: Float64Array) -> tuple[float, float]:
        return sum_normal_tails(x, *self._get_parameter_arrays(), np.ascontiguousarray(weights))

    def _get_parameter_arrays(self) -> tuple[Float64Array, Float64Array]:
        return np.ascontiguousarray(self.location, np.float64), np.ascontiguousarray(self.scale, np.float64)

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        density = np.square(z)
        density *= -0.5
        density -= LOG_SQRT_TWO_PI
        return density

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        return special.log_ndtr(z), special.log_ndtr(-z)

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        distance = special.ndtri_exp(np.minimum(log_cdf, log_sf))
        return np.copysign(distance, log_cdf - log_sf)

    def draw_standard_samples(self, stream: Stream, count: int) -> Float64Array:
        values = np.empty(count)
        fill_normals(stream, values)
        return values


class LognormalDistribution(LocationScaleDistribution):
    def __init__(self, mean: ScalarOrArray, sd: ScalarOrArray) -> None:
        super().__init__()
        self.logarithm = NormalDistribution(mean, sd)

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        log_z = np.log(z)
        return np.where(z > 0, self.logarithm.compute_log_density(log_z) - log_z, -np.inf)

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        return self.logarithm.compute_log_tails(np.log(np.maximum(z, 0)))

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        return np.exp(self.logarithm.compute_quantile(log_cdf, log_sf))

    def draw_standard_samples(self, stream: Stream, count: int) -> Float64Array:
        return np.exp(self.logarithm.draw_samples(stream, count))


class StudentTDistribution(LocationScaleDistribution):
    # SciPy is accurate within these limits. Beyond either, |z| > 20, and ten series terms reach full precision.
    _MIN_LOG_TAIL = -230.0
    _MAX_DISTANCE = 1e30
    _SERIES_TERMS = 10

    def __init__(self, df: ScalarOrArray, location: ScalarOrArray, scale: ScalarOrArray) -> None:
        super().__init__(location, scale)
        self.df = df

    def _compute_log_kernel(self, z: Float64Array) -> Float64Array:
        """Return log(1 + z² / df)."""
        log_kernel: Float64Array = np.log1p(z * z / self.df)
        if log_kernel.max(initial=0) < np.inf:
            return log_kernel
        return np.where(log_kernel < np.inf, log_kernel, 2 * np.log(np.abs(z)) - np.log(self.df))

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        log_normalizer = np.log(special.poch(self.df / 2, 0.5) / np.sqrt(self.df) / np.sqrt(np.pi))
        density: Float64Array = log_normalizer - (self.df + 1) / 2 * self._compute_log_kernel(z)
        return density

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        distance = np.abs(z)
        log_tail = np.log(special.stdtr(self.df, -distance))
        is_far_tail = ((log_tail < self._MIN_LOG_TAIL) | (distance > self._MAX_DISTANCE)) & (
            distance < np.inf
        )
        if is_far_tail.any():
            log_tail = np.where(is_far_tail, self._compute_log_far_tail(distance), log_tail)
        log_complement = compute_log_complement(log_tail)
        return np.where(z < 0, log_tail, log_complement), np.where(z < 0, log_complement, log_tail)

    def _compute_log_far_tail(self, z: Float64Array) -> Float64Array:
        """P(Z > z) = f(z) (1 + z² / df) / z × ₂F₁(½, 1; df / 2 + 1; −df / z²)."""
        series = np.ones_like(z)
        for n in range(self._SERIES_TERMS, 0, -1):
            series = 1 - (2 * n - 1) * (self.df / (self.df + 2 * n)) / z / z * series
        tail: Float64Array = (
            self._compute_log_density(z) + self._compute_log_kernel(z) + np.log(series) - np.log(z)
        )
        return tail

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        df, log_tail = np.broadcast_arrays(self.df, np.minimum(log_cdf, log_sf))
        distance = np.abs(special.stdtrit(df, np.exp(log_tail)))
        is_far_tail = (log_tail < self._MIN_LOG_TAIL) | ~(distance < self._MAX_DISTANCE)
        if is_far_tail.any():
            # From P(Z > z) ≤ (1 + z² / df)^(−df / 2).
            log_kernel = -2 * log_tail[is_far_tail] / df[is_far_tail]
            start = np.sqrt(df[is_far_tail]) * np.exp((log_kernel + compute_log_complement(-log_kernel)) / 2)
            distance[is_far_tail] = StudentTDistribution(df[is_far_tail], 0.0, 1.0)._solve_tail(
                start, log_tail[is_far_tail], upper=True
            )
        z: Float64Array = np.where(log_cdf < log_sf, -distance, distance)
        return z

    def draw_standard_samples(self, stream: Stream, count: int) -> Float64Array:
        return create_generator(stream).standard_t(self.df, count)
