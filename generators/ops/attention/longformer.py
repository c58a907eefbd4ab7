"""Attention within a window, with a few global tokens."""

import numpy as np

from generators.builder import NodeBuilder
from generators.choices import Free
from generators.ops import generator
from generators.ops.attention import parts


def windowed_tokens(node: NodeBuilder) -> tuple[int, int]:
    """Gives `window`, `mask` and `global`. Returns the batch and the sequence length."""
    batch, window = node.batch(), node.one_of("window", 2, 1, 3, 4, 8)
    node.attribute("window", window)
    length = Free(2 * window * node.one_of("chunks", 2, 1, 3))
    positions, rng = np.arange(length), node.rng("tokens")
    ends = rng.integers(window + 1, length + 1, (batch, 1)) if node.one_of("padded", False, True) else length
    is_token = np.broadcast_to(positions < ends, (batch, length))
    node.input("mask", np.where(is_token, 0.0, -10000.0), (batch, length))
    is_global = {
        "first": positions < 1,
        "leading": positions < rng.integers(0, window + 1, (batch, 1)),
        "none": positions < 0,
        "scattered": rng.random((batch, length)) < 0.25,
    }[node.one_of("global tokens", "first", "leading", "leading", "none", "scattered")]
    node.input("global", is_global & is_token, (batch, length))
    return batch, length


@generator
def LongformerAttention(node: NodeBuilder) -> None:
    hidden = parts.head_count(node) * node.size("head_size", 16, tile=32)
    parts.activations(node, "input", (*windowed_tokens(node), hidden))
    for prefix in ("", "global_"):
        parts.projection(node, f"{prefix}weight", hidden, 3 * hidden)
        parts.projection_bias(node, f"{prefix}bias", 3 * hidden)
