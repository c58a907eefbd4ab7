import numpy as np

from tests.compositions import composition, contrib, ort


@composition
def ConvStateReplay(source, capture, destination, metadata):
    """The state that the convolution itself has after the kept inputs."""
    batch, channels, history, capacity, kept = metadata[3:]
    if not batch * history:
        return destination
    if metadata[:3].any() and (destination.astype(np.float16) == destination).all():
        raise NotImplementedError("the inputs may have been widened, and offsets are in bytes")
    source_at, destination_at, capture_at = metadata[:3] // 4
    state = source[source_at:][: batch * channels * history].reshape(batch, channels, history)
    if kept:
        inputs = capture[capture_at:][: batch * capacity * channels].reshape(batch, capacity, channels)[:, :kept]
        weight = np.ones((channels, 1, history + 1), np.float32)
        _, state = contrib.CausalConvWithState(inputs.transpose(0, 2, 1), weight, None, state, outputs=2)
    result = destination.copy()
    result[destination_at:][: state.size] = state.ravel()
    return result


def on_a_plane(x, weight, bias, past, activation, dilation, window):
    reach, pads = (weight.shape[-1] - 1) * dilation, [size // 2 for size in weight.shape[2:-1]]
    past = np.zeros((*x.shape[:-1], reach), np.float32) if past is None else past[-1] if window else past
    samples, dilations = np.concatenate([past, x], -1), [1] * len(pads) + [dilation]
    y = ort.Conv(samples, weight, bias, group=len(weight), dilations=dilations, pads=[*pads, 0] * 2)
    states = [samples[..., t + 1 : t + 1 + reach] for t in range(x.shape[-1])]
    present = np.stack([0 * states[0]] * window + states)[-window:] if window else states[-1]
    return y if activation == "none" else ort.Mul(y, ort.Sigmoid(y)), present


@composition
def CausalConvWithState(
    x,
    weight,
    bias,
    past,
    *,
    activation="none",
    dilation=1,
    ndim=1,
    channels_last=0,
    state_window=0,
    state_length=0,
    state_channels_last=-1,
    input_channel_offset=0,
    input_channels=0,
    state_update_capacity=0,
):
    """From Conv. It also covers the windows and layouts that the CPU kernel refuses."""
    if ndim > 1:
        return on_a_plane(x, weight, bias, past, activation, dilation, state_window)
    batch, (channels, _, taps) = len(x), weight.shape
    reach, state_is_last = (taps - 1) * dilation, channels_last if state_channels_last < 0 else state_channels_last
    history = state_length or reach
    if input_channels:
        x = x[:, :, input_channel_offset : input_channel_offset + input_channels]
    rows = x.reshape(batch, -1, channels) if channels_last else x.swapaxes(1, 2)
    if past is None:
        past = np.zeros((batch, history, channels), np.float32)
    else:
        past = past[-1] if state_window else past
        past = past.reshape(batch, history, channels) if state_is_last else past.swapaxes(1, 2)
    samples = np.concatenate([past, rows], 1)
    y = ort.Conv(samples[:, history - reach :].swapaxes(1, 2), weight, bias, group=channels, dilations=[dilation])
    y = y if activation == "none" else ort.Mul(y, ort.Sigmoid(y))

    states = [samples[:, t + 1 : t + 1 + history] for t in range(rows.shape[1])]
    states = [one.reshape(batch, history, *x.shape[2:]) if state_is_last else one.swapaxes(1, 2) for one in states]
    present = np.stack([0 * states[0]] * state_window + states)[-state_window:] if state_window else states[-1]
    update = np.pad(rows, [(0, 0), (0, state_update_capacity), (0, 0)])[:, :state_update_capacity]
    return y.swapaxes(1, 2).reshape(x.shape) if channels_last else y, present, update
