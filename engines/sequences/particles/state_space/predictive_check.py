"""Detection of a jump or a rare state that no particle of a bootstrap filter reached.

The weights then stay uniform, but the observations are improbable under the filter's own prediction. If the filter
is right, the normal scores of the predictive cdf are independent N(0, 1) (Rosenblatt, 1952). A bank of CUSUM
statistics (Page, 1954) tests them against shifts of the mean and increases of the variance.
"""

import math
from statistics import NormalDist

import numpy as np

from engines.core.jit import kernel
from engines.distributions import LocationScaleDistribution
from schemas.common.arrays import Float64Array

_MEAN_SHIFTS = np.array([-4, -2, -1, -0.5, 0.5, 1, 2, 4, 0, 0])
_SD_RATIOS = np.array([1, 1, 1, 1, 1, 1, 1, 1, 2, 5.0])
# The log-likelihood ratio of each alternative is a quadratic polynomial in the score.
_COEFFICIENTS = np.column_stack(
    [-np.log(_SD_RATIOS) - _MEAN_SHIFTS**2 / 2, _MEAN_SHIFTS, (1 - _SD_RATIOS**-2) / 2]
)
CUSUM_COUNT = len(_MEAN_SHIFTS)
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_STANDARD_NORMAL = NormalDist()
_EQUAL_WEIGHTS = np.ones(1)


def compute_normal_score(
    distribution: LocationScaleDistribution, value: float, weights: Float64Array | None, step: int
) -> float:
    """Return the normal score of `value` under the mixture of `distribution` over particles with `weights`."""
    weights = _EQUAL_WEIGHTS if weights is None else weights
    lower, upper = distribution.sum_tails(value, weights)
    if distribution.discrete:
        # A quasi-random position within the atom at `value` makes the cdf uniform.
        fraction = (step + 1) * _GOLDEN_RATIO % 1
        previous_lower, previous_upper = distribution.sum_tails(value - 1, weights)
        lower = (1 - fraction) * previous_lower + fraction * lower
        upper = (1 - fraction) * previous_upper + fraction * upper
    if not lower + upper > 0:
        return math.inf
    return math.copysign(
        _STANDARD_NORMAL.inv_cdf(max(min(lower, upper) / (lower + upper), 1e-300)), lower - upper
    )


@kernel
def update_cusums(cusums: Float64Array, score: float, step: int, particle_count: int) -> bool:
    """Add the normal `score` at `step` to `cusums`, (`CUSUM_COUNT`,). Returns whether one is significant.

    An event that `particle_count` particles miss has a probability below about 1 / `particle_count`, so it
    matters once its likelihood ratio exceeds that count. The threshold grows slowly, to bound false alarms.
    """
    score = min(max(score, -40.0), 40.0)
    maximum = 0.0
    for index in range(CUSUM_COUNT):
        constant, linear, quadratic = _COEFFICIENTS[index]
        cusums[index] = max(cusums[index] + constant + score * (linear + score * quadratic), 0.0)
        maximum = max(maximum, cusums[index])
    is_significant = maximum > math.log(max(particle_count, 1_000) * (20 + step / 5))
    if is_significant:
        cusums.fill(0.0)
    return is_significant
