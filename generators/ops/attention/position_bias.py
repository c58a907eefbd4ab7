"""Biases that depend on the distance between a query and a key."""

import numpy as np

from generators.builder import NodeBuilder
from generators.ops import generator
from generators.ops.attention import parts
from generators.ops.attention.packed import packing, token_offset
from generators.values import MODERATE


@generator
def RelativePositionBias(node: NodeBuilder) -> None:
    buckets = node.usually("num_buckets", 32, 4, 6, 8, 10, 16, p=0.6)
    node.floats("bias_table", (buckets, node.size("num_heads", 12, tile=32)), weight=True)
    length, shape = node.size("sequence", 129, low=2, empty=True, tile=0), node.one_of("length shape", (1,), ())
    length = node.usually("more tokens", length, 1, buckets + length, p=0.4)
    for name in ("query_length", "key_length"):
        node.input(name, np.full(shape, length))
    # T5 has 128. Shorter ones bring the last bucket within reach.
    node.attribute("max_distance", node.one_of("max_distance", 128, buckets, buckets + 5))
    node.option("is_bidirectional", 1, p=0.5)


@generator
def GatedRelativePositionBias(node: NodeBuilder) -> None:
    packed, heads, size = packing(node), parts.head_count(node), parts.head_size(node)
    tokens: tuple[int, ...] = packed.batch, packed.longest
    if node.has("token_offset", p=0.3):
        tokens = (packed.tokens,)
        token_offset(node, packed)
    parts.activations(node, "query_layer", (*tokens, heads * size))
    parts.projection_bias(node, "query_bias", heads * size)
    node.floats("rel_pos", (1, heads, packed.longest, packed.longest))
    gates = node.one_of("D", 8, 2, 6, 32)
    node.floats("weight", (size, gates), (2 / (size * gates)) ** 0.5, weight=True, values=MODERATE)
    node.floats("bias", (gates,), gates**-0.5, weight=True, values=MODERATE)
    node.floats("eco_a", (1, heads, 1, 1), weight=True)
