"""Ops that choose which cache entries a sparse attention may read."""

from dataclasses import dataclass

import numpy as np

from generators.builder import NodeBuilder
from generators.choices import Free
from generators.ops import generator
from generators.ops.cached_attention.paged import Requests, draw_requests
from generators.ops.rotary import rotary_tables, table_length
from generators.values import Shape

# Constant or tiny tensors make all scores nearly equal, and then any selection is right.
_VARIED = ("normal", "positive", "ties", "sparse", "dominant")


@dataclass(frozen=True)
class Policy:
    pools_tokens: bool  # "qsa"; else "csa"
    ratio: int
    width: int  # of a selection
    heads: int
    size: int

    def buffered(self, tokens: int) -> int:
        """How many of a sequence's tokens wait in its buffer."""
        return tokens % self.ratio + self.ratio * (tokens >= self.ratio and not self.pools_tokens)


def _draw_policy(node: NodeBuilder) -> Policy:
    mode, ratio = node.one_of("policy", "qsa", "csa"), node.one_of("ratio", 2, 1, 3, 4)
    most = node.one_of("most selected", 2, 1, 3, 8)
    node.attribute("policy_mode", mode)
    node.attribute("compress_ratio", ratio)
    if mode == "qsa":
        node.attribute("token_budget", most * ratio)
    else:
        node.attribute("index_topk", most)
        node.option("head_weight_scale", 0.3, -1.0)  # only a sign can change the ranking
    node.option("scale", 0.3, -1.0)
    node.option("epsilon", 1e-5, 0.5)
    size = node.or_long("head size", node.usually("head size", 8, 2, 5, 16, 33, 128, p=0.5))
    for name in ("query_norm_weight", "key_norm_weight"):
        node.floats(name, [size], weight=True, values=_VARIED[:2])
    width = (most + 1) * ratio - 1 if mode == "qsa" else most
    return Policy(mode == "qsa", ratio, width, node.size("heads", 4), size)


def _draw_tables(node: NodeBuilder, policy: Policy, batch: int, positions: int) -> None:
    pairs = node.one_of("rotated pairs", policy.size // 2, max(policy.size // 4, 1))
    leading = [batch] * node.sometimes("tables for each sequence", p=0.3)
    rotary_tables(node, [*leading, table_length(positions), pairs * (2 if policy.pools_tokens else 1)])


def _draw_projections(node: NodeBuilder, policy: Policy, queries: Shape, keys: Shape) -> None:
    packed = policy.pools_tokens and node.sometimes("packed QK", p=0.3)
    node.floats("query", [*queries, (policy.heads + packed) * policy.size], values=_VARIED)
    if not policy.pools_tokens:
        node.floats("key", [*keys, 2 * policy.size], values=_VARIED)
        node.floats("gate", [*keys, 2 * policy.size], values=_VARIED)
        node.floats("position_bias", [policy.ratio, 2 * policy.size], weight=True, values=_VARIED)
        node.floats("head_weights", [*queries, policy.heads], values=_VARIED)
    elif not packed:
        node.floats("key", [*keys, policy.size], values=_VARIED)


@generator
def SparseAttentionIndexer(node: NodeBuilder) -> None:
    policy = _draw_policy(node)
    batch, sequence = node.batch(2), node.length("sequence", 5, tile=8)
    past = node.length("past", 33, tile=64) * policy.ratio + node.one_of(
        "tokens in the open block", *range(policy.ratio)
    )
    past = Free(0) if node.sometimes("first prompt", p=0.1) else past
    _draw_projections(node, policy, [batch, sequence], [batch, sequence])
    _draw_tables(node, policy, batch, past + sequence)
    rows = cached = past if policy.pools_tokens else Free(past // policy.ratio)
    if node.has("past_sequence_length", p=0.3):
        rows = cached + sequence + node.one_of("spare rows", 0, 3)
        node.input("past_sequence_length", [cached])
    node.floats("past_key", [batch, rows, policy.size], values=_VARIED)
    node.output("present_proj_buffer", not policy.pools_tokens)
    if not policy.pools_tokens:
        node.floats("past_proj_buffer", [2, batch, Free(policy.buffered(past)), 2 * policy.size], values=_VARIED)
        node.input("position_ids", np.tile(past + np.arange(sequence), (batch, 1)), [batch, sequence])
    elif node.has("mask", p=0.5):
        node.input("mask", node.rng("mask").random([batch, past + sequence]) < 0.8, [batch, past + sequence])


def _draw_state(node: NodeBuilder, policy: Policy, requests: Requests) -> None:
    batch, needed = Free(len(requests.past)), requests.longest // policy.ratio
    tight = max(int(requests.past.max()) // policy.ratio, 1)  # overflows if the longest request closes an entry
    capacity = node.usually("capacity", needed + 2, max(needed, 1), tight, p=0.35)
    node.attribute("state_capacity", capacity)
    wide = node.dtype("query").name == "bfloat16" and policy.pools_tokens and node.sometimes("float32 state", p=0.3)
    node.dtype("past_key_state", np.float32 if wide else node.dtype("query"))
    node.floats("past_key_state", [batch, capacity, policy.size], values=_VARIED)
    shape = [batch, 2 * policy.ratio - 1, policy.size * (1 if policy.pools_tokens else 2)]
    for name in ("past_kv_buffer", "past_gate_buffer")[: 2 - policy.pools_tokens]:
        node.floats(name, shape, values=_VARIED)
    node.input("past_state_lengths", [[n // policy.ratio, policy.buffered(n)] for n in requests.past], [batch, 2])
    node.output("present_gate_buffer", not policy.pools_tokens)

    captured = node.option("state_update_capacity", *[2, 8] * policy.pools_tokens, p=0.4)
    node.output("state_update", bool(captured))
    if captured:
        node.input("state_update_capture_count", node.rng("captures").integers(0, 10, batch), [batch])
        if node.has("state_update_active"):
            node.input("state_update_active", [node.usually("active", 1, 0)])


def _draw_rows(node: NodeBuilder, indices: str, counts: str, rows: int, width: int, unique: bool = False) -> None:
    """Valid prefixes of small indices, so that they overlap."""
    rng = node.rng(indices)
    lengths = node.input(counts, rng.integers(0, width + 1, rows), [rows])
    values = (
        rng.permuted(np.tile(np.arange(width), (rows, 1)), axis=1) if unique else rng.integers(0, 12, (rows, width))
    )
    padding = -1 if unique else node.usually(f"{indices} padding", -1, 99)
    node.input(indices, np.where(np.arange(width) < lengths[:, None], values, padding), [rows, width])


@generator
def PackedSparseAttentionIndexer(node: NodeBuilder) -> None:
    policy = _draw_policy(node)
    sharing = node.usually("index sharing", None, "refresh", "reuse", "reuse", p=0.3)
    requests = draw_requests(
        node, "cumulative_sequence_lengths", "past_sequence_lengths", 3 * policy.ratio, one_each=sharing == "reuse"
    )
    batch, queries, keys = Free(len(requests.past)), requests.tokens, requests.tokens
    node.output("indexshare_status", bool(sharing))
    width = policy.width + node.one_of("spare width", 2, 0) if sharing else 0
    node.attribute("max_output_entries", width)
    if sharing:
        state_policy = node.option("indexshare_state_policy", "hold", *["advance"] * (not policy.pools_tokens), p=0.5)
        node.input("indexshare_mode", [sharing == "reuse"])
        merged = batch if sharing == "reuse" else Free(0)
        _draw_rows(node, "merged_indices", "merged_counts", merged, width, unique=True)
        holds = policy.pools_tokens or state_policy == "hold"
        node.input("merged_status", np.full(merged, node.usually("merge status", 0, *[1, 2] * holds)), [merged])
        if sharing == "reuse":  # nothing is scored, and only a state that advances takes keys
            queries, keys = Free(0), Free(0 if holds else batch)
    _draw_projections(node, policy, [queries], [keys])
    _draw_tables(node, policy, batch, requests.longest)
    if not policy.pools_tokens:
        node.input("position_ids", requests.positions[:keys], [keys])
    _draw_state(node, policy, requests)


@generator
def PackedSparseAttentionIndexerMerge(node: NodeBuilder) -> None:
    rows, queries, width = node.length("rows", 4), node.length("queries", 6, empty=True), node.size("width", 33)
    mode, rng = node.one_of("policy", "append_range", "append_indices"), node.rng("metadata")
    node.attribute("policy_mode", mode)
    node.attribute("max_output_entries", node.usually("output width", 24, 4, 8, 129, p=0.5))
    _draw_rows(node, "base_indices", "base_counts", rows, width)
    beyond = node.sometimes("invalid metadata", p=0.15)
    chosen = rng.integers(-beyond, rows + beyond, queries)
    chosen[1:2] = rows - 1  # where tails go wrong
    node.input("base_row_indices", chosen, [queries])
    if mode == "append_range":
        starts = node.input("range_starts", rng.integers(-beyond, 14, queries), [queries])
        node.input("range_ends", starts + rng.integers(-beyond, 7, queries), [queries])
    else:
        _draw_rows(node, "additional_indices", "additional_counts", queries, node.size("additional width", 17))
