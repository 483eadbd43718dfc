"""Likelihood-ratio tests for a linear trend in time.

The reported test is for a GEV's location or a GPD's scale. A GEV's scale, or a GPD's exceedance rate, is tested
too, and that test is reported if it shows a trend that the model omits and the first does not.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from engines.extremes.models import (
    MIN_SINGULAR_VALUE,
    FittedModel,
    RegressionModel,
    compute_min_singular_value,
)
from engines.extremes.regression import RegressionProblem, Term
from engines.extremes.series import Exceedances, ExtremeSample
from engines.extremes.stationary import compress_sample
from schemas.common.arrays import Float64Array
from schemas.extremes.fit import TIME_COVARIATE
from schemas.extremes.results import ExtremesTrend

# An omitted trend makes a fit unreliable below these Bartlett-corrected p-values, for each of the two tests.
_SIGNIFICANCE_LEVELS = (0.005, 0.002)
# Above this sample size the likelihood is nearly quadratic, so a Newton step with a small gain is not repeated.
_LARGE_SAMPLE_SIZE = 5000
_LARGE_SAMPLE_TOLERANCE = 3.0
_MAX_RATE_ITERATIONS = 50
# No covariate can have this name, since it is not valid UTF-8.
_TIME = "\ud800"

_Parameter = Literal["location", "log_scale"]


class TrendTest(NamedTuple):
    result: ExtremesTrend
    is_omitted: bool
    """Whether the trend is significant and absent from the model."""


def detect_trend(model: FittedModel) -> TrendTest | None:
    """Test the sample of `model` for a trend. Returns None if the order of the values is not that of time."""
    sample = model.sample
    is_time_modeled = TIME_COVARIATE in model.request.covariate_names
    if (_is_sorted_by_value(sample) and not is_time_modeled) or not np.ptp(sample.times) > 0:
        return None
    tests, bartlett_factor = [], model.compute_bartlett_factor(len(_get_slopes(model)) + 1)
    for (result, is_modeled), level in zip(_run_tests(model), _SIGNIFICANCE_LEVELS, strict=False):
        corrected_p_value = special.chdtrc(1, result.statistic / bartlett_factor)
        tests.append(TrendTest(result, bool(corrected_p_value < level) and not is_modeled))
        if tests[-1].is_omitted:
            return tests[-1]
    return tests[0]


def _is_sorted_by_value(sample: ExtremeSample) -> bool:
    """Whether `sample` has no dates and is monotone, so that its order carries no information about time."""
    steps = np.diff(sample.select_events(sample.values))
    return not sample.has_dates and bool((steps >= 0).all() or (steps <= 0).all())


def _run_tests(model: FittedModel) -> Iterator[tuple[ExtremesTrend, bool]]:
    """Yield each test, and whether the model includes that trend."""
    exceedances = model.sample.exceedances
    parameters: list[_Parameter] = ["location", "log_scale"]
    if exceedances is not None and not model.is_rate_fitted:
        parameters = ["log_scale"]
    modeled = {parameter: _find_time_term(model, parameter) for parameter in parameters}
    added = [Term(parameter, _TIME) for parameter, term in modeled.items() if term is None]
    added_tests = _test_added_terms(model, added)
    for parameter, term in modeled.items():
        if term is None:
            slope, statistic = next(added_tests)
        else:
            assert isinstance(model, RegressionModel)
            slope, statistic = _compute_modeled_slope(model, term), model.compute_likelihood_ratio([term])
        sign = model.request.sign if parameter == "location" else 1
        yield _build_result(parameter, sign * slope, statistic), term is not None
    if exceedances is not None and not model.is_rate_fitted and exceedances.has_constant_interval:
        slope, statistic = _test_rate(exceedances, model.sample.times)
        yield _build_result("log_rate", slope, statistic / model.dependence.count_inflation), False


def _build_result(
    parameter: Literal["location", "log_scale", "log_rate"], slope: float, statistic: float
) -> ExtremesTrend:
    statistic = max(statistic, 0.0)
    return ExtremesTrend.model_construct(
        parameter=parameter, slope=slope, statistic=statistic, p_value=float(special.chdtrc(1, statistic))
    )


def _find_time_term(model: FittedModel, parameter: _Parameter) -> Term | None:
    """Return the slope of `parameter` that amounts to a trend in time, such as that of a column of years."""
    sample = model.sample
    terms = [term for term in _get_slopes(model) if term.parameter == parameter]
    for term in terms:
        # A column of years differs from the dates by less than a year.
        if compute_min_singular_value([sample.times, sample.covariates[str(term.covariate)]]) < 0.05:
            return term
    columns = [sample.times, *(sample.covariates[str(term.covariate)] for term in terms)]
    return terms[0] if terms and compute_min_singular_value(columns) < MIN_SINGULAR_VALUE else None


def _get_slopes(model: FittedModel) -> list[Term]:
    return model.slopes if isinstance(model, RegressionModel) else []


def _compute_modeled_slope(model: RegressionModel, term: Term) -> float:
    """Return the slope of `term`, whose covariate represents time, as a change per unit of time."""
    times = model.sample.times - model.sample.times.mean()
    values = model.sample.covariates[str(term.covariate)]
    slope = model.optimum.parameters[model.problem.terms.index(term)] * model.problem.get_slope_unit(term)
    return float(slope * (times @ (values - values[0])) / (times @ times))


def _test_added_terms(model: FittedModel, added: list[Term]) -> Iterator[tuple[float, float]]:
    """Yield the slope and the likelihood-ratio statistic of each of `added`, when it alone is added to `model`."""
    sample = model.sample
    if sample.exceedances is not None:
        observed = sample.exceedances.observation_covariates | {_TIME: sample.exceedances.observation_times}
        sample = sample._replace(exceedances=sample.exceedances._replace(observation_covariates=observed))
    problem = RegressionProblem(
        sample,
        sample.covariates | {_TIME: sample.times},
        [*_get_slopes(model), *added],
        model.request.shape_prior,
    )
    start = problem.build_start(model.location, model.scale, model.shape)
    if isinstance(model, RegressionModel):
        start[[*(problem.terms.index(term) for term in model.problem.terms), -1]] = model.optimum.parameters
    point = problem.evaluate_point(start)
    tolerance = _LARGE_SAMPLE_TOLERANCE if len(sample.values) > _LARGE_SAMPLE_SIZE else 1e-10

    for term in added:
        other_terms = [other for other in added if other != term]
        masks = [
            problem.build_mask(is_shape_free=model.is_shape_fitted, excluded=terms)
            for terms in (added, other_terms)
        ]
        null, alternative = (problem.run_newton_method(point, mask, tolerance) for mask in masks)
        if not (null.is_converged and alternative.is_converged):
            null, alternative = (problem.maximize_likelihood(mask) for mask in masks)
        if not (null.is_converged and alternative.is_converged):
            # The likelihood of a small sample may have no maximum, but with a shape of 0 it has one.
            null, alternative = (problem.maximize_likelihood(np.append(mask[:-1], False)) for mask in masks)
        slope = alternative.parameters[problem.terms.index(term)] * problem.get_slope_unit(term)
        yield (
            float(slope),
            2 * (alternative.log_likelihood - null.log_likelihood) / model.dependence.inflation,
        )


def _test_rate(exceedances: Exceedances, times: Float64Array) -> tuple[float, float]:
    """Return the slope and the likelihood-ratio statistic of a log-linear Poisson rate for events at `times`."""
    start, span = exceedances.observation_times[0], np.ptp(exceedances.observation_times)
    points, weights = compress_sample((exceedances.observation_times - start) / span)
    deviations, slope = points - (times.mean() - start) / span, 0.0
    # The profile log-likelihood per event is −log Σ weights × exp(slope × deviations), which is concave.
    for _ in range(_MAX_RATE_ITERATIONS):
        tilted = weights * special.softmax(slope * deviations)
        tilted /= tilted.sum()
        mean = tilted @ deviations
        step = np.clip(
            np.nan_to_num(mean / (tilted @ (deviations - mean) ** 2)), -10 - abs(slope), 10 + abs(slope)
        )
        slope -= float(step)
        if abs(step) < 1e-8:
            break
    return float(slope / span), float(-2 * len(times) * special.logsumexp(slope * deviations, b=weights))
