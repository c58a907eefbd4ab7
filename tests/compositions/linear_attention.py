import ml_dtypes
import numpy as np

from tests.compositions import composition, contrib, ort


@composition
def GatedDeltaNetStateReplay(source, capsule, destination, metadata):
    """The decay, then the "linear" rule of GatedDeltaNet itself with the delta as its value."""
    source_at, destination_at, decay_at, key_at, delta_at, Hv, Dv, Dk, Hk, capacity, kept = metadata
    decay = capsule[decay_at:key_at].reshape(capacity, Hv, -1)[:kept]
    key = capsule[key_at:][: capacity * Hk * Dk].reshape(capacity, Hk, Dk)[:kept]
    delta = capsule[delta_at:][: capacity * Hv * Dv].reshape(capacity, Hv, Dv)[:kept]
    state = source[source_at:][: Hv * Dv * Dk].reshape(1, Hv, Dv, Dk)
    for t in range(kept):
        state = ort.Mul(state, decay[t, :, None])
        token = key[t : t + 1], key[t : t + 1], delta[t : t + 1]
        _, state = contrib.GatedDeltaNet(*token, None, None, None, state, update_rule="linear", outputs=2)
    result = destination.copy()
    result[destination_at:][: state.size] = state.ravel()
    return result


@composition
def Mamba2Verify(
    projection,
    conv_state,
    ssm_state,
    conv_weight,
    conv_bias,
    dt_bias,
    A_negative,
    D,
    norm_weight,
    state_row,
    *,
    heads,
    n_groups,
    head_dim=64,
    d_state=128,
    epsilon=1e-5,
    time_step_min=1e-3,
):
    """Token by token, through CausalConvWithState and the "gated" rule of LinearAttention."""
    (row,), slots, inner = state_row, len(conv_state), heads * head_dim
    if not 0 <= row < slots:
        raise NotImplementedError("no computation to compose")
    gate, raw, dt = np.split(projection, [inner, projection.shape[1] - heads], 1)
    dt = ort.Max(ort.Softplus(ort.Add(dt, dt_bias)), time_step_min)
    conv, ssm, tokens = conv_state[row][None], ssm_state[row][None], []
    for t in range(len(projection)):
        xbc, conv = contrib.CausalConvWithState(
            raw[t].reshape(1, -1, 1), conv_weight.reshape(-1, 1, 4), conv_bias, conv, activation="silu", outputs=2
        )
        xbc = xbc.ravel().astype(ml_dtypes.bfloat16).astype(np.float32)
        x = xbc[:inner].reshape(heads, head_dim)
        B, C = xbc[inner:].reshape(2, n_groups, d_state).repeat(heads // n_groups, 1)
        packed = (one.reshape(1, 1, -1) for one in (C, B, ort.Mul(x, dt[t, :, None])))
        decay = ort.Mul(A_negative, dt[t]).reshape(1, 1, heads)
        read, ssm = contrib.LinearAttention(
            *packed, ssm, decay, q_num_heads=heads, kv_num_heads=heads, update_rule="gated", scale=1.0, outputs=2
        )
        tokens.append((conv[0], ssm[0], xbc, ort.Add(read.ravel(), ort.Mul(x, D[:, None]).ravel())))
    convs, ssms, xbc, readout = map(np.stack, zip(*tokens))
    gated = ort.Mul(readout, ort.Mul(gate, ort.Sigmoid(gate))).reshape(len(gate), n_groups, -1)
    rms = ort.Sqrt(ort.Add(ort.ReduceMean(ort.Mul(gated, gated), np.array([-1])), epsilon))
    snapshots = (
        np.concatenate([new[-slots:], old[len(new) :]]) for new, old in ((convs, conv_state), (ssms, ssm_state))
    )
    return ort.Mul(ort.Div(gated, rms).reshape(gate.shape), norm_weight), *snapshots, xbc, readout


@composition
def LinearAttention(query, key, value, state, decay, beta, *, state_window=0, **attributes):
    """A token at a time, which also gives the window of states that the CPU kernel refuses."""
    state = state[-1] if state_window and state is not None else state
    outputs, states = [], []
    for t in range(query.shape[1]):
        q, k, v, g, b = (None if x is None else x[:, t : t + 1] for x in (query, key, value, decay, beta))
        output, state = contrib.LinearAttention(q, k, v, state, g, b, outputs=2, **attributes)
        outputs.append(output)
        states.append(state)
    window = np.stack([np.zeros_like(state)] * state_window + states)[-state_window:]
    return np.concatenate(outputs, 1), window if state_window else state
