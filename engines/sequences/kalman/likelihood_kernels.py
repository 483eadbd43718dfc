"""The log-likelihood of a univariate series, by the covariance form of the Kalman filter.

A fit evaluates it hundreds of times. This form needs no triangularization, and stops updating the covariance
once it has converged, but is accurate only after the square-root filter has processed the start of the series.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.core.jit import kernel
from engines.sequences.kalman.kernels import LinearSystem
from schemas.common.arrays import Float64Array

# The covariance has converged when no entry changes by more than this fraction of its standard deviations' product.
_STEADY_STATE_TOLERANCE = 1e-14
# With an innovation variance below this fraction of its terms, cancellation has destroyed its accuracy.
_MIN_VARIANCE_FRACTION = 1e-6


_inner_kernel = kernel(fastmath={"contract"}, _nrt=False, forceinline=True)


class _RowPlan(NamedTuple):
    """The rows of the transition matrix F. Most rows of a structural or an ARMA model only copy one state.

    The *extended state* is the previous state, followed by the product of each other row with it.
    """

    starts: NDArray[np.uint64]  # (n + 1,): row i has the entries `starts[i]:starts[i + 1]`
    sources: NDArray[np.uint64]  # (n,): the index of each new state in the extended state
    computed_rows: NDArray[np.uint64]  # the rows that do not copy


@kernel
def _plan_rows(system: LinearSystem, n: int) -> _RowPlan:
    starts, sources, computed_rows = (
        np.zeros(n + 1, np.uint64),
        np.empty(n, np.uint64),
        np.empty(n, np.uint64),
    )
    entry = computed_count = 0
    for row in range(n):
        first = entry
        while entry < len(system.transition_rows) and system.transition_rows[entry] == row:
            entry += 1
        starts[row + 1] = entry
        if entry == first + 1 and system.transition_values[first] == 1:
            sources[row] = system.transition_columns[first]
        else:
            sources[row], computed_rows[computed_count] = n + computed_count, row
            computed_count += 1
    return _RowPlan(starts, sources, computed_rows[:computed_count])


@_inner_kernel
def _multiply_row(
    system: LinearSystem, plan: _RowPlan, row: np.uint64, vectors: Float64Array, index: int
) -> float:
    """Return the product of `row` of the transition matrix with the first n entries of `vectors[index]`."""
    total = 0.0
    for entry in range(plan.starts[row], plan.starts[row + np.uint64(1)]):
        total += system.transition_values[entry] * vectors[index, np.uint64(system.transition_columns[entry])]
    return total


@_inner_kernel
def _extend_covariance(system: LinearSystem, plan: _RowPlan, covariance: Float64Array) -> None:
    """Fill `covariance`, that of the extended state, from its first n rows and columns."""
    n = len(plan.sources)
    for index in range(len(plan.computed_rows)):
        row, target = plan.computed_rows[index], n + index
        for other in range(n):
            covariance[target, other] = 0.0
        for entry in range(plan.starts[row], plan.starts[row + np.uint64(1)]):
            source, coefficient = np.uint64(system.transition_columns[entry]), system.transition_values[entry]
            for other in range(n):
                covariance[target, other] += coefficient * covariance[source, other]
        for other in range(n, target + 1):
            covariance[target, other] = _multiply_row(
                system, plan, plan.computed_rows[other - n], covariance, target
            )
        for other in range(target):
            covariance[other, target] = covariance[target, other]


@_inner_kernel
def _has_converged(
    previous: Float64Array, updated: Float64Array, gain: Float64Array, precision: float
) -> bool:
    """Compare two filtered covariances, on the scale of the predicted one, `updated` + `gain`² `precision`."""
    for i in range(len(gain)):
        for j in range(i + 1):
            change = (updated[i, j] - previous[i, j]) / _STEADY_STATE_TOLERANCE
            scale = (updated[i, i] + gain[i] ** 2 * precision) * (updated[j, j] + gain[j] ** 2 * precision)
            if not change * change <= scale:
                return False
    return True


@kernel(fastmath={"contract"})
def compute_univariate_log_likelihood(
    system: LinearSystem,
    values: Float64Array,
    initial_mean: Float64Array,
    initial_covariance: Float64Array,
    innovations: Float64Array,
) -> float:
    """Return the log density of `values`, (steps, 1), or NaN if this form is inaccurate for them.

    `initial_mean`, (n,), and `initial_covariance`, (n, n), are the filtered moments of the preceding step.
    `innovations`, (steps, 1), receives the standardized innovations.
    """
    _, _, _, noise_factor, design, noise = system
    n = len(initial_mean)
    plan = _plan_rows(system, n)
    sources, size = plan.sources, n + len(plan.computed_rows)
    # Each step writes the other of two copies.
    means, covariances, current = np.empty((2, size)), np.empty((2, size, size)), 0
    gain, disturbance = np.empty(n), np.zeros((n, n))
    for i in range(n):
        means[0, i] = initial_mean[i]
        for j in range(n):
            covariances[0, i, j] = initial_covariance[i, j]
            for row in range(len(noise_factor)):
                disturbance[i, j] += noise_factor[row, i] * noise_factor[row, j]
    total, inverse_sd, log_term, is_steady = 0.0, 1.0, 0.0, False
    for step in range(len(values)):
        is_observed = not math.isnan(values[step, 0])
        if not (is_steady and is_observed):
            previous, updated, current = covariances[current], covariances[1 - current], 1 - current
            _extend_covariance(system, plan, previous)
            gain.fill(0.0)
            variance = magnitude = noise[0, 0]
            for i in range(n):
                if design[0, i] != 0:
                    magnitude += design[0, i] ** 2 * abs(previous[sources[i], sources[i]] + disturbance[i, i])
                    for j in range(n):
                        gain[j] += design[0, i] * (previous[sources[i], sources[j]] + disturbance[i, j])
            for i in range(n):
                variance += design[0, i] * gain[i]
            if is_observed and not variance > _MIN_VARIANCE_FRACTION * magnitude:
                return math.nan
            precision, log_term = 1 / variance if is_observed else 0.0, math.log(2 * math.pi * variance)
            for i in range(n):
                source, weight = sources[i], gain[i] * precision
                for j in range(i + 1):
                    updated[i, j] = updated[j, i] = (
                        previous[source, sources[j]] + disturbance[i, j] - weight * gain[j]
                    )
            is_steady = is_observed and _has_converged(previous, updated, gain, precision)
            inverse_sd = math.sqrt(precision)

        old, new = step % 2, 1 - step % 2
        for index in range(n, size):
            means[old, index] = _multiply_row(system, plan, plan.computed_rows[index - n], means, old)
        weighted_residual, innovations[step, 0] = 0.0, math.nan
        if is_observed:
            residual = values[step, 0]
            for i in range(n):
                residual -= design[0, i] * means[old, sources[i]]
            innovations[step, 0] = residual * inverse_sd
            weighted_residual = innovations[step, 0] * inverse_sd
            total -= (log_term + residual * weighted_residual) / 2
        for i in range(n):
            means[new, i] = means[old, sources[i]] + gain[i] * weighted_residual
    return total
