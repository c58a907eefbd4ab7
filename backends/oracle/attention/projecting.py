"""Attention that projects its own queries, keys and values."""

import math
from typing import Any

from backends.oracle.attention import rules
from backends.oracle.attention.caches import extended, extended_keys, stacked
from backends.oracle.attention.dot_product import (
    FILTER_VALUE,
    attend,
    future_keys,
    linear,
    neox_rotated,
    padded_keys,
    split_qkv,
)
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, defect
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import split_heads
from backends.oracle.core.quantization import centered, integer_matmul
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array

SCALE_FOLLOWS_INPUT = Diagnosis("the default `scale` follows the input")
_MASKS = (
    *(rules.ENDS, rules.ENDS_AND_STARTS, rules.ENDS_AND_OFFSETS),
    *(rules.PER_KEY, rules.ALL_KEYS_ALIKE, rules.PER_QUERY, rules.SQUARE),
)


def _check_self_attention(node: Validity, weights: str, *mask_forms: str) -> None:
    rules.check_switches(node, "unidirectional", "do_rotary", "past_present_share_buffer")
    node.shape("input", "batch, sequence, input_hidden")
    rules.check_projection(node, weights)
    if node.do_rotary:
        partly = node.case.attributes.get("rotary_embedding_dim")
        node.require("rotary_embedding_dim <= head_size" if partly else "head_size % 2 == 0")
    node.let(total=node.sequence)
    if node.shape("past", "2, batch, num_heads, past_rows, head_size") is not None:
        node.check(node.hidden == node.v_hidden, "with `past`, the three `qkv_hidden_sizes` must be equal")
        node.let(total=rules.checked_past_length(node, node.past_present_share_buffer, node.sequence) + node.sequence)
    rules.check_mask(node, "mask_index", *mask_forms)
    rules.computes_attention(node)


def _self_attention(
    qkv: list[Bounded],
    mask_index: Array | None,
    past: Bounded | None,
    *,
    attention_bias: Bounded | None = None,
    filled: Array | None = None,
    beams: Array | None = None,
    decoder_layout: bool = False,
    scale: float | None = None,
    mask_filter_value: float = FILTER_VALUE,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> tuple[Output, Output]:
    q, k, v = qkv
    past_key, past_value = (None, None) if past is None else past
    start = 0 if past is None else past.shape[3] if filled is None else filled.item()
    batch, queries, total = len(q), q.shape[2], start + q.shape[2]
    if do_rotary:
        q, k = neox_rotated(q, start, rotary_embedding_dim), neox_rotated(k, start, rotary_embedding_dim)
    keys = (extended_keys if decoder_layout else extended)(past_key, k, filled, beams)
    values = extended(past_value, v, filled, beams)
    attended = attend(
        q,
        keys.seen,
        values.seen,
        scale=scale,
        bias=attention_bias,
        padding=padded_keys(mask_index, batch, queries, total),
        future=future_keys(queries, start, total) if unidirectional else None,
        filter_value=mask_filter_value,
    )
    return attended.output(), stacked(keys, values)


@validity_of("Attention")
def _attention(node: Validity) -> None:
    node.one_of("rotary_embedding_dim", 0, 32, 64, 128)
    _check_self_attention(node, "weights", *_MASKS)
    rules.check_attention_bias(node)
    node.check(node.wants("present") or not node.has("past"), "`past` needs the output `present`")


@formula
def Attention(
    input: Bounded,
    weights: Bounded,
    bias: Bounded | None,
    mask_index: Array | None,
    past: Bounded | None,
    attention_bias: Bounded | None,
    past_sequence_length: Array | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> tuple[Output, Output]:
    qkv = split_qkv(linear(input, weights, bias), num_heads, qkv_hidden_sizes)
    size = input.shape[-1] // num_heads
    if not options.get("scale") and size != qkv[0].shape[-1] and defect(SCALE_FOLLOWS_INPUT):
        options["scale"] = size**-0.5 if size else math.nan
    filled = past_sequence_length if past_present_share_buffer else None
    return _self_attention(qkv, mask_index, past, attention_bias=attention_bias, filled=filled, **options)


@validity_of("QAttention")
def _q_attention(node: Validity) -> None:
    shared = node.has("past") and node.past_present_share_buffer
    node.check(not shared, "`past_present_share_buffer` must be 0, since no input tells how much of `past` is filled")
    _check_self_attention(node, "weight", *_MASKS)
    node.scalar("input_scale", "input_zero_point")
    for name in ("weight_scale", "weight_zero_point"):
        node.shape(name, "", "1", "qkv_hidden")


@formula
def QAttention(
    input: Array,
    weight: Array,
    bias: Bounded,
    input_scale: Bounded,
    weight_scale: Bounded,
    mask_index: Array | None,
    input_zero_point: Array | None,
    weight_zero_point: Array | None,
    past: Bounded | None,
    *,
    num_heads: int,
    past_present_share_buffer: int = 0,  # no input tells how much of such a buffer is filled
    **options: Any,
) -> tuple[Output, Output]:
    product = integer_matmul(Bounded(centered(input, input_zero_point)), input_zero_point, weight, weight_zero_point)
    qkv = f.stored(f.stored(product * f.stored(input_scale * weight_scale)) + bias)
    return _self_attention(split_qkv(qkv, num_heads), mask_index, past, **options)


@validity_of("DecoderMaskedSelfAttention")
def _decoder_masked_self_attention(node: Validity) -> None:
    node.scalar("past_sequence_length", "beam_width")
    node.within("beam_width", 1)
    node.shape("input", "batch, 1, input_hidden")
    _check_self_attention(node, "weights", rules.PER_KEY, rules.ALL_KEYS_ALIKE)
    rules.check_attention_bias(node)
    rules.check_beams(node, node.past_present_share_buffer)


@formula
def DecoderMaskedSelfAttention(
    input: Bounded,
    weights: Bounded,
    bias: Bounded,
    mask_index: Array | None,
    past: Bounded,
    attention_bias: Bounded | None,
    past_sequence_length: Array,
    beam_width: Array | None,  # repeats the shape of `cache_indirection`
    cache_indirection: Array | None,
    *,
    num_heads: int,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> tuple[Output, Output]:
    return _self_attention(
        split_qkv(linear(input, weights, bias), num_heads),
        mask_index,
        past,
        attention_bias=attention_bias,
        filled=past_sequence_length if past_present_share_buffer else None,
        beams=cache_indirection,
        decoder_layout=True,
        **options,
    )


@validity_of("DecoderAttention")
def _decoder_attention(node: Validity) -> None:
    """One graph serves all steps, so an input that the flags switch off may have any shape."""
    node.shape("query", "sequence, batch, hidden")
    node.shape("key", "keys, batch, hidden")
    size = rules.per_head(node, "hidden")
    node.let(head_size=size, v_head_size=size)
    node.shape("q_weight", "hidden, hidden")
    node.shape("kv_weight", "hidden, 2 * hidden")
    node.shape("bias", "3 * hidden")
    node.scalar("static_kv", "use_past", "has_layer_state", "has_key_padding_mask")
    is_cross = node["static_kv"].item()
    node.let(total=node.keys if is_cross else node.sequence)
    if node["use_past"].item() and node["has_layer_state"].item():
        rules.check_given(node, "when `use_past` and `has_layer_state` are true", "key_cache", "value_cache")
        for name in ("key_cache", "value_cache"):
            node.shape(name, "batch, num_heads, past_rows, head_size")
        node.let(total=node.past_rows + (0 if is_cross else node.sequence))
    if node["has_key_padding_mask"].item():
        rules.check_given(node, "when `has_key_padding_mask` is true", "key_padding_mask")
        node.shape("key_padding_mask", rules.PER_KEY)
    rules.computes_attention(node)


@formula
def DecoderAttention(
    query: Bounded,
    key: Bounded,
    q_weight: Bounded,
    kv_weight: Bounded,
    bias: Bounded,
    key_padding_mask: Array | None,
    key_cache: Bounded | None,
    value_cache: Bounded | None,
    static_kv: Array,
    use_past: Array,
    has_layer_state: Array,
    has_key_padding_mask: Array,
    *,
    num_heads: int,
    mask_filter_value: float = FILTER_VALUE,
) -> tuple[Output, Bounded, Bounded]:
    q_bias, kv_bias = f.split(bias, [q_weight.shape[1]])
    q = split_heads(linear(query.swapaxes(0, 1), q_weight, q_bias), num_heads)
    source = key if static_kv.item() else query
    k, v = (split_heads(half, num_heads) for half in f.split(linear(source.swapaxes(0, 1), kv_weight, kv_bias), 2))
    if use_past.item() and has_layer_state.item() and key_cache is not None and value_cache is not None:
        k = key_cache if static_kv.item() else f.concatenate([key_cache, k], axis=2)
        v = value_cache if static_kv.item() else f.concatenate([value_cache, v], axis=2)
    padding = key_padding_mask[:, None, None] if key_padding_mask is not None and has_key_padding_mask.item() else None
    return attend(q, k, v, padding=padding, filter_value=mask_filter_value).output(sequence_axis=0), k, v
