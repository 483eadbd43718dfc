"""The training rows on which the kernel regression is fitted."""

from dataclasses import replace

import numpy as np

from engines.evm.core.arrays import BoolArray, Float32Array
from engines.evm.core.constants import CLASS_BIAS_WEIGHT
from engines.evm.core.kernel_ridge import KernelRidge, fit_kernel_ridge, load_features
from engines.evm.core.transform import Transform
from engines.evm.data.dataset import Dataset, compute_large_class_size
from schemas.common.arrays import Int64Array

MAX_LANDMARK_COUNT = 5120
"""The cost of kernel ridge regression is cubic in the landmarks: about a second at this limit."""
MAX_EXTENDED_LANDMARK_COUNT = 6144
"""The limit with the rows that updates append for the local hulls."""


def select_landmarks(dataset: Dataset, rows: Int64Array, max_count: int) -> Int64Array:
    """Return at most `max_count` of `rows`, ascending, taking equally many from each class while it has more."""
    if len(rows) <= max_count:
        return rows
    groups = dataset.group_by_class(np.random.default_rng(0).permutation(rows))
    ranks = np.concatenate([np.arange(len(group)) for group in groups])
    return np.sort(np.concatenate(groups)[np.argsort(ranks, kind="stable")[:max_count]])


def fit_dataset_kernel(
    dataset: Dataset, transform: Transform, rows: Int64Array, gamma: float, held_out: BoolArray
) -> KernelRidge:
    """Fit exact kernel ridge regression to `rows` of `dataset`. `held_out` marks all its held-out rows."""
    features = load_features(transform, dataset.vectors[rows])
    kernel = fit_kernel_ridge(rows, features, encode_one_hot(dataset, rows), gamma, held_out[rows])
    return replace(kernel, biases=compute_class_biases(dataset, rows))


def compute_class_biases(dataset: Dataset, rows: Int64Array) -> Float32Array:
    """Return offsets, shape (classes + 1,), for the classes that have few of the regression's `rows`.

    The regression underrates such a class, as any discriminative model does (Menon et al., 2021).
    """
    sizes = np.bincount(dataset.codes[rows], minlength=dataset.class_count + 1)[:-1].clip(min=1)
    biases = CLASS_BIAS_WEIGHT * np.log(compute_large_class_size(sizes) / sizes).clip(min=0)
    return np.append(biases, 0).astype(np.float32)


def encode_one_hot(dataset: Dataset, rows: Int64Array) -> Float32Array:
    """Return the classes of `rows`, shape (len(rows), classes + 1). The last column marks known negatives."""
    targets = np.zeros((len(rows), dataset.class_count + 1), np.float32)
    targets[np.arange(len(rows)), dataset.codes[rows]] = 1
    return targets
