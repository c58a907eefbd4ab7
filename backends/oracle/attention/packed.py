"""Sequences that lie end to end without their padding."""

import numpy as np

from backends.oracle.attention.dot_product import attend, linear, padded_keys, split_qkv
from backends.oracle.attention.multi_head import biased_heads
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.evaluation import formula
from backends.oracle.core.layers import merge_heads
from generators.dtypes import Array


def padded(tokens: Bounded, token_offset: Array) -> Bounded:
    """(tokens, ...) to (batch, sequence, ...), with zeros for padding."""
    rows = f.zeros(token_offset.size, *tokens.shape[1:])
    rows[token_offset.ravel()[: len(tokens)]] = tokens
    return rows.reshape(*token_offset.shape, *tokens.shape[1:])


def _packed(sequences: Bounded, token_offset: Array, count: int) -> Bounded:
    return sequences.reshape(token_offset.size, sequences.shape[-1])[token_offset.ravel()[:count]]


def _within_sequences(
    qkv: list[Bounded], token_offset: Array, cumulative: Array, bias: Bounded | None, scale: float | None
) -> Bounded:
    batch, length = token_offset.shape
    padding = padded_keys(np.diff(cumulative), batch, length, length)
    attended = attend(*qkv, scale=scale, bias=bias, padding=padding, filter_value=-np.inf)
    return _packed(merge_heads(attended.context), token_offset, cumulative[-1])


@formula
def RemovePadding(input: Bounded, sequence_token_count: Array) -> tuple[Bounded, Array, Array, Array]:
    is_padding = np.arange(input.shape[1]) >= sequence_token_count[:, None]
    token_offset = np.argsort(is_padding, axis=None, kind="stable").reshape(is_padding.shape)
    cumulated = np.cumsum([0, *sequence_token_count])
    return input[~is_padding], token_offset, cumulated, np.array([sequence_token_count.max(initial=0)])


@formula
def RestorePadding(input: Bounded, token_offset: Array) -> Bounded:
    return padded(input, token_offset)


@formula
def PackedAttention(
    input: Bounded,
    weights: Bounded,
    bias: Bounded,
    token_offset: Array,
    cumulative_sequence_length: Array,
    attention_bias: Bounded | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float | None = None,
) -> Bounded:
    qkv = split_qkv(padded(linear(input, weights, bias), token_offset), num_heads, qkv_hidden_sizes)
    return _within_sequences(qkv, token_offset, cumulative_sequence_length, attention_bias, scale)


@formula
def PackedMultiHeadAttention(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    bias: Bounded | None,
    token_offset: Array,
    cumulative_sequence_length: Array,
    attention_bias: Bounded | None,
    *,
    num_heads: int,
    scale: float | None = None,
    mask_filter_value: float | None = None,  # there is no mask to fill
) -> Bounded:
    key, value = (None if x is None else padded(x, token_offset) for x in (key, value))
    qkv = biased_heads(padded(query, token_offset), key, value, bias, num_heads)
    return _within_sequences(qkv, token_offset, cumulative_sequence_length, attention_bias, scale)
