"""PageRank: the long-run fraction of time that a random surfer spends on each page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import FailFast, Field, GetPydanticSchema, model_validator
from pydantic_core import core_schema

from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.base import Integer, Number, Real, Schema, Seed, limit_size
from schemas.common.csv import NamesCsvOptions
from schemas.common.parsed import ListOrParsed
from schemas.common.tables import TableData
from schemas.errors import InvalidRequestError
from schemas.markov.chains import WalkDiagnostics, WalkSteps

# A link takes about 150 bytes while the request is read.
MAX_LINKS = 20_000_000
# The response takes about 60 bytes a page.
MAX_PAGES = 5_000_000

_PAGE = core_schema.union_schema(
    [core_schema.int_schema(strict=True, ge=-(2**63), le=2**63 - 1), core_schema.str_schema(strict=True)],
    mode="left_to_right",
    custom_error_type="page",
    custom_error_message="A page is named by text or by a whole number",
)
_WEIGHT = core_schema.float_schema(strict=True, ge=0, allow_inf_nan=False)
_LINK = core_schema.tuple_schema([_PAGE, _PAGE, _WEIGHT], variadic_item_index=2, max_length=3, fail_fast=True)

PageName = Annotated[int | str, GetPydanticSchema(lambda *_: _PAGE)]
PageNames = Annotated[list[PageName], FailFast(), limit_size(MAX_PAGES, "pages")]
Link = Annotated[tuple[Any, ...], GetPydanticSchema(lambda *_: _LINK)]


@dataclass(frozen=True)
class NumberedLinks:
    """Links as arrays, which a file's reader or a notebook may give in place of a list."""

    pages: Sequence[int | str]
    ends: Int64Array
    """(links, 2): where each link's source and target are in `pages`."""
    weights: Float64Array | None = None

    def __len__(self) -> int:
        return len(self.ends)


class PageRankRequest(Schema):
    """A graph whose pages are to be ranked. The page 7 and the page "7" are the same."""

    edges: Annotated[
        list[Link] | NumberedLinks,
        ListOrParsed(Link, NumberedLinks),
        limit_size(MAX_LINKS, "links"),
    ] = Field([])
    """Links, each [source, target] or [source, target, weight]. Repeated links add up."""
    data: TableData | None = None
    """The links as a table in place of `edges`, with columns source, target and optionally weight."""
    directed: bool | None = None
    """False follows each link in both directions. By default true, unless the file or table says otherwise."""
    pages: PageNames = Field([])
    """Pages that count even if no link names them."""
    damping: Annotated[Real, Field(ge=0, le=1)] = 0.85
    """The probability of following a link rather than teleporting. At 1, the ranks are their limit from below."""
    personalization: dict[str, Annotated[Number, Field(ge=0)]] | None = None
    """The teleport distribution, as {page: weight}; by default uniform."""
    method: Literal["exact", "sampling"] = "exact"
    """Solve to an L1 error below 1e-9, or follow a random surfer."""
    samples: WalkSteps = 1_000_000
    """How many pages the surfer visits, when sampling."""
    top: Annotated[Integer, Field(ge=1)] | None = None
    """How many pages to list; by default all."""
    seed: Seed

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.edges and self.data:
            raise InvalidRequestError("Give the links in `edges` or in `data`, not in both.")
        if not (self.edges or self.pages or self.data):
            raise InvalidRequestError("There is nothing to rank: give at least one edge or page.")
        if self.personalization is not None and not any(self.personalization.values()):
            raise InvalidRequestError("`personalization` needs at least one page with a weight above 0.")
        if self.method == "sampling" and self.damping == 1:
            raise InvalidRequestError(
                "With `damping` 1 the surfer never teleports, and may never reach most pages. "
                'Lower `damping`, or use method "exact".'
            )
        return self


class EdgeCsvOptions(NamesCsvOptions):
    """The options of an uploaded graph."""

    directed: bool | None = None
    """False follows each link in both directions. By default true, unless the file says otherwise."""
    source: str | None = None
    """Files only: the source column, by name or by position from 1, where that is not obvious."""
    target: str | None = None
    """Files only: the target column."""
    weight: str | None = None
    """Files only: the weight column; empty for an unweighted graph."""


class RankedPage(TypedDict):
    """One page's rank."""

    page: int | str
    """Its name, as first given."""
    rank: float
    """Its stationary probability."""
    std_error: float | None
    """The standard error of that, when sampling."""


class PageRanks(Schema):
    """The ranked pages."""

    method: Literal["exact", "sampling"]
    """The method that ran."""
    ranks: list[RankedPage]
    """The pages, highest first."""
    diagnostics: WalkDiagnostics | None = None
    """The walk's diagnostics, when sampling."""
    seed: int | None = None
    """The seed that was used, when sampling."""
