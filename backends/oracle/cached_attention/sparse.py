"""Attention to a chosen part of a contiguous cache."""

import numpy as np

from backends.oracle.attention.rules import check_absent, check_given, check_switches, check_values, checked_lengths
from backends.oracle.cached_attention import rules
from backends.oracle.cached_attention.contiguous import cache_format, step_to
from backends.oracle.cached_attention.parts import (
    Attention,
    in_selection,
    normed,
    project_heads,
    rotated,
    sink_logits,
)
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, defect, dtype_of
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import merge_heads
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array, name_of

FIRST_POSITIONS_FOR_ALL = Diagnosis("all sequences get the first one's positions")
ONLY_LONGEST_RIGHT = Diagnosis("only the longest sequences are right")


def _block_mask(row_starts: Array, columns: Array) -> Array:
    """One layout, from its compressed rows."""
    blocks = len(row_starts) - 1
    mask = np.zeros((blocks, blocks), bool)
    mask[np.repeat(np.arange(blocks), np.diff(row_starts)), columns[: row_starts[-1]]] = True
    return mask


def _check_layouts(node: Validity) -> None:
    node.one_of("sparse_block_size", 16, 32, 64, 128)
    node.shape("block_row_indices", "layouts, row_starts")
    node.shape("block_col_indices", "layouts, most_blocks")
    node.let(max_blocks=node.row_starts - 1)
    node.require("layouts > 0", "num_heads % layouts == 0", "total_sequence_length <= max_blocks * sparse_block_size")
    node.require("most_blocks <= max_blocks * max_blocks")
    counts = checked_lengths(node, "block_row_indices")
    node.within("block_row_indices", 0, node.most_blocks)
    used = np.arange(node.most_blocks) < node["block_row_indices"][:, -1:]
    node.within("block_col_indices", 0, node.max_blocks - 1, used)
    rows = np.repeat(np.arange(counts.size), counts.ravel())
    blocks = np.sort(rows * node.max_blocks + node["block_col_indices"][used])
    node.check(np.diff(blocks).all(), "`block_col_indices` must not name a column twice in one row")
    rules.computes_booleans(node, node.layouts, node.max_blocks, node.max_blocks)


@validity_of("SparseAttention")
def _sparse_attention(node: Validity) -> None:
    rules.check_heads(node, "batch, sequence")
    for name in ("past_key", "past_value"):
        node.shape(name, "batch, kv_num_heads, past_rows, head_size")
    node.shape("key_total_sequence_lengths", "batch")
    step = rules.checked_step(node, node["key_total_sequence_lengths"], "`key_total_sequence_lengths`")
    node.require("total_sequence_length <= past_rows")
    _check_layouts(node)
    rules.check_rotation(node, rules.real_tokens(step, step.queries))
    rules.computes_grouped(node, node.batch, node.sequence, node.total_sequence_length)


@formula
def SparseAttention(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    past_key: Bounded,
    past_value: Bounded,
    block_row_indices: Array,
    block_col_indices: Array,
    total_sequence_length: Array,
    key_total_sequence_lengths: Array,
    cos_cache: Bounded | None,
    sin_cache: Bounded | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float | None = None,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Output, Output, Output]:
    q, k, v = project_heads(query, key, value, num_heads, kv_num_heads)
    step, rows = step_to(key_total_sequence_lengths, q.shape[2]), past_key.shape[2]
    if do_rotary:
        positions = step.queries[:1] if defect(FIRST_POSITIONS_FOR_ALL) else step.queries
        q, k = (rotated(x, cos_cache, sin_cache, positions, rotary_interleaved) for x in (q, k))
    keys, values = step.appended(past_key, k, rows), step.appended(past_value, v, rows)

    used = int(step.total.max(initial=0))
    layouts = np.array([_block_mask(*layout) for layout in zip(block_row_indices, block_col_indices)])
    of_head = np.arange(num_heads)[:, None, None] % len(layouts)
    in_layout = layouts[
        of_head, step.queries[:, None, :, None] // sparse_block_size, np.arange(used) // sparse_block_size
    ]
    k, v = (step.readable(cache[:, :, :used]) for cache in (keys, values))
    output = merge_heads(Attention(scale or None)(q, k, v, step.visible(used) & in_layout))
    unjudged, is_short = step.padding, (step.total < total_sequence_length.item())[..., None]
    if is_short.any() and not is_short.all() and defect(ONLY_LONGEST_RIGHT):
        unjudged = unjudged | is_short
    return Output(output, unjudged), Output(keys, step.unused(rows)), Output(values, step.unused(rows))


def _check_dynamic_caches(node: Validity) -> None:
    node.together("past_key", "past_value")
    for name in ("past_key", "past_value"):
        node.shape(name, "batch, kv_num_heads, past_rows, head_size")
    if not node.has("past_key"):
        node.let(past_rows=0)
    query, value, cache = (name_of(node[n if node.has(n) else "query"].dtype) for n in ("query", "value", "past_key"))
    node.check(cache in (query, "float16", "int8"), f"`past_key` must be {query}, float16 or int8, not {cache}")
    node.check(not node.output_bf16 or query == value == "float16", "`output_bf16` needs float16 `query` and `value`")
    if cache != "int8":
        check_absent(node, "unless the cache is int8", "key_scale", "value_scale")
        return
    for name in ("key_scale", "value_scale"):
        check_given(node, "for an int8 cache", name)
        node.shape(name, "kv_num_heads * head_size")
        node.check((np.isfinite(node[name]) & (node[name] > 0)).all(), f"`{name}` must be finite and positive")


@validity_of("DynamicSparseAttention")
def _dynamic_sparse_attention(node: Validity) -> None:
    check_switches(node, "smooth_softmax", "output_bf16")
    node.one_of("is_causal", 1)
    rules.check_heads(node, "batch, sequence")
    rules.check_scoring(node)
    _check_dynamic_caches(node)
    node.shape("seqlens_k", "batch")
    step = rules.checked_step(node, node["seqlens_k"].astype(np.int64) + 1, "the lengths `seqlens_k` + 1")
    cached = (step.total - step.new).ravel()
    check_values(node, "the tokens that `seqlens_k` counts in `past_key`", cached, 0, node.past_rows)
    node.shape("committed_length", "batch | 1")
    if not node.wants("validation_status"):  # which has a code for it
        node.within("committed_length", cached, cached)

    node.require("rotary_offset % 8 == 0")
    if node.shape("position_ids", "batch, sequence") is None:
        rules.check_rotation(node, rules.real_tokens(step, step.queries))
    else:
        rules.check_rotation(node, rules.real_tokens(step, node["position_ids"]), "`position_ids`")

    rules.check_auxiliary(node, "batch, kv_num_heads, auxiliary_rows, head_size")
    node.require("(attention_mode == 'local_plus_selected') == (selected_kv_source == 'auxiliary')")
    keys, lengths = max(node.past_rows, node.total_sequence_length), step.total.ravel()
    if node.selected_kv_source == "auxiliary":
        node.require("local_window_size > 0")
        keys, lengths = keys + node.auxiliary_rows, np.full(node.batch, node.auxiliary_rows)
    rules.check_selection(node, lengths.repeat(node.sequence))
    rules.computes_booleans(node, node.queries, node.most_selected, keys)
    rules.computes_grouped(node, max(node.batch, 1), node.sequence, keys)


@formula
def DynamicSparseAttention(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    past_key: Bounded | Array | None,
    past_value: Bounded | Array | None,
    auxiliary_key: Bounded | None,
    auxiliary_value: Bounded | None,
    selected_indices: Array,
    selected_counts: Array,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos_cache: Bounded | None,
    sin_cache: Bounded | None,
    position_ids: Array | None,
    q_norm_weight: Bounded | None,
    k_norm_weight: Bounded | None,
    head_sink: Bounded | None,
    committed_length: Array | None,
    key_scale: Bounded | None,
    value_scale: Bounded | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    is_causal: int = 1,
    local_window_size: int = -1,
    attention_mode: str = "selected_only",
    selected_kv_source: str = "main",
    auxiliary_kv_shared: int = 0,
    smooth_softmax: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    qk_norm_epsilon: float = 1e-6,
    output_bf16: int = 0,
) -> tuple[Output, Output, Output, Array]:
    q, k, v = project_heads(query, key, value, num_heads, kv_num_heads)
    batch, _, sequence, _ = q.shape
    step = step_to(seqlens_k + 1, sequence)
    rows = max(0 if past_key is None else past_key.shape[2], total_sequence_length.item())
    q, k = normed(q, q_norm_weight, qk_norm_epsilon), normed(k, k_norm_weight, qk_norm_epsilon)
    if do_rotary:
        positions = step.queries if position_ids is None else position_ids
        q, k = (rotated(x, cos_cache, sin_cache, positions, rotary_interleaved, rotary_offset) for x in (q, k))

    read, presents = [], []
    for name, new, past, cache_scale in (("key", k, past_key, key_scale), ("value", v, past_value, value_scale)):
        form = cache_format("query" if past is None else f"past_{name}", cache_scale, new.shape)
        cache = step.appended(None if past is None else form.unpacked(past), form.encoded(new), rows)
        cache = form.settled(cache, f"present_{name}")
        presents.append(step.present(cache, form))
        read.append(step.readable(form.decoded(cache)))

    def selected(length: int) -> Array:
        return in_selection(np.arange(length), selected_indices, selected_counts).reshape(batch, 1, sequence, length)

    visible = step.visible(rows, window=local_window_size) & (attention_mode == "local_plus_selected")
    if selected_kv_source == "main" or auxiliary_key is None:
        visible |= selected(rows) & step.visible(rows)
    else:
        extras = auxiliary_key, auxiliary_key if auxiliary_value is None else auxiliary_value
        read = [f.concatenate(pair, axis=2) for pair in zip(read, extras)]
        visible = np.concatenate([visible, selected(auxiliary_key.shape[2])], axis=-1)
    output = merge_heads(Attention(scale, sink=sink_logits(head_sink, smooth_softmax))(q, read[0], read[1], visible))
    dtype = "bfloat16" if output_bf16 else dtype_of("query")
    cursor_is_wrong = committed_length is not None and (committed_length != seqlens_k + 1 - sequence).any()
    return Output(output, step.padding, dtype), presents[0], presents[1], np.array([9 * cursor_is_wrong])
