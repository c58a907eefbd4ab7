"""Splitting and hashing strings."""

import math

import numpy as np

from generators.builder import NodeBuilder
from generators.dtypes import integer_range, is_float
from generators.ops import generator
from generators.values import Shape

_ASCII = ("a", "b", "ab", "abc", "Z", "7", "42", " ", " ", " ", ",", ";", "_", "-")
# Characters of two, three and four bytes, and controls.
_BEYOND_ASCII = (*_ASCII, "é", "ж", "中", "文", "\U0001f600", "\n", "\t")
_SEPARATORS = [" "], [" ", ","], ["[ ,;]"], [r"\s+"], ["a|ab", " "], [", ", "b"], ["中", "é", " "]
_TOKENS = "[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\S+", "a|ab|abc", r"\d+|[a-z]", "[^ ,]{1,3}", "..", "[a-c]*"


def _texts(node: NodeBuilder, shape: Shape) -> None:
    rng, pieces = node.rng("X"), node.one_of("alphabet", _ASCII, _BEYOND_ASCII)
    longest = node.usually("longest text", 10, 1, 0, 60, 300, p=0.2)
    texts = ["".join(rng.choice(pieces, rng.integers(longest + 1))) for _ in range(math.prod(shape))]
    node.input("X", np.array(texts, object).reshape(shape), shape)


@generator
def Tokenizer(node: NodeBuilder) -> None:
    mode = node.usually("mode", "separators", "tokenexp", "tokenexp", "characters", p=0.6)
    if mode == "characters":
        node.attribute(*node.one_of("spelling", ("separators", [""]), ("tokenexp", ".")))
    else:
        node.attribute(mode, node.one_of(mode, *(_SEPARATORS if mode == "separators" else _TOKENS)))
    node.attribute("mincharnum", 1 if mode == "characters" else node.usually("mincharnum", 1, 2, 3, p=0.4))
    node.attribute("mark", node.one_of("mark", 0, 1))
    node.attribute("pad_value", node.one_of("pad_value", "#", "", "<pàd>"))
    rows = [node.batch(empty=False)] if node.sometimes("two axes", p=0.4) else []
    _texts(node, [*rows, node.length("texts", 4, empty=True)])


@generator
def MurmurHash3(node: NodeBuilder) -> None:
    node.option("seed", 42, 2**31 - 1, 2**32 - 1, p=0.5)
    node.option("positive", 0, p=0.4)
    dtype = node.dtype("X", np.int32, object, np.int64, np.uint32, np.uint64, np.float32, np.float64, object, p=0.8)
    shape = node.shape("X", ranks=(1, 2, 0, 3), last=9, tile=32)
    if dtype.kind == "O":
        _texts(node, shape)
    elif is_float(dtype):
        node.floats("X", shape)
    else:
        node.integers("X", shape, *node.one_of("range", (0, 1000), integer_range(dtype)))
