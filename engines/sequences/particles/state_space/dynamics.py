"""Particles for a state-space model."""

import math

import numpy as np

from engines.core.random import Stream
from engines.sequences.particles.dynamics import Dynamics, Particles, StepFunction
from engines.sequences.particles.state_space.guided_proposal import (
    GuidedStep,
    ProposalPlan,
    is_linear_gaussian,
)
from engines.sequences.particles.state_space.predictive_check import (
    CUSUM_COUNT,
    compute_normal_score,
    update_cusums,
)
from engines.sequences.particles.state_space.rule_evaluation import Variables, create_rule_distribution
from schemas.common.arrays import Float64Array
from schemas.errors import ImpossibleEvidenceError
from schemas.sequences.observations import Series
from schemas.sequences.state_space import STEP, StateSpaceModel

_NON_NEGATIVE_FAMILIES = ("lognormal", "exponential", "gamma", "weibull")
# A normal score is estimated from this many particles, and from all of them if it is larger than the limit.
_SCORE_SAMPLE_SIZE = 64
_MAX_SAMPLED_SCORE = 2.5
# The log density that stands for a point mass.
_POINT_MASS_LOG_DENSITY = 1e3


class StateSpaceDynamics(Dynamics):
    """With `is_guided` the proposal is `guided_proposal`'s; otherwise it is the transition."""

    dtype = np.float64

    def __init__(self, model: StateSpaceModel, is_guided: bool) -> None:
        self.variables, self.rules, self.control_names = list(model.initial), model.rules, model.control_names
        self.is_guided = self.oversamples_tails = is_guided
        self.bounded_variables = tuple(
            index
            for index, name in enumerate(self.variables)
            if model.transition[name].family not in ("normal", "student_t", "poisson")
        )
        # A linear Gaussian posterior has one mode, so there is no other for the particles to miss.
        is_unimodal = is_linear_gaussian(
            [rule for rule_group in self.rules for rule in rule_group], self.variables
        )
        self.has_noiseless_variable = not is_unimodal and any(
            getattr(family, "sd", None) == 0 for family in model.transition.values()
        )
        self.checks_prediction = not is_guided and not is_unimodal
        self._initial_plan, self._transition_plan = (
            ProposalPlan.create_for_rules(
                dict(zip(self.variables, rules, strict=True)), self.rules.observation, is_initial
            )
            for rules, is_initial in ((self.rules.initial, True), (self.rules.transition, False))
        )

    def create_reference_state(self) -> Float64Array:
        return np.zeros(len(self.rules.observation) * CUSUM_COUNT * self.checks_prediction)

    def _bind_variables(self, particles: Particles, step: int, series: Series, index: int) -> Variables:
        variables: Variables = {name: particles[row] for row, name in enumerate(self.variables)}
        variables[STEP] = float(step)
        if series.controls is not None:
            variables.update(zip(self.control_names, series.controls[index].tolist(), strict=True))
        return variables

    def prepare_step(
        self, step: int, series: Series, index: int, reference_state: Float64Array
    ) -> StepFunction:
        values = series.values[index].tolist()
        observations = [
            pair for pair in zip(self.rules.observation, values, strict=True) if not math.isnan(pair[1])
        ]
        for rule, value in observations:
            if value < 0 and rule.family.family in _NON_NEGATIVE_FAMILIES:
                raise ImpossibleEvidenceError(
                    f"{rule.location} at step {step} (counting from 0) is {value:g}, and its "
                    f"{rule.family.family} distribution has no values below 0. Correct it, or make it null."
                )
        rules = self.rules.transition if step else self.rules.initial
        plan = self._transition_plan if step else self._initial_plan

        def propagate_and_weight_particles(
            previous: Particles, stream: Stream, current: Particles, log_weights: Float64Array
        ) -> None:
            # At step 0 a variable may depend on those drawn before it.
            variables = self._bind_variables(current, step, series, index)
            parents = self._bind_variables(previous, step, series, index) if step else variables
            if self.is_guided:
                GuidedStep(step, plan, observations, parents, variables, stream, log_weights).draw_and_weight(
                    current
                )
                return
            for row, rule in enumerate(rules):
                create_rule_distribution(rule, parents, step).draw_samples(
                    stream, len(log_weights), current[row]
                )
            for rule, value in observations:
                create_rule_distribution(rule, variables, step).add_log_density(value, log_weights)

        def check_prediction(particles: Particles, weights: Float64Array | None) -> str | None:
            warning, count = None, particles.shape[1]
            for position, (rule, value) in enumerate(zip(self.rules.observation, values, strict=True)):
                if math.isnan(value):
                    continue
                for stride in (max(count // _SCORE_SAMPLE_SIZE, 1), 1):
                    sample = self._bind_variables(
                        np.ascontiguousarray(particles[:, ::stride]), step, series, index
                    )
                    sample_weights = None if weights is None else weights[::stride]
                    score = compute_normal_score(
                        create_rule_distribution(rule, sample), value, sample_weights, step
                    )
                    if abs(score) < _MAX_SAMPLED_SCORE:
                        break
                if update_cusums(reference_state[position * CUSUM_COUNT :][:CUSUM_COUNT], score, step, count):
                    warning = (
                        f"{rule.location[0].lower()}{rule.location[1:]} is improbable under the filter's prediction, "
                        "as after a jump or a rare event that no particle reached. "
                        'Use "method": "auto", or check the model.'
                    )
            return warning

        return StepFunction(
            propagate_and_weight_particles,
            check_prediction=check_prediction if self.checks_prediction else None,
        )

    def compute_transition_log_density(
        self, step: int, series: Series, previous: Particles, current: Particles
    ) -> Float64Array:
        parents, log_density = self._bind_variables(previous, step, series, step), np.zeros(current.shape[1])
        for rule, values in zip(self.rules.transition, current, strict=True):
            distribution = create_rule_distribution(rule, parents)
            logs = distribution.compute_log_density(values)
            if not np.all(distribution.scale):
                point_masses = np.where(values == distribution.location, _POINT_MASS_LOG_DENSITY, -np.inf)
                logs = np.where(distribution.scale == 0, point_masses, logs)
            log_density += logs
        return log_density
