"""Splitting the text of a CSV file into records, with an inferred delimiter."""

import csv
import re
from collections import Counter
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.io.csv.kernels import encode_records, measure_records
from schemas.common.arrays import Int64Array
from schemas.common.base import check_limit
from schemas.common.csv import MAX_CSV_COLUMNS, MAX_CSV_LINES
from schemas.errors import InvalidRequestError

# In order of preference: a comma between semicolons is a decimal comma, and hardly ever the reverse.
_DELIMITERS = "\t;|,"
# ASCII's unit separator replaces the delimiter once quotes are removed, since cells may then hold that.
_UNQUOTED_DELIMITER = "\x1f"
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 200_000
# Records are measured in chunks of about this size, which stay in the CPU cache.
_CHUNK_CHARACTERS = 2**17
_SINGLE_NUMBER = re.compile(r"[+-]?[\d.\s]+(?:,\d+(?:[eE][+-]?\d+)?)?")


class Records(NamedTuple):
    """A file's records, free of quotes, so that `text.split(separator)` gives the cells of each."""

    texts: list[str]
    lines: Int64Array
    """The line on which each record begins."""
    separator: str
    delimiter: str
    """What separated the cells in the file."""
    widths: Int64Array
    """The number of cells in each record."""
    is_nonblank: NDArray[np.bool_]
    """Whether each record has a cell with more than spaces and tabs."""


def split_records(text: str) -> Records:
    """Infer the delimiter of `text`, and split it into records."""
    if "\0" in text or _UNQUOTED_DELIMITER in text:
        raise InvalidRequestError(
            "The file holds NUL or another such control character. Save it as CSV, in UTF-8."
        )
    check_limit(MAX_CSV_LINES, text.count("\n"), "lines in the file")
    lines = text.split("\n")
    while lines and lines[-1].strip() in ("", "```", "\x1a"):
        lines.pop()
    delimiter = _infer_delimiter(_sample_lines(lines))
    if max(map(len, lines), default=0) > MAX_CSV_COLUMNS:
        check_limit(MAX_CSV_COLUMNS, max(_count_cells(line, delimiter) for line in lines), "columns")
    texts, line_numbers, separator = lines, np.arange(1, len(lines) + 1), _UNQUOTED_DELIMITER
    if '"' in text:
        texts, line_numbers = _parse_quoted_records(lines, delimiter)
    elif delimiter == " ":
        texts = list(map(separator.join, map(str.split, lines)))
    else:
        separator = delimiter
    widths, is_nonblank = np.empty(len(texts), np.int64), np.empty(len(texts), np.bool_)
    chunk_size = 1 + _CHUNK_CHARACTERS * len(texts) // (len(text) + 1)
    for start in range(0, len(texts), chunk_size):
        chunk = slice(start, start + chunk_size)
        content = np.frombuffer(encode_records(texts[chunk]), np.uint8)
        measure_records(content, ord(separator), widths[chunk], is_nonblank[chunk])
    return Records(texts, line_numbers, separator, delimiter, widths, is_nonblank)


def select_rows(records: Records, is_selected: NDArray[np.bool_], width: int) -> list[str]:
    """Return the `records` that `is_selected` marks, padded to `width` cells or without trailing blank cells."""
    rows, separator = list(compress(records.texts, is_selected.tobytes())), records.separator
    lines, widths = records.lines[is_selected], records.widths[is_selected]
    for row in np.flatnonzero(widths != width).tolist():
        cells = rows[row].split(separator)
        if "".join(cells[width:]).strip():
            raise InvalidRequestError(
                f"Line {lines[row]} has {len(cells)} cells, but the table has {width} columns. "
                "Give each column a name, and put quotes round a cell that holds the separator."
            )
        rows[row] = separator.join(cells[:width]) + separator * (width - len(cells))
    return rows


def _count_cells(line: str, delimiter: str) -> int:
    return len(line.split(None if delimiter == " " else delimiter, MAX_CSV_COLUMNS))


def _sample_lines(lines: list[str]) -> list[str]:
    sample: list[str] = []
    size = 0
    for line in islice(filter(str.strip, lines), _SAMPLE_LINES):
        if not line.startswith("# "):
            sample.append(re.sub(r'"[^"]*"', '""', line[:_SAMPLE_CHARACTERS]).strip(" "))
            size += len(sample[-1])
        if size > _SAMPLE_CHARACTERS and len(sample) > 10:
            break
    return sample


def _infer_delimiter(sample: list[str]) -> str:
    """Return the delimiter that most lines of `sample` contain, or else a space, or else one that none has."""
    line_counts = Counter({candidate: sum(candidate in line for line in sample) for candidate in _DELIMITERS})
    best, count = line_counts.most_common(1)[0]
    if best == "," and _is_one_column(sample):
        return _UNQUOTED_DELIMITER
    spaced_count = sum(" " in line for line in sample)
    if 2 * count <= len(sample) < 2 * spaced_count and best not in sample[-1]:
        return " "
    # A title may hold a comma though the one column below it has none.
    return best if 2 * count >= len(sample) or best in sample[-1] else _UNQUOTED_DELIMITER


def _is_one_column(sample: list[str]) -> bool:
    """Whether the commas are decimal commas: 4,03 under a header of one cell, or beside a plain 4."""
    with_comma = [line for line in sample if "," in line]
    return len(with_comma) < len(sample) and all(map(_SINGLE_NUMBER.fullmatch, with_comma))


def _parse_quoted_records(lines: list[str], delimiter: str) -> tuple[list[str], Int64Array]:
    """Return the text of each record in `lines`, and the line on which it begins."""
    # A line break within quotes becomes a space. The added line exposes a quote that is never closed.
    padded = (line.strip(" ") + ("" if delimiter == " " else " ") for line in [*lines, ""])
    reader = csv.reader(padded, delimiter=delimiter, skipinitialspace=True)
    texts, starts = [], [1]
    try:
        for cells in reader:
            texts.append(_UNQUOTED_DELIMITER.join(cells))
            starts.append(reader.line_num + 1)
    except csv.Error:
        raise InvalidRequestError(
            f"Line {starts[-1]} has a very long cell, or a quote that is never closed."
        ) from None
    if starts[-2] <= len(lines):
        raise InvalidRequestError(f"Line {starts[-2]} has a quote that is never closed.")
    return texts[:-1], np.array(starts[:-2], np.int64)
