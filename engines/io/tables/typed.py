"""Tables whose cells carry their own types: JSON here, and Arrow and Parquet in `arrow`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.io.tables.factorize import TextColumn, factorize_integers, factorize_strings, merge_text_columns
from engines.io.tables.missing import MissingCodes
from engines.io.tables.table import MIN_SAMPLE_ROWS, SAMPLE_CELL_COUNT, Table
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.tables import TableData
from schemas.errors import InvalidRequestError, quote_text

Column = TextColumn | NDArray[Any]
"""Text, or a numeric array of shape (rows,) in which NaN is a missing value."""


class TypedTable(Table):
    """`loaders[i]()` converts column i, so a column that is never read costs nothing and cannot fail."""

    def __init__(
        self, names: list[str], row_count: int, loaders: Sequence[Callable[[], Column]], missing: MissingCodes
    ) -> None:
        self.names, self.has_header, self.missing, self.decimal = names, True, missing, "point"
        self._row_count = row_count
        self._load_column = cache(lambda column: loaders[column]())

    def __len__(self) -> int:
        return self._row_count

    def locate_row(self, row: int) -> str:
        return f"Row {row}"

    def read_integers(self, columns: Sequence[int], allow_leading_zeros: bool = True) -> Int64Array | None:
        loaded = [self._load_column(column) for column in columns]
        arrays = [
            column_values
            for column_values in loaded
            if isinstance(column_values, np.ndarray) and np.can_cast(column_values.dtype, np.int64)
        ]
        return np.stack(arrays, axis=1, dtype=np.int64) if len(arrays) == len(columns) else None

    def _read_raw_numbers(self, columns: Sequence[int], allow_missing: bool) -> Float64Array:
        transposed = np.empty((len(columns), len(self)))
        for values, column in zip(transposed, columns, strict=True):
            loaded = self._load_column(column)
            if isinstance(loaded, TextColumn):
                values[:] = self._parse_number_cells(
                    *self._factorize_cells([column]), 0, [column], allow_missing
                )[:, 0]
                continue
            values[:] = loaded
            if loaded.dtype == np.float32 and self.missing.numbers:  # 999.9 is another number in float32.
                with np.errstate(over="ignore"):
                    values[np.isin(loaded, np.array(self.missing.numbers, np.float32))] = np.nan
            invalid = np.isinf(values) if allow_missing else ~np.isfinite(values)
            if invalid.any():
                row = int(invalid.argmax())
                if np.isnan(values[row]):
                    raise self._build_empty_cell_error(row, column)
                raise InvalidRequestError(
                    f"{self.locate_cell(row, column)}: {values[row]} is not a finite number."
                )
        return np.ascontiguousarray(transposed.T)

    def _factorize_cells(self, columns: Sequence[int]) -> tuple[Int64Array, list[str]]:
        encoded = (_encode_as_text(self._load_column(column)) for column in columns)
        return merge_text_columns(encoded, (len(self), len(columns)))

    def _read_sample(self) -> list[list[str]]:
        row_count = max(MIN_SAMPLE_ROWS, SAMPLE_CELL_COUNT // len(self.names))
        sample: list[list[str]] = [[] for _ in self.names]
        for column, cells in enumerate(sample):
            with suppress(InvalidRequestError):  # A column of an unsupported type fails when it is read.
                loaded = self._load_column(column)
                codes, texts = (
                    loaded if isinstance(loaded, TextColumn) else _encode_as_text(loaded[:row_count])
                )
                cells += (texts[code].strip() for code in codes[:row_count].tolist())
        return sample


def read_json_table(data: TableData, missing: MissingCodes) -> Table:
    """Return the table that `data` holds inline."""
    loaders = [partial(_convert_json_column, data, column) for column in range(len(data.columns))]
    return TypedTable(data.columns, len(data.rows), loaders, missing)


def _convert_json_column(data: TableData, column: int) -> Column:
    cells = list(map(itemgetter(column), data.rows))
    types = set(map(type, cells))
    if not types <= {int, float, str, bool, NoneType}:
        row = next(row for row, cell in enumerate(cells) if isinstance(cell, list | dict))
        raise InvalidRequestError(
            f"Row {row}, column {quote_text(data.columns[column])}: a cell must be a number, text, a Boolean or null."
        )
    with suppress(OverflowError):
        if types == {int}:
            return np.array(cells, np.int64)
        if types <= {int, float, NoneType}:
            values = np.array(cells, np.float64)
            if (
                int not in types or not (np.abs(values) >= 2**53).any()
            ):  # Larger integer ids would be rounded.
                return values
    return TextColumn(*factorize_strings(cells if types == {str} else list(map(_format_cell, cells))))


def _encode_as_text(column: Column) -> TextColumn:
    if isinstance(column, TextColumn):
        return column
    if np.can_cast(column.dtype, np.int64):
        codes, integers = factorize_integers(column.astype(np.int64))
        return TextColumn(codes, list(map(str, integers.tolist())))
    values, codes = np.unique(column, return_inverse=True)
    return TextColumn(codes, list(map(_format_cell, values)))


def _format_cell(cell: object) -> str:
    """Write `cell` as a CSV file would hold it. A whole float loses its .0, which pandas adds beside a NaN."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(cell).removesuffix(".0")
    return "" if cell is None else str(cell)
