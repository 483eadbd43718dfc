"""Hugin's NET language: discrete chance nodes, decisions and utilities."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from engines.io.networks.aliases import apply_aliases, to_printable
from engines.io.networks.builder import (
    NetworkBuilder,
    NodeDeclaration,
    read_boundaries,
    read_numbers,
    read_position,
)
from engines.io.networks.scanner import STRING_CONTENT, Scanner
from engines.io.networks.table_text import format_table_rows
from engines.io.text import decode_text
from schemas.bayes.intervals import format_number, to_boundary_array
from schemas.bayes.network import MAX_NODES, Kind, Network, Node
from schemas.common.base import check_limit
from schemas.common.probabilities import SUM_TOLERANCE
from schemas.errors import InvalidRequestError, quote_text

_COMMENTS = re.compile(rf'("{STRING_CONTENT}"?)|%[^\n]*', re.DOTALL)
_NET = re.compile(r"net\s*+\{")
_CLASS = re.compile(r"class\s++[\w.]++\s*+\{")
_NODE = re.compile(r"(?:discrete\s++)?(node|decision|utility)\s++([^\s{}();]++)\s*+\{")
_UNSUPPORTED = re.compile(
    r"(?:discrete\s++)?(continuous|function|instance|temporal)\s++(?:node\s++)?([\w.]++)"
)
_POTENTIAL = re.compile(r"potential\s*+\(([^|(){}]*+)\|?([^|(){}]*+)\)\s*+\{")
_ATTRIBUTE = re.compile(rf'([\w.]++)\s*+=((?:"{STRING_CONTENT}"|[^"{{}};]++)*+);', re.DOTALL)
_END = re.compile(r"\}")
_ITEM = re.compile(rf'"({STRING_CONTENT})"|([^\s(),"]+)', re.DOTALL)
_BRACKETS = str.maketrans("(),", "   ")

_KEYWORDS: dict[Kind, str] = {"chance": "node", "decision": "decision", "utility": "utility"}
_KINDS = {keyword: kind for kind, keyword in _KEYWORDS.items()}

_RESERVED = (
    "net|node|decision|utility|potential|discrete|continuous|function|class|instance|temporal|data|states"
)
_NODE_NAME = re.compile(rf"(?!(?:{_RESERVED})\Z)[A-Za-z_]\w*", re.ASCII)
# Printable ASCII without quotes or backslashes, which programs interpret differently.
_STATE_NAME = re.compile(r"[ !#-\[\]-~]+")

Attributes = dict[str, tuple[int, str]]
"""The line and the text of each attribute in a block."""


def read_net(body: bytes) -> NetworkBuilder:
    """Parse the NET file `body`, whose nodes may be wrapped in one class."""
    scanner = Scanner(decode_text(body, "replace"), _COMMENTS)
    builder = NetworkBuilder()
    potentials: list[tuple[int, re.Match[str], Attributes]] = []
    in_class = scanner.consume_match(_CLASS)
    while not (scanner.consume_match(_END) if in_class else scanner.is_at_end):
        line = scanner.line
        if match := scanner.consume_match(_NODE):
            kind, attributes = _KINDS[match[1]], _read_attributes(scanner)
            states = [] if kind == "utility" else _read_states(attributes)
            _read_annotations(builder.declare_node(line, match[2], kind, states), attributes)
        elif match := scanner.consume_match(_UNSUPPORTED):
            raise InvalidRequestError(
                f"Line {line}, node {quote_text(match[2])}: {match[1]} nodes are not supported. "
                "Replace it with discrete chance nodes."
            )
        elif scanner.consume_match(_NET):
            _read_attributes(scanner)
        elif not (in_class and scanner.consume_match(_ATTRIBUTE)):
            heading = scanner.expect_match(_POTENTIAL, "a net, node, decision, utility or potential block")
            potentials.append((line, heading, _read_attributes(scanner)))
            check_limit(MAX_NODES, len(potentials), "potentials")
    if not scanner.is_at_end:
        raise InvalidRequestError(
            f"Line {scanner.line}: the file continues after its class; only one class is supported."
        )
    for line, heading, attributes in potentials:
        children, parents = (name_list.replace(",", " ").split() for name_list in heading.groups())
        if len(children) != 1:
            raise InvalidRequestError(
                f"Line {line}: a potential must be for one node, not {quote_text(heading[1].strip())}."
            )
        declaration = builder.set_parents(line, children[0], parents)
        if declaration.kind != "decision":
            _read_table(declaration, attributes)
    return builder


def _read_attributes(scanner: Scanner) -> Attributes:
    attributes: Attributes = {}
    while not scanner.consume_match(_END):
        line = scanner.line
        name, value = scanner.expect_match(_ATTRIBUTE, 'an attribute, as in name = value; or a "}"').groups()
        if name in ("states", "subtype", "state_values", "data", "model_data"):
            if name in attributes:
                raise InvalidRequestError(f"Line {line}: the block gives {name} twice. Remove one.")
            attributes[name] = line, value
        elif "=" in _COMMENTS.sub("", value):  # The substitution also removes strings.
            raise InvalidRequestError(f'Line {line}: the attribute {quote_text(name)} lacks its ";".')
        elif name in ("label", "HR_Desc", "position"):
            attributes[name] = line, value
    return attributes


def _split_items(attributes: Attributes, name: str) -> list[str]:
    _, text = attributes.get(name, (0, ""))
    return [
        unquoted_token or re.sub(r'\\(["\\])', r"\1", string)
        for string, unquoted_token in _ITEM.findall(text)
    ]


def _read_states(attributes: Attributes) -> list[str]:
    """Hugin leaves the labels of numbered, interval and Boolean states empty, and shows their values."""
    labels, values, subtype = (
        _split_items(attributes, name) for name in ("states", "state_values", "subtype")
    )
    if subtype == ["interval"]:
        values = [f"{low} - {high}" for low, high in pairwise(values)]
    elif subtype == ["boolean"]:
        values = ["false", "true"]
    if labels and len(values) != len(labels):
        values = [str(index) for index in range(len(labels))]
    return [label or value for label, value in zip(labels, values, strict=False)] or values


def _read_annotations(declaration: NodeDeclaration, attributes: Attributes) -> None:
    """Set the label, description, position and intervals of `declaration` from its block's `attributes`."""
    # Adjacent strings are one string.
    declaration.label, declaration.description = (
        "".join(_split_items(attributes, name)) or None for name in ("label", "HR_Desc")
    )
    declaration.position = read_position(attributes.get("position", (0, ""))[1])
    boundaries = _split_items(attributes, "state_values")
    is_interval = declaration.kind == "chance" and _split_items(attributes, "subtype") == ["interval"]
    if is_interval and len(boundaries) == len(declaration.states) + 1:
        declaration.intervals = read_boundaries(boundaries, attributes["state_values"][0], declaration.name)


def _read_table(declaration: NodeDeclaration, attributes: Attributes) -> None:
    if "data" in attributes:
        line, text = attributes["data"]
        values = read_numbers(text.translate(_BRACKETS), line, declaration)
    elif "model_data" in attributes:
        raise declaration.build_error(
            "its table is an expression. Generate the table in Hugin, and save it with the file."
        )
    else:  # The language's default: a uniform distribution, or a utility of 0.
        values = np.full(
            declaration.row_count * declaration.column_count, float(declaration.kind == "chance")
        )
    declaration.check_size(values)
    if declaration.kind == "chance":
        rows = values.reshape(declaration.row_count, declaration.column_count)
        with np.errstate(all="ignore"):
            sums = rows.sum(axis=1, keepdims=True)
            are_counts = (rows.min(axis=1, keepdims=True) >= 0) & (sums > 0) & (sums < np.inf)
            np.divide(rows, sums, out=rows, where=are_counts & (np.abs(sums - 1) > SUM_TOLERANCE))
    declaration.set_table(values)


def _sanitize_text(text: str | None) -> str | None:
    printable = to_printable(text)
    return printable and printable.replace('"', "'").replace("\\", "/")


def _select_native(node: Node, label: str | None) -> dict[str, Any]:
    return {
        "label": _sanitize_text(label),
        "description": _sanitize_text(node.description),
        "position": node.position and (round(node.position[0]), round(node.position[1])),
        "intervals": node.intervals if node.kind == "chance" else None,
    }


def _write_node(node: Node) -> Iterator[str]:
    yield f'{_KEYWORDS[node.kind]} {node.name}\n{{\n  label = "{node.label or node.name}";'
    if node.position:
        yield f"  position = ({node.position[0]} {node.position[1]});"
    if node.states:
        yield '  states = ("' + '" "'.join(node.states) + '");'
    if node.intervals:
        boundaries = " ".join(map(format_number, to_boundary_array(node.intervals).tolist()))
        yield f"  subtype = interval;\n  state_values = ({boundaries.replace('inf', 'infinity')});"
    if node.description:
        yield f'  HR_Desc = "{node.description}";'
    yield "}"


def write_net(network: Network) -> Iterator[str]:
    """Yield the lines of `network` as a NET file."""
    nodes, metadata = apply_aliases(network, _NODE_NAME, _STATE_NAME, _select_native)
    sizes = {node.name: len(node.states) for node in nodes}
    yield from ("net\n{\n}", *metadata.format_comment("% {}"))
    for node in nodes:
        yield from _write_node(node)
    for node in nodes:
        yield f"potential ({' '.join([node.name, '|', *node.parents]) if node.parents else node.name})\n{{"
        if node.kind != "decision":
            items = format_table_rows(node)
            if node.kind == "chance" or not node.parents:
                items = [f"({row})" for row in items]
            for size in (sizes[parent] for parent in reversed(node.parents)):
                items = [
                    "(" + "\n    ".join(items[start : start + size]) + ")"
                    for start in range(0, len(items), size)
                ]
            yield f"  data = {items[0]};"
        yield "}"
