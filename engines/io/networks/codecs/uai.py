"""The BAYES files of the UAI inference competitions. Variables and states are named by index, from 0."""

import re
from collections.abc import Iterator

import numpy as np

from engines.io.networks.aliases import FileMetadata, collect_undirected_parents
from engines.io.networks.builder import NetworkBuilder, read_numbers
from engines.io.networks.table_order import (
    TableOrder,
    apply_table_order,
    find_order_dependent_node,
    is_normalized,
)
from engines.io.networks.table_text import format_table_rows
from engines.io.text import decode_text
from schemas.bayes.network import MAX_NODES, MAX_PARENTS, MAX_STATES, Network
from schemas.common.arrays import Float64Array
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError, quote_text

_PREAMBLE = re.compile(r"\s*(\S*)")
# The format does not name its writer, so only the layout shows that the table order may be non-standard.
_HEADER = r"\s*+BAYES\s++\d++\s++[\d ]++\n\s*+\d++ *+\n"
# Every version of aGrUM writes the variable's name after each scope.
_AGRUM_LAYOUT = re.compile(rf"{_HEADER}(?:\d++(?: \d++)++   # .*+\n)++\n")
# pgmpy writes one blank line in all, and each table on one line.
_PGMPY_LAYOUT = re.compile(rf"{_HEADER}(?:\d[\d ]*+\n)++\n(?:\d++\n\d.*+\n?)++\s*+\Z")
_PGMPY_ORDER = TableOrder("first_fastest", "slowest")


class _NumberReader:
    """The numbers after the preamble, consumed in order."""

    def __init__(self, text: str, first_line: int) -> None:
        self._values = read_numbers(text, first_line)
        self._position = 0
        self._first_line = first_line
        characters = np.frombuffer(f" {text}".encode(), np.uint8)
        is_blank = characters <= ord(" ")
        token_starts = np.flatnonzero(is_blank[:-1] & ~is_blank[1:])
        self._counts_before_newlines = np.searchsorted(token_starts, np.flatnonzero(characters == ord("\n")))

    @property
    def remaining_count(self) -> int:
        return len(self._values) - self._position

    @property
    def line(self) -> int:
        """The line of the next number, or of the last one."""
        position = min(self._position, len(self._values) - 1)
        return self._first_line + int(self._counts_before_newlines.searchsorted(position, "right"))

    def read_values(self, count: int, description: str) -> Float64Array:
        if count > self.remaining_count:
            raise InvalidRequestError(f"Line {self.line}: the file ends before {description}.")
        self._position += count
        return self._values[self._position - count : self._position]

    def read_integer(self, description: str) -> int:
        if self.remaining_count and not ((value := self._values[self._position]) >= 0 and value.is_integer()):
            raise InvalidRequestError(
                f"Line {self.line}: {description} must be a non-negative integer, not {value:g}."
            )
        return int(self.read_values(1, description)[0])


def read_uai(body: bytes, order: TableOrder | None = None) -> NetworkBuilder:
    """Read the UAI file `body`, whose tables are in `order`; by default the one that the file shows.

    The last variable in the scope of each function is its child.
    """
    original_text = decode_text(body, "replace")
    text = re.sub(r"#.*", "", original_text)
    preamble = _PREAMBLE.match(text)
    assert preamble  # The pattern matches any text.
    line = text.count("\n", 0, preamble.end()) + 1
    if preamble[1].upper() != "BAYES":
        raise InvalidRequestError(
            f"Line {line}: the file begins with {quote_text(preamble[1])}. Only BAYES files can be read."
        )
    reader = _NumberReader(text[preamble.end() :], line)
    builder = _declare_variables(reader)
    _read_functions(reader, builder)
    if reader.remaining_count:
        raise InvalidRequestError(f"Line {reader.line}: there are numbers after the last table. Remove them.")
    apply_table_order(builder, order or _detect_table_order(original_text, builder))
    return builder


def _declare_variables(reader: _NumberReader) -> NetworkBuilder:
    variable_count = reader.read_integer("the number of variables")
    check_limit(MAX_NODES, variable_count, "nodes")
    builder = NetworkBuilder()
    state_names: list[str] = []
    total_state_count = 0
    for index in range(variable_count):
        line, state_count = reader.line, reader.read_integer("a variable's number of states")
        check_limit(MAX_STATES, state_count, "states in one node")
        total_state_count += state_count
        if total_state_count > reader.remaining_count:
            raise InvalidRequestError(
                f"Line {line}: the file is too short to hold tables for {total_state_count:,} states."
            )
        state_names += map(str, range(len(state_names), state_count))
        builder.declare_node(line, str(index), "chance", state_names[:state_count])
    return builder


def _read_functions(reader: _NumberReader, builder: NetworkBuilder) -> None:
    line, function_count = reader.line, reader.read_integer("the number of functions")
    if function_count != len(builder.by_name):
        raise InvalidRequestError(
            f"Line {line}: {function_count:g} functions for {len(builder.by_name)} variables; each needs one."
        )
    children = []
    for _ in range(function_count):
        line, scope_size = reader.line, reader.read_integer("the size of a function's scope")
        if not scope_size:
            raise InvalidRequestError(f"Line {line}: a function needs at least one variable.")
        check_limit(MAX_PARENTS, scope_size - 1, "parents of one node")
        *parents, child = (str(reader.read_integer("a variable's index")) for _ in range(scope_size))
        children.append(builder.set_parents(line, child, parents))
    for declaration in children:
        declaration.line, description = reader.line, f"the table of variable {declaration.name}"
        entry_count = reader.read_integer(f"the size of {description}")
        declaration.set_table(reader.read_values(entry_count, f"the end of {description}"))


def _detect_table_order(text: str, builder: NetworkBuilder) -> TableOrder:
    """Return the order of the tables in `text`, or raise `InvalidRequestError` if two orders are plausible."""
    if _AGRUM_LAYOUT.match(text) and (
        node := find_order_dependent_node(builder, TableOrder("first_fastest"))
    ):
        raise node.build_error(
            "the file has aGrUM's layout, and the order of this table depends on a version that the file does not "
            "state. Send parent_order=last_fastest for aGrUM 3.5 or later, or parent_order=first_fastest for an "
            "earlier one."
        )
    if _PGMPY_LAYOUT.match(text) and is_normalized(builder, _PGMPY_ORDER):
        if not is_normalized(builder, TableOrder()):
            return _PGMPY_ORDER
        if node := find_order_dependent_node(builder, _PGMPY_ORDER):
            raise node.build_error(
                "the file has pgmpy's layout, and the rows sum to 1 both in pgmpy's order and in the standard one. "
                "Send parent_order=first_fastest&child_order=slowest if pgmpy wrote it, "
                "and parent_order=last_fastest otherwise."
            )
    return TableOrder()


def write_uai(network: Network) -> Iterator[str]:
    """Yield the lines of `network` as a UAI file. Variables are numbered in node order."""
    nodes = network.nodes
    indices = {node.name: str(index) for index, node in enumerate(nodes)}
    yield from ("BAYES", str(len(nodes)), " ".join(str(len(node.states)) for node in nodes), str(len(nodes)))
    for node in nodes:
        yield " ".join([str(len(node.parents) + 1), *(indices[name] for name in [*node.parents, node.name])])
    for node in nodes:
        rows = format_table_rows(node)
        yield "\n ".join([f"\n{len(rows) * len(node.states)}", *rows])
    # The format defines no comments, so this follows the last number that a solver reads.
    metadata = FileMetadata(undirected_parents=collect_undirected_parents(network, indices))
    yield from metadata.format_comment("# {}")
