"""A square-root Kalman filter and smoother with an exact diffuse start.

The state is x = mean + Σₖ δₖ dₖ + Σₖ ξₖ sₖ, where each ξₖ is standard normal and each δₖ has a flat prior. The
*work array* has one row per term: the mean, then the diffuse directions dₖ, then the covariance factor's sₖ.
Every covariance is a sum of outer products sₖ sₖᵀ, so rounding cannot make it indefinite (Bierman, 1977).

Observations are decorrelated and processed one scalar at a time (Koopman and Durbin, 2000). A scalar that depends
on a δₖ determines it. Any other scalar shrinks one sₖ, after an orthogonal transformation of the rows.

For smoothing, the work array has an extra column for each δₖ and ξₖ of the previous step. The same row operations
then express those variables in terms of the new ones, so the backward pass inverts no matrix.

A step that changes the covariance factor only by rounding leaves it as it was. That *steady state* is then an exact
fixed point, so later steps with the same observed variables update only the mean.
"""

import math
from typing import NamedTuple

import numpy as np

from engines.core.jit import kernel
from schemas.common.arrays import Float64Array, Int64Array

FINISHED = -1
"""The return value of a pass in which every observation was possible."""

# A diffuse loading that cancels to this fraction of its terms is exactly 0.
CANCELLATION_TOLERANCE = 1e-9
# A conditional variance below this fraction of the marginal one is exactly 0.
_PIVOT_TOLERANCE = 1e-14
# A noiseless observation with a smaller relative standard deviation is determined by earlier ones.
_DETERMINISTIC_TOLERANCE = 1e-13
# An entry of a covariance factor has converged when a step changes it by less than this fraction.
_STEADY_STATE_TOLERANCE = 2e-15
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2

LAG_COUNT = 12
# The columns of the innovation statistics. Powers 0 to 4 come first.
MAX_MAGNITUDE, MAX_STEP, LAG_PRODUCTS = 5, 6, 7
_RECENT = LAG_PRODUCTS + LAG_COUNT
STATISTIC_COUNT = _RECENT + LAG_COUNT

_inner_kernel = kernel(fastmath={"contract"}, _nrt=False, forceinline=True)


class LinearSystem(NamedTuple):
    """A model with n states and p observed variables."""

    transition_rows: Int64Array  # (entries,): the nonzero entries of the transition matrix, row by row
    transition_columns: Int64Array  # (entries,)
    transition_values: Float64Array  # (entries,)
    noise_factor: Float64Array  # (rank, n): the transition covariance is noise_factorᵀ noise_factor
    observation_matrix: Float64Array  # (p, n)
    observation_covariance: Float64Array  # (p, p)


@_inner_kernel
def factorize_ldl(matrix: Float64Array, size: int) -> None:
    """Overwrite the positive semidefinite `matrix[:size, :size]` with L below its diagonal and D on it."""
    for row in range(size):
        variance = matrix[row, row]
        for column in range(row + 1):
            entry = matrix[row, column]
            for inner in range(column):
                entry -= matrix[row, inner] * matrix[inner, inner] * matrix[column, inner]
            if column < row:
                matrix[row, column] = entry / matrix[column, column] if matrix[column, column] > 0 else 0.0
            else:
                matrix[row, row] = entry if entry > _PIVOT_TOLERANCE * variance else 0.0


@_inner_kernel
def _reflect_rows(
    work: Float64Array, loadings: Float64Array, first: int, end: int, column: int, scratch: Float64Array
) -> float:
    """Apply to rows `first:end` the Householder reflection that moves all of `loadings` to row `first`.

    Only the columns from `column` on are nonzero. Returns the new loading, which is ± the norm of `loadings`.
    """
    width, pivot, sum_of_squares = work.shape[1], first, 0.0
    for row in range(first, end):
        sum_of_squares += loadings[row] * loadings[row]
        if abs(loadings[row]) > abs(loadings[pivot]):
            pivot = row
    if sum_of_squares == 0:
        return 0.0
    # Row pivoting keeps small rows accurate beside large ones (Powell and Reid, 1969).
    largest = loadings[pivot]
    loadings[pivot] = loadings[first]
    norm = -math.copysign(math.sqrt(sum_of_squares), largest)
    start, stop = np.uint64(column), np.uint64(width)
    head, scale = largest - norm, 1 / (norm * (norm - largest))
    for index in range(start, stop):
        work[first, index], work[pivot, index] = work[pivot, index], work[first, index]
        scratch[index] = head * work[first, index]
    for row in range(first + 1, end):
        loading = loadings[row]
        if loading != 0:
            for index in range(start, stop):
                scratch[index] += loading * work[row, index]
    loadings[first] = head
    for row in range(first, end):
        loading = loadings[row] * scale
        if loading != 0:
            for index in range(start, stop):
                work[row, index] -= loading * scratch[index]
    return norm


@_inner_kernel
def _triangularize_rows(
    work: Float64Array, first: int, end: int, size: int, loadings: Float64Array, scratch: Float64Array
) -> None:
    """Make the first `size` columns of rows `first:end` upper triangular, by orthogonal transformations."""
    for column in range(min(size, end - first - 1)):
        for row in range(first + column, end):
            loadings[row] = work[row, column]
        work[first + column, column] = _reflect_rows(work, loadings, first + column, end, column + 1, scratch)
        for row in range(first + column + 1, end):
            work[row, column] = 0.0


@_inner_kernel
def _restore_if_converged(work: Float64Array, first: int, previous: Float64Array, may_restore: bool) -> bool:
    """Give the triangular factor at row `first` of `work` a nonnegative diagonal, and compare it with `previous`.

    If `may_restore` and they differ only by rounding, restores `previous`, (size, size), and returns True.
    Otherwise copies the factor to `previous`.
    """
    size, is_converged = len(previous), may_restore
    for row in range(size):
        if work[first + row, row] < 0:
            for index in range(work.shape[1]):
                work[first + row, index] = -work[first + row, index]
        for column in range(size):
            change = work[first + row, column] - previous[row, column]
            is_converged &= abs(change) <= _STEADY_STATE_TOLERANCE * abs(previous[row, column])
    for row in range(size):
        for column in range(size):
            entry = previous[row, column] if is_converged else work[first + row, column]
            previous[row, column] = work[first + row, column] = entry
    return is_converged


@_inner_kernel
def _drop_cancelled(value: float, magnitude: float) -> float:
    return value if abs(value) > CANCELLATION_TOLERANCE * magnitude else 0.0


@_inner_kernel
def _propagate_diffuse(
    system: LinearSystem, work: Float64Array, diffuse_count: int, scratch: Float64Array
) -> None:
    """Multiply the diffuse directions by the transition matrix."""
    rows, columns, values, noise_factor, _, _ = system
    n = noise_factor.shape[1]
    for row in range(1, 1 + diffuse_count):
        for index in range(2 * n):
            scratch[index] = 0.0
        for entry in range(len(values)):
            term = values[entry] * work[row, columns[entry]]
            scratch[rows[entry]] += term
            scratch[n + rows[entry]] += abs(term)
        for state in range(n):
            work[row, state] = _drop_cancelled(scratch[state], scratch[n + state])


@_inner_kernel
def _eliminate_diffuse(
    work: Float64Array, design: Float64Array, diffuse_count: int, loadings: Float64Array
) -> float:
    """Recombine the diffuse directions so that the observation `design` depends only on the last.

    Returns that loading, or 0 if the observation depends on none.
    """
    pivot, last = diffuse_count, diffuse_count
    for row in range(diffuse_count, 0, -1):
        loading = magnitude = 0.0
        for state in range(len(design)):
            loading += design[state] * work[row, state]
            magnitude += abs(design[state] * work[row, state])
        loadings[row] = _drop_cancelled(loading, magnitude)
        if abs(loadings[row]) > abs(loadings[pivot]):
            pivot = row
    largest = loadings[pivot]
    if largest == 0:
        return 0.0
    loadings[pivot] = loadings[last]
    for index in range(work.shape[1]):
        work[last, index], work[pivot, index] = work[pivot, index], work[last, index]
    for row in range(1, last):
        for index in range(work.shape[1] if loadings[row] != 0 else 0):
            term = loadings[row] / largest * work[last, index]
            work[row, index] = _drop_cancelled(work[row, index] - term, abs(term))
    return float(largest)


@_inner_kernel
def _decorrelate_observations(
    system: LinearSystem, observed: Int64Array, count: int, ldl: Float64Array, designs: Float64Array
) -> None:
    """Factorize the noise covariance of the first `count` `observed` variables, and set `designs` to L⁻¹ H."""
    for row in range(count):
        for column in range(row + 1):
            ldl[row, column] = system.observation_covariance[observed[row], observed[column]]
    factorize_ldl(ldl, count)
    for row in range(count):
        for state in range(designs.shape[1]):
            entry = system.observation_matrix[observed[row], state]
            magnitude = abs(entry)
            for column in range(row):
                entry -= ldl[row, column] * designs[column, state]
            designs[row, state] = entry if abs(entry) > _PIVOT_TOLERANCE * magnitude else 0.0


@kernel(fastmath={"contract"})
def run_filter_steps(
    system: LinearSystem,
    values: Float64Array,
    inputs: Float64Array,
    is_start: bool,
    work: Float64Array,
    base: int,
    diffuse_count: int,
    log_terms: Float64Array,
    innovations: Float64Array,
    records: Float64Array,
) -> tuple[int, int]:
    """Filter `values`, (steps, p), updating `work`, whose covariance factor starts at row `base`.

    `inputs`, (steps, n) or empty, is added to the mean at each transition; with `is_start` the first step has no
    transition. The log-likelihood of the ordinary scalars is added to `log_terms[0]`, and that of the diffuse
    ones to `log_terms[1]`. `innovations`, (steps, p), receives the standardized innovations, and `records`, if
    not empty, the leading rows of `work` after each step. Returns `FINISHED` or the first impossible step, and
    the remaining `diffuse_count`.
    """
    rows, columns, entries, noise_factor, observation_matrix, _ = system
    (p, n), width = observation_matrix.shape, work.shape[1]
    scratch, loadings = np.empty(3 * n), np.empty(len(work))
    ldl, designs, decorrelated = np.empty((p, p)), np.empty((p, n)), np.empty(p)
    observed, observed_count = np.full(p, -1), -1
    gains, sds, log_sds = np.empty((p, width)), np.empty(p), np.empty(p)
    previous_factor, is_steady = work[base : base + n, :n].copy(), False
    for step in range(len(values)):
        count, is_changed = 0, False
        for variable in range(p):
            innovations[step, variable] = math.nan
            if not math.isnan(values[step, variable]):
                is_changed |= observed[count] != variable
                observed[count] = variable
                count += 1
        if is_changed or count != observed_count:
            _decorrelate_observations(system, observed, count, ldl, designs)
            observed_count, is_steady = count, False

        end, has_transition = base + n, step > 0 or not is_start
        may_converge = has_transition and not diffuse_count
        if has_transition:
            if diffuse_count:
                _propagate_diffuse(system, work, diffuse_count, scratch)
            for term in range(1 if is_steady else n + 1):
                row = base + term - 1 if term else 0
                for state in range(n):
                    scratch[state], work[row, state] = work[row, state], 0.0
                for entry in range(len(entries)):
                    work[row, np.uint64(rows[entry])] += entries[entry] * scratch[np.uint64(columns[entry])]
            for state in range(n):
                work[0, state] += inputs[step, state] if len(inputs) else 0.0
                for row in range(0 if is_steady else len(noise_factor)):
                    work[end + row, state] = noise_factor[row, state]
            end += len(noise_factor)
        if width > n:
            for row in range(1 if is_steady else len(work)):
                for index in range(n, width):
                    work[row, index] = 1.0 if index - n == row - 1 else 0.0

        for scalar in range(count):
            value = values[step, observed[scalar]]
            magnitude = abs(value)
            for earlier in range(scalar):
                value -= ldl[scalar, earlier] * decorrelated[earlier]
            decorrelated[scalar] = residual = value
            for state in range(n):
                residual -= designs[scalar, state] * work[0, state]
                magnitude += abs(designs[scalar, state] * work[0, state])
            if not is_steady:
                noise_variance = ldl[scalar, scalar]
                # Whether a noiseless observation is informative depends on its magnitude.
                may_converge &= noise_variance > 0
                diffuse_loading = (
                    _eliminate_diffuse(work, designs[scalar], diffuse_count, loadings)
                    if diffuse_count
                    else 0.0
                )
                for row in range(base, end):
                    loading = 0.0
                    for state in range(n):
                        loading += designs[scalar, state] * work[row, state]
                    loadings[row] = loading
                if diffuse_loading != 0:
                    for index in range(width):
                        gain = work[diffuse_count, index] / diffuse_loading
                        work[0, index] += gain * residual
                        for row in range(base, end):
                            work[row, index] -= gain * loadings[row]
                        work[end, index], work[diffuse_count, index] = gain * math.sqrt(noise_variance), 0.0
                    end, diffuse_count = end + 1, diffuse_count - 1
                    log_terms[1] -= math.log(abs(diffuse_loading))
                    continue
                loading = _reflect_rows(work, loadings, base, end, 0, scratch)
                if noise_variance == 0 and abs(loading) <= _DETERMINISTIC_TOLERANCE * magnitude:
                    if abs(residual) > CANCELLATION_TOLERANCE * magnitude:
                        return step, diffuse_count
                    continue
                sds[scalar] = sd = math.sqrt(loading * loading + noise_variance)
                log_sds[scalar], correlation, shrinkage = (
                    math.log(sd),
                    loading / sd,
                    math.sqrt(noise_variance) / sd,
                )
                for index in range(width):
                    gains[scalar, index] = correlation * work[base, index]
                    work[base, index] *= shrinkage
            innovations[step, observed[scalar]] = standardized = residual / sds[scalar]
            for index in range(width):
                work[0, index] += standardized * gains[scalar, index]
            log_terms[0] -= _LOG_ROOT_TWO_PI + log_sds[scalar] + standardized * standardized / 2
        if not is_steady:
            _triangularize_rows(work, base, end, n, loadings, scratch)
            is_steady = _restore_if_converged(work, base, previous_factor, may_converge)
        for row in range(records.shape[1] if len(records) else 0):
            for index in range(width):
                records[step, row, index] = work[row, index]
    return FINISHED, diffuse_count


@kernel(fastmath={"contract"})
def run_smoother_steps(
    records: Float64Array, posterior: Float64Array, means: Float64Array, covariances: Float64Array
) -> None:
    """Fill `means`, (steps, n), and `covariances`, (steps, n, n), from the filter's `records`, last step first.

    `posterior`, (1 + c, c), holds the smoothed mean and covariance factor of the last step's c variables δ and ξ.
    It receives those of the step before the first.
    """
    n, size, width = means.shape[1], posterior.shape[1], records.shape[2]
    row_count = records.shape[1]
    stacked, combined = np.empty((row_count, size)), np.empty(width)
    loadings, scratch = np.empty(row_count), np.empty(size)
    factor, is_steady = posterior[1:], False
    for step in range(len(records) - 1, -1, -1):
        for row in range(1, row_count if is_steady else 0):
            for index in range(width):
                is_steady &= records[step, row, index] == records[step + 1, row, index]
        for state in range(n):
            for other in range(n):
                covariances[step, state, other] = covariances[step + 1, state, other] if is_steady else 0.0
        for row in range(1 if is_steady else 1 + size):
            for index in range(width):
                combined[index] = 0.0 if row else records[step, 0, index]
            for variable in range(size):
                coefficient = posterior[row, variable]
                if coefficient != 0:
                    for index in range(width):
                        combined[index] += coefficient * records[step, 1 + variable, index]
            for variable in range(size):
                stacked[row, variable] = combined[n + variable]
            for state in range(n):
                if row:
                    for other in range(n):
                        covariances[step, state, other] += combined[state] * combined[other]
                else:
                    means[step, state] = combined[state]
        for variable in range(size):
            posterior[0, variable] = stacked[0, variable]
        if not is_steady:
            for row in range(1 + size, row_count):
                for variable in range(size):
                    stacked[row, variable] = records[step, row, n + variable]
            _triangularize_rows(stacked, 1, row_count, size, loadings, scratch)
            is_steady = _restore_if_converged(stacked, 1, factor, True)


@kernel(_nrt=False)
def accumulate_innovations(innovations: Float64Array, first_step: int, statistics: Float64Array) -> None:
    """Add `innovations`, (steps, p), which start at `first_step`, to `statistics`, (p, `STATISTIC_COUNT`)."""
    for step in range(len(innovations)):
        for variable in range(len(statistics)):
            value, power = innovations[step, variable], 1.0
            if math.isnan(value):
                continue
            for exponent in range(MAX_MAGNITUDE):
                statistics[variable, exponent] += power
                power *= value
            if abs(value) > statistics[variable, MAX_MAGNITUDE]:
                statistics[variable, MAX_MAGNITUDE], statistics[variable, MAX_STEP] = (
                    abs(value),
                    first_step + step,
                )
            for lag in range(LAG_COUNT - 1, -1, -1):
                statistics[variable, LAG_PRODUCTS + lag] += value * statistics[variable, _RECENT + lag]
                statistics[variable, _RECENT + lag] = (
                    statistics[variable, _RECENT + lag - 1] if lag else value
                )
