"""Choosing how many cells approximate search scans, and measuring its recall against exact search."""

from dataclasses import replace

import numpy as np

from engines.core.execution import Execution
from engines.evm.scoring.extreme_set import ExtremeSet
from engines.evm.scoring.inclusion import ApproximateRanker, Exclusion
from engines.evm.scoring.scorer import ExtremeVectorScorer
from engines.evm.scoring.training import Training

_SAMPLE_SIZE = 1000
_TARGET_RECALL = 0.995
# Unknown inputs lie between cells, and need more of them than the known rows of the sample do.
_MIN_PROBE_COUNT = 8
# The number of probes stops doubling once it would scan more coordinates than this: about a millisecond.
_MAX_SCANNED_NUMBERS = 6_000_000


def tune_search(
    training: Training, extreme_set: ExtremeSet, execution: Execution
) -> tuple[ExtremeVectorScorer, float | None]:
    """Return the scorer of `extreme_set`, and its recall if its search is approximate.

    Recall is the fraction of training rows, each left out, whose best vector is the one that exact search finds.
    Half of a sample selects the number of probes, and the other half measures the recall. Held-out rows are
    preferred, since the smoothed points of other rows' neighbors have moved towards them.
    """
    scorer, partition, dataset = (
        ExtremeVectorScorer(training, extreme_set),
        training.partition,
        training.dataset,
    )
    if not partition or not isinstance(scorer.ranker, ApproximateRanker):
        return scorer, None
    rows = dataset.distinct_rows
    if training.held_out[rows].any():
        rows = rows[training.held_out[rows]]
    rows = np.random.default_rng(0).permutation(rows)[:_SAMPLE_SIZE]
    points, offsets = scorer.map_training_rows(rows)
    exclusion = Exclusion(dataset.representatives[rows], dataset.representatives[extreme_set.rows])
    expected = scorer.ranker.find_top_classes_brute_force(points, offsets, exclusion)
    cell_count, probe_count = len(partition.centroids), _MIN_PROBE_COUNT
    max_probe_count = min(
        cell_count, _MAX_SCANNED_NUMBERS * cell_count // (len(extreme_set.rows) * points.shape[1])
    )
    while True:
        execution.report_progress()
        tuned = replace(training, partition=replace(partition, probe_count=min(probe_count, cell_count)))
        scorer = ExtremeVectorScorer(tuned, extreme_set)
        is_found = scorer.ranker.rank_classes(points, 1, offsets, exclusion).columns[:, 0] == expected
        if is_found[::2].mean() >= _TARGET_RECALL or probe_count >= max_probe_count:
            return scorer, float(is_found[len(rows) > 1 :: 2].mean())
        probe_count = min(2 * probe_count, max_probe_count)
