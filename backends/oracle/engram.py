"""Engram: embeddings looked up by hashed n-grams, and their gate."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import rms_normalized
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.stateful import check_capture, check_requests
from generators.dtypes import Array


def _hashes(
    ids: Array,
    segments: Array | None,
    multipliers: Array,
    vocab_sizes: Array,
    head_offsets: Array | None,
    eos_token_id: Array | None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> Array:
    """`ids` and `segments` begin with `max_ngram_size - 1` entries of history. Products wrap in the ids' dtype."""
    filler = pad_id if eos_token_id is None else eos_token_id.item()
    positions = np.arange(max_ngram_size - 1, ids.shape[-1])
    mix, mixes = ids[..., positions] * multipliers[0], []
    cut_off = np.zeros(mix.shape, bool)
    for shift in range(1, max_ngram_size):
        shifted = ids[..., positions - shift]
        if reset_on_eos and eos_token_id is not None:
            cut_off |= shifted == filler
        if segments is not None:
            cut_off |= segments[..., positions - shift] != segments[..., positions - shift + 1]
        mix = mix ^ np.where(cut_off, ids.dtype.type(filler), shifted) * multipliers[shift]
        mixes += [mix] * n_head_per_ngram
    hashes: Array = np.stack(mixes, -1) % vocab_sizes
    return hashes if head_offsets is None else hashes + head_offsets


def _history(past_ids: Array | None, batch: int, eos_token_id: Array | None, attributes: dict[str, Any]) -> Array:
    filler = attributes["pad_id"] if eos_token_id is None else eos_token_id.item()
    return np.full((batch, attributes["max_ngram_size"] - 1), filler) if past_ids is None else past_ids


def _check_hashing(node: Validity) -> None:
    node.at_least(2, "max_ngram_size")
    node.at_least(1, "n_head_per_ngram")
    limits = np.iinfo(node["input_ids"].dtype)
    node.check(limits.min <= node.pad_id <= limits.max, f"`pad_id` must fit {limits.dtype}, and is {node.pad_id}")
    node.shape("multipliers", "multiplier_count")
    node.require("multiplier_count >= max_ngram_size")
    for name in ("vocab_sizes", "head_offsets"):
        node.shape(name, "(max_ngram_size - 1) * n_head_per_ngram")
    node.within("vocab_sizes", 1)
    node.shape("past_ids", "batch, max_ngram_size - 1")
    node.scalar("eos_token_id")
    node.computes(node["input_ids"].size + node.batch, node["vocab_sizes"].size)


@validity_of("NGramHashMapping")
def _ngram_hash_mapping(node: Validity) -> None:
    node.shape("input_ids", "batch, tokens")
    node.shape("segment_ids", "batch, tokens")
    _check_hashing(node)
    node.within("head_offsets", 0)  # into a shared table; only the packed op defines a sum that wraps


@formula
def NGramHashMapping(
    input_ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    past_ids: Array | None,
    head_offsets: Array | None,
    eos_token_id: Array | None,
    segment_ids: Array | None,
    **attributes: Any,
) -> tuple[Array, Array]:
    past = _history(past_ids, len(input_ids), eos_token_id, attributes)
    ids = np.concatenate([past, input_ids], 1).astype(input_ids.dtype)
    if segment_ids is not None:  # the history belongs to the first token's segment
        segment_ids = np.concatenate([segment_ids[:, :1].repeat(past.shape[1], 1), segment_ids], 1)
    hashes = _hashes(ids, segment_ids, multipliers, vocab_sizes, head_offsets, eos_token_id, **attributes)
    return hashes, ids[:, input_ids.shape[1] :]


@validity_of("VarlenNGramHashMapping")
def _varlen_ngram_hash_mapping(node: Validity) -> None:
    node.shape("input_ids", "tokens")
    node.shape("segment_ids", "tokens")
    check_requests(node, "cumulative_sequence_length", node.tokens, shortest=1)
    _check_hashing(node)
    node.shape("past_segment_ids", "batch, max_ngram_size - 1")
    if node.has("past_segment_ids") or node.wants("present_segment_ids"):
        node.check(node.has("segment_ids"), "`past_segment_ids` and `present_segment_ids` need `segment_ids`")
    check_capture(node)


@formula
def VarlenNGramHashMapping(
    input_ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    cumulative_sequence_length: Array,
    past_ids: Array | None,
    head_offsets: Array | None,
    eos_token_id: Array | None,
    segment_ids: Array | None,
    past_segment_ids: Array | None,
    capture_count: Array | None,
    *,
    state_update_capacity: int = 0,
    **attributes: Any,
) -> tuple[Array, Array, Array | None, Array]:
    past = _history(past_ids, len(cumulative_sequence_length) - 1, eos_token_id, attributes)
    batch, history = past.shape
    hashes, present, present_segments = [], [], []
    updates = np.full((batch, state_update_capacity, history), attributes["pad_id"])
    for request, (start, end) in enumerate(pairwise(cumulative_sequence_length.tolist())):
        ids, segments = np.concatenate([past[request], input_ids[start:end]]).astype(input_ids.dtype), None
        if segment_ids is not None:
            earlier = np.full(history, segment_ids[start]) if past_segment_ids is None else past_segment_ids[request]
            segments = np.concatenate([earlier, segment_ids[start:end]])
            present_segments.append(segments[-history:])
        hashes.append(_hashes(ids, segments, multipliers, vocab_sizes, head_offsets, eos_token_id, **attributes))
        present.append(ids[-history:])
        for token in range(0 if capture_count is None else min(capture_count[request], len(updates[0]), end - start)):
            updates[request, token] = ids[token + 1 : token + 1 + history]
    return np.concatenate(hashes), np.stack(present), np.stack(present_segments) if present_segments else None, updates


@validity_of("EngramGate")
def _engram_gate(node: Validity) -> None:
    node.at_least(0, "epsilon")
    node.shape("key", "batch, tokens, branches, hidden")
    node.shape("query", "batch, tokens, branches, hidden")
    node.shape("value", "batch, tokens, hidden")
    for name in ("key_norm_scale", "query_norm_scale", "conv_norm_scale"):
        node.shape(name, "branches, hidden")
    if node.wants("gated_value_normed"):
        node.check(node.has("conv_norm_scale"), "the output `gated_value_normed` needs `conv_norm_scale`")


@formula
def EngramGate(
    key: Bounded,
    query: Bounded,
    value: Bounded,
    key_norm_scale: Bounded,
    query_norm_scale: Bounded,
    conv_norm_scale: Bounded | None,
    *,
    epsilon: float = 1e-5,
) -> tuple[Bounded, Bounded | None]:
    key, query = rms_normalized(key, epsilon) * key_norm_scale, rms_normalized(query, epsilon) * query_norm_scale
    dot = (key * query).sum(-1, keepdims=True) / math.sqrt(key.shape[-1])
    gate = f.sigmoid(f.monotone(lambda v: np.sign(v) * np.sqrt(np.maximum(np.abs(v), 1e-6)), dot, relative=3))
    gated = gate * value[..., None, :]
    return gated, None if conv_norm_scale is None else rms_normalized(f.stored(gated), epsilon) * conv_norm_scale
