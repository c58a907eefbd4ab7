"""Sequences that lie end to end without their padding."""

from dataclasses import dataclass

import numpy as np

from generators.builder import NodeBuilder
from generators.choices import Free
from generators.dtypes import Array
from generators.ops import generator
from generators.ops.attention import parts
from generators.ops.attention.projecting import hidden_sizes, projected_input


@dataclass(frozen=True)
class Packing:
    batch: int
    longest: int
    lengths: Array

    @property
    def tokens(self) -> Free:
        return Free(self.lengths.sum())


def packing(node: NodeBuilder) -> Packing:
    batch, longest = node.batch(4), node.length("sequence", 33, tile=64, p=0.03)
    lengths = node.rng("lengths").integers(1, longest + 1, batch)
    unusual = node.usually("lengths", "", "all full", "one is empty", p=0.2)
    lengths[:] = longest if unusual == "all full" else lengths
    lengths[-1:] = 0 if unusual == "one is empty" else lengths[-1:]
    return Packing(batch, longest, lengths)


def token_offset(node: NodeBuilder, packed: Packing) -> None:
    is_token = np.arange(packed.longest) < packed.lengths[:, None]
    offsets = np.concatenate([np.flatnonzero(is_token), np.flatnonzero(~is_token)])
    node.input("token_offset", offsets.reshape(is_token.shape), (packed.batch, packed.longest))


def _attention_parts(node: NodeBuilder, packed: Packing, heads: int, size: int) -> None:
    token_offset(node, packed)
    node.input("cumulative_sequence_length", np.cumsum([0, *packed.lengths]), (packed.batch + 1,))
    parts.attention_bias(node, packed.batch, heads, packed.longest, packed.longest)
    parts.scale(node, size)


@generator
def RemovePadding(node: NodeBuilder) -> None:
    packed = packing(node)
    node.floats("input", (packed.batch, packed.longest, node.size("hidden_size", 129)))
    node.may_be_infinite("input")
    node.input("sequence_token_count", packed.lengths, (packed.batch,))


@generator
def RestorePadding(node: NodeBuilder) -> None:
    packed = packing(node)
    node.floats("input", (packed.tokens, node.size("hidden_size", 129)))
    node.may_be_infinite("input")
    token_offset(node, packed)


@generator
def PackedAttention(node: NodeBuilder) -> None:
    packed, heads, size = packing(node), parts.head_count(node), parts.head_size(node)
    projected_input(node, (packed.tokens,), heads * size, hidden_sizes(node, heads, size))
    _attention_parts(node, packed, heads, size)


@generator
def PackedMultiHeadAttention(node: NodeBuilder) -> None:
    packed, heads = packing(node), parts.head_count(node)
    size = value_size = parts.head_size(node)
    if node.sometimes("packed qkv", p=0.35):
        parts.activations(node, "query", (packed.tokens, heads, 3, size))
    else:
        value_size = parts.head_size(node, "v_head_size") if node.sometimes("value has its own size") else size
        parts.activations(node, "query", (packed.tokens, heads * size))
        parts.activations(node, "key", (packed.tokens, heads * size))
        node.floats("value", (packed.tokens, heads * value_size))
    if node.has("bias"):
        parts.projection_bias(node, "bias", heads * (2 * size + value_size))
    parts.filter_value(node, masked=False)
    _attention_parts(node, packed, heads, size)
