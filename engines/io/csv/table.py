"""A table backed by the lines of a CSV file.

Rows stay strings until a column is requested. NumPy's parser then converts a block of rows at a time, and
only the distinct cells of a block that it rejects are parsed in Python. A large table is first tried with
pyarrow.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engines.io.csv.kernels import encode_records, parse_integers
from engines.io.tables.factorize import factorize_strings
from engines.io.tables.missing import MissingCodes
from engines.io.tables.numerals import normalize_decimal_mark
from engines.io.tables.table import MIN_SAMPLE_ROWS, SAMPLE_CELL_COUNT, Table
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.csv import DecimalMark

_BLOCK_CELL_COUNT = 20_000
# Below this size, parsing takes less time than the first import of pyarrow.
MIN_BULK_CELLS = 200_000
_NON_ASCII_WHITESPACE = re.compile(r"[^\S\x00-\x7f]")


@dataclass
class CsvTable(Table):
    """`rows[i].split(separator)` gives the cells of row i, which starts on line `line_numbers[i]`."""

    names: list[str]
    has_header: bool
    rows: list[str]
    line_numbers: Int64Array
    separator: str
    decimal: DecimalMark | None
    missing: MissingCodes

    def __len__(self) -> int:
        return len(self.rows)

    def locate_row(self, row: int) -> str:
        return f"Line {self.line_numbers[row]}"

    def read_integers(self, columns: Sequence[int], allow_leading_zeros: bool = True) -> Int64Array | None:
        content = self._content
        if not content.isascii():
            content = _NON_ASCII_WHITESPACE.sub(" ", content.decode()).encode()
        slots, values = np.full(len(self.names), -1), np.empty((len(self), len(columns)), np.int64)
        slots[list(columns)] = np.arange(len(columns))
        is_valid = parse_integers(
            np.frombuffer(content, np.uint8), ord(self.separator), slots, allow_leading_zeros, values
        )
        return values if is_valid else None

    def _read_raw_numbers(self, columns: Sequence[int], allow_missing: bool) -> Float64Array:
        if self._is_large(columns) and self.decimal == "point":
            from engines.io.csv.bulk import parse_numbers_in_bulk

            parsed = parse_numbers_in_bulk(self._content, self.separator, len(self.names), columns)
            if parsed is not None and not (np.isinf(parsed) if allow_missing else ~np.isfinite(parsed)).any():
                return parsed
        values = np.empty((len(self), len(columns)))
        block_rows = max(1, _BLOCK_CELL_COUNT // len(self.names))
        for start in range(0, len(self) if columns else 0, block_rows):
            rows = self.rows[start : start + block_rows]
            if (block := self._parse_plain_numbers(rows, columns)) is None:
                codes, texts = self._factorize_rows(rows, columns)
                block = self._parse_number_cells(codes, texts, start, columns, allow_missing)
            values[start : start + block_rows] = block
        return values

    def _factorize_cells(self, columns: Sequence[int]) -> tuple[Int64Array, list[str]]:
        if self._is_large(columns):
            from engines.io.csv.bulk import factorize_in_bulk

            if factorized := factorize_in_bulk(self._content, self.separator, len(self.names), columns):
                return factorized
        return self._factorize_rows(self.rows, columns)

    def _is_large(self, columns: Sequence[int]) -> bool:
        return len(columns) > 0 and len(self) * len(self.names) >= MIN_BULK_CELLS

    @cached_property
    def _content(self) -> bytes:
        return encode_records(self.rows)

    def _read_sample(self) -> list[tuple[str, ...]]:
        return list(zip(*split_first_rows(self.rows, self.separator), strict=True))

    def _factorize_rows(self, rows: list[str], columns: Sequence[int]) -> tuple[Int64Array, list[str]]:
        if self.separator in rows[0]:
            cells = np.loadtxt(rows, object, None, self.separator, usecols=columns).ravel().tolist()
        else:
            cells = [row for row in rows for _ in columns]
        codes, texts = factorize_strings(cells)
        return codes.reshape(len(rows), len(columns)), texts

    def _parse_plain_numbers(self, rows: list[str], columns: Sequence[int]) -> Float64Array | None:
        if self.decimal != "point":
            # Where the separator is a comma, no cell can hold one.
            decimal = None if self.separator == "," else self.decimal
            rows = [normalize_decimal_mark(row, decimal) for row in rows]
        if all(rows):  # NumPy would skip an empty row.
            with suppress(ValueError):
                block = np.loadtxt(rows, np.float64, None, self.separator, usecols=columns, ndmin=2)
                if np.isfinite(block).all():
                    return block
        return None


def split_first_rows(rows: Iterable[str], separator: str) -> list[list[str]]:
    """Return the stripped cells of as many of `rows` as type inference examines."""
    sample: list[list[str]] = []
    cell_count = 0
    for row in rows:
        sample.append([cell.strip() for cell in row.split(separator)])
        cell_count += len(sample[-1])
        if cell_count >= SAMPLE_CELL_COUNT and len(sample) >= MIN_SAMPLE_ROWS:
            break
    return sample
