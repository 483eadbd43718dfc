"""Sending a response: from memory, from a spool or from a stream, with gzip if the client accepts it."""

import asyncio
import threading
from collections.abc import AsyncIterator

from fastapi import Response
from fastapi.responses import StreamingResponse
from isal import isal_zlib

from app.core.spool import Spool
from app.framework.responses import RawResponse
from app.http.body import GZIP_WINDOW_BITS
from app.http.headers import accepts_gzip
from app.jobs.responses import EVENT_STREAM

# A smaller body fits in one packet anyway.
_MIN_GZIP_BYTES = 1024
# ISA-L's level 1 compresses JSON as well as zlib's, several times as fast.
_GZIP_LEVEL = 1
_TEXT_TYPES = ("application/json", "application/xml", "image/svg+xml", "text/")


def build_response(
    response: RawResponse, accept_encoding: str, is_head: bool, stopping: threading.Event
) -> Response:
    """Return the ASGI form of `response`. An event stream ends once `stopping` is set."""
    status, headers, media_type, content = response
    if isinstance(content, Spool) and content.file is None:
        content = content.read()
    if isinstance(content, bytes) and len(content) < _MIN_GZIP_BYTES:
        return Response(content, status, headers, media_type)

    use_gzip = False
    if media_type and media_type.startswith(_TEXT_TYPES) and media_type != EVENT_STREAM:
        headers["Vary"] = f"{headers['Vary']}, Accept-Encoding" if "Vary" in headers else "Accept-Encoding"
        if use_gzip := accepts_gzip(accept_encoding):
            headers["Content-Encoding"] = "gzip"
    if isinstance(content, bytes):
        encoded = isal_zlib.compress(content, _GZIP_LEVEL, GZIP_WINDOW_BITS) if use_gzip else content
        return Response(encoded, status, headers, media_type)

    if isinstance(content, Spool):
        if not use_gzip:
            headers["Content-Length"] = str(content.size)
        content = _stream_spool(content)
    if is_head:
        return StreamingResponse(_stream_spool(Spool()), status, headers, media_type)
    if media_type == EVENT_STREAM:
        content = _stream_until_set(content, stopping)
    return StreamingResponse(_compress_stream(content) if use_gzip else content, status, headers, media_type)


async def _stream_spool(spool: Spool) -> AsyncIterator[bytes]:
    try:
        for chunk in spool.iterate_chunks():
            yield chunk
            # Sending does not yield to the event loop while the client keeps up.
            await asyncio.sleep(0)
    finally:
        spool.close()


async def _stream_until_set(events: AsyncIterator[bytes], stopping: threading.Event) -> AsyncIterator[bytes]:
    async for chunk in events:
        yield chunk
        # A large event spans several chunks, and must not be truncated.
        if stopping.is_set() and chunk[-2:] in (b"", b"\n\n"):
            return


async def _compress_stream(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    compressor = isal_zlib.compressobj(_GZIP_LEVEL, wbits=GZIP_WINDOW_BITS)
    async for chunk in chunks:
        yield compressor.compress(chunk)
    yield compressor.flush()
