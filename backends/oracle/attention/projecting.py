"""Attention that projects its own queries, keys and values."""

import math
from typing import Any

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
from backends.oracle.core.evaluation import formula
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import split_heads
from backends.oracle.core.quantization import centered, integer_matmul
from generators.dtypes import Array

SCALE_FOLLOWS_INPUT = Diagnosis("the default `scale` follows the input")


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
