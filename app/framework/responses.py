"""Running an operation, and rendering its result in the negotiated media type."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

from app.core.serialization import holds_long_sequence, iterate_json, to_json
from app.core.spool import MAX_MEMORY_BYTES, Spool
from app.framework.context import RequestContext
from app.framework.operation import Download, Operation
from engines.io import write_table
from schemas.common.tables import TABLE_OUTPUT_TYPES
from schemas.errors import TooLargeError

JSON = "application/json"
PROBLEM = "application/problem+json"
SVG = "image/svg+xml"

# An SVG that is opened as a document must run no script and load no other resource.
_SVG_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"}


class RawResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    media_type: str | None = None
    content: bytes | Spool | AsyncIterator[bytes] = b""


def list_media_types(operation: Operation) -> tuple[str, ...]:
    """Return the media types that `Accept` can select for `operation`, with the default first."""
    options = operation.options
    media_types = [JSON, *options.alternatives]
    media_types += TABLE_OUTPUT_TYPES if options.table else ()
    media_types += [SVG] if options.plot else ()
    return tuple(dict.fromkeys(media_types))


def run_operation(
    operation: Operation, context: RequestContext[Any], media_type: str, max_bytes: int
) -> RawResponse:
    """Run `operation` on `context`, and render the result as `media_type` in at most `max_bytes`."""
    options = operation.options
    result = options.alternatives.get(media_type, operation.run)(context)
    if not isinstance(result, Download):
        if media_type == SVG and options.plot:
            result = Download(SVG, options.plot(context, result), headers=_SVG_HEADERS)
        elif media_type != JSON and options.table:
            result = Download(media_type, write_table(options.table(context, result), media_type))
    context.finalize_response()
    headers = context.response_headers
    if context.status in (204, 304):
        return RawResponse(context.status, headers)
    if result is None:
        return RawResponse(204, headers)
    if not isinstance(result, Download):
        result = Download(JSON, iterate_json(result) if holds_long_sequence(result) else to_json(result))
    headers |= result.headers
    if result.filename:
        headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{quote(result.filename, safe='')}"
    content = result.content.encode() if isinstance(result.content, str) else result.content
    max_unspooled_bytes = min(MAX_MEMORY_BYTES, max_bytes)
    if (isinstance(content, bytes) and len(content) <= max_unspooled_bytes) or isinstance(
        content, AsyncIterator
    ):
        return RawResponse(context.status, headers, result.media_type, content)
    chunks = [content] if isinstance(content, bytes) else content
    # A write has been committed by now, so it must not be reported as rejected.
    spool = _spool_chunks(chunks if operation.writes else limit_response_size(chunks, max_bytes))
    return RawResponse(context.status, headers, result.media_type, spool)


def limit_response_size(chunks: Iterable[bytes], max_bytes: int, initial_bytes: int = 0) -> Iterator[bytes]:
    """Yield `chunks`, and raise `TooLargeError` once their size plus `initial_bytes` exceeds `max_bytes`."""
    total_bytes = initial_bytes
    for chunk in chunks:
        total_bytes += len(chunk)
        if total_bytes > max_bytes:
            raise TooLargeError(
                f"The response exceeds the limit of {max_bytes:,} bytes. "
                "Request fewer results at a time, or raise DUBITO_MAX_RESPONSE_BYTES."
            )
        yield chunk


def _spool_chunks(chunks: Iterable[bytes]) -> Spool:
    spool = Spool()
    for chunk in chunks:
        spool.write(chunk)
    return spool
