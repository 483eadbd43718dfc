"""Reading and writing a network in any supported file format."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from engines.io.networks.aliases import apply_metadata, read_metadata, remove_metadata
from engines.io.networks.builder import NetworkBuilder
from engines.io.networks.codecs.bif import read_bif, write_bif
from engines.io.networks.codecs.hugin import read_net, write_net
from engines.io.networks.codecs.netica import read_dne, write_dne
from engines.io.networks.codecs.uai import read_uai, write_uai
from engines.io.networks.codecs.xdsl import read_xdsl, supports_noisy_node, write_xdsl
from engines.io.networks.codecs.xmlbif import read_xmlbif, write_xmlbif
from engines.io.networks.memory import check_memory_unambiguous
from engines.io.networks.noisy_max import expand_noisy_nodes
from engines.io.networks.table_order import TableOrder
from engines.io.text import decode_text
from schemas.bayes.network import Network
from schemas.bayes.stored_networks import NetworkFormat, NetworkUploadOptions
from schemas.errors import InvalidRequestError


class FileFormat(NamedTuple):
    """A file format for networks."""

    read: Callable[..., NetworkBuilder]
    """Takes the file's bytes and, for UAI and XDSL, optionally a `TableOrder`."""
    write: Callable[[Network], Iterator[str]]
    media_type: str
    supports_decisions: bool
    signature: str
    """A pattern that occurs near the start of such a file, before the signature of any other format."""


FORMATS: dict[NetworkFormat, FileFormat] = {
    "xmlbif": FileFormat(read_xmlbif, write_xmlbif, "application/xml", True, r"<bif[\s>]"),
    "xdsl": FileFormat(read_xdsl, write_xdsl, "application/xml", True, r"<smile[\s>]"),
    "bif": FileFormat(read_bif, write_bif, "text/plain", False, r"\btype\s+discrete\b"),
    "net": FileFormat(read_net, write_net, "text/plain", True, r"\b(net\s*\{|states\s*=\s*\()"),
    "uai": FileFormat(read_uai, write_uai, "text/plain", False, r"^(bayes|markov)\s+\d"),
    "dne": FileFormat(read_dne, write_dne, "text/plain", True, r"~->\[DNET-|\bbnet\s+\w+\s*\{"),
}

_SIGNATURES = re.compile(
    "|".join(f"(?P<{name}>{file_format.signature})" for name, file_format in FORMATS.items()),
    re.IGNORECASE | re.MULTILINE,
)
# Hugin's and GeNIe's longest preambles are a few kilobytes.
_SIGNATURE_SEARCH_LENGTH = 100_000
_XML_ENCODING = re.compile(r"""\A(\s*<\?xml[^>]*?)\sencoding\s*=\s*["'][^"']*["']""")


def _detect_format(text: str) -> NetworkFormat | None:
    match = _SIGNATURES.search(remove_metadata(text), 0, _SIGNATURE_SEARCH_LENGTH)
    return next((name for name in FORMATS if match and match[name]), None)


def _transcode_to_utf8(body: bytes, charset: str | None) -> bytes:
    """Re-encode `body` from `charset`, which overrides an XML declaration (RFC 7303) if `body` is valid in it."""
    if charset is None:
        return body
    text = decode_text(body, "replace", charset)
    text, declaration_count = _XML_ENCODING.subn(r"\1", text)
    return body if declaration_count and "\ufffd" in text else text.encode()


def _read_declarations(body: bytes, format: NetworkFormat, options: NetworkUploadOptions) -> NetworkBuilder:
    if options.parent_order is None and options.child_order is None:
        return FORMATS[format].read(body)
    if format not in ("uai", "xdsl"):
        raise InvalidRequestError(
            f"parent_order and child_order apply to uai and xdsl files, not to {format}."
        )
    order = TableOrder(options.parent_order or "last_fastest", options.child_order or "fastest")
    return FORMATS[format].read(body, order)


def read_network(
    body: bytes, format: NetworkFormat | None = None, options: NetworkUploadOptions | None = None
) -> Network:
    """Read the network in the file `body`, with upload `options`. By default `format` is detected from the content."""
    options = options or NetworkUploadOptions()
    body = _transcode_to_utf8(body, options.charset)
    text = decode_text(body, "replace")
    format = format or _detect_format(text)
    if format is None:
        raise InvalidRequestError(
            f"The body is neither JSON nor a file in one of the formats {', '.join(FORMATS)}."
        )
    try:
        builder = _read_declarations(body, format, options)
    except InvalidRequestError as error:
        detected = _detect_format(text)
        if detected in (None, format):
            raise
        raise InvalidRequestError(
            f"{error} The file looks like {detected}: try ?format={detected}."
        ) from None
    metadata = read_metadata(text)
    memory = options.memory or metadata.memory
    apply_metadata(builder, metadata, memory or "perfect")
    network = builder.build_network(memory or "perfect")
    if format == "net" and memory is None:
        check_memory_unambiguous(network)
    return network


def write_network(network: Network, format: NetworkFormat) -> bytes:
    """Return `network` as a file in `format`. Noisy nodes become tables where the format has no such nodes."""
    for node in network.nodes:
        if node.kind != "chance" and not FORMATS[format].supports_decisions:
            alternatives = ", ".join(name for name, other in FORMATS.items() if other.supports_decisions)
            raise InvalidRequestError(
                f"{node.error_prefix} is a {node.kind}, which a {format} file cannot hold. Use one of {alternatives}."
            )
    network = expand_noisy_nodes(network, lambda node: format == "xdsl" and supports_noisy_node(node))
    return "\n".join([*FORMATS[format].write(network), ""]).encode()
