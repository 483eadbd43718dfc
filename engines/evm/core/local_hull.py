"""The distance from an input to the affine hull of its nearest landmarks in a class (Vincent and Bengio, 2001).

A known input differs from its neighbors mostly in the directions in which they differ from each other, so it is
much nearer to their hull than to any one of them. An unknown input is not. For neighbors zᵢ, the squared distance is

    min over Σ wᵢ = 1 of ‖x − Σ wᵢ zᵢ‖² + ρ ‖w‖² = 1 / (1ᵀ (G + ρ I)⁻¹ 1), where Gᵢⱼ = (zᵢ − x) · (zⱼ − x).
"""

from typing import NamedTuple

import numpy as np

from engines.core.jit import kernel
from engines.evm.core.arrays import Float32Array, Int32Array, UInt64Array
from engines.evm.core.constants import HULL_CLASS_COUNT, HULL_NEIGHBOR_COUNT, HULL_RIDGE_FRACTION
from schemas.common.arrays import Float64Array, Int64Array

# Above the rounding error of a float32 squared distance between features of norm 1.
_MIN_SQUARED_DISTANCE = 1e-4


class Landmarks(NamedTuple):
    features: Float32Array  # (landmarks, features)
    order: UInt64Array  # (landmarks,): their indices, sorted by class
    starts: Int64Array  # (classes + 1,): class c has `order[starts[c] : starts[c + 1]]`
    gamma: float


def group_landmarks(features: Float32Array, codes: Int32Array, class_count: int, gamma: float) -> Landmarks:
    """Index the landmarks at `features` by their `codes` (landmarks,), which are below `class_count`."""
    order = np.argsort(codes, kind="stable")
    return Landmarks(
        features, order.astype(np.uint64), codes[order].searchsorted(np.arange(class_count + 1)), gamma
    )


@kernel
def compute_hull_distances(
    features: Float32Array, similarities: Float32Array, excluded: Int64Array, landmarks: Landmarks
) -> Float64Array:
    """Return the squared distances, shape (n, classes), from `features` (n, features) to each class of `landmarks`.

    `similarities` (n, landmarks) are exp(−γ × squared distance). Each input ignores its landmark in `excluded` (n,),
    unless that is −1. A class without landmarks is at an infinite distance.
    """
    order, starts = landmarks.order, landmarks.starts
    distances, maxima = np.empty((len(features), len(starts) - 1)), np.empty(len(starts) - 1)
    for query in range(len(features)):
        row = similarities[query].copy()
        if excluded[query] >= 0:
            row[excluded[query]] = 0.0
        for code in range(len(maxima)):
            maximum = np.float32(0)
            for slot in range(starts[code], starts[code + 1]):
                if row[order[np.uint64(slot)]] > maximum:
                    maximum = row[order[np.uint64(slot)]]
            maxima[code] = maximum
            distances[query, code] = _MIN_SQUARED_DISTANCE - np.log(maxima[code]) / landmarks.gamma
        for _ in range(HULL_CLASS_COUNT):
            code = int(maxima.argmax())
            if maxima[code] > 0:
                neighbors = _select_nearest(row, order[starts[code] : starts[code + 1]])
                distances[query, code] = _measure_hull_distance(
                    features[query], landmarks.features, neighbors
                )
                maxima[code] = 0.0
    return distances


@kernel
def _select_nearest(similarities: Float32Array, members: UInt64Array) -> UInt64Array:
    """Return the `members` with the highest positive `similarities`, by insertion into a sorted list."""
    nearest = np.empty(HULL_NEIGHBOR_COUNT + 1, np.uint64)
    values, count = np.zeros(HULL_NEIGHBOR_COUNT + 1, np.float32), 0
    for index in members:
        if similarities[index] > values[HULL_NEIGHBOR_COUNT - 1]:
            slot = count
            while slot and values[slot - 1] < similarities[index]:
                nearest[slot], values[slot] = nearest[slot - 1], values[slot - 1]
                slot -= 1
            nearest[slot], values[slot], count = (
                index,
                similarities[index],
                min(count + 1, HULL_NEIGHBOR_COUNT),
            )
    return nearest[:count]


@kernel
def _measure_hull_distance(point: Float32Array, features: Float32Array, neighbors: UInt64Array) -> float:
    """With the Cholesky factor L of G + ρ I, the squared distance is 1 / ‖L⁻¹ 1‖²."""
    count = len(neighbors)
    differences = np.empty((count, len(point)), np.float32)
    for i in range(count):
        difference, neighbor = differences[i], features[neighbors[i]]
        for k in range(len(point)):
            difference[k] = neighbor[k] - point[k]
    gram = differences @ differences.T
    ridge = HULL_RIDGE_FRACTION * np.trace(gram) / count + _MIN_SQUARED_DISTANCE
    factor, solution = np.empty((count, count)), np.ones(count)
    for i in range(count):
        for j in range(i + 1):
            entry = np.float64(gram[i, j])
            for k in range(j):
                entry -= factor[i, k] * factor[j, k]
            factor[i, j] = np.sqrt(entry + ridge) if i == j else entry / factor[j, j]
        for j in range(i):
            solution[i] -= factor[i, j] * solution[j]
        solution[i] /= factor[i, i]
    return float(1 / (solution @ solution))
