"""The indexer for a padded batch."""

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.sparse_indexers import rules
from backends.oracle.sparse_indexers.indexer import Indexer, padded
from generators.dtypes import Array


@validity_of("SparseAttentionIndexer")
def _sparse_attention_indexer(node: Validity) -> None:
    rules.check_policy(node, of_qsa=("mask",), of_csa=("past_proj_buffer",))
    rules.check_projections(node, "batch, sequence", "batch, sequence")
    node.shape("past_key", "batch, past_rows, head_size")
    node.scalar("past_sequence_length")
    node.within("past_sequence_length", 0)
    shared, ratio = node.has("past_sequence_length"), node.compress_ratio
    cached = node["past_sequence_length"].item() if shared else node.past_rows
    if node.policy_mode == "qsa":
        new = node.sequence
        node.let(total=cached + new)
        node.shape("mask", "batch, total")
        node.check(not node.wants("present_proj_buffer"), "only the policy csa has the output `present_proj_buffer`")
        last_position, queries, entries = node.total - 1, 1, node.total // ratio
    else:
        if node.shape("past_proj_buffer", "2, batch, buffered, key_size") is None:
            node.let(buffered=0)
        node.require("buffered < 2 * compress_ratio")
        new = (node.buffered % ratio + node.sequence) // ratio
        last_position, queries, entries = (cached + new - 1) * ratio, node.sequence, cached + new
    if shared:
        node.let(past_sequence_length=cached, new_keys=new)
        node.require("past_sequence_length + new_keys <= past_rows")
    rules.check_tables(node, np.array([last_position] if new else [], int))
    rules.computes_ranking(node, queries, entries)
    node.computes(node.batch, node.sequence, node.width)
    node.computes(ratio, node.head_size)


@formula
def SparseAttentionIndexer(
    query: Bounded,
    key: Bounded | None,
    query_norm_weight: Bounded,
    key_norm_weight: Bounded,
    cos_cache: Bounded,
    sin_cache: Bounded,
    mask: Array | None,
    past_key: Bounded,
    gate: Bounded | None,
    position_bias: Bounded | None,
    head_weights: Bounded | None,
    position_ids: Array | None,
    past_sequence_length: Array | None,
    past_proj_buffer: Bounded | None,
    *,
    policy_mode: str,
    compress_ratio: int,
    token_budget: int = 0,
    index_topk: int = 0,
    epsilon: float = 1e-6,
    scale: float | None = None,
    head_weight_scale: float | None = None,
) -> tuple[Output, Output, Bounded | None]:
    tables = query_norm_weight, key_norm_weight, cos_cache, sin_cache
    indexer = Indexer(
        policy_mode == "qsa", compress_ratio, token_budget, index_topk, *tables, epsilon, scale, head_weight_scale
    )
    (batch, sequence, _), size = query.shape, key_norm_weight.size
    if key is None:
        query, key = query[..., :-size], query[..., -size:]
    cached = past_key.shape[1] if past_sequence_length is None else past_sequence_length.item()
    selections, buffer = [], None

    if indexer.pools_tokens:
        keys = f.concatenate([past_key[:, :cached], key], axis=1)
        for b in range(batch):
            for s, heads in enumerate(indexer.queries(query[b], cached + np.arange(sequence), b)):
                tokens = np.arange(cached + s + 1) if mask is None else np.flatnonzero(mask[b, : cached + s + 1])
                scores = indexer.scores(heads, indexer.pooled(keys[b, tokens], tokens, b))
                selections.append(indexer.selection(scores, tokens))
    else:
        assert gate is not None and position_bias is not None and head_weights is not None and position_ids is not None
        buffer = f.stack([key, gate])
        buffer = buffer if past_proj_buffer is None else f.concatenate([past_proj_buffer, buffer], axis=2)
        buffered, windows = buffer.shape[2] - sequence, buffer.shape[2] // compress_ratio
        keys = f.concatenate([past_key[:, :cached], f.zeros(batch, windows - buffered // compress_ratio, size)], axis=1)
        for b in range(batch):
            keys[b, cached:] = indexer.compressed(buffer[0, b], buffer[1, b], position_bias, buffered, cached, b)
            scores = indexer.scores(indexer.queries(query[b], position_ids[b], b), f.stored(keys[b]), head_weights[b])
            selections += [indexer.selection(row, np.arange(at + 1)) for row, at in zip(scores, position_ids[b])]
        buffer = buffer[:, :, indexer.spent(buffer.shape[2]) :]

    used = keys.shape[1]
    if past_sequence_length is not None:
        keys = f.concatenate([keys, past_key[:, used:]], axis=1)
    present_key = Output(keys, open=(np.arange(keys.shape[1]) >= used)[:, None])
    return padded(selections, batch, sequence, indexer.width), present_key, buffer
