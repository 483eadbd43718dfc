"""JSON serialization of results. Arrays are written directly from their buffers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel

from schemas.errors import NoEstimateError

# A long list is serialized in slices that grow from this many items to about this many bytes. So a size limit
# applies before the text is all in memory, and each slice stays in the CPU cache.
_MIN_SLICE_ITEMS, _SLICE_BYTES = 256, 2**18
# This many floats take about `_SLICE_BYTES`.
_ARRAY_SLICE_SIZE = 2**14

type LongSequence = list[Any] | NDArray[Any]


def to_json(result: Any) -> bytes:
    """Serialize `result`, or raise `NoEstimateError` if one of its fields is NaN or infinite."""
    try:
        return orjson.dumps(
            result, default=_convert_value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
        )
    except orjson.JSONEncodeError as error:
        raise error.__cause__ or error from None


def iterate_json(result: Any) -> Iterator[bytes]:
    """Yield `to_json(result)` in chunks, with its long lists and arrays split into slices."""
    for segment in split_json(result):
        yield from iterate_segment(segment)


def split_json(value: Any) -> Iterator[bytes | LongSequence]:
    """Yield the JSON text of `value` in segments, with each long list or array in place of its text."""
    if _is_long_sequence(value):
        yield value
    elif not holds_long_sequence(value):
        yield to_json(value)
    else:
        fields = value if isinstance(value, dict) else _convert_value(value)
        for index, (name, field) in enumerate(fields.items()):
            yield (b"," if index else b"{") + to_json({name: 0})[1:-2]
            yield from split_json(field)
        yield b"}"


def iterate_segment(segment: bytes | LongSequence) -> Iterator[bytes]:
    """Yield the text of a `segment` from `split_json`."""
    if isinstance(segment, bytes):
        yield segment
    else:
        yield from iterate_items(segment, b"[")
        yield b"]"


def iterate_items(items: LongSequence, prefix: bytes) -> Iterator[bytes]:
    """Yield `prefix` and the comma-separated JSON of `items`, which is not empty, one slice at a time."""
    start = 0
    item_count = _MIN_SLICE_ITEMS if isinstance(items, list) else -(-_ARRAY_SLICE_SIZE // items[0].size)
    while start < len(items):
        chunk = to_json(items[start : start + item_count])
        yield (b"," if start else prefix) + memoryview(chunk)[1:-1]
        start += item_count
        if len(chunk) < _SLICE_BYTES // 2:
            item_count *= 2


def build_overflow_error(field: object) -> NoEstimateError:
    """Return the error for a result whose `field` is not finite."""
    return NoEstimateError(f"The result's {field} is beyond what a float can hold. Rescale the inputs.")


def _is_long_sequence(value: Any) -> bool:
    if type(value) is list:
        return len(value) > _MIN_SLICE_ITEMS
    return type(value) is np.ndarray and value.size > _ARRAY_SLICE_SIZE and value.dtype.kind in "biuf"


def holds_long_sequence(value: Any) -> bool:
    """Return whether `split_json` splits `value`. A dictionary's values are usually alike, so only one is examined."""
    if type(value) is dict:
        return holds_long_sequence(next(iter(value.values()), None))
    if isinstance(value, BaseModel):
        return any(map(holds_long_sequence, value.__dict__.values()))
    return _is_long_sequence(value)


def _convert_value(value: Any) -> Any:
    """Convert a `value` that orjson cannot serialize into one that it can."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.flags.c_contiguous else np.ascontiguousarray(value)
    if not isinstance(value, BaseModel):
        raise TypeError(f"{type(value)} is not JSON serializable")
    # orjson writes NaN and infinity as null, which a client could mistake for a result.
    for name, field in value.__dict__.items():
        if isinstance(field, float) and not math.isfinite(field):
            raise build_overflow_error(name)
        if isinstance(field, np.ndarray) and field.dtype.kind == "f" and not np.isfinite(field).all():
            raise build_overflow_error(name)
    return value.__dict__
