"""Splitting and hashing strings."""

import re
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, defect, the_case
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array
from generators.errors import InputError

FIRST_ALTERNATIVE = Diagnosis("takes the first alternative instead of the longest match")


@lru_cache(maxsize=4096)
def _compiled(pattern: str, left_over: int | None = None) -> re.Pattern[str]:
    """With `left_over`, a match must leave just so many characters after it. RE2's classes are ASCII."""
    if "[:" in pattern:
        raise InputError(f"the oracle does not know the POSIX class in the regular expression {pattern!r}")
    try:
        return re.compile(pattern if left_over is None else rf"(?:{pattern})(?=(?s:.){{{left_over}}}\Z)", re.ASCII)
    except re.error as error:
        raise InputError(f"the oracle cannot read the regular expression {pattern!r}: {error}") from None


def _matches(pattern: str, text: str) -> Iterator[tuple[int, int]]:
    """The leftmost matches, each as long as possible. Python would settle for the first alternative."""
    position = 0
    while position < len(text) and (found := _compiled(pattern).search(text, position)):
        start, end = found.span()
        if not defect(FIRST_ALTERNATIVE):
            longer = range(len(text), end, -1)
            end = next((stop for stop in longer if _compiled(pattern, len(text) - stop).match(text, start)), end)
        if end > start:
            yield start, end
        position = max(end, start + 1)


def _split(pattern: str, text: str) -> list[str]:
    edges = [0, *(edge for span in _matches(pattern, text) for edge in span), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2])]


@validity_of("Tokenizer")
def _tokenizer(node: Validity) -> None:
    node.shape("X", "C", "N, C")
    node.at_least(0, "mincharnum")
    has_one = (node.separators is None) != (node.tokenexp is None)
    node.check(has_one, "exactly one of `separators` and `tokenexp` must be given")
    node.check(node.tokenexp or node.separators, "`separators` or `tokenexp` must not be empty")
    # Each text is padded to the most tokens, in a list and then in an array of pointers.
    node.bytes += 16 * node["X"].size * max(map(len, node["X"].flat), default=0)


@formula
def Tokenizer(
    X: Array,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] | None = None,
    tokenexp: str | None = None,
) -> Array:
    def tokens_of(text: str) -> list[str]:
        tokens = [text]
        if separators == [""] or tokenexp == ".":
            tokens = list(text)
        elif separators is not None:
            for separator in separators:
                tokens = [part for token in tokens for part in _split(separator, token)]
        elif tokenexp is not None:
            tokens = [text[start:end] for start, end in _matches(tokenexp, text)]
        return [token for token in tokens if len(token) >= max(mincharnum, 1)]

    if not X.size:
        return X.reshape(*X.shape[:-1], 0)
    rows = [tokens_of(text) for text in X.flat]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    width = max(map(len, rows))
    return np.array([row + [pad_value] * (width - len(row)) for row in rows], object).reshape(*X.shape, width)


_WORD = 0xFFFFFFFF


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _WORD


def _murmur3(data: bytes, seed: int) -> int:
    """MurmurHash3_x86_32."""
    state = seed & _WORD
    for number, (block,) in enumerate(struct.iter_unpack("<I", data + bytes(-len(data) % 4))):
        state ^= _rotated(block * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        if number < len(data) // 4:  # the tail is not stirred
            state = (_rotated(state, 13) * 5 + 0xE6546B64) & _WORD
    state ^= len(data)
    state = (state ^ state >> 16) * 0x85EBCA6B & _WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 & _WORD
    return state ^ state >> 16


@validity_of("MurmurHash3")
def _murmur_hash3(node: Validity) -> None:
    node.require("0 <= seed < 2**32")


@formula
def MurmurHash3(X: Bounded | Array, *, seed: int = 0, positive: int = 1) -> Output:
    keys = the_case()["X"] if isinstance(X, Bounded) else X  # a float is hashed by its bits
    if keys.dtype.kind == "O":
        data = [text.encode() for text in keys.flat]
    else:
        data = [key.tobytes() for key in keys.astype(keys.dtype.newbyteorder("<")).reshape(-1, 1)]
    hashes = np.array([_murmur3(key, seed) for key in data], np.uint32).reshape(keys.shape)
    return Output(hashes, dtype=np.uint32 if positive == 1 else np.int32)
