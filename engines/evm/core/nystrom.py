"""Kernel ridge regression over a few landmarks, for a reduced model: the Nyström approximation.

The landmarks are free parameters, like the pseudo-inputs of Snelson and Ghahramani (2006). Gradient descent moves
them to minimize ‖Y − K W‖² + penalty × tr(Wᵀ Kₘₘ W), where W is solved exactly at each step.
"""

import numpy as np

from engines.core.execution import Execution
from engines.evm.core.arrays import Float32Array, iterate_slices
from engines.evm.core.constants import (
    KERNEL_RIDGE_PENALTY,
    LANDMARK_MOMENTUM,
    LANDMARK_STEP_COUNT,
    LANDMARK_STEP_SIZE,
)
from engines.evm.core.kernel_ridge import KernelRidge, compute_kernel
from schemas.common.arrays import Int64Array

_CHUNK_ROWS = 2048
# Multiplications for all the steps: about two seconds. A large model has landmarks enough to need few steps.
_MAX_DESCENT_WORK = 6e10


def fit_nystrom_ridge(
    rows: Int64Array,
    landmarks: Float32Array,
    features: Float32Array,
    targets: Float32Array,
    gamma: float,
    execution: Execution,
) -> KernelRidge:
    """Regress `targets` (n, classes) on `features` (n, features), from the initial `landmarks` of `rows`."""
    step_work = len(features) * len(landmarks) * (2 * features.shape[1] + len(landmarks))
    step_count = min(LANDMARK_STEP_COUNT, int(_MAX_DESCENT_WORK / step_work))
    design, prior, weights = _solve_weights(landmarks, features, targets, gamma)
    nearest_distance = float(np.sqrt(-np.log(design.max(axis=1)).mean() / gamma))
    momentum = np.zeros_like(landmarks)
    for step in range(step_count):
        execution.report_progress()
        design *= (targets - design @ weights) @ weights.T
        prior *= weights @ weights.T
        descent = design.T @ features - prior @ landmarks
        descent -= (design.sum(axis=0) - prior.sum(axis=1))[:, None] * landmarks
        momentum = LANDMARK_MOMENTUM * momentum + descent
        # Every landmark moves equally far, since their gradients differ by orders of magnitude.
        step_size = LANDMARK_STEP_SIZE * nearest_distance * min(1, 2 - 2 * step / step_count)
        landmarks = landmarks + step_size * momentum / (np.linalg.norm(momentum, axis=1)[:, None] + 1e-9)
        design, prior, weights = _solve_weights(landmarks, features, targets, gamma)
    return KernelRidge(gamma, rows, landmarks, weights, np.zeros(len(rows), np.float32))


def _solve_weights(
    landmarks: Float32Array, features: Float32Array, targets: Float32Array, gamma: float
) -> tuple[Float32Array, Float32Array, Float32Array]:
    """Return K (n, landmarks), penalty × Kₘₘ (landmarks, landmarks) and W (landmarks, classes)."""
    squared_norms = np.vecdot(landmarks, landmarks)
    design = compute_kernel(features, landmarks, squared_norms, gamma)
    prior = KERNEL_RIDGE_PENALTY * compute_kernel(landmarks, landmarks, squared_norms, gamma)
    gram = prior + KERNEL_RIDGE_PENALTY**2 * np.eye(len(landmarks))
    moments = np.zeros((len(landmarks), targets.shape[1]))
    for chunk in iterate_slices(len(features), _CHUNK_ROWS):
        block = design[chunk].astype(np.float64)
        gram += block.T @ block
        moments += block.T @ targets[chunk]
    return design, prior, np.linalg.solve(gram, moments).astype(np.float32)
