import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from engines.distributions import create_distribution

LOCATIONS, SCALES, WEIGHTS = np.array([-3.0, 0.5, 2]), np.array([0.1, 1, 4]), np.array([0.2, 0.0, 0.8])


@pytest.fixture(params=["normal", "gumbel"])
def create_pair(request):
    """Returns our distribution and SciPy's. The normal has its own kernels, and the Gumbel uses the base class."""
    names, reference = {
        "normal": (("mean", "sd"), stats.norm),
        "gumbel": (("location", "scale"), stats.gumbel_r),
    }[request.param]
    return lambda *values: (
        create_distribution(request.param, dict(zip(names, values, strict=True))),
        reference(*values),
    )


@pytest.mark.parametrize("location", [1.0, LOCATIONS])
@pytest.mark.parametrize("scale", [2.0, SCALES])
def test_add_log_density_broadcasts_parameters(create_pair, location, scale):
    distribution, reference = create_pair(location, scale)
    totals = np.arange(3.0)
    distribution.add_log_density(1.5, totals)
    assert_allclose(totals, np.arange(3) + reference.logpdf(1.5), rtol=1e-13)


@pytest.mark.parametrize("location", [1.0, LOCATIONS])
@pytest.mark.parametrize("x", [-2.9, 100.0])
def test_sum_tails_is_accurate_in_both_tails(create_pair, location, x):
    distribution, reference = create_pair(location, SCALES)
    expected = WEIGHTS @ reference.cdf(x), WEIGHTS @ reference.sf(x)
    assert_allclose(distribution.sum_tails(x, WEIGHTS), expected, rtol=1e-11)
