"""Sequences that lie end to end without their padding."""

import numpy as np

from backends.oracle.attention import rules
from backends.oracle.attention.dot_product import attend, linear, padded_keys, split_qkv
from backends.oracle.attention.multi_head import biased_heads
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import merge_heads
from backends.oracle.core.validity import Validity, validity_of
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


def check_token_offset(node: Validity) -> None:
    """It names each place of the padded batch once, those of the `tokens` first."""
    node.shape("token_offset", "batch, sequence")
    node.require("tokens <= batch * sequence")
    node.within("token_offset", 0, node.batch * node.sequence - 1)
    rules.check_distinct(node, "the elements of `token_offset`", node["token_offset"].ravel())


def _check_sequences(node: Validity) -> None:
    check_token_offset(node)
    node.shape("cumulative_sequence_length", "batch + 1")
    lengths = rules.checked_lengths(node, "cumulative_sequence_length", node.tokens)
    rules.check_values(node, "the steps of `cumulative_sequence_length`", lengths, 0, node.sequence)
    places = np.flatnonzero(np.arange(node.sequence) < lengths[:, None])
    node.check(
        np.array_equal(node["token_offset"].ravel()[: node.tokens], places),
        "`token_offset` must start with the places that `cumulative_sequence_length` gives right-padded sequences",
    )
    node.let(total=node.sequence)
    rules.check_attention_bias(node)
    rules.computes_attention(node)


@validity_of("RemovePadding")
def _remove_padding(node: Validity) -> None:
    node.shape("input", "batch, sequence, hidden")
    node.shape("sequence_token_count", "batch")
    node.within("sequence_token_count", 0, node.sequence)


@formula
def RemovePadding(input: Bounded, sequence_token_count: Array) -> tuple[Bounded, Array, Array, Array]:
    is_padding = np.arange(input.shape[1]) >= sequence_token_count[:, None]
    token_offset = np.argsort(is_padding, axis=None, kind="stable").reshape(is_padding.shape)
    cumulated = np.cumsum([0, *sequence_token_count])
    return input[~is_padding], token_offset, cumulated, np.array([sequence_token_count.max(initial=0)])


@validity_of("RestorePadding")
def _restore_padding(node: Validity) -> None:
    node.shape("input", "tokens, hidden")
    check_token_offset(node)
    node.computes(node.batch, node.sequence, node.hidden)


@formula
def RestorePadding(input: Bounded, token_offset: Array) -> Bounded:
    return padded(input, token_offset)


@validity_of("PackedAttention")
def _packed_attention(node: Validity) -> None:
    node.shape("input", "tokens, input_hidden")
    rules.check_projection(node, "weights")
    _check_sequences(node)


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


@validity_of("PackedMultiHeadAttention")
def _packed_multi_head_attention(node: Validity) -> None:
    node.together("key", "value")
    if node.has("key"):
        node.shape("query", "tokens, hidden")
        node.shape("key", "tokens, hidden")
        node.shape("value", "tokens, v_hidden")
        node.let(head_size=rules.per_head(node, "hidden"), v_head_size=rules.per_head(node, "v_hidden"))
    else:
        node.shape("query", "tokens, num_heads, 3, head_size")
        node.require("num_heads > 0", "head_size > 0")
        node.let(v_head_size=node.head_size)
    node.shape("bias", "num_heads * (2 * head_size + v_head_size)")
    _check_sequences(node)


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
