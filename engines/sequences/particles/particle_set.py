"""Weighted particles, with the running likelihood and the genealogy that estimates their error.

A *lineage* is the set of descendants of one batch of an earlier step. Systematic resampling keeps it contiguous, so
a partition into lineages is a row of boundaries. The variance of the lineages' weights estimates the variance of
the log-likelihood since that step (Chan and Lai, 2013), and also the reciprocal of the number of ancestors.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from engines.sequences.particles.dynamics import Dynamics, Particles
from engines.sequences.particles.kernels import (
    BATCH_COUNT,
    UInt32Array,
    assign_tail_bins,
    compute_lineage_variance,
    compute_oversampling_factors,
    decay_memory,
    resample_systematic,
    split_by_weight,
    sum_weights,
    summarize_continuous,
)
from schemas.common.arrays import Float64Array, Int64Array

# The rows of `ParticleSet.lineages`.
_LIKELIHOOD, _OLDER, _NEWER = range(3)
# The likelihood's lineages are reset once their weights vary by about 50%, after which the estimator saturates.
_MAX_LINEAGE_VARIANCE = 0.25 / BATCH_COUNT
# The newer lineages replace the older once their ancestors explain less than this of every variable's variance.
_MIN_MEMORY = 0.25
_QUANTILE_BIN_NATS = 1.5
_EQUAL_WEIGHTS = np.empty(0)


@lru_cache(8)
def compute_batch_boundaries(count: int) -> Int64Array:
    """Return the `BATCH_COUNT` + 1 boundaries that split `count` particles into equal batches."""
    return np.arange(BATCH_COUNT + 1) * count // BATCH_COUNT


def _assign_quantile_bins(values: Float64Array, weights: Float64Array) -> Int64Array:
    """Bin `values`, (particles,), by side and by the logarithm of their tail probability under `weights`.

    Unlike the distance from the mean, this separates the values of a tail that ends at a bound.
    """
    order = values.argsort()
    sorted_weights = weights[order] / weights.sum()
    lower, upper = sorted_weights.cumsum(), sorted_weights[::-1].cumsum()[::-1]
    depths = -np.log(np.clip(np.minimum(lower, upper), 1e-100, 1.0))
    bins = np.empty(len(values), np.int64)
    bins[order] = 2 * (depths / _QUANTILE_BIN_NATS).astype(np.int64) + (upper < lower)
    return bins


@dataclass
class ParticleSet:
    """The complete state of the filter, so that a series processed in chunks gives identical results."""

    step: int
    values: Particles
    log_weights: Float64Array
    log_scale: float
    """The likelihood so far is exp(`log_scale`) times the mean weight."""
    log_variance: float
    """The variance of its logarithm, up to the last reset of its lineages."""
    lineages: Int64Array
    """(3, batches + 1): the likelihood's partition, and two that span the variables' autocorrelation time."""
    memory: Float64Array
    """(variables,): the fraction of each variance that the ancestors of the newer lineages still explain."""
    reference: Float64Array
    """The state of the check that runs beside the particles."""
    advice: str | None = None
    """Set at the first unreliable step, since every later step depends on it."""
    last_collapse: int | None = None

    @classmethod
    def create_initial(cls, dynamics: Dynamics, count: int) -> Self:
        """Return `count` particles for `dynamics`, before the first observation."""
        variable_count = len(dynamics.variables)
        return cls(
            step=0,
            values=np.zeros((variable_count, count), dynamics.dtype),
            log_weights=np.zeros(count),
            log_scale=0.0,
            log_variance=0.0,
            lineages=np.tile(compute_batch_boundaries(count), (3, 1)),
            memory=np.ones(variable_count),
            reference=dynamics.create_reference_state(),
        )

    def estimate_log_likelihood(self, weights: Float64Array) -> tuple[float, float]:
        """Return the log-likelihood, and its variance since the last reset of its lineages."""
        total, variance = compute_lineage_variance(weights, self.lineages[_LIKELIHOOD])
        return self.log_scale + math.log(total / len(weights)), variance

    def estimate_path_degeneracy(self, weights: Float64Array) -> float:
        """Return the reciprocal of the effective number of ancestors, within the autocorrelation time."""
        return compute_lineage_variance(weights, self.lineages[_OLDER])[1]

    def estimate_lineage_errors(self, weights: Float64Array, typical_index: int) -> Float64Array:
        """Return the squared errors of the continuous variables' means, (variables,), with lineages as batches.

        Oversampling spreads the descendants of a few tail particles over many equal batches, which hides their error.
        """
        masses, summary = np.empty(BATCH_COUNT), np.empty((3, len(self.values)))
        sum_weights(weights, self.lineages[_OLDER], masses)
        summarize_continuous(self.values, weights, typical_index, self.lineages[_OLDER], masses, summary)
        return np.asarray(summary[2])

    def resample_particles(
        self, dynamics: Dynamics, weights: Float64Array, count: int, offset: float
    ) -> UInt32Array:
        """Resample `count` particles with the uniform `offset`, and return the index of each one's ancestor."""
        ancestors = np.empty(count, np.uint32)
        self.log_scale, variance = self.estimate_log_likelihood(weights)
        if dynamics.oversamples_tails:
            bins = self.values if dynamics.state_counts else assign_tail_bins(self.values, weights)
            for variable in dynamics.bounded_variables:
                bins[variable] = _assign_quantile_bins(self.values[variable], weights)
            factors = compute_oversampling_factors(bins, weights)
            resample_systematic(weights * factors, offset, ancestors)
            new_weights = 1 / factors.take(ancestors)
            self.log_weights = np.log(new_weights)
        else:
            resample_systematic(weights, offset, ancestors)
            self.log_weights = np.zeros(count)
        self.lineages = ancestors.searchsorted(self.lineages.astype(np.uint32))
        if variance > _MAX_LINEAGE_VARIANCE:
            self.lineages[_LIKELIHOOD] = (
                split_by_weight(new_weights)
                if dynamics.oversamples_tails
                else compute_batch_boundaries(count)
            )
            self.log_variance += variance
        return ancestors

    def replace_values(
        self,
        dynamics: Dynamics,
        ancestors: UInt32Array,
        current: Particles,
        weights: Float64Array,
        typical_index: int,
    ) -> None:
        """Store the `current` values, and renew the lineages once their ancestors are forgotten.

        `typical_index` is the index of the particle with the largest of `weights`.
        """
        is_weighted = dynamics.oversamples_tails
        sample = (weights, typical_index) if is_weighted else (_EQUAL_WEIGHTS, 0)
        if decay_memory(self.values, ancestors, current, *sample, self.memory) < _MIN_MEMORY:
            self.lineages[_OLDER] = self.lineages[_NEWER]
            self.lineages[_NEWER] = (
                split_by_weight(weights) if is_weighted else compute_batch_boundaries(len(weights))
            )
            self.memory[:] = 1
        self.values = current

    def record_warning(self, cause: str) -> None:
        """Mark the current step as unreliable because of `cause`."""
        self.advice = self.advice or f"At step {self.step} (counting from 0) {cause}"
        self.last_collapse = self.step
