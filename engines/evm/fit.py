"""Fitting a model to all its rows at once."""

import math
from dataclasses import replace

import numpy as np

from engines.core.execution import Execution
from engines.evm.calibration.calibration_set import CalibrationSet
from engines.evm.calibration.conformal import ScoredRows
from engines.evm.calibration.held_out import score_cross_validated, score_leave_one_out
from engines.evm.calibration.small_classes import build_references
from engines.evm.core.arrays import BoolArray, FloatArray
from engines.evm.core.constants import REFIT_CLASS_FRACTION, REFIT_ROW_FRACTION
from engines.evm.core.transform import MAX_FLOAT32_COORDINATE, Transform
from engines.evm.data.dataset import Dataset
from engines.evm.data.duplicates import mark_near_duplicates
from engines.evm.data.fingerprints import compute_fingerprints
from engines.evm.data.row_ids import RowIds
from engines.evm.data.validation import (
    check_model_size,
    encode_labels,
    needs_approximate_search,
    sort_classes,
    validate_vectors,
)
from engines.evm.inputs import read_inputs, read_training_inputs
from engines.evm.model import Model, ModelColumns, RefitBudget
from engines.evm.scoring.extreme_set import fit_extreme_set
from engines.evm.scoring.recall import tune_search
from engines.evm.scoring.scorer import ExtremeVectorScorer
from engines.evm.scoring.training import train_rows
from engines.evm.tuning.selection import learn_transform, select_settings
from schemas.errors import InvalidRequestError
from schemas.evm.model import DEFAULT_FALSE_REJECT_RATE, MAX_MAGNITUDE, TEXTBOOK_THRESHOLD, EvmOptions, Label
from schemas.evm.requests import ColumnOptions, EvmFit, EvmTraffic

# Embeddings that were rounded to float16, or to three decimals, still count as unit vectors.
_UNIT_NORM_TOLERANCE = 0.01
# A model with approximate search is refitted when it has grown by half, so loading in batches has linear cost.
_APPROXIMATE_REFIT_FRACTION = 0.5


def fit_model(request: EvmFit, execution: Execution) -> Model:
    """Fit a model to the training rows of `request`."""
    inputs, features = read_training_inputs(request, execution)
    vectors, classes = inputs.vectors, sort_classes(inputs.labels)
    options = _resolve_options(request, vectors, features)
    cosine = options.distance == "cosine"
    validate_vectors(vectors, vectors.shape[1], cosine)
    if vectors.dtype == np.float64 and 0 < max(vectors.max(), -vectors.min()) < 1 / MAX_MAGNITUDE:
        raise InvalidRequestError(f"Every number is within ±{1 / MAX_MAGNITUDE:g} of zero; rescale the data.")
    codes = encode_labels(inputs.labels, [*classes, None])
    dataset = Dataset(vectors, codes, len(classes), compute_fingerprints(vectors))
    calibration_set = CalibrationSet.from_codes(vectors[:0], codes[:0])
    if request.calibration:
        columns = ModelColumns(features, inputs.encoding, classes, cosine, vectors, dataset.active_rows)
        calibration_set = read_calibration_set(request.calibration, request, columns, execution)
    return replace(
        fit_dataset(options, classes, dataset, calibration_set, execution, distributed=True),
        ids=RowIds.from_values(inputs.ids, len(vectors)) if inputs.ids else None,
        encoding=inputs.encoding,
        metadata=request.metadata,
    )


def read_calibration_set(
    rows: EvmTraffic, options: ColumnOptions, columns: ModelColumns, execution: Execution
) -> CalibrationSet:
    """Return the request's calibration `rows` of known classes, matched to `columns`."""
    inputs = read_inputs(rows, options, columns, execution, "calibration.vectors")
    return CalibrationSet.from_labels(inputs.vectors, inputs.labels, columns.classes)


def _resolve_options(request: EvmFit, vectors: FloatArray, features: list[str] | None) -> EvmOptions:
    options = {name: getattr(request, name) for name in EvmOptions.model_fields} | {"features": features}
    if request.distance == "auto":
        options["distance"] = "cosine" if _has_unit_norms(vectors) else "euclidean"
    if request.false_reject_rate is None and request.threshold is None:
        if request.variant == "textbook" and not request.calibration:
            options["threshold"] = TEXTBOOK_THRESHOLD
        else:
            options["false_reject_rate"] = DEFAULT_FALSE_REJECT_RATE
    return EvmOptions(**options)


def _has_unit_norms(vectors: FloatArray) -> bool:
    return all(
        np.abs(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)) - 1).max() <= _UNIT_NORM_TOLERANCE
        for rows in (vectors[:1], vectors)
    )


def fit_dataset(
    options: EvmOptions,
    classes: list[Label],
    dataset: Dataset,
    calibration_set: CalibrationSet,
    execution: Execution,
    distributed: bool = False,
) -> Model:
    """Select the settings, train on every active row of `dataset`, reduce, and calibrate.

    A large tuned model excludes one fold from metric learning, and is calibrated on it. A small one needs all its
    rows, so it is calibrated by cross-validation. If `distributed`, a job's workers may share the work; each of
    them repeats this call, so its arguments must depend on the request alone.
    """
    approximate, cosine = needs_approximate_search(options, dataset), options.distance == "cosine"
    check_model_size(dataset, len(calibration_set.codes), options, approximate)
    transform, settings = Transform(cosine), None
    if approximate and options.variant == "textbook" and not cosine:
        _check_float32_range(dataset.vectors)
    if options.variant == "tuned" or options.threshold is None:
        dataset = mark_near_duplicates(dataset, cosine, execution)
    calibration_set = calibration_set.match_training_rows(dataset, cosine, execution)
    held_out = np.zeros(len(dataset.codes), np.bool_)
    folds: list[tuple[BoolArray, Transform]] = []
    if options.variant == "tuned":
        rate = options.false_reject_rate or DEFAULT_FALSE_REJECT_RATE
        masks = dataset.make_folds(rate, calibration_set.duplicated_rows)
        is_reduced = options.requires_set_cover(len(dataset.active_rows))
        settings, transforms = select_settings(dataset, masks, cosine, is_reduced, execution)
        if len(masks) == 1:
            held_out, transform = masks[0], transforms[0]
        else:
            folds = list(zip(masks, transforms, strict=True))
            transform = learn_transform(dataset, settings.metric, cosine, execution)
    progress = (0.5 if settings else 0.0, 0.9) if distributed else None
    training = train_rows(
        dataset, transform, settings, held_out, options.tail_size, approximate, execution, progress
    )
    scorer, recall = tune_search(training, fit_extreme_set(training, options, execution), execution)
    row_fraction, class_fraction = REFIT_ROW_FRACTION, REFIT_CLASS_FRACTION
    if approximate:
        row_fraction = class_fraction = _APPROXIMATE_REFIT_FRACTION
    budget = RefitBudget(
        int(row_fraction * len(dataset.active_rows)), 0 if folds else math.ceil(class_fraction * len(classes))
    )
    cross_validated = score_cross_validated(scorer.training, folds, options, execution)
    model = calibrate_scorer(options, classes, scorer, calibration_set, cross_validated, budget, execution)
    return replace(model, search_recall=recall)


def _check_float32_range(vectors: FloatArray) -> None:
    if (
        not 1 / MAX_FLOAT32_COORDINATE
        < max(float(vectors.max()), -float(vectors.min()))
        < MAX_FLOAT32_COORDINATE
    ):
        raise InvalidRequestError(
            f"Approximate search needs the largest number to be between {1 / MAX_FLOAT32_COORDINATE:g} and "
            f'{MAX_FLOAT32_COORDINATE:g} in magnitude. Rescale the data, or fit with "search": "exact".'
        )


def calibrate_scorer(
    options: EvmOptions,
    classes: list[Label],
    scorer: ExtremeVectorScorer,
    calibration_set: CalibrationSet,
    cross_validated: ScoredRows,
    budget: RefitBudget,
    execution: Execution,
) -> Model:
    """Return the calibrated model of `scorer`. `cross_validated` serves a tuned model without held-out rows."""
    training, held_out_scores = scorer.training, cross_validated
    if options.false_reject_rate is None:
        return Model(options, classes, scorer, calibration_set, held_out_scores, None, budget)
    if training.held_out.any():
        held_out_scores = score_leave_one_out(scorer, training.held_out, execution)
    elif training.settings is None:
        masks = training.dataset.make_folds(options.false_reject_rate, calibration_set.duplicated_rows)
        if masks and not scorer.is_reduced:
            held_out_scores = score_leave_one_out(scorer, np.any(masks, axis=0), execution)
        else:
            folds = [(mask, training.transform) for mask in masks]
            held_out_scores = score_cross_validated(training, folds, options, execution)
    calibration_set = calibration_set.compute_scores(scorer, held_out_scores, execution)
    references = build_references(scorer, calibration_set, held_out_scores, execution)
    return Model(options, classes, scorer, calibration_set, held_out_scores, references, budget)
