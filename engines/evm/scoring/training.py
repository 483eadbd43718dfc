"""What a fit learns from the training rows, and the extreme vectors that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from engines.core.execution import Execution
from engines.evm.core.arrays import BoolArray, FloatArray
from engines.evm.core.constants import MARGIN_EXPONENT
from engines.evm.core.transform import Transform
from engines.evm.data.dataset import Dataset
from engines.evm.neighbors.partition import Partition, fit_partition
from engines.evm.scoring.inclusion import ExtremeVectors, convert_to_score
from engines.evm.scoring.margins import SCALE, SHAPE, MarginFitter, Margins
from engines.evm.scoring.smoothing import (
    DENSITY_NEIGHBOR_COUNT,
    ClassNeighbors,
    compute_density_factors,
    compute_median_neighbor_distance,
    find_class_neighbors,
    smooth_points,
)
from schemas.common.arrays import Float64Array, Int64Array
from schemas.evm.model import Metric

# Between these scores, Ψ differs from 0 and from 1 in double precision.
_MIN_SCORE, _MAX_SCORE = -5.0, 20.0


class TunedSettings(NamedTuple):
    """The result of model selection for the `tuned` variant."""

    metric: Metric
    neighbor_count: int
    """The number of neighbors in smoothing."""
    median_distance: float
    """The median distance from a held-out row to its best vector; 0 if no row could be held out."""
    tail_distance: float
    """The 99th percentile of that distance."""
    kernel_gamma: float | None = None
    """None if the space is linear."""
    has_hulls: bool = False


class PooledWeibull(NamedTuple):
    """The κ that the vectors of a tuned model share, and their median λ."""

    shape: float
    scale: float


@dataclass(frozen=True)
class Training:
    dataset: Dataset
    transform: Transform
    settings: TunedSettings | None
    """None for `textbook`."""
    held_out: BoolArray
    """(rows,): the rows that are excluded from metric learning, and calibrate the model. There may be none."""
    neighbors: ClassNeighbors | None
    """None for `textbook`."""
    points: FloatArray
    """(rows, rank), after smoothing: float64, or float32 with a `partition`."""
    partition: Partition | None
    """None for exact search."""
    margins: Margins
    pooled_override: PooledWeibull | None = None

    @cached_property
    def weibulls(self) -> tuple[Float64Array, Float64Array]:
        """κ and λ of each row. A tuned λ is shrunk towards the median, and increased where its class is sparse."""
        fitted, active_rows = self.margins.current, self.dataset.active_rows
        if self.settings is None or self.neighbors is None:
            return fitted[:, SHAPE], fitted[:, SCALE]
        shape, scale = self.pooled_override or self._pool_weibulls(self.settings)
        ratios = fitted[:, SCALE] / np.median(fitted[active_rows, SCALE])
        factors = compute_density_factors(self.neighbors, active_rows)[: len(fitted)]
        return np.full(len(fitted), shape), scale * ratios ** MARGIN_EXPONENT[self.transform.cosine] * factors

    def _pool_weibulls(self, settings: TunedSettings) -> PooledWeibull:
        """Take the median κ, since the few vectors with a low one have long tails and cause most errors.

        In high dimensions a class's own inputs lie beyond its margins, so λ is increased until the median known
        input has Ψ = 0.5. κ is decreased, which changes no ranking, if Ψ of known inputs would round to 0 or 1.
        """
        fitted, active_rows = self.margins.current, self.dataset.active_rows
        shape, scale = np.median(fitted[active_rows, SHAPE]), np.median(fitted[active_rows, SCALE])
        if settings.median_distance:
            lower_tail = np.log(settings.tail_distance / max(scale, settings.median_distance)) / -_MIN_SCORE
            upper_tail = np.log(scale / settings.median_distance) / _MAX_SCORE
            shape = 1 / max(1 / shape, min(max(lower_tail, upper_tail), 1))
        return PooledWeibull(
            shape, max(scale, settings.median_distance * np.exp(convert_to_score(0.5) / shape))
        )

    def align_scores(self, target: Training, is_reduced: bool, execution: Execution) -> Training:
        """Return this fold's training with the pooled Weibull of `target`, so that their scores are comparable.

        Two learned spaces differ in scale, which the median neighbor distance of these rows in each measures.
        Unless it `is_reduced`, `target` also has more rows and so shorter distances, which is mostly corrected
        for. Classes of a few rows are not corrected: there the neighbor distance changes far more than the
        distance to a new input does.
        """
        if not (target.settings and target.neighbors and self.neighbors):
            return self
        shape, scale = target._pool_weibulls(target.settings)
        target_points = target.transform.map_vectors(self.dataset.vectors)
        own_distance = compute_median_neighbor_distance(self.neighbors)
        target_distance = compute_median_neighbor_distance(
            find_class_neighbors(target_points.__getitem__, self.dataset, self.held_out, 0, execution)
        )
        if not is_reduced:
            median_size = np.median(target.dataset.class_sizes[:-1])
            weight = np.clip(1 - 2 * DENSITY_NEIGHBOR_COUNT / median_size, 0, 0.75)
            full_distance = compute_median_neighbor_distance(target.neighbors)
            target_distance = target_distance ** (1 - weight) * full_distance**weight
        ratio = own_distance / target_distance if own_distance and target_distance else 1
        return replace(
            self, pooled_override=PooledWeibull(shape, scale * ratio ** (2 * self.transform.power))
        )

    def get_extreme_vectors(self, rows: Int64Array) -> ExtremeVectors:
        """Return the classes and Weibulls of the active `rows`."""
        shapes, scales = self.weibulls
        return ExtremeVectors(rows, self.dataset.codes[rows], shapes[rows], scales[rows])


def train_rows(
    dataset: Dataset,
    transform: Transform,
    settings: TunedSettings | None,
    held_out: BoolArray,
    tail_size: int,
    approximate: bool,
    execution: Execution,
    progress: tuple[float, float] | None = None,
) -> Training:
    """Transform and smooth the rows of `dataset`, and fit their Weibulls. `progress` is as in `fit_all`."""
    points: FloatArray = (transform.map_to_float32 if approximate else transform.map_vectors)(dataset.vectors)
    partition = fit_partition(points, dataset.active_rows, execution) if approximate else None
    neighbors = None
    if settings:
        neighbors = find_class_neighbors(
            lambda rows: points[rows].astype(np.float64, copy=False),
            dataset,
            held_out,
            settings.neighbor_count,
            execution,
            partition,
        )
        points = smooth_points(points, dataset.codes, neighbors, settings.neighbor_count)
    if approximate:  # These points are stored, and must not disclose removed rows.
        points[dataset.codes < 0] = 0
    margins = MarginFitter(dataset, points, transform, tail_size, partition, execution).fit_all(progress)
    return Training(dataset, transform, settings, held_out, neighbors, points, partition, margins)
