"""Attention that projects its own queries, keys and values."""

import math

import numpy as np

from generators.builder import NodeBuilder
from generators.ops import generator
from generators.ops.attention import parts

MASKS = (*["ends", "per key", "per query", "ends and starts"] * 2, "ends and offsets", "square")


def _rotary_head_size(node: NodeBuilder, p: float) -> tuple[int, bool]:
    """Rotary embeddings come in a few sizes only."""
    if node.option("do_rotary", 1, default=0, p=p):
        return node.one_of("rotary head size", 32, 64), True
    return parts.head_size(node), False


def _input_size(node: NodeBuilder, hidden: int) -> int:
    """Pruned models have a wider input. Keeping it narrow keeps the weights small."""
    return hidden if hidden <= 64 and not node.sometimes("pruned", p=0.3) else node.size("input_hidden_size", 33)


def hidden_sizes(node: NodeBuilder, heads: int, size: int, may_differ: bool = True) -> int:
    """Perhaps sets `qkv_hidden_sizes`. Returns their sum."""
    sizes = [heads * size] * 3
    if node.sometimes("has qkv_hidden_sizes", p=0.35):
        if may_differ and node.one_of("value has its own size", False, True, True):
            sizes[2] = heads * parts.head_size(node, "v_head_size")
        node.attribute("qkv_hidden_sizes", sizes)
    return sum(sizes)


def projected_input(
    node: NodeBuilder, tokens: tuple[int, ...], hidden: int, outputs: int, has_bias: bool = True
) -> None:
    inputs = _input_size(node, hidden)
    parts.activations(node, "input", (*tokens, inputs))
    parts.projection(node, "weights", inputs, outputs)
    if has_bias:
        parts.projection_bias(node, "bias", outputs)


@generator
def Attention(node: NodeBuilder) -> None:
    node.dtype("input", "float32", "float16", "float16", "bfloat16", p=0.28)
    batch, heads = node.batch(), parts.head_count(node)
    size, rotary = _rotary_head_size(node, p=0.08)
    if rotary:
        node.option("rotary_embedding_dim", 32, default=size, p=0.5)
    cache = node.usually("cache", "none", *["grows"] * 5, "shared", p=0.35)
    decoding = cache != "none" and node.one_of("decoding", True, False)
    queries = 1 if decoding else parts.sequence(node, batch * heads)
    outputs = hidden_sizes(node, heads, size, may_differ=cache == "none")
    projected_input(node, (batch, queries), heads * size, outputs, has_bias=not node.sometimes("no bias", p=0.06))

    past = parts.past_of(node, cache, queries, "past")
    total = past.length + queries
    if cache != "none":
        parts.activations(node, "past", (2, batch, heads, past.rows, size))
    node.attribute("past_present_share_buffer", cache == "shared", default=0)
    node.output("present", cache != "none")
    if masked := node.has("mask_index", p=0.5):
        parts.key_mask(node, "mask_index", MASKS, batch, queries, total)
    parts.attention_bias(node, batch, heads, queries, total, p=0.3 if cache == "none" else 0.06)
    causal = node.option("unidirectional", 1, p=0.35)
    parts.scale(node, size)
    parts.filter_value(node, masked or causal)


@generator
def QAttention(node: NodeBuilder) -> None:
    node.dtype("input", "uint8", "int8", p=0.06)
    node.dtype("bias", p=0.12)
    batch, heads = node.batch(), parts.head_count(node)
    queries = parts.sequence(node, batch * heads)
    size, _ = _rotary_head_size(node, p=0.08)
    inputs, outputs = _input_size(node, heads * size), 3 * heads * size
    node.quantized("input", (batch, queries, inputs))
    node.quantized("weight", (inputs, outputs), weight=True)
    parts.projection_bias(node, "bias", outputs)
    scalar = node.usually("scalars", (), (1,))
    per_weight = (outputs,) if node.sometimes("per column", p=0.4) else scalar
    # Codes without their zero point are off centre, and their products add up instead of cancelling.
    centred = [node.dtype(name) == "int8" for name in ("input", "weight")]
    for index, (name, shape) in enumerate((("input_zero_point", scalar), ("weight_zero_point", per_weight))):
        if not node.sometimes(f"no {name}", p=0.4 if centred[index] else 0.06):
            node.zero_points(name, shape)
            centred[index] = True
    node.scales("input_scale", scalar, 1 / 100)
    node.scales("weight_scale", per_weight, 1 / 60 / (math.sqrt(inputs) if any(centred) else 2 * inputs))

    has_past = node.has("past", p=0.3)
    past = parts.past_of(node, "grows" if has_past else "none", queries)
    if has_past:
        parts.activations(node, "past", (2, batch, heads, past.rows, size))
    node.output("present", has_past or node.sometimes("wants present", p=0.15))
    node.attribute("past_present_share_buffer", 0, default=0)
    if masked := node.has("mask_index", p=0.5):
        parts.key_mask(node, "mask_index", ["ends", "per key"], batch, queries, past.length + queries)
    causal = node.option("unidirectional", 1, p=0.35)
    parts.scale(node, size)
    parts.filter_value(node, masked or causal)


@generator
def DecoderMaskedSelfAttention(node: NodeBuilder) -> None:
    shared = not node.sometimes("cache grows", p=0.08)
    batch, width = parts.beams(node, p=0.45) if shared else (node.batch(), 0)
    heads = parts.head_count(node)
    size = node.usually("head_size", 32, 64, 8, 16, p=0.6)
    node.option("do_rotary", 1, default=0)
    projected_input(node, (batch, 1), heads * size, 3 * heads * size)
    past = parts.past_of(node, "shared" if shared else "grows", 1, "past")
    node.input("past_sequence_length", [past.length])
    parts.activations(node, "past", (2, batch, heads, past.rows, size))
    node.attribute("past_present_share_buffer", shared, default=0)
    if width:
        parts.cache_indirection(node, batch, width, past)
    if width > 1 or node.has("beam_width", p=0.2):
        node.input("beam_width", [max(width, 1)])
    if masked := node.has("mask_index"):
        parts.key_mask(node, "mask_index", ["per key"], batch, 1, past.length + 1)
    parts.attention_bias(node, batch, heads, 1, past.length + 1)
    parts.scale(node, size)
    parts.filter_value(node, masked)


@generator
def DecoderAttention(node: NodeBuilder) -> None:
    batch, queries = node.batch(), node.length("sequence", 17, tile=32)
    heads, size = parts.head_count(node), node.size("head_size", 17, tile=32)
    hidden = heads * size
    flags = {
        "static_kv": node.one_of("static_kv", False, True),
        "use_past": node.one_of("use_past", False, True),
        "has_layer_state": not node.sometimes("no layer state", p=0.3),
        "has_key_padding_mask": node.one_of("has_key_padding_mask", False, True),
    }
    for name, flag in flags.items():
        node.input(name, [flag])
    cached = flags["use_past"] and flags["has_layer_state"]
    keys = node.length("keys", 33) if cached or flags["static_kv"] else queries
    total = keys + queries if cached and not flags["static_kv"] else keys

    parts.activations(node, "query", (queries, batch, hidden))
    parts.activations(node, "key", (keys, batch, hidden))
    parts.projection(node, "q_weight", hidden, hidden)
    parts.projection(node, "kv_weight", hidden, 2 * hidden)
    parts.projection_bias(node, "bias", 3 * hidden)
    # One graph serves all steps, so it has inputs that the flags switch off.
    if cached or node.has("unused caches", p=0.3):
        parts.activations(node, "key_cache", (batch, heads, keys, size))
        node.floats("value_cache", (batch, heads, keys, size))
    if flags["has_key_padding_mask"] or node.has("unused mask", p=0.3):
        ends = node.rng("key_padding_mask").integers(1, total + 1, (batch, 1))
        node.input("key_padding_mask", np.arange(total) >= ends, (batch, total))
    parts.filter_value(node, flags["has_key_padding_mask"])
    node.output("new_key_cache", flags["has_layer_state"])
    node.output("new_value_cache", flags["has_layer_state"])
