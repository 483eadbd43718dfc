"""Adding and removing rows, and recalibrating. An update returns a new model, and retrains only what changes."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engines.core.execution import Execution
from engines.evm.calibration.calibration_set import CalibrationSet
from engines.evm.calibration.conformal import compute_conformal_rank
from engines.evm.calibration.proximity import NOT_SMALL
from engines.evm.calibration.small_classes import assign_size_groups
from engines.evm.core.arrays import BoolArray, Int32Array, RowEditor
from engines.evm.core.constants import REFIT_ROW_FRACTION
from engines.evm.core.kernel_ridge import KernelRidge, load_features
from engines.evm.core.transform import MAX_FLOAT32_COORDINATE
from engines.evm.data.dataset import REMOVED, Dataset
from engines.evm.data.duplicates import has_unmarked_duplicates
from engines.evm.data.fingerprints import compute_fingerprints
from engines.evm.data.row_ids import RowIds
from engines.evm.data.validation import (
    check_model_size,
    encode_labels,
    format_typed,
    needs_approximate_search,
    sort_classes,
)
from engines.evm.fit import calibrate_scorer, fit_dataset, read_calibration_set
from engines.evm.inputs import read_inputs
from engines.evm.model import Model, RefitBudget
from engines.evm.scoring.extreme_set import fit_extreme_set
from engines.evm.scoring.incremental import retrain_rows
from engines.evm.scoring.landmarks import MAX_EXTENDED_LANDMARK_COUNT
from engines.evm.scoring.recall import tune_search
from engines.evm.scoring.scorer import ExtremeVectorScorer
from schemas.common.arrays import Int64Array
from schemas.errors import InvalidRequestError, quote_text, suggest_name
from schemas.evm.model import Label, RowId
from schemas.evm.requests import EvmCalibrationRequest, EvmRemoval, EvmSamplesRequest

# Measuring the recall takes an exhaustive search, so it is repeated only if this fraction of the rows changes.
_RECALL_UPDATE_FRACTION = 0.01
# Scoring the held-out rows is most of the cost of adding a few rows to a large model.
_RECALIBRATION_GROWTH = 1.002
_COPYING_EDITOR = RowEditor()


class AddedSamples(NamedTuple):
    model: Model
    indices: range
    replaced_indices: list[int]


def add_samples(
    model: Model, request: EvmSamplesRequest, execution: Execution, editor: RowEditor = _COPYING_EDITOR
) -> AddedSamples:
    """Add the rows of `request` to `model`, after the last index ever used. A repeated id replaces its row."""
    old_dataset, columns = model.dataset, model.columns
    inputs = read_inputs(request, request, columns, execution)
    is_replaced = np.zeros(len(old_dataset.codes), np.bool_)
    if model.ids and inputs.ids:
        is_replaced[model.ids.find_rows(inputs.ids)] = True
        is_replaced &= old_dataset.codes != REMOVED
    old_codes = np.where(is_replaced, np.int32(REMOVED), old_dataset.codes)
    classes = sort_classes([*_list_labels(model, old_codes), *inputs.labels])
    codes = np.append(
        _remap_class_codes(old_codes, model, classes), encode_labels(inputs.labels, [*classes, None])
    )

    calibration_set = _retain_calibration_rows(model, classes, is_replaced, execution)
    old_vectors, vectors = old_dataset.vectors, inputs.vectors
    if model.encoding and inputs.encoding:
        old_vectors = inputs.encoding.extend_vectors(old_vectors, model.encoding)
        calibration_vectors = inputs.encoding.extend_vectors(calibration_set.vectors, model.encoding)
        calibration_set = calibration_set._replace(vectors=calibration_vectors)
    # One float64 row would otherwise double the size of a large model.
    if (
        model.training.partition
        and old_vectors.itemsize < 8
        and float(np.abs(vectors).max()) < MAX_FLOAT32_COORDINATE
    ):
        vectors = vectors.astype(np.float32 if vectors.itemsize > 4 else vectors.dtype, copy=False)
    old_fingerprints = (
        old_dataset.fingerprints if old_vectors is old_dataset.vectors else compute_fingerprints(old_vectors)
    )
    fingerprints = editor.append_rows(old_fingerprints, compute_fingerprints(vectors))
    dataset = Dataset(
        editor.append_rows(old_vectors, vectors),
        codes,
        len(classes),
        fingerprints,
        old_dataset.duplicate_groups,
    )

    rate = None
    if request.calibration:
        columns = columns._replace(encoding=inputs.encoding, classes=classes, vectors=old_vectors)
        calibration_set, rate = (
            read_calibration_set(request.calibration, request, columns, execution),
            model.rate,
        )
    ids = model.ids
    if ids or inputs.ids:
        ids = ids or RowIds.from_values(None, len(old_dataset.codes))
        ids = ids.append_ids(RowIds.from_values(inputs.ids, len(vectors)), editor)
    updated = _update_model(model, classes, dataset, calibration_set, rate, execution, editor)
    return AddedSamples(
        replace(updated, ids=ids, encoding=inputs.encoding),
        range(len(old_dataset.codes), len(codes)),
        np.flatnonzero(is_replaced).tolist(),
    )


def remove_samples(
    model: Model, request: EvmRemoval, execution: Execution, editor: RowEditor = _COPYING_EDITOR
) -> Model:
    """Remove from `model` the rows that `request` selects. The other rows keep their indices."""
    dataset = model.dataset
    mask = mark_selected_rows(model, request) & (dataset.codes != REMOVED)
    if request.indices is not None and not (is_active := np.isin(request.indices, dataset.active_rows)).all():
        raise InvalidRequestError(
            f"The model has no row {request.indices[is_active.argmin()]}: it has been removed."
        )
    reject_absent_keys(list_absent_keys(model, request, mask), model, request)
    return remove_rows(model, mask, execution, editor)


def remove_rows(model: Model, mask: BoolArray, execution: Execution, editor: RowEditor) -> Model:
    """Remove from `model`, and from its calibration set, the active rows of `mask`, shape (rows,)."""
    remaining = model.dataset.remove_rows(mask)
    classes = sort_classes(_list_labels(model, remaining.codes))
    dataset = replace(
        remaining, codes=_remap_class_codes(remaining.codes, model, classes), class_count=len(classes)
    )
    calibration_set = _retain_calibration_rows(model, classes, mask, execution)
    return _update_model(model, classes, dataset, calibration_set, None, execution, editor)


def recalibrate_model(model: Model, request: EvmCalibrationRequest, execution: Execution) -> Model:
    """Calibrate `model` to the rate or on the inputs of `request`."""
    calibration_set = model.calibration_set
    if request.calibration:
        calibration_set = read_calibration_set(request.calibration, request, model.columns, execution)
        if not len(calibration_set.codes):
            raise InvalidRequestError("No row of calibration is of a known class, so it cannot set the rate.")
    rate = request.false_reject_rate or model.rate
    return _update_model(
        model, model.classes, model.dataset, calibration_set, rate, execution, _COPYING_EDITOR
    )


def mark_selected_rows(model: Model, request: EvmRemoval) -> BoolArray:
    """Mark the rows of `model` that have the indices, ids or labels of `request`, removed rows included."""
    row_count = len(model.dataset.codes)
    if request.labels:
        codes = encode_labels(request.labels, model.classes)
        return np.isin(model.dataset.codes, codes[codes != REMOVED])
    mask = np.zeros(row_count, np.bool_)
    if request.indices is not None:
        if len(invalid := request.indices[(request.indices < 0) | (request.indices >= row_count)]):
            raise InvalidRequestError(
                f"The model has no row {invalid[0]}: indices run from 0 to {row_count - 1}."
            )
        mask[request.indices] = True
    elif model.ids and request.ids:
        mask[model.ids.find_rows(request.ids)] = True
    return mask


def list_absent_keys(model: Model, request: EvmRemoval, mask: BoolArray) -> list[Label | RowId]:
    """Return the labels or ids of `request` that none of the rows of `mask` has."""
    present: set[Label | None] = set(model.classes if request.labels else ())
    if request.ids and model.ids:
        present = set(map(model.ids.get_id, np.flatnonzero(mask).tolist()))
    return [key for key in request.labels or request.ids or () if key not in present]


def reject_absent_keys(keys: list[Label | RowId], model: Model, request: EvmRemoval) -> None:
    """Raise an error that names the first of `keys`, labels or ids of `request` that `model` lacks."""
    if not keys:
        return
    key, hint = keys[0], ' The integer 1 and the string "1" are different.'
    if request.ids:
        raise InvalidRequestError(
            f"The model has no row with the id {format_typed(key)}.{hint * str(key).isdecimal()}"
        )
    hint = hint if str(key) in map(str, model.classes) else suggest_name(key, model.classes)
    raise InvalidRequestError(f"The model has no class {quote_text(key)}.{hint}")


def _list_labels(model: Model, codes: Int32Array) -> list[Label | None]:
    labels = [*model.classes, None]
    return [labels[code] for code in np.flatnonzero(np.bincount(codes[codes != REMOVED]))]


def _remap_class_codes(codes: Int32Array, model: Model, classes: list[Label]) -> Int32Array:
    """Convert `model`'s `codes` to those of `classes`. REMOVED, which is −1, indexes the last entry of the table."""
    return np.append(encode_labels([*model.classes, None], [*classes, None]), np.int32(REMOVED))[codes]


def _retain_calibration_rows(
    model: Model, classes: list[Label], is_removed: BoolArray, execution: Execution
) -> CalibrationSet:
    """Return `model`'s calibration inputs that are of `classes`, and duplicate no row of `is_removed`."""
    inputs, dataset = model.calibration_set, model.dataset
    if len(inputs.codes) and is_removed.any():
        rows = inputs.match_training_rows(dataset, model.training.transform.cosine, execution).training_rows
        inputs = inputs.select_subset(~np.isin(rows, dataset.representatives[is_removed]))
        inputs = inputs.exclude_fingerprints(
            compute_fingerprints(dataset.vectors[is_removed], single_precision=True)
        )
    return CalibrationSet.from_codes(inputs.vectors, _remap_class_codes(inputs.codes, model, classes))


def _update_model(
    model: Model,
    classes: list[Label],
    dataset: Dataset,
    calibration_set: CalibrationSet,
    rate: float | None,
    execution: Execution,
    editor: RowEditor,
) -> Model:
    """Return the model of `dataset`, which extends `model`'s, calibrated to `rate` if that is given."""
    options, old_training = model.options, model.training
    if rate is not None:
        options = options.model_copy(update={"threshold": None, "false_reject_rate": rate})
    is_changed = np.ones(len(dataset.codes), np.bool_)
    is_changed[: len(old_training.held_out)] = (dataset.codes[: len(old_training.held_out)] == REMOVED) & (
        old_training.dataset.codes != REMOVED
    )
    is_new_class = encode_labels(classes, model.classes) == REMOVED
    budget = RefitBudget(
        model.refit_budget.row_count - int(is_changed.sum()),
        model.refit_budget.class_count - (int(is_new_class.sum()) if old_training.settings else 0),
    )
    updated = None
    if (
        min(budget) >= 0
        and dataset.vectors.shape[1] == model.dimensions
        and needs_approximate_search(options, dataset) == bool(old_training.partition)
        and not _invalidates_calibration(model, classes, dataset, is_new_class, rate, execution)
    ):
        check_model_size(dataset, len(calibration_set.codes), options, bool(old_training.partition))
        calibration_set = calibration_set.match_training_rows(
            dataset, old_training.transform.cosine, execution
        )
        held_out = _extend_held_out(old_training.held_out, dataset, calibration_set.duplicated_rows)
        if not old_training.settings or held_out[calibration_set.duplicated_rows].all():
            scorer, recall = model.scorer, model.search_recall
            if is_changed.any():
                scorer, recall = _update_scorer(
                    model, classes, dataset, held_out, is_changed, execution, editor
                )
            if rate is None and classes == model.classes and _is_negligible_addition(model, scorer):
                updated = replace(model, scorer=scorer, refit_budget=budget)
            else:
                updated = calibrate_scorer(
                    options, classes, scorer, calibration_set, model.held_out_scores, budget, execution
                )
            updated = replace(updated, search_recall=recall)
    # A refit holds out more rows for a lower rate.
    if updated and rate and rate < model.rate and not len(calibration_set.codes):
        updated = updated if compute_conformal_rank(rate, updated.calibration.count) else None
    updated = updated or fit_dataset(options, classes, dataset, calibration_set, execution)
    return replace(updated, ids=model.ids, encoding=model.encoding, metadata=model.metadata)


def _invalidates_calibration(
    model: Model,
    classes: list[Label],
    dataset: Dataset,
    is_new_class: BoolArray,
    rate: float | None,
    execution: Execution,
) -> bool:
    """Test whether only a full refit can calibrate the model of `dataset`."""
    old_training = model.training
    is_cross_validated = old_training.settings is not None and not old_training.held_out.any()
    if model.options.threshold is not None:
        return rate is not None and (is_cross_validated or old_training.settings is None)
    # Cross-validated scores cannot be computed again, so they serve only while the classes stay the same.
    if is_cross_validated and (
        classes != model.classes or dataset.class_sizes[-1] != old_training.dataset.class_sizes[-1]
    ):
        return True
    lacks_donors = is_cross_validated and not len(model.held_out_scores.rows)
    if model.has_unmarked_duplicates or (lacks_donors and (assign_size_groups(dataset) != NOT_SMALL).any()):
        return True
    if old_training.partition or not is_new_class.any():
        return False
    # A projection fits a class that it has not seen more loosely, and only small classes have a second test.
    if (
        old_training.transform.residual_penalty
        and (assign_size_groups(dataset)[is_new_class] == NOT_SMALL).any()
    ):
        return True
    rows = dataset.distinct_rows[np.append(is_new_class, False)[dataset.codes[dataset.distinct_rows]]]
    return has_unmarked_duplicates(dataset, rows, old_training.transform.cosine, execution)


def _is_negligible_addition(model: Model, scorer: ExtremeVectorScorer) -> bool:
    """Test whether the calibration of `model` also holds for `scorer`, which has the same classes.

    Added rows of known classes can only raise scores, so the old threshold is slightly conservative. It is
    computed again whenever the number of rows passes a power of `_RECALIBRATION_GROWTH`.
    """
    old_dataset, dataset = model.dataset, scorer.training.dataset
    old_count, count = len(old_dataset.active_rows), len(dataset.active_rows)
    added_codes = dataset.codes[len(old_dataset.codes) :]
    return (
        scorer.training.partition is not None
        and scorer.kernel is None
        and 0 < len(added_codes) == count - old_count
        and not scorer.is_reduced
        and int(math.log(old_count, _RECALIBRATION_GROWTH)) == int(math.log(count, _RECALIBRATION_GROWTH))
        and bool((added_codes < dataset.class_count).all())
        and model.small_class_references is None
        and bool((assign_size_groups(dataset) == NOT_SMALL).all())
    )


def _update_scorer(
    model: Model,
    classes: list[Label],
    dataset: Dataset,
    held_out: BoolArray,
    is_changed: BoolArray,
    execution: Execution,
    editor: RowEditor,
) -> tuple[ExtremeVectorScorer, float | None]:
    training = retrain_rows(model.training, dataset, held_out, model.options.tail_size, execution, editor)
    kernel = _extend_kernel(model, dataset, is_changed) if classes == model.classes else None
    extreme_set = fit_extreme_set(training, model.options, execution, kernel)
    if training.partition and is_changed.mean() > _RECALL_UPDATE_FRACTION:
        return tune_search(training, extreme_set, execution)
    return ExtremeVectorScorer(training, extreme_set), model.search_recall


def _extend_kernel(model: Model, dataset: Dataset, is_changed: BoolArray) -> KernelRidge | None:
    """Return `model`'s kernel for `dataset`, which has the same classes, or None if it must be fitted again.

    A removed landmark must leave no trace, and the regression underrates a class that has outgrown it.
    """
    kernel, old_dataset = model.scorer.kernel, model.dataset
    if not kernel or model.scorer.is_reduced:
        return None
    rows = dataset.distinct_rows[dataset.distinct_rows >= len(old_dataset.codes)]
    landmark_counts, added_counts = (
        np.bincount(codes, minlength=dataset.class_count + 1)
        for codes in (old_dataset.codes[kernel.rows], dataset.codes[rows])
    )
    if (
        is_changed[kernel.rows].any()
        or (added_counts > REFIT_ROW_FRACTION * landmark_counts).any()
        or len(kernel.rows) + len(rows) > MAX_EXTENDED_LANDMARK_COUNT
    ):
        return None
    if not kernel.hulls or not len(rows):
        return kernel
    features = load_features(model.training.transform, dataset.vectors[rows])
    return kernel.extend_hulls(rows, features, dataset.codes[rows])


def _extend_held_out(old_held_out: BoolArray, dataset: Dataset, required_rows: Int64Array) -> BoolArray:
    """Hold out new rows at the old rows' rate, and all `required_rows`, except a class's first and negatives.

    A duplicate follows its representative.
    """
    start, row_count = len(old_held_out), len(dataset.codes)
    held_out = np.concatenate([old_held_out, np.zeros(row_count - start, np.bool_)])
    if row_count > start and old_held_out.any():
        held_out[start:] = np.random.default_rng(start).random(row_count - start) < old_held_out.mean()
        held_out[required_rows[required_rows >= start]] = True
        codes, first_indices = np.unique(dataset.codes[start:], return_index=True)
        held_out[start + first_indices[~np.isin(codes, dataset.codes[:start], kind="table")]] = False
        held_out[start:] = held_out[dataset.representatives[start:]] & (
            dataset.codes[start:] < dataset.class_count
        )
    return held_out
