"""A search for large importance weights that a proposal has not drawn.

A proposal that nearly misses a mode of the posterior shows no sign of it in its own draws. Short Gibbs
chains depend on the proposal only for some initial states, and converge to modes. The importance weights of
their final states estimate the maximum weight.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from engines.bayes.sampling.kernels.forward_sampling import Cases, run_program
from engines.bayes.sampling.methods.gibbs import GibbsSampler, build_small_block_gibbs_sampler
from engines.bayes.sampling.program import allocate_block
from engines.bayes.sampling.weighted import PILOT_SEED, WeightedSampler
from engines.core.execution import Execution
from engines.core.random import open_stream
from schemas.errors import NoEstimateError, TooLargeError

# The inverse temperature of each sweep. Annealed chains cross nearly deterministic tables to a broad mode;
# chains at temperature 1 stay near their initial states, and so can find a narrow one.
_ANNEALED_SCHEDULE = (*np.geomspace(0.02, 1, 24), *[1.0] * 4)
_CONSTANT_SCHEDULE = (1.0,) * 8


@dataclass
class ModeSearch:
    """Short Gibbs chains that estimate the maximum importance weight. Run lazily, once per query."""

    proposal: WeightedSampler
    execution: Execution

    @cached_property
    def gibbs_sampler(self) -> GibbsSampler:
        """The sampler whose sweeps the search runs."""
        return build_small_block_gibbs_sampler(self.proposal, self.execution)

    @cached_property
    def _final_states(self) -> Cases:
        chains, final_states = self.gibbs_sampler, []
        for group, schedule in enumerate((_ANNEALED_SCHEDULE, _CONSTANT_SCHEDULE)):
            block, stream = chains.initialize_chains(PILOT_SEED, group)
            for inverse_temperature in schedule:
                self.execution.report_progress()
                run_program(
                    chains.program._replace(logs=chains.program.logs * inverse_temperature), block, stream
                )
            final_states.append(block.states)
        return np.hstack(final_states)

    def _find_log_max_weight(self, sampler: WeightedSampler) -> float:
        try:
            final_states = self._final_states
        except NoEstimateError, TooLargeError:
            return sampler.log_bound
        # With every draw redirected to the spare slot, the program computes the weights of the given states.
        program = sampler.program._replace(nodes=np.full_like(sampler.program.nodes, len(final_states) - 1))
        block = allocate_block(program, np.zeros(len(final_states), np.int64), final_states.shape[1])
        block.states[:] = final_states
        run_program(program, block, open_stream(PILOT_SEED))
        return float(block.log_weights.max())

    def attach_to_sampler(self, sampler: WeightedSampler) -> WeightedSampler:
        """Return a copy of `sampler` that uses this search in its diagnostics."""
        return replace(sampler, search_log_max_weight=cache(partial(self._find_log_max_weight, sampler)))
