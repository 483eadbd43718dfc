"""Neighborhood components analysis (Goldberger, Roweis, Hinton and Salakhutdinov, 2004), in minibatches.

Each anchor selects a neighbor j with probability pⱼ ∝ exp(−‖A xᵢ − A xⱼ‖²). Adam updates the projection A to
maximize the log probability that the neighbor is of the anchor's class.
"""

import numpy as np

from engines.core.execution import Execution
from engines.core.jit import kernel
from engines.evm.core.arrays import Float32Array, Int32Array, iterate_slices
from engines.evm.core.constants import (
    NCA_INPUT_NOISE,
    NCA_INVERSE_TEMPERATURE,
    NCA_LEARNING_RATE,
    NCA_MAX_RANK,
)
from engines.evm.core.subspace import estimate_principal_subspace

# An anchor needs enough rows of its class in the batch to have a near one.
_BATCH_ROWS_PER_CLASS, _BATCH_SIZE_RANGE = 28, (1024, 2048)
_INITIAL_SAMPLE_SIZE = 4096
_ANCHOR_COUNT = 512
_ROWS_PER_STEP = 50
_STEP_COUNT_RANGE = (40, 160)
# The weights of this many anchors stay in the processor's cache between the passes over them.
_CACHED_ANCHOR_COUNT = 32
_LANE_COUNT = 128
# Smaller weights would become subnormal, and slow every later product.
_MIN_LOGIT = -40.0


def fit_nca(points: Float32Array, codes: Int32Array, cosine: bool, execution: Execution) -> Float32Array:
    """Return a projection (dimensions, rank) for `points` (n, dimensions), centered and of mean squared norm 1.

    `codes` (n,) are their classes. With `cosine`, the projected points are normalized before they are compared.
    """
    random = np.random.default_rng(0)
    count, dimensions = points.shape
    batch_size = min(count, int(np.clip(_BATCH_ROWS_PER_CLASS * len(np.unique(codes)), *_BATCH_SIZE_RANGE)))
    sample = points[random.permutation(count)[:_INITIAL_SAMPLE_SIZE]]
    projection = estimate_principal_subspace(sample, min(dimensions, NCA_MAX_RANK, count // 3), random)
    noise = random.standard_normal((2 * batch_size, dimensions), np.float32)
    noise *= NCA_INPUT_NOISE[cosine] / np.sqrt(dimensions)
    step_count = int(np.clip(count // _ROWS_PER_STEP, *_STEP_COUNT_RANGE))
    coefficients = np.empty((min(batch_size // 2, _ANCHOR_COUNT), batch_size), np.float32)
    momentum, mean_square = np.zeros_like(projection), 0.0
    for step in range(1, step_count + 1):
        execution.report_progress()
        rows = random.choice(count, batch_size, replace=False)
        inputs = points[rows]
        inputs += noise[random.integers(batch_size) :][:batch_size]
        gradient = inputs.T @ _compute_gradient(inputs @ projection, codes[rows], cosine, coefficients)
        # All entries share one step size, so that the result does not depend on the basis.
        momentum += 0.1 * (gradient - momentum)
        mean_square += (float(np.mean(gradient**2)) - mean_square) / step
        rate = NCA_LEARNING_RATE * min(1, 2.02 - 2 * step / step_count) / (1 - 0.9**step)
        projection += rate / (dimensions * mean_square + 1e-30) ** 0.5 * momentum
    return projection


def _compute_gradient(
    projected: Float32Array, codes: Int32Array, cosine: bool, coefficients: Float32Array
) -> Float32Array:
    """Return the objective's gradient with respect to `projected` (batch, rank), up to a factor.

    The first rows are the anchors. `coefficients`, shape (anchors, batch), is overwritten.
    """
    anchors = projected[: len(coefficients)]
    norms = np.sqrt(np.vecdot(projected, projected))[:, None] + 1e-12 if cosine else 1
    projected /= norms
    inverse_temperature = NCA_INVERSE_TEMPERATURE[cosine]
    np.matmul(2 * inverse_temperature * anchors, projected.T, out=coefficients)
    biases = inverse_temperature * np.vecdot(projected, projected)
    for block in iterate_slices(len(anchors), _CACHED_ANCHOR_COUNT):
        weights = coefficients[block]
        _subtract_biases(weights, biases, block.start)
        _convert_to_coefficients(np.exp(weights, out=weights), codes, block.start)
    gradient = coefficients.T @ anchors
    gradient[: len(anchors)] += coefficients @ projected
    if cosine:
        projected *= np.vecdot(gradient, projected)[:, None]
    else:
        projected *= (np.ones(len(anchors), np.float32) @ coefficients)[:, None]
    gradient -= projected
    gradient /= norms
    return gradient


@kernel(fastmath=True)
def _subtract_biases(logits: Float32Array, biases: Float32Array, first_anchor: int) -> None:
    """Subtract `biases` from each anchor's `logits`, and then their maximum over the other points."""
    for i in range(len(logits)):
        row, maximum = logits[i], np.float32(-1e30)
        row[first_anchor + i] = maximum
        for j in range(len(row)):
            row[j] -= biases[j]
        # Independent maxima, so that the loop vectorizes.
        maxima, tail = np.full(_LANE_COUNT, maximum), len(row) // _LANE_COUNT * _LANE_COUNT
        for start in range(0, tail, _LANE_COUNT):
            lanes = row[start : start + _LANE_COUNT]
            for j in range(len(lanes)):
                maxima[j] = max(maxima[j], lanes[j])
        maximum = maxima.max()
        for j in range(tail, len(row)):
            maximum = max(maximum, row[j])
        for j in range(len(row)):
            row[j] = max(row[j] - maximum, np.float32(_MIN_LOGIT))


@kernel(fastmath=True)
def _convert_to_coefficients(weights: Float32Array, codes: Int32Array, first_anchor: int) -> None:
    """Replace each pair's weight by its probability within the anchor's class, minus its overall probability.

    An anchor with no neighbor of its class gets zeros.
    """
    zero = np.float32(0)
    for i in range(len(weights)):
        row, code = weights[i], codes[first_anchor + i]
        row[first_anchor + i] = total = class_total = zero
        for j in range(len(row)):
            weight = row[j]
            total += weight
            class_total += weight if codes[j] == code else zero
        other_factor = np.float32(-1 / total) if class_total else zero
        class_factor = np.float32(1 / class_total + other_factor) if class_total else zero
        for j in range(len(row)):
            row[j] *= class_factor if codes[j] == code else other_factor
