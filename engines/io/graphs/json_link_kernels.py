"""A tokenizer for a JSON list of links. It checks the brackets and commas, and leaves the tokens to a JSON parser."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.core.jit import kernel
from schemas.common.arrays import Int64Array

Bytes = NDArray[np.uint8]

MALFORMED, TOO_MANY_PAGES = -1, -2
_MAX_DIRECT_DIGITS = 7
DIRECT_SLOTS = 10**_MAX_DIRECT_DIGITS
"""A page number below this is its own slot, which saves the cache misses of hashing and comparing."""
_OPEN, _CLOSE, _COMMA, _QUOTE, _BACKSLASH, _ZERO, _ONE = b'[],"\\01'
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n"))
_IS_NUMERAL = np.isin(np.arange(256), list(b"0123456789+-.eE"))
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NEXT = np.uint64(1)


class LinkTokens(NamedTuple):
    """The output of `scan_links`. Each token in a text is followed by a comma."""

    ends: Int64Array  # (links × 2,): indices of page tokens
    page_text: Bytes  # the distinct page tokens
    page_starts: Int64Array  # (page capacity + 1,): their offsets in `page_text`
    hash_table: NDArray[np.int32]  # (DIRECT_SLOTS + page capacity × 2,): a token's index + 1, or 0
    weight_text: Bytes  # a token for each link, which is 1 where it has no weight
    counts: Int64Array  # (4,): links, pages, explicit weights, and bytes in `weight_text`


@kernel(_nrt=False, forceinline=True)
def _skip_space(text: Bytes, position: np.uint64) -> np.uint64:
    while _IS_SPACE[text[position]]:
        position += _NEXT
    return position


@kernel(_nrt=False, forceinline=True)
def _find_token_end(text: Bytes, position: np.uint64) -> np.uint64:
    """Return the end of the string or numeral at `position`, which is `position` if there is neither."""
    if text[position] != _QUOTE:
        while _IS_NUMERAL[text[position]]:
            position += _NEXT
        return position
    is_escaped = False
    for end in range(position + _NEXT, np.uint64(len(text))):
        if text[end] == _QUOTE and not is_escaped:
            return np.uint64(end) + _NEXT
        is_escaped = text[end] == _BACKSLASH and not is_escaped
    return position


@kernel(_nrt=False, forceinline=True)
def _append_token(text: Bytes, start: np.uint64, end: np.uint64, output: Bytes, length: int) -> int:
    """Write `text[start:end]` and a comma after the first `length` bytes of `output`. Return the new length."""
    for position in range(start, end):
        output[length] = text[position]
        length += 1
    output[length] = _COMMA
    return length + 1


@kernel(_nrt=False, forceinline=True)
def _equals_page(text: Bytes, start: np.uint64, end: np.uint64, tokens: LinkTokens, page: int) -> bool:
    """Return whether `text[start:end]` is the token of `page`."""
    offset = np.uint64(tokens.page_starts[page])
    if np.uint64(tokens.page_starts[page + 1]) - offset != end - start + _NEXT:
        return False
    for index in range(end - start):  # noqa: SIM110 (numba has no generator expressions)
        if tokens.page_text[offset + index] != text[start + index]:
            return False
    return True


@kernel(_nrt=False, forceinline=True)
def _parse_direct_slot(text: Bytes, start: np.uint64, end: np.uint64) -> int:
    """Return the token `text[start:end]` as an integer below `DIRECT_SLOTS`, or -1 if it is none."""
    if end - start > _MAX_DIRECT_DIGITS or (text[start] == _ZERO and end - start > 1):
        return -1
    number = 0
    for position in range(start, end):
        digit = int(text[position]) - _ZERO
        if not 0 <= digit <= 9:
            return -1
        number = 10 * number + digit
    return number


@kernel(_nrt=False, forceinline=True)
def _find_slot(text: Bytes, start: np.uint64, end: np.uint64, tokens: LinkTokens, seed: int) -> np.uint64:
    """Return the slot of the token `text[start:end]` in the hash table, or the empty slot where it belongs."""
    direct_slot = _parse_direct_slot(text, start, end)
    if direct_slot >= 0:
        return np.uint64(direct_slot)
    hashed_slots = tokens.hash_table[DIRECT_SLOTS:]
    key, mask = np.uint64(seed), np.uint64(len(hashed_slots) - 1)
    for position in range(start, end):
        key = (key ^ np.uint64(text[position])) * _HASH_MULTIPLIER
    slot = ((key ^ key >> np.uint64(32)) * _HASH_MULTIPLIER) >> np.uint64(32) & mask
    while hashed_slots[slot] and not _equals_page(text, start, end, tokens, hashed_slots[slot] - 1):
        slot = (slot + _NEXT) & mask
    return slot + np.uint64(DIRECT_SLOTS)


@kernel(_nrt=False)
def scan_links(text: Bytes, start: int, tokens: LinkTokens, seed: int) -> int:
    """Fill `tokens` from the list whose bracket is at `start`. Return its end, `MALFORMED` or `TOO_MANY_PAGES`.

    `text` must end with a closing brace, at which every loop stops. `seed` randomizes the hash.
    """
    position, page_count, weight_count, weight_length = np.uint64(start), 0, 0, 0
    for link in range(len(tokens.ends) // 2):
        position = _skip_space(text, position + _NEXT)
        for index in range(2):
            if text[position] != (_COMMA if index else _OPEN):
                return MALFORMED
            position = _skip_space(text, position + _NEXT)
            end = _find_token_end(text, position)
            if end == position:
                return MALFORMED
            slot = _find_slot(text, position, end, tokens, seed)
            if not tokens.hash_table[slot]:
                if page_count + 1 == len(tokens.page_starts):
                    return TOO_MANY_PAGES
                length = _append_token(text, position, end, tokens.page_text, tokens.page_starts[page_count])
                page_count += 1
                tokens.hash_table[slot], tokens.page_starts[page_count] = page_count, length
            tokens.ends[2 * link + index] = tokens.hash_table[slot] - 1
            position = _skip_space(text, end)
        if text[position] == _COMMA:
            position = _skip_space(text, position + _NEXT)
            end = _find_token_end(text, position)
            if end == position:
                return MALFORMED
            weight_length = _append_token(text, position, end, tokens.weight_text, weight_length)
            position, weight_count = _skip_space(text, end), weight_count + 1
        else:
            tokens.weight_text[weight_length], tokens.weight_text[weight_length + 1] = _ONE, _COMMA
            weight_length += 2
        if text[position] != _CLOSE:
            return MALFORMED
        position = _skip_space(text, position + _NEXT)
        if text[position] != _COMMA:
            tokens.counts[0], tokens.counts[1] = link + 1, page_count
            tokens.counts[2], tokens.counts[3] = weight_count, weight_length
            return int(np.int64(position)) + 1 if text[position] == _CLOSE else MALFORMED
    return MALFORMED
