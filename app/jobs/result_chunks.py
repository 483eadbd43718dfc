"""The stored form of a job's result: a sequence of chunks, each JSON text or some rows of a float array.

A float takes 8 bytes in an array and about 20 as text, so large arrays are formatted only when they are read.
"""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from app.core.serialization import iterate_items, iterate_json, iterate_segment, split_json, to_json
from app.framework.responses import limit_response_size
from schemas.common.arrays import Float64Array

MAX_CHUNK_BYTES = 2**20

type Chunk = bytes | memoryview | Float64Array
"""JSON text, or rows that continue a JSON array."""

# The start of the NPY format, version 1. JSON text cannot contain its last byte.
_ARRAY_PREFIX = b"\x93NUMPY\x01"
# The longest float, such as -1.2345678901234567e-308, and a comma.
_MAX_FLOAT_TEXT_BYTES = 25


def split_text(text: bytes | bytearray) -> list[Chunk]:
    """Return `text` as at least one chunk."""
    starts = range(0, max(1, len(text)), MAX_CHUNK_BYTES)
    return [memoryview(text)[start : start + MAX_CHUNK_BYTES] for start in starts]


def split_result(result: Any, max_bytes: int) -> list[Chunk]:
    """Return the chunks of `result`, or raise `TooLargeError` if its JSON exceeds `max_bytes`."""
    chunks: list[Chunk] = []
    text, max_text_bytes = bytearray(), 0
    for segment in split_json(result):
        if _is_large_float_array(segment):
            assert isinstance(segment, np.ndarray)
            row_count = MAX_CHUNK_BYTES // segment[0].nbytes
            text += to_json(segment[:1])[:-1]
            chunks += split_text(text)
            chunks += [segment[start : start + row_count] for start in range(1, len(segment), row_count)]
            max_text_bytes += segment.size * (_MAX_FLOAT_TEXT_BYTES + 2 * segment.ndim)
            text = bytearray(b"]")
        else:
            for part in limit_response_size(iterate_segment(segment), max_bytes, len(text)):
                text += part
                max_text_bytes += len(part)
    if max_text_bytes > max_bytes:
        deque(limit_response_size(iterate_json(result), max_bytes), maxlen=0)
    return chunks + split_text(text)


def count_chunk_bytes(chunks: Iterable[Chunk]) -> int:
    """Return about how many bytes `chunks` take in the database."""
    return sum(memoryview(chunk).nbytes for chunk in chunks)


def encode_chunk(chunk: Chunk) -> bytes | memoryview:
    """Return the content of the row that stores `chunk`."""
    if not isinstance(chunk, np.ndarray):
        return chunk
    np.save(content := io.BytesIO(), chunk, allow_pickle=False)
    return content.getvalue()


def iterate_chunk_text(content: bytes) -> Iterator[bytes]:
    """Yield the JSON text of the stored `content`, in parts that take about a millisecond to format."""
    if content.startswith(_ARRAY_PREFIX):
        yield from iterate_items(np.load(io.BytesIO(content), allow_pickle=False), b",")
    else:
        yield content


def _is_large_float_array(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype == np.float64
        and value.nbytes > MAX_CHUNK_BYTES // 8
        and value[0].nbytes <= MAX_CHUNK_BYTES
    )
