"""Building a `Network` from a file's declarations, with line numbers in every error."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import ValidationError

from schemas.bayes.network import (
    MAX_NODES,
    MAX_PARENTS,
    MAX_STATES,
    MAX_TABLE_ENTRIES,
    Kind,
    Memory,
    Network,
    Node,
)
from schemas.common.arrays import Float64Array, Int64Array
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError, format_names, quote_text, suggest_name

_DECIMAL = re.compile(r"[+-]?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?", re.ASCII)
_INFINITY = re.compile(r"[+-]?inf(?:inity)?", re.IGNORECASE)
_NODE_FIELDS = frozenset(Node.model_fields)


@dataclass
class NodeDeclaration:
    """A node as far as it has been read. The fields that `Node` also has mean the same."""

    line: int
    name: str
    kind: Kind
    states: list[str]
    parents: list[str] = field(default_factory=list)
    table: Float64Array | None = None
    role: str | None = None
    noisy_or: dict[str, Any] | None = None
    noisy_max: dict[str, Any] | None = None
    intervals: list[float | None] | None = None
    label: str | None = None
    description: str | None = None
    position: tuple[float, float] | None = None
    undirected_parents: list[str] | None = None
    shape: list[int] | None = None
    """The parents' state counts, once the parents are set."""

    def build_error(self, message: str, line: int | None = None) -> InvalidRequestError:
        """Return an error with `message` that names this node and `line`, by default the node's own."""
        return InvalidRequestError(f"Line {line or self.line}, node {quote_text(self.name)}: {message}")

    @property
    def row_count(self) -> int:
        """The number of parent configurations."""
        return math.prod(self.shape or ())

    @property
    def column_count(self) -> int:
        """The number of states; 1 for a utility."""
        return len(self.states) or 1

    @cached_property
    def _state_indices(self) -> dict[str, int]:
        return {state: index for index, state in enumerate(self.states)}

    def find_state(self, state: str, line: int) -> int:
        """Return the index of `state`, which `line` refers to."""
        try:
            return self._state_indices[state]
        except KeyError:
            message = f"it has no state {quote_text(state)}; its states are {format_names(self.states)}."
            raise self.build_error(message + suggest_name(state, self.states), line) from None

    def check_size(self, values: Float64Array) -> None:
        """Raise `InvalidRequestError` unless `values` has one number for each table entry."""
        entry_count = self.row_count * self.column_count
        if len(values) != entry_count:
            rows = f", for {self.row_count:,} combinations of {format_names(self.parents)}"
            raise self.build_error(
                f"the table has {len(values):,} numbers and needs {entry_count:,}{rows if self.parents else ''}."
            )

    def set_table(self, values: Float64Array) -> None:
        """Set the table from flat `values`, in which the node's state changes fastest, then the last parent's."""
        self.check_size(values)
        self.table = values if self.kind == "utility" else values.reshape(self.row_count, self.column_count)

    def set_deterministic_table(self, state_indices: Sequence[int] | Int64Array) -> None:
        """Set a table in which row i gives probability 1 to the state `state_indices[i]`."""
        if len(state_indices) != self.row_count:
            raise self.build_error(
                f"it has {len(state_indices):,} resulting states and needs {self.row_count:,}."
            )
        self.table = np.zeros((self.row_count, self.column_count))
        self.table[np.arange(self.row_count), state_indices] = 1


class NetworkBuilder:
    """The nodes of one file. Every size is checked here before a table of that size is allocated."""

    def __init__(self) -> None:
        self.by_name: dict[str, NodeDeclaration] = {}
        self._entry_count = 0

    def __iter__(self) -> Iterator[NodeDeclaration]:
        return iter(self.by_name.values())

    def declare_node(self, line: int, name: str, kind: Kind, states: list[str]) -> NodeDeclaration:
        """Add and return the node `name`, of `kind` and with `states`, that `line` declares."""
        declaration = NodeDeclaration(line, name, kind, states)
        if name in self.by_name:
            raise declaration.build_error(
                f"line {self.by_name[name].line} declares it too. Rename or remove one."
            )
        if not states and kind != "utility":
            raise declaration.build_error("it has no states. Only discrete and interval nodes are supported.")
        check_limit(MAX_NODES, len(self.by_name) + 1, "nodes")
        check_limit(MAX_STATES, len(states), "states in one node")
        self.by_name[name] = declaration
        return declaration

    def get_node(self, line: int, name: str) -> NodeDeclaration:
        """Return the node `name`, which `line` refers to."""
        if name not in self.by_name:
            raise InvalidRequestError(
                f"Line {line}: no node {quote_text(name)} is declared." + suggest_name(name, self.by_name)
            )
        return self.by_name[name]

    def set_parents(
        self, line: int, name: str, parents: list[str], is_noisy: bool = False
    ) -> NodeDeclaration:
        """Set the `parents` of the node `name`, whose distribution begins on `line`, and return the node.

        Table limits do not apply to a decision, or if `is_noisy`.
        """
        declaration = self.get_node(line, name)
        if declaration.shape is not None:
            raise declaration.build_error(f"line {declaration.line} gives its table too. Remove one.", line)
        has_table = declaration.kind != "decision" and not is_noisy
        check_limit(MAX_PARENTS if has_table else MAX_NODES, len(parents), "parents of one node")
        declaration.line, declaration.parents = line, parents
        declaration.shape = [self.get_node(line, parent).column_count for parent in parents]
        if has_table:
            self._entry_count += declaration.row_count * declaration.column_count
            if self._entry_count > MAX_TABLE_ENTRIES:
                quantity = f"table entries, with those of node {quote_text(name)} on line {line}"
                check_limit(MAX_TABLE_ENTRIES, self._entry_count, quantity)
        return declaration

    def build_network(self, memory: Memory) -> Network:
        """Return the network, with `memory`, validated as one sent in JSON is."""
        declarations = list(self)
        if not declarations:
            raise InvalidRequestError("The file declares no nodes.")
        nodes = []
        for declaration in declarations:
            is_noisy = declaration.noisy_or or declaration.noisy_max
            if declaration.table is None and declaration.kind != "decision" and not is_noisy:
                raise declaration.build_error("the file gives no table for it. The file may be truncated.")
            if "\ufffd" in declaration.name + "".join(declaration.states):
                raise declaration.build_error(
                    "a name is not UTF-8 text. Save the file in UTF-8, or declare its encoding, "
                    "as in Content-Type: text/plain; charset=windows-1252."
                )
            fields = vars(declaration).items()
            nodes.append({key: value for key, value in fields if value is not None and key in _NODE_FIELDS})
        try:
            return Network.model_validate({"nodes": nodes, "memory": memory})
        except ValidationError as error:
            raise _add_line_number(error, declarations) from None


def _add_line_number(error: ValidationError, declarations: list[NodeDeclaration]) -> InvalidRequestError:
    """Convert the first failure in `error` to one that names the line of its node in `declarations`."""
    failure = error.errors(include_input=False)[0]
    message = failure["msg"].removeprefix("Value error, ")
    for declaration in declarations:
        if message.startswith(prefix := f"Node {quote_text(declaration.name)}: "):
            return declaration.build_error(message.removeprefix(prefix))
    match failure["loc"]:
        case (_, int(index), str(field_name), *_):
            return declarations[index].build_error(f"in its {field_name}: {message}.")
    return InvalidRequestError(message)


def read_numbers(text: str, line: int, declaration: NodeDeclaration | None = None) -> Float64Array:
    """Parse the finite numbers in `text`, which begins on `line`. Errors name the node `declaration`."""
    if not text or text.isspace():
        return np.empty(0)
    with suppress(ValueError):
        numbers = np.fromstring(text, sep=" ")
        if np.isfinite(numbers).all():
            return numbers
    tokens = re.finditer(r"\S+", text, re.ASCII)
    token = next(token for token in tokens if not _DECIMAL.fullmatch(token[0]) or math.isinf(float(token[0])))
    line += text.count("\n", 0, token.start())
    message = f"{quote_text(token[0])} is not a finite number. Write numbers like 0.25 or 1e-6."
    raise (
        declaration.build_error(message, line)
        if declaration
        else InvalidRequestError(f"Line {line}: {message}")
    )


def read_boundaries(tokens: Sequence[str], line: int, name: str) -> list[float | None]:
    """Parse `tokens`, numbers or infinities on `line`, as the `intervals` of the node `name`."""
    is_valid = len(tokens) > 1 and all(
        _DECIMAL.fullmatch(token) or _INFINITY.fullmatch(token) for token in tokens
    )
    boundaries = np.array(tokens if is_valid else [], np.float64)
    if not is_valid or np.isinf(boundaries[1:-1]).any():
        raise InvalidRequestError(
            f"Line {line}, node {quote_text(name)}: intervals need two or more numeric boundaries, "
            "of which only the first and the last can be infinite."
        )
    return convert_boundaries(boundaries)


def convert_boundaries(boundaries: Float64Array) -> list[float | None]:
    """Convert `boundaries`, of shape (states + 1,) and possibly infinite at the ends, to a node's `intervals`."""
    # Null ends show no direction, so descending boundaries need two distinct finite values.
    if boundaries[0] > boundaries[-1] and len(set(boundaries[np.isfinite(boundaries)])) < 2:
        boundaries = np.nan_to_num(boundaries)
    return [boundary if math.isfinite(boundary) else None for boundary in boundaries.tolist()]


def read_position(text: str) -> tuple[float, float] | None:
    """Return the two coordinates in `text`, such as "(120, 45)", or None if it does not hold exactly two."""
    match _DECIMAL.findall(text):
        case [x, y]:
            return float(x), float(y)
    return None
