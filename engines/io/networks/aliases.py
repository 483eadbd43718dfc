"""Lossless round trips through formats that restrict names or lack some attributes.

A name that is invalid in the format is written as an alias, so that other programs can read the file. One comment,
which they ignore, holds the original names and every attribute that the format's syntax cannot represent.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from engines.io.networks.builder import NetworkBuilder
from engines.io.networks.memory import add_no_forgetting_arcs
from schemas.bayes.network import Memory, Network, Node, sort_topologically
from schemas.common.base import Schema
from schemas.errors import InvalidRequestError

_MARKER = "Dubito restores: "
_METADATA_COMMENT = re.compile(rf"^(?://|%|#|<!--) {_MARKER}(\{{.*\}})", re.MULTILINE)
_ATTRIBUTES = ("label", "description", "position", "intervals")

NativeSelector = Callable[[Node, str | None], Mapping[str, Any]]
"""Maps an aliased node and its one-line label to the attributes that the format's own syntax will hold."""


class FileMetadata(Schema):
    """What a file's own syntax omits. Nodes are keyed by their identifiers in the file."""

    nodes: dict[str, str] = Field(default_factory=dict, fail_fast=True)
    """The original name of each aliased node."""
    states: dict[str, str] = Field(default_factory=dict, fail_fast=True)
    """The original name of each aliased state."""
    roles: dict[str, Literal["target", "observation"]] = Field(default_factory=dict, fail_fast=True)
    """Each node's role."""
    order: list[str] = Field(default_factory=list, fail_fast=True)
    """The original node order, where the format imposes another."""
    attributes: dict[str, dict[Literal["label", "description", "position", "intervals"], Any]] = Field(
        default_factory=dict, fail_fast=True
    )
    """The attributes that differ from what the format's own syntax holds."""
    memory: Memory | None = None
    """The network's memory, if it is limited or affects the meaning."""
    parent_counts: dict[str, Annotated[int, Field(ge=0)]] = Field(default_factory=dict, fail_fast=True)
    """For each decision that gained no-forgetting arcs in the file, the number of its own parents."""
    undirected_parents: dict[str, Annotated[list[str], Field(fail_fast=True)]] = Field(
        default_factory=dict, fail_fast=True
    )
    """For each node of a learned network, the parents whose arc the data do not direct."""

    def format_comment(self, template: str) -> list[str]:
        """Return the metadata as one line in the comment `template`, or no line if it is empty."""
        content = self.model_dump(exclude_defaults=True)
        # Two hyphens would end a comment in XML.
        return [template.format(_MARKER + json.dumps(content).replace("--", r"-\u002d"))] if content else []


def to_printable(text: str | None, allowed: str = "") -> str | None:
    """Return `text` stripped, with a space for each unprintable character not in `allowed`; None if empty."""
    if text and not text.isprintable():
        text = "".join(
            character if character.isprintable() or character in allowed else " " for character in text
        )
    return (text or "").strip() or None


def _build_aliases(names: Iterable[str], valid_name: re.Pattern[str], prefix: str) -> dict[str, str]:
    """Map each of `names` that does not match `valid_name` to a unique identifier that does."""
    distinct_names = dict.fromkeys(names)
    used_names = set(distinct_names)
    aliases: dict[str, str] = {}
    for name in distinct_names:
        if valid_name.fullmatch(name):
            continue
        ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", ascii_name))[:100]
        number = len(aliases) + 1
        alias = stem if valid_name.fullmatch(stem) else f"{prefix}_{stem or number}"
        while alias in used_names or not valid_name.fullmatch(alias):
            # Netica limits identifiers to 30 characters.
            alias, number = f"{prefix}_{stem[:16]}_{number}", number + 1
        used_names.add(alias)
        aliases[name] = alias
    return aliases


def collect_undirected_parents(network: Network, identifiers: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the `undirected_parents` in `network`, by node. `identifiers` maps the names that the file changes."""
    return {
        identifiers.get(node.name, node.name): [
            identifiers.get(name, name) for name in node.undirected_parents
        ]
        for node in network.nodes
        if node.undirected_parents
    }


def apply_aliases(
    network: Network,
    node_name: re.Pattern[str],
    state_name: re.Pattern[str],
    select_native: NativeSelector = lambda node, label: {},
) -> tuple[list[Node], FileMetadata]:
    """Return the nodes of `network` as the format will hold them, and the metadata that restores the originals.

    Node and state names match the patterns `node_name` and `state_name`. The label, description, position and
    intervals are those of `select_native`, which the format's reader must return unchanged. Under perfect recall the
    no-forgetting arcs are added, since other programs assume limited memory.
    """
    node_aliases = _build_aliases((node.name for node in network.nodes), node_name, "node")
    state_aliases = _build_aliases(
        (state for node in network.nodes for state in node.states), state_name, "state"
    )
    decision_count = sum(node.kind == "decision" for node in network.nodes)
    metadata = FileMetadata(
        nodes={alias: name for name, alias in node_aliases.items()},
        states={alias: name for name, alias in state_aliases.items()},
        memory=network.memory if network.memory == "limited" or decision_count > 1 else None,
        undirected_parents=collect_undirected_parents(network, node_aliases),
    )
    nodes = []
    for original, explicit in zip(network.nodes, add_no_forgetting_arcs(network).nodes, strict=True):
        node = original.model_copy(
            update={
                "name": node_aliases.get(original.name, original.name),
                "states": [state_aliases.get(state, state) for state in original.states],
                "parents": [node_aliases.get(parent, parent) for parent in explicit.parents],
            }
        )
        label = to_printable(original.label or metadata.nodes.get(node.name))
        native = dict.fromkeys(_ATTRIBUTES) | dict(select_native(node, label))
        nodes.append(node.model_copy(update=native))
        if native["label"] in (node.name, original.name):
            native["label"] = None
        differences: dict[Any, Any] = {
            key: getattr(original, key) for key in _ATTRIBUTES if getattr(original, key) != native[key]
        }
        if differences:
            metadata.attributes[node.name] = differences
        if len(node.parents) > len(original.parents):
            metadata.parent_counts[node.name] = len(original.parents)
        if node.role:
            metadata.roles[node.name] = node.role
    return nodes, metadata


def sort_parents_first(nodes: list[Node], metadata: FileMetadata) -> list[Node]:
    """Return `nodes` in topological order, and record their original order in `metadata` if it differs."""
    by_name = {node.name: node for node in nodes}
    order = sort_topologically({node.name: node.parents for node in nodes})
    metadata.order = [] if order == list(by_name) else list(by_name)
    return [by_name[name] for name in order]


def remove_metadata(text: str) -> str:
    """Return the file content `text` without its metadata comment."""
    return _METADATA_COMMENT.sub("", text) if _MARKER in text else text


def read_metadata(text: str) -> FileMetadata:
    """Return the metadata in the file content `text`; it is empty if there is no metadata comment."""
    match = _METADATA_COMMENT.search(text) if _MARKER in text else None
    if not match:
        return FileMetadata()
    try:
        return FileMetadata.model_validate_json(match[1])
    except ValidationError:
        line = text.count("\n", 0, match.start()) + 1
        raise InvalidRequestError(f"Line {line}: the metadata comment is malformed. Remove it.") from None


def apply_metadata(builder: NetworkBuilder, metadata: FileMetadata, memory: Memory) -> None:
    """Restore in `builder` the order, names and attributes that `metadata` records, for a network with `memory`."""
    by_name = builder.by_name
    builder.by_name = {name: by_name[name] for name in metadata.order if name in by_name} | by_name
    for declaration in builder:
        identifier = declaration.name
        declaration.name = metadata.nodes.get(identifier, identifier)
        declaration.role = metadata.roles.get(identifier, declaration.role)
        declaration.states = [metadata.states.get(state, state) for state in declaration.states]
        if memory == "perfect" and declaration.kind == "decision":
            declaration.parents = declaration.parents[: metadata.parent_counts.get(identifier)]
        # An arc may have been removed from the file since the comment was written.
        declaration.undirected_parents = [
            metadata.nodes.get(parent, parent)
            for parent in metadata.undirected_parents.get(identifier, ())
            if parent in declaration.parents
        ] or None
        declaration.parents = [metadata.nodes.get(parent, parent) for parent in declaration.parents]
        # Editors fill an unset label with the node's name.
        if declaration.label in ("", identifier, declaration.name):
            declaration.label = None
        for key, value in metadata.attributes.get(identifier, {}).items():
            setattr(declaration, key, value)
