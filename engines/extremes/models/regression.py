"""The maximum-likelihood fit with covariates, the r largest values or a shape prior."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import special

from engines.core.execution import Execution
from engines.distributions import replace_non_finite
from engines.extremes.models.base import FittedModel
from engines.extremes.models.dependence import Dependence, measure_dependence
from engines.extremes.models.goodness_of_fit import MIN_REGULAR_SHAPE, FittedParameters, run_anderson_darling
from engines.extremes.regression import Optimum, Quantity, RegressionProblem, Term, compute_log_prior
from engines.extremes.series import ExtremeSample
from schemas.common.arrays import Float64Array
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError, format_names, quote_text
from schemas.extremes.fit import MIN_EXTREMES, ExtremesRequest
from schemas.extremes.results import CoefficientErrors, CovariateTest, ExtremesCoefficients, StationarityTest

# Rows × parameters² × intervals. At the limit the intervals take about a minute.
_MAX_PROFILE_WORK = 2_000_000_000
_MIN_EVENTS_PER_SLOPE = 3
# The smallest singular value of normalized columns that are linearly independent.
MIN_SINGULAR_VALUE = 1e-6
# The data contradict the prior if it costs more log-likelihood than a 1% likelihood-ratio test allows.
_MAX_PRIOR_COST = 3.32
# The intervals of return levels use the prior to this power. In simulated records of 25 years with shapes from −0.3
# to 0.4 they then cover at least 94% of the time; with the whole prior, as little as 62%.
_INTERVAL_PRIOR_WEIGHT = 0.1


class RegressionModel(FittedModel):
    """`location` and `scale` are those at the covariate values in `at`."""

    def __init__(self, sample: ExtremeSample, request: ExtremesRequest, execution: Execution) -> None:
        super().__init__(sample, request)
        self._execution = execution
        self.slopes = [
            *(Term("location", name) for name in request.location_covariates),
            *(Term("log_scale", name) for name in request.scale_covariates),
        ]
        self.problem = problem = RegressionProblem(
            sample, sample.covariates, self.slopes, request.shape_prior
        )
        self._validate_design()
        self.is_shape_fitted = request.family != "gumbel"
        self.is_rate_fitted = problem.is_point_process
        self.optimum = problem.maximize_likelihood(problem.build_mask(is_shape_free=self.is_shape_fitted))
        if not self.optimum.is_converged:
            raise self._build_convergence_error()

        parameters = self.optimum.parameters
        observed = sample.exceedances.observation_covariates if sample.exceedances else sample.covariates
        self.at = {name: float(values[-1]) for name, values in observed.items()} | request.at
        self.location, self.scale = self.predict_parameters(self.at)
        self.shape = float(parameters[-1])
        if not (math.isfinite(self.location) and 0 < self.scale < math.inf):
            raise InvalidRequestError("The location or the scale overflows at the covariate values in at.")
        # The constant makes a point process with no slopes equal to the GPD.
        self.log_likelihood = self._remove_prior(self.optimum.log_likelihood, self.shape) + len(
            sample.values
        ) * (problem.is_point_process - math.log(problem.unit))

        self._reduced = sample.select_events(problem.compute_reduced_variates(parameters, problem.values))
        if problem.is_point_process:
            self._reduced -= problem.compute_reduced_variates(parameters, 0.0)
        self.dependence = self._measure_dependence()
        self._test_shape()
        self.goodness_of_fit = run_anderson_darling(
            np.sort(self._reduced),
            self.shape,
            is_gpd=self.is_gpd,
            fitted=self._get_fitted_parameters(),
            inflation=self.dependence.inflation,
        )

    def predict_parameters(self, covariates: dict[str, float]) -> tuple[float, float]:
        """Return the location and the scale at `covariates`, which has a value for each of the model's."""
        location, log_scale = self._build_predictors(covariates) @ self.optimum.parameters
        return float(self.problem.origin + self.problem.unit * location), float(
            self.problem.unit * np.exp(log_scale)
        )

    def compute_stationary_values(self) -> Float64Array:
        return self.compute_levels(self._reduced)

    def compute_std_errors(self) -> Float64Array:
        rows = np.vstack([self._build_predictors(self.at), np.eye(len(self.optimum.parameters))[-1]])
        errors: Float64Array = self._compute_linear_errors(rows) * [self.problem.unit, self.scale, 1.0]
        return errors

    def compute_level_bounds(self, reduced: Float64Array) -> Float64Array:
        location_row, scale_row = self._build_predictors(self.at)
        quantities = [Quantity(location_row, scale_row, float(y)) for y in reduced]
        problem, optimum = self.problem, self.optimum
        if self.request.shape_prior:
            problem = problem.reweight_prior(_INTERVAL_PRIOR_WEIGHT)
            optimum = problem.maximize_likelihood(optimum.is_free, optimum.parameters)
        bounds = self._compute_intervals(problem, optimum, quantities, self.log_likelihood_drop)
        lower, upper = problem.origin + problem.unit * bounds
        # Where the data contradict the prior, the estimate may be outside the interval of the weakened prior.
        levels = self.compute_levels(reduced)
        return np.stack([np.minimum(lower, levels), np.maximum(upper, levels)])

    def compute_coefficients(self) -> tuple[ExtremesCoefficients, CoefficientErrors]:
        """Return the coefficients in the units of the input, and their standard errors."""
        problem, size = self.problem, len(self.optimum.parameters)
        rows = np.eye(size)
        rows[[0, problem.scale_index]] = self._build_predictors(dict.fromkeys(self.at, 0.0))
        units = np.array(
            [
                *(1.0 if term.covariate is None else problem.get_slope_unit(term) for term in problem.terms),
                1.0,
            ]
        )
        units[0] = problem.unit
        values = units * (rows @ self.optimum.parameters)
        values[[0, problem.scale_index]] += problem.origin, math.log(problem.unit)
        if not np.isfinite(values).all():
            raise InvalidRequestError("A coefficient overflows. Rescale the values or the covariates.")
        errors = replace_non_finite(units * self._compute_linear_errors(rows))

        def arrange_entries(entries: list[float] | list[float | None]) -> dict[str, object]:
            named = [
                (term.covariate or "intercept", entry)
                for term, entry in zip(problem.terms, entries, strict=False)
            ]
            split = problem.scale_index
            return {"location": dict(named[:split]), "log_scale": dict(named[split:]), "shape": entries[-1]}

        return (
            ExtremesCoefficients.model_validate(arrange_entries(values.tolist())),
            CoefficientErrors.model_validate(arrange_entries(errors)),
        )

    def run_covariate_tests(self) -> Iterator[CovariateTest]:
        """Yield the likelihood-ratio test and the Bartlett-corrected profile-likelihood interval of each slope."""
        rows = np.eye(len(self.optimum.parameters))[[self.problem.terms.index(term) for term in self.slopes]]
        drop = self.log_likelihood_drop * self.compute_bartlett_factor(len(self.slopes))
        quantities = [Quantity(row, 0 * row, 0.0) for row in rows]
        intervals = self._compute_intervals(self.problem, self.optimum, quantities, drop)
        for term, interval in zip(self.slopes, intervals.T, strict=True):
            statistic = self.compute_likelihood_ratio([term])
            lower, upper = replace_non_finite(interval * self.problem.get_slope_unit(term))
            yield CovariateTest(
                parameter=term.parameter,
                covariate=str(term.covariate),
                statistic=statistic,
                p_value=float(special.chdtrc(1, statistic)),
                lower=lower,
                upper=upper,
            )

    def run_stationarity_test(self) -> StationarityTest:
        """Return the likelihood-ratio test of all the slopes together."""
        statistic, count = self.compute_likelihood_ratio(self.slopes), len(self.slopes)
        return StationarityTest(
            statistic=statistic, degrees_of_freedom=count, p_value=float(special.chdtrc(count, statistic))
        )

    def compute_likelihood_ratio(self, excluded: list[Term]) -> float:
        """Return the likelihood-ratio statistic for the hypothesis that the slopes in `excluded` are 0."""
        self._execution.report_progress()
        is_free = self.problem.build_mask(is_shape_free=self.is_shape_fitted, excluded=excluded)
        restricted = self.problem.maximize_likelihood(is_free, self.optimum.parameters)
        return max(
            2 * (self.optimum.log_likelihood - restricted.log_likelihood) / self.dependence.inflation, 0.0
        )

    def _build_predictors(self, covariates: dict[str, float]) -> Float64Array:
        """Return the rows, of shape (2, d), that map the parameters to the location and the log scale."""
        row = np.append(self.problem.build_design(covariates, 1), 0.0)
        is_location = np.arange(len(row)) < self.problem.scale_index
        return np.stack([row * is_location, row * ~is_location])

    def _compute_intervals(
        self, problem: RegressionProblem, optimum: Optimum, quantities: list[Quantity], drop: float
    ) -> Float64Array:
        """Return the profile-likelihood intervals of `quantities`, of shape (2, len(quantities))."""
        work = len(problem.data.values) * len(optimum.parameters) ** 2 * len(quantities)
        hint = "Use fewer extremes, covariates or return_periods."
        check_limit(_MAX_PROFILE_WORK, work, "operations (rows × parameters² × intervals)", hint)
        bounds = np.array(
            self._execution.map(
                lambda quantity: problem.compute_profile_interval(optimum, quantity, drop), quantities
            )
        )
        return np.where(np.isnan(bounds), [-np.inf, np.inf], bounds).T

    @cached_property
    def _covariance(self) -> Float64Array:
        """The inverse of the observed information, over the free parameters."""
        lower = self.optimum.hessian[np.ix_(self.optimum.is_free, self.optimum.is_free)]
        return np.linalg.inv(-lower - np.tril(lower, -1).T) * self.dependence.inflation

    def _compute_linear_errors(self, rows: Float64Array) -> Float64Array:
        """Return the standard error of each of `rows` times the parameters; NaN if it is fixed."""
        free_rows = rows[:, self.optimum.is_free]
        variances = ((free_rows @ self._covariance) * free_rows).sum(axis=1)
        return np.sqrt(np.where((variances > 0) & (self.shape > MIN_REGULAR_SHAPE), variances, np.nan))

    def _remove_prior(self, log_posterior: float, shape: float) -> float:
        return log_posterior - (compute_log_prior(shape) if self.request.shape_prior else 0.0)

    def _measure_dependence(self) -> Dependence:
        exceedances = self.sample.exceedances
        if exceedances is None:
            return Dependence()
        dependence = measure_dependence(exceedances, self._reduced, self.shape)
        if self.problem.is_point_process:
            return dependence._replace(inflation=max(dependence.inflation, dependence.count_inflation))
        return dependence

    def _test_shape(self) -> None:
        """Set `tail_type`, from the likelihood without the prior, and warn if the data contradict the prior."""
        problem, start = self.problem.reweight_prior(0.0), self.optimum.parameters
        free, zero_shape = (
            problem.maximize_likelihood(problem.build_mask(is_shape_free=is_free), start)
            for is_free in (True, False)
        )
        self.tail_type = self._classify_tail(
            free.log_likelihood - zero_shape.log_likelihood, free.parameters[-1]
        )
        cost = free.log_likelihood - self._remove_prior(self.optimum.log_likelihood, self.shape)
        if self.request.shape_prior and cost > _MAX_PRIOR_COST * self.dependence.inflation:
            self.warnings.append(
                f"The data contradict shape_prior: the shape is {free.parameters[-1]:.2f} without it, and "
                f"{self.shape:.2f} with it. The prior describes floods and rainfall; omit it for this series."
            )

    def _get_fitted_parameters(self) -> FittedParameters:
        """Name the parameters that the block maxima determine alone, which makes the test conservative."""
        if self.sample.block_starts is not None:
            return "none"
        return "all" if self.is_shape_fitted and not self.request.shape_prior else "location_and_scale"

    def _validate_design(self) -> None:
        required_count = MIN_EXTREMES + _MIN_EVENTS_PER_SLOPE * len(self.slopes)
        if self.sample.event_count < required_count:
            raise InvalidRequestError(
                f"The series is too short for {len(self.slopes)} covariate slopes: it has "
                f"{self.sample.event_count} extremes, and they need {required_count}. Use fewer covariates."
            )
        for name, values in self.sample.covariates.items():
            if np.ptp(values) <= 1e-14 * np.abs(values).max():
                raise InvalidRequestError(
                    f"The covariate {quote_text(name)} is constant: it is {values[0]:g} at all the extremes, so its "
                    "slope cannot be identified. Remove it."
                )
        for names in (self.request.location_covariates, self.request.scale_covariates):
            if (
                names
                and compute_min_singular_value([self.sample.covariates[name] for name in names])
                < MIN_SINGULAR_VALUE
            ):
                raise InvalidRequestError(
                    f"The covariates {format_names(names)} are collinear, so their slopes cannot be identified. "
                    "Remove one that the others determine."
                )
        if names := self.request.location_covariates:
            columns = [self.sample.values, *(self.sample.covariates[name] for name in names)]
            if compute_min_singular_value(columns) < 1e-10:
                raise InvalidRequestError(
                    f"The extremes are an exact linear function of {format_names(names)}, so the scale is 0. "
                    "Remove the covariate that repeats the values."
                )

    def _build_convergence_error(self) -> InvalidRequestError:
        hints = ["fewer covariates"] * bool(self.slopes) + ["shape_prior"] * (not self.request.shape_prior)
        cause = (
            "the shape tends to -1"
            if self.optimum.parameters[-1] < -0.9
            else "the scale of some extremes tends to 0"
        )
        return InvalidRequestError(
            f"The model cannot be identified: its likelihood has no maximum, because {cause}. Check for repeated "
            "or capped extremes, and for a covariate that isolates a few of them. "
            f"Try {', or '.join([*hints, 'a longer series'])}."
        )


def compute_min_singular_value(columns: list[Float64Array]) -> float:
    """Return the smallest singular value of the centered and normalized `columns`, none of which is constant."""
    matrix = np.column_stack([(column - column.min()) / np.ptp(column) for column in columns])
    matrix -= matrix.mean(axis=0)
    return float(np.linalg.svd(matrix / np.linalg.norm(matrix, axis=0), compute_uv=False)[-1])
