"""Compiles the classifier's kernels."""

import numpy as np

from engines.core.execution import Execution
from engines.evm.core.kernel_ridge import KernelRidge
from engines.evm.fit import fit_model
from engines.evm.neighbors.kernels import InclusionParameters, Ranking, rerank_candidates
from engines.evm.scoring.smoothing import DENSITY_NEIGHBOR_COUNT, ClassNeighbors, compute_density_factors
from engines.evm.tuning.nca import fit_nca
from schemas.evm.requests import EvmFit


def warm_up() -> None:
    """Call every kernel, without importing faiss."""
    vectors = [[1.0, 0.0], [1.0, 1.0], [0.0, 4.0], [1.0, 5.0]]
    request = {"vectors": vectors, "labels": [0, 0, 1, 1], "variant": "textbook", "cover_threshold": 0.5}
    request |= {"distance": "cosine", "false_reject_rate": 0.5}
    model = fit_model(EvmFit.model_validate(request), Execution())
    for query_count in (1, 100):
        model.scorer.score_vectors(np.ones((query_count, 2)), 1, Execution())
    compute_density_factors(
        ClassNeighbors(np.zeros((1, DENSITY_NEIGHBOR_COUNT), np.int32), np.ones(1)), np.arange(1)
    )
    features, codes = np.array(vectors, np.float32), np.array([0, 0, 1, 1], np.int32)
    fit_nca(features, codes, False, Execution())
    KernelRidge(1.0, np.arange(4), features, features, features[:, 0]).add_hulls(codes)
    indices, floats, float32_values = np.zeros((1, 1), np.int64), np.ones((1, 1)), np.ones((2, 1), np.float32)
    parameters = InclusionParameters(np.zeros(1, np.int32), floats[0], floats[0], float32_values)
    rerank_candidates(
        Ranking(indices, floats.copy()),
        indices,
        floats,
        float32_values,
        indices[0],
        parameters,
        float32_values,
    )
