"""Loops over the bytes of CSV records, which are UTF-8, free of quotes, and each ended by a line feed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engines.core.jit import kernel
from schemas.common.arrays import Int64Array

Bytes = NDArray[np.uint8]

_LINE_FEED, _SPACE, _TAB, _PLUS, _MINUS, _ZERO, _NINE = b"\n \t+-09"
_NO_BREAK_SPACE = tuple("\xa0".encode())
_IS_PADDING = np.array([code < 128 and code != _LINE_FEED and chr(code).isspace() for code in range(256)])
_NEXT = np.uint64(1)
_MAX_INTEGER = 2**63 - 1


def encode_records(texts: Sequence[str]) -> bytes:
    """Return the records `texts` as the kernels read them."""
    return "\n".join([*texts, ""]).encode()


@kernel(_nrt=False)
def measure_records(
    content: Bytes, separator: int, widths: Int64Array, is_nonblank: NDArray[np.bool_]
) -> None:
    """Write each record's number of cells to `widths`, and whether a cell holds more than blanks to `is_nonblank`."""
    position = np.uint64(0)
    for record in range(len(widths)):
        width = 1
        while True:
            byte = content[position]
            if byte == _NO_BREAK_SPACE[0] and content[position + _NEXT] == _NO_BREAK_SPACE[1]:
                position += _NEXT
            elif byte == separator:
                width += 1
            elif byte != _SPACE and byte != _TAB:
                break
            position += _NEXT
        is_nonblank[record] = content[position] != _LINE_FEED
        while content[position] != _LINE_FEED:
            width += content[position] == separator
            position += _NEXT
        widths[record] = width
        position += _NEXT


@kernel(_nrt=False, forceinline=True)
def _skip_padding(content: Bytes, position: np.uint64, separator: int) -> np.uint64:
    while _IS_PADDING[content[position]] and content[position] != separator:
        position += _NEXT
    return position


@kernel(_nrt=False)
def parse_integers(
    content: Bytes, separator: int, slots: Int64Array, allow_leading_zeros: bool, values: Int64Array
) -> bool:
    """Write column c of each record to `values[record, slots[c]]`, unless that slot is negative.

    Each record must have `len(slots)` cells. Returns False at the first cell that is not a 64-bit integer.
    """
    position = np.uint64(0)
    for record in range(len(values)):
        for column in range(len(slots)):
            terminator = separator if column + 1 < len(slots) else _LINE_FEED
            if slots[column] < 0:
                while content[position] != separator and content[position] != _LINE_FEED:
                    position += _NEXT
            else:
                position = _skip_padding(content, position, separator)
                first_byte, number = content[position], 0
                if first_byte in (_PLUS, _MINUS):
                    position += _NEXT
                start = position
                while _ZERO <= content[position] <= _NINE:
                    digit = int(content[position]) - _ZERO
                    if number >= _MAX_INTEGER // 10 and number > (_MAX_INTEGER - digit) // 10:
                        return False
                    number, position = 10 * number + digit, position + _NEXT
                has_leading_zero = first_byte == _ZERO and position > start + _NEXT
                if position == start or (has_leading_zero and not allow_leading_zeros):
                    return False
                values[record, slots[column]] = -number if first_byte == _MINUS else number
                position = _skip_padding(content, position, separator)
            if content[position] != terminator:
                return False
            position += _NEXT
    return True
