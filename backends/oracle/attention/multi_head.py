"""Attention on queries, keys and values that are already projected."""

import numpy as np

from backends.oracle.attention.caches import extended, extended_keys
from backends.oracle.attention.dot_product import FILTER_VALUE, attend, future_keys, padded_keys, split_qkv
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, Reading, defect, reading, wanted
from backends.oracle.core.evaluation import formula
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import split_heads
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
    q, k, v = biased_heads(query, key, value, bias, num_heads)
    keys = extended(past_key, k, past_sequence_length, cache_indirection)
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
