"""Scoring input vectors against a trained model's extreme vectors."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from engines.core.execution import Execution, merge_accumulators
from engines.evm.core.arrays import Float32Array, FloatArray, concatenate_fields, iterate_slices
from engines.evm.core.kernel_ridge import compute_features
from engines.evm.data.dataset import REMOVED
from engines.evm.neighbors.exact import BLOCK_ROWS
from engines.evm.scoring.extreme_set import ExtremeSet
from engines.evm.scoring.inclusion import ApproximateRanker, ExactRanker, Exclusion, ExtremeVectors
from engines.evm.scoring.training import Training
from schemas.common.arrays import Float64Array, Int64Array

# Where a known negative outscores the best class, every class loses this multiple of the difference.
_NEGATIVE_PENALTY = 4.0
# With vectors and points this large, the index is built on first use; most updates and exports do not need it.
_MIN_LAZY_BYTES = 2**28

type Ranker = ExactRanker | ApproximateRanker


class ClassScores(NamedTuple):
    """Each input's best classes, in descending order."""

    columns: Int64Array  # (inputs, top): indices into the extreme vectors
    scores: Float64Array  # (inputs, top)

    def merge(self, other: Self, /) -> Self:
        return concatenate_fields(self, other)


class ExtremeVectorScorer:
    """Scores inputs by the `extreme_set` of `training`. Known negatives form a class that is never returned."""

    def __init__(self, training: Training, extreme_set: ExtremeSet) -> None:
        self.training, self.extreme_set, self.kernel = training, extreme_set, extreme_set.kernel
        if training.dataset.vectors.nbytes + training.points.nbytes < _MIN_LAZY_BYTES:
            self.ranker = self._build_ranker()

    @cached_property
    def vectors(self) -> ExtremeVectors:
        vectors = self.training.get_extreme_vectors(self.extreme_set.rows)
        prototypes = self.extreme_set.prototypes
        return vectors._replace(scales=prototypes.scales) if prototypes else vectors

    @cached_property
    def ranker(self) -> Ranker:
        return self._build_ranker()

    @property
    def is_reduced(self) -> bool:
        return len(self.extreme_set.rows) < len(self.training.dataset.active_rows)

    def _build_ranker(self) -> Ranker:
        training, vectors = self.training, self.vectors
        points, partition = training.points, training.partition
        if prototypes := self.extreme_set.prototypes:
            # Every update moves the prototypes, so none is in the index segment that versions share.
            partition = partition and replace(
                partition, cells=partition.cells[vectors.rows], fitted_row_count=0
            )
            points, vectors = prototypes.points, vectors._replace(rows=np.arange(len(vectors.rows)))
        if partition:
            is_active = training.dataset.codes != REMOVED
            return ApproximateRanker(training.transform, points, vectors, partition, is_active)
        return ExactRanker(training.transform, np.asarray(points, np.float64), vectors)

    @cached_property
    def work_per_query(self) -> int:
        """The number of multiplications to score one input."""
        projection = self.training.transform.projection
        transform_work = self.training.dataset.vectors.shape[1] if projection is None else projection.size
        kernel_work = self.kernel.work_per_query if self.kernel else 0
        return int(self.ranker.work_per_query + transform_work + kernel_work)

    def score_vectors(
        self, vectors: FloatArray, top: int, execution: Execution, distributed: bool = False
    ) -> ClassScores:
        """Return the `top` classes of `vectors` (n, dimensions). If `distributed`, a job's workers share the work."""
        ranker = self.ranker  # Built once, before threads share it.
        if len(vectors) <= BLOCK_ROWS:
            return self._rank_known_classes(ranker, *self.map_inputs(vectors), top)
        blocks = list(iterate_slices(len(vectors), BLOCK_ROWS))

        def score_block(index: int) -> ClassScores:
            return self._rank_known_classes(ranker, *self.map_inputs(vectors[blocks[index]]), top)

        if distributed:
            return execution.map_reduce(ClassScores, score_block, range(len(blocks)))
        return merge_accumulators(execution.map(score_block, range(len(blocks))))

    def score_training_rows(self, rows: Int64Array, top: int, execution: Execution) -> ClassScores:
        """Return the `top` classes of the distinct training `rows`, each without itself and its duplicates."""
        ranker, keys = self.ranker, self.training.dataset.representatives
        vector_keys = keys[self.vectors.rows]

        def score_block(block: slice) -> ClassScores:
            exclusion = Exclusion(keys[rows[block]], vector_keys)
            return self._rank_known_classes(ranker, *self.map_training_rows(rows[block]), top, exclusion)

        return merge_accumulators(execution.map(score_block, list(iterate_slices(len(rows), BLOCK_ROWS))))

    def map_inputs(self, vectors: FloatArray) -> tuple[Float64Array, Float32Array | None]:
        """Return the points of `vectors` (n, dimensions), and the kernel's class offsets (n, classes)."""
        transform = self.training.transform
        points = transform.map_vectors(vectors)
        if self.kernel is None:
            return points, None
        return points, self.kernel.compute_offsets(compute_features(transform, vectors, points))

    def map_training_rows(self, rows: Int64Array) -> tuple[Float64Array, Float32Array | None]:
        """Like `map_inputs`, for training `rows`, each left out of the kernel regression."""
        transform, dataset = self.training.transform, self.training.dataset
        points = transform.map_vectors(dataset.vectors[rows])
        if not self.kernel:
            return points, None
        features = compute_features(transform, dataset.vectors[rows], points)
        return points, self.kernel.compute_leave_one_out_offsets(features, rows, dataset.codes[rows])

    def _rank_known_classes(
        self,
        ranker: Ranker,
        points: Float64Array,
        offsets: Float32Array | None,
        top: int,
        exclusion: Exclusion | None = None,
    ) -> ClassScores:
        dataset = self.training.dataset
        if not dataset.has_negatives:
            return ClassScores(*ranker.rank_classes(points, top, offsets, exclusion))
        columns, scores = ranker.rank_classes(points, top + 1, offsets, exclusion)
        is_negative = self.vectors.codes[columns] == dataset.class_count
        top_indices = np.argsort(is_negative, axis=1, kind="stable")[:, :top]
        known_scores = np.take_along_axis(np.where(is_negative, -np.inf, scores), top_indices, 1)
        if self.training.settings:
            penalized = is_negative[:, 0] & np.isfinite(scores[:, 1])
            known_scores[penalized] -= _NEGATIVE_PENALTY * (scores[penalized, :1] - scores[penalized, 1:2])
        return ClassScores(np.take_along_axis(columns, top_indices, 1), known_scores)
