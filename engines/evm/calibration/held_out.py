"""Scores of training rows that are exchangeable with those of new inputs: leave-one-out, or cross-validated."""

import math

import numpy as np

from engines.core.execution import Execution
from engines.evm.calibration.conformal import LOWEST_SCORE, NO_SCORES, ScoredRows
from engines.evm.core.arrays import BoolArray, Int32Array
from engines.evm.core.transform import Transform
from engines.evm.scoring.extreme_set import fit_extreme_set
from engines.evm.scoring.recall import tune_search
from engines.evm.scoring.scorer import ClassScores, ExtremeVectorScorer
from engines.evm.scoring.training import Training, train_rows
from schemas.common.arrays import Int64Array
from schemas.evm.model import EvmOptions


def score_leave_one_out(scorer: ExtremeVectorScorer, held_out: BoolArray, execution: Execution) -> ScoredRows:
    """Score the rows of `held_out` (rows,) without themselves and their duplicates, except a class's only row."""
    dataset = scorer.training.dataset
    rows = dataset.distinct_rows[held_out[dataset.distinct_rows]]
    rows = rows[(dataset.class_sizes[dataset.codes[rows]] > 1) & (dataset.codes[rows] < dataset.class_count)]
    if not len(rows):
        return NO_SCORES
    return _build_scored_rows(
        scorer, rows, dataset.codes[rows], scorer.score_training_rows(rows, 2, execution)
    )


def _build_scored_rows(
    scorer: ExtremeVectorScorer, rows: Int64Array, codes: Int32Array, best_two: ClassScores
) -> ScoredRows:
    scores, is_correct = best_two.scores, scorer.vectors.codes[best_two.columns[:, 0]] == codes
    other_scores = np.maximum(np.where(is_correct, scores[:, 1], scores[:, 0]), LOWEST_SCORE)
    is_scored = np.isfinite(scores[:, 0])
    return ScoredRows(codes[is_scored], scores[is_scored, 0], rows[is_scored], other_scores[is_scored])


def score_cross_validated(
    training: Training, folds: list[tuple[BoolArray, Transform]], options: EvmOptions, execution: Execution
) -> ScoredRows:
    """Score each of `folds`, a mask and a transform, by a model that is trained and reduced without its rows."""
    dataset = training.dataset
    if not folds or options.threshold is not None:
        return NO_SCORES

    def score_fold(fold: tuple[BoolArray, Transform]) -> ScoredRows:
        mask, transform = fold
        remaining = dataset.remove_rows(mask)
        # With the same tail size and fewer rows, the Weibulls would be wider, and the scores higher.
        tail_size = math.ceil(options.tail_size * len(remaining.active_rows) / len(dataset.active_rows))
        fold_model = train_rows(
            remaining,
            transform,
            training.settings,
            training.held_out,
            tail_size,
            bool(training.partition),
            execution,
        ).align_scores(training, options.requires_set_cover(len(dataset.active_rows)), execution)
        rows = dataset.distinct_rows[mask[dataset.distinct_rows]]
        scorer, _ = tune_search(fold_model, fit_extreme_set(fold_model, options, execution), execution)
        best_two = scorer.score_vectors(dataset.vectors[rows], 2, execution)
        return _build_scored_rows(scorer, rows, dataset.codes[rows], best_two)

    return ScoredRows(*map(np.concatenate, zip(*execution.map(score_fold, folds), strict=True)))
