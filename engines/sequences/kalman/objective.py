"""The objective of a fit: the negative log-likelihood, by the prediction-error decomposition (Harvey, 1989)."""

import math
from dataclasses import replace

import numpy as np

from engines.core.execution import Execution
from engines.sequences.kalman.kalman_filter import KalmanState, compile_system, compute_inputs
from engines.sequences.kalman.kernels import LinearSystem
from engines.sequences.kalman.likelihood_kernels import compute_univariate_log_likelihood
from engines.sequences.kalman.parameterization import Parameter, build_model, scale_variances
from schemas.common.arrays import Float64Array
from schemas.errors import ImpossibleEvidenceError, InvalidRequestError
from schemas.sequences.kalman import LinearGaussianModel
from schemas.sequences.observations import Series

_BLOCK_WORK = 2**26
_MAX_UNINTERRUPTED_WORK = 2**28


class Objective:
    """The negative log-likelihood of `series` as a function of θ.

    It omits the terms of the diffuse observations. They are constant unless the system matrices are free, and
    then they would make the likelihood unbounded.
    """

    def __init__(
        self, template: LinearGaussianModel, parameters: list[Parameter], series: Series, execution: Execution
    ) -> None:
        self.template, self.parameters, self.series, self.execution = template, parameters, series, execution
        self.variance_indices = [index for index, parameter in enumerate(parameters) if parameter.is_variance]
        self.initial_state = KalmanState.create_initial(template)
        self._innovations = np.empty(series.values.shape)
        self._last_evaluation: tuple[list[float], float] | None = None
        """The θ that filled `_innovations`, and its objective."""
        # The covariance form takes over after `head_length` steps, by when the prior is forgotten. 0 disables it.
        self.head_length, n = 0, template.state_count
        is_univariate = template.observed_count == 1 and series.controls is None
        if is_univariate and len(series) * n * n < _MAX_UNINTERRUPTED_WORK:
            steps = np.flatnonzero(~np.isnan(series.values))
            # After a missing step, a season recurs only in the next cycle.
            count = n if len(steps) < n or steps[n - 1] - steps[0] == n - 1 else 4 * n
            self.head_length = int(steps[count]) if len(steps) > count else 0

    def evaluate(self, theta: Float64Array) -> float:
        """Return the objective at `theta`, or infinity if the data are impossible or the filter overflows."""
        try:
            return self._evaluate_cached(theta)
        except ImpossibleEvidenceError, InvalidRequestError:
            return math.inf

    def compute_innovations(self, theta: Float64Array) -> tuple[float, Float64Array]:
        """Return the objective at `theta`, and the standardized innovations, (steps × p,), with NaN for none."""
        return self._evaluate_cached(theta), self._innovations.flatten()

    def rescale_variances(self, theta: Float64Array) -> Float64Array:
        """Return `theta` with its variances scaled by one factor, so that the innovations have unit variance."""
        scaled, factor = theta.copy(), np.nanmean(self.compute_innovations(theta)[1] ** 2)
        scaled[self.variance_indices] = scale_variances(theta[self.variance_indices], factor)
        return scaled

    def _evaluate_cached(self, theta: Float64Array) -> float:
        if self._last_evaluation is None or self._last_evaluation[0] != theta.tolist():
            # A pass that raises has overwritten some of the innovations.
            self._last_evaluation = None
            self._last_evaluation = theta.tolist(), self._run_filter(theta)
        return self._last_evaluation[1]

    def _run_filter(self, theta: Float64Array) -> float:
        self.execution.report_progress()
        model = build_model(self.template, self.parameters, theta)
        system = compile_system(model)
        if self.head_length and math.isfinite(value := self._run_covariance_form(system)):
            return value
        state, block_steps = replace(self.initial_state), max(_BLOCK_WORK // model.step_work, 1)
        for start in range(0, len(self.series), block_steps):
            self.execution.report_progress()
            block = slice(start, start + block_steps)
            inputs = compute_inputs(model, self.series.controls, block)
            self._innovations[block] = state.process_block(system, self.series.values[block], inputs, "none")[
                1
            ]
        return -float(state.log_terms[0])

    def _run_covariance_form(self, system: LinearSystem) -> float:
        state, values, innovations = replace(self.initial_state), self.series.values, self._innovations
        head, tail = slice(self.head_length), slice(self.head_length, None)
        inputs = compute_inputs(self.template, None, head)
        innovations[head] = state.process_block(system, values[head], inputs, "none")[1]
        if len(state.diffuse):
            return math.nan
        return -float(state.log_terms[0]) - compute_univariate_log_likelihood(
            system, values[tail], state.mean, state.factor.T @ state.factor, innovations[tail]
        )
