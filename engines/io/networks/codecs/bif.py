"""BIF, the Interchange Format for Bayesian Networks (Cozman, version 0.15), and bnlearn's dialect of it."""

import re
from collections.abc import Iterator
from itertools import count, product

import numpy as np

from engines.io.networks.aliases import apply_aliases
from engines.io.networks.builder import NetworkBuilder, NodeDeclaration, read_numbers, read_position
from engines.io.networks.scanner import Scanner
from engines.io.networks.table_text import format_table_rows
from engines.io.text import decode_text
from schemas.bayes.network import MAX_NODES, Network
from schemas.bayes.stored_networks import MAX_WRITTEN_CHARACTERS
from schemas.common.arrays import Float64Array
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError, format_names, quote_text

_STRING = r'"[^"\n]*+"'
# Two slashes after a colon are part of a URL in a property.
_COMMENTS = re.compile(rf"({_STRING})|/(?<!:/)/[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_BLOCK = re.compile(rf'(network|variable|probability)\b((?:{_STRING}|[^"{{}};]++)*+)\{{', re.IGNORECASE)
_STATEMENT = re.compile(r'((?:"[^"]*+"|[^"{};]++)*+);')
# The bulk of a file: consecutive rows with no quotes, so that every semicolon ends one.
_PLAIN_ROWS = re.compile(r'(?:\([^"{};]*+;\s*+)++')
_PROPERTY = re.compile(r'property\b(?:"[^"]*+"|[^";]++)*+;', re.IGNORECASE)
_POSITION = re.compile(r'property\s++"?position\s*+=([^;]*+)', re.IGNORECASE)
_TYPE = re.compile(
    rf'type\s++discrete\s*+\[\s*+(\d{{1,9}})\s*+\]\s*+\{{((?:{_STRING}|[^"{{}};]++)*+)\}}\s*+;?',
    re.IGNORECASE,
)
_END = re.compile(r"\}\s*+;?")
_NAME = re.compile(r'"([^"]*)"|([^\s",|]+)')
_KEYWORD = re.compile(r"(table|default)\b", re.IGNORECASE)

_RESERVED = "network|variable|probability|property|type|discrete|default|table"
_NODE_NAME = re.compile(rf"(?!(?:{_RESERVED})\Z)(?:\d+(?![eE])(?=[A-Za-z_]))?[A-Za-z_][\w.-]*", re.ASCII)
_STATE_NAME = re.compile(rf"{_NODE_NAME.pattern}|0|-?[1-9]\d{{0,8}}", re.ASCII)

Statements = list[tuple[int, str]]
"""The line and the text of each statement in a block."""


def read_bif(body: bytes) -> NetworkBuilder:
    """Read the BIF file `body`, whose blocks may be in any order."""
    scanner = Scanner(decode_text(body, "replace"), _COMMENTS)
    builder = NetworkBuilder()
    tables: list[tuple[int, str, Statements]] = []
    while not scanner.is_at_end:
        line = scanner.line
        keyword, heading = scanner.expect_match(_BLOCK, "a network, variable or probability block").groups()
        if keyword.lower() == "variable":
            _read_variable(scanner, builder, line, heading.strip().strip('"'))
        elif keyword.lower() == "probability":
            tables.append((line, heading, list(_read_statements(scanner))))
            check_limit(MAX_NODES, len(tables), "probability blocks")
        else:
            list(_read_statements(scanner))
    for line, heading, statements in tables:
        names = _split_names(heading.strip().removeprefix("(").removesuffix(")"))
        if not names:
            raise InvalidRequestError(f"Line {line}: the probability block names no variable.")
        _read_table(builder, builder.set_parents(line, names[0], names[1:]), statements)
    return builder


def _split_names(text: str, expected_count: int | None = None) -> list[str]:
    """Split `text` into names. Commas are optional, so a name contains a space only if `expected_count` requires it."""
    if '"' in text:
        return [quoted or unquoted for quoted, unquoted in _NAME.findall(text)]
    names = text.replace(",", " ").replace("|", " ").split()
    return names if expected_count in (None, len(names)) else [name.strip() for name in text.split(",")]


def _read_statements(scanner: Scanner) -> Iterator[tuple[int, str]]:
    while True:
        line = scanner.line
        if rows := scanner.consume_match(_PLAIN_ROWS):
            for row in rows[0].split(";")[:-1]:
                text = row.lstrip()
                line += row.count("\n")
                yield line - text.count("\n"), text
        elif scanner.consume_match(_PROPERTY):
            continue
        elif statement := scanner.consume_match(_STATEMENT):
            yield line, statement[1]
        else:
            scanner.expect_match(_END, 'a statement that ends with ";", or the "}" that ends the block')
            return


def _read_properties(scanner: Scanner) -> str:
    return "".join(match[0] for match in iter(lambda: scanner.consume_match(_PROPERTY), None) if match)


def _read_variable(scanner: Scanner, builder: NetworkBuilder, line: int, name: str) -> None:
    properties = _read_properties(scanner)
    expected = (
        f"the states of {quote_text(name)}, which must be discrete, as in: type discrete [ 2 ] {{ yes, no }};"
    )
    declared_count, state_list = scanner.expect_match(_TYPE, expected).groups()
    declaration = builder.declare_node(line, name, "chance", _split_names(state_list, int(declared_count)))
    if len(declaration.states) != int(declared_count):
        raise declaration.build_error(
            f"it declares {declared_count} states and lists {len(declaration.states)}."
        )
    if position := _POSITION.search(properties + _read_properties(scanner)):
        declaration.position = read_position(position[1])
    scanner.expect_match(_END, f'the "}}" that ends variable {quote_text(name)}')


def _read_row_numbers(text: str, line: int, declaration: NodeDeclaration) -> Float64Array:
    return read_numbers(text.replace(",", " "), line, declaration)


def _read_table(builder: NetworkBuilder, declaration: NodeDeclaration, statements: Statements) -> None:
    """Set the table from `statements`: rows keyed by parent states, and a `table` or `default` for the others."""
    parents = [builder.by_name[name] for name in declaration.parents]
    rows: Statements = []
    fallback: Float64Array | None = None
    for line, statement in statements:
        if statement.startswith("("):
            rows.append((line, statement))
        elif keyword := _KEYWORD.match(statement):
            if fallback is not None:
                raise declaration.build_error("a block can have only one table or default.", line)
            read_fallback = _read_full_table if keyword[1].lower() == "table" else _read_default_row
            fallback = read_fallback(statement[keyword.end() :], line, declaration)
        elif statement:
            raise declaration.build_error(
                f"expected a row, table or default, but found {quote_text(statement)}.", line
            )
    table = np.full((declaration.row_count, declaration.column_count), np.nan)
    if rows:
        _fill_rows(table, declaration, parents, rows)
    missing = np.isnan(table[:, :1])
    if fallback is not None:
        np.copyto(table, fallback, where=missing)
    elif parents and missing.any():
        indices = np.unravel_index(missing.argmax(), declaration.shape or ())
        configuration = [parent.states[index] for parent, index in zip(parents, indices, strict=True)]
        raise declaration.build_error(
            f"there is no row for {format_names(configuration)}. Add it, or a default."
        )
    elif missing.any():
        raise declaration.build_error("the block has no table.")
    declaration.table = table


def _fill_rows(
    table: Float64Array, declaration: NodeDeclaration, parents: list[NodeDeclaration], statements: Statements
) -> None:
    """Fill `table` from `statements` such as `(yes, low) 0.9, 0.1`. All their numbers are parsed in one call."""
    configurations = product(*(parent.states for parent in parents)) if len(statements) == len(table) else ()
    row_indices = dict(zip(configurations, count()))
    numbers: dict[int, str] = {}
    last_line = statements[0][0]
    for line, statement in statements:
        states, _, text = statement[1:].rpartition(")")
        row = row_indices.get(tuple(states.split(", ")))
        if row is None:
            row = _find_row_index(declaration, parents, _split_names(states, len(parents)), line)
        if row in numbers:
            raise declaration.build_error(
                f"the row for {quote_text(states)} is given twice. Remove one.", line
            )
        tokens = text.replace(",", " ").split()
        if len(tokens) != table.shape[1]:
            raise _build_width_error(declaration, len(tokens), line)
        numbers[row], last_line = "\n" * (line - last_line) + " ".join(tokens), line
    table[list(numbers)] = read_numbers(" ".join(numbers.values()), statements[0][0], declaration).reshape(
        -1, declaration.column_count
    )


def _find_row_index(
    declaration: NodeDeclaration, parents: list[NodeDeclaration], states: list[str], line: int
) -> int:
    if len(states) != len(parents):
        raise declaration.build_error(
            f"the row names {len(states)} states, for {len(parents)} parents.", line
        )
    row = 0
    for parent, state in zip(parents, states, strict=True):
        row = row * len(parent.states) + parent.find_state(state, line)
    return row


def _read_default_row(text: str, line: int, declaration: NodeDeclaration) -> Float64Array:
    values = _read_row_numbers(text, line, declaration)
    if len(values) != declaration.column_count:
        raise _build_width_error(declaration, len(values), line)
    return values


def _build_width_error(declaration: NodeDeclaration, number_count: int, line: int) -> InvalidRequestError:
    return declaration.build_error(
        f"the row has {number_count:,} numbers, for {declaration.column_count:,} states.", line
    )


def _read_full_table(text: str, line: int, declaration: NodeDeclaration) -> Float64Array:
    values = _read_row_numbers(text, line, declaration)
    declaration.check_size(values)
    # Only in this statement, the node's own state changes slowest.
    return values.reshape(declaration.column_count, declaration.row_count).T


def write_bif(network: Network) -> Iterator[str]:
    """Yield the lines of `network` as a BIF file."""
    nodes, metadata = apply_aliases(network, _NODE_NAME, _STATE_NAME)
    states = {node.name: node.states for node in nodes}
    max_state_lengths = {name: max(map(len, node_states)) + 2 for name, node_states in states.items()}
    size = sum(
        len(node.table) * sum(map(max_state_lengths.__getitem__, node.parents))
        for node in nodes
        if node.table is not None
    )
    check_limit(MAX_WRITTEN_CHARACTERS, size, "characters in a BIF file", "Use another format.")
    yield from ("network unknown {", "}", *metadata.format_comment("// {}"))
    for node in nodes:
        yield f"variable {node.name} {{"
        yield f"  type discrete [ {len(node.states)} ] {{ {', '.join(node.states)} }};\n}}"
    for node in nodes:
        rows = format_table_rows(node, ", ")
        if node.parents:
            yield f"probability ( {node.name} | {', '.join(node.parents)} ) {{"
            combinations = map(", ".join, product(*(states[parent] for parent in node.parents)))
            yield "\n".join(
                [f"  ({configuration}) {row};" for configuration, row in zip(combinations, rows, strict=True)]
            )
        else:
            yield f"probability ( {node.name} ) {{\n  table {rows[0]};"
        yield "}"
