"""Emission log-likelihoods of a block of observations. A step's result does not depend on the block.

Each function writes `logs`, (steps, states), and `log_offsets`, (steps,), whose sum is the log-likelihood. The
largest entry of a row of `logs` is 0, so that its exponentials cannot all underflow.
"""

import math
from typing import NamedTuple

import numpy as np

from engines.core.jit import kernel
from schemas.common.arrays import Float64Array

# Up to this squared distance, rounding costs a log-likelihood ratio less than 1e-12.
_MAX_DIRECT_SQUARED_DISTANCE = 1e4
# The inner loops run over this many steps, with SIMD instructions.
_CHUNK_STEPS = 128
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_EPSILON = float(np.finfo(float).eps)


class Gaussians(NamedTuple):
    """log density(x | j) = `constants[j]` − ½ ‖`whiteners[j]` (x − `means[j]`)‖²."""

    means: Float64Array  # (states, dimensions)
    whiteners: Float64Array  # (states, dimensions, dimensions), lower triangular
    constants: Float64Array  # (states,)


@kernel(fastmath={"reassoc", "contract"}, _nrt=False)
def factorize_cholesky(matrix: Float64Array, shift: float, factor: Float64Array) -> bool:
    """Set the lower triangle of `factor` to the Cholesky factor of `matrix`, with `shift` × its diagonal subtracted.

    Returns whether that is positive definite. If not, each pivot that is not positive is replaced by a tiny one.
    """
    is_definite = True
    for row in range(len(matrix)):
        for column in range(row + 1):
            product = 0.0
            for inner in range(column):
                product += factor[row, inner] * factor[column, inner]
            entry = matrix[row, column] - product
            if column < row:
                factor[row, column] = entry / factor[column, column]
            else:
                entry -= shift * matrix[row, row]
                is_definite &= entry > 0
                factor[row, row] = math.sqrt(entry if entry > 0 else _EPSILON * matrix[row, row])
    return is_definite


@kernel
def fill_whiteners(covariances: Float64Array, whiteners: Float64Array, constants: Float64Array) -> None:
    """Fill the `whiteners`, which are 0 on entry, and the `constants` of the `Gaussians` with `covariances`."""
    factor = np.empty(covariances.shape[1:])
    for state in range(len(covariances)):
        factorize_cholesky(covariances[state], 0.0, factor)
        constants[state] = 0.0
        # The whitener is the inverse of the factor, by forward substitution.
        for row in range(len(factor)):
            for inner in range(row):
                coefficient = factor[row, inner] / factor[row, row]
                for column in range(inner + 1 if coefficient != 0 else 0):
                    whiteners[state, row, column] -= coefficient * whiteners[state, inner, column]
            whiteners[state, row, row] = 1 / factor[row, row]
            constants[state] -= math.log(factor[row, row]) + _LOG_ROOT_TWO_PI


@kernel
def _compute_outlier_log_ratios(
    gaussians: Gaussians, value: Float64Array, nearest: int, logs: Float64Array
) -> None:
    """Set `logs` to the log densities plus half the squared distance of the `nearest` state.

    For an extreme `value`, x − mean rounds to the same number in every state. So ‖a‖² − ‖b‖² is computed as (a
    − b)·(a + b), with a − b formed from the differences between the states' parameters.
    """
    means, whiteners, constants = gaussians
    for state in range(len(logs)):
        excess = 0.0
        for row in range(len(value)):
            base = difference = 0.0
            for column in range(row + 1):
                offset = value[column] - means[nearest, column]
                own, other = whiteners[state, row, column], whiteners[nearest, row, column]
                base += other * offset
                difference += (own - other) * offset + own * (means[nearest, column] - means[state, column])
            excess += difference * (difference + 2 * base)
        logs[state] = constants[state] - excess / 2 if excess < math.inf else -math.inf


@kernel(_nrt=False)
def subtract_row_maxima(logs: Float64Array, log_offsets: Float64Array) -> None:
    """Subtract each row's maximum from `logs`, and add it to `log_offsets`."""
    for row in range(len(logs)):
        maximum = -math.inf
        for state in range(logs.shape[1]):
            maximum = max(maximum, logs[row, state])
        if maximum > -math.inf:
            for state in range(logs.shape[1]):
                logs[row, state] -= maximum
            log_offsets[row] += maximum


@kernel(_nrt=False)
def _compute_squared_distances(
    gaussians: Gaussians, columns: Float64Array, whitened: Float64Array, distances: Float64Array
) -> None:
    """Fill `distances`, (states, steps), for `columns`, (dimensions, steps). `whitened`, (steps,), is scratch."""
    means, whiteners, _ = gaussians
    steps = range(len(whitened))
    for state in range(len(means)):
        for step in steps:
            distances[state, step] = 0.0
        for row in range(len(columns)):
            for step in steps:
                whitened[step] = 0.0
            for column in range(row + 1):
                coefficient, mean = whiteners[state, row, column], means[state, column]
                if coefficient != 0:
                    for step in steps:
                        whitened[step] += coefficient * (columns[column, step] - mean)
            for step in steps:
                distances[state, step] += whitened[step] * whitened[step]


@kernel
def compute_gaussian_log_likelihoods(
    gaussians: Gaussians, values: Float64Array, logs: Float64Array, log_offsets: Float64Array
) -> None:
    """Fill `logs` and `log_offsets` for `values`, (steps, dimensions)."""
    constants, (state_count, dimensions) = gaussians.constants, gaussians.means.shape
    size = max(min(_CHUNK_STEPS, len(values)), 1)
    columns, distances = np.zeros((dimensions, size)), np.empty((state_count, size))
    whitened, min_distances, maxima = np.empty(size), np.empty(size), np.empty(size)
    for start in range(0, len(values), size):
        chunk, chunk_logs = values[start : start + size], logs[start : start + size]
        for column in range(dimensions):
            for step in range(len(chunk)):
                columns[column, step] = chunk[step, column]
        _compute_squared_distances(gaussians, columns, whitened, distances)
        min_distances.fill(math.inf)
        maxima.fill(-math.inf)
        for state in range(state_count):
            constant = constants[state]
            for step in range(size):
                distance = distances[state, step] if distances[state, step] < math.inf else math.inf
                log = constant - distance / 2
                distances[state, step] = distance
                min_distances[step] = distance if distance < min_distances[step] else min_distances[step]
                maxima[step] = log if log > maxima[step] else maxima[step]
        for state in range(state_count):
            constant = constants[state]
            for step in range(len(chunk)):
                chunk_logs[step, state] = constant - distances[state, step] / 2 - maxima[step]
        for step in range(len(chunk)):
            log_offsets[start + step] = maxima[step]
            if min_distances[step] > _MAX_DIRECT_SQUARED_DISTANCE:
                nearest = 0
                while distances[nearest, step] > min_distances[step]:
                    nearest += 1
                _compute_outlier_log_ratios(gaussians, chunk[step], nearest, chunk_logs[step])
                log_offsets[start + step] = -min_distances[step] / 2
                subtract_row_maxima(chunk_logs[step : step + 1], log_offsets[start + step :])


@kernel
def compute_poisson_log_likelihoods(
    rates: Float64Array,
    log_rates: Float64Array,
    counts: Float64Array,
    logs: Float64Array,
    log_offsets: Float64Array,
) -> None:
    """Fill `logs` and `log_offsets` for `counts`, (steps, dimensions), skipping NaN. `rates` has a row per state."""
    for step in range(len(counts)):
        log_offsets[step] = 0.0
        for state in range(len(rates)):
            logs[step, state] = 0.0
        for column in range(counts.shape[1]):
            count = counts[step, column]
            if not math.isnan(count):
                for state in range(len(rates)):
                    log_power = count * log_rates[state, column] if count > 0 else 0.0
                    logs[step, state] += log_power - rates[state, column]
                log_offsets[step] -= math.lgamma(count + 1)
    subtract_row_maxima(logs, log_offsets)
