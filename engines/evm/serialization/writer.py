"""Converting a model to its description and arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.evm.model import Model
from engines.evm.serialization.description import FORMAT, StoredSettings

DERIVED_ARRAYS = ("points", "fingerprints")
"""Stored for a model with approximate search, so that it loads quickly. An import computes them again."""


def serialize_model(model: Model) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the JSON description and the arrays of `model`."""
    training, dataset, kernel = model.training, model.dataset, model.scorer.kernel
    transform, partition, settings = training.transform, training.partition, training.settings
    index_type, code_type = (
        np.min_scalar_type(len(dataset.codes)),
        np.min_scalar_type(-len(model.classes) - 1),
    )
    if partition:  # A large array is stored as it is used, so that it can be memory-mapped.
        index_type = np.dtype(np.int32)
    arrays: dict[str, NDArray[Any]] = {
        "vectors": dataset.vectors,
        "codes": dataset.codes.astype(code_type),
        "rivals": training.margins.negative_neighbors.astype(index_type),
        "journal": training.margins.journal,
    }
    if model.scorer.is_reduced:
        arrays["extreme_rows"] = model.scorer.extreme_set.rows.astype(index_type)
    if prototypes := model.scorer.extreme_set.prototypes:
        arrays["prototype_points"], arrays["prototype_scales"] = prototypes
    if len(dataset.duplicate_groups):
        arrays["kin"] = dataset.duplicate_groups.astype(index_type)
    if training.neighbors:
        arrays["held_out"] = training.held_out.astype(np.uint8)
        arrays["neighbours"] = training.neighbors.indices.astype(index_type, copy=False)
        arrays["spreads"] = training.neighbors.rms_distances
        arrays["columns"] = np.array([transform.center, transform.factors])
    if transform.projection is not None:
        arrays["matrix"] = transform.projection
    if transform.residual_penalty:
        arrays["guard"] = np.hstack(transform.residual_penalty)
    if transform.compression:
        arrays["compression"] = np.array(transform.compression)
    if kernel:
        arrays["kernel_rows"], arrays["kernel_weights"] = kernel.rows.astype(index_type), kernel.weights
        arrays["kernel_inverse_diagonal"] = kernel.inverse_diagonal
    if kernel and kernel.biases is not None:
        arrays["kernel_biases"] = kernel.biases
    if kernel and kernel.hulls:
        arrays["kernel_hull_median"] = np.array([kernel.hulls.median])
    if kernel and prototypes:
        arrays["kernel_landmarks"] = kernel.features
    if partition:
        arrays["centroids"], arrays["cells"] = partition.centroids, partition.cells
        arrays["points"], arrays["fingerprints"] = training.points, dataset.fingerprints
    if model.ids:
        arrays["id_content"], arrays["id_ends"], arrays["id_hashes"] = (
            model.ids.content,
            model.ids.ends,
            model.ids.hashes,
        )
    if model.options.threshold is None:
        arrays["held_out_codes"] = model.held_out_scores.codes.astype(code_type)
        arrays["held_out_scores"] = model.held_out_scores.scores
        arrays["held_out_rows"] = model.held_out_scores.rows.astype(index_type)
        arrays["held_out_other_scores"] = model.held_out_scores.other_class_scores
        arrays["traffic_vectors"] = model.calibration_set.vectors
        arrays["traffic_codes"] = model.calibration_set.codes.astype(code_type)
        arrays["traffic_scores"] = model.calibration_set.scores
    if references := model.small_class_references:
        arrays["small_class_groups"], arrays["small_class_scores"] = references.groups, references.scores
        arrays["small_class_proximities"], arrays["small_class_donors"] = (
            references.proximities,
            references.donor_counts,
        )
        if references.whitening:
            arrays["small_class_center"], arrays["small_class_directions"] = references.whitening
    description = {
        "format": FORMAT,
        "options": model.options.model_dump(),
        "classes": model.classes,
        "steps": dict(zip(StoredSettings.model_fields, settings, strict=True)) if settings else None,
        "allowance": list(model.refit_budget),
        "calibrated_by_size": model.is_calibrated_by_size,
        "index": partition
        and {
            "fitted_row_count": partition.fitted_row_count,
            "probe_count": partition.probe_count,
            "recall": model.search_recall,
        },
        "encoding": model.encoding and model.encoding.model_dump(),
        "metadata": model.metadata,
    }
    return description, arrays
