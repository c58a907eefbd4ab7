"""The indexer for packed requests with state of a fixed size, and the op that merges its selections."""

from itertools import pairwise

import numpy as np

from backends.oracle.attention.rules import check_absent, check_given, checked_lengths
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.sparse_indexers import rules
from backends.oracle.sparse_indexers.indexer import Indexer, Selection, padded
from generators.dtypes import Array

_INVALID, _OVERFLOW = 1, 2
_NOTHING = Selection(np.zeros(0, int))


def _state_status(pools_tokens: bool, ratio: int, lengths: Array, past: Array, new: Array, capacity: int) -> Array:
    entries, buffered = lengths.T
    valid = (past >= 0) & (entries >= 0) & (entries <= capacity) & (buffered >= 0) & (buffered < 2 * ratio)
    if pools_tokens:
        valid &= (entries == past // ratio) & (buffered == past % ratio)
    return np.select([~valid, entries + (buffered % ratio + new) // ratio > capacity], [_INVALID, _OVERFLOW])


def _filled(state: Bounded, lengths: Array, unchanged: Array) -> Output:
    return Output(state, open=((np.arange(state.shape[1]) >= lengths[:, None]) & ~unchanged[:, None])[..., None])


def _holds_state(reuses: bool, state_policy: str, pools_tokens: bool) -> bool:
    return reuses and (state_policy == "hold" or (state_policy == "default" and pools_tokens))


def _check_state(node: Validity) -> None:
    node.require("state_capacity > 0", "0 <= state_update_capacity <= 8")
    node.shape("past_key_state", "batch, state_capacity, head_size")
    for name in ("past_kv_buffer", "past_gate_buffer"):
        node.shape(name, "batch, 2 * compress_ratio - 1, key_size")
    node.shape("past_state_lengths", "batch, 2")
    node.shape("past_sequence_lengths", "batch")
    node.shape("cumulative_sequence_lengths", "batch + 1")
    node.shape("state_update_capture_count", "batch")
    node.scalar("state_update_active")
    if node.policy_mode == "csa":
        check_given(node, "when `policy_mode` is csa", "past_gate_buffer")
        node.check(not node.state_update_capacity, "only the policy qsa has a `state_update_capacity`")
    else:
        node.check(not node.wants("present_gate_buffer"), "only the policy csa has the output `present_gate_buffer`")
    if node.state_update_capacity:
        check_given(node, "when `state_update_capacity` is positive", "state_update_capture_count")


def _checked_reuse(node: Validity) -> bool:
    node.one_of("indexshare_state_policy", "default", "hold", "advance")
    node.scalar("indexshare_mode")
    node.within("indexshare_mode", 0, 1)
    if not (node.has("indexshare_mode") and node["indexshare_mode"].item()):
        node.require("max_output_entries == 0 or max_output_entries >= width")
        return False
    check_given(node, "when `indexshare_mode` is 1", "merged_indices", "merged_counts", "merged_status")
    node.at_least(1, "max_output_entries")
    node.shape("merged_indices", "batch, max_output_entries")
    for name in ("merged_counts", "merged_status"):
        node.shape(name, "batch")
    node.within("merged_status", 0, _OVERFLOW)
    merged = node["merged_status"] == 0
    node.within("merged_counts", 0, node.max_output_entries, merged)
    node.within(
        "merged_indices", 0, where=np.arange(node.max_output_entries) < (node["merged_counts"] * merged)[:, None]
    )
    return True


@validity_of("PackedSparseAttentionIndexer")
def _packed_sparse_attention_indexer(node: Validity) -> None:
    """Lengths of the past and of the state may be anything: the op answers wrong ones with a status."""
    rules.check_policy(node, ("state_update_capture_count", "state_update_active"), of_csa=("past_gate_buffer",))
    node.shape("past_sequence_lengths", "batch")
    reuses, pools_tokens, ratio = _checked_reuse(node), node.policy_mode == "qsa", node.compress_ratio
    # A selection that is reused needs no queries, and a state that is held no keys.
    rules.check_projections(node, "queries" if reuses and node.has("key") else "tokens", "tokens")
    _check_state(node)
    holds = _holds_state(reuses, node.indexshare_state_policy, pools_tokens)
    new = checked_lengths(node, "cumulative_sequence_lengths", None if holds else node.tokens) * (not holds)
    past, lengths = node["past_sequence_lengths"], node["past_state_lengths"].astype(np.int64)
    advances = (new > 0) & (_state_status(pools_tokens, ratio, lengths, past, new, node.state_capacity) == 0)
    closed = (lengths[:, 1] % ratio + new) // ratio
    entries = lengths[:, 0] + closed
    last_positions = (past + new - 1)[advances] if pools_tokens else (entries - 1)[advances & (closed > 0)] * ratio
    rules.check_tables(node, last_positions)
    rules.computes_ranking(node, new.max(initial=0), entries[advances].max(initial=0))
    node.computes(node.batch if reuses else node.tokens, node.max_output_entries or node.width)


@formula
def PackedSparseAttentionIndexer(
    query: Bounded,
    key: Bounded | None,
    query_norm_weight: Bounded,
    key_norm_weight: Bounded,
    cos_cache: Bounded,
    sin_cache: Bounded,
    cumulative_sequence_lengths: Array,
    past_sequence_lengths: Array,
    gate: Bounded | None,
    position_bias: Bounded | None,
    head_weights: Bounded | None,
    position_ids: Array | None,
    key_state: Bounded,
    kv_buffer: Bounded,
    gate_buffer: Bounded | None,
    state_lengths: Array,
    state_update_capture_count: Array | None,
    state_update_active: Array | None,
    indexshare_mode: Array | None,
    merged_indices: Array | None,
    merged_counts: Array | None,
    merged_status: Array | None,
    *,
    policy_mode: str,
    compress_ratio: int,
    state_capacity: int,
    token_budget: int = 0,
    index_topk: int = 0,
    epsilon: float = 1e-6,
    scale: float | None = None,
    head_weight_scale: float | None = None,
    state_update_capacity: int = 0,
    max_output_entries: int = 0,
    indexshare_state_policy: str = "default",
) -> tuple[Output, Array, Output, Output, Output | None, Array, Bounded, Array, Array]:
    tables = query_norm_weight, key_norm_weight, cos_cache, sin_cache
    indexer = Indexer(
        policy_mode == "qsa", compress_ratio, token_budget, index_topk, *tables, epsilon, scale, head_weight_scale
    )
    batch, _, size = key_state.shape
    if key is None:
        query, key = query[..., :-size], query[..., -size:]
    reuses = indexshare_mode is not None and bool(indexshare_mode.item())
    holds = _holds_state(reuses, indexshare_state_policy, indexer.pools_tokens)
    new = np.diff(cumulative_sequence_lengths) * (not holds)
    status = _state_status(
        indexer.pools_tokens, compress_ratio, state_lengths, past_sequence_lengths, new, state_capacity
    )
    if reuses and not holds and merged_status is not None:
        status = np.where(merged_status != 0, _INVALID, status)
    unchanged = (status != 0) | holds
    if not holds:
        state_lengths = np.clip(state_lengths, 0, [state_capacity, compress_ratio * (2 - indexer.pools_tokens) - 1])
    captures = state_update_capture_count if state_update_active is None or state_update_active.item() else None
    selections, state_update = [_NOTHING] * len(query), f.zeros(batch, state_update_capacity, size)

    for b, (start, end) in enumerate(pairwise(cumulative_sequence_lengths)):
        if unchanged[b]:
            continue
        first, buffered = state_lengths[b]
        keys = f.concatenate([kv_buffer[b, :buffered], key[start:end]])
        spent = indexer.spent(len(keys))
        if indexer.pools_tokens:
            positions = past_sequence_lengths[b] + np.arange(end - start)
            entries = indexer.pooled(keys, first * compress_ratio + np.arange(len(keys)), b)
            for token in range(0 if captures is None else min(captures[b], end - start, state_update_capacity)):
                block, place = divmod(buffered + token, compress_ratio)
                state_update[b, token] = entries[block] if place == compress_ratio - 1 else key[start + token]
        else:
            assert (
                gate is not None and gate_buffer is not None and position_bias is not None and position_ids is not None
            )
            positions, gates = position_ids[start:end], f.concatenate([gate_buffer[b, :buffered], gate[start:end]])
            entries = indexer.compressed(keys, gates, position_bias, buffered, first, b)
            gate_buffer[b, : len(keys) - spent] = gates[spent:]
        last = first + len(entries)
        key_state[b, first:last], kv_buffer[b, : len(keys) - spent] = entries, keys[spent:]
        state_lengths[b] = last, len(keys) - spent
        if not reuses:
            queries = indexer.queries(query[start:end], positions, b)
            scores = indexer.scores(
                queries, f.stored(key_state[b, :last]), None if head_weights is None else head_weights[start:end]
            )
            selections[start:end] = [indexer.selection(row, np.arange(at + 1)) for row, at in zip(scores, positions)]

    selection_status = np.zeros(len(query), int)
    if reuses:
        assert merged_indices is not None and merged_counts is not None and merged_status is not None
        selection_status = np.where(merged_status == 0, status != 0, merged_status)
        counts = merged_counts * (selection_status == 0)
        selections = [Selection(row[:count]) for row, count in zip(merged_indices, counts)]
    return (
        padded(selections, len(selections), max_output_entries or indexer.width),
        np.array([len(selection.indices) for selection in selections]),
        _filled(key_state, state_lengths[:, 0], unchanged),
        _filled(kv_buffer, state_lengths[:, 1], unchanged),
        None if gate_buffer is None else _filled(gate_buffer, state_lengths[:, 1], unchanged),
        state_lengths,
        state_update,
        selection_status,
        status,
    )


@validity_of("PackedSparseAttentionIndexerMerge")
def _merge(node: Validity) -> None:
    """The values may be anything: the op answers wrong ones with a status."""
    node.one_of("policy_mode", "append_range", "append_indices")
    node.require("1 <= max_output_entries <= 2**30")
    node.shape("base_indices", "rows, _")
    node.shape("base_counts", "rows")
    node.shape("base_row_indices", "queries")
    ranges, indices = ("range_starts", "range_ends"), ("additional_indices", "additional_counts")
    needed, unused = (ranges, indices) if node.policy_mode == "append_range" else (indices, ranges)
    check_given(node, f"when `policy_mode` is {node.policy_mode}", *needed)
    check_absent(node, f"when `policy_mode` is {node.policy_mode}", *unused)
    node.shape("additional_indices", "queries, _")
    for name in (*ranges, "additional_counts"):
        node.shape(name, "queries")
    node.computes(node.queries, node.max_output_entries)


@formula
def PackedSparseAttentionIndexerMerge(
    base_indices: Array,
    base_counts: Array,
    base_row_indices: Array,
    range_starts: Array | None,
    range_ends: Array | None,
    additional_indices: Array | None,
    additional_counts: Array | None,
    *,
    policy_mode: str,
    max_output_entries: int,
) -> tuple[Array, Array, Array]:
    def prefix(indices: Array, count: int) -> list[int] | None:
        return indices[:count].tolist() if 0 <= count <= len(indices) and (indices[:count] >= 0).all() else None

    def appended(query: int) -> list[int] | None:
        if policy_mode == "append_indices":
            assert additional_indices is not None and additional_counts is not None
            return prefix(additional_indices[query], additional_counts[query])
        assert range_starts is not None and range_ends is not None
        start, end = int(range_starts[query]), int(range_ends[query])
        # One entry more than fits is enough to overflow.
        return list(range(start, min(end, start + max_output_entries + 1))) if 0 <= start <= end else None

    merged = np.full((len(base_row_indices), max_output_entries), -1)
    status = np.zeros(len(merged), int)
    for query, row in enumerate(base_row_indices):
        base, more = (
            prefix(base_indices[row], base_counts[row]) if 0 <= row < len(base_counts) else None,
            appended(query),
        )
        if base is None or more is None:
            status[query] = _INVALID
        elif len(union := list(dict.fromkeys(base + more))) > max_output_entries:
            status[query] = _OVERFLOW
        else:
            merged[query, : len(union)] = union
    return merged, (merged >= 0).sum(axis=1), status
