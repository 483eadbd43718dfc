"""The particle filter: sequential importance sampling with resampling (Gordon, Salmond and Smith, 1993).

Each step propagates and weights the particles. They are resampled when the effective sample size is below half
their count, or when the count changes. Each random stream derives from the seed, the step and the chunk of
particles, so the results depend neither on the thread count nor on how the series is split.
"""

import math
from collections.abc import Callable

import numpy as np

from engines.bayes import compute_offsets
from engines.core.execution import Execution
from engines.core.random import draw_uniform, open_stream
from engines.sequences.particles.dbn_dynamics import DbnDynamics
from engines.sequences.particles.degeneracy import (
    compare_with_reference,
    estimate_squared_bias,
    find_degeneracy,
)
from engines.sequences.particles.dynamics import Dynamics, Particles, StepFunction
from engines.sequences.particles.hmm_dynamics import HmmDynamics
from engines.sequences.particles.kernels import (
    BATCH_COUNT,
    UInt32Array,
    exponentiate_weights,
    sum_weights,
    summarize_continuous,
    summarize_discrete,
)
from engines.sequences.particles.particle_set import ParticleSet, compute_batch_boundaries
from engines.sequences.particles.state_space.dynamics import StateSpaceDynamics
from schemas.common.arrays import Float64Array, Int64Array
from schemas.errors import InvalidRequestError, NoEstimateError, quote_text
from schemas.sequences.dbn import DynamicNetwork
from schemas.sequences.hmm import HiddenMarkovModel
from schemas.sequences.observations import Series
from schemas.sequences.particles import (
    Estimates,
    ParticleOptions,
    ParticleResult,
    SequenceModel,
    SwarmDiagnostics,
)

# A chunk's arrays fit in the CPU cache, and are long enough to amortize the calls.
_CHUNK_PARTICLES = 2**15
_CHUNK_VALUES = 2**21
_NO_RESAMPLING = np.empty(0, np.uint32)

StepObserver = Callable[[Particles, Float64Array, UInt32Array], None]
"""Receives a step's particles, their weights, and their ancestors' indices (empty without resampling)."""


def compile_dynamics(model: SequenceModel, is_guided: bool) -> Dynamics:
    """Compile `model` with the guided proposal or, if not `is_guided`, for the bootstrap filter."""
    match model:
        case HiddenMarkovModel():
            return HmmDynamics(model, is_guided)
        case DynamicNetwork():
            return DbnDynamics(model, is_guided)
    return StateSpaceDynamics(model, is_guided)


@np.errstate(all="ignore")
def run_particle_filter(
    dynamics: Dynamics,
    particle_set: ParticleSet,
    series: Series,
    options: ParticleOptions,
    execution: Execution,
    observer: StepObserver | None = None,
) -> ParticleResult:
    """Advance `particle_set` through `series`. With an `observer`, progress is left to the caller."""
    starts = compute_column_starts(dynamics)
    row_count = len(series) if options.keep == "all" else 1
    rows, counts = np.empty((row_count, 3, starts[-1])), np.empty(row_count, np.int64)
    effective_sizes, path_degeneracies = np.empty(row_count), np.empty(row_count)
    weights, masses = np.empty_like(particle_set.log_weights), np.empty(BATCH_COUNT)
    exponentiate_weights(particle_set.log_weights, 0.0, weights)
    effective_size = sum_weights(weights, compute_batch_boundaries(len(weights)), masses)
    for index in range(len(series)):
        execution.report_progress(0.0 if observer else index / len(series))
        step, ancestors, warning = particle_set.step, _NO_RESAMPLING, None
        count = options.get_particle_count(step)
        step_function = dynamics.prepare_step(step, series, index, particle_set.reference)
        if count != len(weights) or effective_size < count / 2:
            ancestors = particle_set.resample_particles(
                dynamics, weights, count, draw_uniform(open_stream(options.seed, step))
            )
        current = _propagate_and_weight(particle_set, step_function, ancestors, options.seed, execution)
        if step_function.check_prediction:
            warning = step_function.check_prediction(current, None if len(ancestors) else weights)
        weights = weights[:count]
        typical_index = _rescale_weights(particle_set, step_function.log_factor, weights)
        particle_set.replace_values(dynamics, ancestors, current, weights, typical_index)
        if observer:
            observer(current, weights, ancestors)

        boundaries, row = compute_batch_boundaries(count), rows[index % row_count]
        effective_size = sum_weights(weights, boundaries, masses)
        counts[index % row_count], effective_sizes[index % row_count] = count, effective_size
        if step_function.reference is not None:
            summarize_discrete(current, starts, weights, boundaries, masses, row)
        elif (
            variable := summarize_continuous(current, weights, typical_index, boundaries, masses, row)
        ) >= 0:
            raise InvalidRequestError(
                f"By step {step} (counting from 0) {quote_text(dynamics.variables[variable])} has grown beyond "
                "the range of a float. Check that its transition is stable."
            )
        path_degeneracies[index % row_count] = path_degeneracy = particle_set.estimate_path_degeneracy(
            weights
        )
        warning = find_degeneracy(dynamics, effective_size, path_degeneracy, row) or warning
        if step_function.reference is not None:
            lost_state_warning = compare_with_reference(
                dynamics, effective_size, row, step_function.reference
            )
            warning = warning or lost_state_warning
        elif dynamics.oversamples_tails and dynamics.has_noiseless_variable:
            np.fmax(row[2], particle_set.estimate_lineage_errors(weights, typical_index), out=row[2])
        if warning:
            particle_set.record_warning(warning)
        particle_set.step += 1

    if dynamics.oversamples_tails and not dynamics.state_counts:
        # A mean that is dominated by a few tail particles has a skewed error, which batch means understate.
        np.maximum(rows[:, 2], rows[:, 1] / counts[:, None], out=rows[:, 2])
    rows[:, 2] += estimate_squared_bias(rows[:, 1], path_degeneracies)
    log_likelihood, variance = particle_set.estimate_log_likelihood(weights)
    variance += particle_set.log_variance
    estimates, std_errors = split_by_variable(dynamics, rows)
    return ParticleResult.model_construct(
        seed=options.seed,
        log_likelihood=log_likelihood,
        # The likelihood is unbiased, so its logarithm is too low by half the variance.
        log_likelihood_std_error=math.sqrt(variance + (variance / 2) ** 2),
        estimates=estimates,
        std_errors=std_errors,
        diagnostics=SwarmDiagnostics.model_construct(
            particles=counts,
            effective_samples=effective_sizes,
            reliable=not particle_set.advice,
            advice=particle_set.advice,
            last_collapse=particle_set.last_collapse,
        ),
    )


def _propagate_and_weight(
    particle_set: ParticleSet,
    step_function: StepFunction,
    ancestors: UInt32Array,
    seed: int,
    execution: Execution,
) -> Particles:
    """Return the next step's particles, and update the log weights."""
    values, count = particle_set.values, len(particle_set.log_weights)
    current = np.empty((len(values), count), values.dtype)
    chunk_count = math.ceil(count / min(_CHUNK_PARTICLES, _CHUNK_VALUES // len(values)))

    def process_chunk(chunk: int) -> None:
        part = slice(chunk * count // chunk_count, (chunk + 1) * count // chunk_count)
        previous = values.take(ancestors[part], axis=1) if len(ancestors) else values[:, part]
        stream = open_stream(seed, particle_set.step, chunk)
        step_function.propagate_and_weight_particles(
            previous, stream, current[:, part], particle_set.log_weights[part]
        )

    if chunk_count > 1:
        # Each thread has its own error state.
        execution.map(np.errstate(all="ignore")(process_chunk), range(chunk_count))
    else:
        process_chunk(0)
    return current


def _rescale_weights(particle_set: ParticleSet, log_factor: float, weights: Float64Array) -> int:
    """Scale the largest weight to 1, fill `weights`, and return the index of the largest."""
    index = int(particle_set.log_weights.argmax())
    maximum = float(particle_set.log_weights[index])
    if maximum == -math.inf:
        raise NoEstimateError(
            f"At step {particle_set.step} (counting from 0) the observation has likelihood 0 for every particle. "
            "Use more particles, or for a discrete model the exact filter; if it is an outlier, make it null."
        )
    particle_set.log_scale += maximum + float(log_factor)
    if not math.isfinite(particle_set.log_scale):
        raise InvalidRequestError(
            f"At step {particle_set.step} (counting from 0) the log-likelihood is not a finite number: the "
            "observation is too far out, or its density is infinite. Correct it, or make it null."
        )
    exponentiate_weights(particle_set.log_weights, maximum, weights)
    return index


def compute_column_starts(dynamics: Dynamics) -> Int64Array:
    """Return each variable's first column in a summary, and last the number of columns."""
    return compute_offsets(dynamics.state_counts or [1] * len(dynamics.variables))


def split_by_variable(dynamics: Dynamics, rows: Float64Array) -> tuple[Estimates, dict[str, Float64Array]]:
    """Convert `rows`, (steps, 3, columns) of means, variances and variances of the means, to a result's fields."""
    estimates: Estimates = {}
    std_errors, starts = {}, compute_column_starts(dynamics)
    for variable, name in enumerate(dynamics.variables):
        columns = slice(starts[variable], starts[variable + 1]) if dynamics.state_counts else variable
        means, variances, squared_errors = (rows[:, part, columns] for part in range(3))
        if dynamics.state_counts:
            estimates[name] = {"probabilities": means.copy()}
        else:
            estimates[name] = {"mean": means.copy(), "sd": np.sqrt(variances)}
        std_errors[name] = np.sqrt(squared_errors)
    return estimates, std_errors
