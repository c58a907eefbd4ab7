"""Attention on queries, keys and values that are already projected."""

from functools import partial

import numpy as np

from backends.oracle.attention import rules
from backends.oracle.attention.caches import cross_keys, extended, extended_keys
from backends.oracle.attention.dot_product import FILTER_VALUE, attend, future_keys, padded_keys, split_qkv
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, Reading, defect, reading, wanted
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import split_heads
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array

CACHE_HAS_ITS_BIAS = Reading("a 4-D key and value have had their bias")
CACHE_GETS_BIAS = Reading("a 4-D key and value get their bias")
BIAS_BY_PROMPT = Diagnosis("indexes `attention_bias` by prompt instead of by beam")
PRESENT_OF_ZEROS = Diagnosis("returns a present of zeros")


def biased_heads(
    query: Bounded, key: Bounded | None, value: Bounded | None, bias: Bounded | None, heads: int
) -> list[Bounded]:
    """Queries, keys and values as (batch, heads, sequence, size), from any of their layouts."""
    if key is None:
        q, k, v = query.transpose(3, 0, 2, 1, 4) if query.ndim == 5 else split_qkv(query, heads)
    elif value is None:
        q, (k, v) = split_heads(query, heads), key.transpose(3, 0, 2, 1, 4)
    else:
        q, k, v = (x if x.ndim == 4 else split_heads(x, heads) for x in (query, key, value))
    if bias is None:
        return [q, k, v]
    hidden = heads * q.shape[-1]
    biased = [f.stored(x + b) for x, b in zip((q, k, v), split_qkv(bias[None], heads, [hidden, hidden]))]
    if key is not None and key.ndim == 4 and reading(CACHE_HAS_ITS_BIAS, CACHE_GETS_BIAS) == CACHE_HAS_ITS_BIAS:
        return [biased[0], k, v]
    return biased


def _bias_of_beams(bias: Bounded | None, beams: Array | None) -> Bounded | None:
    if bias is not None and beams is not None and defect(BIAS_BY_PROMPT):
        return bias[np.arange(len(bias)) // beams.shape[1]]
    return bias


def _check_operands(node: Validity, packed_qkv: str) -> None:
    """`query`, `key`, `value` and `bias` in any of their layouts. `packed_qkv` is the form of a `query` alone."""
    node.at_least(1, "num_heads")
    if not node.has("key"):
        rules.check_absent(node, "without `key`", "value")
        node.shape("query", packed_qkv)
        if node["query"].ndim == 3:
            node.let(packed_heads=3 * node.num_heads)
            node.let(head_size=rules.per_head(node, "qkv_hidden", "packed_heads"))
        node.let(keys=node.sequence, v_head_size=node.head_size)
    else:
        node.shape("query", "batch, sequence, hidden")
        node.let(head_size=rules.per_head(node, "hidden"))
        if not node.has("value"):
            node.check(node["key"].ndim == 5, "`value` must be given unless `key` holds keys and values packed")
            node.shape("key", "batch, keys, num_heads, 2, head_size")
            node.let(v_head_size=node.head_size)
        elif node.shape("key", "batch, keys, hidden", "batch, num_heads, keys, head_size"):
            node.shape("value", "batch, num_heads, keys, head_size")
            node.let(v_head_size=node.head_size)
        else:
            node.shape("value", "batch, keys, v_hidden")
            node.let(v_head_size=rules.per_head(node, "v_hidden"))
    node.require("head_size > 0")
    node.shape("bias", "num_heads * (2 * head_size + v_head_size)")


def _check_past_and_scores(node: Validity, shared: bool) -> None:
    node.together("past_key", "past_value")
    node.let(total=node.keys)
    if node.shape("past_key", "batch, num_heads, past_rows, head_size") is not None:
        node.shape("past_value", "batch, num_heads, past_rows, v_head_size")
        node.let(total=rules.checked_past_length(node, shared, node.keys) + node.keys)
        rules.check_beams(node, shared)
    rules.check_attention_bias(node)
    rules.computes_attention(node)


@validity_of("MultiHeadAttention")
def _multi_head_attention(node: Validity) -> None:
    rules.check_switches(node, "unidirectional")
    _check_operands(node, "batch, sequence, num_heads, 3, head_size")
    _check_past_and_scores(node, shared=node.has("past_sequence_length"))
    forms = rules.ENDS, rules.ENDS_AND_OFFSETS, rules.PER_KEY, "batch, keys", rules.PER_QUERY
    rules.check_mask(node, "key_padding_mask", *forms)


@formula
def MultiHeadAttention(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    bias: Bounded | None,
    key_padding_mask: Array | None,
    attention_bias: Bounded | None,
    past_key: Bounded | None,
    past_value: Bounded | None,
    past_sequence_length: Array | None,
    cache_indirection: Array | None,
    *,
    num_heads: int,
    scale: float | None = None,
    mask_filter_value: float = FILTER_VALUE,
    unidirectional: int = 0,
) -> tuple[Output, Output, Output, Output | None]:
    # CUDA hands a step of a beam search to the kernel of DecoderMaskedMultiHeadAttention.
    in_a_search = query.shape[1] == 1 and past_sequence_length is not None and cache_indirection is not None
    if in_a_search and key is not None and key.ndim == 4 and past_key is None:
        key = cross_keys(key)
    q, k, v = biased_heads(query, key, value, bias, num_heads)
    extend = partial(extended_keys, striped_by_spec=False) if in_a_search else extended
    keys = extend(past_key, k, past_sequence_length, cache_indirection)
    values = extended(past_value, v, past_sequence_length, cache_indirection)
    batch, queries, total = len(q), q.shape[2], keys.seen.shape[2]
    attended = attend(
        q,
        keys.seen,
        values.seen,
        scale=scale,
        bias=_bias_of_beams(attention_bias, cache_indirection),
        padding=padded_keys(key_padding_mask, batch, queries, total),
        future=future_keys(queries, total - k.shape[2], total) if unidirectional else None,
        filter_value=mask_filter_value,
    )
    if past_key is None and wanted("present_key") and defect(PRESENT_OF_ZEROS):
        keys, values = (extended(None, f.zeros(*x.shape)) for x in (k, v))
    return attended.output(), keys.output(), values.output(), attended.qk() if wanted("qk") else None


@validity_of("DecoderMaskedMultiHeadAttention")
def _decoder_masked_multi_head_attention(node: Validity) -> None:
    rules.check_switches(node, "past_present_share_buffer", "output_qk")
    node.check(node.output_qk or not node.wants("qk"), "the output `qk` needs `output_qk` 1")
    node.scalar("past_sequence_length", "beam_width")
    node.within("beam_width", 1)
    node.shape("query", "batch, 1, _")
    if node.has("key"):
        rules.check_given(node, "with `key`", "value")
        node.shape("key", "batch, 1, _", "batch, _, _, _")
    _check_operands(node, "batch, sequence, qkv_hidden")
    _check_past_and_scores(node, shared=node.past_present_share_buffer)
    rules.check_mask(node, "mask_index", rules.PER_KEY, "batch, keys")


@formula
def DecoderMaskedMultiHeadAttention(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    mask_index: Array | None,
    attention_bias: Bounded | None,
    past_key: Bounded | None,
    past_value: Bounded | None,
    past_sequence_length: Array | None,
    beam_width: Array | None,  # repeats the shape of `cache_indirection`
    cache_indirection: Array | None,
    bias: Bounded | None,
    *,
    num_heads: int,
    scale: float | None = None,
    mask_filter_value: float = FILTER_VALUE,
    past_present_share_buffer: int = 0,
    output_qk: int = 0,
) -> tuple[Output, Output, Output, Output | None]:
    if key is not None and key.ndim == 4 and past_key is None:
        key = cross_keys(key)
    q, k, v = biased_heads(query, key, value, bias, num_heads)
    filled = past_sequence_length if past_present_share_buffer else None
    keys = extended_keys(past_key, k, filled, cache_indirection)
    values = extended(past_value, v, filled, cache_indirection)
    attention_bias = _bias_of_beams(attention_bias, cache_indirection)
    padding = padded_keys(mask_index, len(q), 1, keys.seen.shape[2])
    attended = attend(
        q, keys.seen, values.seen, scale=scale, bias=attention_bias, padding=padding, filter_value=mask_filter_value
    )
    return attended.output(), keys.output(), values.output(), attended.qk() if wanted("qk") else None
