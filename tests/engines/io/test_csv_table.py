import csv
import io
import math
from contextlib import suppress
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.io.csv.reader import read_csv
from engines.io.tables.csv_cell import escape_csv_cell
from schemas.common.csv import MAX_CSV_COLUMNS, CsvOptions
from schemas.errors import InvalidRequestError, TooLargeError

CLEAN = "site,year,rain\nLeeds,1990,1.5\nSão Paulo,1991,1234.5\nLeeds,1992,-0.25\n"
SEMICOLONS = CLEAN.replace(",", ";")
HEADER, DATA = CLEAN.split("\n", 1)

VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "points between thousands": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "spaces between thousands": SEMICOLONS.replace(".", ",").replace("1234", "1\xa0234"),
    "commas between thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   ").replace("São Paulo", '"São Paulo"'),
    "quotes": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "a line break in quotes": CLEAN.replace("São Paulo", '"São\nPaulo"'),
    "spaces": CLEAN.replace(",", " , "),
    "capitals": HEADER.upper() + "\n" + DATA,
    "empty rows": "\n" + CLEAN.replace("\n", "\n  \n,,\n"),
    "a title": "Rainfall\n\n" + CLEAN,
    "a title with a comma": "Rainfall, 1990\n" + CLEAN,
    "a padded title": "Rainfall,,\n,,\n" + CLEAN,
    "comments": "# Exported: 2022-02-27\n# Sites: a, b, c\n" + CLEAN,
    "a commented header": "# " + CLEAN,
    "a separator line": "sep=;\n" + SEMICOLONS,
    "units": HEADER + "\n,yr,m3/s\n" + DATA,
    "group names": "Place,Values,\n" + CLEAN,
    "a trailing separator": CLEAN.replace("\n", ",\n"),
    "a trailing separator below the header": HEADER + "\n" + DATA.replace("\n", ",\n"),
    "notes below": CLEAN + "\nSource: the weather office\n# End of file\n",
    "widths, as from the USGS": HEADER + "\n15s,4s,8n\n" + DATA,
    "a code fence": "```csv\n" + CLEAN + "```\n",
    "other digits and signs": CLEAN.replace("1.5", "１．５").replace("-", "−"),
}


@pytest.fixture(params=[0, 1000], ids=["pyarrow", "numpy"])
def select_parser(request, monkeypatch):
    monkeypatch.setattr("engines.io.csv.table.MIN_BULK_CELLS", request.param)


def read_sample(text, expected=(), **options):
    return read_csv(text if isinstance(text, bytes) else text.encode(), CsvOptions(**options), expected)


@pytest.mark.usefixtures("select_parser")
@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variant_gives_clean_table(variant):
    table = read_sample(VARIANTS[variant])
    assert [name.lower() for name in table.names] == ["site", "year", "rain"]
    assert table.read_text(table.resolve_column("site")) == ["Leeds", "São Paulo", "Leeds"]
    assert table.numeric_columns == [1, 2]
    assert table.read_numbers([2, 1]).tolist() == [[1.5, 1990], [1234.5, 1991], [-0.25, 1992]]


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("a,1,2\nb,3,4\n", None, 2),
        ("0,1\n0,2\n1,2\n", None, 3),
        ("1,2,3,4\n5,6,7,8\n", None, 2),
        ("0.5,0.25\n", None, 1),
        ("a,b\nb,c\n", None, 2),
        ("a,b\nb,c,2\nc,a,3\n", None, 3),
        ("Links\na,b\nb,c\n", None, 2),
        ("source,b\nb,source\n", None, 2),
        ("1 2\n2 3\n", None, 2),
        ("NA\n1\n2\n", None, 3),
        ("2020-01-01,\n2020-01-02,3\n", None, 2),
        ("Source,Target\na,b\n", ["Source", "Target"], 1),
        ("Links, May 2024\nsource,label\na,b\nb,c\n", ["source", "label"], 2),
        ("a,b\nsource,label\nlabel,c\n", None, 3),
        ("Links,\n,\nSource,Target\na,b\nb,c\n", ["Source", "Target"], 2),
        ("source,target,weight\na,b,\nb,c,2\nc,a,1\n", ["source", "target", "weight"], 3),
        ("# A graph\n# From\tTo\n1\t2\n2\t3\n", ["From", "To"], 2),
        ('"x" "y"\n"1" 4 5\n"2" 6 7\n', ["", "x", "y"], 2),
        ("label,400,402\na,1,2\n", ["label", "400", "402"], 1),
        (",0,1\n0,5,6\n1,7,8\n", ["", "0", "1"], 2),
        ("0,1,y\n5,6,1\n7,8,0\n", ["0", "1", "y"], 2),
        ("0,1\n" + "0.5,1.0\n" * 30, ["0", "1"], 30),
        ("Sea levels, Port Pirie\nlevel\n4.03\n3.83\n3.65\n", ["level"], 3),
    ],
)
def test_header_is_inferred(text, names, rows):
    table = read_sample(text, ["source", "label"])
    assert (table.names if table.has_header else None, len(table)) == (names, rows)


def test_header_option_resolves_numbered_first_row():
    text = "0,1\n0.5,0.5\n"
    with pytest.raises(InvalidRequestError, match="header=false"):
        read_sample(text)
    assert (len(read_sample(text, header=True)), len(read_sample(text, header=False))) == (1, 2)


@pytest.mark.parametrize("text", ["level\n\n4.5\nNA\n\n3\n\n", 'level\n""\n4,5\nn/a\n""\n3\n'])
@pytest.mark.usefixtures("select_parser")
def test_empty_line_in_single_column_is_missing_value(text):
    values = read_sample(text).read_numbers([0], allow_missing=True)[:, 0]
    np.testing.assert_array_equal(values, [math.nan, 4.5, math.nan, math.nan, 3])


def test_column_with_many_leading_missing_values_is_numeric():
    assert read_sample("day,flow\n" + "1,\n" * 3000 + "2,5\n").numeric_columns == [0, 1]


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ("a;b\n1,234;7\n", None, 1.234),
        ("a;b\n1.234;7.5\n", None, 1.234),
        ("a\tb\n1.234\t7\n", None, 1.234),
        ("a,b\n1.234,7\n935,7\n", None, 1.234),
        ("a;b\n1.234;7,5\n", None, 1234),
        ('a,b\n"1,234",7.5\n', None, 1234),
        ('a,b\n"1,234",7\n', "point", 1234),
        ('a,b\n"1,234",7\n', "comma", 1.234),
        ("a,b\n1.234,7\n", "comma", 1234),
    ],
)
def test_decimal_mark_is_inferred_from_other_cells(text, decimal, value):
    assert read_sample(text, decimal=decimal).read_numbers([0])[0, 0] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", 'Line 1, column 2: "b" is not'),
        (",,\n", "no rows"),
        (CLEAN.replace("\n", ""), "--data-binary"),
        ("year,level1923,4.031924,3.83", "--data-binary"),
        ("a,b\n1,2\n\n3,x\n4,5\n", 'Line 4, column "b": "x" is not a finite number'),
        ("a,b\n1,about 2\n3,4\n5,6\n", 'Line 2, column "b"'),
        ("a,b\ncat,oops\ncat,4\ndog,6\n", 'Line 2, column "b"'),
        ("1,about 2\n3,4\n5,6\n", "Line 1, column 2"),
        ("a,b\n1,inf\n1,2\n3,4\n", "not a finite number"),
        ("a,b\n1,1e999\n", "not a finite number"),
        ("a,b\n1,2\n3,NaN\n", "Line 3"),
        ("a,b\n1,2\n3\n", 'Line 3, column "b" is empty'),
        ("year,level\n1923,4,03\n1924,3,83\n", "Line 2 has 3 cells"),
        ('a,b\n1,"1,234"\n', "could be 1234 or 1.234"),
        ('a,b\n1,2\n"3,4\n5,6\n', "Line 3 has a quote that is never closed"),
        ("a;b\n1;1.234\n", "could be 1.234 or 1234"),
        ("a;b\n1;935\n1;1,027\n", "could be 1027 or 1.027"),
        ("a\tb\n1\t935\n1\t1.027\n", "could be 1.027 or 1027"),
        ("year,b\n" + "1990,1\n" * 9 + "Mittel,1\nSD,0\n\nSource: the port\n", 'Line 11.*"Mittel".*summary'),
        ("a,b\nx,1\ny,2\nTotal,3\n", "Line 4.*summary"),
        ("a,b\né,1\n".encode("cp1252"), "Line 2 is not UTF-8"),
    ],
)
@pytest.mark.usefixtures("select_parser")
def test_error_names_cause_and_position(text, message):
    with pytest.raises(InvalidRequestError, match=message):
        read_sample(text).read_numbers([1])


def test_expected_year_identifies_header():
    assert read_sample("2019,2020\n1.5,2.5\n", ["2020"]).names == ["2019", "2020"]


def test_misspelled_column_gets_suggestion():
    with pytest.raises(InvalidRequestError, match='Did you mean "rain"'):
        read_sample(CLEAN).resolve_column("rian")


def test_duplicate_column_name_is_rejected():
    with pytest.raises(InvalidRequestError, match="Columns 1 and 2"):
        read_sample("x,x\n1,2\n").resolve_column("x")


def test_id_columns_are_identified_by_name():
    table = read_sample(",Id,user_id,rowID,index,No,humid,width\n0,7,7,7,1,0.5,1,1\n1,9,9,9,2,0.7,2,2\n")
    assert table.find_id_columns() == [0, 1, 2, 3, 4]


def test_row_counter_is_detected_under_any_name():
    table = read_sample("a,b,c\n" + "".join(f"{row + 1},{row * 3 % 10},{row % 3}\n" for row in range(10)))
    assert [table.is_row_counter(column) for column in range(3)] == [True, True, False]


def test_trailing_separators_add_no_columns():
    assert read_sample("a" + "," * 20_000 + "\n" + ("1" + "," * 20_000 + "\n") * 3).names == ["a"]


@settings(max_examples=300)
@given(
    st.sampled_from(list(VARIANTS)),
    st.integers(0, 99),
    st.integers(0, 9),
    st.text('01.,;" \n\t-e#é', max_size=4),
)
def test_corrupt_csv_is_read_or_rejected(variant, start, length, inserted):
    body = VARIANTS[variant] if isinstance(VARIANTS[variant], bytes) else VARIANTS[variant].encode()
    with suppress(InvalidRequestError):
        table = read_sample(body[:start] + inserted.encode() + body[start + length :])
        assert table.read_categories(range(len(table.names)), allow_blank=True)[0].shape == (
            len(table),
            len(table.names),
        )
        assert not np.isinf(table.read_numbers(table.numeric_columns, allow_missing=True)).any()


def test_too_many_columns_are_rejected():
    with pytest.raises(TooLargeError):
        read_sample("1," * (MAX_CSV_COLUMNS + 1))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.text("ab ,;\"'雨", min_size=1), st.floats(-1e300, 1e300)), min_size=1),
    st.sampled_from(",;\t"),
)
def test_standard_library_csv_round_trips(rows, delimiter):
    rows = [(f"<{label}>", value) for label, value in rows]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("label", "x"), *rows])
    table = read_sample(file.getvalue())
    assert list(zip(table.read_text(0), table.read_numbers([1])[:, 0], strict=True)) == rows


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("=1+1", "'=1+1"),
        ("@A1", "'@A1"),
        ("-2+A1", "'-2+A1"),
        ("-2", "-2"),
        ("+", "+"),
        ('a,"b"\n', 'a,"b"\n'),
    ],
)
def test_escaped_cell_is_not_a_formula(name, expected):
    assert list(csv.reader(io.StringIO(escape_csv_cell(name)))) == [[expected]]


def test_row_of_group_names_is_not_the_header():
    assert read_csv(b"Details,Values\nyear,calls\n2020,4\n2021,7\n2022,5\n").names == ["year", "calls"]


class PositionalOptions(CsvOptions):
    keeps_empty_rows: ClassVar[bool] = True


class StepOptions(PositionalOptions):
    rejects_trailing_empty_rows: ClassVar[bool] = True


@pytest.mark.parametrize(
    ("text", "expected_lines"),
    [
        ("a,b\n1,2\n,\n3,5\n,\n,\n", [2, 3, 4]),
        ("a,b\n1,2\n,\n3,5\n,\nSource: our records,\n,\n", [2, 3, 4]),
        ("when,b\n2024-01-01,2\n,\n2024-01-02,\n,\n", [2, 4]),
        ("time,b\n7,2\n,\n9,5\n,\n", [2, 4]),
        ("patient_id,b\n7,2\n,\n9,5\n,\n", [2, 4]),
    ],
)
def test_interior_line_of_separators_is_a_row_unless_rows_have_keys(text, expected_lines):
    assert read_csv(text.encode(), PositionalOptions()).line_numbers.tolist() == expected_lines


def test_trailing_line_of_separators_is_ambiguous_in_a_series():
    with pytest.raises(InvalidRequestError, match="Line 5, below the data, has only separators"):
        read_csv(b"a,b\n1,2\n,\n3,5\n,\n", StepOptions())
    assert len(read_csv(b"a,b\n1,2\n,\n3,5\nNA,\n", StepOptions())) == 4


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_read_integers_matches_int(separator):
    cells = ["0", "-0", "+5", " 12 ", "\xa07\u2003", "007", str(2**63 - 1), str(1 - 2**63)]
    text = "\n".join(map(separator.join, [("a", "b", "c"), *((cell, "é 01", "3") for cell in cells)]))
    table = read_csv(text.encode(), CsvOptions(header=True))
    assert table.read_integers([2, 0]).tolist() == [[3, int(cell)] for cell in cells]
    assert table.read_integers([0], allow_leading_zeros=False) is None
    assert table.read_integers([2], allow_leading_zeros=False) is not None


@pytest.mark.parametrize(
    "cell", ["", "-", "1.0", "1e3", "1 2", "0x1F", "1_0", "٣", str(2**63), str(2**64 + 1)]
)
def test_read_integers_rejects_other_cells(cell):
    table = read_csv(f"a,b\n1,2\n{cell},{cell or 3}\n4,5\n".encode())
    assert table.read_integers([0]) is None
    assert (table.read_integers([1]) is None) == bool(cell)


def test_blank_and_short_rows_are_found_in_every_chunk():
    table = read_csv(
        ("a,b\n" + "1,2\n \xa0,\t\n£,4, \n5\n" * 20_000 + "6,7").encode(), CsvOptions(header=True)
    )
    assert table.rows == ["1,2", "£,4", "5,"] * 20_000 + ["6,7"]
