"""Validation of JSON whose large numeric arrays go from simdjson to NumPy with no Python object per number.

Each large array is replaced by a short placeholder, and pydantic validates the remaining JSON as usual. A first
pass only records which placeholders reach an array field. In the second, those fields receive the real arrays,
and the other arrays are restored as text. Anything irregular is left to the ordinary path, so that path alone
decides what is invalid, and writes every message.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson
import simdjson
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from app.core.byte_count import count_byte
from app.framework.duplicate_keys import MAX_LOOKUP_KEYS
from schemas.common.arrays import ArraySource, IrregularArrayError
from schemas.errors import DubitoError

# Below these sizes the two extra passes cost more than they save.
MIN_BODY_BYTES = 32 * 1024
_MIN_ARRAY_SIZE = 1024
_MAX_DEPTH = 8
# Placeholders start at a random integer, which a float64 holds exactly and a client cannot predict.
_PLACEHOLDER_BITS = 51


class _LargeArray(NamedTuple):
    values: simdjson.Array
    row_length: int | None
    """None for a one-dimensional array."""


def draw_first_placeholder() -> int:
    """Return the first of a request's consecutive placeholders."""
    return (1 << _PLACEHOLDER_BITS) + secrets.randbits(_PLACEHOLDER_BITS)


def validate_with_arrays[M: BaseModel](model: type[M], document: Any, text: bytes) -> M | None:
    """Validate `document`, which simdjson parsed from `text`, as `model`. None asks for the ordinary path."""
    # An escaped bracket in a string would upset the count of brackets below.
    if not isinstance(document, simdjson.Object) or (b"\\" in text and b"\\u005" in text):
        return None
    source = _PlaceholderSource()
    parts = source.split_object(document, _MAX_DEPTH)
    if not source.arrays:
        return None
    with suppress(ValidationError, DubitoError):
        model.model_validate_json(_join_parts(parts, source.format_probe), context=source)
    if not source.requested:
        return None
    reduced_text = _join_parts(parts, source.format_final)
    # simdjson flattens any nesting. If every bracket is accounted for, no array is deeper than it appears.
    if count_byte(text, b"[") != count_byte(reduced_text, b"[") + source.count_removed_brackets():
        return None
    source.is_probing = False
    try:
        return model.model_validate_json(reduced_text, context=source)
    except ValidationError, IrregularArrayError:
        return None


def _join_parts(parts: list[Any], format_part: Callable[[Any], bytes]) -> bytes:
    return b"".join(part if isinstance(part, bytes) else format_part(part) for part in parts)


class _PlaceholderSource(ArraySource):
    def __init__(self) -> None:
        self.arrays: dict[int, _LargeArray] = {}
        """By placeholder."""
        self.requested: set[int] = set()
        self.is_probing = True
        self._first_placeholder = draw_first_placeholder()

    def split_object(self, source: simdjson.Object, depth: int) -> list[Any]:
        """Return `source` as a sequence of JSON text, placeholders (integers) and other simdjson containers."""
        if depth == 0 or not 0 < len(source) <= MAX_LOOKUP_KEYS:
            return [source]
        parts: list[Any] = []
        for key in source:
            parts += [b"," if parts else b"{", orjson.dumps(key), b":"]
            value = source[key]
            if isinstance(value, simdjson.Object):
                parts += self.split_object(value, depth - 1)
            elif not isinstance(value, simdjson.Array):
                parts.append(orjson.dumps(value))
            elif array := _detect_large_array(value):
                parts.append(self._first_placeholder + len(self.arrays))
                self.arrays[parts[-1]] = array
            else:
                parts.append(value)
        return [*parts, b"}"]

    def format_probe(self, part: Any) -> bytes:
        """Return the text of `part` for the first pass, which omits long arrays of other values."""
        if isinstance(part, int):
            return b"[%d]" % part if self.arrays[part].row_length is None else b"[[%d,%d]]" % (part, part)
        return (
            b"[]" if isinstance(part, simdjson.Array) and len(part) >= _MIN_ARRAY_SIZE else bytes(part.mini)
        )

    def format_final(self, part: Any) -> bytes:
        """Return the text of `part` for the second pass."""
        if not isinstance(part, int):
            return bytes(part.mini)
        return self.format_probe(part) if part in self.requested else self.arrays[part].values.mini

    def count_removed_brackets(self) -> int:
        """Return how many more opening brackets the requested arrays should have than their placeholders."""
        arrays = (self.arrays[placeholder] for placeholder in self.requested)
        return sum(len(array.values) - 1 for array in arrays if array.row_length is not None)

    def read_array(self, values: list[Any], *dtypes: type[np.number[Any]]) -> NDArray[Any] | None:
        if len(values) != 1:
            return None
        is_nested = isinstance(values[0], list | tuple) and len(values[0]) == 2
        placeholder = values[0][0] if is_nested else values[0]
        if not isinstance(placeholder, int | float) or placeholder not in self.arrays:
            return None
        if self.is_probing:
            self.requested.add(int(placeholder))
            raise ValueError("The first pass needs no values.")
        for dtype in dtypes:
            with suppress(TypeError, ValueError, OverflowError):
                return _convert_array(self.arrays[int(placeholder)], np.dtype(dtype))
        raise IrregularArrayError


def _detect_large_array(values: simdjson.Array) -> _LargeArray | None:
    """Return `values` if it is large and starts like a vector or a matrix of numbers."""
    first = values[0] if len(values) else None
    row_length = len(first) if isinstance(first, simdjson.Array) else None
    if isinstance(first, simdjson.Array) and row_length:
        first = first[0]
    is_large = len(values) * (row_length or 1) >= _MIN_ARRAY_SIZE
    return _LargeArray(values, row_length) if is_large and type(first) in (int, float) else None


def _convert_array(array: _LargeArray, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Raises `TypeError` or `ValueError` if `array` is ragged, or has a value that is not of `dtype`."""
    is_integer = dtype.kind == "i"
    buffer = array.values.as_buffer(of_type="i" if is_integer else "d")
    flat = np.frombuffer(buffer, np.int64 if is_integer else np.float64).astype(dtype, copy=False)
    if array.row_length is None:
        return flat
    if set(map(len, array.values)) != {array.row_length}:  # type: ignore[arg-type]
        raise ValueError("The rows differ in length.")
    return flat.reshape(-1, array.row_length)
