"""Diagnostics of weight and path degeneracy, under which the standard errors are invalid."""

import numpy as np

from engines.sequences.particles.dynamics import Dynamics
from engines.sequences.particles.kernels import find_degenerate_column
from schemas.common.arrays import Float64Array
from schemas.errors import quote_text

# Batch means cannot show an effective size below one particle per batch, so this must exceed the batch count.
MIN_EFFECTIVE_PARTICLES = 50
# When observations fall in the tail of the predictive distribution, the filter mean is biased. Compared with the
# Kalman filter on jumps and ramps, such runs had at most 15 effective ancestors.
_MIN_ANCESTORS = 20
# With more ancestors, the bias is about this many standard deviations divided by their number. That puts 95% of
# the estimates after a jump within two standard errors of the Kalman filter's.
_BIAS_FACTOR = 4.0
# A deviation from the reference of this many standard errors makes a run unreliable; one of the smaller number
# widens the standard error.
_MAX_Z_SCORE = 7
_MAX_UNADJUSTED_Z_SCORE = 4
# An approximate reference is used only for states with almost no particles. It must give one this probability to
# make a run unreliable.
_MIN_STATE_PARTICLES = 10
_MIN_REFERENCE_PROBABILITY = 0.05


def estimate_squared_bias(variances: Float64Array, path_degeneracies: Float64Array) -> Float64Array:
    """Return the squared bias of means with posterior `variances`, (steps, columns), given `path_degeneracies`."""
    relative_biases: Float64Array = np.minimum(_BIAS_FACTOR * path_degeneracies, 1.0)
    return variances * np.square(relative_biases[:, None])


def find_degeneracy(
    dynamics: Dynamics, effective_size: float, path_degeneracy: float, row: Float64Array
) -> str | None:
    """Return a warning if the weights or the ancestors are too concentrated. `row` is the step's summary."""
    if effective_size < MIN_EFFECTIVE_PARTICLES:
        return (
            f"the weights collapsed to about {effective_size:.0f} effective particles. Use more particles; if that "
            "observation is an outlier, make it null or give the model heavier tails."
        )
    # The tolerance is for a state whose probability is 1 up to rounding.
    if (
        column := find_degenerate_column(
            row, MIN_EFFECTIVE_PARTICLES, 1e-15 if dynamics.state_counts else 0.0
        )
    ) >= 0:
        return (
            f"the particles had collapsed: the values of {quote_variable(dynamics, column)} descend from too few "
            "ancestors. Use more particles, or give that variable more noise in its transition."
        )
    if path_degeneracy > 1 / _MIN_ANCESTORS:
        return (
            "the particles had collapsed: they descend from too few ancestors, as when the observations move faster "
            "than the transition allows. Use more particles, or give the transition more noise."
        )
    return None


def compare_with_reference(
    dynamics: Dynamics, effective_size: float, row: Float64Array, reference: Float64Array
) -> str | None:
    """Raise the variances in the summary `row` to cover unsampled states, given the `reference` marginals.

    Returns a warning if the evidence points to a state that the particles have lost.
    """
    probabilities, variances = row[0], row[2]
    floors = (reference * (1 - reference) + 1 / effective_size) / effective_size
    np.maximum(variances, np.where(probabilities == reference, 0.0, floors), out=variances)
    squared_errors = (probabilities - reference) ** 2
    is_deviant = squared_errors > _MAX_UNADJUSTED_Z_SCORE**2 * variances
    if not is_deviant.any():
        return None
    is_lost = squared_errors > _MAX_Z_SCORE**2 * variances
    if not dynamics.has_exact_reference:
        is_rare = (probabilities * effective_size < _MIN_STATE_PARTICLES) & (reference > probabilities)
        is_lost &= is_rare & (reference > _MIN_REFERENCE_PROBABILITY)
        # The other states of the same variable hold the probability that a rare one lacks.
        variables = np.repeat(np.arange(len(dynamics.variables)), dynamics.state_counts or 1)
        is_deviant &= np.isin(variables, variables[is_rare & is_deviant])
    variances[is_deviant] = squared_errors[is_deviant]
    if not is_lost.any():
        return None
    return (
        f"the evidence points to a state of {quote_variable(dynamics, int(is_lost.argmax()))} that too few "
        "particles reached or kept. Use more particles, or the exact filter."
    )


def quote_variable(dynamics: Dynamics, column: int) -> str:
    """Return the quoted name of the variable that owns `column` of a summary."""
    if dynamics.state_counts:
        column = int(np.searchsorted(np.cumsum(dynamics.state_counts), column, side="right"))
    return quote_text(dynamics.variables[column])
