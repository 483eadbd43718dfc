"""Erasing training rows from every version of a model.

Versions from different fits number their rows differently, so a row is identified by its id, its label or the
fingerprint of its vector.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from engines.core.execution import Execution
from engines.evm.core.arrays import BoolArray, RowEditor, UInt64Array
from engines.evm.data.dataset import REMOVED
from engines.evm.data.encoding import erase_unused_categories
from engines.evm.data.fingerprints import compute_fingerprints
from engines.evm.model import Model
from engines.evm.scoring.scorer import ExtremeVectorScorer
from engines.evm.update import list_absent_keys, mark_selected_rows, reject_absent_keys, remove_rows
from schemas.common.arrays import Int64Array
from schemas.evm.requests import EvmRemoval


@dataclass(frozen=True)
class Erasure:
    """The rows to erase, in terms that apply to any version."""

    selection: EvmRemoval
    """Their ids or labels."""
    rows: Int64Array
    """Their indices in the current version."""
    row_fingerprints: UInt64Array
    """For each of `rows`. All fingerprints here are single-precision."""
    fingerprints: UInt64Array
    """Those of the erased vectors, except any that a retained row of the current version also has."""

    @classmethod
    def from_request(cls, request: EvmRemoval, current: Model, versions: Iterable[Model]) -> Erasure:
        """Resolve `request` against the `current` model. `versions` are loaded only for ids or labels it lacks."""
        mask, dataset = mark_selected_rows(current, request), current.dataset
        rows, all_fingerprints = np.flatnonzero(mask), _compute_row_fingerprints(current)
        fingerprints = [all_fingerprints[mask]]
        absent_keys = list_absent_keys(current, request, mask)
        for model in versions if absent_keys else ():
            selected = mark_selected_rows(model, request)
            still_absent = set(list_absent_keys(model, request, selected))
            absent_keys = [key for key in absent_keys if key in still_absent]
            fingerprints.append(compute_fingerprints(model.dataset.vectors[selected], single_precision=True))
        reject_absent_keys(absent_keys, current, request)
        ids = request.ids
        if current.ids and not ids:
            is_active = dataset.codes[rows] != REMOVED
            ids = [value for value in map(current.ids.get_id, rows[is_active].tolist()) if value is not None]
        return cls(
            request.model_copy(update={"indices": None, "ids": ids}),
            rows,
            all_fingerprints[mask],
            np.setdiff1d(np.concatenate(fingerprints), all_fingerprints[~mask & (dataset.codes != REMOVED)]),
        )

    def mark_rows(self, model: Model) -> BoolArray:
        """Mark the rows of `model` to erase, shape (rows,), whether or not they are already removed."""
        fingerprints = _compute_row_fingerprints(model)
        mask = mark_selected_rows(model, self.selection) | np.isin(fingerprints, self.fingerprints)
        if model.ids and self.selection.ids:
            mask[model.ids.find_rows(self.selection.ids)] = True
        is_present = self.rows < len(mask)
        mask[self.rows[is_present]] |= (
            fingerprints[self.rows[is_present]] == self.row_fingerprints[is_present]
        )
        return mask

    def erase_rows(self, model: Model, execution: Execution, editor: RowEditor) -> Model:
        """Return `model` without the rows, or `model` itself if it holds none of them.

        Every removed row of the result is zeroed. InvalidRequestError means that no valid model would remain.
        """
        mask = self.mark_rows(model)
        calibration_set = model.calibration_set.exclude_fingerprints(self.fingerprints)
        if not mask.any() and len(calibration_set.codes) == len(model.calibration_set.codes):
            return model
        model = replace(model, calibration_set=calibration_set)
        if (mask := mask & (model.dataset.codes != REMOVED)).any():
            model = remove_rows(model, mask, execution, editor)
        return zero_removed_rows(model, editor)


def zero_removed_rows(model: Model, editor: RowEditor) -> Model:
    """Return `model` without the vectors, ids and category names that only its removed rows have."""
    dataset, is_removed = model.dataset, model.dataset.codes == REMOVED
    rows = np.flatnonzero(is_removed)
    if not len(rows):
        return model
    zeros = np.zeros((1, model.dimensions), dataset.vectors.dtype)
    dataset = replace(
        dataset,
        vectors=editor.replace_rows(dataset.vectors, rows, zeros),
        fingerprints=editor.replace_rows(dataset.fingerprints, rows, compute_fingerprints(zeros)),
    )
    encoding = model.encoding
    if encoding and not encoding.is_numeric:
        encoding = erase_unused_categories(encoding, dataset.vectors)
    scorer = ExtremeVectorScorer(replace(model.training, dataset=dataset), model.scorer.extreme_set)
    return replace(
        model, scorer=scorer, ids=model.ids and model.ids.erase_rows(is_removed), encoding=encoding
    )


def _compute_row_fingerprints(model: Model) -> UInt64Array:
    return compute_fingerprints(model.dataset.vectors, single_precision=True)
