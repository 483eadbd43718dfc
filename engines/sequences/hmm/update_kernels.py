"""The loops of the M-step of Baum-Welch."""

import math

import numpy as np

from engines.core.jit import kernel
from engines.sequences.hmm.emission_kernels import factorize_cholesky
from engines.sequences.hmm.kernels import BoolArray, Transitions
from schemas.common.arrays import Float64Array, Int64Array

# The deviations of this many steps stay in the CPU cache while their products are summed.
_CHUNK_STEPS = 512
# A standard deviation below this fraction of its mean, or a correlation this close to 1, is rounding error.
_ROUNDING_TOLERANCE = 1e-12
# Squared distances are divided by a variance, and must not overflow.
_MIN_VARIANCE = 1e-200


@kernel(_nrt=False)
def add_dense_counts(transitions: Transitions, products: Float64Array, counts: Float64Array) -> None:
    """Add P(j | i) × `products[i, j]` to the entry of `counts`, (entries,), for each transition from i to j."""
    for target in range(len(products)):
        for entry in range(transitions.starts[target], transitions.starts[target + 1]):
            counts[entry] += transitions.probabilities[entry] * products[transitions.sources[entry], target]


@kernel(_nrt=False)
def update_initial(initial: Float64Array, beliefs: Float64Array, start_steps: Int64Array) -> None:
    """Set the packed `initial` to the mean of `beliefs`, (steps, states), over `start_steps`."""
    for state in range(len(initial)):
        total = 0.0
        for step in start_steps:
            total += beliefs[step, state] / len(start_steps)
        initial[state] = total if total > 0 else -math.inf


@kernel
def update_transitions(transitions: Transitions, counts: Float64Array) -> float:
    """Set `transitions` to the relative `counts`, (entries,), in place. Returns the maximum change of an entry.

    A state with no expected visits keeps its row.
    """
    initial, starts, sources, probabilities, logs, matrix, transposed = transitions
    totals, max_change = np.zeros(len(initial)), 0.0
    for entry in range(len(counts)):
        totals[sources[entry]] += counts[entry]
    for target in range(len(initial)):
        for entry in range(starts[target], starts[target + 1]):
            source = sources[entry]
            if totals[source] > 0:
                probability = counts[entry] / totals[source]
                max_change = max(max_change, abs(probability - probabilities[entry]))
                probabilities[entry], logs[entry] = probability, math.log(probability)
                if len(matrix):
                    matrix[source, target] = transposed[target, source] = probability
    return max_change


@kernel(fastmath=False, _nrt=False)
def _subtract_exactly(value: float, center: float) -> float:
    """The caller may reorder its sum, but not this subtraction."""
    return value - center


@kernel(fastmath={"reassoc", "contract"}, _nrt=False)
def _sum_weighted_deviations(values: Float64Array, center: float, weights: Float64Array) -> float:
    total = 0.0
    for step in range(len(values)):
        total += weights[step] * _subtract_exactly(values[step], center)
    return total


@kernel
def estimate_gaussian(
    columns: Float64Array,
    weights: Float64Array,
    total: float,
    is_mean_fixed: bool,
    is_diagonal: bool,
    mean: Float64Array,
    covariance: Float64Array,
) -> None:
    """Set `mean`, (dimensions,), and `covariance` to the moments of `columns`, (dimensions, steps).

    `weights`, (steps,), sum to `total`. With `is_diagonal` the other entries of `covariance` are 0.
    """
    dimensions, step_count = columns.shape
    fractions, products = np.empty(step_count), np.empty(_CHUNK_STEPS)
    for step in range(step_count):
        fractions[step] = weights[step] / total
    if not is_mean_fixed:
        # Centring on one of the state's own values avoids cancellation when the data are far from 0.
        typical_step = 0
        while typical_step < step_count - 1 and fractions[typical_step] * step_count < 0.5:
            typical_step += 1
        for row in range(dimensions):
            mean[row] = columns[row, typical_step]
            # The second pass removes the rounding error of the first, even if that value was an outlier.
            for _ in range(2):
                mean[row] += _sum_weighted_deviations(columns[row], mean[row], fractions)
    covariance.fill(0.0)
    for start in range(0, step_count, _CHUNK_STEPS):
        stop = min(start + _CHUNK_STEPS, step_count)
        for row in range(dimensions):
            values, chunk_fractions, center = columns[row][start:stop], fractions[start:stop], mean[row]
            for step in range(len(values)):
                products[step] = chunk_fractions[step] * (values[step] - center)
            for other in range(row if is_diagonal else 0, row + 1):
                covariance[row, other] += _sum_weighted_deviations(
                    columns[other][start:stop], mean[other], products
                )
                covariance[other, row] = covariance[row, other]


@kernel
def find_singular_covariances(means: Float64Array, covariances: Float64Array) -> BoolArray:
    """Return whether each of `covariances`, (states, dimensions, dimensions), is singular or infinite.

    It is singular if a variance, or an eigenvalue of its correlation matrix, is within rounding error of 0.
    """
    is_singular, factor = np.empty(len(means), np.bool_), np.empty(covariances.shape[1:])
    for state in range(len(means)):
        is_singular[state] = not factorize_cholesky(covariances[state], _ROUNDING_TOLERANCE, factor)
        for row in range(means.shape[1]):
            min_sd = max(_ROUNDING_TOLERANCE * abs(means[state, row]), math.sqrt(_MIN_VARIANCE))
            if not min_sd < math.sqrt(covariances[state, row, row]) < math.inf:
                is_singular[state] = True
    return is_singular
