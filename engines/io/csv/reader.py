"""Reading a CSV file as people save it: any delimiter, titles above the header, and notes below the data."""

from collections.abc import Iterable
from itertools import compress, islice

import numpy as np
from numpy.typing import NDArray

from engines.io.csv.footer import MAX_FOOTER_ROWS, count_notes, find_summary
from engines.io.csv.header import (
    Layout,
    Row,
    find_layout,
    get_column_names,
    has_key_column,
    reject_joined_lines,
)
from engines.io.csv.publishers import normalize_publisher_format
from engines.io.csv.records import Records, select_rows, split_records
from engines.io.csv.table import CsvTable, split_first_rows
from engines.io.tables.missing import MissingCodes
from engines.io.tables.numerals import infer_decimal_mark
from engines.io.tables.table import SAMPLE_CELL_COUNT, normalize_column_name
from engines.io.text import decode_text
from schemas.common.base import check_limit
from schemas.common.csv import MAX_CSV_CELLS, CsvOptions, DecimalMark
from schemas.errors import InvalidRequestError, quote_text

_BLANKS = " \t\xa0"


def read_csv(
    body: bytes,
    options: CsvOptions | None = None,
    expected_names: Iterable[str] = (),
    missing: MissingCodes | None = None,
) -> CsvTable:
    """Parse the CSV file `body`.

    A row that holds `expected_names` is the header. Cells that hold a `missing` code read as empty.
    """
    options = options or CsvOptions()
    return parse_csv(
        decode_text(body, charset=options.charset), options, expected_names, missing or MissingCodes()
    )


def parse_csv(
    text: str, options: CsvOptions, expected_names: Iterable[str], missing: MissingCodes
) -> CsvTable:
    """Like `read_csv`, for decoded `text`."""
    text = normalize_publisher_format(text)
    records = split_records(text)
    separator, is_nonblank = records.separator, records.is_nonblank
    first_rows = split_first_rows(compress(records.texts, is_nonblank), separator)
    if missing.words:  # A declared word stands for a value, and is no sign of a header, a unit or a summary.
        first_rows = [["NA" if missing.matches_word(cell) else cell for cell in row] for row in first_rows]
    if first_rows and "\n" not in text:
        reject_joined_lines(first_rows[0])
    layout = (
        find_layout(first_rows, options.header, set(map(normalize_column_name, expected_names)))
        if first_rows
        else Layout(None, 0)
    )
    if layout.first_data >= is_nonblank.sum():
        raise InvalidRequestError("The file has no rows of data.")

    sample = first_rows[layout.first_data :]
    names = get_column_names(first_rows, layout)
    is_data = _mark_data_records(records, layout, sample, len(names))
    if options.keeps_empty_rows and len(names) > 1 and not has_key_column(names, sample):
        _mark_empty_rows(records, is_data, layout, len(names), options)
    lines = records.lines[is_data]
    check_limit(MAX_CSV_CELLS, len(lines) * len(names), "cells in the file")
    rows = select_rows(records, is_data, len(names))
    if not names[-1]:
        names, rows = _drop_trailing_blank_columns(names, rows, separator)
    if layout.header is None:
        names = [str(position) for position in range(1, len(names) + 1)]
    decimal = options.decimal or _infer_decimal_mark(rows, records)
    table = CsvTable(names, layout.header is not None, rows, lines, separator, decimal, missing)
    _reject_summary_rows(table, sample)
    return table


def _mark_data_records(records: Records, layout: Layout, sample: list[Row], width: int) -> NDArray[np.bool_]:
    """Mark the records between the header and any notes. In a single column, an empty record is an empty cell."""
    is_nonblank = records.is_nonblank
    positions, first_data_row = np.flatnonzero(is_nonblank), layout.first_data
    is_data = is_nonblank | (width == 1)
    is_data[: _find_data_start(is_nonblank, layout)] = False
    last_positions = positions[first_data_row + 1 :][-MAX_FOOTER_ROWS:]
    note_count = count_notes(
        sample, split_first_rows((records.texts[row] for row in last_positions), records.separator)
    )
    is_data[last_positions[len(last_positions) - note_count :]] = False
    return is_data


def _find_data_start(is_nonblank: NDArray[np.bool_], layout: Layout) -> int:
    """Return the index of the first record that may be data: the one below the header, if there is a header."""
    positions = np.flatnonzero(is_nonblank)
    return int(
        positions[layout.first_data] if layout.header is None else positions[layout.first_data - 1] + 1
    )


def _mark_empty_rows(
    records: Records,
    is_data: NDArray[np.bool_],
    layout: Layout,
    width: int,
    options: CsvOptions,
) -> None:
    """Add to `is_data` the records of `width` empty cells that lie above the last row of data."""
    is_nonblank, last_index = records.is_nonblank, np.flatnonzero(is_data)[-1]
    start = _find_data_start(is_nonblank, layout)
    end = last_index if is_nonblank[last_index + 1 :].any() else len(is_data)
    for index in (start + np.flatnonzero(~is_nonblank[start:end])).tolist():
        if records.widths[index] != width:
            continue
        if index < last_index:
            is_data[index] = True
        elif options.rejects_trailing_empty_rows:
            raise InvalidRequestError(
                f"Line {records.lines[index]}, below the data, has only separators, so it may or may not be a row. "
                "Remove such lines, or write NA in a cell to make each a row of missing values."
            )


def _drop_trailing_blank_columns(names: Row, rows: list[str], separator: str) -> tuple[Row, list[str]]:
    """Remove the columns that result from a separator at the end of every line."""
    used_width = 1 + max(
        row.rstrip(separator + _BLANKS).count(separator) for row in (separator.join(names), *rows)
    )
    if used_width == len(names):
        return names, rows
    return names[:used_width], [row.rsplit(separator, len(names) - used_width)[0] for row in rows]


def _infer_decimal_mark(rows: list[str], records: Records) -> DecimalMark | None:
    """Return the decimal mark of `rows`, or None if it is ambiguous."""
    separator = records.separator
    if separator == ",":
        return "point"
    with_commas = islice((row for row in rows if "," in row), SAMPLE_CELL_COUNT)
    sample = split_first_rows(with_commas, separator) + split_first_rows(rows, separator)
    return infer_decimal_mark(zip(*sample, strict=True), records.delimiter)


def _reject_summary_rows(table: CsvTable, first_rows: list[Row]) -> None:
    last_rows = split_first_rows(table.rows[-MAX_FOOTER_ROWS:], table.separator)
    if len(table) > 2 and (summary_cell := find_summary(first_rows, last_rows)):
        row, column = summary_cell
        word = last_rows[row][column]
        if table.read_text(column, allow_blank=True).count(word) == 1:
            raise InvalidRequestError(
                f"{table.locate_cell(len(table) - len(last_rows) + row, column)}: "
                f"{quote_text(word)} seems to mark a summary of the rows above it, "
                "which would be read as data. Remove the summary."
            )
