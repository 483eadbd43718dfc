"""Compile the kernels of Markov chains."""

import numpy as np
from scipy.sparse import csr_array

from engines.core.execution import Execution
from engines.markov.pagerank import compute_pagerank
from engines.markov.solvers.gth import OpenChain
from engines.markov.solvers.iteration import solve_iteratively
from engines.markov.stationary import solve_stationary
from schemas.markov.chains import StationaryRequest
from schemas.markov.pagerank import PageRankRequest


def warm_up() -> None:
    # A one-way ring is not reversible, and this one is long enough to be dissected.
    chain = {"transition": np.roll(np.eye(100), 1, axis=1)}
    for method in ("exact", "sampling"):
        request = StationaryRequest.model_validate({"chain": chain, "method": method, "samples": 100})
        solve_stationary(request, Execution())
    compute_pagerank(PageRankRequest.model_validate({"edges": [(0, 1)]}), Execution())
    solve_iteratively(
        OpenChain(csr_array([[0.0, 0.5], [0.5, 0.0]]), np.full(2, 0.5), np.ones(2)), Execution()
    )
