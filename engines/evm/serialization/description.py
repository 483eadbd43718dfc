"""The JSON description of a stored model."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError

from engines.evm.core.constants import SMOOTHING_WEIGHTS
from engines.evm.data.encoding import TableEncoding
from engines.evm.data.validation import sort_classes
from engines.evm.model import RefitBudget
from engines.evm.serialization.array_reader import reject_model
from schemas.common.base import Schema
from schemas.errors import InvalidRequestError, quote_text
from schemas.evm.model import (
    EvmOptions,
    Labels,
    Metadata,
    Metric,
    PositiveInteger,
    Probability,
)

FORMAT = 2


class StoredSettings(Schema):
    """The fields of `TunedSettings`, in order."""

    metric: Metric
    neighbours: int
    usual_distance: Annotated[float, Field(ge=0, le=1e250)]
    far_distance: Annotated[float, Field(ge=0, le=1e250)]
    kernel_gamma: Annotated[float, Field(gt=0, le=100)] | None = None
    has_hulls: bool = False


class _StoredIndex(Schema):
    fitted_row_count: PositiveInteger
    probe_count: PositiveInteger
    recall: Probability


class Description(Schema):
    format: Literal[1, 2]
    options: EvmOptions
    classes: Labels
    steps: StoredSettings | None
    allowance: RefitBudget
    calibrated_by_size: bool = False
    index: _StoredIndex | None = None
    encoding: TableEncoding | None = None
    metadata: Metadata | None = None


def read_description(metadata: object) -> Description:
    """Validate `metadata`, and check that its parts agree."""
    if isinstance(metadata, dict) and metadata.get("format", FORMAT) not in (1, FORMAT):
        raise InvalidRequestError(
            f"The model is in format {quote_text(metadata['format'])}, and this release reads formats 1 and {FORMAT}; "
            "use a release as new as the one that wrote it."
        )
    try:
        description = Description.model_validate(metadata)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = quote_text(".".join(map(str, first_error["loc"])))
        reject_model(f"in its description, at {location}: {first_error['msg'].rstrip('.')}")
    options, settings = description.options, description.steps
    if options.distance == "auto" or (options.threshold is None and options.false_reject_rate is None):
        reject_model("its options do not resolve the distance or the threshold")
    if (settings is None) != (options.variant == "textbook") or (
        settings and settings.neighbours not in SMOOTHING_WEIGHTS
    ):
        reject_model("its steps do not match its variant")
    if description.classes != sort_classes([*description.classes, None]):
        reject_model("its classes are not distinct and sorted")
    return description
