"""The rules of validity of linear attention and state-space layers."""

import numpy as np

from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.stateful import MOST_STEPS, check_capture, check_requests, read_metadata
from generators.dtypes import name_of


def _check_update_rule(node: Validity) -> None:
    node.one_of("update_rule", "linear", "gated", "delta", "gated_delta")
    for term, name in (("gated", "decay"), ("delta", "beta")):
        node.check(term not in node.update_rule or node.has(name), f"the update rule {node.update_rule} needs `{name}`")


@validity_of("LinearAttention")
def _linear_attention(node: Validity) -> None:
    _check_update_rule(node)
    node.at_least(1, "q_num_heads", "kv_num_heads")
    node.require(f"0 <= state_window <= {MOST_STEPS}")
    node.require("q_num_heads % kv_num_heads == 0 or kv_num_heads % q_num_heads == 0")
    node.shape("query", "batch, tokens, query_width")
    node.shape("key", "batch, tokens, key_width")
    node.shape("value", "batch, tokens, value_width")
    node.require("query_width > 0", "query_width % q_num_heads == 0", "value_width % kv_num_heads == 0")
    node.let(d_k=node.query_width // node.q_num_heads, d_v=node.value_width // node.kv_num_heads)
    # Several heads of values may share one of keys, as in Qwen3.5.
    node.require("key_width > 0", "key_width % d_k == 0", "kv_num_heads % (key_width // d_k) == 0")
    node.shape("past_state", "state_window, " * bool(node.state_window) + "batch, kv_num_heads, d_k, d_v")
    node.shape("decay", "batch, tokens, kv_num_heads | kv_num_heads * d_k")
    node.shape("beta", "batch, tokens, kv_num_heads | 1")
    states = node.tokens + 1 + node.state_window
    node.computes(node.batch, states, max(node.q_num_heads, node.kv_num_heads), node.d_k, node.d_v)


@validity_of("LinearAttentionGate")
def _linear_attention_gate(node: Validity) -> None:
    node.shape("a", "*rows, heads")
    node.shape("b", "*rows, heads")
    node.shape("dt_bias", "heads")
    node.shape("decay_scale", "heads")
    node.check(node.has("b") or not node.wants("beta"), "the output `beta` needs `b`")


def _check_delta_heads(node: Validity) -> None:
    """Names `leading`, which are the axes of the tokens, and the numbers and sizes of the heads."""
    node.together("key", "value")
    if node.has("key"):
        node.shape("query", "*leading, key_heads, d_k")
        node.shape("key", "*leading, key_heads, d_k")
        node.shape("value", "*leading, heads, d_v")
        node.require("d_k > 0")
    else:
        node.check(node.has("initial_state"), "a packed `query` needs `initial_state`")
        node.shape("query", "*leading, width")
        node.shape("initial_state", "_, heads, d_v, d_k")
        node.require("d_k > 0", "(width - heads * d_v) % (2 * d_k) == 0")
        node.let(key_heads=(node.width - node.heads * node.d_v) // (2 * node.d_k))
    node.check(len(node.leading) in (1, 2), f"`query` must have 1 or 2 axes of tokens, not {len(node.leading)}")
    node.require("0 < key_heads <= heads", "heads % key_heads == 0")


def _check_delta_requests(node: Validity) -> int:
    """Names `batch`, and returns the longest request's length."""
    tokens: int = node.leading[-1]
    if len(node.leading) == 2:
        node.check(not node.has("cu_seqlens"), "`cu_seqlens` needs packed tokens, without a batch axis")
        node.let(batch=node.leading[0])
        return tokens
    if node.has("cu_seqlens"):
        return check_requests(node, "cu_seqlens", tokens, shortest=0)
    node.check(node.has("initial_state"), "packed tokens need `cu_seqlens` or `initial_state`")
    node.shape("initial_state", "batch, heads, d_v, d_k")
    length: int = tokens // max(node.batch, 1)
    rule = f"without `cu_seqlens`, the {node.batch} requests of `initial_state` must share {tokens} tokens evenly"
    node.check(length * node.batch == tokens, rule)
    return length


def _check_delta_gates(node: Validity) -> None:
    node.one_of("gate_activation", "none", "softplus", "qwen", "sigmoid", "kda")
    node.one_of("beta_activation", "none", "sigmoid")
    per_key = node.shape("decay", "*leading, heads", "*leading, heads, d_k")
    node.shape("beta", "*leading, heads")
    for name in filter(node.has, ("decay", "beta")):
        rule = f"`{name}` must be float32 or of the type of `query`, not {name_of(node[name].dtype)}"
        node.check(node[name].dtype in (np.float32, node["query"].dtype), rule)
    node.shape("a_log", "heads")
    node.shape("dt_bias", "heads", *["heads, d_k", "heads * d_k"] * (per_key != 0))
    if node.gate_activation != "none" and "gated" in node.update_rule:
        rule = f"the gate activation {node.gate_activation} needs `a_log` and `dt_bias`"
        node.check(node.has("a_log") and node.has("dt_bias"), rule)
    if node.gate_activation in ("sigmoid", "kda"):
        node.require("gate_lower_bound < 0")


@validity_of("GatedDeltaNet")
def _gated_delta_net(node: Validity) -> None:
    _check_update_rule(node)
    node.one_of("qk_l2_norm", 0, 1)
    node.at_least(1, "chunk_size")
    _check_delta_heads(node)
    longest = _check_delta_requests(node)
    node.shape("initial_state", "batch, heads, d_v, d_k")
    _check_delta_gates(node)
    check_capture(node)
    node.shape("state_update_active", "1")
    node.computes(node.batch, longest + 1, node.heads, node.d_k, node.d_v)


@validity_of("GatedDeltaNetStateReplay")
def _state_replay(node: Validity) -> None:
    offsets = "source_offset destination_offset decay_offset key_offset delta_offset"
    read_metadata(node, f"{offsets} Hv Dv Dk Hk capacity kept_count")
    for name in ("source", "capsule", "destination"):
        node.shape(f"{name}_backing", f"{name}_size")
    node.require("min(Hv, Dv, Dk, Hk) > 0", "1 <= kept_count <= capacity")
    per_key = node.key_offset - node.decay_offset == node.capacity * node.Hv * node.Dk
    node.require(
        "source_offset + Hv * Dv * Dk <= source_size",
        "destination_offset + Hv * Dv * Dk <= destination_size",
        f"decay_offset + capacity * Hv{' * Dk' * per_key} <= capsule_size",
        "key_offset + capacity * Hk * Dk <= capsule_size",
        "delta_offset + capacity * Hv * Dv <= capsule_size",
    )
    node.computes(node.kept_count, node.Hv, node.Dk)


@validity_of("Mamba2Verify")
def _mamba2_verify(node: Validity) -> None:
    """A `state_row` outside the slots is valid: it gives NaN."""
    node.at_least(1, "heads", "n_groups")
    node.at_least(0, "epsilon")
    node.require("head_dim == 64", "d_state == 128", "heads % n_groups == 0")
    node.let(inner=node.heads * node.head_dim)
    node.let(channels=node.inner + 2 * node.n_groups * node.d_state)
    node.shape("projection", "rows, inner + channels + heads")
    node.shape("conv_state", "slots, channels, 3")
    node.shape("ssm_state", "slots, heads, d_state, head_dim")
    node.require("rows >= 1", "slots >= 1")
    node.shape("conv_weight", "channels, 4", "channels, 1, 4")
    node.shape("conv_bias", "channels")
    for name in ("dt_bias", "A_negative", "D"):
        node.shape(name, "heads")
    node.shape("norm_weight", "inner")
    node.scalar("state_row")
    node.computes(node.rows, node.channels, 4)
