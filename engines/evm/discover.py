"""Novel class discovery: average-linkage clustering (UPGMA) of the inputs that a model rejects.

The dendrogram is cut at the height that best recovers the known classes from the model's own rows, so a cluster is
about as broad as a known class. Hsu, Lv and Kira (2018) and Han, Vedaldi and Zisserman (2019) likewise transfer
the notion of a class from labeled to unlabeled data.
"""

import numpy as np

from engines.core.execution import Execution
from engines.evm.core.arrays import FloatArray, Int32Array, group_rows, sample_rows
from engines.evm.core.constants import DISCOVERY_F_BETA, DISCOVERY_PROJECTION_WEIGHT
from engines.evm.inputs import reject_invalid_rows
from engines.evm.model import Model
from engines.evm.neighbors.exact import search_pool
from engines.evm.predict import classify_inputs
from engines.evm.scoring.landmarks import select_landmarks
from schemas.common.arrays import Float64Array, Int64Array
from schemas.evm.requests import EvmCluster, EvmDiscovery, EvmDiscoveryRequest

# Clustering takes quadratic memory. Further inputs join the cluster of their nearest clustered input.
_MAX_CLUSTERED_ROWS = 5000
_MAX_REFERENCE_CLASSES, _MAX_REFERENCE_ROWS = 50, 1500
_CUT_CANDIDATE_COUNT = 80
# Cuts whose F-score is within this fraction of the best are equally good.
_F_SCORE_TOLERANCE = 0.01
_MAX_COORDINATE = 1e6


def discover_classes(
    model: Model, version: int, request: EvmDiscoveryRequest, execution: Execution
) -> EvmDiscovery:
    """Cluster the inputs of `request` that `model`, which is `version`, rejects as unknown."""
    result = classify_inputs(model, request, execution)
    reject_invalid_rows(result.inputs.errors)
    rows = np.flatnonzero(result.is_unknown)
    if len(rows) < 2:
        return EvmDiscovery(
            version=version, clusters=[], unknown_rows=rows.tolist(), coordinates=np.zeros((len(rows), 2))
        )
    points = _embed_vectors(model, result.inputs.vectors[rows])
    assignments = _assign_clusters(points, _select_cut_height(model, execution), execution)
    clusters = []
    for members in sorted(
        group_rows(np.arange(len(rows)), assignments),
        key=lambda cluster_rows: (-len(cluster_rows), cluster_rows[0]),
    ):
        if len(members) >= request.min_cluster_size:
            deviations = points[members] - points[members].mean(axis=0)
            clusters.append(
                EvmCluster(
                    rows=rows[members].tolist(),
                    representative=int(rows[members[np.vecdot(deviations, deviations).argmin()]]),
                    nearest_label=model.classes[np.bincount(result.codes[rows[members], 0]).argmax()],
                )
            )
    return EvmDiscovery(
        version=version, clusters=clusters, unknown_rows=rows.tolist(), coordinates=_project_to_plane(points)
    )


def _embed_vectors(model: Model, vectors: FloatArray) -> Float64Array:
    """Combine the scaled columns with the learned projection, which alone would merge unknown classes."""
    transform = model.training.transform
    points = transform.drop_projection().map_vectors(vectors)
    if transform.residual_penalty:
        points = np.hstack([points, DISCOVERY_PROJECTION_WEIGHT * transform.map_vectors(vectors)[:, :-1]])
    return points.clip(-_MAX_COORDINATE, _MAX_COORDINATE) if model.training.settings else points


def _build_dendrogram(points: Float64Array) -> Float64Array:
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    centered = points - np.median(points[:: len(points) // 100 + 1], axis=0)
    squared_norms, squared_distances = np.vecdot(centered, centered), centered @ centered.T
    squared_distances *= -2
    squared_distances += squared_norms
    squared_distances += squared_norms[:, None]
    condensed = squareform(squared_distances, checks=False)
    return linkage(np.sqrt(np.maximum(condensed, 0, out=condensed), out=condensed), "average")


def _cut_dendrogram(dendrogram: Float64Array, height: float) -> Int64Array:
    from scipy.cluster.hierarchy import fcluster

    return fcluster(dendrogram, height, "distance").astype(np.int64)


def _select_cut_height(model: Model, execution: Execution) -> float:
    """Return the geometric middle of the heights at which a sample of the training rows is clustered best."""
    dataset = model.dataset
    codes = sample_rows(np.arange(dataset.class_count), _MAX_REFERENCE_CLASSES)
    rows = dataset.distinct_rows[np.isin(dataset.codes[dataset.distinct_rows], codes)]
    rows = select_landmarks(dataset, rows if len(rows) > 1 else dataset.distinct_rows, _MAX_REFERENCE_ROWS)
    dendrogram = _build_dendrogram(_embed_vectors(model, dataset.vectors[rows]))
    merge_heights = dendrogram[dendrogram[:, 2] > 0, 2]
    if not len(merge_heights):
        return 0.0
    execution.report_progress()
    heights = np.geomspace(np.median(merge_heights) / 2, merge_heights.max() * 1.001, _CUT_CANDIDATE_COUNT)
    f_scores = np.array(
        [_compute_bcubed_f_score(dataset.codes[rows], _cut_dendrogram(dendrogram, h)) for h in heights]
    )
    best_heights = heights[f_scores >= (1 - _F_SCORE_TOLERANCE) * f_scores.max()]
    return float(np.sqrt(best_heights[0]) * np.sqrt(best_heights[-1]))


def _compute_bcubed_f_score(codes: Int32Array, clusters: Int64Array) -> float:
    """Return the weighted harmonic mean of B-cubed precision and recall (Bagga and Baldwin, 1998)."""
    _, cells, cell_sizes = np.unique(
        clusters * (codes.max() + 1) + codes, return_inverse=True, return_counts=True
    )
    precision = np.mean(cell_sizes[cells] / np.bincount(clusters)[clusters])
    recall = np.mean(cell_sizes[cells] / np.bincount(codes)[codes])
    return float((1 + DISCOVERY_F_BETA**2) * precision * recall / (DISCOVERY_F_BETA**2 * precision + recall))


def _assign_clusters(points: Float64Array, height: float, execution: Execution) -> Int64Array:
    all_rows = np.arange(len(points))
    sample = sample_rows(all_rows, _MAX_CLUSTERED_ROWS)
    assignments = -1 - all_rows
    assignments[sample] = _cut_dendrogram(_build_dendrogram(points[sample]), height)
    if len(unsampled_rows := np.setdiff1d(all_rows, sample)):
        nearest = search_pool(
            points.__getitem__, unsampled_rows, sample, all_rows.astype(np.int32), 1, execution
        )
        is_near = nearest.squared_distances[:, 0] <= height**2
        assignments[unsampled_rows[is_near]] = assignments[nearest.rows[is_near, 0]]
    return assignments


def _project_to_plane(points: Float64Array) -> Float64Array:
    """Return the first two principal components of `points`, estimated from a sample."""
    sample = points[:: len(points) // 500 + 1]
    center = sample.mean(axis=0)
    axes = np.linalg.svd(sample - center, full_matrices=False).Vh[:2]
    return np.pad((points - center) @ axes.T, ((0, 0), (0, 2 - len(axes))))
