"""Expected visits to a set of transient states: the linear system to which every other problem is reduced."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from engines.core.execution import Execution
from engines.markov.solvers.dissection import MAX_FRONT_STATES, MAX_STORED_ENTRIES, compute_dissection
from engines.markov.solvers.graph_kernels import Graph, SparseMatrix
from engines.markov.solvers.gth import OpenChain, solve_gth
from engines.markov.solvers.gth_kernels import restrict_chain
from engines.markov.solvers.iteration import Visits, solve_iteratively
from schemas.common.arrays import Float64Array
from schemas.errors import NoEstimateError, TooLargeError

# An elimination of a few seconds is preferred to iteration, since it is accurate for the smallest probabilities too.
_PREFERRED_ELIMINATION_FLOPS = 1e11
# An iterative solution this accurate makes a more expensive elimination unnecessary.
_SUFFICIENT_RELATIVE_ERROR = 1e-11
# Below this sojourn time, neither the added exit probability nor underflow affects the result.
_MAX_SOJOURN_TIME = 1e265


class SojournOverflowError(NoEstimateError):
    """Some exit probabilities underflow. `sojourn_times` is largest at those states."""

    def __init__(self, sojourn_times: Float64Array) -> None:
        super().__init__(
            f"The chain passes between some of its parts less than once in {_MAX_SOJOURN_TIME:g} steps, which "
            "floating point cannot represent. Solve those parts separately."
        )
        self.sojourn_times = sojourn_times


class UnsolvableChainError(TooLargeError):
    """Neither elimination nor iteration can solve the chain within its limits."""

    def __init__(self) -> None:
        super().__init__(
            f"Eliminating this chain's states would link more than {MAX_FRONT_STATES:,} of them at once or "
            f"store over {MAX_STORED_ENTRIES:,} numbers, and it mixes too slowly to solve by iteration. "
            "Merge states, or solve its weakly coupled parts separately."
        )


def solve_expected_visits(
    transition: SparseMatrix, is_inside: NDArray[np.bool_], entries: Float64Array, execution: Execution
) -> Visits:
    """Return the expected visits to the states marked `is_inside`, before `transition` leaves them.

    `entries` holds the expected entries into each state. Every array has shape (states,).
    """
    counts, errors, sojourn_times = np.zeros((3, len(is_inside)))
    states = np.flatnonzero(is_inside)
    if not len(states):
        return Visits(counts, errors)
    (starts, targets, weights), exits = restrict_chain(Graph.from_csr(transition), states)
    chain = OpenChain(csr_array((weights, targets, starts), shape=(len(states),) * 2), exits, entries[states])
    plan = compute_dissection(chain.flows, execution)
    if plan is None or sum(front.operations for front in plan.fronts) > _PREFERRED_ELIMINATION_FLOPS:
        solution = solve_iteratively(chain, execution)
        if solution and (plan is None or solution.is_accurate(_SUFFICIENT_RELATIVE_ERROR)):
            counts[states], errors[states] = solution
            return Visits(counts, errors)
    if plan is None:
        raise UnsolvableChainError
    counts[states], sojourn_times[states] = solve_gth(chain, plan, execution)
    if sojourn_times.max() > _MAX_SOJOURN_TIME:
        raise SojournOverflowError(sojourn_times)
    return Visits(counts, errors)
