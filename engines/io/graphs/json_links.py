"""Reading a long JSON list of links, with a Python object for each page but none for a link."""

import secrets
from typing import Any

import numpy as np
import simdjson
from pydantic import TypeAdapter

from engines.io.graphs.json_link_kernels import DIRECT_SLOTS, TOO_MANY_PAGES, LinkTokens, scan_links
from engines.io.tables import factorize_strings
from schemas.common.base import check_limit
from schemas.markov.pagerank import MAX_LINKS, MAX_PAGES, NumberedLinks, PageNames

# Powers of 2. The hash table starts small enough for the CPU cache, and the scan restarts when it must grow.
_PAGE_CAPACITIES = (2**17, 2**20, 2**24)
_MIN_LINK_BYTES = len("[1,2],")
_PAGE_NAMES = TypeAdapter(PageNames)


def read_json_links(text: bytes, start: int) -> tuple[NumberedLinks, int] | None:
    """Return the links of the list that opens at `start` in the JSON object `text`, and the offset of its end.

    Returns None if the list is empty or invalid, so that the schema can report the cause. Raises `TooLargeError`
    if it has more than `MAX_PAGES` distinct page tokens.
    """
    characters = np.frombuffer(text, np.uint8)[: text.rfind(b"}") + 1]
    if len(characters) <= start:
        return None
    for page_capacity in _PAGE_CAPACITIES:
        tokens = _allocate_tokens(len(text), page_capacity)
        if (end := scan_links(characters, start, tokens, secrets.randbits(63))) != TOO_MANY_PAGES:
            break
    links = _parse_tokens(tokens) if end > 0 else None
    return None if links is None else (links, end)


def _allocate_tokens(byte_count: int, page_capacity: int) -> LinkTokens:
    return LinkTokens(
        ends=np.empty(2 * min(byte_count // _MIN_LINK_BYTES, MAX_LINKS), np.int64),
        page_text=np.empty(byte_count, np.uint8),
        page_starts=np.zeros(page_capacity + 1, np.int64),
        hash_table=np.zeros(DIRECT_SLOTS + 2 * page_capacity, np.int32),
        weight_text=np.empty(byte_count, np.uint8),
        counts=np.zeros(4, np.int64),
    )


def _parse_tokens(tokens: LinkTokens) -> NumberedLinks | None:
    """Return the links of `tokens`, or None if a page or a weight is invalid."""
    link_count, page_count, weight_count, weight_length = tokens.counts.tolist()
    check_limit(MAX_PAGES, page_count, "pages")
    ends, weights = tokens.ends[: 2 * link_count].reshape(-1, 2), None
    try:
        pages = _PAGE_NAMES.validate_json(
            b"[%b]" % tokens.page_text[: tokens.page_starts[page_count] - 1].tobytes()
        )
        if weight_count:
            numbers: Any = simdjson.Parser().parse(
                b"[%b]" % tokens.weight_text[: weight_length - 1].tobytes()
            )
            weights = np.frombuffer(numbers.as_buffer(of_type="d"))
    except ValueError, TypeError, RuntimeError:
        return None
    if weights is not None and weights.min() < 0:
        return None
    if len(set(pages)) < len(pages):  # Tokens that differ only in their escapes.
        recoding, pages = factorize_strings(pages)
        ends = recoding[ends]
    return NumberedLinks(pages, ends, weights)
