"""Importance sampling that represents the tails of a distribution down to probabilities of about 1e-43.

A fraction of the draws is spread over the tails, roughly uniformly in the logarithm of the tail probability, and
has correspondingly small weights. A jump or a rare event is then among the particles when evidence for it arrives.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from engines.core.random import Stream
from engines.distributions import LocationScaleDistribution, create_distribution, draw_open_uniforms
from engines.sequences.particles.state_space.proposal_kernels import mix_tail_draws
from schemas.common.arrays import Float64Array
from schemas.distributions.families import ScalarOrArray

# The fraction of draws in the tails, and the probability of each tail. Both are divided among the noise variables.
_EXPLORATION_FRACTION = 0.15
_TAIL_PROBABILITY = 0.01
# At a depth of d nats into a tail, the density of draws is proportional to 1 / (d + _DEPTH_OFFSET)².
_DEPTH_OFFSET = 6.0
_MAX_DEPTH = 96.0
_CELLS_PER_TAIL = 2048
# A Poisson count is also drawn with the square root of its rate shifted by each of these.
_ROOT_RATE_SHIFTS = (-2.5, 1.2, 3.0)

_STANDARD_PARAMETERS = {
    "mean": 0.0,
    "sd": 1.0,
    "location": 0.0,
    "scale": 1.0,
    "low": 0.0,
    "high": 1.0,
    "rate": 1.0,
}


class _TailTable(NamedTuple):
    distribution: LocationScaleDistribution
    bounds: tuple[float, float]  # where the lower and the upper tail begin
    cells: Float64Array  # (cells, 2): a quantile, and its log importance ratio


@lru_cache(64)
@np.errstate(all="ignore")
def _build_tail_table(
    family: str, parameters: tuple[tuple[str, float], ...], noise_count: int, has_upper_tail: bool
) -> _TailTable:
    distribution = create_distribution(family, dict(parameters))
    positions = np.linspace(0, _MAX_DEPTH / (_MAX_DEPTH + _DEPTH_OFFSET), _CELLS_PER_TAIL + 1)
    log_edges = np.log(_TAIL_PROBABILITY / noise_count) - _DEPTH_OFFSET * positions / (1 - positions)
    log_tails = np.append(log_edges[0], (log_edges[1:] + log_edges[:-1]) / 2)
    log_rest = np.log1p(-np.exp(log_tails))
    tails = [distribution.compute_quantile(log_tails, log_rest)]
    if has_upper_tail:
        tails.append(distribution.compute_quantile(log_rest, log_tails))
    log_masses = np.tile(log_edges[:-1] + np.log(-np.expm1(np.diff(log_edges))), len(tails))
    log_ratios = log_masses - np.log(_EXPLORATION_FRACTION / noise_count / len(log_masses))
    return _TailTable(
        distribution,
        (float(tails[0][0]), float(tails[1][0]) if has_upper_tail else np.inf),
        np.column_stack([np.concatenate([tail[1:] for tail in tails]), log_ratios]),
    )


class TailSampler:
    """Draws one value per entry of `log_weights`, and adds the log importance ratios to it.

    `noise_count` is the number of noise variables that share the exploration in this step.
    """

    def __init__(self, stream: Stream, log_weights: Float64Array, noise_count: int) -> None:
        self.stream, self.log_weights, self.noise_count = stream, log_weights, max(noise_count, 1)
        self.fraction = _EXPLORATION_FRACTION / self.noise_count

    def draw_values(
        self, family: str, parameters: dict[str, ScalarOrArray], out: Float64Array
    ) -> Float64Array:
        """Fill and return `out` from `family` with `parameters`. A shape that varies is drawn directly."""
        if family == "poisson":
            out[:] = self._draw_counts(parameters["rate"])
            return out
        if family == "lognormal":
            return np.exp(self.draw_values("normal", parameters, out), out=out)
        distribution = create_distribution(family, parameters)
        if isinstance(parameters.get("shape", parameters.get("df")), np.ndarray):
            return distribution.draw_samples(self.stream, len(out), out)
        standard = {
            name: _STANDARD_PARAMETERS[name] if name in _STANDARD_PARAMETERS else float(value)
            for name, value in parameters.items()
        }
        values = self._draw_standard(
            _build_tail_table(family, tuple(standard.items()), self.noise_count, True)
        )
        return distribution.unstandardize_values(values, out)

    def draw_student_scales(self, df: ScalarOrArray) -> Float64Array:
        """Draw the factors s for which s × N(0, 1) has Student's t distribution with `df` degrees of freedom."""
        if isinstance(df, np.ndarray):
            gammas = create_distribution("gamma", {"shape": df / 2, "scale": 1.0}).draw_samples(
                self.stream, len(df)
            )
        else:
            parameters = (("shape", df / 2), ("scale", 1.0))
            gammas = self._draw_standard(_build_tail_table("gamma", parameters, self.noise_count, False))
        return np.sqrt(df / 2 / gammas)

    def _draw_standard(self, table: _TailTable) -> Float64Array:
        values = table.distribution.draw_standard_samples(self.stream, len(self.log_weights))
        uniforms = draw_open_uniforms(self.stream, len(values))
        mix_tail_draws(table.bounds, table.cells, self.fraction, uniforms, values, self.log_weights)
        return values

    def _draw_counts(self, rate: ScalarOrArray) -> Float64Array:
        """Draw from a mixture of Poisson distributions, and weight by the balance heuristic."""
        count, root = len(self.log_weights), np.sqrt(np.atleast_1d(rate))
        shifted = np.square(np.maximum(root + np.array(_ROOT_RATE_SHIFTS)[:, None], root / 10)) * (root > 0)
        positions = draw_open_uniforms(self.stream, count) * (len(shifted) / self.fraction)
        indices = np.flatnonzero(positions < len(shifted))
        components = positions[indices].astype(np.int64)
        rates = np.full(count, rate)
        rates[indices] = np.broadcast_to(shifted, (len(shifted), count))[components, indices]
        counts = create_distribution("poisson", {"rate": rates}).draw_samples(self.stream, count)
        ratios = np.exp(counts * np.log1p((shifted - rate) / np.maximum(rate, 1e-300)) - (shifted - rate))
        self.log_weights -= np.log(1 - self.fraction + self.fraction * ratios.mean(axis=0))
        return counts
