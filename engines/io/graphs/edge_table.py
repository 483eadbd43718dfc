"""A graph's links, from a table with a row for each."""

import re
import unicodedata
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from engines.io.csv.header import is_value
from engines.io.tables import Table
from engines.io.tables.factorize import factorize_integers, factorize_strings
from engines.io.tables.names import read_names
from engines.io.tables.numerals import is_malformed_number, is_missing_marker
from schemas.common.arrays import Int64Array
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError, format_names, quote_text
from schemas.markov.pagerank import MAX_LINKS, EdgeCsvOptions, NumberedLinks

_SOURCES = ("source", "from", "src", "source_id", "from_id", "from_node_id", "source_url", "origin")
_TARGETS = ("target", "to", "dst", "target_id", "to_id", "to_node_id", "target_url", "destination", "dest")
# These mark a header, and leave the direction to the order of the columns.
_OTHER_HEADINGS = ("page", "link", "links_to", "node1", "node2")
HEADER_NAMES = (*_SOURCES, *_TARGETS, *_OTHER_HEADINGS)
"""Column names that identify the header of an edge table."""
_WEIGHTS = ("weight", "weights", "count")
# As pandas, NumPy and spreadsheets write an integer that they hold as a float. 1,000 is not 1.
_NUMBER = re.compile(r"-?[0-9]{1,20}(?:[.,](?!000$)[0-9]{1,20})?(?:[eE]\+[01][0-9])?")
# In a file this short, an isolated link is no sign of a header.
_MIN_CONNECTED_LINKS = 3


def read_edge_table(table: Table, options: EdgeCsvOptions) -> NumberedLinks:
    """Return the rows of `table` as directed links, an undirected row giving two. Pages are named by their text."""
    check_limit(MAX_LINKS, len(table), "links")
    source, target = _find_endpoint_columns(table, options)
    ends, pages = _read_pages(table, [source, target], options)
    weight = _find_weight_column(table, options, {source, target})
    if options.header is None and not table.has_header:
        # pandas names its columns 0, 1, 2 and so on.
        is_numbered = table.get_first_row() == list(map(str, range(len(table.names))))
        if is_numbered or (weight is None and source not in table.numeric_columns):
            _reject_possible_header(ends, pages)
    weights = None
    if weight is not None:
        weights = table.read_numbers([weight])[:, 0]
        if weights.min() < 0:
            raise InvalidRequestError(
                f"{table.locate_cell(int(weights.argmin()), weight)}: a weight cannot be negative."
            )
    is_undirected = _find_undirected_rows(table) if options.directed is None else not options.directed
    return add_reverse_links(NumberedLinks(pages, ends, weights), is_undirected)


def add_reverse_links(links: NumberedLinks, is_undirected: NDArray[np.bool_] | bool = True) -> NumberedLinks:
    """Add the reverse of each of `links` that `is_undirected`, of shape (links,), marks. A self-link counts once."""
    if is_undirected is False:
        return links
    selected = is_undirected & (links.ends[:, 0] != links.ends[:, 1])
    weights = None if links.weights is None else np.concatenate([links.weights, links.weights[selected]])
    return NumberedLinks(links.pages, np.concatenate([links.ends, links.ends[selected, ::-1]]), weights)


def _read_pages(table: Table, columns: list[int], options: EdgeCsvOptions) -> tuple[Int64Array, list[str]]:
    """Return endpoints of shape (links, 2), and the pages that they index, in order of first appearance."""
    are_numbered = set(columns) <= set(table.numeric_columns)
    if are_numbered and (numbers := table.read_integers(columns, allow_leading_zeros=False)) is not None:
        ends, distinct = factorize_integers(numbers)
        return ends, list(map(str, distinct.tolist()))
    ends, pages = read_names(table, columns, options.similar_names)
    return _normalize_page_numbers(table, columns, ends, pages) if are_numbered else (ends, pages)


def _normalize_page_numbers(
    table: Table, columns: list[int], ends: Int64Array, pages: list[str]
) -> tuple[Int64Array, list[str]]:
    """Among numbered pages, 7.0 and 7e+00 are page 7, and NaN is an error."""
    normalized = list(pages)
    for code in [code for code, page in enumerate(pages) if not (page.isdecimal() and page.isascii())]:
        page = unicodedata.normalize("NFKC", pages[code])
        if is_missing_marker(page) or (is_malformed_number(page) and not is_value(page)):
            row, index = np.argwhere(ends == code)[0]
            raise InvalidRequestError(
                f"{table.locate_cell(row, columns[index])}: {quote_text(page)} is not the number of a page. "
                "Correct it, or remove the row."
            )
        if not _NUMBER.fullmatch(page) or (number := Decimal(page.replace(",", "."))) != int(number):
            return ends, pages
        normalized[code] = str(int(number))
    recoding, pages = factorize_strings(normalized)
    return recoding[ends], pages


def _find_endpoint_columns(table: Table, options: EdgeCsvOptions) -> tuple[int, int]:
    """Return the named source and target columns, or else the first two, unless one is an index or a weight."""
    source = table.resolve_column(options.source) if options.source else table.find_column(*_SOURCES)
    target = table.resolve_column(options.target) if options.target else table.find_column(*_TARGETS)
    width = len(table.names)
    if width == 1:
        raise InvalidRequestError(
            f"{table.locate_row(0)} has one cell, but a link needs a source and a target. Use one separator throughout."
        )
    excluded = {table.find_column(*_WEIGHTS), *(table.find_id_columns() if width == 3 else ())}
    if options.weight:
        excluded.add(table.resolve_column(options.weight))
    if width in (2, 3) and not {0, 1} & excluded:
        source = (1 if target == 0 else 0) if source is None else source
        target = (0 if source == 1 else 1) if target is None else target
    if source is None or target is None or source == target:
        raise InvalidRequestError(
            f"The table has no {'source' if source is None else 'separate target'} column. Name the columns source "
            "and target, or choose them with ?source= "
            f"and ?target= from {format_names(table.names)}."
        )
    return source, target


def _find_weight_column(table: Table, options: EdgeCsvOptions, ends: set[int]) -> int | None:
    if options.weight is not None:
        return table.resolve_column(options.weight) if options.weight else None
    other_columns = [column for column in range(len(table.names)) if column not in ends]
    if (weight_column := table.find_column(*_WEIGHTS)) in other_columns:
        return weight_column
    if other_columns and not table.has_header:
        return other_columns[0]
    if numeric := sorted(set(other_columns) & set(table.numeric_columns) - set(table.find_id_columns())):
        raise InvalidRequestError(
            f"Column {quote_text(table.names[numeric[0]])} may or may not hold weights. Name the weights with "
            "?weight=NAME, or add an empty ?weight= to count every link alike."
        )
    return None


def _find_undirected_rows(table: Table) -> NDArray[np.bool_] | bool:
    """Gephi's Type column gives each link's direction."""
    if (column := table.find_column("type")) is None:
        return False
    codes, types = table.read_categories([column], allow_blank=True)
    return np.array([name.casefold() in ("undirected", "mutual") for name in types])[codes[:, 0]]


def _reject_possible_header(ends: Int64Array, pages: list[str]) -> None:
    if len(ends) > _MIN_CONNECTED_LINKS and ends[1:].min() > ends[0].max():
        raise InvalidRequestError(
            f"The first row, {format_names(pages[end] for end in ends[0])}, names pages that no other row does, so it "
            "may be a header. Add ?header=true or ?header=false."
        )
