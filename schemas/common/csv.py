"""The options and limits of every CSV upload."""

from typing import ClassVar, Literal

from schemas.common.uploads import UploadOptions

# A line costs about 100 bytes once split, and a number 8, however short they are in the file.
MAX_CSV_LINES = 12_000_000
MAX_CSV_CELLS = 100_000_000
# Far wider than any embedding.
MAX_CSV_COLUMNS = 100_000

CSV_TYPES = ("text/csv", "text/tab-separated-values")

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day_first", "month_first"]
SimilarNames = Literal["merge", "keep"]


class CsvOptions(UploadOptions):
    """Options that resolve an ambiguous CSV file."""

    keeps_empty_rows: ClassVar[bool] = False
    """Whether a line of only separators between rows is a row of missing values, since row positions matter."""
    rejects_trailing_empty_rows: ClassVar[bool] = False
    """Whether such lines are an error below the last row, where they are otherwise skipped."""

    header: bool | None = None
    """CSV only: whether a row names the columns. Inferred by default."""
    decimal: DecimalMark | None = None
    """CSV only: the decimal mark, which says what 1,234 means. Inferred by default."""


class NamesCsvOptions(CsvOptions):
    """The same, for a file with a column of names."""

    similar_names: SimilarNames | None = None
    """CSV only: whether "Cat", "cat" and "cat." are one name or several. By default such a file is rejected."""
