"""Emission likelihoods: P(observation | state) for each step and state."""

from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np

from engines.sequences.hmm.emission_kernels import (
    Gaussians,
    compute_gaussian_log_likelihoods,
    compute_poisson_log_likelihoods,
    fill_whiteners,
    subtract_row_maxima,
)
from engines.sequences.hmm.kernels import BoolArray, Likelihoods
from schemas.common.arrays import Float64Array, Int64Array
from schemas.sequences.emissions import CategoricalEmission, Emission, GaussianEmission, PoissonEmission
from schemas.sequences.observations import MISSING_CODE, StepArray

LikelihoodFunction = Callable[[StepArray], Likelihoods]

# Sensor dropouts produce few distinct patterns of missing entries, and each needs as much memory as the model.
_CACHED_PATTERNS = 8


def compile_emission(emission: Emission) -> LikelihoodFunction:
    """Return the function that maps a block of observations to their likelihoods under `emission`."""
    match emission:
        case CategoricalEmission():
            return _compile_categorical(emission)
        case GaussianEmission():
            return _GaussianLikelihoods(emission).compute_likelihoods
        case PoissonEmission():
            return _compile_poisson(emission)
    return lambda rows: _convert_logs(rows, 0.0, np.isnan(rows[:, 0]))


def build_missing_likelihoods(steps: int, states: int) -> Likelihoods:
    """Return the likelihoods of `steps` missing observations, for `states` states."""
    return Likelihoods(np.full(steps, MISSING_CODE), np.zeros((1, states)), np.ones((1, states)), np.zeros(1))


def apply_labels(likelihoods: Likelihoods, labels: Int64Array) -> Likelihoods:
    """Return `likelihoods` with every state but the known one excluded at each step of `labels`, (steps,)."""
    logs = likelihoods.logs[likelihoods.rows]
    logs[(labels[:, None] != np.arange(logs.shape[1])) & (labels[:, None] != MISSING_CODE)] = -np.inf
    return _convert_logs(logs, likelihoods.log_offsets[likelihoods.rows])


def group_partial_vectors(missing: BoolArray) -> list[tuple[Int64Array, BoolArray]]:
    """Group the partly observed steps by their row of `missing`, (steps, dimensions). Returns (steps, row) pairs."""
    if not missing.any():
        return []
    steps = np.flatnonzero(missing.any(axis=1) & ~missing.all(axis=1))
    if not len(steps):
        return []
    steps = steps[np.lexsort(np.packbits(missing[steps], axis=1).T)]
    changes = np.flatnonzero(np.diff(missing[steps], axis=0).any(axis=1)) + 1
    return [(group, missing[group[0]]) for group in np.split(steps, changes)]


def _allocate_rows(step_count: int, state_count: int) -> tuple[Float64Array, Float64Array]:
    """Return `logs` and `log_offsets` for `step_count` steps, with a last row of zeros for a missing step."""
    logs, log_offsets = np.empty((step_count + 1, state_count)), np.empty(step_count + 1)
    logs[-1] = log_offsets[-1] = 0.0
    return logs, log_offsets


def _build_likelihoods(
    logs: Float64Array, log_offsets: Float64Array, is_missing: BoolArray | None = None
) -> Likelihoods:
    """Complete the filled arrays of `_allocate_rows`. `is_missing` has shape (steps,)."""
    rows = np.arange(len(logs) - 1)
    if is_missing is not None:
        rows[is_missing] = MISSING_CODE
    return Likelihoods(rows, logs, np.exp(logs), log_offsets)


def _convert_logs(
    values: StepArray, offsets: Float64Array | float, is_missing: BoolArray | None = None
) -> Likelihoods:
    """Return the likelihoods whose logarithms are `values`, (steps, states), plus `offsets`, (steps,)."""
    logs, log_offsets = _allocate_rows(len(values), values.shape[1])
    logs[:-1], log_offsets[:-1] = values, offsets
    subtract_row_maxima(logs, log_offsets)
    return _build_likelihoods(logs, log_offsets, is_missing)


def _compile_categorical(emission: CategoricalEmission) -> LikelihoodFunction:
    with np.errstate(divide="ignore"):
        table = _convert_logs(np.log(emission.table.T), 0.0)
    return lambda codes: table._replace(rows=np.asarray(codes, np.int64))


def _compile_poisson(emission: PoissonEmission) -> LikelihoodFunction:
    rates = emission.rates.reshape(len(emission.rates), -1)
    with np.errstate(divide="ignore"):
        log_rates = np.log(rates)

    def compute_likelihoods(counts: Float64Array) -> Likelihoods:
        logs, log_offsets = _allocate_rows(len(counts), len(rates))
        compute_poisson_log_likelihoods(rates, log_rates, counts, logs, log_offsets)
        return _build_likelihoods(logs, log_offsets, np.isnan(counts).all(axis=1))

    return compute_likelihoods


class _GaussianLikelihoods:
    def __init__(self, emission: GaussianEmission) -> None:
        self.means, self.covariances = emission.get_arrays()
        self.gaussians = _factorize_gaussians(self.means, self.covariances)

    @cached_property
    def factorize_marginals(self) -> Callable[[tuple[int, ...]], Gaussians]:
        """Maps the indices of the observed entries to their marginal distributions."""
        means, covariances = self.means, self.covariances

        @lru_cache(_CACHED_PATTERNS)
        def factorize_pattern(observed: tuple[int, ...]) -> Gaussians:
            return _factorize_gaussians(
                means.take(observed, axis=1), covariances[:, observed][:, :, observed]
            )

        return factorize_pattern

    def compute_likelihoods(self, values: Float64Array) -> Likelihoods:
        logs, log_offsets = _compute_log_densities(self.gaussians, values)
        missing = np.isnan(values)
        if not missing.any():
            return _build_likelihoods(logs, log_offsets)
        for steps, pattern in group_partial_vectors(missing):
            observed = tuple(np.flatnonzero(~pattern).tolist())
            marginal_logs, marginal_offsets = _compute_log_densities(
                self.factorize_marginals(observed), values[steps].take(observed, axis=1)
            )
            logs[steps], log_offsets[steps] = marginal_logs[:-1], marginal_offsets[:-1]
        return _build_likelihoods(logs, log_offsets, missing.all(axis=1))


def _factorize_gaussians(means: Float64Array, covariances: Float64Array) -> Gaussians:
    whiteners, constants = np.zeros(covariances.shape), np.empty(len(means))
    fill_whiteners(np.ascontiguousarray(covariances), whiteners, constants)
    return Gaussians(means, whiteners, constants)


def _compute_log_densities(gaussians: Gaussians, values: Float64Array) -> tuple[Float64Array, Float64Array]:
    logs, log_offsets = _allocate_rows(len(values), len(gaussians.means))
    compute_gaussian_log_likelihoods(gaussians, values, logs, log_offsets)
    return logs, log_offsets
