"""Extraction of a network's many small tables from JSON, so that no Python object is created per number.

Each table is replaced in the text by a placeholder, and the numbers of all are parsed in one call. As in
`json_arrays`, anything irregular is left to the ordinary path, which writes every error message.
"""

import math
import re
from functools import cache
from typing import Any

import numpy as np
import simdjson
from pydantic import BaseModel, ValidationError

from app.framework.duplicate_keys import check_document_keys
from app.framework.json_arrays import draw_first_placeholder
from schemas.bayes.network import TableSource
from schemas.common.arrays import Float64Array
from schemas.errors import DubitoError

_TABLE = re.compile(rb'"(?:table|counts)"\s*+:\s*+(?=\[)')
_NODES_SEARCH_BYTES = 2**12
# Without these, an array of numbers is its *skeleton* of brackets and commas.
_NUMBER_CHARACTERS = b"0123456789+-.eE \t\r\n"


class _PlaceholderTables(TableSource):
    def __init__(self, tables: dict[float, Float64Array]) -> None:
        self._tables = tables
        self.unread_placeholders = set(tables)

    def read_table(self, values: list[Any]) -> Float64Array | None:
        if len(values) != 1 or not isinstance(values[0], float):
            return None
        self.unread_placeholders.discard(values[0])
        return self._tables.get(values[0])


def validate_with_tables[M: BaseModel](model: type[M], text: bytes) -> M | None:
    """Validate the JSON `text` as `model`, if it begins with a network. None asks for the ordinary path."""
    if text.find(b'"nodes"', 0, _NODES_SEARCH_BYTES) < 0:
        return None
    first_placeholder = draw_first_placeholder()
    reduced_text, table_texts, shapes = _replace_tables(text, first_placeholder)
    if not shapes:
        return None
    sizes = list(map(math.prod, shapes))
    try:
        numbers: Any = simdjson.Parser().parse(b"[%b]" % b",".join(table_texts))
        values = np.frombuffer(numbers.as_buffer(of_type="d"))
        document = simdjson.Parser().parse(reduced_text)
    except ValueError, RuntimeError:
        return None
    # The skeleton of an empty row is that of a row of one number.
    if len(values) != sum(sizes):
        return None
    tables: dict[float, Float64Array] = {}
    start = 0
    for placeholder, (shape, size) in enumerate(zip(shapes, sizes, strict=True), first_placeholder):
        tables[placeholder], start = values[start : start + size].reshape(shape), start + size
    source = _PlaceholderTables(tables)
    try:
        check_document_keys(document, reduced_text)
        request = model.model_validate_json(reduced_text, context=source)
    except ValidationError, DubitoError:
        return None
    return None if source.unread_placeholders else request


def _replace_tables(text: bytes, first_placeholder: int) -> tuple[bytes, list[bytes], list[tuple[int, ...]]]:
    """Return `text` with consecutive placeholders for its rectangular tables, and the text and shape of each."""
    parts, table_texts = [], []
    shapes: list[tuple[int, ...]] = []
    copied_end = position = 0
    find_shape = cache(_find_shape)
    while key := _TABLE.search(text, position):
        start = position = key.end()
        # An array of numbers ends before the next quote or closing brace.
        next_quote = text.find(b'"', start)
        segment = text[start : next_quote if next_quote >= 0 else None].partition(b"}")[0]
        table_text = segment[: segment.rfind(b"]") + 1]
        if shape := find_shape(table_text.translate(None, _NUMBER_CHARACTERS)):
            parts += [text[copied_end:start], b"[%d]" % (first_placeholder + len(shapes))]
            table_texts.append(table_text)
            shapes.append(shape)
            copied_end = position = start + len(table_text)
    return b"".join([*parts, text[copied_end:]]), table_texts, shapes


def _find_shape(skeleton: bytes) -> tuple[int, ...] | None:
    """Return the shape of the vector or matrix with `skeleton`, or None if it is neither."""
    row_count = skeleton.count(b"[") - 1
    first_row_end = skeleton.find(b"]")
    shape = (row_count, first_row_end - 1) if row_count > 0 else (first_row_end,)
    is_regular = 0 < math.prod(shape) <= len(skeleton) and skeleton == _format_skeleton(shape)
    return shape if is_regular else None


def _format_skeleton(shape: tuple[int, ...]) -> bytes:
    item = _format_skeleton(shape[1:]) if len(shape) > 1 else b""
    return b"[%b%b]" % ((item + b",") * (shape[0] - 1), item)
