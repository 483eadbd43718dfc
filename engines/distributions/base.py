"""The base class of the distribution families."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from engines.core.random import Stream, fill_uniforms, fill_words
from engines.core.vector_math import compute_log
from schemas.common.arrays import Float64Array
from schemas.distributions.families import ScalarOrArray

# Logarithms of 0, and the branches that `np.where` discards, are expected throughout.
ignore_float_errors = np.errstate(all="ignore")

_MAX_NEWTON_ITERATIONS = 50


class LocationScaleDistribution(ABC):
    """The distribution of location + scale × Z, where a subclass defines Z.

    Any parameter may be an array that broadcasts with the argument. The cdf and the survival function (sf) are
    computed separately, as logarithms, so that neither underflows nor rounds to 1.
    """

    discrete: ClassVar[bool] = False

    def __init__(self, location: ScalarOrArray = 0.0, scale: ScalarOrArray = 1.0) -> None:
        self.location = location
        self.scale = scale

    @ignore_float_errors
    def compute_log_density(self, x: ScalarOrArray) -> Float64Array:
        """Return the log density (log pmf, if discrete) at `x`, of shape (n,); −∞ outside the support."""
        log_scale = compute_log(self.scale) if isinstance(self.scale, np.ndarray) else np.log(self.scale)
        density: Float64Array = self._compute_log_density(self._standardize_values(x)) - log_scale
        return density

    def add_log_density(self, x: float, totals: Float64Array) -> None:
        """Add the log density at `x` to `totals`, (n,)."""
        totals += self.compute_log_density(x)

    def sum_tails(self, x: float, weights: Float64Array) -> tuple[float, float]:
        """Return Σ weight × P(X ≤ `x`) and Σ weight × P(X > `x`), for `weights` of shape (n,) or (1,)."""
        lower, upper = (np.exp(self.compute_log_tails(x)) * weights).sum(axis=1)
        return float(lower), float(upper)

    @ignore_float_errors
    def compute_log_tails(self, x: ScalarOrArray) -> tuple[Float64Array, Float64Array]:
        """Return log P(X ≤ x) and log P(X > x), each of shape (n,)."""
        return self._compute_log_tails(self._standardize_values(x))

    @ignore_float_errors
    def compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array:
        """Invert `compute_log_tails`. `log_cdf` and `log_sf`, of shape (n,), are complementary; the smaller is used."""
        return self.location + self.scale * self._compute_quantile(log_cdf, log_sf)

    @ignore_float_errors
    def draw_samples(self, stream: Stream, count: int, out: Float64Array | None = None) -> Float64Array:
        """Return `count` samples drawn from `stream`, in `out` if it is given."""
        return self.unstandardize_values(self.draw_standard_samples(stream, count), out)

    def unstandardize_values(self, z: Float64Array, out: Float64Array | None = None) -> Float64Array:
        """Return location + scale × `z`, in `out` if it is given. `z` is overwritten."""
        z *= self.scale
        return np.add(z, self.location, out=z if out is None else out)

    def _standardize_values(self, x: ScalarOrArray) -> Float64Array:
        z: Float64Array = np.atleast_1d((x - self.location) / self.scale)
        return z

    @abstractmethod
    def _compute_log_density(self, z: Float64Array) -> Float64Array: ...

    @abstractmethod
    def _compute_log_tails(self, z: Float64Array) -> tuple[Float64Array, Float64Array]: ...

    @abstractmethod
    def _compute_quantile(self, log_cdf: Float64Array, log_sf: Float64Array) -> Float64Array: ...

    @ignore_float_errors
    def draw_standard_samples(self, stream: Stream, count: int) -> Float64Array:
        """Return `count` samples of Z drawn from `stream`."""
        uniforms = draw_open_uniforms(stream, count)
        return self._compute_quantile(np.log(uniforms), np.log1p(-uniforms))

    def _solve_tail(self, start: Float64Array, log_p: Float64Array, *, upper: bool) -> Float64Array:
        """Solve for the positive z whose `upper` or lower tail has log probability `log_p`, by
        Newton's method on log z.

        If log Z has a log-concave density, convergence is monotone from a `start` beyond the root.
        """
        z = np.minimum(start, np.finfo(float).max)
        for _ in range(_MAX_NEWTON_ITERATIONS):
            log_tail = self._compute_log_tails(z)[upper]
            step = np.nan_to_num(
                (log_tail - log_p) * np.exp(log_tail - self._compute_log_density(z) - np.log(z))
            )
            z = z * np.exp(step if upper else -step)
            if np.abs(step).max() < 1e-14 or np.all(np.abs(log_tail / log_p - 1) < 1e-9):
                break
        return z


def draw_open_uniforms(stream: Stream, count: int) -> Float64Array:
    """Return `count` uniform samples from `stream`, in the open interval (0, 1)."""
    values = np.empty(count)
    fill_uniforms(stream, values)
    return values


def create_generator(stream: Stream) -> np.random.Generator:
    """Return a NumPy generator seeded from `stream`."""
    seed = np.empty(2, np.uint64)
    fill_words(stream, seed)
    return np.random.Generator(np.random.SFC64(seed))
