"""A proposal for state-space models that is conditioned on the observation (Doucet, Godsill and Andrieu, 2000).

Write each normal variable as mean + sd × ξ. Linearizing the normal observations in ξ gives a Gaussian conditional
distribution for each particle. It is the optimal proposal if the observations are affine; otherwise it is mixed
with the transition, which bounds the weights (Hesterberg, 1995). A Student's t variable is normal given its random
scale. Every other variable is drawn by `tail_sampling`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from engines.core.random import Stream
from engines.distributions import create_distribution, draw_open_uniforms
from engines.sequences.particles.dynamics import Particles
from engines.sequences.particles.state_space.proposal_kernels import add_normal_log_ratios, is_bounded
from engines.sequences.particles.state_space.rule_evaluation import (
    Variables,
    evaluate_parameters,
    validate_parameters,
)
from engines.sequences.particles.state_space.tail_sampling import TailSampler
from schemas.common.arrays import Float64Array
from schemas.distributions.families import MAX_POISSON_RATE, ScalarOrArray
from schemas.errors import InvalidRequestError
from schemas.sequences.state_space import Rule

# The names of the location and scale parameters of the families that the proposal treats as normal.
_LOCATION_SCALE = {"normal": ("mean", "sd"), "student_t": ("location", "scale")}
_STANDARD_NORMAL = create_distribution("normal", {"mean": 0.0, "sd": 1.0})
# Conditioning is skipped if the observations add less than this to the precision of a ξ.
_MIN_INFORMATION = 0.2
# Larger values overflow when they are squared.
_MAX_MAGNITUDE = 1e150

# A sparse row: a number or a (particles,) array for each conditioned variable.
SparseRow = dict[str, ScalarOrArray]


class ProposalPlan(NamedTuple):
    """What the proposal needs to know of the model's structure."""

    rules: Mapping[str, Rule]
    """The distribution of each variable, in the order of the particles' rows."""
    noisy_names: set[str]
    conditioned_names: dict[str, set[str]]
    """The variables that can be conditioned on each linearizable observation, by its `Rule.location`."""

    @classmethod
    def create_for_rules(
        cls, rules: Mapping[str, Rule], observation_rules: list[Rule], is_initial: bool
    ) -> Self:
        """Return the plan for `rules`, which may depend on each other's values if `is_initial`."""
        noisy_names = {name for name, rule in rules.items() if not _is_deterministic(rule)}
        free_names = noisy_names.difference(*(rule.names for rule in rules.values() if is_initial))
        conditioned_names = {
            rule.location: _get_location_names(rule) & free_names
            for rule in observation_rules
            if rule.family.family in _LOCATION_SCALE
        }
        return cls(rules, noisy_names, conditioned_names)


@dataclass
class GuidedStep:
    """The draw of one step for one chunk of particles."""

    step: int
    plan: ProposalPlan
    observations: list[tuple[Rule, float]]
    parents: Variables
    """The values on which the rules of `plan` depend."""
    variables: Variables
    """The controls, the step, and each variable's row of the new particles."""
    stream: Stream
    log_weights: Float64Array

    def draw_and_weight(self, current: Particles) -> None:
        """Fill `current`, (variables, particles), and update `log_weights`."""
        rules, noisy_names, conditioned_names = self.plan
        sampler = TailSampler(self.stream, self.log_weights, len(noisy_names))
        linearizable = [pair for pair in self.observations if pair[0].location in conditioned_names]
        candidates = set().union(*[conditioned_names[rule.location] for rule, _ in linearizable])

        rows, sds = dict(zip(rules, current, strict=True)), {}
        for name, rule in rules.items():
            parameters, family = self._evaluate_valid_parameters(rule, self.parents), rule.family.family
            if name not in noisy_names:
                create_distribution(family, parameters).draw_samples(self.stream, len(rows[name]), rows[name])
            elif family == "student_t" or (family == "normal" and name in candidates):
                rows[name][:], sds[name] = (parameters[key] for key in _LOCATION_SCALE[family])
                if family == "student_t":
                    sds[name] = sds[name] * sampler.draw_student_scales(parameters["df"])
                if name not in candidates:
                    rows[name] += sds.pop(name) * _STANDARD_NORMAL.draw_standard_samples(
                        self.stream, len(rows[name])
                    )
            else:
                sampler.draw_values(family, parameters, rows[name])
        if sds:
            self._draw_conditioned(rows, sds, linearizable, sampler)

        if not all(is_bounded(row, _MAX_MAGNITUDE) for row in rows.values()):
            is_overflow = ~(np.abs(current) < _MAX_MAGNITUDE).all(axis=0)
            if self._discard_if_negligible(is_overflow):
                current[:, is_overflow] = current[:, [is_overflow.argmin()]]
        for rule, value in self.observations:
            parameters = self._evaluate_valid_parameters(rule, self.variables)
            create_distribution(rule.family.family, parameters).add_log_density(value, self.log_weights)

    def _draw_conditioned(
        self,
        rows: dict[str, Float64Array],
        sds: dict[str, ScalarOrArray],
        observations: list[tuple[Rule, float]],
        sampler: TailSampler,
    ) -> None:
        """Add noise with `sds` to the `rows` that hold their means, conditioned on `observations`."""
        jacobian = [self._linearize_rule(rule, sds) for rule, _ in observations]
        for name in list(sds):
            information = sum(_compute_mean_square(row[name]) for row in jacobian if name in row)
            if self.plan.rules[name].family.family == "normal" and not information > _MIN_INFORMATION:
                sampler.draw_values("normal", {"mean": rows[name], "sd": sds.pop(name)}, rows[name])
        precision: dict[str, SparseRow] = {name: {name: 1.0} for name in sds}
        shifts: SparseRow = dict.fromkeys(sds, 0.0)
        is_exact = True
        for (rule, value), row in zip(observations, jacobian, strict=True):
            if not (names := [name for name in sds if name in row]):
                continue
            location, scale = _evaluate_location_scale(rule, self.variables)
            residual = (value - location) / scale
            is_exact &= rule.family.family == "normal" and _is_affine(rule, sds)
            for index, name in enumerate(names):
                shifts[name] = shifts[name] + row[name] * residual
                for other in names[index:]:
                    precision[name][other] = precision[name].get(other, 0.0) + row[name] * row[other]
        if sds:
            for name, noise in self._draw_gaussian(precision, shifts, is_exact).items():
                rows[name] += sds[name] * noise

    def _linearize_rule(self, rule: Rule, sds: Mapping[str, ScalarOrArray]) -> SparseRow:
        """Return the derivative of the standardized location of the observation `rule` by each ξ."""
        names = [name for name in sds if name in _get_location_names(rule)]
        if not names:
            return {}
        scale, row = _evaluate_location_scale(rule, self.variables)[1], {}
        location = rule.expressions[_LOCATION_SCALE[rule.family.family][0]]
        for name in names:
            if location.is_affine(sds):
                origin = {**self.variables, **dict.fromkeys(sds, 0.0)}
                slope = (location.evaluate({**origin, name: 1.0}) - location.evaluate(origin)) * sds[name]
            else:
                upper, lower = (
                    {**self.variables, name: self.variables[name] + s * sds[name]} for s in (1, -1)
                )
                slope = (location.evaluate(upper) - location.evaluate(lower)) / 2
            row[name] = np.divide(slope, scale)
        return row

    def _draw_gaussian(self, factor: dict[str, SparseRow], shifts: SparseRow, is_exact: bool) -> SparseRow:
        """Draw ξ with the precision P, whose upper triangle is `factor`, and the mean P⁻¹ `shifts`."""
        count, names = len(self.log_weights), list(factor)
        # In place, P becomes its Cholesky factor U, and `shifts` becomes U⁻ᵀ shifts.
        for name in names:
            pivot: ScalarOrArray = np.sqrt(np.maximum(factor[name].pop(name), 1.0))
            row = factor[name] = {
                other: factor[name][other] / pivot for other in names if other in factor[name]
            }
            shifts[name] = shifts[name] / pivot
            for index, other in enumerate(others := list(row)):
                shifts[other] = shifts[other] - row[other] * shifts[name]
                for third in others[index:]:
                    factor[other][third] = factor[other].get(third, 0.0) - row[other] * row[third]
            row[name] = pivot

        # Where the linearization is undefined, the particle is drawn from the transition alone.
        is_defined = np.isfinite(sum(shifts.values()) + sum(factor[name][name] for name in names))
        is_conditioned = (
            is_defined if is_exact else is_defined & (draw_open_uniforms(self.stream, count) < 0.5)
        )
        noises: SparseRow = {}
        is_mixed, log_ratio = not is_conditioned.all(), np.zeros(count)
        for name in reversed(names):
            normals, pivot = (
                _STANDARD_NORMAL.draw_standard_samples(self.stream, count),
                factor[name].pop(name),
            )
            offset = shifts[name]
            for other, entry in factor[name].items():
                offset = offset - entry * noises[other]
            noise = (offset + normals) / pivot
            if is_mixed:
                noise = np.where(is_conditioned, noise, normals)
                normals = np.where(is_conditioned, normals, pivot * noise - offset)
            noises[name] = noise
            add_normal_log_ratios(normals, noise, log_ratio)
            log_ratio -= np.log(pivot)
        if not is_exact:
            log_ratio = -np.log(0.5 + 0.5 * np.exp(-log_ratio))
        self.log_weights += log_ratio if is_defined.all() else np.where(is_defined, log_ratio, 0.0)
        return noises

    def _evaluate_valid_parameters(self, rule: Rule, variables: Variables) -> dict[str, ScalarOrArray]:
        """Evaluate `rule`. A parameter may be out of range only far in the tails, whose particles are discarded."""
        parameters = evaluate_parameters(rule, variables)
        try:
            validate_parameters(rule, parameters, self.step)
        except InvalidRequestError:
            is_invalid = np.broadcast_to(_find_invalid_particles(rule, parameters), self.log_weights.shape)
            if not self._discard_if_negligible(is_invalid):
                raise
            for name, value in parameters.items():
                if isinstance(value, np.ndarray):
                    parameters[name] = np.where(is_invalid, value[is_invalid.argmin()], value)
            validate_parameters(rule, parameters, self.step)
        return parameters

    def _discard_if_negligible(self, is_selected: NDArray[np.bool_]) -> bool:
        """Give the selected particles weight 0, if together they weigh less than one average particle."""
        weights = np.exp(self.log_weights - np.nanmax(self.log_weights))
        if is_selected.all() or np.nansum(weights[is_selected]) > np.nanmean(weights):
            return False
        self.log_weights[is_selected] = -np.inf
        return True


def _compute_mean_square(values: ScalarOrArray) -> float:
    return float(values @ values / len(values) if isinstance(values, np.ndarray) else values * values)


def _is_deterministic(rule: Rule) -> bool:
    return rule.constants.get("sd", rule.constants.get("scale")) == 0


def _get_location_names(rule: Rule) -> set[str]:
    expression = rule.expressions.get(_LOCATION_SCALE[rule.family.family][0])
    return expression.names if expression else set()


def _evaluate_location_scale(rule: Rule, variables: Variables) -> tuple[ScalarOrArray, ScalarOrArray]:
    parameters = evaluate_parameters(rule, variables)
    location_name, scale_name = _LOCATION_SCALE[rule.family.family]
    return parameters[location_name], np.float64(parameters[scale_name])


def _is_affine(rule: Rule, names: Collection[str]) -> bool:
    """Whether the mean of the normal `rule` is affine in `names`, and its sd does not depend on them."""
    mean, sd = rule.expressions.get("mean"), rule.expressions.get("sd")
    return (mean is None or mean.is_affine(names)) and (sd is None or sd.names.isdisjoint(names))


def is_linear_gaussian(rules: list[Rule], variables: list[str]) -> bool:
    """Whether all `rules` are normal, with means that are affine in `variables` and sds that are free of them."""
    return all(rule.family.family == "normal" and _is_affine(rule, variables) for rule in rules)


def _find_invalid_particles(rule: Rule, parameters: Mapping[str, ScalarOrArray]) -> NDArray[np.bool_]:
    is_valid = np.ones(1, np.bool_)
    for name, value in parameters.items():
        is_valid = is_valid & np.isfinite(value)
        if name in rule.family.positive_parameters:
            is_valid = is_valid & (
                value >= 0 if rule.allow_zero_scale and name in ("sd", "scale") else value > 0
            )
    if rule.family.family == "poisson":
        is_valid = is_valid & (parameters["rate"] >= 0) & (parameters["rate"] <= MAX_POISSON_RATE)
    if rule.family.family == "uniform":
        is_valid = is_valid & (parameters["low"] < parameters["high"])
    return ~is_valid
