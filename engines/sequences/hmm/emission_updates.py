"""The M-step of Baum-Welch for each emission family. A state with no expected visits keeps its parameters."""

from collections.abc import Collection

import numpy as np
from scipy.sparse import csr_array

from engines.core.execution import Execution
from engines.sequences.hmm.emissions import group_partial_vectors
from engines.sequences.hmm.kernels import BoolArray
from engines.sequences.hmm.update_kernels import estimate_gaussian, find_singular_covariances
from schemas.common.arrays import Float64Array, Int64Array
from schemas.sequences.emissions import CategoricalEmission, Emission, GaussianEmission, PoissonEmission
from schemas.sequences.hmm_fit import CovarianceType, HmmFitRequest
from schemas.sequences.observations import StepArray


def _divide_or_keep(sums: Float64Array, totals: Float64Array, previous: Float64Array) -> Float64Array:
    """Return `sums` / `totals`, with the entry of `previous` where the total is 0."""
    return np.divide(sums, totals, out=previous.copy(), where=totals > 0)


def get_covariance_type(emission: GaussianEmission, request: HmmFitRequest) -> CovarianceType:
    """Return the request's `covariance_type`, or by default the form of `emission`."""
    return request.covariance_type or ("diagonal" if emission.is_diagonal else "full")


def update_emission(
    emission: Emission,
    values: StepArray,
    weights: Float64Array,
    request: HmmFitRequest,
    execution: Execution,
) -> tuple[Emission, list[int]]:
    """Return the emission that maximizes the likelihood of `values` with `weights`, (steps, states).

    `values` has no missing step. Also returns the states whose covariance estimate is singular.
    """
    if {"emission", "table", "rates"}.intersection(request.fixed) or not len(values):
        return emission, []
    match emission:
        case CategoricalEmission():
            shape = len(values), len(emission.symbols)
            indicators = csr_array((np.ones(len(values)), values, np.arange(len(values) + 1)), shape=shape)
            counts = np.asarray(indicators.T @ weights, np.float64).T * (emission.table > 0)
            table = _divide_or_keep(counts, counts.sum(axis=1, keepdims=True), emission.table)
            return emission.model_copy(update={"table": table}), []
        case PoissonEmission():
            is_observed = ~np.isnan(values)
            sums, totals = weights.T @ np.where(is_observed, values, 0.0), weights.T @ is_observed
            rates = _divide_or_keep(sums, totals, emission.rates.reshape(sums.shape))
            return emission.model_copy(update={"rates": rates.reshape(emission.rates.shape)}), []
        case GaussianEmission():
            covariance_type = get_covariance_type(emission, request)
            return _update_gaussians(emission, values, weights, covariance_type, request.fixed, execution)
    return emission, []


def _format_covariances(
    emission: GaussianEmission, covariances: Float64Array, covariance_type: CovarianceType
) -> Float64Array | list[Float64Array]:
    """Convert `covariances`, (states, dimensions, dimensions), to the form in which `emission` reports them."""
    if isinstance(emission.covariances, np.ndarray) and emission.covariances.ndim == 1:
        return covariances.ravel()
    return (
        covariances.diagonal(axis1=1, axis2=2).copy() if covariance_type == "diagonal" else list(covariances)
    )


@np.errstate(all="ignore")
def _update_gaussians(
    emission: GaussianEmission,
    values: Float64Array,
    weights: Float64Array,
    covariance_type: CovarianceType,
    fixed: Collection[str],
    execution: Execution,
) -> tuple[Emission, list[int]]:
    previous_means, covariances = emission.get_arrays()
    means, estimates = previous_means.copy(), covariances.copy()
    partial_vectors = group_partial_vectors(np.isnan(values)) if emission.dimensions > 1 else []
    # With steps along the last axis, the inner loops are long.
    columns, weights = np.ascontiguousarray(values.T), np.ascontiguousarray(weights.T)
    totals, is_diagonal = weights.sum(axis=1), covariance_type == "diagonal"
    for state, total in enumerate(totals.tolist()):
        if not total:
            continue
        execution.report_progress()
        mean, estimate = means[state], estimates[state]
        if partial_vectors:
            columns, conditional_covariance = _impute_entries(
                values, partial_vectors, weights[state] / total, mean, covariances[state]
            )
        estimate_gaussian(columns, weights[state], total, "means" in fixed, is_diagonal, mean, estimate)
        if partial_vectors:
            estimate += np.diag(conditional_covariance.diagonal()) if is_diagonal else conditional_covariance
    update: dict[str, object] = {"means": means.reshape(emission.means.shape)}
    if "covariances" in fixed:
        return emission.model_copy(update=update), []
    if covariance_type == "tied":
        estimates[:] = np.tensordot(totals / totals.sum(), estimates, 1)
    is_singular, collapsed_states = find_singular_covariances(means, estimates), []
    if is_singular.any():
        estimates[is_singular] = covariances[is_singular]
        collapsed_states = np.flatnonzero(is_singular & (totals > 0)).tolist()
    update["covariances"] = _format_covariances(emission, estimates, covariance_type)
    return emission.model_copy(update=update), collapsed_states


def _impute_entries(
    values: Float64Array,
    partial_vectors: list[tuple[Int64Array, BoolArray]],
    fractions: Float64Array,
    mean: Float64Array,
    covariance: Float64Array,
) -> tuple[Float64Array, Float64Array]:
    """Return the transpose of `values` with each missing entry at its conditional mean.

    Also returns the conditional covariance of those entries, averaged with `fractions`, (steps,).
    """
    imputed, conditional_covariance = values.copy(), np.zeros_like(covariance)
    for steps, is_missing in partial_vectors:
        observed, missing = np.flatnonzero(~is_missing), np.flatnonzero(is_missing)
        slopes = np.linalg.solve(
            covariance[np.ix_(observed, observed)], covariance[np.ix_(observed, missing)]
        )
        imputed[np.ix_(steps, missing)] = (
            mean[missing] + (values[np.ix_(steps, observed)] - mean[observed]) @ slopes
        )
        residual = covariance[np.ix_(missing, missing)] - covariance[np.ix_(missing, observed)] @ slopes
        conditional_covariance[np.ix_(missing, missing)] += fractions[steps].sum() * residual
    return np.ascontiguousarray(imputed.T), conditional_covariance / 2 + conditional_covariance.T / 2
