"""Evaluation of a state-space model's distributions over arrays of particles."""

from engines.core.vector_math import compute_exp
from engines.distributions import LocationScaleDistribution, create_distribution
from schemas.distributions.families import ScalarOrArray
from schemas.errors import InvalidRequestError
from schemas.sequences.expressions import FUNCTIONS, Call
from schemas.sequences.state_space import Rule

Variables = dict[str, ScalarOrArray]
"""The value of each name in an expression: a number, or one per particle."""

_VECTORIZED_CALLS = {FUNCTIONS["exp"]: Call(compute_exp, 1)}


def evaluate_parameters(rule: Rule, variables: Variables) -> dict[str, ScalarOrArray]:
    """Return the parameters of `rule` at `variables`, without validating them."""
    parameters = {
        name: value.evaluate(variables, _VECTORIZED_CALLS) for name, value in rule.expressions.items()
    }
    return parameters | rule.constants


def validate_parameters(rule: Rule, parameters: dict[str, ScalarOrArray], step: int) -> None:
    """Raise `InvalidRequestError`, naming `rule` and `step`, if any of `parameters` is out of range."""
    try:
        if rule.expressions:
            rule.family.validate_parameters(parameters, allow_zero_scale=rule.allow_zero_scale)
    except InvalidRequestError as error:
        raise InvalidRequestError(
            f"{rule.location}, at step {step} (counting from 0): {error} Make the expression valid for any "
            "value of the variables, for example with exp, abs or max."
        ) from None


def create_rule_distribution(
    rule: Rule, variables: Variables, step: int | None = None
) -> LocationScaleDistribution:
    """Return the distribution of `rule` at `variables`. With `step`, its parameters are validated."""
    parameters = evaluate_parameters(rule, variables)
    if step is not None:
        validate_parameters(rule, parameters, step)
    return create_distribution(rule.family.family, parameters)
