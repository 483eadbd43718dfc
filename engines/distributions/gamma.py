"""The gamma and Poisson distributions."""

import numpy as np
from scipy import special

from engines.core.random import Stream
from engines.distributions.base import LocationScaleDistribution, create_generator
from engines.distributions.incomplete_gamma import (
    FAR_TAIL_PROBABILITY,
    compute_log_gamma_tails,
    compute_log_poisson_term,
)
from schemas.common.arrays import Float64Array
from schemas.distributions.families import ScalarOrArray

# Larger counts are clipped to this value: their probability is 0, and its logarithm is finite.
_MAX_COUNT = 1e300


def _compute_chernoff_bounds(
    mean: ScalarOrArray, log_tail: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return Chernoff bounds beyond which a gamma or Poisson variable has log probability below `log_tail`."""
    half_width = np.sqrt(mean) * np.sqrt(-2 * log_tail)
    return np.fmax(mean - half_width, 0), mean + half_width - log_tail


class GammaDistribution(LocationScaleDistribution):
    def __init__(self, shape: ScalarOrArray, scale: ScalarOrArray) -> None:
        super().__init__(scale=scale)
        self.shape = shape

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        density = compute_log_poisson_term(self.shape, z) + np.log(self.shape) - np.log(z)
        density = np.where(z == 0, special.xlogy(self.shape - 1, 0.0), density)
        return np.where((z >= 0) & (z < np.inf), density, -np.inf)

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        return compute_log_gamma_tails(self.shape, z)

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        shape, log_tail = np.broadcast_arrays(self.shape, np.minimum(log_cdf, log_sf))
        z = np.empty(shape.shape)
        for upper, inverse in ((False, special.gammaincinv), (True, special.gammainccinv)):
            side = (log_cdf > log_sf) == upper
            is_central, is_far_tail = (
                side & (log_tail >= np.log(FAR_TAIL_PROBABILITY)),
                side & (log_tail < np.log(FAR_TAIL_PROBABILITY)),
            )
            z[is_central] = inverse(shape[is_central], np.exp(log_tail[is_central]))
            if is_far_tail.any():
                z[is_far_tail] = GammaDistribution(shape[is_far_tail], 1.0)._compute_far_tail_quantile(
                    log_tail[is_far_tail], upper=upper
                )
        return z

    def _compute_far_tail_quantile(self, log_tail: Float64Array, *, upper: bool) -> Float64Array:
        low, high = _compute_chernoff_bounds(self.shape, log_tail)
        # From P(Z ≤ z) ≤ zᵃ / Γ(a + 1).
        low = np.maximum(low, np.exp((log_tail + special.gammaln(self.shape + 1)) / self.shape))
        return self._solve_tail(high if upper else low, log_tail, upper=upper)

    def draw_standard_samples(self, stream: Stream, count: int) -> Float64Array:
        return create_generator(stream).standard_gamma(self.shape, count)


class PoissonDistribution(LocationScaleDistribution):
    discrete = True

    def __init__(self, rate: ScalarOrArray) -> None:
        super().__init__()
        self.rate = rate

    def _compute_log_density(self, z: Float64Array) -> Float64Array:
        return np.where((z >= 0) & (z == np.floor(z)), compute_log_poisson_term(z, self.rate), -np.inf)

    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        # P(N > k) = P(Gamma(k + 1) ≤ rate).
        trial_log_sf, trial_log_cdf = compute_log_gamma_tails(
            np.floor(np.clip(z, 0, _MAX_COUNT)) + 1, self.rate
        )
        return np.where(z < 0, -np.inf, trial_log_cdf), np.where(z < 0, 0.0, trial_log_sf)

    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        """Bisect, with the invariant cdf(lower_bound) < p ≤ cdf(upper_bound)."""
        upper = log_cdf > log_sf
        log_tail = np.minimum(log_cdf, log_sf)
        low, high = _compute_chernoff_bounds(self.rate, np.where(log_tail > -np.inf, log_tail, 0))
        lower_bound, upper_bound = np.floor(low) - 1, np.ceil(high)
        if np.ndim(self.rate) == 0 and len(lower_bound) > 1:
            # With a scalar rate, one lookup table of the cdf replaces most bisection steps.
            counts = np.unique(np.floor(np.linspace(lower_bound.min(), upper_bound.max(), len(lower_bound))))
            trial_log_cdf, trial_log_sf = self._compute_log_tails(counts)
            index = np.where(
                upper, np.searchsorted(-trial_log_sf, -log_sf), np.searchsorted(trial_log_cdf, log_cdf)
            )
            index = np.clip(index, 1, len(counts) - 1)
            lower_bound, upper_bound = counts[index - 1], counts[index]
        while True:
            middle = np.floor((lower_bound + upper_bound) / 2)
            active = (lower_bound < middle) & (middle < upper_bound)
            if not active.any():
                break
            trial_log_cdf, trial_log_sf = self._compute_log_tails(middle)
            reached = np.where(upper, trial_log_sf <= log_sf, trial_log_cdf >= log_cdf)
            lower_bound = np.where(active & ~reached, middle, lower_bound)
            upper_bound = np.where(active & reached, middle, upper_bound)
        return np.where(log_tail > -np.inf, upper_bound, np.where(upper & (self.rate > 0), np.inf, 0.0))

    def draw_standard_samples(self, stream: Stream, count: int) -> Float64Array:
        return create_generator(stream).poisson(self.rate, count).astype(np.float64)
