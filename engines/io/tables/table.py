"""The column protocol that every table format implements."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from engines.io.tables.dates import Dates, read_dates
from engines.io.tables.factorize import factorize_strings
from engines.io.tables.missing import MissingCodes
from engines.io.tables.numerals import is_missing_marker, is_number, parse_number
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.csv import DateOrder, DecimalMark, SimilarNames
from schemas.errors import InvalidRequestError, format_names, quote_text, suggest_name

# Column types are inferred from the first rows: many of a narrow table, and a few of a wide one.
SAMPLE_CELL_COUNT = 2_000
MIN_SAMPLE_ROWS = 24
# Fewer consecutive integers than this are as likely to be the data of a small example.
_MIN_COUNTER_ROWS = 6

_ID_NAME = re.compile(
    r"(?i:|#|unnamed: ?\d+(\.\d+)?|\.\.\.1|__index_level_\d+__|(.*[\W_])?(id|uuid|guid)|id[\W_].*)|.*[a-z]I[dD]"
)
# These may also be measurements: a refractive index, or nitric oxide.
_COUNTER_NAME = re.compile(
    r"index|idx|level0|n[or°º]\.?|s\.?no\.?|(row|record|sample|serial|line|case)(names?|n[or]\.?|num|number|index)?"
)
_FRACTION = re.compile(r"[-+]?\d*[.,]0*[1-9]\d*([eE]-\d+)?")


def normalize_column_name(name: str) -> str:
    """Return `name` without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_id_name(name: str) -> bool:
    """Whether the column `name` is that of ids or of a dataframe's index."""
    return bool(_ID_NAME.fullmatch(name))


DATE_COLUMN_NAMES = ("date", "datetime", "timestamp", "time", "year")
"""Normalized names of a column that dates its rows, in order of preference."""


class Table(ABC):
    """Named columns of equal length, parsed as numbers, text or dates on request. Indices start at 0.

    A cell that holds one of the `missing` codes reads as an empty cell.
    """

    names: list[str]
    """The header's cells, or "1", "2" and so on where there is no header."""
    has_header: bool
    missing: MissingCodes
    decimal: DecimalMark | None
    """The decimal mark of numbers written as text; None if the table does not determine it."""
    similar_names: SimilarNames | None = "keep"
    """The upload's option of that name, for `read_names`. Names in JSON are exact."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate_row(self, row: int) -> str:
        """Describe the position of `row` in the input, to begin an error message."""

    @abstractmethod
    def read_integers(self, columns: Sequence[int], allow_leading_zeros: bool = True) -> Int64Array | None:
        """Return the distinct `columns` with shape (rows, columns), or None unless every cell is a plain integer.

        The text 007 is one only if `allow_leading_zeros`.
        """

    @abstractmethod
    def _read_raw_numbers(self, columns: Sequence[int], allow_missing: bool) -> Float64Array:
        """Like `read_numbers`, in a new array in which numeric `missing` codes may remain."""

    @abstractmethod
    def _factorize_cells(self, columns: Sequence[int]) -> tuple[Int64Array, list[str]]:
        """Return codes of shape (rows, columns) and the texts that they index, in order of first appearance."""

    @abstractmethod
    def _read_sample(self) -> Sequence[Sequence[str]]:
        """Return the first cells of each column, as stripped text."""

    def locate_cell(self, row: int, column: int) -> str:
        """Describe the position of a cell in the input, to begin an error message."""
        name = self.names[column]
        return (
            f"{self.locate_row(row)}, column {quote_text(name) if self.has_header and name else column + 1}"
        )

    def get_first_row(self) -> list[str]:
        """Return the stripped cells of row 0."""
        return [cells[0] if cells else "" for cells in self._sample]

    def find_column(self, *names: str) -> int | None:
        """Return the index of the first of `names` that the header has, in any letter case and spacing."""
        for name in names if self.has_header else ():
            matches = self._columns_by_name.get(normalize_column_name(name), [])
            matches = [column for column in matches if self.names[column] == name] or matches
            if len(matches) > 1:
                raise InvalidRequestError(
                    f"Columns {matches[0] + 1} and {matches[1] + 1} are both named {quote_text(name)}. Rename one."
                )
            if matches:
                return matches[0]
        return None

    def resolve_column(self, name: str) -> int:
        """Return the index of the column that `name` names, or numbers from 1."""
        if (column := self.find_column(name)) is not None:
            return column
        if re.fullmatch(r"\d{1,6}", name) and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        if self.has_header:
            raise InvalidRequestError(
                f"The table has no column {quote_text(name)}; its columns are {format_names(self.names)}."
                + suggest_name(name, self.names)
            )
        raise InvalidRequestError(
            f"The file has no header, and so no column {quote_text(name)}. "
            f"Add a header, or give the column's position, from 1 to {len(self.names)}."
        )

    @cached_property
    def numeric_columns(self) -> list[int]:
        """The columns whose first non-missing cells are mostly numbers."""
        return [column for column in range(len(self.names)) if self._is_numeric(column)]

    def find_id_columns(self) -> list[int]:
        """Return the columns whose names show them to be ids or row numbers, such as a pandas index."""
        return [
            column
            for column, name in enumerate(self.names)
            if is_id_name(name)
            or (_COUNTER_NAME.fullmatch(normalize_column_name(name)) and self._has_unique_keys(column))
        ]

    def has_fractions(self, column: int) -> bool:
        """Whether most of the first cells of `column` are non-integer numbers."""
        cells = self._sample[column]
        return 2 * sum(bool(_FRACTION.fullmatch(cell)) for cell in cells) > len(cells)

    def is_row_counter(self, column: int) -> bool:
        """Whether `column` numbers the rows: all of a range of integers, or most of one in order."""
        if len(self) < _MIN_COUNTER_ROWS or not all(cell.isdecimal() for cell in self._sample[column]):
            return False
        values = self.read_numbers([column], allow_missing=True)[:, 0]
        steps = np.diff(values)
        return bool((np.diff(np.sort(values)) == 1).all() or (steps.min() > 0 and (steps == 1).mean() > 0.8))

    def read_categories(
        self, columns: Sequence[int], allow_blank: bool = False
    ) -> tuple[Int64Array, list[str]]:
        """Return codes of shape (rows, columns), and the distinct stripped texts that they index.

        The texts are in order of first appearance. An empty cell is "" with `allow_blank`, and an error without.
        """
        raw_codes, raw_texts = self._factorize_cells(columns)
        stripped = list(map(str.strip, raw_texts))
        if self.missing:
            stripped = ["" if self.missing.matches_cell(text) else text for text in stripped]
        if not all(map(str.isascii, stripped)):
            # An accent may be saved with its letter or after it, and looks the same.
            first_variants: dict[str, str] = {}
            stripped = [
                first_variants.setdefault(unicodedata.normalize("NFC", text), text) for text in stripped
            ]
        recoding, texts = factorize_strings(stripped)
        codes = recoding[raw_codes]
        if not allow_blank and "" in texts:
            row, index = np.argwhere(codes == texts.index(""))[0]
            raise self._build_empty_cell_error(row, columns[index])
        return codes, texts

    def read_text(self, column: int, allow_blank: bool = False) -> list[str]:
        """Return the stripped cells of `column`. An empty cell is "" with `allow_blank`, and an error without."""
        codes, texts = self.read_categories([column], allow_blank)
        return list(map(texts.__getitem__, codes.ravel().tolist()))

    def read_dates(self, column: int, order: DateOrder | None = None) -> Dates:
        """Parse `column` as dates in any common format. `order` resolves dates such as 01/02/2024."""
        return read_dates(self.read_text(column), lambda row: self.locate_cell(row, column), order)

    def read_numbers(self, columns: Sequence[int], allow_missing: bool = False) -> Float64Array:
        """Return `columns` with shape (rows, columns). A missing value is NaN with `allow_missing`, else an error."""
        values = self._read_raw_numbers(columns, allow_missing)
        if self.missing.numbers:
            values[np.isin(values, self.missing.numbers)] = np.nan
        if self.missing and not allow_missing and np.isnan(values).any():
            row, index = np.argwhere(np.isnan(values))[0]
            raise self._build_empty_cell_error(row, columns[index])
        return values

    def _parse_number_cells(
        self, codes: Int64Array, texts: list[str], first_row: int, columns: Sequence[int], allow_missing: bool
    ) -> Float64Array:
        """Parse each of `texts` once. `codes` has shape (rows, columns), and starts at `first_row`."""
        values = np.full(len(texts), np.nan)
        for code, text in enumerate(texts):
            try:
                if not self.missing.matches_word(text):
                    values[code] = parse_number(text, self.decimal, allow_missing)
            except InvalidRequestError as error:
                row, index = np.argwhere(codes == code)[0]
                raise InvalidRequestError(
                    f"{self.locate_cell(first_row + row, columns[index])}{error}"
                ) from None
        return values[codes]

    def _build_empty_cell_error(self, row: int, column: int) -> InvalidRequestError:
        return InvalidRequestError(f"{self.locate_cell(row, column)} is empty. Fill it, or remove the row.")

    @cached_property
    def _sample(self) -> Sequence[Sequence[str]]:
        return self._read_sample()

    @cached_property
    def _columns_by_name(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            columns.setdefault(normalize_column_name(name), []).append(column)
        return columns

    def _is_numeric(self, column: int) -> bool:
        cells = [cell for cell in self._sample[column] if not self._is_missing(cell)]
        # Only a narrow table is searched further, since each search reads the whole input.
        if self._sample[column] and not cells and len(self.names) <= MIN_SAMPLE_ROWS:
            texts = self.read_categories([column], allow_blank=True)[1]
            cells = [text for text in texts[:MIN_SAMPLE_ROWS] if not self._is_missing(text)][:1]
        return 2 * sum(map(is_number, cells)) > len(cells)

    def _is_missing(self, cell: str) -> bool:
        return is_missing_marker(cell) or self.missing.matches_word(cell)

    def _has_unique_keys(self, column: int) -> bool:
        cells = self._sample[column]
        return len(set(cells)) == len(cells) and all(
            cell.isdecimal() or not is_number(cell) for cell in cells
        )
