"""Approximate candidate search with faiss: an inverted file of 8-bit scalar-quantized residuals (IVF-SQ8)."""

import hashlib
import threading
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary, finalize

import numpy as np

from engines.evm.core.arrays import BoolArray, Float32Array, iterate_slices, sample_rows
from engines.evm.neighbors.partition import Partition, import_faiss
from schemas.common.arrays import Int64Array

if TYPE_CHECKING:
    from faiss import IndexIVFScalarQuantizer

_QUANTIZER_SAMPLE_SIZE = 8192
_CHUNK_ROWS = 16_384
# An update unloads its version before the next one is loaded, so a large segment is kept alive in between.
_MIN_RETAINED_ROWS, _RETENTION_SECONDS = 50_000, 60

# Versions that differ only by appended rows share the segment of the fitted rows, while one of them is loaded.
_SHARED_SEGMENTS: WeakValueDictionary[bytes, IndexIVFScalarQuantizer] = WeakValueDictionary()


class IvfIndex:
    """An index over `points[rows]`, in two segments: the rows of the last full fit, and those added since.

    `rows` is ascending. `is_active`, shape (len(points),), marks the rows that have not been removed.
    """

    def __init__(
        self, partition: Partition, points: Float32Array, rows: Int64Array, is_active: BoolArray
    ) -> None:
        split = int(rows.searchsorted(partition.fitted_row_count))
        digest = hashlib.sha256(partition.centroids.tobytes())
        for array in (rows[:split], is_active[: partition.fitted_row_count], points[rows[:split][:64]]):
            digest.update(array.tobytes())
        self._segments = []
        if split:
            fitted = _SHARED_SEGMENTS.get(digest.digest())
            if fitted is None:
                fitted = _SHARED_SEGMENTS[digest.digest()] = _build_segment(
                    partition, points, rows[:split], 0
                )
            self._segments.append(fitted)
            if split >= _MIN_RETAINED_ROWS:
                finalize(self, _retain_segment, fitted).atexit = False
        if split < len(rows):
            self._segments.append(_build_segment(partition, points, rows[split:], split))

    def find_candidates(self, queries: Float32Array, count: int, probe_count: int) -> Int64Array:
        """Return up to `count` near neighbors of `queries` (n, dimensions) per segment, as indices into `rows`.

        Each query scans its `probe_count` nearest cells. Unused slots hold −1.
        """
        parameters = import_faiss().SearchParametersIVF(nprobe=probe_count)
        return np.hstack([segment.search(queries, count, params=parameters)[1] for segment in self._segments])


def _retain_segment(segment: IndexIVFScalarQuantizer) -> None:
    timer = threading.Timer(_RETENTION_SECONDS, lambda _: None, [segment])
    timer.daemon = True
    timer.start()


def _build_segment(
    partition: Partition, points: Float32Array, rows: Int64Array, first_id: int
) -> IndexIVFScalarQuantizer:
    faiss, dimensions = import_faiss(), points.shape[1]
    from faiss.contrib.ivf_tools import add_preassigned

    quantizer = faiss.IndexFlatL2(dimensions)
    quantizer.add(partition.centroids)
    segment: IndexIVFScalarQuantizer = faiss.IndexIVFScalarQuantizer(
        quantizer, dimensions, len(partition.centroids), faiss.ScalarQuantizer.QT_8bit
    )
    sample = sample_rows(rows, _QUANTIZER_SAMPLE_SIZE)
    segment.sq.train(points[sample] - partition.centroids[partition.cells[sample]])
    segment.is_trained = True
    ids = np.arange(first_id, first_id + len(rows))
    for chunk in iterate_slices(len(rows), _CHUNK_ROWS):
        add_preassigned(  # type: ignore[no-untyped-call]
            segment, points[rows[chunk]], partition.cells[rows[chunk]].astype(np.int64), ids[chunk]
        )
    return segment
