"""Maximum-likelihood estimation of a linear Gaussian model: Fisher scoring or BFGS, scans along each variance to
leave local maxima and to reach 0, and Newton steps that also give the standard errors."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from engines.core.execution import Execution
from engines.sequences.kalman.components import build_structural_model
from engines.sequences.kalman.fisher_scoring import find_redundant_variances, run_fisher_scoring
from engines.sequences.kalman.kalman_filter import KalmanState, run_kalman_filter
from engines.sequences.kalman.objective import Objective
from engines.sequences.kalman.parameterization import (
    START_THETA,
    Parameter,
    build_model,
    build_variance_parameter,
    list_free_parameters,
)
from schemas.common.arrays import Float64Array
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError
from schemas.sequences.kalman import ComponentValues, KalmanFitRequest, KalmanFitted, LinearGaussianModel
from schemas.sequences.observations import MAX_FIT_WORK, Series

# Derivatives are finite differences, so an iteration costs one pass per parameter.
MAX_FREE_PARAMETERS = 150
_ESTIMABLE_MATRICES = (
    "transition_matrix",
    "transition_covariance",
    "observation_matrix",
    "observation_covariance",
    "control_matrix",
)
# The values of θ at which each variance is scanned. Neighbours differ by a factor of about 20 in variance.
_SCAN_THETAS = (0.0, 1.0, *(START_THETA - 1.5 * np.arange(5, -2, -1)))
_MAX_SCANS = 10
_MAX_NEWTON_STEPS = 8
# Log-likelihoods closer than this are equal.
_TOLERANCE = 1e-6
# Finite differences use steps of this many standard errors.
_DIFFERENCE_STEP = 0.01
_INITIAL_THETA_STEP = 0.002
# With a smaller eigenvalue, the information matrix, scaled to a unit diagonal, is singular.
_MIN_EIGENVALUE = 2e-4


class _Optimum(NamedTuple):
    theta: Float64Array
    std_errors: Float64Array  # (parameters,), of θ; NaN on the boundary
    advice: str | None


@np.errstate(all="ignore")
def fit_linear_gaussian(request: KalmanFitRequest, series: Series, execution: Execution) -> KalmanFitted:
    """Estimate the model of `request` from `series`."""
    names: list[str] = []
    if request.model is None:
        template, parameters, names = _prepare_components(request, series)
    else:
        template, parameters = request.model, _prepare_matrices(request, request.model)
    check_limit(
        MAX_FREE_PARAMETERS, len(parameters), "free parameters", "Set entries to 0, or add to `fixed`."
    )
    pass_count = len(parameters) * (2 * len(parameters) + 100)
    work = pass_count * len(series) * template.step_work
    check_limit(MAX_FIT_WORK // 10, work, "multiplications in the fit", "Use fewer states or steps.")

    objective = Objective(template, parameters, series, execution)
    optimum = _Optimum(np.empty(0), np.empty(0), None)
    if parameters:
        objective, start = _calibrate_scale(objective)
        optimum = _maximize_likelihood(objective, start, request.max_iterations, names)
    model = build_model(template, objective.parameters, optimum.theta)
    filtered = run_kalman_filter(model, KalmanState.create_initial(model), series, "last", 0, execution)

    variances = std_errors = None
    if request.model is None:
        positions = build_structural_model(dict.fromkeys(request.list_variance_names(), 1.0), request.period)[
            1
        ]
        variances = ComponentValues(**{name: getattr(model, m)[i, i] for name, (m, i) in positions.items()})
        # The variance is (scale × sinh θ)², whose derivative is scale² × sinh 2θ.
        errors = (
            np.square([p.scale for p in objective.parameters])
            * np.sinh(2 * optimum.theta)
            * optimum.std_errors
        )
        std_errors = ComponentValues(
            **{n: abs(e) for n, e in zip(names, errors, strict=True) if np.isfinite(e)}
        )
    return KalmanFitted.model_construct(
        model=model,
        log_likelihood=filtered.log_likelihood,
        converged=optimum.advice is None,
        advice=optimum.advice,
        variances=variances,
        std_errors=std_errors,
        diagnostics=filtered.diagnostics,
    )


def _prepare_matrices(request: KalmanFitRequest, model: LinearGaussianModel) -> list[Parameter]:
    names = [name for name in _ESTIMABLE_MATRICES if getattr(model, name) is not None]
    if request.fixed is None:
        return list_free_parameters(model, [name for name in names if name.endswith("covariance")])
    return list_free_parameters(model, [name for name in names if name not in request.fixed])


def _prepare_components(
    request: KalmanFitRequest, series: Series
) -> tuple[LinearGaussianModel, list[Parameter], list[str]]:
    """Return the starting structural model, its free parameters and their names."""
    if request.period and series.dates is not None and len(series) > 2:
        intervals = np.diff(series.dates).astype(np.float64)
        is_skip = intervals > 1.5 * np.median(intervals)
        # Weekends and holidays are regular omissions, and leave a business-day series evenly spaced.
        if np.median(intervals) > 0 and 0 < is_skip.mean() < 0.1:
            index = int(is_skip.argmax())
            raise InvalidRequestError(
                f"The dates skip from {series.dates[index]} to {series.dates[index + 1]}, which shifts the seasons. "
                "Each row is one step, so add a row with an empty value for each absent date."
            )
    observed = series.values[~np.isnan(series.values)]
    variance_scale = float(np.mean(np.diff(observed) ** 2)) if len(observed) > 1 else 0.0
    variance_scale = variance_scale if 0 < variance_scale < math.inf else 1.0
    fixed_parameters = {str(name): 0.0 for name in request.fixed or ()} | {
        str(k): v for k, v in (request.variances or {}).items()
    }
    variances = {name: fixed_parameters.get(name, variance_scale) for name in request.list_variance_names()}
    model, positions = build_structural_model(variances, request.period)
    names = [name for name in variances if name not in fixed_parameters]
    return (
        model,
        [build_variance_parameter(*positions[name], variance_scale, variance_scale) for name in names],
        names,
    )


def _calibrate_scale(objective: Objective) -> tuple[Objective, Float64Array]:
    """Reject data that cannot identify the model, and scale the starting variances to the data."""
    parameters, values = objective.parameters, objective.series.values
    start = np.array([parameter.start for parameter in parameters])
    innovations = objective.compute_innovations(start)[1]
    innovations = innovations[~np.isnan(innovations)]
    if len(innovations) <= len(parameters):
        raise InvalidRequestError(
            f"The model cannot be identified: it has {len(parameters)} free parameters, and only "
            f"{len(innovations)} observed values remain after the diffuse start. Add observations."
        )
    factor = math.sqrt(np.mean(innovations**2))
    noise_sd = max(
        (parameter.compute_value(parameter.start) for parameter in parameters if parameter.is_variance),
        default=0,
    )
    if noise_sd and factor * noise_sd <= 1e-14 * np.nanmax(np.abs(values)):
        raise InvalidRequestError(
            "The model cannot be identified: the series is constant, or follows the model exactly, so the "
            "likelihood grows without bound as the variances go to 0."
        )
    scaled = [p._replace(scale=p.scale * factor) if p.is_variance else p for p in parameters]
    rescaled = Objective(objective.template, scaled, objective.series, objective.execution)
    return (rescaled if rescaled.evaluate(start) < objective.evaluate(start) else objective), start


def _maximize_likelihood(
    objective: Objective, start: Float64Array, max_iterations: int, names: list[str]
) -> _Optimum:
    from scipy.optimize import minimize

    def find_local_minimum(theta: Float64Array) -> tuple[float, Float64Array]:
        value, theta, is_converged = run_fisher_scoring(objective, theta, max_iterations)
        if is_converged:
            return value, theta
        # Scaled like this, the objective's curvature is of order 1, which is the first guess of BFGS.
        scale = max(int(np.count_nonzero(~np.isnan(objective.series.values))) / 4, 1)
        options = {"maxiter": max_iterations, "gtol": 0.01 / scale, "eps": 1e-6}
        result = minimize(
            lambda point: min(objective.evaluate(point), 1e100) / scale, theta, method="BFGS", options=options
        )  # type: ignore[call-overload]
        return result.fun * scale, result.x

    # The likelihood often has one local maximum for each variance that can explain most of the variation.
    starts = []
    for index in objective.variance_indices if len(objective.variance_indices) > 1 else ():
        theta = start.copy()
        theta[objective.variance_indices] = np.maximum(start[objective.variance_indices] - 2.0, 0.0)
        theta[index] = start[index]
        starts.append(objective.rescale_variances(theta))
    starts = sorted([start, *starts], key=objective.evaluate)
    value, theta = min(map(find_local_minimum, starts[:2]), key=lambda pair: pair[0])
    objective.execution.report_progress(0.6)
    for _ in range(_MAX_SCANS):
        scanned_value, scanned = _scan_variances(objective, value, theta)
        if scanned_value > value - 100 * _TOLERANCE:
            value, theta = scanned_value, scanned
            break
        value, theta = find_local_minimum(scanned)
    objective.execution.report_progress(0.8)
    return _refine_with_newton(objective, value, theta, names)


def _scan_variances(objective: Objective, value: float, theta: Float64Array) -> tuple[float, Float64Array]:
    """Return the best point found by setting each variance in turn to each of `_SCAN_THETAS`. A tie prefers 0."""
    for index in objective.variance_indices:
        for candidate in _SCAN_THETAS:
            point = theta.copy()
            point[index] = candidate
            if (point_value := objective.evaluate(point)) < value + (
                -_TOLERANCE if candidate else _TOLERANCE
            ):
                value, theta = point_value, point
    return value, theta


def _refine_with_newton(
    objective: Objective, value: float, theta: Float64Array, names: list[str]
) -> _Optimum:
    parameters, std_errors = objective.parameters, np.full(len(theta), np.nan)
    zeros = {
        (parameters[i].matrix_name, parameters[i].column) for i in objective.variance_indices if theta[i] == 0
    }
    # A zero entry of D also removes its column of U.
    free = [index for index, p in enumerate(parameters) if (p.matrix_name, p.column) not in zeros]
    labels = names or [f"{p.matrix_name}[{p.row}][{p.column}]" for p in parameters]
    flat = [
        index
        for index in objective.variance_indices
        if theta[index] == 0 and _is_flat(objective, value, theta, index)
    ]
    # The Hessian misses a ridge that ends at a variance of 0, or if `theta` is slightly off it.
    flat = flat or find_redundant_variances(objective)
    steps = np.full(len(free), _INITIAL_THETA_STEP)
    for _ in range(_MAX_NEWTON_STEPS if free and not flat else 0):
        gradient, hessian = _compute_derivatives(objective, value, theta, free, steps)
        if not np.isfinite(hessian).all():
            break
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        curvatures = np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE * _DIFFERENCE_STEP**2)
        direction = -eigenvectors @ (eigenvectors.T @ gradient / curvatures)
        expected_gain = -float(gradient @ direction) / 2
        for length in 0.25 ** np.arange(5):
            point = theta.copy()
            point[free] += length * direction * steps
            if (point_value := objective.evaluate(point)) < value:
                value, theta = point_value, point
                break
        if expected_gain > 10 * _TOLERANCE:
            continue
        if eigenvalues[0] < _MIN_EIGENVALUE * _DIFFERENCE_STEP**2:
            null_space = eigenvectors[:, eigenvalues < _MIN_EIGENVALUE * _DIFFERENCE_STEP**2]
            flat = [index for index, row in zip(free, null_space, strict=True) if row @ row > 0.01]
            break
        std_errors[free] = steps * np.sqrt(np.square(eigenvectors) @ (1 / eigenvalues))
        return _Optimum(theta, std_errors, None)
    if flat:
        warning = (
            f"The model is not identified: other values of {', '.join(labels[index] for index in flat[:12])} give "
            "the same likelihood. Add some of them to `fixed`, or set entries to 0."
        )
        return _Optimum(theta, std_errors, warning)
    warning = (
        "The likelihood was still increasing, and may have no maximum. Fit again from this model, raise "
        "max_iterations, or fix more parameters."
    )
    return _Optimum(theta, std_errors, warning if free else None)


def _is_flat(objective: Objective, value: float, theta: Float64Array, index: int) -> bool:
    """Whether the variance `index` has no effect on the likelihood."""
    point = theta.copy()
    point[index] = 2 * START_THETA
    return abs(objective.evaluate(point) - value) < _TOLERANCE


def _compute_derivatives(
    objective: Objective, value: float, theta: Float64Array, free: list[int], steps: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Adapt `steps`, one for each `free` parameter, in place. Returns the gradient and Hessian in those units."""

    def evaluate_pair(*positions: int) -> tuple[float, float]:
        offset = np.zeros(len(theta))
        offset[[free[position] for position in positions]] = steps[list(positions)]
        return objective.evaluate(theta + offset) - value, objective.evaluate(theta - offset) - value

    gradient, hessian = np.empty(len(free)), np.empty((len(free), len(free)))
    for i in range(len(free)):
        for attempt in range(4):
            upper, lower = evaluate_pair(i)
            ratio = np.clip(np.sqrt(abs(upper + lower)) / _DIFFERENCE_STEP, 0.03, 100.0)
            if 0.5 < ratio < 2 or attempt == 3 or steps[i] / ratio > 0.5:
                break
            steps[i] /= ratio
        gradient[i], hessian[i, i] = (upper - lower) / 2, upper + lower
    for i, j in combinations(range(len(free)), 2):
        hessian[i, j] = hessian[j, i] = (sum(evaluate_pair(i, j)) - hessian[i, i] - hessian[j, j]) / 2
    return gradient, hessian
