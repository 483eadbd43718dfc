"""GeNIe's XDSL: tables, deterministic and noisy-MAX nodes, decisions, utilities and their weighted sums."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from engines.io.networks.aliases import apply_aliases, sort_parents_first, to_printable
from engines.io.networks.builder import NetworkBuilder, NodeDeclaration, read_boundaries, read_numbers
from engines.io.networks.table_order import TableOrder, apply_table_order
from engines.io.networks.table_text import format_table_rows
from engines.io.networks.xml_tree import Element, parse_xml
from schemas.bayes.intervals import format_interval_names, format_number
from schemas.bayes.network import Kind, Network, Node, sort_topologically
from schemas.bayes.noisy import compute_complement
from schemas.common.arrays import Float64Array
from schemas.errors import InvalidRequestError, quote_text

_NODE_TAGS: dict[Kind, str] = {"chance": "cpt", "decision": "decision", "utility": "utility"}
_TABLE_TAGS: dict[Kind, str] = {"chance": "probabilities", "utility": "utilities"}
_KINDS: dict[str, Kind] = {
    **{tag: kind for kind, tag in _NODE_TAGS.items()},
    "deterministic": "chance",
    "noisymax": "chance",
    "mau": "utility",
}
_IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.ASCII)
_AGRUM_VERSION = re.compile(r"aGrUM (\d{1,9})\.(\d{1,9})")
_FIRST_STANDARD_AGRUM = (3, 5)

# GeNIe needs a rectangle for every node, so nodes without a position are placed on a grid.
_GRID_COLUMN_COUNT = 8
_HALF_WIDTH, _HALF_HEIGHT = 60, 25


def read_xdsl(body: bytes, order: TableOrder | None = None) -> NetworkBuilder:
    """Read the XDSL file `body`, whose tables are in `order`; by default that of the program that wrote it.

    Nodes and states are named by their ids.
    """
    root = parse_xml(body, "smile")
    elements = root.get_only_child("nodes").get_children()
    builder = NetworkBuilder()
    for element in elements:
        _declare_node(builder, element)
    for dynamic in root.get_children("dynamic"):
        if len(dynamic):
            raise InvalidRequestError(
                f"Line {dynamic.line}: the network has temporal arcs. Unroll it in GeNIe first."
            )
    _read_display_attributes(builder, root)
    sum_weights: dict[str, Float64Array] = {}
    for element in elements:
        parents = element.find_text("parents").split()
        declaration = builder.set_parents(
            element.line, element.get("id", ""), parents, element.tag == "noisymax"
        )
        if element.tag == "deterministic":
            _read_resulting_states(declaration, element)
        elif element.tag == "noisymax":
            _read_noisy_max(declaration, element)
        elif element.tag == "mau":
            sum_weights[declaration.name] = _read_weights(builder, declaration, element)
        elif declaration.kind != "decision":
            declaration.set_table(_read_child_numbers(declaration, element, _TABLE_TAGS[declaration.kind]))
    apply_table_order(builder, order or _detect_table_order(root))
    if sum_weights:
        _distribute_weights(builder, sum_weights)
    return builder


def _detect_table_order(root: Element) -> TableOrder:
    for genie in root.iterfind("extensions/genie"):
        version = _AGRUM_VERSION.match(genie.get("app", ""))
        if version and (int(version[1]), int(version[2])) < _FIRST_STANDARD_AGRUM:
            return TableOrder("first_fastest")
    return TableOrder()


def _declare_node(builder: NetworkBuilder, element: Element) -> None:
    name, kind = element.get("id", ""), _KINDS.get(element.tag)
    if kind is None or "dynamic" in element.attrib:
        raise InvalidRequestError(
            f"Line {element.line}, node {quote_text(name)}: {quote_text('dynamic' if kind else element.tag)} nodes "
            "are not supported. Change it in GeNIe to a general chance node."
        )
    boundaries = element.find_text("intervals").split()
    intervals = read_boundaries(boundaries, element.line, name) if boundaries else None
    # A state that has an interval or a point value needs no id.
    defaults = format_interval_names(intervals) if intervals else element.find_text("pointvalues").split()
    states = [
        state.get("id") or (defaults[index] if index < len(defaults) else f"State{index}")
        for index, state in enumerate([] if kind == "utility" else element.get_children("state"))
    ]
    declaration = builder.declare_node(element.line, name, kind, states)
    declaration.intervals = intervals
    if kind == "chance" and element.get("diagtype") in ("target", "observation"):
        declaration.role = element.get("diagtype")


def _read_display_attributes(builder: NetworkBuilder, root: Element) -> None:
    """Read each node's label, description and position from GeNIe's extension, submodels included."""
    for element in root.iterfind("extensions/genie//node"):
        declaration = builder.by_name.get(element.get("id", ""))
        if declaration is None:
            continue
        declaration.label = element.findtext("name", "").strip()
        declaration.description = element.findtext("comment", "").replace("\\n", "\n").strip() or None
        match re.findall(r"-?\d{1,10}(?:\.\d+)?", element.findtext("position", "")):
            case [left, top, right, bottom]:
                declaration.position = (float(left) + float(right)) / 2, (float(top) + float(bottom)) / 2


def _read_child_numbers(declaration: NodeDeclaration, element: Element, tag: str) -> Float64Array:
    child = element.get_only_child(tag)
    return read_numbers(child.content, child.line, declaration)


def _read_resulting_states(declaration: NodeDeclaration, element: Element) -> None:
    results = element.get_only_child("resultingstates")
    # A state with no id is referred to by its index.
    unnamed = {
        str(index): index for index, state in enumerate(element.get_children("state")) if not state.get("id")
    }
    declaration.set_deterministic_table(
        [
            unnamed[state] if state in unnamed else declaration.find_state(state, results.line)
            for state in results.content.split()
        ]
    )


def _read_noisy_max(declaration: NodeDeclaration, element: Element) -> None:
    """Read a row for each state of each parent, in the order of `strengths`, and then the leak's row."""
    sizes, state_count = declaration.shape or [], declaration.column_count
    strengths = _read_child_numbers(declaration, element, "strengths") if sizes else np.empty(0)
    parameters = _read_child_numbers(declaration, element, "parameters")
    if len(strengths) != sum(sizes) or len(parameters) != (sum(sizes) + 1) * state_count:
        raise declaration.build_error(
            f"it needs {sum(sizes):,} strengths and {(sum(sizes) + 1) * state_count:,} parameters."
        )
    rows = parameters.reshape(-1, state_count)
    causes, orders = [], []
    for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
        order = strengths[start : start + size]
        if sorted(order) != list(range(size)):
            raise declaration.build_error("its strengths must list each state of each parent once.")
        causes.append(rows[start + order.argsort()].tolist())
        orders.append(order.astype(int).tolist())
    leak = rows[-1].tolist()
    is_in_state_order = all(order == sorted(order) for order in orders)
    if is_in_state_order and all(map(_is_noisy_or_cause, [*causes, [leak]])):
        declaration.noisy_or = {"probabilities": [cause[0][0] for cause in causes], "leak": leak[0]}
    else:
        declaration.noisy_max = {"probabilities": causes, "leak": leak, "strengths": orders}


def _is_noisy_or_cause(rows: list[list[float]]) -> bool:
    """Return whether one probability represents `rows`, of shape (parent states, states), without loss."""
    active, *inactive = rows
    return (
        len(active) == 2
        and 0 <= active[0] <= 1
        and math.isclose(compute_complement(active[0]), active[1], rel_tol=1e-12)
        and all(row == [0, 1] for row in inactive)
    )


def _read_weights(builder: NetworkBuilder, declaration: NodeDeclaration, element: Element) -> Float64Array:
    if not element.get_children("weights") or any(
        builder.by_name[name].kind != "utility" for name in declaration.parents
    ):
        raise declaration.build_error("utilities can be combined only as a weighted sum of other utilities.")
    weights = _read_child_numbers(declaration, element, "weights")
    if len(weights) != len(declaration.parents):
        raise declaration.build_error(
            f"it has {len(weights):,} weights, for {len(declaration.parents):,} parents."
        )
    return weights


def _distribute_weights(builder: NetworkBuilder, sum_weights: dict[str, Float64Array]) -> None:
    """Remove each weighted sum in `sum_weights`, and scale its terms instead, since utilities are additive."""
    multipliers: Counter[str] = Counter()
    for name in reversed(
        sort_topologically({declaration.name: declaration.parents for declaration in builder})
    ):
        declaration, multiplier = builder.by_name[name], multipliers.get(name, 1)
        if name in sum_weights:
            for parent, weight in zip(declaration.parents, sum_weights[name].tolist(), strict=True):
                multipliers[parent] += multiplier * weight
            del builder.by_name[name]
        elif name in multipliers and declaration.table is not None:
            with np.errstate(all="ignore"):  # Validation rejects a product that is not finite.
                declaration.table = declaration.table * multiplier


def _has_no_effect(row: list[float]) -> bool:
    return not any(row[:-1])


def supports_noisy_node(node: Node) -> bool:
    """Return whether XDSL can hold the noisy `node`: GeNIe needs a state with no effect in each parent."""
    noisy_max = node.noisy_max
    return (
        noisy_max is None
        or noisy_max.strengths is not None
        or all(any(map(_has_no_effect, rows)) for rows in noisy_max.probabilities)
    )


def _write_noisy_max(node: Node, state_counts: Mapping[str, int]) -> Iterator[str]:
    causes, leak = node.build_noisy_parameters(state_counts)
    if node.noisy_or:
        orders = [list(range(len(cause))) for cause in causes]
    elif node.noisy_max and node.noisy_max.strengths is not None:
        orders = node.noisy_max.strengths
    else:  # GeNIe expects each parent's state with no effect last.
        orders = [np.argsort(~cause[:, :-1].any(axis=1), kind="stable").tolist() for cause in causes]
    parameters = np.concatenate(
        [*(cause[order] for cause, order in zip(causes, orders, strict=True)), leak], axis=None
    )
    yield f"      <strengths>{' '.join(str(index) for order in orders for index in order)}</strengths>"
    yield f"      <parameters>{' '.join(map(format_number, parameters.tolist()))}</parameters>"


def _write_node(node: Node, state_counts: Mapping[str, int]) -> Iterator[str]:
    tag = "noisymax" if node.is_noisy else _NODE_TAGS[node.kind]
    role = f' diagtype="{node.role}" ranked="true"' if node.role else ""
    yield f'    <{tag} id="{node.name}"{role}>'
    yield from (f'      <state id="{state}" />' for state in node.states)
    if node.parents:
        yield f"      <parents>{' '.join(node.parents)}</parents>"
    if node.is_noisy:
        yield from _write_noisy_max(node, state_counts)
    elif table_tag := _TABLE_TAGS.get(node.kind):
        yield f"      <{table_tag}>{' '.join(format_table_rows(node))}</{table_tag}>"
    yield f"    </{tag}>"


def _write_display_attributes(node: Node) -> Iterator[str]:
    x, y = node.position or (0, 0)
    left, top = math.floor(x) - _HALF_WIDTH, math.floor(y) - _HALF_HEIGHT
    yield f'      <node id="{node.name}">\n        <name>{escape(node.label or node.name)}</name>'
    yield '        <interior color="e5f6f7" />\n        <outline color="000080" />'
    yield '        <font color="000000" name="Arial" size="8" />'
    yield f"        <position>{left} {top} {round(2 * x) - left} {round(2 * y) - top}</position>"
    if node.description:
        yield f"        <comment>{escape(node.description).replace('\n', '\\n')}</comment>"
    yield "      </node>"


def write_xdsl(network: Network) -> Iterator[str]:
    """Yield the lines of `network` as an XDSL file, in which parents precede their children."""
    grid_cells = (divmod(index, _GRID_COLUMN_COUNT) for index in count())

    def select_native(node: Node, label: str | None) -> dict[str, Any]:
        row, column = next(grid_cells)
        x, y = node.position or (80 + 150 * column, 45 + 100 * row)
        return {
            "label": label,
            "description": to_printable((node.description or "").replace("\\n", "\n"), "\n"),
            # The centre of a rectangle with integer corners.
            "position": (round(2 * x) / 2, round(2 * y) / 2),
        }

    nodes, metadata = apply_aliases(network, _IDENTIFIER, _IDENTIFIER, select_native)
    nodes, metadata.roles = sort_parents_first(nodes, metadata), {}
    state_counts = {node.name: len(node.states) for node in nodes}
    yield from ('<?xml version="1.0" encoding="UTF-8"?>', *metadata.format_comment("<!-- {} -->"))
    yield '<smile version="1.0" id="Network" numsamples="10000">\n  <nodes>'
    for node in nodes:
        yield from _write_node(node, state_counts)
    yield '  </nodes>\n  <extensions>\n    <genie version="1.0" app="Dubito" name="Network">'
    for node in nodes:
        yield from _write_display_attributes(node)
    yield "    </genie>\n  </extensions>\n</smile>"
