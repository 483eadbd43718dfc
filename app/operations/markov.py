"""Markov chains and PageRank."""

import re

from app.framework.context import RequestContext
from app.framework.json_arrays import draw_first_placeholder
from app.framework.operation import Section, UploadFormat
from app.framework.parsing import parse_json_body
from engines.io.graphs import read_graph_file, read_json_links
from engines.markov import compute_forecast, compute_pagerank, solve_stationary
from schemas.common.tables import TABLE_TYPES
from schemas.errors import DubitoError, NoEstimateError
from schemas.markov.chains import ChainForecast, ChainForecastRequest, StationaryRequest, StationaryResult
from schemas.markov.pagerank import EdgeCsvOptions, PageRankRequest, PageRanks, RankedPage

section = Section(
    "Markov chains",
    "Where a random process is after some steps, and where it spends its time in the long run.",
)

# A chain this small, and this many steps of it, take about a millisecond.
_MAX_INLINE_STATES = 30
_MAX_INLINE_STEPS = 200
_EDGES_KEY = re.compile(rb'"edges"\s*+:\s*+(?=\[)')


@section.route(
    "POST",
    "/v1/markov/forecast",
    run_inline=lambda context: (
        len(context.request.chain.states) <= _MAX_INLINE_STATES and context.request.steps <= _MAX_INLINE_STEPS
    ),
    table=lambda _, result: dict(zip(result.states, result.distributions.T, strict=True)),
)
def forecast_chain(context: RequestContext[ChainForecastRequest]) -> ChainForecast:
    """Forecast a chain

    Row t is the distribution t steps after `initial`.
    """
    return compute_forecast(context.request, context.execution)


@section.route(
    "POST",
    "/v1/markov/stationary",
    run_inline=lambda context: (
        len(context.request.chain.states) <= _MAX_INLINE_STATES and context.request.method == "exact"
    ),
    errors=(NoEstimateError,),
)
def find_stationary_distribution(context: RequestContext[StationaryRequest]) -> StationaryResult:
    """Find a chain's stationary distribution

    The chain may be periodic or reducible. With several closed classes, each has its own distribution, and
    `initial` gives their absorption probabilities.
    """
    return solve_stationary(context.request, context.execution)


def _parse_large_graph(body: bytes) -> PageRankRequest | None:
    """Read the `edges` of the JSON `body` as arrays, and validate the rest with a placeholder link."""
    if not (key := _EDGES_KEY.search(body)) or not (parsed := read_json_links(body, key.end())):
        return None
    (links, end), page = parsed, draw_first_placeholder()
    try:
        request = parse_json_body(
            PageRankRequest, b"%b[[%d,%d]]%b" % (body[: key.end()], page, page, body[end:])
        )
    except DubitoError:
        return None
    return request.model_copy(update={"edges": links}) if request.edges == [(page, page)] else None


@section.route(
    "POST",
    "/v1/markov/pagerank",
    parse_large_json=_parse_large_graph,
    uploads=(UploadFormat(TABLE_TYPES, read_graph_file, ("edges", "data"), EdgeCsvOptions),),
    table=lambda _, result: {
        name: [entry[name] for entry in result.ranks] for name in RankedPage.__annotations__
    },
    errors=(NoEstimateError,),
)
def rank_pages(context: RequestContext[PageRankRequest]) -> PageRanks:
    """Rank pages by their links

    PageRank. Send JSON; a table with a source column, a target column and optionally a weight; or, as text/csv,
    a SNAP, KONECT or NetworkX edge list or a Matrix Market file. A dangling page always teleports.
    """
    return compute_pagerank(context.request, context.execution)
