"""One immutable version of a classifier."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from engines.core.execution import Execution
from engines.evm.calibration.calibration_set import CalibrationSet
from engines.evm.calibration.conformal import Calibration, ScoredRows, compute_conformal_rank
from engines.evm.calibration.proximity import NOT_SMALL
from engines.evm.calibration.small_classes import (
    SmallClassReferences,
    SmallClassTest,
    assign_size_groups,
)
from engines.evm.core.arrays import FloatArray
from engines.evm.data.dataset import Dataset
from engines.evm.data.duplicates import has_unmarked_duplicates
from engines.evm.data.encoding import TableEncoding
from engines.evm.data.row_ids import RowIds
from engines.evm.scoring.inclusion import convert_to_probabilities
from engines.evm.scoring.scorer import ExtremeVectorScorer
from engines.evm.scoring.training import Training
from schemas.common.arrays import Float64Array, Int64Array
from schemas.errors import format_names
from schemas.evm.model import (
    DEFAULT_FALSE_REJECT_RATE,
    EvmColumn,
    EvmOptions,
    EvmSummary,
    ExtremeVector,
    Label,
)


class RefitBudget(NamedTuple):
    """The numbers of rows that may still be added or removed, and of classes added, before a full refit."""

    row_count: int
    class_count: int


class ModelColumns(NamedTuple):
    """What a request is matched to."""

    features: list[str] | None
    encoding: TableEncoding | None
    classes: list[Label]
    cosine: bool
    vectors: FloatArray  # (rows, dimensions): the donors of imputed values
    active_rows: Int64Array
    has_integer_ids: bool | None = None


@dataclass(frozen=True)
class Model:
    options: EvmOptions
    """As requested, but with `distance` resolved, and exactly one of `false_reject_rate` and `threshold` set."""
    classes: list[Label]
    """Sorted. A code is an index into this list."""
    scorer: ExtremeVectorScorer
    calibration_set: CalibrationSet
    held_out_scores: ScoredRows
    small_class_references: SmallClassReferences | None
    refit_budget: RefitBudget
    search_recall: float | None = None
    ids: RowIds | None = None
    encoding: TableEncoding | None = None
    metadata: dict[str, Any] | None = None
    is_calibrated_by_size: bool = True
    """False for a model of format 1, whose thresholds ignore class sizes and large groups of duplicates."""

    @property
    def training(self) -> Training:
        return self.scorer.training

    @property
    def dataset(self) -> Dataset:
        return self.scorer.training.dataset

    @property
    def dimensions(self) -> int:
        return int(self.dataset.vectors.shape[1])

    @property
    def rate(self) -> float:
        return self.options.false_reject_rate or DEFAULT_FALSE_REJECT_RATE

    @cached_property
    def columns(self) -> ModelColumns:
        dataset = self.dataset
        last_id = self.ids and self.ids.get_id(int(dataset.active_rows[-1]))
        return ModelColumns(
            self.options.features,
            self.encoding,
            self.classes,
            self.training.transform.cosine,
            dataset.vectors,
            dataset.active_rows,
            None if last_id is None else isinstance(last_id, int),
        )

    @cached_property
    def work_per_query(self) -> int:
        """The number of multiplications to classify one input."""
        test = self.small_class_test
        return self.scorer.work_per_query + (test.index.ranker.work_per_query if test else 0)

    @cached_property
    def calibration(self) -> Calibration:
        supplied = ScoredRows(self.calibration_set.codes, self.calibration_set.scores)
        is_small = assign_size_groups(self.dataset) != NOT_SMALL if self.is_calibrated_by_size else None
        return Calibration.from_scores(supplied, self.held_out_scores, len(self.classes), self.rate, is_small)

    @cached_property
    def has_p_values(self) -> bool:
        return (
            self.options.threshold is None and compute_conformal_rank(self.rate, self.calibration.count) > 0
        )

    @cached_property
    def small_class_test(self) -> SmallClassTest | None:
        references = self.small_class_references
        return references and SmallClassTest(self.dataset, self.training.transform, references)

    @cached_property
    def thresholds(self) -> tuple[Float64Array, Float64Array | None]:
        """The result of `compute_thresholds` at the model's own rate."""
        return self.compute_thresholds(self.rate)

    def compute_thresholds(self, rate: float) -> tuple[Float64Array, Float64Array | None]:
        """Return the score threshold of each class at `rate`, and the small-class test's minimum proximities."""
        thresholds, test = self.calibration.compute_thresholds(rate), self.small_class_test
        return thresholds, test.compute_min_proximities(rate, thresholds.max()) if test else None

    @cached_property
    def calibration_problem(self) -> str | None:
        """Why the false-reject rate may not hold, and what to send; None if it holds or δ is fixed."""
        if self.options.threshold is not None:
            return None
        required_count, supplied_codes = math.ceil(min(1 / self.rate, 1e18)) - 1, self.calibration_set.codes
        if not self.has_p_values:
            return (
                f"A false_reject_rate of {self.rate:g} needs {required_count:,} calibration inputs, and there are "
                f"{self.calibration.count:,}. Send that many labeled inputs or more as `calibration`"
                + ("." if len(supplied_codes) else ", or more distinct rows of each class.")
            )
        groups, test = assign_size_groups(self.dataset), self.small_class_test
        is_supported = groups == NOT_SMALL
        if test:
            is_supported |= test.mark_supported_groups()[groups]
        if len(supplied_codes) and (
            not self.is_calibrated_by_size or (self.dataset.class_sizes[:-1] == 1).all()
        ):
            is_supported |= np.isin(np.arange(len(groups)), supplied_codes) | (
                not len(self.held_out_scores.codes)
            )
        recalibrate = "POST its false_reject_rate to /calibrate, or send any update, to calibrate it again."
        if not is_supported.all():
            names = format_names(self.classes[code] for code in np.flatnonzero(~is_supported))
            if not self.is_calibrated_by_size:
                return (
                    f"This version was calibrated without regard to the small classes {names}. {recalibrate}"
                )
            return (
                f"Too few larger classes exist to calibrate the small classes {names}. Send 100 labeled inputs of "
                "those classes or more as `calibration`, or more rows of each."
            )
        if not len(supplied_codes) and self.has_unmarked_duplicates:
            return f"This version was calibrated on rows that have near-duplicates in training. {recalibrate}"
        return None

    @cached_property
    def has_unmarked_duplicates(self) -> bool:
        """Whether this is a model of format 1 with near-duplicates that its fit did not detect."""
        return not self.is_calibrated_by_size and has_unmarked_duplicates(
            self.dataset, self.dataset.distinct_rows, self.training.transform.cosine, Execution()
        )

    def build_summary(self, name: str, version: int, keep_versions: int | None = None) -> EvmSummary:
        """Describe this model as `version` of `name`, which retains `keep_versions` versions."""
        dataset, settings, kernel = self.dataset, self.training.settings, self.scorer.kernel
        threshold, score_threshold, warning = self.options.threshold, None, self.calibration_problem
        if threshold is None:
            score_threshold = float(
                self.thresholds[0][self.calibration_set.codes[0] if len(self.calibration_set.codes) else 0]
            )
            threshold = convert_to_probabilities(np.array(score_threshold)).item()
            if not warning and len(dataset.duplicate_groups) and not len(self.calibration_set.codes):
                warning = (
                    f"Near-duplicates were grouped, which leaves {len(dataset.distinct_rows):,} independent rows. If "
                    "live inputs are as close to the training rows as those are to each other, send some as "
                    "`calibration` to detect more unknowns."
                )
        search = "approximate" if self.training.partition else "exact"
        return EvmSummary(
            name=name,
            version=version,
            classes=self.classes,
            dimensions=self.dimensions,
            columns=self.encoding and self._describe_columns(self.encoding),
            ignored_columns=self.encoding.ignored_columns if self.encoding else [],
            samples=len(dataset.active_rows),
            known_negatives=np.count_nonzero(dataset.codes == dataset.class_count),
            extreme_vectors=np.count_nonzero(
                dataset.codes[self.scorer.extreme_set.rows] < dataset.class_count
            ),
            search_recall=self.search_recall,
            score_threshold=score_threshold,
            calibrated=self.options.threshold is None and not self.calibration_problem,
            advice=warning,
            calibration_rows=len(self.calibration_set.codes),
            metric=settings.metric if settings else "as sent",
            smoothing=settings.neighbor_count if settings else 0,
            kernel_landmarks=len(kernel.rows) if kernel else 0,
            metadata=self.metadata,
            keep_versions=keep_versions,
            **(dict(self.options) | {"threshold": threshold, "search": search}),
        )

    @staticmethod
    def _describe_columns(encoding: TableEncoding) -> list[EvmColumn]:
        return [
            EvmColumn(
                name=column.name,
                type=column.type,
                categories=list(filter(None, column.categories)) if column.type == "categorical" else None,
                missing_count=column.missing_count,
            )
            for column in encoding.columns
        ]

    def list_extreme_vectors(self, start: int, limit: int) -> list[ExtremeVector]:
        """Return the first `limit` extreme vectors whose index is at least `start`, except known negatives."""
        vectors = self.scorer.vectors
        is_listed = (vectors.rows >= min(start, len(self.dataset.codes))) & (
            vectors.codes < len(self.classes)
        )
        page = vectors.select_subset(np.flatnonzero(is_listed)[:limit])
        return [
            ExtremeVector(
                index=row,
                id=self.ids.get_id(row) if self.ids else None,
                label=self.classes[code],
                vector=self.dataset.vectors[row].tolist(),
                shape=shape,
                scale=scale,
            )
            for row, code, shape, scale in zip(*(array.tolist() for array in page), strict=True)
        ]
