"""The loops over the particles in the guided proposal."""

import math

import numpy as np

from engines.core.jit import kernel
from schemas.common.arrays import Float64Array


@kernel
def mix_tail_draws(
    bounds: tuple[float, float],
    cells: Float64Array,
    fraction: float,
    uniforms: Float64Array,
    values: Float64Array,
    log_weights: Float64Array,
) -> None:
    """Replace a `fraction` of the ordinary draws `values` by tail cells, and add the log ratios to `log_weights`.

    The tails begin at `bounds`. `cells`, (cells, 2), holds a quantile and its log ratio. `uniforms`, (particles,),
    selects both the draws and their cells.
    """
    log_ratio, scale = -math.log1p(-fraction), len(cells) / fraction
    # Which draws are replaced is unpredictable, so they are listed without a branch.
    replaced, replaced_count = np.empty(len(values), np.uint32), np.uint32(0)
    for particle in range(len(values)):
        replaced[replaced_count] = particle
        replaced_count += np.uint32(uniforms[particle] < fraction)
    for particle in range(len(values)):
        # The tails are separate strata, so an ordinary draw that falls in one does not count.
        is_central = (bounds[0] <= values[particle]) & (values[particle] <= bounds[1])
        increment = log_ratio if is_central else -math.inf
        log_weights[particle] += 0.0 if uniforms[particle] < fraction else increment
    for particle in replaced[:replaced_count]:
        cell = np.uint64(min(int(uniforms[particle] * scale), len(cells) - 1))
        values[particle] = cells[cell, 0]
        log_weights[particle] += cells[cell, 1]


@kernel(_nrt=False)
def is_bounded(values: Float64Array, max_magnitude: float) -> bool:
    """Return whether the magnitude of each of `values` is below `max_magnitude`; False if one is NaN."""
    bounded_count = 0
    for particle in range(len(values)):
        bounded_count += int(abs(values[particle]) < max_magnitude)
    return bounded_count == len(values)


@kernel(_nrt=False)
def add_normal_log_ratios(proposed: Float64Array, prior: Float64Array, log_ratios: Float64Array) -> None:
    """Add log φ(`prior`) − log φ(`proposed`) to `log_ratios`, where φ is the standard normal density."""
    for particle in range(len(log_ratios)):
        log_ratios[particle] += (
            (proposed[particle] - prior[particle]) * (proposed[particle] + prior[particle]) / 2
        )
