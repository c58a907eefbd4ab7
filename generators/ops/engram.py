"""Engram: hashed n-grams and their gate."""

import numpy as np

from generators.builder import NodeBuilder
from generators.dtypes import integer_range
from generators.ops import generator
from generators.ops._packing import captured_prefix, packed_requests
from generators.values import Shape


def _hash_mapping(node: NodeBuilder, batch: int, tokens: Shape, *, offsets_wrap: bool = False) -> int:
    """All that the two mappings share. Returns the length of the history."""
    order, heads = node.one_of("max_ngram_size", 2, 3, 4), node.size("heads", 4)
    node.attribute("max_ngram_size", order)
    node.attribute("n_head_per_ngram", heads)
    node.attribute("pad_id", node.one_of("pad_id", 0, 2, 99, -1))
    low, high = integer_range(node.dtype("input_ids"))
    has_eos = node.has("eos_token_id", p=0.45)
    node.option("reset_on_eos", 1, p=0.7 if has_eos else 0.1)
    if has_eos:
        node.input("eos_token_id", 3, weight=True)
    # With an end-of-sequence token, few distinct ids let it come up.
    ids = node.usually("ids", (1, 6) if has_eos else (0, 130_000), (-9, 9), (low, high))
    node.integers("input_ids", tokens, *ids)
    if node.has("past_ids", p=0.6):
        node.integers("past_ids", [batch, order - 1], *ids)
    factors = node.one_of("multipliers", (1, 999), (1, high), (low, high))
    node.integers("multipliers", [order + node.usually("spare multipliers", 0, 2)], *factors, weight=True)
    high = high if offsets_wrap else high // 2
    node.integers("vocab_sizes", [(order - 1) * heads], 1, node.usually("largest size", 100_003, high), weight=True)
    if node.has("head_offsets"):
        node.integers("head_offsets", [(order - 1) * heads], 0, node.usually("offsets", 10**6, high), weight=True)
    return order - 1


@generator
def NGramHashMapping(node: NodeBuilder) -> None:
    shape = [node.batch(), node.length("tokens", 17, empty=True)]
    _hash_mapping(node, shape[0], shape)
    if node.has("segment_ids", p=0.3):
        node.input("segment_ids", np.cumsum(node.rng("segments").random(shape) < 0.3, -1) % 2, shape)
    node.wants("present_ids", p=0.6)


@generator
def VarlenNGramHashMapping(node: NodeBuilder) -> None:
    batch, tokens = packed_requests(node, "cumulative_sequence_length", longest=9)
    history = _hash_mapping(node, batch, [tokens], offsets_wrap=True)
    if node.has("segment_ids", p=0.35):
        node.input("segment_ids", np.cumsum(node.rng("segments").random(tokens) < 0.3) % 2, [tokens])
        if node.has("past_segment_ids", p=0.6):
            node.integers("past_segment_ids", [batch, history], 0, 1)
        node.wants("present_segment_ids", p=0.6)
    else:
        node.output("present_segment_ids", False)
    captured_prefix(node, batch)
    node.wants("present_ids", p=0.6)


@generator
def EngramGate(node: NodeBuilder) -> None:
    node.option("epsilon", 1e-6, 0.1)
    tokens = [node.batch(), node.length("tokens", 4, empty=True)]
    streams, hidden = node.size("streams", 4), node.size("hidden", 129)
    scale = node.usually("magnitude", 1.0, 0.01)  # small enough for epsilon to count
    node.floats("key", [*tokens, streams, hidden], scale)
    node.floats("query", [*tokens, streams, hidden], scale)
    node.floats("value", [*tokens, hidden], scale)
    node.floats("key_norm_scale", [streams, hidden], weight=True)
    node.floats("query_norm_scale", [streams, hidden], weight=True)
    if node.wants("gated_value_normed") or node.has("conv_norm_scale", p=0.1):
        node.floats("conv_norm_scale", [streams, hidden], weight=True)
