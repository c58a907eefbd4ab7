"""Linear attention and state-space layers."""

import numpy as np

from generators.builder import NodeBuilder
from generators.choices import Free
from generators.ops import generator, generator_except
from generators.ops._packing import captured_prefix, packed_requests
from generators.values import MODERATE, Shape


def _tokens(node: NodeBuilder) -> Free:
    """One token to decode, a few to verify, or rarely enough to cross a chunk's end."""
    if node.sometimes("long", p=0.05):
        return node.length("tokens", 65, low=15, tile=64, p=0.25)
    return node.length("tokens", 5, tile=0)


def _unit_vectors(node: NodeBuilder, name: str, shape: Shape) -> np.ndarray:
    """The delta rule diverges on keys that are not L2-normalized."""
    vectors = node.rng(name).standard_normal(shape)
    unit: np.ndarray = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return unit


def _log_decay(node: NodeBuilder, shape: Shape, dtype: np.dtype | None = None) -> None:
    strength = node.usually("decay strength", 0.5, 0.01, 10.0, 100.0, 0.0, p=0.3)
    node.input("decay", -strength * node.rng("decay").random(shape), shape, dtype=dtype)


def _update_rate(node: NodeBuilder, shape: Shape, dtype: np.dtype | None = None) -> None:
    low, high = node.usually("update rates", (0, 1), (1, 1), (0, 2))
    node.input("beta", node.rng("beta").uniform(low, high, shape), shape, dtype=dtype)


def _recurrence_attributes(node: NodeBuilder) -> str:
    node.option("scale", 1.0, 0.3)
    node.option("chunk_size", 16, 32, p=0.15)
    rule: str = node.option("update_rule", "linear", "gated", "delta", p=0.5)
    return rule


@generator
def LinearAttention(node: NodeBuilder) -> None:
    dtype = node.dtype("query", np.float32, np.float16, "bfloat16", p=0.2)
    rule, window = _recurrence_attributes(node), node.option("state_window", 1, 2, 4, 8, p=0.1)
    batch, d_k, d_v = node.batch(), node.size("key size", 33), node.size("value size", 33)
    tokens = Free(0) if not window and node.sometimes("no tokens", p=0.02) else _tokens(node)
    q_heads, heads = node.one_of("heads", (1, 1), (2, 2), (3, 3), (2, 1), (4, 2), (1, 2), (2, 4))
    node.attribute("q_num_heads", q_heads)
    node.attribute("kv_num_heads", heads)
    node.floats("query", [batch, tokens, q_heads * d_k])
    shape = [batch, tokens, heads * d_k]
    if "delta" in rule:
        node.input("key", _unit_vectors(node, "key", [batch, tokens, heads, d_k]).reshape(shape), shape)
        _update_rate(node, [batch, tokens, node.usually("beta heads", heads, 1)])
    else:
        node.floats("key", shape)
    node.floats("value", [batch, tokens, heads * d_v])
    if "gated" in rule:
        _log_decay(node, [batch, tokens, heads * node.one_of("decay width", 1, d_k)])
    if node.has("past_state", p=0.7):
        state_dtype = node.usually("state dtype", dtype, np.dtype(np.float32))
        node.floats("past_state", [*[window] * bool(window), batch, heads, d_k, d_v], dtype=state_dtype)


@generator
def LinearAttentionGate(node: NodeBuilder) -> None:
    shape = [node.batch(), node.length("tokens", empty=True), node.size("heads", 65)]
    node.floats("a", shape, 3)
    node.floats("dt_bias", shape[-1:], weight=True)
    node.floats("decay_scale", shape[-1:], 4, weight=True, values=("negative", "normal", "zeros"))
    if node.wants("beta", p=0.7) or node.has("b", p=0.2):
        node.floats("b", shape, 3)


def _gated_delta_gates(node: NodeBuilder, rule: str, shape: Shape, d_k: int) -> None:
    heads = shape[-1]
    dtype = node.one_of("gate dtype", np.dtype(np.float32), node.dtype("query"))
    if "gated" in rule:
        per_key = node.sometimes("decay per key", p=0.35)
        decay_shape = [*shape, d_k] if per_key else shape
        activation = node.option("gate_activation", "softplus", "sigmoid", "softplus", "qwen", "kda", p=0.55)
        if activation in ("sigmoid", "kda"):
            node.option("gate_lower_bound", -1.0, -8.0, p=0.5)
        if activation == "none":
            _log_decay(node, decay_shape, dtype)
        else:
            node.floats("decay", decay_shape, dtype=dtype, values=MODERATE)
            node.floats("a_log", [heads], 0.5, weight=True, values=("normal", "negative", "zeros"))
            bias_shape = node.one_of("bias shape", [heads], [heads, d_k], [heads * d_k]) if per_key else [heads]
            node.floats("dt_bias", bias_shape, weight=True, values=MODERATE)
    if "delta" in rule:
        if node.option("beta_activation", "sigmoid", p=0.4) == "sigmoid":
            node.floats("beta", shape, 2, dtype=dtype)
        else:
            _update_rate(node, shape, dtype)


@generator
def GatedDeltaNet(node: NodeBuilder) -> None:
    rule, normalizes = _recurrence_attributes(node), node.option("qk_l2_norm", 1, p=0.5)
    d_k, d_v = node.size("key size", 33), node.size("value size", 33)
    q_heads, heads = node.one_of("heads", (1, 1), (2, 2), (1, 2), (2, 4), (1, 3))
    layout = node.one_of("layout", "batch axis", "ragged", "uniform")
    if layout == "ragged":
        shortest, longest = node.usually("shortest request", 1, 0), node.usually("long", 5, 65, p=0.1)
        batch, total = packed_requests(node, "cu_seqlens", longest, shortest)
        leading = [total]
    else:
        batch, tokens = node.batch(empty=False), _tokens(node)
        leading = [batch, tokens] if layout == "batch axis" else [batch * tokens]

    packed, qk_shape = node.sometimes("packed", p=0.25), [*leading, q_heads, d_k]
    if packed:
        rng, width = node.rng("query"), 2 * q_heads * d_k + heads * d_v
        qkv = rng.standard_normal([*leading, width])
        if not normalizes:
            qkv[..., q_heads * d_k : 2 * q_heads * d_k] = _unit_vectors(node, "key", qk_shape).reshape(*leading, -1)
        node.input("query", qkv, [*leading, width])
    else:
        node.floats("query", qk_shape)
        if "delta" in rule and not normalizes:
            node.input("key", _unit_vectors(node, "key", qk_shape), qk_shape)
        else:
            node.floats("key", qk_shape)
        node.floats("value", [*leading, heads, d_v])
    if packed or layout == "uniform" or node.has("initial_state", p=0.7):
        node.floats("initial_state", [batch, heads, d_v, d_k])
    _gated_delta_gates(node, rule, [*leading, heads], d_k)
    if captured_prefix(node, batch) and node.has("state_update_active"):
        node.input("state_update_active", [node.one_of("capture is active", 1, 0)])
    node.wants("final_state", p=0.8)


@generator
def GatedDeltaNetStateReplay(node: NodeBuilder) -> None:
    (Hk, Hv), Dv, Dk = node.one_of("heads", (1, 1), (2, 2), (1, 2), (2, 4)), node.size("Dv", 17), node.size("Dk", 33)
    capacity = node.size("capacity", 8)
    kept = min(node.size("kept", 8), capacity)
    starts = [node.one_of(f"{name} offset", 0, 1, 64) for name in ("source", "destination", "capsule")]
    widths = [Hv * node.one_of("decay width", 1, Dk), Hk * Dk, Hv * Dv]
    *sections, end = starts[2] + capacity * np.cumsum([0, *widths])
    spare = node.one_of("spare elements", 0, 5)
    node.floats("source_backing", [starts[0] + Hv * Dv * Dk + spare])
    capsule = node.rng("capsule").standard_normal(end + spare)
    capsule[sections[0] : sections[1]] = node.rng("decay").uniform(0.1, 1, capacity * widths[0])
    node.input("capsule_backing", capsule)
    node.floats("destination_backing", [starts[1] + Hv * Dv * Dk + spare])
    node.input("metadata", [*starts[:2], *sections, Hv, Dv, Dk, Hk, capacity, kept])


@generator_except({f"{name}=other": "the spec allows only the default" for name in ("head_dim", "d_state")})
def Mamba2Verify(node: NodeBuilder) -> None:
    head_dim, d_state = node.option("head_dim"), node.option("d_state")
    heads, groups = node.usually("heads and groups", (1, 1), (2, 1), (2, 2), (4, 2), p=0.5)
    node.attribute("heads", heads)
    node.attribute("n_groups", groups)
    node.option("epsilon", 1e-6, 10.0)
    node.option("time_step_min", 0.5, 0.0)
    rows, slots = node.length("rows", 4, tile=0), node.size("slots", 3)
    inner = heads * head_dim
    channels = inner + 2 * groups * d_state
    node.floats("projection", [rows, inner + channels + heads], values=MODERATE)
    node.floats("conv_state", [slots, channels, 3], values=MODERATE)
    node.floats("ssm_state", [slots, heads, d_state, head_dim], values=MODERATE)
    node.floats("conv_weight", node.one_of("weight shape", [channels, 4], [channels, 1, 4]), 0.5, weight=True)
    node.floats("conv_bias", [channels], 0.3, weight=True, values=MODERATE)
    node.floats("dt_bias", [heads], 2, weight=True)
    node.floats("A_negative", [heads], weight=True, values=["negative"])
    node.floats("D", [heads], weight=True)
    node.floats("norm_weight", [inner], weight=True)
    row = int(node.rng("state_row").integers(slots))
    node.input("state_row", [node.usually("state_row", row, -1, slots, p=0.05)])
