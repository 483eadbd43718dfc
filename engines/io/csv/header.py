"""Locating a table's header between the titles above it and the data below it.

The inference rests on the value columns, which hold numbers or dates. The data start where those columns start
to hold values, and the header is the row above that with the most non-empty cells.
"""

import re
from collections import Counter
from typing import NamedTuple

from engines.io.tables.numerals import is_malformed_number, is_missing_marker, is_number
from engines.io.tables.table import DATE_COLUMN_NAMES, is_id_name, normalize_column_name
from schemas.errors import InvalidRequestError

Row = list[str]

_DATE = re.compile(r"(?:[A-Za-z]{3,9}\.?,?[ -]){0,2}\d{1,4}(?:st|nd|rd|th)?[-/., 年]+\w+[-/., 月]+\d.*")
_YEAR = re.compile(r"(18|19|20)\d\d")
_DECIMAL = re.compile(r"\b\d+[.,]\d")
# A line under the header, a row of units in which no column has one, or the widths in a USGS file.
_SEPARATOR_ROW = re.compile(r"[-–—=:]*|\d+[sdn]")
# A number, or what an instrument or a program writes where a reading has failed.
_NOT_A_UNIT = re.compile(
    r"\b\d|^\W*(err|fail|invalid|missing|unknown|timeout|overflow|offline|bad\b|inf\b)", re.I
)
# pandas names columns 0, 1, 2 and so on. A row of data does not count this far by chance,
_MIN_NUMBERED_COLUMNS = 8
# nor is it the only one of this many rows to have no decimals.
_MIN_DECIMAL_ROWS = 20
_MAX_TITLE_ROWS = 20


class Layout(NamedTuple):
    """Indices into the first non-blank rows of a file."""

    header: int | None
    first_data: int


def is_value(cell: str) -> bool:
    """Whether the cell looks like a number or a date."""
    return bool(_DATE.fullmatch(cell)) or is_number(cell)


def find_layout(rows: list[Row], has_header: bool | None, expected_names: set[str]) -> Layout:
    """Locate the header and the first data row among `rows`, the first non-blank rows of a file.

    `has_header` overrides the inference. `expected_names` holds normalized column names that identify the header.
    """
    columns = find_value_columns(rows)
    if has_header is not False and (title_count := _count_title_rows(rows, columns, expected_names)):
        header, first_data_row = find_layout(rows[title_count:], True, expected_names)
        return Layout(title_count + (header or 0), title_count + first_data_row)
    first_data_row = _find_first_data_row(rows, columns)
    candidates = [
        index for index in range(first_data_row) if _is_header_candidate(rows[index], rows[first_data_row:])
    ]
    if has_header is False:
        return Layout(None, first_data_row)
    if not candidates:
        if first_data_row < len(rows) and (
            has_header or _is_numeric_header(rows[first_data_row:], columns, expected_names)
        ):
            return _skip_separator_row(rows, first_data_row, first_data_row + 1)
        return Layout(None, first_data_row)

    def score_header(index: int) -> tuple[bool, bool, int, bool, bool, int]:
        row = rows[index]
        # A single name is below its title; a row of names is above its units.
        position_score = index if _count_filled(row) == 1 else -index
        is_remark = _count_filled(row) == 1 and bool(_DECIMAL.search(row[0]))  # Such as "about 4.03".
        return (
            not _is_comment(row),
            _contains_any(row, expected_names),
            _count_filled(row),
            not is_remark,
            # Such a name distinguishes the header from a row of group names above it.
            any(map(_is_key_name, row)),
            position_score,
        )

    header = max(candidates, key=score_header)
    while header + 1 < first_data_row and not _is_unit_row(rows[first_data_row - 1], columns):
        first_data_row -= 1
    return _skip_separator_row(rows, header, first_data_row)


def get_column_names(rows: list[Row], layout: Layout) -> Row:
    """Return the header's cells in `rows` or, if `layout` has none, an empty name for each column."""
    data = rows[layout.first_data :]
    if layout.header is None:
        widths = Counter(map(len, data))
        return [""] * max(widths, key=lambda width: (widths[width], width))
    first_name, *other_names = header = rows[layout.header]
    return [""] * _has_row_names(header, data) + [first_name.removeprefix("# "), *other_names]


def _has_row_names(header: Row, rows: list[Row]) -> bool:
    """Whether the rows are numbered in a column that the header lacks, as R writes them."""
    numbered_rows = enumerate(rows, 1)
    return len(header) > 1 and all(
        row[0] == str(n) and len(row) == len(header) + 1 and row[-1] for n, row in numbered_rows
    )


def has_key_column(names: Row, rows: list[Row]) -> bool:
    """Whether a column of `rows`, under the header `names`, gives every row a date or an id."""
    return any(
        all(cells) and (_is_key_name(name) or all(map(_DATE.fullmatch, cells)))
        for name, cells in zip(names, zip(*rows, strict=False), strict=False)
    )


def _is_key_name(name: str) -> bool:
    return bool(name) and (is_id_name(name) or normalize_column_name(name) in DATE_COLUMN_NAMES)


def reject_joined_lines(row: Row) -> None:
    """Raise if `row`, a file's only line, looks like a header joined to its data, not one vector or link."""
    text_cells = sum(bool(cell) and not is_value(cell) for cell in row)
    if text_cells > 2 or (text_cells and len(row) == 1) or (text_cells > 1 and len(row) > 3):
        raise InvalidRequestError(
            "The file is all on one line. Send it as binary data (--data-binary), so that its line ends are kept."
        )


def _skip_separator_row(rows: list[Row], header: int, first_data_row: int) -> Layout:
    # In a single column, a dash is a missing value.
    is_separator = (
        first_data_row < len(rows)
        and len(rows[first_data_row]) > 1
        and all(map(_SEPARATOR_ROW.fullmatch, rows[first_data_row]))
    )
    has_sign_states = (
        is_separator
        and set(rows[first_data_row]) == {"-"}
        and any("+" in row for row in rows[first_data_row:])
    )
    return Layout(header, first_data_row + (is_separator and not has_sign_states))


def _count_filled(row: Row) -> int:
    return sum(map(bool, row))


def _select_cells(row: Row, columns: list[int]) -> Row:
    return [row[column] if column < len(row) else "" for column in columns]


def _contains_any(row: Row, names: set[str]) -> bool:
    return any(normalize_column_name(cell) in names for cell in row)


def _is_comment(row: Row) -> bool:
    return row[0].startswith(("# ", "```", "sep="))


def find_value_columns(rows: list[Row]) -> list[int]:
    """Return the columns whose cells, in the second half of `rows`, are mostly values."""
    votes = Counter[int]()
    for row in rows[len(rows) // 2 :]:
        for column, cell in enumerate(row):
            if not is_missing_marker(cell):
                votes[column] += 1 if is_value(cell) else -1
    return sorted(column for column, vote in votes.items() if vote >= 0)


def _count_title_rows(rows: list[Row], columns: list[int], expected_names: set[str]) -> int:
    """Count the rows above the one that `expected_names` identify as the header; 0 if there is none."""
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        names, cells = expected_names & set(map(normalize_column_name, row)), _select_cells(row, columns)
        if len(names) > 1 or (
            names and cells and not any(is_missing_marker(cell) or is_value(cell) for cell in cells)
        ):
            # A name that recurs is a label or a page.
            return 0 if index and any(_contains_any(other, names) for other in rows[index + 1 :]) else index
    return 0


def _find_first_data_row(rows: list[Row], columns: list[int]) -> int:
    width = min(2, max(map(_count_filled, rows[len(rows) // 2 :])))

    def is_data(row: Row) -> bool:
        cells = [cell for cell in _select_cells(row, columns) if not is_missing_marker(cell)]
        if _is_comment(row) or len(row) < width:
            return False
        return all(map(is_value, cells)) and bool(cells or _count_filled(row) >= width)

    # A title such as "Rainfall, 1990" looks like data, but a wider row of names follows it.
    widest_row = max(range(len(rows)), key=lambda index: _count_filled(rows[index]))
    header_cells = _select_cells(rows[widest_row], columns)
    start = (
        widest_row
        if len(header_cells) > 1
        and not any(is_missing_marker(cell) or is_value(cell) for cell in header_cells)
        else 0
    )
    first_data_row = next((index for index in range(start, len(rows)) if is_data(rows[index])), len(rows))
    # A first row with one bad cell is data too, and must be rejected, not skipped.
    while first_data_row and not _is_comment(row := rows[first_data_row - 1]) and len(row) >= width:
        is_single_value = len(row) == 1 and columns and is_malformed_number(row[0])
        if not (
            is_single_value
            or any(map(is_value, _select_cells(row, columns)))
            or all(map(is_missing_marker, row))
        ):
            break
        first_data_row -= 1
    return first_data_row


def _is_header_candidate(row: Row, data: list[Row]) -> bool:
    """Whether `row`, which is above `data`, is neither a title nor a comment."""
    width = max(map(_count_filled, data), default=0)
    if _is_comment(row):
        return row[0].startswith("# ") and _count_filled(row) == width > 1
    return _count_filled(row) > 1 or not row[0] or width <= 1


def _is_unit_row(row: Row, columns: list[int]) -> bool:
    """Whether `row`, between the header and the data, holds units and can be skipped."""
    if any(_NOT_A_UNIT.search(cell) for cell in row):
        return False
    return len(columns) > 1 or all(is_missing_marker(cell) or cell[0] in "([" for cell in row)


def _is_numeric_header(rows: list[Row], columns: list[int], expected_names: set[str]) -> bool:
    """Whether the first of `rows` is the header, although it has values in the value `columns`."""
    first_row, *other_rows = rows
    # A name that recurs is a label or a page, and a number is a position, unless it is a year.
    text_cells = {
        normalize_column_name(cell) for cell in first_row if not is_value(cell) or _YEAR.fullmatch(cell)
    }
    if (text_cells & expected_names) - {normalize_column_name(cell) for row in other_rows for cell in row}:
        return True
    value_positions = [column for column, cell in enumerate(first_row) if is_value(cell)]
    if not value_positions or _select_cells(first_row, value_positions) != [
        str(number) for number in range(len(value_positions))
    ]:
        return False
    if len(value_positions) >= _MIN_NUMBERED_COLUMNS or any(
        not is_value(cell) for cell in _select_cells(first_row, columns)
    ):
        return True
    if not other_rows or any(
        cell.lstrip("-").isdecimal() for row in other_rows for cell in _select_cells(row, value_positions)
    ):
        return False
    if len(other_rows) < _MIN_DECIMAL_ROWS:
        raise InvalidRequestError(
            "The first row counts from 0, so it could be data or the names that pandas gives to columns. "
            "Add ?header=false or ?header=true."
        )
    return True
