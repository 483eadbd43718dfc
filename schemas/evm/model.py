"""Open-set classifiers: the limits, the options of a fit, and the description of a fitted model."""

from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, GetPydanticSchema, model_validator
from pydantic_core import CoreSchema, core_schema

from schemas.common.arrays import Array
from schemas.common.base import Integer, Real, Schema, check_limit, limit_size

# Twice the largest model that is benchmarked, which leaves room for updates.
MAX_VECTORS = 2_000_000
# Four times the widest embeddings in common use.
MAX_DIMENSIONS = 16_384
# Rows × dimensions. A fit with approximate search takes about 14 bytes of memory for each, and with exact about 25.
MAX_NUMBERS = 800_000_000
MAX_EXACT_NUMBERS = 200_000_000
# Multiplications in one request's distances: some ten minutes on one core.
MAX_WORK = 50_000_000_000_000
# Rows × tail size.
MAX_MARGINS = 150_000_000
# Set cover holds a bit for each pair of rows in a class: 450 MB.
MAX_COVERED_CLASS = 60_000
# The time to rank an input's classes is quadratic in their number.
MAX_TOP = 5_000
# Vectors × `top` in one response, at about 60 bytes of JSON each.
MAX_LISTED_CLASSES = 5_000_000
# Long enough for a sentence. A label and an id are repeated in each prediction.
MAX_LABEL_LENGTH = 1_000
# Each category of a column is a dimension.
MAX_CATEGORIES = 500
# The metadata is repeated in every listed version.
MAX_METADATA_BYTES = 65_536
# Squared distances must stay finite.
MAX_MAGNITUDE = 1e100

DEFAULT_FALSE_REJECT_RATE = 0.05
TEXTBOOK_THRESHOLD = 0.5


def _build_identifier_schema(subject: str) -> CoreSchema:
    return core_schema.union_schema(
        [
            core_schema.str_schema(strict=True, min_length=1, max_length=MAX_LABEL_LENGTH),
            core_schema.int_schema(strict=True, ge=-(2**63), le=2**63 - 1),
        ],
        custom_error_type="label",
        custom_error_message=f"{subject} is an integer, or a string of 1 to {MAX_LABEL_LENGTH:,} characters",
    )


def validate_matrix(vectors: NDArray[Any]) -> NDArray[Any]:
    """Reject `vectors` (rows, dimensions) if it is empty or exceeds a limit."""
    if not vectors.size:
        raise ValueError("Give at least one vector, of at least one number.")
    check_limit(MAX_VECTORS, len(vectors), "vectors")
    check_limit(MAX_DIMENSIONS, vectors.shape[1], "dimensions")
    check_limit(MAX_NUMBERS, vectors.size, "numbers in the vectors")
    # Only float64 can exceed the limit, and the sum of squares clears nearly every matrix quickly.
    if (
        vectors.dtype == np.float64
        and float(np.vdot(vectors, vectors)) > MAX_MAGNITUDE**2
        and float(np.abs(vectors).max()) > MAX_MAGNITUDE
    ):
        row = np.abs(vectors).max(axis=1).argmax()
        raise ValueError(f"Row {row} holds a number beyond ±{MAX_MAGNITUDE:g}; rescale the data.")
    return vectors


def _validate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        # The nesting leaves room for the documents in which the metadata is embedded.
        content = orjson.dumps([[[[[[metadata]]]]]])
    except orjson.JSONEncodeError as error:
        raise ValueError(f"The metadata cannot be stored as JSON: {error}.") from None
    check_limit(MAX_METADATA_BYTES, len(content), "bytes of metadata")
    return metadata


def reject_both(request: Schema, first_field: str, second_field: str) -> None:
    """Raise if `request` sets both of the mutually exclusive fields `first_field` and `second_field`."""
    if getattr(request, first_field) is not None and getattr(request, second_field) is not None:
        raise ValueError(f"Give {first_field} or {second_field}, not both.")


Label = Annotated[str | int, GetPydanticSchema(lambda _source, _handler: _build_identifier_schema("A label"))]
Labels = Annotated[list[Label], Field(fail_fast=True)]
RowId = Annotated[str | int, GetPydanticSchema(lambda _source, _handler: _build_identifier_schema("An id"))]
Metadata = Annotated[dict[str, Any], AfterValidator(_validate_metadata)]
Variant = Literal["tuned", "textbook"]
Distance = Literal["euclidean", "cosine"]
Metric = Literal[
    "as sent",
    "standardised",
    "scaled within classes",
    "half whitened",
    "whitened",
    "principal components",
    "learned",
]
Rate = Annotated[Real, Field(gt=0, lt=1)]
Probability = Annotated[Real, Field(ge=0, le=1)]
PositiveInteger = Annotated[Integer, Field(ge=1, lt=2**31)]
ColumnNames = Annotated[list[str], Field(fail_fast=True), limit_size(MAX_DIMENSIONS, "columns")]
Vectors = Annotated[
    NDArray[Any], Array(2, (np.float64, np.float32, np.float16)), AfterValidator(validate_matrix)
]


class EvmOptions(Schema):
    """How a model is fitted. Updates keep these options."""

    variant: Variant = "tuned"
    """`tuned` learns a distance and calibrates itself; `textbook` is the published method."""
    distance: Literal["auto", "euclidean", "cosine"] = "auto"
    """`auto` is cosine for unit vectors, and otherwise Euclidean."""
    search: Literal["auto", "exact", "approximate"] = "auto"
    """`approximate` searches an IVF index. `auto` is exact up to 50,000 rows, and further for few dimensions."""
    tail_size: PositiveInteger = 75
    """τ: each Weibull is fitted to this many nearest vectors of other classes, or to all of them."""
    cover_threshold: Annotated[Real, Field(gt=0, le=1)] | None = None
    """ς: keep only enough vectors to include the others with this probability; for `tuned`, about a tenth at least."""
    max_vectors: PositiveInteger | None = None
    """Keep at most this many vectors, selected by set cover."""
    false_reject_rate: Rate | None = None
    """The fraction of known inputs that may be rejected as unknown; 0.05 by default for `tuned`."""
    threshold: Probability | None = None
    """δ: a fixed probability below which an input is unknown; 0.5 by default for `textbook`."""
    features: ColumnNames | None = None
    """The names of the columns of `vectors`; or the feature columns of a table, by default all but ids and text."""

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        reject_both(self, "cover_threshold", "max_vectors")
        reject_both(self, "false_reject_rate", "threshold")
        return self

    def requires_set_cover(self, row_count: int) -> bool:
        """Whether a model of `row_count` rows is reduced."""
        return self.cover_threshold is not None or (self.max_vectors or row_count) < row_count


class EvmColumn(TypedDict):
    """How a column of a table is encoded."""

    name: Annotated[str, Field(description="Its header, or its position from 1.")]
    type: Annotated[Literal["numeric", "boolean", "categorical"], Field(description="Its inferred type.")]
    categories: Annotated[
        list[str] | None, Field(description="One dimension each, with one more for an unseen category.")
    ]
    missing_count: Annotated[int, Field(description="The number of training values that were imputed.")]


class EvmSummary(Schema):
    """One version of a model."""

    name: str
    """The model's name."""
    version: int
    """The version's number."""
    classes: list[Label]
    """The known classes, sorted."""
    dimensions: int
    """The length of a vector, after any one-hot encoding."""
    features: list[str] | None
    """The feature columns' names, if they were given."""
    columns: list[EvmColumn] | None
    """The feature columns and their encoding, if the model was fitted to a table."""
    ignored_columns: list[str]
    """The columns of that table that were not used."""
    samples: int
    """The number of training rows, known negatives included."""
    known_negatives: int
    """The number of training rows with a null label."""
    extreme_vectors: int
    """The number of rows that the model predicts with."""
    variant: Variant
    """The method."""
    distance: Distance
    """The distance in use."""
    search: Literal["exact", "approximate"]
    """The search in use."""
    search_recall: float | None
    """The measured fraction of known inputs for which approximate search finds the best vector; null if exact."""
    tail_size: int
    """τ, as requested."""
    cover_threshold: float | None
    """ς, if the model is reduced at a threshold."""
    max_vectors: int | None
    """The budget, if the model is reduced to one."""
    false_reject_rate: float | None
    """The fraction of known inputs that may be rejected as unknown; null if δ is fixed."""
    threshold: float
    """δ: the probability below which an input is unknown, fixed or calibrated."""
    score_threshold: float | None
    """The calibrated threshold as a `score`; null if δ is fixed. Each prediction gives the one applied to it."""
    calibrated: bool
    """False if δ is fixed, or if the data cannot support the false-reject rate."""
    advice: str | None
    """What to send, if the false-reject rate is not supported or may be conservative."""
    calibration_rows: int
    """The number of rows of `calibration` in use."""
    metric: Metric
    """The linear transform of the columns; `tuned` selects it on held-out rows."""
    smoothing: int
    """The number of same-class neighbors that each vector was averaged with; `tuned` selects it."""
    kernel_landmarks: int
    """The number of rows in the kernel regression that makes the space nonlinear; 0 if `tuned` selected none."""
    metadata: dict[str, Any] | None
    """The client's metadata for this version."""
    keep_versions: int | None
    """The retention when this version was stored; null if all versions are kept."""


class EvmSamplesResult(EvmSummary):
    """The new version, and the rows that it added."""

    indices: list[int]
    """The index assigned to each row of the request."""
    replaced_indices: list[int]
    """The rows that were removed because the request repeated their ids."""


class EvmClass(TypedDict):
    """A class that is near an input."""

    label: Annotated[Label, Field(description="The class.")]
    probability: Annotated[float, Field(description="The largest Ψ among its extreme vectors.")]
    index: Annotated[int, Field(description="The training row that gave that probability.")]
    id: Annotated[RowId | None, Field(description="That row's id, if it has one.")]


class EvmPrediction(TypedDict):
    """The prediction for one input."""

    label: Annotated[Label | None, Field(description="The best class; null for an unknown.")]
    unknown: Annotated[bool, Field(description="True exactly when `score` is below `score_threshold`.")]
    probability: Annotated[
        float, Field(description="Ψ, the best class's probability of including the input.")
    ]
    score: Annotated[float, Field(description="−log(−log Ψ), which still ranks where Ψ rounds to 0 or 1.")]
    score_threshold: Annotated[float, Field(description="The threshold that was applied to this input.")]
    p_value: Annotated[
        float | None, Field(description="The fraction of calibration inputs that scored no higher.")
    ]
    classes: Annotated[list[EvmClass], Field(description="The nearest classes, best first.")]
    imputed: NotRequired[Annotated[list[str], Field(description="The columns whose values were missing.")]]
    unseen_categories: NotRequired[
        Annotated[list[str], Field(description="The columns whose categories are absent from training.")]
    ]


class EvmRowError(TypedDict):
    """A row of a table that could not be classified."""

    row: Annotated[int, Field(description="Its index, from 0.")]
    code: Annotated[str, Field(description="The error code.")]
    detail: Annotated[str, Field(description="The cause.")]


class EvmPredictions(TypedDict):
    """The predictions of one version."""

    version: Annotated[int, Field(description="The version that was used.")]
    predictions: Annotated[
        list[EvmPrediction | None],
        Field(description="One for each input, in order; null for a row in `errors`."),
    ]
    errors: Annotated[list[EvmRowError], Field(description="The invalid rows of a table.")]


class ExtremeVector(TypedDict):
    """A training row that the model predicts with."""

    index: Annotated[int, Field(description="The training row, counted from 0 in the order sent.")]
    id: Annotated[RowId | None, Field(description="Its id, if it has one.")]
    label: Annotated[Label, Field(description="Its class.")]
    vector: Annotated[
        list[float], Field(description="The row as it was sent; for a table, as it was encoded.")
    ]
    shape: Annotated[float, Field(description="κ of its Weibull.")]
    scale: Annotated[float, Field(description="λ of its Weibull; for `tuned`, in the learned space.")]
