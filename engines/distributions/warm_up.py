"""Compiles this package's kernels."""

import numpy as np

from engines.core.random import open_stream
from engines.core.vector_math import compute_exp, compute_log
from engines.distributions.families import create_distribution


def warm_up() -> None:
    """Call every kernel signature once."""
    compute_log(compute_exp(np.zeros(1)))
    stream = open_stream(0)
    normal = create_distribution("normal", {"mean": 0.0, "sd": 1.0})
    normal.draw_samples(stream, 1)
    normal.add_log_density(0.0, np.zeros(1))
    normal.sum_tails(0.0, np.ones(1))
    create_distribution("uniform", {"low": 0.0, "high": 1.0}).draw_samples(stream, 1)
    create_distribution("poisson", {"rate": 1.0}).draw_samples(stream, 1)
