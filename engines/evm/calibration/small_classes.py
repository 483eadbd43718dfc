"""Class-conditional (Mondrian) calibration for classes with few rows (Vovk, 2012).

An input of a small class is far from that class's few rows, and often scores best in another class, so a threshold
that is set on the large classes rejects it too often. Small classes are therefore grouped by size, and each group
has a second test: an input is also accepted if it is within a radius of one of the group's rows. The radius is
the smallest at which the two tests together hold the false-reject rate for inputs of the group.

The reference inputs of a group are its rows in the calibration set, or its held-out training rows,
if either are numerous. Otherwise they are simulated, by subsampling larger classes (the donors) to the
group's sizes.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from engines.core.execution import Execution
from engines.evm.calibration.calibration_set import CalibrationSet
from engines.evm.calibration.conformal import LOWEST_SCORE, ScoredRows, compute_conformal_rank
from engines.evm.calibration.proximity import GROUP_COUNT, NOT_SMALL, ProximityIndex, Whitening, fit_whitening
from engines.evm.core.arrays import BoolArray, FloatArray, Int32Array, group_rows, sample_rows
from engines.evm.core.constants import (
    CREDITED_FRACTION,
    DONOR_COUNT_EXPONENT,
    SIZE_GROUP_BOUNDS,
    SMALL_CLASS_RATIO,
)
from engines.evm.core.transform import Transform
from engines.evm.data.dataset import Dataset, compute_large_class_size
from engines.evm.data.duplicates import NO_DUPLICATE
from engines.evm.scoring.scorer import ExtremeVectorScorer
from schemas.common.arrays import Float64Array, Int64Array

_REFERENCE_COUNT = 1000
_MIN_REAL_REFERENCE_COUNT, _MIN_CREDITED_COUNT = 60, 5
_SWEEP_COUNT = 4
_WHITENING_FOLD_COUNT = 4
# With fewer donors than this, and over twice as many small classes, the simulation is not representative.
_MIN_DONOR_COUNT = 5


def assign_size_groups(dataset: Dataset) -> Int32Array:
    """Return each class's size group, or NOT_SMALL, with shape (classes,)."""
    sizes = dataset.class_sizes[:-1]
    is_small = (sizes == 1) | (
        (SMALL_CLASS_RATIO * sizes <= compute_large_class_size(sizes)) & (sizes <= SIZE_GROUP_BOUNDS[-1])
    )
    return np.where(is_small, np.searchsorted(SIZE_GROUP_BOUNDS, sizes), NOT_SMALL).astype(np.int32)


class SmallClassReferences(NamedTuple):
    """Real or simulated inputs of the small classes."""

    groups: Int32Array  # (references,)
    scores: Float64Array  # (references,)
    proximities: Float64Array  # (references, GROUP_COUNT): to the nearest row of each group
    donor_counts: Int32Array  # (GROUP_COUNT,): 0 unless the group's references are simulated
    whitening: Whitening | None


class _Draws(NamedTuple):
    """Reference inputs that are held-out training rows."""

    indices: Int64Array  # (draws,): into the held-out scores
    class_sizes: Int64Array  # (draws,): how many other rows of its class each is compared with


def build_references(
    scorer: ExtremeVectorScorer, calibration_set: CalibrationSet, held_out: ScoredRows, execution: Execution
) -> SmallClassReferences | None:
    """Return the references of each size group of `scorer`'s dataset, or None if no group has any."""
    dataset, transform = scorer.training.dataset, scorer.training.transform
    class_groups, sizes = assign_size_groups(dataset), dataset.class_sizes[:-1]
    if (class_groups == NOT_SMALL).all():
        return None
    whitening = fit_whitening(dataset, sizes > 0) if transform.cosine else None
    fold_count = _WHITENING_FOLD_COUNT if whitening else 1

    # A whitening fits the rows that it was estimated from too well, so a reference's omits its class.
    @cache
    def build_fold_index(fold: int) -> ProximityIndex:
        fold_whitening = whitening and fit_whitening(dataset, np.arange(len(sizes)) % fold_count != fold)
        return ProximityIndex(dataset, transform, fold_whitening, class_groups)

    def measure_draws(draws: _Draws) -> tuple[Float64Array, Float64Array]:
        rows = held_out.rows[draws.indices]
        own_proximities, other_proximities = np.empty(len(rows)), np.empty((len(rows), GROUP_COUNT))
        folds = dataset.codes[rows] % fold_count
        for subset in group_rows(np.arange(len(rows)), folds):
            index, inputs = build_fold_index(folds[subset[0]]), rows[subset]
            own_proximities[subset] = _sample_own_proximities(
                index, inputs, draws.class_sizes[subset], execution
            )
            other_proximities[subset] = index.compute_proximities(
                dataset.vectors[inputs], execution, dataset.codes[inputs]
            )
        return own_proximities, other_proximities

    usable_indices = np.flatnonzero(np.isin(held_out.rows, dataset.distinct_rows))
    usable_codes = held_out.codes[usable_indices]
    parts, donor_counts = [], np.zeros(GROUP_COUNT, np.int32)
    for group in np.unique(class_groups[class_groups != NOT_SMALL]).tolist():
        group_sizes = sizes[class_groups == group]
        is_supplied = (class_groups[calibration_set.codes] == group) & (
            calibration_set.training_rows == NO_DUPLICATE
        )
        is_member = (class_groups[usable_codes] == group) & (sizes[usable_codes] > 1)
        members = sample_rows(usable_indices[is_member], _REFERENCE_COUNT)
        donors = group_rows(usable_indices[sizes[usable_codes] > group_sizes.max()], held_out.codes)
        own_proximities = np.array(LOWEST_SCORE)
        if is_supplied.sum() >= _MIN_REAL_REFERENCE_COUNT:
            scores = calibration_set.scores[is_supplied]
            index = ProximityIndex(dataset, transform, whitening, class_groups)
            proximities = index.compute_proximities(calibration_set.vectors[is_supplied], execution)
        # The first group's classes of one row cannot be held out, and are the hardest.
        elif len(members) >= _MIN_REAL_REFERENCE_COUNT and group > 0:
            scores = held_out.scores[members]
            own_proximities, proximities = measure_draws(_Draws(members, sizes[held_out.codes[members]] - 1))
        elif donors:
            draws, donor_counts[group] = _draw_from_donors(donors, group_sizes, group), len(donors)
            own_proximities, proximities = measure_draws(draws)
            # A few donors do not show how much classes differ, so their distances are increased.
            own_proximities -= (
                np.subtract(*np.quantile(own_proximities, [0.84, 0.16]))
                / 2
                / len(donors) ** DONOR_COUNT_EXPONENT
            )
            # A simulated score omits the input's own class. The group's real scores show how often that class
            # accepts it, but not whether those inputs are the near ones, so only some are credited.
            scores = held_out.other_class_scores[draws.indices]
            if group == 0 and len(members) >= _MIN_CREDITED_COUNT:
                credited = scores[: int(CREDITED_FRACTION * len(scores))]
                np.maximum(credited, np.resize(held_out.scores[members], len(credited)), out=credited)
        else:
            continue
        proximities[:, group] = np.maximum(proximities[:, group], own_proximities)
        parts.append((np.full(len(scores), group, np.int32), scores, proximities))
    if not parts:
        return None
    groups, scores, proximities = map(np.concatenate, zip(*parts, strict=True))
    return SmallClassReferences(groups, scores, proximities, donor_counts, whitening)


def _draw_from_donors(donors: list[Int64Array], group_sizes: Int64Array, seed: int) -> _Draws:
    """Draw equally many inputs from each of `donors`, a class's indices into the held-out scores."""
    random = np.random.default_rng(seed)
    drawn = np.resize(random.permutation(len(donors)), _REFERENCE_COUNT).tolist()
    indices = np.array([donors[donor][random.integers(len(donors[donor]))] for donor in drawn])
    return _Draws(indices, random.choice(group_sizes, _REFERENCE_COUNT))


def _sample_own_proximities(
    index: ProximityIndex, rows: Int64Array, class_sizes: Int64Array, execution: Execution
) -> Float64Array:
    """Return the proximity of each of `rows` (n,) to a sample of `class_sizes` (n,) other rows of its class."""
    dataset, random, proximities = index.dataset, np.random.default_rng(0), np.empty(len(rows))
    distinct_rows, codes = dataset.distinct_rows, dataset.codes[rows]
    members = dataset.group_by_class(distinct_rows[np.isin(dataset.codes[distinct_rows], codes)])
    for draws, class_rows in zip(group_rows(np.arange(len(rows)), codes), members, strict=True):
        execution.report_progress()
        samples = []
        for row, size in zip(rows[draws], class_sizes[draws], strict=True):
            sample = random.choice(class_rows, size + 1, replace=False)
            samples.append(np.append(row, sample[sample != row][:size]))
        pool = np.unique(np.concatenate(samples))
        pool_points = index.map_vectors(dataset.vectors[pool])
        for draw, sample in zip(draws, samples, strict=True):
            points = pool_points[pool.searchsorted(sample)]
            proximities[draw] = index.compute_class_proximity(points[0], points[1:])
    return proximities


@dataclass(frozen=True)
class SmallClassTest:
    """The second acceptance test of a model of `dataset`."""

    dataset: Dataset
    transform: Transform
    references: SmallClassReferences

    @cached_property
    def index(self) -> ProximityIndex:
        return ProximityIndex(
            self.dataset, self.transform, self.references.whitening, assign_size_groups(self.dataset)
        )

    def mark_supported_groups(self) -> BoolArray:
        """Mark the size groups, shape (GROUP_COUNT,), whose references are representative."""
        class_groups, donor_counts = assign_size_groups(self.dataset), self.references.donor_counts
        class_counts = np.bincount(class_groups[class_groups != NOT_SMALL], minlength=GROUP_COUNT)
        has_few_donors = (
            (donor_counts > 0) & (donor_counts < _MIN_DONOR_COUNT) & (class_counts > 2 * donor_counts)
        )
        return np.isin(np.arange(GROUP_COUNT), self.references.groups) & ~has_few_donors

    def compute_min_proximities(self, rate: float, score_threshold: float) -> Float64Array:
        """Return, for each group, the proximity from which an input is accepted; ∞ if the score's test suffices.

        One group's test also accepts inputs of the others, so the groups are solved by coordinate iteration. The
        last sweep only lowers the thresholds, so that the rate holds for every group at the end.
        """
        groups, scores, proximities, *_ = self.references
        thresholds = np.full(GROUP_COUNT, np.inf)
        for sweep in range(_SWEEP_COUNT):
            for group in np.unique(groups).tolist():
                previous, thresholds[group] = thresholds[group], np.inf
                group_members = proximities[groups == group]
                is_accepted = (scores[groups == group] >= score_threshold) | (
                    group_members >= thresholds
                ).any(axis=1)
                ordered = np.sort(np.where(is_accepted, np.inf, group_members[:, group]))
                thresholds[group] = ordered[max(compute_conformal_rank(rate, len(group_members)), 1) - 1]
                if sweep == _SWEEP_COUNT - 1:
                    thresholds[group] = min(thresholds[group], previous)
        return thresholds

    def compute_margins(
        self, vectors: FloatArray, min_proximities: Float64Array, execution: Execution
    ) -> Float64Array:
        """Return by how much each of `vectors` (n, dimensions) passes the test; it fails if that is negative."""
        margins: Float64Array = (self.index.compute_proximities(vectors, execution) - min_proximities).max(
            axis=1
        )
        return margins
