"""Ops whose cache is a pool of pages, (pages, page size, heads, size), and whose tokens are packed without padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backends.oracle.attention.rules import (
    check_absent,
    check_distinct,
    check_given,
    check_switches,
    check_values,
    checked_lengths,
    per_head,
)
from backends.oracle.cached_attention import rules
from backends.oracle.cached_attention.parts import (
    Attention,
    CacheFormat,
    in_selection,
    in_window,
    normed,
    project_heads,
    rotated,
)
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import dtype_of
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import merge_heads, split_heads
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array, name_of


@dataclass(frozen=True)
class Request:
    number: int
    tokens: slice  # among the packed ones
    queries: Array  # their positions, as a column
    keys: Array  # the positions that lie in a mapped page
    slots: Array  # where those lie among the pool's rows

    def visible(self, causal: int, window: int = -1) -> Array:
        return ((self.keys <= self.queries) | (not causal)) & in_window(self.keys, self.queries, window)


@dataclass(frozen=True)
class Paging:
    offsets: Array
    past_lengths: Array
    block_table: Array
    page_size: int
    slot_mapping: Array | None

    @cached_property
    def owners(self) -> Array:
        return np.repeat(np.arange(len(self.past_lengths)), np.diff(self.offsets))

    @cached_property
    def positions(self) -> Array:
        positions: Array = np.arange(len(self.owners)) + (self.past_lengths - self.offsets[:-1])[self.owners]
        return positions

    @property
    def new_slots(self) -> Array:
        """Where this step's tokens are written; negative for those that are not."""
        return self._slots(self.owners, self.positions) if self.slot_mapping is None else self.slot_mapping

    def _slots(self, request: Array | int, positions: Array) -> Array:
        """Negative where the page is not mapped."""
        page, row = np.divmod(positions, self.page_size)
        slots: Array = self.block_table[request, page] * self.page_size + row
        return slots

    def written(self, pool: Bounded | Array, new: Bounded, form: CacheFormat, output: str) -> tuple[Bounded, Bounded]:
        """The pool with this step's tokens in it, and its rows as numbers: (heads, slots, size)."""
        heads, _, size = new.shape
        slots, codes = self.new_slots, form.unpacked(pool)
        page, row = np.divmod(slots[slots >= 0], self.page_size)
        codes[page, row, :, :size] = form.encoded(new.swapaxes(0, 1))[slots >= 0]
        codes = form.settled(codes, output)
        return form.packed(codes), form.decoded(codes[..., :size]).reshape(-1, heads, size).swapaxes(0, 1)

    def requests(self) -> Iterator[Request]:
        for number, (start, end) in enumerate(zip(self.offsets, self.offsets[1:])):
            if end > start:
                slots = self._slots(number, np.arange(self.past_lengths[number] + end - start))
                queries = self.positions[start:end, None]
                yield Request(number, slice(start, end), queries, np.flatnonzero(slots >= 0), slots[slots >= 0])


def _format(cache: str, quantization: str, scale: Bounded | None, heads: int, logical_type: str = "") -> CacheFormat:
    if scale is None or quantization == "NONE":
        return CacheFormat(dtype_of(cache))
    return CacheFormat(dtype_of(cache), scale.reshape(heads if scale.size > 1 else 1, -1), logical_type == "float4e2m1")


def _check_pool(node: Validity, side: str, name: str) -> None:
    packed = node[name].dtype == np.uint8
    node.shape(name, f"pages, page_size, kv_num_heads, {'(head_size + 1) // 2' if packed else 'head_size'}")
    rules.check_quantization(node, side, name)
    if getattr(node, f"{side}_quant_type") == "PER_CHANNEL":
        node.shape(f"{side}_scale", "kv_num_heads, 1, head_size")
    if node[name].itemsize == 1:
        node.computes(node.pages, node.page_size, node.kv_num_heads, node.head_size)


def _checked_paging(node: Validity) -> Paging:
    """Also names `most_new` and `longest`: the most tokens that one request brings, and then has."""
    node.require("page_size > 0")
    node.shape("past_seqlens", "batch")
    node.shape("cumulative_sequence_length", "batch + 1")
    node.shape("block_table", "batch, most_pages")
    node.shape("slot_mapping", "tokens")
    new, past = checked_lengths(node, "cumulative_sequence_length", node.tokens), node["past_seqlens"]
    node.within("past_seqlens", 0)
    totals = np.where(new > 0, past + new, 0)  # nothing of an idle request is read
    room = node.most_pages * node.page_size
    check_values(node, "the tokens of a request, which `block_table` has to map,", totals, 0, room)
    node.within("block_table", -1, node.pages - 1, np.arange(node.most_pages) * node.page_size < totals[:, None])
    node.within("slot_mapping", -1, node.pages * node.page_size - 1)
    offsets, mapping = node["cumulative_sequence_length"], node.case.value("slot_mapping")
    paging = Paging(offsets, past, node["block_table"], node.page_size, mapping)
    source = "block_table" if mapping is None else "slot_mapping"
    check_distinct(node, f"the slots that `{source}` gives the new tokens", paging.new_slots)
    rules.check_rotation(node, paging.positions)
    node.let(most_new=int(new.max(initial=0)), longest=int(totals.max(initial=0)))
    node.within("attention_metadata", 0)
    return paging


def _check_latent_heads(node: Validity) -> None:
    check_absent(node, "when `kv_cache_layout` is LATENT", "value", "value_cache")
    node.check(not node.wants("value_cache_out"), "`value_cache_out` must be absent when `kv_cache_layout` is LATENT")
    node.one_of("v_quant_type", "NONE", "PER_TENSOR", "PER_CHANNEL")
    node.require("num_heads > 0", "kv_num_heads == 1")
    node.shape("query", "tokens, hidden")
    node.let(packed_heads=node.num_heads + 1)
    node.let(head_size=per_head(node, "hidden", "num_heads" if node.has("key") else "packed_heads"))
    node.shape("key", "tokens, head_size")
    node.require("0 <= v_head_size <= head_size")
    node.check(
        node.v_head_size in (0, node.head_size) or node.scale is not None, "a narrower `v_head_size` needs `scale`"
    )


@validity_of("PagedAttention")
def _paged_attention(node: Validity) -> None:
    check_switches(node, "is_causal")
    node.one_of("kv_cache_layout", "SEPARATE", "LATENT")
    if node.kv_cache_layout == "LATENT":
        _check_latent_heads(node)
    else:
        check_given(node, "unless `kv_cache_layout` is LATENT", "value_cache")
        rules.check_heads(node, "tokens")
        node.require("v_head_size in (0, head_size)")
    rules.check_scoring(node)
    for side, name in (("k", "key_cache"), ("v", "value_cache")):
        if node.has(name):
            own = name_of(node[name].dtype).replace("_", "")
            node.one_of(f"{side}_cache_dtype", *(("int4", "float4e2m1") if own == "uint8" else ("", own)))
            _check_pool(node, side, name)
    node.require("rotary_offset % 8 == 0")
    _checked_paging(node)
    if node.shape("attention_metadata", "2", "3") is not None:  # 0 stands for an unknown bound
        node.let(attention_metadata=node["attention_metadata"].tolist())
        node.require("not 0 < attention_metadata[0] < most_new", "not 0 < attention_metadata[1] < longest")
    rules.computes_grouped(node, 1, node.most_new, node.longest)


@formula
def PagedAttention(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    key_cache: Bounded | Array,
    value_cache: Bounded | Array | None,
    cumulative_sequence_length: Array,
    past_seqlens: Array,
    block_table: Array,
    cos_cache: Bounded | None,
    sin_cache: Bounded | None,
    slot_mapping: Array | None,
    head_sink: Bounded | None,
    q_norm_weight: Bounded | None,
    k_norm_weight: Bounded | None,
    k_scale: Bounded | None,
    v_scale: Bounded | None,
    attention_metadata: Array | None,  # only hints
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    qk_norm_epsilon: float = 1e-6,
    kv_cache_layout: str = "SEPARATE",
    v_head_size: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    k_cache_dtype: str = "",
    v_cache_dtype: str = "",
) -> tuple[Bounded, Bounded, Bounded | None]:
    latent = kv_cache_layout == "LATENT"
    if latent and key is None:
        q, k = f.split(split_heads(query, num_heads + 1), [num_heads], axis=0)
    else:
        q, k, v = project_heads(query, key, key if latent else value, num_heads, kv_num_heads)
    paging = Paging(cumulative_sequence_length, past_seqlens, block_table, key_cache.shape[1], slot_mapping)
    q, k = normed(q, q_norm_weight, qk_norm_epsilon), normed(k, k_norm_weight, qk_norm_epsilon)
    if do_rotary:
        q, k = (rotated(x, cos_cache, sin_cache, paging.positions, rotary_interleaved, rotary_offset) for x in (q, k))

    form = _format("key_cache", k_quant_type, k_scale, kv_num_heads, k_cache_dtype)
    key_cache_out, keys = paging.written(key_cache, k, form, "key_cache_out")
    if latent or value_cache is None:
        value_cache_out, values = None, keys[..., : v_head_size or None]
    else:
        form = _format("value_cache", v_quant_type, v_scale, kv_num_heads, v_cache_dtype)
        value_cache_out, values = paging.written(value_cache, v, form, "value_cache_out")

    attention, output = Attention(scale or None, softcap, head_sink), f.zeros(*q.shape[:2], values.shape[-1])
    for one in paging.requests():
        visible = one.visible(is_causal, local_window_size)
        output[:, one.tokens] = attention(q[:, one.tokens], keys[:, one.slots], values[:, one.slots], visible)
    return merge_heads(output), key_cache_out, value_cache_out


@validity_of("SparsePagedAttention")
def _sparse_paged_attention(node: Validity) -> None:
    check_switches(node, "is_causal")
    node.one_of("auxiliary_cache_layout", "contiguous")
    rules.check_heads(node, "tokens")
    rules.check_scoring(node)
    _check_pool(node, "k", "key_cache")
    _check_pool(node, "v", "value_cache")
    paging = _checked_paging(node)
    node.shape("attention_metadata", "5")
    rules.check_auxiliary(node, "batch, auxiliary_rows, auxiliary_heads, head_size")
    keys, lengths = node.longest, paging.past_lengths + np.diff(paging.offsets)
    if node.selected_kv_source == "auxiliary":
        node.require("auxiliary_heads in (1, kv_num_heads)")
        node.shape("auxiliary_lengths", "batch")
        node.within("auxiliary_lengths", 0, node.auxiliary_rows)
        keys += node.auxiliary_rows
        lengths = (
            node["auxiliary_lengths"] if node.has("auxiliary_lengths") else np.full(node.batch, node.auxiliary_rows)
        )
    rules.check_selection(node, lengths[paging.owners])
    rules.computes_booleans(node, node.most_new, node.most_selected, keys)
    rules.computes_grouped(node, 1, node.most_new, keys)


@formula
def SparsePagedAttention(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    key_cache: Bounded | Array,
    value_cache: Bounded | Array,
    cumulative_sequence_length: Array,
    past_seqlens: Array,
    block_table: Array,
    slot_mapping: Array | None,
    selected_indices: Array,
    selected_counts: Array,
    auxiliary_key: Bounded | None,
    auxiliary_value: Bounded | None,
    auxiliary_lengths: Array | None,
    cos_cache: Bounded | None,
    sin_cache: Bounded | None,
    head_sink: Bounded | None,
    q_norm_weight: Bounded | None,
    k_norm_weight: Bounded | None,
    k_scale: Bounded | None,
    v_scale: Bounded | None,
    attention_metadata: Array | None,  # only hints
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 1,
    local_window_size: int = -1,
    attention_mode: str = "selected_only",
    selected_kv_source: str = "main",
    auxiliary_kv_shared: int = 0,
    auxiliary_cache_layout: str = "contiguous",
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    qk_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Bounded, Bounded, Bounded]:
    q, k, v = project_heads(query, key, value, num_heads, kv_num_heads)
    paging = Paging(cumulative_sequence_length, past_seqlens, block_table, key_cache.shape[1], slot_mapping)
    q, k = normed(q, q_norm_weight, qk_norm_epsilon), normed(k, k_norm_weight, qk_norm_epsilon)
    if do_rotary:
        q, k = (rotated(x, cos_cache, sin_cache, paging.positions, rotary_interleaved, rotary_offset) for x in (q, k))
    form = _format("key_cache", k_quant_type, k_scale, kv_num_heads)
    key_cache_out, keys = paging.written(key_cache, k, form, "key_cache_out")
    form = _format("value_cache", v_quant_type, v_scale, kv_num_heads)
    value_cache_out, values = paging.written(value_cache, v, form, "value_cache_out")

    attention, output = Attention(scale or None, softcap, head_sink), f.zeros(*q.shape)
    for one in paging.requests():
        k, v = keys[:, one.slots], values[:, one.slots]
        visible = one.visible(is_causal, local_window_size) & (attention_mode == "local_plus_selected")
        selection = selected_indices[one.tokens], selected_counts[one.tokens]
        if selected_kv_source == "main" or auxiliary_key is None:
            visible |= in_selection(one.keys, *selection) & one.visible(is_causal)
        else:
            length = auxiliary_key.shape[1] if auxiliary_lengths is None else auxiliary_lengths[one.number]
            k, v = (
                f.concatenate([main, extra[one.number, :length].swapaxes(0, 1).repeat(len(k) // extra.shape[2], 0)], 1)
                for main, extra in (
                    (k, auxiliary_key),
                    (v, auxiliary_key if auxiliary_value is None else auxiliary_value),
                )
            )
            visible = np.concatenate([visible, in_selection(np.arange(length), *selection)], axis=-1)
        output[:, one.tokens] = attention(q[:, one.tokens], k, v, visible)
    return merge_heads(output), key_cache_out, value_cache_out
