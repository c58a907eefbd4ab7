"""Ops whose cache is one buffer for each sequence."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import TILE, Free
from generators.dtypes import Array, DType
from generators.ops import generator, generator_except
from generators.ops.attention.parts import attention_tile
from generators.ops.cached_attention import parts
from generators.ops.cached_attention.parts import Heads
from generators.ops.rotary import token_positions
from generators.traits import op_traits
from generators.values import MODERATE


@dataclass(frozen=True)
class Step:
    batch: Free
    sequence: Free  # with padding
    past: Free  # of the longest sequence
    totals: Array  # each sequence's tokens after this step

    @property
    def longest(self) -> Free:
        return self.past + self.sequence


def draw_step(
    node: NodeBuilder,
    heads: Heads,
    reach: int = 0,
    *,
    batched_chunks: bool = False,
    padding: bool = True,
    ragged: float = 0.5,
) -> Step:
    """One token, a first prompt or a later chunk. The longest sequence has over `reach` tokens."""
    kind = node.one_of("step", "token", "prompt", "chunk")
    one_sequence = kind == "chunk" and not batched_chunks and not node.sometimes("batched chunk", p=0.03)
    batch = Free(1 if one_sequence else node.one_of("batch", 1, 2, 1, 3, 2))
    batch = Free(0) if node.sometimes("batch is 0", p=0.005) else batch
    tile = 0 if reach > 32 else attention_tile(batch * heads.query)
    if kind == "prompt":
        sequence, past = node.length("prompt", 33, tile=tile, p=0.3) + reach, Free(0)
    else:
        sequence = Free(1) if kind == "token" else node.length("chunk", 17, low=2, tile=tile // 2, p=0.15)
        past = node.length("past", node.usually("longest past", 33, 257, p=0.1), tile=TILE * (heads.size <= 64)) + reach
    totals = np.full(batch, past + sequence)
    if batch > 1 and node.sometimes("ragged", p=ragged):
        shortest = 1 if kind == "prompt" and padding else sequence
        totals[1:] = node.rng("lengths").integers(shortest, past + sequence + 1, batch - 1)
        totals = node.rng("order").permutation(totals)
    return Step(batch, sequence, past, totals)


def draw_total(node: NodeBuilder, longest: int) -> None:
    node.input("total_sequence_length", [longest] if node.sometimes("total is a vector", p=0.3) else longest)


def draw_cache_rows(node: NodeBuilder, before: int, after: int) -> int:
    """A cache that grows with each step, as symbolic models have, or a buffer of fixed length, as static ones."""
    if node.usually("cache grows", node.symbolic, not node.symbolic, p=0.1):
        return before
    return after + node.one_of("spare rows", 3, 0, 1, 16)


def _gqa_cache_type(node: NodeBuilder, heads: Heads) -> DType:
    types = np.int8, np.uint8, np.int8, np.uint8, ml_dtypes.float8_e4m3fn
    quantized = node.usually("cache type", None, *types, p=node.share_using("k_scale", 0.25))
    mode = node.one_of("quantization", "PER_TENSOR", "PER_CHANNEL") if quantized else "NONE"
    node.attribute("k_quant_type", mode)
    v_mode = node.usually("value quantization", mode, "PER_TENSOR", "PER_CHANNEL", p=0.05) if quantized else mode
    node.attribute("v_quant_type", v_mode)
    if quantized is None:
        return node.dtype("query")
    node.attribute("kv_cache_bit_width", 4 if quantized is np.uint8 else 8)
    for name, one in (("k_scale", mode), ("v_scale", v_mode)):
        shape = [1] if one == "PER_TENSOR" else [1, heads.kv, 1, heads.size]
        parts.draw_cache_scale(node, name, shape, np.dtype(quantized))
    return np.dtype(quantized)


def _gqa_scores(node: NodeBuilder, heads: Heads, step: Step, longest: int) -> None:
    parts.draw_scale(node, heads)
    parts.draw_softcap(node)
    parts.draw_sink(node, heads)
    node.option("smooth_softmax", 1, 1, 0, p=0.15)
    if node.has("attention_bias", p=0.2):
        batch, bias_heads = node.one_of("bias batch", step.batch, 1), node.one_of("bias heads", heads.query, 1)
        node.floats("attention_bias", [batch, bias_heads, step.sequence, longest], values=MODERATE)
        node.may_be_infinite("attention_bias", only_below=True)


@generator
def GroupQueryAttention(node: NodeBuilder) -> None:
    node.dtype("query", np.float32, *[np.float16] * 4, ml_dtypes.bfloat16, p=0.25)
    rotary = node.option("do_rotary", 1, default=0, p=0.45)
    heads = parts.draw_heads(node, rotary)
    causal = node.option("causal", 0, p=0.11)
    window = node.option("local_window_size", *((2, 1, 3, 4, 8, 17) if causal else ()), p=0.35)
    windowed = node.option("sliding_window_cache", *[1] * (window > 0), p=0.35)
    padded = causal and node.has("query_seqlens", p=0.08)
    reach = 0 if window < 0 or node.sometimes("the window may cover all", p=0.15) else window
    step = draw_step(node, heads, reach, batched_chunks=padded)
    tokens = [step.batch, step.sequence]
    # A layer that shares another's cache has no keys of its own: this step's are in the cache already.
    borrows = step.past > 0 and not (windowed or padded) and node.sometimes("borrows its keys", p=0.06)
    if borrows:
        node.floats("query", [*tokens, heads.query * heads.size], values=MODERATE)
        for name in ("key", "value"):
            node.floats(name, [step.batch, 0, heads.kv * heads.size])
    else:
        parts.draw_qkv(node, tokens, heads)

    cache_type = _gqa_cache_type(node, heads)
    if windowed:
        rows = window + node.one_of("rows beyond the window", 0, 1, 4)
        node.keep_fed("past_key", "past_value")
    else:
        rows = draw_cache_rows(node, step.longest if borrows else step.past, step.longest)
    needs_cache = windowed or padded or cache_type != node.dtype("query")
    if needs_cache or step.past or not node.sometimes("no past", p=0.25):
        for name in ("past_key", "past_value"):
            parts.draw_cache(node, name, [step.batch, heads.kv, rows, heads.size], cache_type)
    presents = 2 if windowed or padded else node.usually("present outputs", 2, 0, 0, 0, 0, 0, 1, p=0.11)
    node.output("present_key", presents > 0)
    node.output("present_value", presents > 1)

    totals, longest = step.totals, step.longest
    if padded:
        cached = np.maximum(totals - step.sequence, 0)
        valid = node.rng("query_seqlens").integers(cached == 0, step.sequence + 1)
        totals = cached + node.input("query_seqlens", valid, [step.batch])
        longest += node.usually("slack in the total", 0, 2, p=0.3) if rows >= longest + 2 else 0
    node.input("seqlens_k", totals - 1, [step.batch])
    draw_total(node, longest)

    if rotary:
        table_rows = parts.draw_rotation(node, heads.size, longest)
        if node.has("position_ids", p=0.3):
            node.input("position_ids", token_positions(node, tokens, table_rows - step.sequence + 1), tokens)
    if parts.draw_norms(node, heads, p=0.11):
        for name in ("q_norm_epsilon", "k_norm_epsilon"):
            node.option(name, 0.5, 1e-5, p=0.4)
    _gqa_scores(node, heads, step, longest)
    node.output("output_qk", node.option("qk_output", *(() if windowed else (1, 2)), p=0.12) > 0)


def _layouts(node: NodeBuilder, count: int, blocks: int) -> Array:
    """Causal block masks. Phi-3-small's keep the nearest blocks and every n-th column."""
    row, column, layout = np.arange(blocks)[:, None], np.arange(blocks), np.arange(count)[:, None, None]
    kept = {
        "local and strided": (row - column < node.one_of("local blocks", 1, 2)) | ((column + layout + 1) % 3 == 0),
        "random": node.rng("layouts").random((count, blocks, blocks)) < 0.5,
        "dense": np.ones((count, blocks, blocks), bool),
    }[node.usually("layout", "local and strided", "random", "random", "dense", p=0.5)]
    masks: Array = np.tril(kept | (row == column))
    return masks


@generator
def SparseAttention(node: NodeBuilder) -> None:
    node.dtype("query", np.float32, *[np.float16] * 4, ml_dtypes.bfloat16)
    rotary = node.option("do_rotary", 1, default=0, p=0.4)
    heads = parts.draw_heads(node, rotary, wide=0)  # its sequences are long already
    block = node.usually("block size", 16, 32, 32, 32, 64, 64, 128, p=0.2)
    node.attribute("sparse_block_size", block)
    full_blocks = node.one_of("full blocks", *{16: (1, 2, 3, 0), 32: (1, 2)}.get(block, (1,)))
    step = draw_step(node, heads, block * full_blocks, batched_chunks=True, ragged=0.25)
    parts.draw_qkv(node, [step.batch, step.sequence], heads)
    parts.draw_scale(node, heads)

    blocks = -(-step.longest // block) + node.one_of("spare blocks", 0, 1)
    rows = node.usually("cache rows", blocks * block, int(step.longest), p=0.3)
    node.keep_fed("past_key", "past_value")
    for name in ("past_key", "past_value"):
        parts.draw_cache(node, name, [step.batch, heads.kv, rows, heads.size], node.dtype("query"))
    masks = _layouts(node, node.one_of("layouts", *(n for n in (1, 2, 3, 4) if heads.query % n == 0)), blocks)
    columns = np.full((len(masks), masks.sum((1, 2)).max()), -1)
    for padded, mask in zip(columns, masks):
        padded[: mask.sum()] = np.nonzero(mask)[1]
    node.input("block_row_indices", np.pad(masks.sum(2).cumsum(1), [(0, 0), (1, 0)]), weight=True)
    node.input("block_col_indices", columns, weight=True)
    draw_total(node, step.longest)
    node.input("key_total_sequence_lengths", step.totals, [step.batch])
    if rotary:
        parts.draw_rotation(node, heads.size, blocks * block)


def _dynamic_types(node: NodeBuilder) -> DType:
    """Real models mix the float types in a few ways only. Returns the cache's."""
    query = node.dtype("query", np.float32, np.float16, ml_dtypes.bfloat16, p=0.6)
    mixed = query == ml_dtypes.bfloat16 and node.sometimes("float16 cache", p=0.3)
    node.dtype("value", query)
    as_bfloat16 = node.option("output_bf16", *[1] * (query == np.float16), p=0.25)
    node.dtype("cos_cache", ml_dtypes.bfloat16 if as_bfloat16 else query)
    return np.dtype(np.int8 if node.sometimes("int8 cache") else np.float16 if mixed else query)


@generator_except({"is_causal=other": "The schema allows only 1."})
def DynamicSparseAttention(node: NodeBuilder) -> None:
    cache_type = _dynamic_types(node)
    rotary = node.option("do_rotary", 1, p=0.4)
    heads = parts.draw_heads(node, rotary)
    node.option("is_causal")
    local = node.option("attention_mode", "local_plus_selected", p=0.45) != "selected_only"
    node.attribute("selected_kv_source", "auxiliary" if local else "main")
    window = node.one_of("window", 2, 1, 3, 8) if local else -1
    node.attribute("local_window_size", window)
    step = draw_step(node, heads, max(window, 0), batched_chunks=True, padding=False)
    tokens = [step.batch, step.sequence]
    parts.draw_qkv(node, tokens, heads)
    if step.past or cache_type != node.dtype("query") or not node.sometimes("no past", p=0.3):
        rows = step.longest + node.one_of("spare rows", 3, 0)
        for name in ("key", "value"):
            parts.draw_cache(node, f"past_{name}", [step.batch, heads.kv, rows, heads.size], cache_type)
            if cache_type == np.int8:
                parts.draw_cache_scale(node, f"{name}_scale", [heads.kv * heads.size], cache_type)
    node.input("seqlens_k", step.totals - 1, [step.batch])
    draw_total(node, step.longest)
    if node.has("committed_length", p=0.2):
        node.input("committed_length", step.totals - step.sequence, [step.batch])

    positions = step.totals[:, None] - step.sequence + np.arange(step.sequence)
    shared = node.option("auxiliary_kv_shared", *[1] * local, p=0.5)
    if local:
        length = node.length("auxiliary length", 17)
        for name in ("auxiliary_key", "auxiliary_value")[: 2 - shared]:
            node.floats(name, [step.batch, heads.kv, length, heads.size], values=MODERATE)
    parts.draw_selection(node, [np.arange(length if local else position + 1) for position in positions.flat])
    if rotary:
        table_rows = parts.draw_offset_rotation(node, heads, step.longest)
        if node.has("position_ids"):
            node.input("position_ids", token_positions(node, tokens, table_rows), tokens)
    parts.draw_norms(node, heads)
    parts.draw_scale(node, heads)
    parts.draw_sink(node, heads)
    node.option("smooth_softmax", 1, p=0.15)
    keeps_cache = not node.sometimes("no present", p=0.1)
    node.output("present_key", keeps_cache)
    node.output("present_value", keeps_cache)


@op_traits("GroupQueryAttention", "SparseAttention")
def _step_traits(case: Case) -> dict[str, str | bool]:
    sparse = case.op == "SparseAttention"
    totals = case["key_total_sequence_lengths"] if sparse else case["seqlens_k"] + 1
    longest, sequence, past = case["total_sequence_length"].item(), case["query"].shape[1], case.value("past_key")
    grows = past is not None and past.shape[2] < longest and not case.attributes.get("sliding_window_cache")
    return {
        "step": "prompt" if longest == sequence else "token" if sequence == 1 else "chunk",
        "cache": "none" if past is None else "grows" if grows else "fixed",
        "static past": not any(given.symbolic_axes and not given.constant for given in case.inputs[3:4] if given),
        "static query": not any(given.symbolic_axes and not given.constant for given in case.inputs[:1] if given),
        "as many tokens as heads": sequence == case.attributes["num_heads"] > 1,
        "32 queries or more": sequence >= 32,
        "ragged": bool((totals != longest).any()),
        "grouped": case.attributes["num_heads"] != case.attributes["kv_num_heads"],
    }
