"""Bayesian networks and influence diagrams, and the evidence in requests on them."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    Discriminator,
    Field,
    GetPydanticSchema,
    StringConstraints,
    Tag,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from schemas.bayes.intervals import check_intervals, format_interval_names
from schemas.bayes.noisy import NoisyMax, NoisyOr, NoisyParameters
from schemas.common.arrays import Float64Array
from schemas.common.base import Integer, Number, Schema, check_limit, limit_size
from schemas.common.probabilities import check_rows, compute_divisors
from schemas.common.unions import TaggedUnion
from schemas.errors import InvalidRequestError, format_names, quote_text, suggest_name

# The largest published networks have about 2,000 nodes and a million table entries.
MAX_NODES = 100_000
MAX_TABLE_ENTRIES = 20_000_000
# A state fits in 16 bits.
MAX_STATES = 65_535
# With more parents of at least two states, the table would exceed `MAX_TABLE_ENTRIES`.
MAX_PARENTS = 30
# Names are repeated in every row of a response.
MAX_NAME_LENGTH = 1_000
# So that no sum of utilities, or of their squares, overflows.
MAX_UTILITY = 1e100
# Each arc into a noisy node compiles to an auxiliary node. QMR-DT, the largest published model, has about 40,000.
MAX_NOISY_ARCS = 200_000
MAX_DESCRIPTION_LENGTH = 100_000
MAX_COORDINATE = 1e9


Name = Annotated[str, StringConstraints(min_length=1, max_length=MAX_NAME_LENGTH)]
Names = Annotated[list[Name], Field(fail_fast=True), limit_size(MAX_NODES, "names")]
States = Annotated[list[Name], Field(fail_fast=True), limit_size(MAX_STATES, "states in one node")]
Kind = Literal["chance", "decision", "utility"]
Memory = Literal["perfect", "limited"]
Version = Annotated[Integer, Field(ge=1)]
Label = Annotated[str, StringConstraints(max_length=MAX_NAME_LENGTH)]
Description = Annotated[str, StringConstraints(max_length=MAX_DESCRIPTION_LENGTH)]
Coordinate = Annotated[Number, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
Position = tuple[Coordinate, Coordinate]
Boundaries = Annotated[
    list[Number | None],
    Field(min_length=2, fail_fast=True),
    limit_size(MAX_STATES + 1, "interval boundaries"),
]


class TableSource(ABC):
    """A validation context that holds parsed tables, which the JSON text replaces by placeholders."""

    @abstractmethod
    def read_table(self, values: list[Any]) -> Float64Array | None:
        """If `values` is a placeholder, return its table; otherwise None."""


def _to_table(rows: Any, info: core_schema.ValidationInfo) -> Float64Array:
    if isinstance(rows, np.ndarray) and rows.ndim in (1, 2) and np.isfinite(rows).all():
        return np.ascontiguousarray(rows, dtype=np.float64)
    if isinstance(rows, list):
        if isinstance(info.context, TableSource) and (table := info.context.read_table(rows)) is not None:
            return table
        try:
            return np.array(rows, dtype=np.float64)
        except ValueError:
            row = next(index for index, row in enumerate(rows) if len(row) != len(rows[0]))
            message = (
                f"row {row} has {len(rows[row])} entries and row 0 has {len(rows[0])}; they must be equal"
            )
    else:
        message = "a table is a list of finite numbers, or a list of such rows"
    raise InvalidRequestError(f"Node {quote_text((info.data or {}).get('name', ''))}: {message}.")


def _build_table_schema(*_: Any) -> CoreSchema:
    row = core_schema.list_schema(core_schema.float_schema(strict=True, allow_inf_nan=False), fail_fast=True)
    rows = core_schema.list_schema(row, fail_fast=True)
    # Any other value becomes None, so that `_to_table` can reject it with its node's name.
    fallback = core_schema.no_info_plain_validator_function(lambda _: None)
    return core_schema.with_info_after_validator_function(
        _to_table,
        core_schema.json_or_python_schema(
            json_schema=core_schema.union_schema([rows, row, fallback], mode="left_to_right"),
            python_schema=core_schema.union_schema(
                [core_schema.is_instance_schema(np.ndarray), rows, row, fallback], mode="left_to_right"
            ),
        ),
        serialization=core_schema.plain_serializer_function_ser_schema(np.ndarray.tolist, when_used="json"),
    )


_ROW = {"type": "array", "items": {"type": "number"}}
Table = Annotated[
    Float64Array,
    GetPydanticSchema(_build_table_schema),
    WithJsonSchema({"anyOf": [_ROW, {**_ROW, "items": _ROW}]}),
]
"""A row or a list of rows, held as an array. Declare it after the node's `name`, which its errors quote."""

Parents = Sequence[tuple[str, Sequence[str]]]
"""The name and the states of each parent, in the order of a table's rows."""


def check_distinct(names: Sequence[str], error_prefix: str, noun: str) -> None:
    """Raise `InvalidRequestError` if `names` has a duplicate. The message has `error_prefix`, and calls it a `noun`."""
    if len(set(names)) < len(names):
        name = next(name for name, count in Counter(names).items() if count > 1)
        raise InvalidRequestError(
            f"{error_prefix}: the {noun} {quote_text(name)} is given twice; each must be different."
        )


def _describe_row(row: int, parents: Parents) -> str:
    assignments = []
    for name, states in reversed(parents):
        row, state = divmod(row, len(states))
        assignments.append(f"{quote_text(name)[1:-1]}={quote_text(states[state])[1:-1]}")
    return f"the row for {', '.join(reversed(assignments))}" if assignments else "its row"


def _reshape_table(
    error_prefix: str, table: Float64Array, states: Sequence[str], parents: Parents
) -> Float64Array:
    check_limit(MAX_PARENTS, len(parents), "parents of one node")
    shape = (math.prod([len(states) for _, states in parents]), len(states))
    if table.shape != shape and (shape[0] > 1 or table.shape != shape[1:]):
        expected = f"{shape[0]:,} rows, one for each combination of {format_names(name for name, _ in parents)}, each"
        actual = (
            f"{len(table):,} × {table.shape[1]:,}" if table.ndim == 2 else f"one flat list of {len(table):,}"
        )
        raise InvalidRequestError(
            f"{error_prefix}: the table is {actual}; it needs {expected if parents else 'one row,'} "
            f"with a number for each of the {shape[1]:,} states."
        )
    return table.reshape(shape)


def _normalize_tables(
    tables: Sequence[Float64Array], describe_table_row: Callable[[int, int], str]
) -> list[Float64Array]:
    """Check and rescale the rows of all `tables` in one pass. `describe_table_row(table, row)` names a row in
    errors.
    """
    row_counts, column_counts = np.array([table.shape for table in tables]).T
    entries, lengths = np.concatenate(tables, axis=None), np.repeat(column_counts, row_counts)
    starts, first_rows = np.cumsum(lengths) - lengths, np.cumsum(row_counts) - row_counts
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.add.reduceat(entries, starts)

    def describe_row(row: int) -> str:
        table = int(np.searchsorted(first_rows, row, side="right")) - 1
        return describe_table_row(table, row - int(first_rows[table]))

    check_rows(sums, np.minimum.reduceat(entries, starts), describe_row)
    entries /= np.repeat(compute_divisors(sums, lengths), lengths)
    table_starts = starts[first_rows].tolist()
    return [
        entries[table_start : table_start + table.size].reshape(table.shape)
        for table_start, table in zip(table_starts, tables, strict=True)
    ]


def validate_conditional_table(
    error_prefix: str, table: Float64Array, states: Sequence[str], parents: Parents
) -> Float64Array:
    """Return `table` normalized, of shape (rows, states), for `states` and `parents`. Errors begin with
    `error_prefix`.
    """
    rows = _reshape_table(error_prefix, table, states, parents)
    return _normalize_tables([rows], lambda _, row: f"{error_prefix}: {_describe_row(row, parents)}")[0]


def _build_cycle_error(path: Sequence[object], start: object) -> InvalidRequestError:
    cycle = format_names([start, *reversed(path[path.index(start) :])]).replace('", ', '" → ')
    return InvalidRequestError(f"The arcs form a cycle: {cycle}. Remove or reverse one of them.")


def sort_topologically[N: (str, int)](parents: Mapping[N, Sequence[N]]) -> list[N]:
    """Return the keys of `parents` in a stable topological order. Rejects an unknown parent, and a cycle."""
    sorted_names: dict[N, None] = {}
    for start in parents:
        if start in sorted_names:
            continue
        path: dict[N, Iterator[N]] = {start: iter(parents[start])}
        while path:
            name = next(reversed(path))
            for parent in path[name]:
                if parent in sorted_names:
                    continue
                if parent not in parents:
                    raise InvalidRequestError(
                        f"Node {quote_text(name)}: its parent {quote_text(parent)} is not a node of the network."
                        + suggest_name(parent, parents)
                    )
                if parent in path:
                    raise _build_cycle_error(list(path), parent)
                path[parent] = iter(parents[parent])
                break
            else:
                sorted_names[path.popitem()[0]] = None
    return list(sorted_names)


class NodeFields(Schema):
    """The fields of a node, each validated on its own."""

    name: Name
    """Any text, unique in the network."""
    kind: Kind = "chance"
    """A chance node has states and a table, a decision has states alone, and a utility a table alone."""
    states: States = Field(default_factory=list)
    """The values that the variable takes, or a decision's actions."""
    parents: Names = Field(default_factory=list)
    """The nodes that it depends on; for a decision, those observed before it is made."""
    table: Table | None = None
    """A row (for a utility, a number) for each combination of parent states, the last changing fastest."""
    role: Literal["target", "observation"] | None = None
    """In a diagnosis model, `target` marks a fault and `observation` a test."""
    noisy_or: NoisyOr | None = None
    """In place of `table`: each active parent activates the node independently. Any number of parents."""
    noisy_max: NoisyMax | None = None
    """In place of `table`: each parent has an independent effect, and the strongest one is the node's state."""
    intervals: Boundaries | None = None
    """The boundaries of the states, one more than there are states; null at an end is unbounded. An interval
    includes its lower boundary. The node then takes a number as evidence, and `states` is optional."""
    label: Label | None = None
    """The display name, used in plots and by other programs."""
    description: Description | None = None
    """Free text."""
    position: Position | None = None
    """The node's centre in an editor, as `[x, y]` with y increasing downwards."""
    counts: Table | None = None
    """Of a learned node, shaped as `table`: the training rows in each cell, without the prior."""
    effective_sample_sizes: Table | None = None
    """Of a node learned with missing values: for each row of `counts`, the equivalent number of complete rows."""
    prior_strength: Annotated[Number, Field(ge=0)] | None = None
    """Of a learned node: the equivalent sample size of the Dirichlet prior that its table was fitted with."""
    undirected_parents: Names | None = None
    """Of a learned node: the parents whose arc the data do not direct. An intervention whose effect depends on such
    a direction is rejected."""


class Node(NodeFields):
    """A chance variable, a decision or a utility."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        """Check that the fields suit the node's kind, and name the states of an interval node that has none."""
        if self.intervals and self.kind != "utility":
            check_intervals(self.intervals, len(self.states) or len(self.intervals) - 1, self.error_prefix)
            self.states = self.states or format_interval_names(self.intervals)
        if violation := self._find_kind_violation():
            raise InvalidRequestError(f"{self.error_prefix}: a {self.kind} node {violation}.")
        if len(set(self.states)) < len(self.states) or len(set(self.parents)) < len(self.parents):
            check_distinct(self.states, self.error_prefix, "state")
            check_distinct(self.parents, self.error_prefix, "parent")
        if self.undirected_parents and (unknown := sorted(set(self.undirected_parents) - set(self.parents))):
            raise InvalidRequestError(
                f"{self.error_prefix}: undirected_parents has {format_names(unknown)}, which parents does not."
            )
        return self

    def _find_kind_violation(self) -> str | None:
        if bool(self.states) == (self.kind == "utility"):
            return "has no states; omit them" if self.states else "needs a list of states"
        if self.kind == "chance":
            distribution_count = (self.table is not None) + bool(self.noisy_or) + bool(self.noisy_max)
            if distribution_count != 1:
                return (
                    f"{'takes only one of' if distribution_count else 'needs a'} table, noisy_or or noisy_max"
                )
            if self.counts is not None and self.table is None:
                return "can have counts only with a table"
            if self.counts is None and (
                self.effective_sample_sizes is not None or self.prior_strength is not None
            ):
                return "can have effective_sample_sizes and prior_strength only with counts"
            return None
        excluded = ("role", "noisy_or", "noisy_max", "counts", "effective_sample_sizes", "prior_strength")
        for field in (*excluded, "undirected_parents", "table" if self.kind == "decision" else "intervals"):
            if getattr(self, field) is not None:
                return f"has no {field}; omit it"
        return "needs a table" if self.kind == "utility" and self.table is None else None

    @property
    def is_noisy(self) -> bool:
        """Whether the distribution is a noisy-OR or a noisy-MAX."""
        return self.noisy_or is not None or self.noisy_max is not None

    def build_noisy_parameters(self, state_counts: Mapping[str, int]) -> NoisyParameters:
        """Return the parameters of this noisy node, given the `state_counts` of its parents by name."""
        if self.noisy_or:
            return self.noisy_or.build_parameters([state_counts[parent] for parent in self.parents])
        assert self.noisy_max, "the node has a table"
        return self.noisy_max.build_parameters(len(self.states))

    @property
    def error_prefix(self) -> str:
        """The start of an error message about this node."""
        return f"Node {quote_text(self.name)}"


def _get_parent_states(node: Node, states: Mapping[str, Sequence[str]]) -> Parents:
    for name in node.parents:
        if not states[name]:
            raise InvalidRequestError(
                f"{node.error_prefix}: its parent {quote_text(name)} is a utility, which can have no children."
            )
    return [(name, states[name]) for name in node.parents]


def _reshape_node_table(node: Node, table: Float64Array, states: Mapping[str, Sequence[str]]) -> Float64Array:
    """Like `_reshape_table`, but builds the parts of an error message only if `table` needs reshaping."""
    if len(node.parents) <= MAX_PARENTS:
        row_count = math.prod([len(states[name]) for name in node.parents])
        if row_count and table.shape == (row_count, len(node.states)):
            return table
    return _reshape_table(node.error_prefix, table, node.states, _get_parent_states(node, states))


def _validate_utilities(error_prefix: str, table: Float64Array, parents: Parents) -> Float64Array:
    check_limit(MAX_PARENTS, len(parents), "parents of one node")
    expected = math.prod(len(states) for _, states in parents)
    if table.shape not in ((expected,), (expected, 1)):
        raise InvalidRequestError(
            f"{error_prefix}: the table has {table.size:,} numbers{' in rows' if table.ndim == 2 else ''}; a utility "
            f"needs one flat list of {expected:,}, a number for each combination of its parents' states."
        )
    if np.abs(table).max() > MAX_UTILITY:
        raise InvalidRequestError(f"{error_prefix}: a utility is beyond ±{MAX_UTILITY:g}; use a larger unit.")
    return table.ravel()


def _validate_noisy_node(node: Node, parents: Parents) -> int:
    """Check and normalize the parameters of the noisy `node`. Return the table entries that it compiles to."""
    sizes = [(name, len(states)) for name, states in parents]
    if node.noisy_or:
        node.noisy_or.check_shape(len(node.states), sizes, node.error_prefix)
    if node.noisy_max:
        node.noisy_max.check_shape(len(node.states), sizes, node.error_prefix)
        node.noisy_max.normalize_rows(node.parents, node.error_prefix)
    return len(node.states) ** 2 * sum(size for _, size in sizes) + len(node.states)


def _validate_counts(node: Node, counts: Float64Array, table: Float64Array) -> None:
    """Check the `counts` and the effective sample sizes of `node` against its `table`, of shape (rows, states)."""
    if np.atleast_2d(counts).shape != table.shape or counts.min() < 0:
        raise InvalidRequestError(
            f"{node.error_prefix}: counts must have the shape of table, and no negative number."
        )
    node.counts = counts if node.parents else counts.ravel()
    sizes = node.effective_sample_sizes
    if sizes is not None and (sizes.shape != (len(table),) or sizes.min() < 0):
        raise InvalidRequestError(
            f"{node.error_prefix}: effective_sample_sizes must be {len(table):,} non-negative numbers, "
            "one for each row."
        )


class Network(Schema):
    """A Bayesian network, or with decisions and utilities an influence diagram."""

    nodes: Annotated[list[Node], Field(min_length=1, fail_fast=True), limit_size(MAX_NODES, "nodes")]
    """In any order."""
    memory: Memory = "perfect"
    """What a decision knows: its parents and all that earlier decisions knew (`perfect`), or its parents alone."""

    @model_validator(mode="after")
    def _validate_graph(self) -> Self:
        """Validate the arcs and tables. A utility's or a root's table ends up flat, and any other two-dimensional."""
        check_distinct([node.name for node in self.nodes], "The network", "node")
        entries = sum([node.table.size for node in self.nodes if node.table is not None])
        check_limit(MAX_TABLE_ENTRIES, entries, "table entries in the network")
        sort_topologically({node.name: node.parents for node in self.nodes})
        states = {node.name: node.states for node in self.nodes}
        check_limit(
            MAX_NOISY_ARCS,
            sum([len(node.parents) for node in self.nodes if node.is_noisy]),
            "arcs into noisy nodes",
        )
        chance_nodes, tables = [], []
        for node in self.nodes:
            if node.table is not None and node.kind == "chance":
                chance_nodes.append(node)
                tables.append(_reshape_node_table(node, node.table, states))
                if node.counts is not None:
                    _validate_counts(node, node.counts, tables[-1])
                continue
            parents = _get_parent_states(node, states)
            if node.table is not None:
                node.table = _validate_utilities(node.error_prefix, node.table, parents)
            elif node.is_noisy:
                entries += _validate_noisy_node(node, parents)
                check_limit(MAX_TABLE_ENTRIES, entries, "table entries in the network")

        def describe_table_row(table: int, row: int) -> str:
            node = chance_nodes[table]
            return f"{node.error_prefix}: {_describe_row(row, _get_parent_states(node, states))}"

        for node, rows in zip(
            chance_nodes, _normalize_tables(tables, describe_table_row) if tables else [], strict=True
        ):
            # An assignment through pydantic takes several times as long.
            vars(node)["table"] = rows if node.parents else rows[0]
        return self


NodeEvidence = Annotated[
    Annotated[str, Tag("state")]
    | Annotated[dict[str, Annotated[Number, Field(ge=0)]], Tag("likelihoods")]
    | Annotated[Number, Tag("value")],
    Discriminator(
        lambda value: {str: "state", dict: "likelihoods", int: "value", float: "value"}.get(type(value)),
        custom_error_type="finding",
        custom_error_message=(
            "Evidence is the name of a state, in quotes; a likelihood for each state; or a number, for an interval node"
        ),
    ),
]
Evidence = Annotated[dict[str, NodeEvidence], Field(fail_fast=True)]
Interventions = Annotated[dict[str, str | Number], Field(fail_fast=True)]

NetworkOrName = Annotated[
    Annotated[str, Tag("name")] | Annotated[Network, Tag("inline")],
    TaggedUnion(lambda network: "name" if isinstance(network, str) else "inline"),
]


class NetworkSelection(Schema):
    """The base of every request on a network."""

    network: NetworkOrName
    """A network, or the name of a stored one."""
    version: Version | None = None
    """The version of the stored network; by default the current one."""

    @model_validator(mode="after")
    def _check_version(self) -> Self:
        if self.version is not None and isinstance(self.network, Network):
            raise InvalidRequestError(
                "version applies only to a stored network. Omit it, or send a name as network."
            )
        return self


class NetworkRequest(NetworkSelection):
    """The base of every request on a network under evidence."""

    evidence: Evidence = Field(default_factory=dict)
    """For each observed node its state, the likelihood of each of its states, or a number if it has `intervals`."""


class NetworkResult(Schema):
    """The base of every result that is computed from a network."""

    version: int | None = None
    """The version of the stored network that was used; null for an inline network."""
