"""The particle filter's loops over the particles.

Systematic resampling preserves order, so particles with a recent common ancestor are adjacent. Long contiguous
batches are then nearly independent, and the variance among `BATCH_COUNT` of them gives a standard error that
accounts for resampling, as batch means do for a Markov chain.
"""

import math

import numpy as np
from numpy.typing import NDArray

from engines.core.jit import kernel
from engines.core.vector_math import exp
from engines.sequences.particles.dynamics import Particles
from schemas.common.arrays import Float64Array, Int64Array

UInt32Array = NDArray[np.uint32]

# The standard error then has a relative error of about 1/8, and a batch still spans many lineages.
BATCH_COUNT = 32
# Up to this number of states, one SIMD pass per state is faster than a scatter-add.
_MAX_VECTORIZED_STATES = 8
# The number of particles from which the autocorrelation of a variable is estimated.
_CORRELATION_SAMPLE_SIZE = 256
# The fraction of the copies that resampling spreads over the bins.
_OVERSAMPLED_FRACTION = 0.2
# A bin's quota of those copies falls to a quarter at this many nats of improbability, and to 0 at the minimum.
_QUOTA_DEPTH = 25.0
_MIN_BIN_PROBABILITY = 1e-250
# Bins have equal widths up to this many standard deviations, and the last level holds everything beyond 1e20.
_LINEAR_BIN_RANGE = 5.0
_MAX_BIN_LEVEL = 511
# A smaller weight counts as 0 in a step's sums, since arithmetic on subnormal numbers is very slow.
_MIN_LOG_WEIGHT = -700.0

# Reassociation lets the sums vectorize. The result is still deterministic.
_reduction_kernel = kernel(fastmath={"reassoc", "contract"}, _nrt=False)


@kernel
def resample_systematic(weights: Float64Array, offset: float, ancestors: UInt32Array) -> None:
    """Fill `ancestors`, (new particles,), by systematic resampling (Kitagawa, 1996) with `offset` in (0, 1).

    The expected number of copies of each particle is proportional to its entry of `weights`, (particles,).
    """
    count, total, cumulative_weight = len(ancestors), 0.0, 0.0
    for weight in weights:
        total += weight
    ancestors[:] = 0
    # Each particle writes the start index of the next particle's copies; an entry with no copies is overwritten.
    for particle in range(len(weights)):
        cumulative_weight += weights[particle]
        end = np.uint32(math.ceil(cumulative_weight * (count / total) - offset))
        if cumulative_weight >= total or end >= count:
            break
        ancestors[end] = particle + 1
    ancestor_index = np.uint32(0)
    for child in range(count):
        ancestor_index = max(ancestor_index, ancestors[child])
        ancestors[child] = ancestor_index


@kernel(_nrt=False)
def draw_successors(
    starts: UInt32Array,
    successors: UInt32Array,
    cumulative: Float64Array,
    uniforms: Float64Array,
    states: UInt32Array,
) -> None:
    """Replace each of `states` by a draw from its row of a CSR matrix whose cumulative sum is `cumulative`."""
    for particle in range(len(states)):
        transition_index = np.uint64(starts[states[particle]])
        remaining = np.uint64(starts[states[particle] + np.uint32(1)]) - transition_index
        target = cumulative[transition_index] + uniforms[particle]
        while remaining > 1:
            half = remaining >> np.uint64(1)
            transition_index += half * np.uint64(cumulative[transition_index + half] < target)
            remaining -= half
        states[particle] = successors[transition_index]


@kernel(fastmath={"contract"}, _nrt=False)
def exponentiate_weights(log_weights: Float64Array, maximum: float, weights: Float64Array) -> None:
    """Subtract `maximum` from `log_weights`, and fill `weights` with their exponentials."""
    for particle in range(len(weights)):
        log_weights[particle] -= maximum
        is_negligible = log_weights[particle] < _MIN_LOG_WEIGHT
        weight = exp(0.0 if is_negligible else log_weights[particle])
        weights[particle] = 0.0 if is_negligible else weight


@_reduction_kernel
def sum_weights(weights: Float64Array, boundaries: Int64Array, masses: Float64Array) -> float:
    """Fill `masses` with the total weight between consecutive `boundaries`. Returns the effective sample size."""
    total = sum_of_squares = 0.0
    for batch in range(len(masses)):
        part, mass = weights[boundaries[batch] : boundaries[batch + 1]], 0.0
        for particle in range(len(part)):
            mass += part[particle]
            sum_of_squares += part[particle] * part[particle]
        masses[batch] = mass
        total += mass
    return total * total / sum_of_squares


@kernel
def compute_lineage_variance(weights: Float64Array, boundaries: Int64Array) -> tuple[float, float]:
    """Return the sum of `weights`, and its relative variance estimated from the groups between `boundaries`."""
    masses, total, squared_deviations = np.empty(BATCH_COUNT), 0.0, 0.0
    sum_weights(weights, boundaries, masses)
    for mass in masses:
        total += mass
    for mass in masses:
        squared_deviations += (mass / total - 1 / BATCH_COUNT) ** 2
    return total, squared_deviations * BATCH_COUNT / (BATCH_COUNT - 1)


@kernel
def split_by_weight(weights: Float64Array) -> Int64Array:
    """Return the `BATCH_COUNT` + 1 boundaries that split the particles into batches of about equal `weights`."""
    boundaries, total, cumulative_weight, batch = np.full(BATCH_COUNT + 1, len(weights)), 0.0, 0.0, 0
    for weight in weights:
        total += weight
    for particle in range(len(weights)):
        while (
            batch < BATCH_COUNT and (cumulative_weight + weights[particle] / 2) * BATCH_COUNT >= batch * total
        ):
            boundaries[batch] = particle
            batch += 1
        cumulative_weight += weights[particle]
    return boundaries


@kernel(fastmath={"reassoc", "contract"})
def assign_tail_bins(values: Float64Array, weights: Float64Array) -> NDArray[np.uint16]:
    """Return a bin for each of `values`, (variables, particles), by its standardized distance from the mean.

    Bins are about 0.6 standard deviations wide near the mean, and widen geometrically.
    """
    bins = np.empty(values.shape, np.uint16)
    for variable in range(len(values)):
        total = mean = variance = 0.0
        for particle in range(len(weights)):
            total += weights[particle]
            mean += weights[particle] * values[variable, particle]
        mean /= total
        for particle in range(len(weights)):
            variance += weights[particle] * (values[variable, particle] - mean) ** 2
        scale = 1 / (_LINEAR_BIN_RANGE * max(math.sqrt(variance / total), 1e-150))
        for particle in range(len(weights)):
            deviation = values[variable, particle] - mean
            # The exponent and the first three mantissa bits of a float are eight times its base-2 logarithm.
            bits = int(np.float64(1 + abs(deviation) * scale).view(np.int64))
            level = min((bits >> 49) - (1023 << 3), _MAX_BIN_LEVEL)
            bins[variable, particle] = 2 * level + (deviation > 0)
    return bins


@kernel
def compute_oversampling_factors(bins: NDArray[np.uint16], weights: Float64Array) -> Float64Array:
    """Return the factor, (particles,), by which resampling multiplies each of `weights`. Its weighted mean is 1.

    A fixed fraction of the copies is spread over the occupied `bins`, (variables, particles), almost regardless
    of their weight, as in the weighted ensemble method (Huber and Kim, 1996). So an improbable hypothesis survives
    until later observations confirm or refute it.
    """
    factors = np.full(len(weights), 1 - _OVERSAMPLED_FRACTION)
    for variable in range(len(bins)):
        last_bin, total, total_quota = 0, 0.0, 0.0
        for particle in range(len(weights)):
            last_bin = max(last_bin, bins[variable, particle])
        masses = np.zeros(last_bin + 1)
        for particle in range(len(weights)):
            masses[bins[variable, particle]] += weights[particle]
        for mass in masses:
            total += mass
        for index in range(len(masses)):
            probability = masses[index] / total
            quota = (
                (1 - math.log(probability) / _QUOTA_DEPTH) ** -2
                if probability > _MIN_BIN_PROBABILITY
                else 0.0
            )
            masses[index] = quota / probability if quota else 0.0
            total_quota += quota
        scale = _OVERSAMPLED_FRACTION / len(bins) / total_quota
        for particle in range(len(weights)):
            factors[particle] += scale * masses[bins[variable, particle]]
    return factors


@kernel(_nrt=False)
def decay_memory(
    previous: Particles,
    ancestors: UInt32Array,
    current: Particles,
    weights: Float64Array,
    typical: int,
    memory: Float64Array,
) -> float:
    """Multiply each variable's `memory` by the squared correlation of its `previous` and `current` values.

    `ancestors` is empty if there was no resampling, and `weights` is empty for equal weights. `typical` indexes
    a particle near the mean. Returns the maximum of the updated `memory`.
    """
    sample, max_memory = range(0, current.shape[1], current.shape[1] // _CORRELATION_SAMPLE_SIZE + 1), 0.0
    for variable in range(len(memory)):
        # Centring on a typical value avoids cancellation.
        x_origin = np.float64(previous[variable, ancestors[typical] if len(ancestors) else typical])
        y_origin = np.float64(current[variable, typical])
        total = x = y = xx = yy = xy = 0.0
        for particle in sample:
            weight = weights[particle] if len(weights) else 1.0
            dx = previous[variable, ancestors[particle] if len(ancestors) else particle] - x_origin
            dy = current[variable, particle] - y_origin
            x, y, total = x + weight * dx, y + weight * dy, total + weight
            xx, yy, xy = xx + weight * dx * dx, yy + weight * dy * dy, xy + weight * dx * dy
        covariance = xy - x * y / total
        explained = covariance / (xx - x * x / total) * covariance / (yy - y * y / total)
        # If all particles are equal, their ancestry is irrelevant.
        memory[variable] *= min(explained, 1.0) if 0 < explained < math.inf else 0.0
        max_memory = max(max_memory, memory[variable])
    return max_memory


@kernel(_nrt=False)
def find_degenerate_column(row: Float64Array, min_effective: int, tolerance: float) -> int:
    """Return the first column of the summary `row` whose mean is worth under `min_effective` draws, or −1."""
    for column in range(row.shape[1]):
        if row[2, column] * min_effective > row[1, column] + tolerance:
            return column
    return -1


@kernel(_nrt=False)
def _compute_batch_mean(sums: Float64Array, masses: Float64Array) -> tuple[float, float]:
    """Return Σ sums / Σ masses, and the variance of that ratio."""
    total = mass = squared_deviations = squared_mass_fractions = 0.0
    for batch in range(len(masses)):
        total += sums[batch]
        mass += masses[batch]
    for batch in range(len(masses)):
        squared_deviations += ((sums[batch] - total / mass * masses[batch]) / mass) ** 2
        squared_mass_fractions += (masses[batch] / mass) ** 2
    return total / mass, squared_deviations / max(1 - squared_mass_fractions, 1 / BATCH_COUNT)


@_reduction_kernel
def _sum_deviations(values: Float64Array, weights: Float64Array, center: float) -> tuple[float, float]:
    first = second = 0.0
    for particle in range(len(values)):
        deviation = values[particle] - center
        first += weights[particle] * deviation
        second += weights[particle] * deviation * deviation
    return first, second


@kernel
def summarize_continuous(
    values: Float64Array,
    weights: Float64Array,
    max_weight_index: int,
    boundaries: Int64Array,
    masses: Float64Array,
    row: Float64Array,
) -> int:
    """Fill `row`, (3, variables), with the mean, the variance and the variance of the mean of `values`.

    `values` has shape (variables, particles). Returns the first variable with a non-finite result, or −1.
    """
    sums = np.empty(len(masses))
    for variable in range(len(values)):
        # Centring on a typical value avoids cancellation, and gives exactly 0 if all particles are equal.
        center, sum_of_squares, mass = values[variable, max_weight_index], 0.0, 0.0
        for batch in range(len(masses)):
            start, end = boundaries[batch], boundaries[batch + 1]
            sums[batch], second = _sum_deviations(values[variable][start:end], weights[start:end], center)
            sum_of_squares += second
            mass += masses[batch]
        shift, row[2, variable] = _compute_batch_mean(sums, masses)
        row[0, variable], row[1, variable] = center + shift, abs(sum_of_squares / mass - shift * shift)
        if not math.isfinite(row[0, variable] + row[1, variable] + row[2, variable]):
            return variable
    return -1


@_reduction_kernel
def _sum_states(states: Particles, weights: Float64Array, sums: Float64Array) -> None:
    if len(sums) > _MAX_VECTORIZED_STATES:
        for particle in range(len(states)):
            sums[states[particle]] += weights[particle]
        return
    for state in range(len(sums)):
        total = 0.0
        for particle in range(len(states)):
            total += weights[particle] if states[particle] == state else 0.0
        sums[state] = total


@kernel
def summarize_discrete(
    values: Particles,
    starts: Int64Array,
    weights: Float64Array,
    boundaries: Int64Array,
    masses: Float64Array,
    row: Float64Array,
) -> None:
    """Like `summarize_continuous`, for the indicator of each state. Variable v has the columns from `starts[v]`."""
    for variable in range(len(values)):
        sums = np.zeros((len(masses), starts[variable + 1] - starts[variable]))
        for batch in range(len(masses)):
            start, end = boundaries[batch], boundaries[batch + 1]
            _sum_states(values[variable][start:end], weights[start:end], sums[batch])
        for state in range(sums.shape[1]):
            column = starts[variable] + state
            probability, row[2, column] = _compute_batch_mean(sums[:, state], masses)
            row[0, column] = min(probability, 1.0)
            row[1, column] = row[0, column] * (1 - row[0, column])
