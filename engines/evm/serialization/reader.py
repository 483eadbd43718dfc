"""Rebuilding a model from its description and arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.evm.calibration.calibration_set import CalibrationSet
from engines.evm.calibration.conformal import NO_SCORES, ScoredRows
from engines.evm.calibration.proximity import GROUP_COUNT, Whitening
from engines.evm.calibration.small_classes import SmallClassReferences, assign_size_groups
from engines.evm.core.arrays import FloatArray
from engines.evm.core.kernel_ridge import MAX_FEATURE, KernelRidge, LocalHulls, load_features
from engines.evm.core.transform import MAX_FLOAT32_COORDINATE, RadialCompression, ResidualPenalty, Transform
from engines.evm.data.dataset import REMOVED, Dataset
from engines.evm.data.fingerprints import compute_fingerprints
from engines.evm.data.row_ids import RowIds
from engines.evm.data.validation import check_model_size
from engines.evm.model import Model
from engines.evm.neighbors.partition import Partition
from engines.evm.scoring.extreme_set import ExtremeSet, Prototypes
from engines.evm.scoring.landmarks import MAX_EXTENDED_LANDMARK_COUNT
from engines.evm.scoring.margins import ROW, SCALE, SHAPE, TAIL_RADIUS, Margins
from engines.evm.scoring.scorer import ExtremeVectorScorer
from engines.evm.scoring.smoothing import DENSITY_NEIGHBOR_COUNT, ClassNeighbors, smooth_points
from engines.evm.scoring.training import Training, TunedSettings
from engines.evm.scoring.weibull import MAX_SHAPE
from engines.evm.serialization.array_reader import ArrayReader, reject_model
from engines.evm.serialization.description import Description, read_description
from schemas.errors import format_names
from schemas.evm.model import (
    MAX_DIMENSIONS,
)

# No fit comes near this in a projection, and with it a point's squared norm stays finite.
_MAX_COEFFICIENT = 1e15


def deserialize_model(
    metadata: object, arrays: Mapping[str, NDArray[Any]], is_trusted: bool = False
) -> Model:
    """Return the model of the JSON description `metadata` and of `arrays`.

    If `is_trusted`, as when the service wrote them, the arrays' values are not scanned.
    """
    description, reader = read_description(metadata), ArrayReader(arrays, is_trusted)
    options, classes = description.options, description.classes
    dataset = _read_dataset(reader, description)
    extreme_rows = (
        reader.read_active_rows("extreme_rows", dataset) if "extreme_rows" in arrays else dataset.active_rows
    )
    if not is_trusted and not np.array_equal(
        np.unique(dataset.codes[extreme_rows]), np.arange(max(len(classes) + dataset.has_negatives, 2))
    ):
        reject_model("its extreme vectors do not represent every class")
    calibration_set, held_out_scores = (
        CalibrationSet.from_codes(dataset.vectors[:0], NO_SCORES.codes),
        NO_SCORES,
    )
    if options.threshold is None:
        codes = reader.read_integers("traffic_codes", None, below=len(classes))
        vectors = reader.read_vectors("traffic_vectors", len(codes), dataset.vectors.shape[1])
        scores = reader.read_floats("traffic_scores", len(codes))
        calibration_set = CalibrationSet.from_codes(vectors, codes)._replace(scores=scores)
        held_out_scores = _read_held_out_scores(reader, dataset)
    if not is_trusted:
        check_model_size(dataset, len(calibration_set.codes), options, description.index is not None)
    training = _read_training(reader, dataset, description)
    prototypes = _read_prototypes(reader, training, len(extreme_rows))
    extreme_set = ExtremeSet(extreme_rows, prototypes, _read_kernel(reader, training, prototypes is not None))
    ids = _read_ids(reader, len(dataset.codes))
    references = _read_small_class_references(reader, dataset, training.transform.cosine)
    if reader.unread:
        reject_model(f"it has unexpected arrays: {format_names(reader.unread)}")
    return Model(
        options,
        classes,
        ExtremeVectorScorer(training, extreme_set),
        calibration_set,
        held_out_scores,
        references,
        description.allowance,
        description.index.recall if description.index else None,
        ids,
        description.encoding,
        description.metadata,
        description.calibrated_by_size,
    )


def _read_dataset(reader: ArrayReader, description: Description) -> Dataset:
    vectors, encoding, features = (
        reader.read_vectors("vectors", None, None),
        description.encoding,
        description.options.features,
    )
    (row_count, dimensions), class_count = vectors.shape, len(description.classes)
    column_count = len(encoding.columns) if encoding else dimensions
    if (
        not 0 < dimensions <= MAX_DIMENSIONS
        or (features is not None and len(features) != column_count)
        or (encoding and encoding.offsets[-1] != dimensions)
        or (
            encoding
            and any(column.categories and column.type != "categorical" for column in encoding.columns)
        )
    ):
        reject_model(f"its vectors cannot have {dimensions} dimensions")
    codes = reader.read_integers("codes", row_count, low=REMOVED, below=class_count + 1)
    if reader.is_trusted and "fingerprints" in reader.unread:
        dataset = Dataset(vectors, codes, class_count, reader.unread.pop("fingerprints"))
    else:
        dataset = Dataset(vectors, codes, class_count, compute_fingerprints(vectors))
    if "kin" not in reader.unread:
        return dataset
    groups = reader.read_integers("kin", None, below=row_count)
    if len(groups) > row_count or (groups >= len(groups)).any():
        reject_model("its near-duplicates do not match its rows")
    dataset = replace(dataset, duplicate_groups=groups)
    if not reader.is_trusted and (codes[dataset.representatives] != codes).any():
        reject_model("its near-duplicates join rows of different classes")
    return dataset


def _read_held_out_scores(reader: ArrayReader, dataset: Dataset) -> ScoredRows:
    codes = reader.read_integers("held_out_codes", None, below=dataset.class_count)
    scores = reader.read_floats("held_out_scores", len(codes))
    if "held_out_rows" not in reader.unread:
        return ScoredRows(codes, scores)
    rows = reader.read_integers("held_out_rows", None, below=len(dataset.codes)).astype(np.int64)
    row_codes = dataset.codes[rows]
    if len(rows) and (len(rows) != len(codes) or ((row_codes != codes) & (row_codes != REMOVED)).any()):
        reject_model("its held-out rows do not match their classes")
    return ScoredRows(codes, scores, rows, reader.read_floats("held_out_other_scores", len(rows)))


def _read_training(reader: ArrayReader, dataset: Dataset, description: Description) -> Training:
    row_count, transform = len(dataset.codes), Transform(description.options.distance == "cosine")
    margins = _read_margins(reader, dataset, description.index is not None)
    settings, neighbors, held_out = None, None, np.zeros(row_count, np.bool_)
    if description.steps:
        settings = TunedSettings(*dict(description.steps).values())
        transform = _read_transform(reader, transform.cosine, dataset.vectors.shape[1])
        held_out = reader.read_integers("held_out", row_count, below=2).astype(np.bool_)
        width = max(settings.neighbor_count, DENSITY_NEIGHBOR_COUNT)
        indices = reader.read_integers("neighbours", row_count, width, below=row_count)
        neighbors = ClassNeighbors(indices, reader.read_floats("spreads", row_count))
    points: FloatArray
    if reader.is_trusted and "points" in reader.unread:
        points = reader.unread.pop("points")
    else:
        points = (transform.map_to_float32 if description.index else transform.map_vectors)(dataset.vectors)
        points = smooth_points(points, dataset.codes, neighbors, settings.neighbor_count if settings else 0)
    partition = None
    if index := description.index:
        centroids = reader.read_float32("centroids", None, points.shape[1], limit=MAX_FLOAT32_COORDINATE)
        if not index.probe_count <= len(centroids) < 2**16:
            reject_model(f"its index cannot have {len(centroids)} cells")
        cells = reader.read_array("cells", (row_count,), "iu", 0, len(centroids) - 1).astype(
            np.uint16, copy=False
        )
        partition = Partition(centroids, cells, index.fitted_row_count, index.probe_count)
        if not reader.is_trusted:
            points[dataset.codes == REMOVED] = 0
    return Training(dataset, transform, settings, held_out, neighbors, points, partition, margins)


def _read_transform(reader: ArrayReader, cosine: bool, dimensions: int) -> Transform:
    center, factors = reader.read_floats("columns", 2, dimensions, limit=1e150)
    projection = penalty = compression = None
    if "compression" in reader.unread:
        compression = RadialCompression(*reader.read_array("compression", (2,), "f", 0.01, 1).tolist())
    if "matrix" in reader.unread:
        projection = reader.read_floats("matrix", dimensions, None, limit=_MAX_COEFFICIENT)
        if not 0 < projection.shape[1] <= dimensions:
            reject_model(f"its projection cannot have the shape {projection.shape}")
        if "guard" in reader.unread:
            numbers = reader.read_floats("guard", projection.shape[1] + 2, limit=_MAX_COEFFICIENT)
            penalty = ResidualPenalty(numbers[:-2], *numbers[-2:])
    return Transform(cosine, center, factors, projection, penalty, compression)


def _read_margins(reader: ArrayReader, dataset: Dataset, approximate: bool) -> Margins:
    row_count = len(dataset.codes)
    neighbors = reader.read_integers("rivals", None, 0 if approximate else None, below=row_count)
    journal = reader.read_floats("journal", None, 4)
    if reader.is_trusted:
        return Margins(neighbors, journal)
    if len(neighbors) > row_count or not (
        approximate or (neighbors.size and neighbors.max() < len(neighbors))
    ):
        reject_model("its negative neighbors do not match its rows")
    if (
        not np.isin(journal[:, ROW], np.arange(row_count)).all()
        or not np.isin(dataset.active_rows, journal[:, ROW]).all()
    ):
        reject_model("its Weibulls do not match its rows")
    low, high = np.array([[1e-3, 1e-150, 0], [MAX_SHAPE, 1e290, 1e300]])
    parameters = journal[:, [SHAPE, SCALE, TAIL_RADIUS]]
    if not ((low <= parameters) & (parameters <= high)).all():
        reject_model("a Weibull's shape or scale is out of range")
    return Margins(neighbors, journal)


def _read_prototypes(reader: ArrayReader, training: Training, count: int) -> Prototypes | None:
    if "prototype_points" not in reader.unread:
        return None
    rank = training.points.shape[1]
    return Prototypes(
        reader.read_float32("prototype_points", count, rank, limit=2 * MAX_FLOAT32_COORDINATE),
        reader.read_array("prototype_scales", (count,), "f", 1e-200, 1e300).astype(np.float64, copy=False),
    )


def _read_kernel(reader: ArrayReader, training: Training, has_prototypes: bool) -> KernelRidge | None:
    dataset, gamma = training.dataset, training.settings and training.settings.kernel_gamma
    if not gamma:
        return None
    rows = reader.read_active_rows("kernel_rows", dataset)
    weights = reader.read_float32(
        "kernel_weights", len(rows), dataset.class_count + 1, limit=_MAX_COEFFICIENT
    )
    diagonal = reader.read_float32("kernel_inverse_diagonal", len(rows), limit=_MAX_COEFFICIENT)
    if len(rows) > MAX_EXTENDED_LANDMARK_COUNT or ((diagonal != 0) & (diagonal < 0.5)).any():
        reject_model("its kernel does not match its landmarks")
    if has_prototypes:
        feature_count = load_features(training.transform, dataset.vectors[rows[:1]]).shape[1]
        features = reader.read_float32("kernel_landmarks", len(rows), feature_count, limit=2 * MAX_FEATURE)
    else:
        features = load_features(training.transform, dataset.vectors[rows])
    hulls = biases = None
    if "kernel_biases" in reader.unread:
        biases = reader.read_float32("kernel_biases", dataset.class_count + 1, limit=20)
    if "kernel_hull_median" in reader.unread:
        median = reader.read_array("kernel_hull_median", (1,), "f", 1e-9, 1e9).item()
        hulls = LocalHulls(dataset.codes[rows], median)
    return KernelRidge(gamma, rows, features, weights, diagonal, hulls, biases)


def _read_ids(reader: ArrayReader, row_count: int) -> RowIds | None:
    if "id_content" not in reader.unread:
        return None
    content = reader.read_array("id_content", (None,), "iu", 0, 255).astype(np.uint8, copy=False)
    ends = reader.read_array("id_ends", (row_count,), "iu", 0, len(content)).astype(np.int64, copy=False)
    hashes = reader.read_array("id_hashes", (row_count,), "u", 0, 2**64).astype(np.uint64, copy=False)
    if ends[-1] != len(content) or (np.diff(ends) < 0).any():
        reject_model("its ids do not match its rows")
    return RowIds(content, ends, hashes)


def _read_small_class_references(
    reader: ArrayReader, dataset: Dataset, cosine: bool
) -> SmallClassReferences | None:
    if "small_class_groups" not in reader.unread:
        return None
    groups = reader.read_integers("small_class_groups", None, below=GROUP_COUNT)
    if not len(groups) or not np.isin(groups, assign_size_groups(dataset)).all():
        reject_model("its small-class references do not match its classes")
    whitening, dimensions = None, dataset.vectors.shape[1]
    if cosine:
        whitening = Whitening(
            reader.read_floats("small_class_center", dimensions, limit=2),
            reader.read_floats("small_class_directions", dimensions, None, limit=2),
        )
    return SmallClassReferences(
        groups,
        reader.read_floats("small_class_scores", len(groups)),
        reader.read_floats("small_class_proximities", len(groups), GROUP_COUNT),
        reader.read_integers("small_class_donors", GROUP_COUNT, below=dataset.class_count + 1),
        whitening,
    )
