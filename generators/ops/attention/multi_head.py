"""Attention on queries, keys and values that are already projected."""

from generators.builder import NodeBuilder
from generators.ops import generator
from generators.ops.attention import parts

MASKS = "per key", "ends", "per query", "per key", "ends", "ends and offsets"


def _operands(
    node: NodeBuilder, layout: str, batch: int, heads: int, lengths: tuple[int, int], sizes: tuple[int, int]
) -> None:
    (queries, keys), (size, value_size) = lengths, sizes
    if layout == "packed qkv":
        parts.activations(node, "query", (batch, queries, heads, 3, size))
        return
    parts.activations(node, "query", (batch, queries, heads * size))
    if layout == "packed kv":
        parts.activations(node, "key", (batch, keys, heads, 2, size))
    elif layout == "cached":
        parts.activations(node, "key", (batch, heads, keys, size))
        node.floats("value", (batch, heads, keys, size))
    else:
        parts.activations(node, "key", (batch, keys, heads * size))
        node.floats("value", (batch, keys, heads * value_size))


def _past(node: NodeBuilder, shape: tuple[int, int, int, int]) -> None:
    parts.activations(node, "past_key", shape)
    node.floats("past_value", shape)


@generator
def MultiHeadAttention(node: NodeBuilder) -> None:
    node.dtype("query", "float32", "float16", "float16", "bfloat16", p=0.28)
    layout = node.usually("layout", "separate", *["cached"] * 3, "packed kv", "packed qkv", p=0.25)
    cache = node.usually("cache", "none", *["grows"] * 3, "shared", "shared", p=0.5) if layout == "separate" else "none"
    batch, width = parts.beams(node, p=0.6) if cache == "shared" else (node.batch(), 0)
    heads, size = parts.head_count(node), parts.head_size(node)
    value_size = size
    if layout == "separate" and cache == "none" and node.sometimes("value has its own size"):
        value_size = parts.head_size(node, "v_head_size")

    decoding = cache != "none" and node.usually("decoding", True, False, p=0.15 if width else 0.5)
    queries = keys = 1 if decoding else parts.sequence(node, batch * heads)
    if layout != "packed qkv" and cache != "shared" and node.sometimes("cross", p=0.1 if cache == "grows" else 0.45):
        # Long enough for a tiled softmax to take several tiles.
        is_long = batch * heads <= 4 and node.sometimes("long keys", p=0.15)
        keys = node.length("many keys", 513, low=127, tile=0) if is_long else node.length("keys", 65, empty=True)
    _operands(node, layout, batch, heads, (queries, keys), (size, value_size))

    past = parts.past_of(node, cache, keys, "past_key", "past_value")
    total = past.length + keys
    if cache != "none":
        _past(node, (batch, heads, past.rows, size))
    if width:
        parts.cache_indirection(node, batch, width, past)
    if node.has("bias"):
        parts.projection_bias(node, "bias", heads * (2 * size + value_size))
    if masked := node.has("key_padding_mask"):
        parts.key_mask(node, "key_padding_mask", MASKS, batch, queries, total)
    parts.attention_bias(node, batch, heads, queries, total)
    causal = node.option("unidirectional", 1, p=0.35)
    parts.scale(node, size)
    parts.filter_value(node, masked or causal)

    if cache == "none":
        present = node.sometimes("wants present", p=0.25 if layout == "separate" else 0.1)
    else:
        present = cache == "shared" or not node.sometimes("drops present", p=0.1)
    alone = node.usually("alone", "", "present_key", "present_value", p=0.06) if present and cache != "shared" else ""
    for name in ("present_key", "present_value"):
        node.output(name, present and alone in ("", name))
    node.wants("qk", p=0.2)


@generator
def DecoderMaskedMultiHeadAttention(node: NodeBuilder) -> None:
    node.dtype("query", p=0.15)
    form = node.usually("form", "self", *["cross"] * 5, "packed qkv", p=0.33)
    shared = form != "cross" and not node.sometimes("cache grows", p=0.03)
    batch, width = parts.beams(node, p=0.45) if shared else (node.batch(), 0)
    heads, size = parts.head_count(node), parts.head_size(node)
    if form == "cross":
        total: int = node.length("keys", 65)
        _operands(node, "cached", batch, heads, (1, total), (size, size))
    else:
        if form == "packed qkv":
            parts.activations(node, "query", (batch, 1, 3 * heads * size))
        else:
            _operands(node, "separate", batch, heads, (1, 1), (size, size))
        past = parts.past_of(node, "shared" if shared else "grows", 1, "past_key", "past_value")
        total = past.length + 1
        _past(node, (batch, heads, past.rows, size))
        if width:
            parts.cache_indirection(node, batch, width, past)
    if width > 1 or node.has("beam_width", p=0.2):
        node.input("beam_width", [max(width, 1)])
    if node.has("bias"):
        parts.projection_bias(node, "bias", 3 * heads * size)
    if masked := node.has("mask_index"):
        parts.key_mask(node, "mask_index", ["per key"], batch, 1, total)
    parts.attention_bias(node, batch, heads, 1, total, p=0.05 if form == "cross" else 0.3)
    parts.scale(node, size)
    parts.filter_value(node, masked)
    node.attribute("past_present_share_buffer", shared, default=0)
    node.attribute("output_qk", node.wants("qk", p=0.5 if form == "cross" else 0.15), default=0)
    node.output("present_key", form != "cross")
    node.output("present_value", form != "cross")
