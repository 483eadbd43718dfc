"""One column protocol over CSV, Arrow, Parquet and JSON tables. `Table` documents it."""

from engines.io.tables.csv_cell import escape_csv_cell
from engines.io.tables.dates import Dates, read_dates
from engines.io.tables.factorize import factorize_integers, factorize_strings
from engines.io.tables.missing import MissingCodes
from engines.io.tables.names import read_names
from engines.io.tables.numerals import is_missing_marker, is_number, parse_number
from engines.io.tables.table import DATE_COLUMN_NAMES, Table, normalize_column_name
from engines.io.tables.typed import read_json_table

__all__ = [
    "DATE_COLUMN_NAMES",
    "Dates",
    "MissingCodes",
    "Table",
    "escape_csv_cell",
    "factorize_integers",
    "factorize_strings",
    "is_missing_marker",
    "is_number",
    "normalize_column_name",
    "parse_number",
    "read_dates",
    "read_json_table",
    "read_names",
]
