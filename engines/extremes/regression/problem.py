"""The design of an extreme-value regression, in units that make the fit independent of those of the input."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from typing import Literal, NamedTuple, Self

import numpy as np

from engines.distributions import compute_generalized_log
from engines.extremes.regression.likelihood_kernels import LikelihoodData, evaluate_log_likelihood
from engines.extremes.regression.newton_kernels import (
    Iterate,
    Quantity,
    find_profile_bound,
    maximize_likelihood,
)
from engines.extremes.series import BoolArray, ExtremeSample
from engines.extremes.stationary import compress_sample, estimate_parameters
from schemas.common.arrays import Float64Array
from schemas.common.base import check_limit

# The threshold rows of a point process with several covariates: a century of hourly values.
MAX_THRESHOLD_ROWS = 1_000_000
# A Newton step that gains less log-likelihood than this is the last.
_TOLERANCE = 1e-10


class Term(NamedTuple):
    """A column of the design."""

    parameter: Literal["location", "log_scale"]
    covariate: str | None
    """None for the intercept."""


class Optimum(NamedTuple):
    """A maximum of the likelihood, in standardized units."""

    parameters: Float64Array
    log_likelihood: float
    """Including the log prior, if there is one."""
    hessian: Float64Array
    """Its lower triangle."""
    is_free: BoolArray
    is_converged: bool


class RegressionProblem:
    """The likelihood of a `sample` whose location and log scale are linear in `covariates`, each of shape (m,).

    The d parameters are the coefficients of `terms`, and then the shape. A GPD's location is its threshold, unless
    the location has covariates. The model is then a point process, whose location is the level that is exceeded at
    the sample's mean rate; with slopes of 0 it equals the GPD.
    """

    def __init__(
        self,
        sample: ExtremeSample,
        covariates: Mapping[str, Float64Array],
        slopes: Sequence[Term],
        has_prior: bool,
    ) -> None:
        self.sample = sample
        intercepts = [Term("location", None), Term("log_scale", None)]
        self.terms = sorted([*intercepts, *slopes], key=lambda term: term.parameter)
        self.scale_index = self.terms.index(intercepts[1])
        exceedances = sample.exceedances
        self.is_point_process = exceedances is not None and self.scale_index > 1
        self.origin = float(sample.values.min()) if exceedances is None else exceedances.threshold
        self.unit = float(sample.values.max() - self.origin)
        self._ranges = {name: (values.min(), np.ptp(values) or 1.0) for name, values in covariates.items()}
        self._centers = {
            name: self._normalize_covariate(name, values).mean() for name, values in covariates.items()
        }

        self.values = (sample.values - self.origin) / self.unit
        self.design = self.build_design(covariates, len(self.values))
        intensity_weights = np.full(len(self.values), float(exceedances is None))
        if sample.block_starts is not None:
            intensity_weights[:] = 0
            intensity_weights[sample.block_starts - 1] = 1
        self.data = LikelihoodData(
            self.values,
            np.ones_like(self.values),
            intensity_weights,
            self.design,
            self.scale_index,
            float(has_prior),
        )
        if self.is_point_process:
            self.data = self._append_threshold_rows(self.data)

    def reweight_prior(self, weight: float) -> Self:
        """Return this problem with its prior raised to the power `weight`; 0 removes it."""
        problem = copy(self)
        problem.data = self.data._replace(prior_weight=weight)
        return problem

    def build_design(self, covariates: Mapping[str, Float64Array | float], row_count: int) -> Float64Array:
        """Return the standardized design for `covariates` in their own units, of shape (`row_count`, d − 1)."""
        design = np.ones((row_count, len(self.terms)))
        columns = {
            name: self._normalize_covariate(name, covariates[name]) - center
            for name, center in self._centers.items()
        }
        for index, (_, name) in enumerate(self.terms):
            if name is not None:
                design[:, index] = columns[name]
        return design

    def build_mask(self, *, is_shape_free: bool, excluded: Sequence[Term] = ()) -> BoolArray:
        """Mark the d parameters that are estimated, which the slopes in `excluded` are not."""
        is_free = np.array([*(term not in excluded for term in self.terms), is_shape_free])
        is_free[0] = self.sample.exceedances is None or self.is_point_process
        return is_free

    def build_start(self, location: float, scale: float, shape: float) -> Float64Array:
        """Return the d parameters of the stationary model with those values, in the data's units."""
        parameters = np.zeros(len(self.terms) + 1)
        parameters[[0, self.scale_index, -1]] = (
            (location - self.origin) / self.unit,
            np.log(scale / self.unit),
            shape,
        )
        return parameters

    def evaluate_point(self, parameters: Float64Array) -> tuple[Iterate, float]:
        """Return a copy of `parameters` with the derivatives of the log-likelihood there, and its value."""
        size = len(parameters)
        iterate = Iterate(parameters.copy(), np.zeros(size), np.zeros((size, size)))
        return iterate, evaluate_log_likelihood(self.data, *iterate)

    def run_newton_method(
        self, start: tuple[Iterate, float], is_free: BoolArray, tolerance: float = _TOLERANCE
    ) -> Optimum:
        """Run Newton's method over the parameters in `is_free` from `start`, a result of `evaluate_point`."""
        iterate, value, is_converged = Iterate(*(array.copy() for array in start[0])), start[1], False
        if value > -math.inf:
            value, is_converged = maximize_likelihood(self.data, iterate, value, is_free, tolerance)
        return Optimum(iterate.parameters, value, iterate.hessian, is_free, is_converged)

    def maximize_likelihood(self, is_free: BoolArray, start: Float64Array | None = None) -> Optimum:
        """Return the maximum over the parameters in `is_free`, with the others at 0.

        With a `start`, the result is the first local maximum found. Without, it is the best from several starts.
        """
        optima = []
        for parameters in self._generate_starts(is_free, start):
            optima.append(self.run_newton_method(self.evaluate_point(parameters * is_free), is_free))
            if start is not None and optima[-1].is_converged:
                break
        return max(optima, key=lambda optimum: (optimum.is_converged, optimum.log_likelihood))

    def compute_profile_interval(self, optimum: Optimum, quantity: Quantity, drop: float) -> list[float]:
        """Return the range of `quantity` within `drop` of the log-likelihood at `optimum`; NaN for no bound."""
        return [
            find_profile_bound(
                self.data,
                Iterate(
                    optimum.parameters.copy(),
                    np.empty_like(optimum.parameters),
                    np.empty_like(optimum.hessian),
                ),
                optimum.is_free,
                quantity,
                direction,
                optimum.log_likelihood - drop,
            )
            for direction in (-1.0, 1.0)
        ]

    def compute_reduced_variates(
        self, parameters: Float64Array, values: Float64Array | float
    ) -> Float64Array:
        """Return log(1 + ξz) / ξ for the standardized `values` at each of the m rows of the sample."""
        split = self.scale_index
        locations = self.design[:, :split] @ parameters[:split]
        scales = np.exp(self.design[:, split:] @ parameters[split:-1])
        return compute_generalized_log((values - locations) / scales, float(parameters[-1]))

    def get_slope_unit(self, term: Term) -> float:
        """Return the factor that converts the standardized slope of `term` to the units of the input."""
        assert term.covariate is not None
        return float((self.unit if term.parameter == "location" else 1.0) / self._ranges[term.covariate][1])

    def _normalize_covariate(self, name: str, values: Float64Array | float) -> Float64Array:
        minimum, width = self._ranges[name]
        return np.asarray((values - minimum) / width)

    def _append_threshold_rows(self, data: LikelihoodData) -> LikelihoodData:
        """Add the point process's expected number of exceedances, summed over all observations."""
        assert self.sample.exceedances is not None
        covariates = self.sample.exceedances.observation_covariates
        row_count = len(self.sample.exceedances.observation_times)
        if len(covariates) == 1:
            [(name, values)] = covariates.items()
            minimum, width = values.min(), np.ptp(values)
            points, weights = compress_sample(np.sort(values - minimum) / width)
            covariates = {name: minimum + width * points}
        else:
            check_limit(MAX_THRESHOLD_ROWS, row_count, "values for a GPD with several covariates")
            weights = np.full(row_count, 1 / row_count)
        zeros = np.zeros_like(weights)
        return data._replace(
            values=np.append(data.values, zeros),
            density_weights=np.append(data.density_weights, zeros),
            intensity_weights=np.append(data.intensity_weights, len(self.values) * weights),
            design=np.vstack([data.design, self.build_design(covariates, len(weights))]),
        )

    def _generate_starts(self, is_free: BoolArray, start: Float64Array | None) -> Iterator[Float64Array]:
        """Yield `start`, the best fit with a shape of 0, and stationary fits to the values and their residuals."""
        if start is not None:
            yield start
        split, is_gpd = self.scale_index, self.sample.exceedances is not None
        moments = np.zeros(len(is_free))
        if not is_gpd:
            moments[:split] = np.linalg.lstsq(self.design[:, :split] * is_free[:split], self.values)[0]
        residuals = self.values - self.design[:, :split] @ moments[:split]
        # The second term keeps exp(−z) moderate for the lowest value.
        moments[split] = np.log(max(np.abs(residuals).mean(), -residuals.min() / 5))
        if not is_free[-1]:
            yield moments
            return
        yield self.run_newton_method(self.evaluate_point(moments), np.append(is_free[:-1], False)).parameters

        candidates = [(np.zeros(len(is_free)), self.values)]
        if not is_gpd and is_free[1:split].any():
            candidates.append((moments, residuals))
        for parameters, values in candidates:
            if estimate := estimate_parameters(self.sample.select_events(values), 0.0 if is_gpd else None):
                location, scale, shape = estimate
                parameters[[0, split, -1]] = parameters[0] + location, np.log(scale), shape
                yield parameters
