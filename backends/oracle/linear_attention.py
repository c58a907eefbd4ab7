"""Linear attention and state-space layers: recurrences on a matrix of state for each head."""

import math

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import (
    Diagnosis,
    Reading,
    current,
    declared_dtype,
    defect,
    dtype_of,
    reading,
    the_case,
)
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import rms_normalized
from backends.oracle.core.nonlinear import silu
from generators.dtypes import Array

EPSILON_BY_GATE = Reading("the L2 norm's epsilon follows the gate")
EPSILON_ALWAYS_LARGE = Reading("the L2 norm's epsilon is 1e-6")
HEADS_IN_TURN = Diagnosis("shares heads in turn instead of in groups")


def _norm(x: Array, axis: int) -> Array:
    norm: Array = np.sqrt(np.sum(x * x, axis, keepdims=True))
    return norm


def _scan(
    state: Bounded, key: Bounded, value: Bounded, decay: Bounded | None, beta: Bounded | None
) -> tuple[Bounded, Bounded]:
    """S = decay * S; delta = beta * (v - Sᵀk), or v without `beta`; S += k ⊗ delta.

    The state is (batch, heads, d_k, d_v) and the others are (batch, tokens, heads, size). Returns the deltas, and the
    states from before the first token on.
    """
    states, deltas = [state], []
    # Radii carried element by element would grow exponentially, though the delta rule does not stretch an error.
    # So the length of each column's error is carried instead.
    drift = _norm(state.radius, -2)
    for t in range(key.shape[1]):
        state, k, delta = Bounded(state.value), key[:, t, :, :, None], value[:, t, :, None, :]
        if decay is not None:
            state = decay[:, t, :, :, None] * state
            drift = drift * abs(decay[:, t, :, :, None]).ends()[2].max(-2, keepdims=True)
        carried = np.zeros(())
        if beta is not None:
            rate, length = beta[:, t, :, :, None], _norm(k.value, -2)
            delta = rate * (delta - k.swapaxes(-1, -2) @ state)
            carried = np.abs(rate.value) * length * drift
            drift = drift * np.maximum(1, np.abs(1 - rate.value * length**2))
        update = k * delta
        state = state + update
        # Kernels add a chunk's updates up first, so a sum that happens to be exact in this order need not be in theirs.
        reordered = current().arithmetic.unit * (np.abs(state.value) + np.abs(update.value))
        drift = drift + _norm(np.maximum(state.radius, reordered), -2)
        states.append(Bounded(state.value, drift))
        deltas.append(delta.widened(carried)[:, :, 0])
    return f.stack(deltas, 1) if deltas else value, f.stack(states, 1)


def _read(query: Bounded, states: Bounded, scale: float) -> Bounded:
    """scale * qᵀS for each token. Heads of the kind that there are fewer of are shared."""
    heads = max(query.shape[2], states.shape[2])
    query, states = _shared(query, heads), _shared(states, heads)
    if not scale:
        scale = 1 / math.sqrt(query.shape[-1])
    return f.einsum("bthk,bthkv->bthv", query, states) * scale


def _shared(x: Bounded, heads: int) -> Bounded:
    if x.shape[2] != heads and defect(HEADS_IN_TURN):
        return x[:, :, np.arange(heads) % x.shape[2]]
    return x[:, :, np.arange(heads) * x.shape[2] // heads]


def _by_head(x: Bounded, heads: int) -> Bounded:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


@formula
def LinearAttention(
    query: Bounded,
    key: Bounded,
    value: Bounded,
    past_state: Bounded | None,
    decay: Bounded | None,
    beta: Bounded | None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    state_window: int = 0,
    chunk_size: int = 64,
) -> tuple[Bounded, Output]:
    query, value = _by_head(query, q_num_heads), _by_head(value, kv_num_heads)
    (batch, tokens, _, d_k), d_v = query.shape, value.shape[-1]
    key = _shared(_by_head(key, key.shape[-1] // d_k), kv_num_heads)
    if past_state is None:
        state = f.zeros(batch, kv_num_heads, d_k, d_v)
    else:
        state = past_state[-1] if state_window else past_state
    decay = f.exp(_by_head(decay, kv_num_heads)) if decay is not None and "gated" in update_rule else None
    beta = beta[..., None] if beta is not None and "delta" in update_rule else None
    states = _scan(state, key, value, decay, beta)[1]
    output = _read(query, states[:, 1:], scale)
    present = states[:, -1]
    if state_window:
        present = f.concatenate([f.zeros(state_window, *state.shape), states[:, 1:].swapaxes(0, 1)])[-state_window:]
    return (
        output.reshape(batch, tokens, output.shape[2] * d_v),
        Output(
            present,
            dtype=declared_dtype("present_state", dtype_of("query"))
            if the_case().value("past_state") is None
            else None,
        ),
    )


@formula
def LinearAttentionGate(
    a: Bounded, dt_bias: Bounded, decay_scale: Bounded, b: Bounded | None
) -> tuple[Bounded, Bounded | None]:
    return decay_scale * f.softplus(a + dt_bias), None if b is None else f.sigmoid(b)


def _log_decay(raw: Bounded, a_log: Bounded, dt_bias: Bounded, activation: str, lower_bound: float) -> Bounded:
    rate, biased = f.exp(a_log)[:, None], raw + dt_bias.reshape(len(a_log), -1)
    if activation in ("sigmoid", "kda"):
        return lower_bound * f.sigmoid(rate * biased)
    return -rate * f.softplus(biased)


def _l2_normalized(x: Bounded, gate_activation: str) -> Bounded:
    large = gate_activation in ("sigmoid", "kda") or reading(EPSILON_BY_GATE, EPSILON_ALWAYS_LARGE) != EPSILON_BY_GATE
    return x / f.sqrt(f.square(x).sum(-1, keepdims=True) + (1e-6 if large else 1e-12))


def _transitions(factors: list[Bounded], counts: Array, capacity: int) -> Output:
    """The first `counts` tokens of each factor, padded to `capacity` and laid out one factor after the other."""
    parts, unused = [], []
    for factor in factors:
        batch, width = len(factor), math.prod(factor.shape[2:])
        padded = f.concatenate([factor.reshape(batch, factor.shape[1], width), f.zeros(batch, capacity, width)], 1)
        parts.append(padded[:, :capacity].reshape(batch, capacity * width))
        unused.append((np.arange(capacity) >= counts[:, None]).repeat(width, 1))
    open_elements = np.concatenate(unused, 1)
    return Output(f.where(open_elements, 0, f.concatenate(parts, 1)), open=open_elements)


@formula
def GatedDeltaNet(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    cu_seqlens: Array | None,
    decay: Bounded | None,
    beta: Bounded | None,
    initial_state: Bounded | None,
    a_log: Bounded | None,
    dt_bias: Bounded | None,
    capture_count: Array | None,
    state_update_active: Array | None,
    *,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    state_update_capacity: int = 0,
    chunk_size: int = 64,
) -> tuple[Bounded, Bounded, Output]:
    if key is None or value is None:
        assert initial_state is not None
        _, heads, d_v, d_k = initial_state.shape
        width = (query.shape[-1] - heads * d_v) // 2
        query, key, value = f.split(query, [width, 2 * width])
        query, key, value = _by_head(query, width // d_k), _by_head(key, width // d_k), _by_head(value, heads)
    *leading, heads, d_v = value.shape
    total, d_k = math.prod(leading), query.shape[-1]
    if cu_seqlens is None:
        batch = leading[0] if initial_state is None else len(initial_state)
        cu_seqlens = np.arange(batch + 1) * (total // max(batch, 1))
    lengths = np.diff(cu_seqlens)
    real = np.arange(lengths.max(initial=0)) < lengths[:, None]

    def by_request(x: Bounded, padding: float = 0) -> Bounded:
        """(batch, tokens, heads, size). A padded token leaves the state as it is."""
        padded = Bounded(np.full((*real.shape, *x.shape[-2:]), padding))
        padded[real] = x.reshape(total, *x.shape[-2:])
        return padded

    if qk_l2_norm:
        query, key = _l2_normalized(query, gate_activation), _l2_normalized(key, gate_activation)
    if decay is not None and "gated" in update_rule:
        decay = decay[..., None] if decay.ndim < value.ndim else decay
        if gate_activation != "none":
            assert a_log is not None and dt_bias is not None
            decay = _log_decay(decay, a_log, dt_bias, gate_activation, gate_lower_bound)
        decay = by_request(f.exp(decay), padding=1)
    else:
        decay = None
    if beta is not None and "delta" in update_rule:
        beta = by_request((f.sigmoid(beta) if beta_activation == "sigmoid" else beta)[..., None])
    else:
        beta = None
    state = f.zeros(len(lengths), heads, d_k, d_v) if initial_state is None else initial_state.swapaxes(2, 3)
    key = by_request(key)
    deltas, states = _scan(state, _shared(key, heads), by_request(value), decay, beta)
    output = _read(by_request(query), states[:, 1:], scale)[real].reshape(*value.shape)

    factors = [Bounded(np.ones((*real.shape, heads))) if decay is None else decay, key, deltas]
    counts = lengths if capture_count is None else np.minimum(capture_count, lengths)
    update = _transitions(factors, counts, state_update_capacity)
    if state_update_active is not None and not state_update_active.item():
        update = Output(f.zeros(*update.values.shape))
    return output, states[:, -1].swapaxes(2, 3), update


def _view(backing: Bounded, offset: int, *shape: int) -> Bounded:
    return backing[offset : offset + math.prod(shape)].reshape(*shape)


@formula
def GatedDeltaNetStateReplay(source: Bounded, capsule: Bounded, destination: Bounded, metadata: Array) -> Bounded:
    from_offset, to_offset, decay_offset, key_offset, delta_offset, Hv, Dv, Dk, Hk, capacity, kept = metadata.tolist()
    per_key = key_offset - decay_offset == capacity * Hv * Dk
    decay = _view(capsule, decay_offset, kept, Hv, 1, Dk if per_key else 1)
    key = _view(capsule, key_offset, kept, Hk, 1, Dk)[:, np.arange(Hv) * Hk // Hv]
    delta = _view(capsule, delta_offset, kept, Hv, Dv, 1)
    state = _view(source, from_offset, Hv, Dv, Dk)
    for t in range(kept):
        state = state * decay[t] + key[t] * delta[t]
    destination[to_offset : to_offset + state.size] = state.reshape(-1)
    return destination


@formula
def Mamba2Verify(
    projection: Bounded,
    conv_state: Bounded,
    ssm_state: Bounded,
    conv_weight: Bounded,
    conv_bias: Bounded,
    dt_bias: Bounded,
    A_negative: Bounded,
    D: Bounded,
    norm_weight: Bounded,
    state_row: Array,
    *,
    heads: int,
    n_groups: int,
    head_dim: int = 64,
    d_state: int = 128,
    epsilon: float = 1e-5,
    time_step_min: float = 1e-3,
) -> tuple[Bounded, ...]:
    rows, inner, (slots, channels, history) = len(projection), heads * head_dim, conv_state.shape
    written = min(rows, slots)
    if not 0 <= state_row.item() < slots:
        conv_state[:written] = ssm_state[:written] = np.nan
        Y, xbc = (Bounded(np.full((rows, width), np.nan)) for width in (inner, channels))
        return Y, conv_state, ssm_state, xbc, Y

    gate, raw, dt = f.split(projection, [inner, inner + channels])
    samples = f.concatenate([conv_state[state_row.item()], raw.transpose()], 1)
    windows = samples[:, np.arange(rows)[:, None] + np.arange(history + 1)]
    convolved = f.einsum("crk,ck->rc", windows, conv_weight.reshape(channels, -1)) + conv_bias
    xbc = f.round_trip(silu(convolved), "bfloat16")
    x, B, C = f.split(xbc, [inner, inner + n_groups * d_state])
    x, (B, C) = _by_head(x, heads), (_by_head(one, n_groups).repeat(heads // n_groups, 1) for one in (B, C))
    dt = f.maximum(f.softplus(dt + dt_bias), time_step_min)
    decay, update = f.exp(A_negative * dt), dt[..., None] * x

    state, readouts = ssm_state[state_row.item()].copy(), []
    for t in range(rows):
        state = decay[t, :, None, None] * state + update[t, :, None] * B[t, :, :, None]
        readouts.append((C[t, :, None] @ state)[:, 0])
        if (slot := t - (rows - written)) >= 0:
            conv_state[slot], ssm_state[slot] = windows[:, t, 1:], state
    readout = (D[:, None] * x + f.stack(readouts)).reshape(rows, inner)
    Y = rms_normalized(_by_head(readout * silu(gate), n_groups), epsilon).reshape(rows, inner) * norm_weight
    return Y, conv_state, ssm_state, xbc, readout
