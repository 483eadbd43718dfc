"""Damped Newton iterations for the maximum of the likelihood, and for profile-likelihood confidence bounds.

Vectors have shape (d,). Symmetric matrices have shape (d, d), and only their lower triangles are used.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.core.jit import kernel
from engines.extremes.regression.likelihood_kernels import (
    SERIES_LIMIT,
    LikelihoodData,
    evaluate_log_likelihood,
)
from schemas.common.arrays import Float64Array

_MAX_ITERATIONS = 200
_MAX_HALVINGS = 30
# In units of log-likelihood.
_BOUND_TOLERANCE = 1e-8
_ROUNDING_ERROR = 1e-12


class Iterate(NamedTuple):
    """A point and the derivatives of the log-likelihood there. The kernels update it in place."""

    parameters: Float64Array
    gradient: Float64Array
    hessian: Float64Array


class Quantity(NamedTuple):
    """linear · θ + exp(log_scale · θ) × (exp(ξ × reduced) − 1) / ξ: a return level, or at reduced = 0 a slope."""

    linear: Float64Array
    log_scale: Float64Array
    reduced: float


@kernel
def _factorize_hessian(hessian: Float64Array, is_free: NDArray[np.bool_], factor: Float64Array) -> float:
    """Fill `factor` with the Cholesky factor of the free block of −`hessian`, and return the damping.

    The damping is the Levenberg-Marquardt multiple of the diagonal that makes the block positive definite.
    """
    damping = 0.0
    while damping < 1e12:
        is_positive = True
        for i in range(len(is_free)):
            for j in range(i + 1):
                entry = -hessian[i, j] if is_free[i] and is_free[j] else 1.0 * (i == j)
                if i == j:
                    entry += damping * abs(entry)
                for k in range(j):
                    entry -= factor[i, k] * factor[j, k]
                if i > j:
                    factor[i, j] = entry / factor[j, j]
                else:
                    is_positive = is_positive and entry > 0
                    factor[i, i] = math.sqrt(abs(entry))
        if is_positive:
            break
        damping = max(3 * damping, 1e-4)
    return damping


@kernel
def _solve_factorized(
    factor: Float64Array, is_free: NDArray[np.bool_], vector: Float64Array, out: Float64Array
) -> float:
    """Solve factor × factorᵀ × `out` = `vector` in the free parameters, and return `vector` · `out`."""
    size, product = len(vector), 0.0
    for i in range(size):
        entry = vector[i] if is_free[i] else 0.0
        for k in range(i):
            entry -= factor[i, k] * out[k]
        out[i] = entry / factor[i, i]
        product += out[i] * out[i]
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            out[i] -= factor[k, i] * out[k]
        out[i] /= factor[i, i]
    return product


@kernel
def _search_line(data: LikelihoodData, iterate: Iterate, step: Float64Array, minimum: float) -> float:
    """Move `iterate` by `step`, halved until the log-likelihood reaches `minimum`; return it, or −∞ on failure."""
    start = iterate.parameters.copy()
    for halvings in range(_MAX_HALVINGS + 1):
        length = 0.5**halvings if halvings < _MAX_HALVINGS else 0.0
        for i in range(len(step)):
            iterate.parameters[i] = start[i] + length * step[i] if length else start[i]
        value = evaluate_log_likelihood(data, iterate.parameters, iterate.gradient, iterate.hessian)
        if length and value >= minimum:
            return value
    return -math.inf


@kernel
def maximize_likelihood(
    data: LikelihoodData, iterate: Iterate, value: float, is_free: NDArray[np.bool_], tolerance: float
) -> tuple[float, bool]:
    """Move `iterate`, whose log-likelihood is `value`, to a maximum over the parameters in `is_free`.

    The iteration stops when a Newton step would gain less than `tolerance`. That last step updates the
    parameters and the value, but not the derivatives. Returns the value, and whether it converged.
    """
    factor, step = np.empty_like(iterate.hessian), np.empty_like(iterate.gradient)
    for _ in range(_MAX_ITERATIONS):
        damping = _factorize_hessian(iterate.hessian, is_free, factor)
        gain = _solve_factorized(factor, is_free, iterate.gradient, step) / 2
        if damping == 0 and gain < tolerance:
            for i in range(len(step)):
                iterate.parameters[i] += step[i]
            return value + gain, True
        next_value = _search_line(data, iterate, step, value - _ROUNDING_ERROR * abs(value))
        if next_value == -math.inf:
            break
        value = next_value
    return value, False


@kernel
def _evaluate_quantity(quantity: Quantity, parameters: Float64Array, out: Iterate) -> float:
    """Return `quantity` at `parameters`, and fill the gradient and the Hessian of `out` with its derivatives."""
    last, y, row = len(parameters) - 1, quantity.reduced, quantity.log_scale
    shape, linear, log_scale = float(parameters[last]), 0.0, 0.0
    for i in range(last + 1):
        linear += quantity.linear[i] * parameters[i]
        log_scale += row[i] * parameters[i]
    x, scale = shape * y, math.exp(log_scale)
    if abs(x) < SERIES_LIMIT:
        level = y * (1 + x * (1 / 2 + x * (1 / 6 + x / 24)))
        first, second = y * y * (1 / 2 + x * (1 / 3 + x / 8)), y * y * y * (1 / 3 + x / 4)
    else:
        level = math.expm1(x) / shape
        first = (y * math.exp(x) - level) / shape
        second = (y * y * math.exp(x) - 2 * first) / shape
    for i in range(last):
        out.gradient[i] = quantity.linear[i] + scale * level * row[i]
        out.hessian[last, i] = scale * first * row[i]
        for j in range(i + 1):
            out.hessian[i, j] = scale * level * row[i] * row[j]
    out.gradient[last] = quantity.linear[last] + scale * first
    out.hessian[last, last] = scale * second
    return linear + scale * level


@kernel
def find_profile_bound(
    data: LikelihoodData,
    iterate: Iterate,
    is_free: NDArray[np.bool_],
    quantity: Quantity,
    direction: float,
    target: float,
) -> float:
    """Return the extreme of `quantity` in `direction`, ±1, where the log-likelihood is at least `target`.

    That is an end of its profile-likelihood interval. Starting from the maximum in `iterate`, each step of this
    sequential quadratic programming solves the problem for a quadratic model of the Lagrangian, as in Venzon and
    Moolgavkar (1988). Returns NaN if there is no such point, as when the region is unbounded or reaches ξ = −1.
    """
    size = len(iterate.parameters)
    derivatives = Iterate(iterate.parameters, np.empty(size), np.empty((size, size)))
    factor, step, outward = np.empty((size, size)), np.empty(size), np.empty(size)
    value = evaluate_log_likelihood(data, iterate.parameters, iterate.gradient, iterate.hessian)
    multiplier = 0.0
    for iteration in range(_MAX_ITERATIONS):
        bound = _evaluate_quantity(quantity, iterate.parameters, derivatives)
        lagrangian, gradient = derivatives.hessian, iterate.gradient
        for i in range(size):
            for j in range(i + 1):
                # The last term changes no solution, and makes the matrix definite normal to the contour.
                lagrangian[i, j] = (
                    iterate.hessian[i, j] + multiplier * lagrangian[i, j] - gradient[i] * gradient[j]
                )
        _factorize_hessian(lagrangian, is_free, factor)
        slack = _solve_factorized(factor, is_free, gradient, step) + 2 * (value - target)
        variance = _solve_factorized(factor, is_free, derivatives.gradient, outward)
        multiplier = direction * math.sqrt(max(slack, 0.0) / variance)
        residual = 0.0
        for i in range(size):
            step[i] += multiplier * outward[i]
            residual += step[i] * (gradient[i] + multiplier * derivatives.gradient[i])
        if max(abs(residual), abs(value - target)) < _BOUND_TOLERANCE + _ROUNDING_ERROR * abs(value):
            return bound
        # A step may leave the region, by a margin that shrinks so that the iteration cannot cycle.
        value = _search_line(data, iterate, step, min(value, target) - 2 / (2 + iteration))
        if value == -math.inf:
            break
    return math.nan
