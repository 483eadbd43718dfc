"""Blocked Gibbs sampling (Geman and Geman, 1984), in many chains from dispersed initial states.

A sweep redraws the upstream nodes block by block, and then the downstream nodes from their own tables. If
the upstream nodes can be eliminated exactly they are one block, and successive sweeps are independent.

The chains are independent, so the variance of their means gives the standard error, however slowly each
mixes. That variance does not show a bias common to all chains, so the errors are reliable only if the
chains no longer depend on their initial states.
"""

import contextlib
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from engines.bayes.sampling.estimates import (
    MIN_EFFECTIVE_SAMPLES,
    UNSEEN_DRAWS,
    Estimate,
    apply_known_states,
    build_cells,
    find_unvisited_state,
    iterate_all_blocks,
)
from engines.bayes.sampling.kernels.alias_method import UInt32Array
from engines.bayes.sampling.kernels.counting import Cells, count_sweeps, sum_split_chain_moments
from engines.bayes.sampling.kernels.forward_sampling import Block, Cases, Program, run_program
from engines.bayes.sampling.methods.gibbs_blocks import build_sweep_steps
from engines.bayes.sampling.methods.importance import build_importance_sampler, build_support_sampler
from engines.bayes.sampling.posterior import Posterior
from engines.bayes.sampling.program import allocate_block, estimate_program_work, pack_program
from engines.bayes.sampling.weighted import WeightedSampler
from engines.core.execution import Execution
from engines.core.random import Stream, derive_stream_key, open_stream
from schemas.bayes.queries import Diagnostics, Method
from schemas.common.arrays import Float64Array, Int64Array
from schemas.errors import NoEstimateError

# The chains of a group run in SIMD lanes. This many fill the vectors, and rarely all miss a small mode.
_GROUP_CHAINS = 128
# More groups parallelise a long run, but longer chains mix better, so a group gets this many sweeps first.
_GROUP_SWEEPS = 100_000
_MAX_GROUPS = 64
# Each chain discards this many sweeps, plus a quarter of the number that it keeps.
_MIN_BURN_IN = 100
# The number of draws from which each strategy selects initial states.
_INITIAL_STATE_DRAWS = 100_000
# One strategy takes the maximum weight among this many draws: a state where the proposal is too low.
_MAX_WEIGHT_POOL_SIZE = 256
# Nanoseconds between checks for cancellation.
_WORK_BETWEEN_REPORTS = 2**24

_MAX_R_HAT = 1.05
# In standard errors. Thousands of states are tested, and none may fail by chance.
_CRITICAL_Z = 4.5

_HINT = "Request more samples, or use the method importance."


class ChainCounts(NamedTuple):
    """Sums over chains, for each cell. A chain's halves have the means m + d and m − d."""

    chains: int
    visits: Float64Array  # (cells,)
    means: Float64Array  # (2, cells): Σ m and Σ m²
    drifts: Float64Array  # (2, cells): Σ d and Σ d²

    def merge(self, other: ChainCounts, /) -> ChainCounts:
        return ChainCounts(*map(operator.add, self, other, strict=True))

    @property
    def between_variance(self) -> Float64Array:
        """The variance of a chain's mean."""
        variance: Float64Array = np.maximum(self.means[1] - self.means[0] ** 2 / self.chains, 0) / (
            self.chains - 1
        )
        return variance

    def compute_r_hat(self, sweep_count: int) -> float:
        """Return the maximum split R̂ (Gelman and Rubin, 1992). An indicator of mean m has variance m(1 −
        m).
        """
        length = max(sweep_count / (2 * self.chains), 2)
        within_variance = (
            np.maximum(self.means[0] - self.means[1] - self.drifts[1], 0) / self.chains + 1 / sweep_count
        )
        between_variance = self.between_variance + self.drifts[1] / self.chains
        return math.sqrt(max(1.0, (1 - 1 / length) * (1 + (between_variance / within_variance).max())))

    def depends_on_initial_states(self, sweep_count: int) -> bool:
        """Return whether the chains share a drift, or differ more between chains than between halves."""
        # The second term tolerates a few random visits to a rare state.
        noise = self.drifts[1] / self.chains + (_CRITICAL_Z / sweep_count) ** 2 * self.chains
        is_drifting = self.drifts[0] ** 2 > _CRITICAL_Z**2 * noise * self.chains
        is_separated = self.between_variance > noise * math.exp(_CRITICAL_Z * math.sqrt(4 / self.chains))
        return bool(is_drifting.any() or is_separated.any())


@dataclass(frozen=True)
class GibbsSampler:
    posterior: Posterior
    program: Program
    """One sweep."""
    initializers: list[WeightedSampler]
    """The importance proposal and the support sampler; empty if sweeps are independent."""
    execution: Execution
    method: Method = "gibbs"

    def _iterate_initial_states(
        self, initializer: WeightedSampler, pool_size: int, seed: int
    ) -> Iterator[Cases]:
        """Yield the maximum-weight draw of every `pool_size` draws, if its weight is positive."""
        for states, log_weights in iterate_all_blocks(initializer, _INITIAL_STATE_DRAWS, seed):
            self.execution.report_progress()
            for first in range(0, len(log_weights), pool_size):
                case = first + log_weights[first : first + pool_size].argmax()
                if log_weights[case] > -np.inf:
                    yield states[:, case]

    def initialize_chains(self, seed: int, group: int) -> tuple[Block, Stream]:
        """Initialise the chains of `group`, alternating between the strategies for initial states."""
        block = allocate_block(self.program, np.append(self.posterior.start, 0), _GROUP_CHAINS)
        if self.initializers:
            (proposal, support_sampler), key = self.initializers, int(derive_stream_key(seed, group))
            strategies = [(proposal, 1), (proposal, _MAX_WEIGHT_POOL_SIZE), (support_sampler, 1)]
            interleaved = zip_longest(
                *[self._iterate_initial_states(*strategy, key) for strategy in strategies]
            )
            initial_states = list(
                islice(
                    (case for candidates in interleaved for case in candidates if case is not None),
                    _GROUP_CHAINS,
                )
            )
            if len(initial_states) < _GROUP_CHAINS:
                raise NoEstimateError(
                    "Gibbs sampling found too few initial states consistent with the evidence. "
                    "Use the method importance."
                )
            block.states[:-1] = np.transpose(initial_states)
        return block, open_stream(seed, group)

    def _advance_chains(self, cells: Cells, block: Block, stream: Stream, sweep_count: int) -> UInt32Array:
        """Run `sweep_count` in total over the chains. Returns the visit counts, (cells, chains)."""
        visits = np.zeros((cells.size, _GROUP_CHAINS), np.uint32)
        stride = _GROUP_CHAINS * max(
            1, _WORK_BETWEEN_REPORTS // (_GROUP_CHAINS * estimate_program_work(self.program))
        )
        for sweep_offset in range(0, sweep_count, stride):
            self.execution.report_progress()
            count_sweeps(self.program, cells, block, stream, min(stride, sweep_count - sweep_offset), visits)
        return visits

    def _run_burn_in(self, sweep_count: int, seed: int, group: int) -> tuple[Block, Stream]:
        block, stream = self.initialize_chains(seed, group)
        if self.initializers:
            no_cells = Cells(np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0, np.int64), 0)
            self._advance_chains(no_cells, block, stream, _MIN_BURN_IN * _GROUP_CHAINS + sweep_count // 4)
        return block, stream

    def _count_group(self, cells: Cells, sweep_count: int, seed: int, group: int) -> ChainCounts:
        block, stream = self._run_burn_in(sweep_count, seed, group)
        first_half = sweep_count // (2 * _GROUP_CHAINS) * _GROUP_CHAINS
        halves = first_half, sweep_count - first_half
        first, second = (self._advance_chains(cells, block, stream, half) for half in halves)
        sums = np.zeros((5, cells.size))
        sum_split_chain_moments(
            first, second, np.stack([_split_evenly(half, _GROUP_CHAINS) for half in halves]), sums
        )
        return ChainCounts(_GROUP_CHAINS, sums[0], sums[1:3], sums[3:])

    def list_chunks(self, sample_count: int) -> range:
        """Return the groups of chains. Their count is a power of two, which divides evenly among threads."""
        group_count = min(max(sample_count // _GROUP_SWEEPS, 1), _MAX_GROUPS)
        return range(2 ** (group_count.bit_length() - 1))

    def _get_group_sweeps(self, group: int, sample_count: int) -> int:
        return int(_split_evenly(sample_count, len(self.list_chunks(sample_count)))[group])

    def iterate_blocks(
        self, chunk: int, sample_count: int, seed: int
    ) -> Iterator[tuple[Cases, Float64Array]]:
        sweep_count = self._get_group_sweeps(chunk, sample_count)
        block, stream = self._run_burn_in(sweep_count, seed, chunk)
        for sweep_offset in range(0, sweep_count, _GROUP_CHAINS):
            run_program(self.program, block, stream)
            states = block.states[:-1, : sweep_count - sweep_offset].copy()
            yield states, np.zeros(states.shape[1])

    def _diagnose_convergence(
        self, counts: ChainCounts, sweep_count: int, effective_sample_size: float, r_hat: float
    ) -> str | None:
        if self.initializers and r_hat > _MAX_R_HAT:
            return f"The chains disagree (r_hat is {r_hat:.3g}): they mix too slowly."
        if effective_sample_size < MIN_EFFECTIVE_SAMPLES:
            return f"The effective sample size is only {effective_sample_size:.0f}."
        if not self.initializers:
            return None
        if counts.depends_on_initial_states(sweep_count):
            return "The chains still depend on their initial states."
        state = find_unvisited_state(self.posterior, counts.visits, 1 / effective_sample_size)
        return state and f"No chain reached {state}, which the evidence may favour."

    def _compare_with_importance(
        self, probabilities: Float64Array, errors: Float64Array, draw_count: int, seed: int
    ) -> str | None:
        """Return a warning if independent draws contradict the chains, which may all have missed a mode."""
        with contextlib.suppress(NoEstimateError):
            proposal = replace(self.initializers[0], search_log_max_weight=lambda: -math.inf)
            other = proposal.estimate_posterior(
                draw_count, False, int(derive_stream_key(seed)), self.execution, 0.0
            )
            states = len(other.probabilities)
            differences = abs(probabilities[:states] - other.probabilities)
            if (differences > _CRITICAL_Z * np.hypot(errors[:states], other.std_errors)).any():
                return (
                    "Importance sampling gives a different result, so the chains may all have missed a mode."
                )
        return None

    def estimate_posterior(
        self, sample_count: int, joint: bool, seed: int, execution: Execution, progress_end: float = 1.0
    ) -> Estimate:
        cells = build_cells(self.posterior, joint, upstream=bool(self.initializers))
        counts = execution.map_reduce(
            ChainCounts,
            lambda group: self._count_group(cells, self._get_group_sweeps(group, sample_count), seed, group),
            self.list_chunks(sample_count),
            (0, progress_end),
        )
        probabilities = counts.visits / sample_count
        independent = (probabilities * (1 - probabilities) + UNSEEN_DRAWS**2 / sample_count) / sample_count
        variances = np.maximum(
            independent, counts.between_variance / counts.chains if self.initializers else 0.0
        )
        effective_sample_size, r_hat = (
            sample_count * float((independent / variances).min()),
            counts.compute_r_hat(sample_count),
        )
        error_floor = UNSEEN_DRAWS / effective_sample_size
        probabilities, errors = apply_known_states(
            self.posterior, probabilities, np.maximum(np.sqrt(variances), error_floor)
        )
        warning = self._diagnose_convergence(counts, sample_count, effective_sample_size, r_hat)
        if self.initializers and not warning:
            warning = self._compare_with_importance(probabilities, errors, sample_count, seed)
        diagnostics = Diagnostics(
            samples=sample_count,
            effective_samples=effective_sample_size,
            reliable=warning is None,
            advice=warning and f"{warning} {_HINT}",
            r_hat=r_hat,
        )
        return Estimate(probabilities, errors, None, diagnostics, error_floor)


def _split_evenly(total: int, part_count: int) -> Int64Array:
    """Split `total` into `part_count` nearly equal integers, the larger first."""
    return (total + np.arange(part_count)[::-1]) // part_count


def build_small_block_gibbs_sampler(proposal: WeightedSampler, execution: Execution) -> GibbsSampler:
    """Build a sampler for the posterior of `proposal`, whose draws initialise and cross-check the chains."""
    posterior = proposal.posterior
    initializers = [proposal, build_support_sampler(posterior, execution)]
    steps = build_sweep_steps(posterior, execution) + posterior.downstream_steps
    program = pack_program(steps, np.append(posterior.network.arrays.cardinalities, 1))
    return GibbsSampler(posterior, program, initializers, execution)


def build_gibbs_sampler(posterior: Posterior, execution: Execution) -> GibbsSampler:
    """Build a sampler for `posterior`, with the upstream nodes as one block if they can be drawn exactly."""
    proposal = build_importance_sampler(posterior, execution)
    if proposal.is_uniform:
        return GibbsSampler(posterior, proposal.program, [], execution)
    return build_small_block_gibbs_sampler(proposal, execution)
