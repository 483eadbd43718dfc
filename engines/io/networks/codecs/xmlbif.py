"""XMLBIF 0.3, with its decision and utility variables."""

import re
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import escape

from engines.io.networks.aliases import apply_aliases, to_printable
from engines.io.networks.builder import NetworkBuilder, read_numbers, read_position
from engines.io.networks.table_text import format_table_rows
from engines.io.networks.xml_tree import Element, parse_xml
from schemas.bayes.network import Kind, Network, Node
from schemas.errors import InvalidRequestError, quote_text

_TYPES: dict[Kind, str] = {"chance": "nature", "decision": "decision", "utility": "utility"}
_KINDS: dict[str, Kind] = {name: kind for kind, name in _TYPES.items()} | {
    "chance": "chance",
    "discrete": "chance",
}

# Readers trim and join white space, and XML has no way to hold a control character.
_WORD = r"[^\s\x00-\x1f\x7f-\x9f\ufffe\uffff]+"
_NAME = re.compile(rf"{_WORD}(?: {_WORD})*")


def read_xmlbif(body: bytes) -> NetworkBuilder:
    """Read the XMLBIF file `body`."""
    root = parse_xml(body, "bif")
    network = root.get_only_child("network")
    builder = NetworkBuilder()
    for variable in network.get_children("variable"):
        _read_variable(builder, variable)
    for definition in network.get_children("definition", "probability"):
        if definition.tag == "probability" and root.get("version") != "0.3":
            raise InvalidRequestError(
                f"Line {definition.line}: the file is older than XMLBIF 0.3, and its tables may be in "
                "another order. Save it as version 0.3."
            )
        parents = [parent_element.content.strip() for parent_element in definition.get_children("given")]
        declaration = builder.set_parents(
            definition.line, definition.get_only_child("for").content.strip(), parents
        )
        if declaration.kind != "decision":
            table = definition.get_only_child("table")
            declaration.set_table(read_numbers(table.content, table.line, declaration))
    return builder


def _read_variable(builder: NetworkBuilder, variable: Element) -> None:
    name = variable.get_only_child("name").content.strip()
    variable_type = variable.get("type", "nature")
    kind = _KINDS.get(variable_type.lower())
    if kind is None:
        raise InvalidRequestError(
            f"Line {variable.line}, node {quote_text(name)}: the type {quote_text(variable_type)} is not supported; "
            "a variable is nature, decision or utility."
        )
    outcomes = [] if kind == "utility" else variable.get_children("outcome", "value")
    declaration = builder.declare_node(
        variable.line, name, kind, [outcome.content.strip() for outcome in outcomes]
    )
    for element in variable.get_children("property"):
        key, _, value = (token.strip() for token in (element.text or "").partition("="))
        if key == "position":
            declaration.position = read_position(value)
        elif key == "description" and value not in ("", name):
            declaration.description = value


def _select_native(node: Node, label: str | None) -> dict[str, Any]:
    description = to_printable(node.description)
    return {
        "description": None if description == node.name else description,
        "position": node.position and (round(node.position[0]), round(node.position[1])),
    }


def write_xmlbif(network: Network) -> Iterator[str]:
    """Yield the lines of `network` as an XMLBIF file."""
    nodes, metadata = apply_aliases(network, _NAME, _NAME, _select_native)
    yield from ('<?xml version="1.0" encoding="UTF-8"?>', *metadata.format_comment("<!-- {} -->"))
    yield '<BIF VERSION="0.3">\n<NETWORK>\n<NAME>unknown</NAME>'
    for node in nodes:
        yield f'<VARIABLE TYPE="{_TYPES[node.kind]}">\n  <NAME>{escape(node.name)}</NAME>'
        # Other programs expect a utility to have one outcome.
        yield from (f"  <OUTCOME>{escape(state)}</OUTCOME>" for state in node.states or ["0"])
        if node.description:
            yield f"  <PROPERTY>description = {escape(node.description)}</PROPERTY>"
        if node.position:
            yield f"  <PROPERTY>position = ({node.position[0]}, {node.position[1]})</PROPERTY>"
        yield "</VARIABLE>"
    for node in nodes:
        yield f"<DEFINITION>\n  <FOR>{escape(node.name)}</FOR>"
        yield from (f"  <GIVEN>{escape(parent)}</GIVEN>" for parent in node.parents)
        if node.kind != "decision":
            yield "\n    ".join(["  <TABLE>", *format_table_rows(node)]) + "\n  </TABLE>"
        yield "</DEFINITION>"
    yield "</NETWORK>\n</BIF>"
