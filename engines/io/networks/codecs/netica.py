"""Netica's DNET-1 text format (`.dne`): discrete and discretized nature nodes, decisions and utilities."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from engines.io.networks.aliases import apply_aliases, sort_parents_first, to_printable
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
from schemas.bayes.intervals import (
    OUT_OF_RANGE,
    find_interval_indices,
    format_interval_names,
    format_number,
    to_boundary_array,
)
from schemas.bayes.network import MAX_NODES, MAX_STATES, Kind, Network, Node
from schemas.common.base import check_limit
from schemas.errors import InvalidRequestError, quote_text

_COMMENTS = re.compile(rf'("{STRING_CONTENT}"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_NETWORK = re.compile(r"bnet\s++\w++\s*+\{")
_NODE = re.compile(r"node\s++(\w++)\s*+\{")
_FIELD = re.compile(rf'(\w++)\s*+=((?:"{STRING_CONTENT}"|[^"{{}};=]++)*+);', re.DOTALL)
# A named block, such as `visual V1 {`, or one that is a field's value, such as `font = font {`.
_BLOCK = re.compile(r"(?!node\b|define\b)(\w++)\s*+(?:=\s*+)?(?:\w++\s*+)?\{")
_BLOCK_END = re.compile(r"\}\s*+;?")
_LIST_ITEM = re.compile(rf'\s*+(?:"({STRING_CONTENT})"|([^\s,"]*+))\s*+(?:,|\Z)', re.DOTALL)
# A backslash before a line break continues a string. The indentation is dropped, up to an optional `\|`.
_ESCAPE = re.compile(r"\\(\n[ \t]*+(?:\\\|)?|.)", re.DOTALL)
_ESCAPED_CHARACTERS = {"n": "\n", "t": "\t", "r": "\r", '"': '"', "\\": "\\"}
_STATE_INDEX = re.compile(r"#(\d{1,9})", re.ASCII)
_BRACKETS = str.maketrans("(),", "   ")
_IDENTIFIER = re.compile(r"[A-Za-z]\w{0,29}", re.ASCII)

_KEYWORDS: dict[Kind, str] = {"chance": "NATURE", "decision": "DECISION", "utility": "UTILITY"}
_KINDS = {keyword: kind for kind, keyword in _KEYWORDS.items()}


class _NodeBlock(NamedTuple):
    """A node's statement, with the line and the text of each field. A nested field is keyed `block.field`."""

    line: int
    name: str
    fields: dict[str, tuple[int, str]]

    def get_text(self, key: str) -> str:
        return self.fields.get(key, (0, ""))[1].strip()

    def read_string(self, key: str) -> str | None:
        return _unescape_string(self.get_text(key).removeprefix('"').removesuffix('"')).strip() or None

    def read_list(self, key: str) -> list[str]:
        """Return the items of the list `key`. An omitted item keeps its position, as an empty string."""
        text, position, items = self.get_text(key).removeprefix("(").removesuffix(")").strip(), 0, []
        while position < len(text):
            item = _LIST_ITEM.match(text, position)
            if not item:
                raise self.build_error(f"the items of {key} must be separated by commas.", key)
            items.append(_unescape_string(item[1] or item[2] or ""))
            position = item.end()
            check_limit(MAX_NODES, len(items), "items in one list")
        return items

    def build_error(self, message: str, key: str) -> InvalidRequestError:
        line = self.fields[key][0] if key in self.fields else self.line
        return InvalidRequestError(f"Line {line}, node {quote_text(self.name)}: {message}")


def _unescape_string(text: str) -> str:
    return _ESCAPE.sub(
        lambda match: "" if match[1][0] == "\n" else _ESCAPED_CHARACTERS.get(match[1], match[0]), text
    )


def read_dne(body: bytes) -> NetworkBuilder:
    """Read the DNET-1 file `body`. Constant nodes, which hold titles and equation parameters, are skipped."""
    scanner = Scanner(decode_text(body, "replace"), _COMMENTS)
    scanner.expect_match(_NETWORK, "a bnet block")
    blocks = []
    while not scanner.consume_match(_BLOCK_END):
        line = scanner.line
        if heading := scanner.consume_match(_NODE):
            blocks.append(_NodeBlock(line, heading[1], _read_fields(scanner)))
            check_limit(MAX_NODES, len(blocks), "nodes")
        elif not scanner.consume_match(_FIELD):
            scanner.expect_match(_BLOCK, 'a node, a field, or the "}" that ends the network')
            _read_fields(scanner)
    if not scanner.is_at_end:
        raise InvalidRequestError(
            f"Line {scanner.line}: the file continues after its network; only one can be read."
        )
    constants = {block.name for block in blocks if block.get_text("kind") == "CONSTANT"}
    blocks = [block for block in blocks if block.get_text("kind") != "CONSTANT"]
    builder = NetworkBuilder()
    for block in blocks:
        _declare_node(builder, block)
    for block in blocks:
        parents = block.read_list("parents")
        if constants.intersection(parents):
            raise block.build_error(
                "a parent is a constant node. Change it in Netica to a nature node.", "parents"
            )
        declaration = builder.set_parents(block.line, block.name, parents)
        if declaration.kind != "decision":
            _read_table(declaration, block)
    return builder


def _read_fields(scanner: Scanner) -> dict[str, tuple[int, str]]:
    """Consume the rest of a block, and return its fields and those of the blocks directly inside it."""
    fields: dict[str, tuple[int, str]] = {}
    path = [""]
    while path:
        line = scanner.line
        if field := scanner.consume_match(_FIELD):
            key = path[-1] + field[1]
            if len(path) == 1 and key in fields:
                raise InvalidRequestError(f"Line {line}: the block gives {key} twice. Remove one.")
            if len(path) <= 2:
                fields.setdefault(key, (line, field[2]))
        elif scanner.consume_match(_BLOCK_END):
            path.pop()
        else:
            path.append(scanner.expect_match(_BLOCK, 'a field, as in name = value; or a "}"')[1] + ".")
    return fields


def _declare_node(builder: NetworkBuilder, block: _NodeBlock) -> None:
    keyword = block.get_text("kind") or "NATURE"
    if keyword not in _KINDS:
        raise block.build_error(f"nodes of kind {quote_text(keyword)} are not supported.", "kind")
    if re.search(r"[1-9]", block.get_text("delays")):
        raise block.build_error(
            "it has time-delayed links. Expand the network over time in Netica.", "delays"
        )
    kind, levels, intervals = _KINDS[keyword], block.read_list("levels"), None
    if kind != "utility" and levels and block.get_text("discrete") == "FALSE":
        intervals = read_boundaries(levels, block.fields["levels"][0], block.name)
    states = (
        []
        if kind == "utility"
        else _read_states(block, format_interval_names(intervals) if intervals else levels)
    )
    declaration = builder.declare_node(block.line, block.name, kind, states)
    declaration.intervals = intervals
    declaration.label, declaration.description = block.read_string("title"), block.read_string("comment")
    declaration.position = read_position(block.get_text("visual.center"))


def _read_states(block: _NodeBlock, level_names: list[str]) -> list[str]:
    """Name the states by their identifiers, else by their titles, else by `level_names`, else by index."""
    if states := block.read_list("states"):
        return states
    titles, declared_count = block.read_list("statetitles"), block.get_text("numstates")
    state_count = int(declared_count) if re.fullmatch(r"[0-9]{1,9}", declared_count) else len(titles)
    check_limit(MAX_STATES, state_count, "states in one node")
    index_names = [f"s{index}" for index in range(len(level_names) or state_count)]
    for names in (titles, level_names):
        if len(set(names) - {""}) == len(names) == len(index_names):
            return names
    return index_names


def _read_table(declaration: NodeDeclaration, block: _NodeBlock) -> None:
    key = "probs" if "probs" in block.fields else "functable"
    if key not in block.fields:
        if declaration.parents or declaration.kind == "utility" or "equation" in block.fields:
            hint = "Use Table > Equation to Table" if "equation" in block.fields else "Enter one"
            raise declaration.build_error(f"it has no table. {hint} in Netica, and save the file.")
        # An input that is always observed needs no prior, and Netica takes it to be uniform.
        declaration.set_table(np.full(declaration.column_count, 1 / declaration.column_count))
        return
    line, text = block.fields[key]
    text = text.translate(_BRACKETS)
    if undefined := re.search(r"@undef|\*", text):
        line += text.count("\n", 0, undefined.start())
        raise declaration.build_error("its table has undefined entries. Complete it in Netica.", line)
    if key == "probs" and "#" not in text:
        declaration.set_table(read_numbers(text.replace("@imposs", "0"), line, declaration))
    elif declaration.kind == "utility":
        declaration.set_table(read_numbers(text, line, declaration))
    else:  # Netica also writes state indices under `probs`, for a node that is certain to be in one state.
        tokens = text.split()
        indices = {token: _find_resulting_state(declaration, token, line) for token in dict.fromkeys(tokens)}
        declaration.set_deterministic_table([indices[token] for token in tokens])


def _find_resulting_state(declaration: NodeDeclaration, token: str, line: int) -> int:
    """Return the state that `token` in a function table means: a name, `#index`, or a number in an interval."""
    if (index := _STATE_INDEX.fullmatch(token)) and int(index[1]) < len(declaration.states):
        return int(index[1])
    if (
        declaration.intervals
        and len(declaration.intervals) == len(declaration.states) + 1
        and token[0] in "+-.0123456789"
    ):
        interval = int(
            find_interval_indices(declaration.intervals, read_numbers(token, line, declaration))[0]
        )
        if interval == OUT_OF_RANGE:
            raise declaration.build_error(
                f"its function table holds {token}, which is outside its levels.", line
            )
        return interval
    return declaration.find_state(token, line)


def _quote_string(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _select_native(node: Node, label: str | None) -> dict[str, Any]:
    return {
        "label": label,
        "description": to_printable(node.description, "\n"),
        "position": node.position and (round(node.position[0]), round(node.position[1])),
        "intervals": node.intervals,
    }


def _write_node(node: Node, original_states: dict[str, str]) -> Iterator[str]:
    is_discrete = node.kind != "utility" and not node.intervals
    yield f"node {node.name} {{\n\tkind = {_KEYWORDS[node.kind]};\n\tdiscrete = {str(is_discrete).upper()};"
    if node.kind != "decision":
        yield f"\tchance = {'CHANCE' if node.kind == 'chance' else 'DETERMIN'};"
    if node.states:
        yield f"\tstates = ({', '.join(node.states)});"
    if any(state in original_states for state in node.states):
        titles = [to_printable(original_states.get(state, state)) or state for state in node.states]
        yield f"\tstatetitles = ({', '.join(map(_quote_string, titles))});"
    if node.intervals:
        levels = ", ".join(map(format_number, to_boundary_array(node.intervals).tolist()))
        yield f"\tlevels = ({levels.replace('inf', 'INFINITY')});"
    yield f"\tparents = ({', '.join(node.parents)});"
    if node.kind != "decision":
        key = "probs" if node.kind == "chance" else "functable"
        yield f"\t{key} =\n\t\t({',\n\t\t '.join(format_table_rows(node, ', '))});"
    for key, text in (("title", node.label), ("comment", node.description)):
        if text:
            yield f"\t{key} = {_quote_string(text)};"
    if node.position:
        yield f"\tvisual V1 {{\n\t\tcenter = ({node.position[0]}, {node.position[1]});\n\t\t}};"
    yield "\t};\n"


def write_dne(network: Network) -> Iterator[str]:
    """Yield the lines of `network` as a DNET-1 file, in which parents precede their children."""
    nodes, metadata = apply_aliases(network, _IDENTIFIER, _IDENTIFIER, _select_native)
    nodes = sort_parents_first(nodes, metadata)
    yield from ("// ~->[DNET-1]->~", *metadata.format_comment("// {}"), "\nbnet Network {")
    if any(node.position for node in nodes):
        yield "visual V1 {\n\tdefdispform = BELIEFBARS;\n\tnodelabeling = TITLE;\n\t};\n"
    for node in nodes:
        yield from _write_node(node, metadata.states)
    yield "};"
