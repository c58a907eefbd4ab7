"""Depthwise causal convolutions that carry their last inputs from call to call."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import dtype_of
from backends.oracle.core.formulas import formula
from backends.oracle.core.nonlinear import silu
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.stateful import MOST_STEPS, check_capture, check_requests, read_metadata
from generators.dtypes import Array
from generators.errors import InputError


def _windows(samples: Bounded, count: int, taps: int, dilation: int) -> Bounded:
    """What each tap reads for the last `count` samples of the last axis."""
    length = samples.shape[-1]
    return samples[..., np.arange(length - count, length)[:, None] - np.arange(taps)[::-1] * dilation]


def _convolved(windows: Bounded, weight: Bounded, bias: Bounded | None, activation: str) -> Bounded:
    terms = windows * weight
    if bias is not None:  # a term like the others, since kernels may start the sum with it
        terms = f.concatenate([terms, f.zeros(*terms.shape[:-1], 1) + bias[:, None, None]], -1)
    y = terms.sum(-1)
    return silu(f.stored(y)) if activation in ("silu", "swish") else y


def _first_rows(x: Bounded, count: int, capacity: int) -> Bounded:
    """The first `count` rows, padded with zeros to `capacity`."""
    return f.concatenate([x[: max(count, 0)], f.zeros(capacity, *x.shape[1:])])[:capacity]


def _check_kernel(node: Validity, taps: str = "taps") -> None:
    """Names `channels`, and `history`: how many past samples it reads."""
    node.one_of("activation", "none", "silu", "swish")
    node.at_least(1, "dilation")
    node.shape("weight", f"channels, 1, {taps}")
    node.shape("bias", "channels")
    node.require("taps > 0")
    node.let(history=(node.taps - 1) * node.dilation)


def _check_extensions(node: Validity) -> None:
    """Of the attributes that select channels, lay out the state or capture inputs."""
    node.at_least(0, "state_length", "input_channel_offset", "input_channels")
    node.one_of("state_channels_last", -1, 0, 1)
    node.require(f"0 <= state_update_capacity <= {MOST_STEPS}", "state_length == 0 or state_length >= history")
    for name in ("input_channel_offset", "input_channels", "state_update_capacity"):
        node.check(node.channels_last or not getattr(node, name), f"`{name}` needs `channels_last`")
    selects = node.input_channel_offset or node.input_channels
    if selects or node.state_update_capacity or node.state_length or node.state_channels_last >= 0:
        rule = "to select channels, lay out the state or capture, `input` must have 3 axes and `state_window` be 0"
        node.check(node["input"].ndim == 3 and not node.state_window, rule)


@validity_of("CausalConvWithState")
def _causal_conv(node: Validity) -> None:
    node.one_of("ndim", 1, 2, 3)
    node.one_of("channels_last", 0, 1)
    node.require(f"0 <= state_window <= {MOST_STEPS}", "ndim == 1 or channels_last == 0")
    other_axes = "_, " * (node.ndim - 1)
    _check_kernel(node, f"{other_axes}taps")
    _check_extensions(node)
    node.let(history=node.state_length or node.history, channel_axes=(node.channels,))
    if not node.channels_last:
        node.shape("input", f"batch, channels, {other_axes}length")
    elif node.input_channel_offset or node.input_channels:
        node.shape("input", "batch, length, width")
        node.require("input_channels in (0, channels)")
        node.require(f"input_channel_offset + channels {'<=' if node.input_channels else '=='} width")
    else:
        node.shape("input", "batch, length, _, ...")
        node.let(channel_axes=node["input"].shape[2:])
        node.require("prod(channel_axes) == channels")
    is_last = node.channels_last if node.state_channels_last < 0 else node.state_channels_last
    node.let(plane=() if node.channels_last else node["input"].shape[2:-1])
    slot = "batch, history, *channel_axes" if is_last else "batch, channels, *plane, history"
    node.shape("past_state", f"state_window, {slot}" if node.state_window else slot)
    node.check(all(node["weight"].shape[2:]), "the kernel in `weight` must not be empty")
    taps = math.prod(node["weight"].shape[2:])
    states = node.history * max(node.state_window, 1)
    node.computes(node.batch, node.channels, *node.plane, node.length * taps + states)


def _with_neighbours(windows: Bounded, sizes: Sequence[int]) -> Bounded:
    """From (batch, channels, *plane, length, taps) to (batch, channels, positions, all taps).

    The axes of the plane are not causal and keep their size, so the kernel is centred on them, among zeros.
    """
    if not all(size % 2 for size in sizes):
        raise InputError(
            "CausalConvWithState does not say how a kernel of even size lies on an axis that is not causal"
        )

    def gathered(array: Array) -> Array:
        padded = np.pad(array, [(0, 0), (0, 0), *((size // 2, size // 2) for size in sizes), (0, 0), (0, 0)])
        shifted = [
            padded[:, :, *(slice(at, at + size) for at, size in zip(corner, array.shape[2:]))]
            for corner in np.ndindex(*sizes)
        ]
        return np.concatenate(shifted, -1)

    taps = math.prod(sizes) * windows.shape[-1]
    return windows.rearranged(gathered).reshape(*windows.shape[:2], math.prod(windows.shape[2:-1]), taps)


@formula
def CausalConvWithState(
    input: Bounded,
    weight: Bounded,
    bias: Bounded | None,
    past_state: Bounded | None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    state_length: int = 0,
    state_channels_last: int = -1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    state_update_capacity: int = 0,
) -> tuple[Bounded, Bounded, Bounded]:
    batch, (channels, _, *other_taps, taps) = len(input), weight.shape
    history = state_length or (taps - 1) * dilation
    state_is_last = channels_last if state_channels_last < 0 else state_channels_last
    if input_channel_offset or input_channels:
        input = input[..., input_channel_offset:][..., : input_channels or None]

    def channels_first(x: Bounded, is_last: int) -> Bounded:
        return x.reshape(batch, x.shape[1], channels).swapaxes(1, 2) if is_last else x

    def laid_out(x: Bounded, is_last: int) -> Bounded:
        channel_axes = input.shape[2:] if channels_last else [channels]
        return x.swapaxes(1, 2).reshape(batch, x.shape[2], *channel_axes) if is_last else x

    x = channels_first(input, channels_last)
    past = f.zeros(*x.shape[:-1], history)
    if past_state is not None:
        past = channels_first(past_state[-1] if state_window else past_state, state_is_last)
    samples, length = f.concatenate([past, x], -1), x.shape[-1]
    windows = _windows(samples, length, taps, dilation)
    if ndim > 1:
        windows = _with_neighbours(windows, other_taps)
        weight = weight.reshape(channels, 1, windows.shape[-1])
    output = _convolved(windows, weight, bias, activation).reshape(*x.shape)

    def state_after(count: int) -> Bounded:
        return laid_out(samples[..., count : count + history], state_is_last)

    present = state_after(length)
    if state_window:
        counts = range(length - state_window + 1, length + 1)
        present = f.stack([state_after(count) if count > 0 else f.zeros(*present.shape) for count in counts])
    update = _first_rows(x.moveaxis(-1, 0), length, state_update_capacity).swapaxes(0, 1)
    return laid_out(output, channels_last), present, update


def _dynamically_convolved(windows: Bounded, weight: Bounded, deltas: Bounded, previous_mask: Bounded) -> Bounded:
    """Two taps whose weights vary by token. The spec wants each step rounded to the dtype."""

    def rounded(x: Bounded) -> Bounded:
        return f.round_trip(x, dtype_of("input")) if dtype_of("input").itemsize < 4 else x

    products = rounded(rounded(weight + deltas) * windows)
    return products[..., 1] + rounded(products[..., 0] * previous_mask.reshape(-1))


@validity_of("VarlenCausalConvWithState")
def _varlen_causal_conv(node: Validity) -> None:
    _check_kernel(node)
    node.shape("input", "tokens, channels")
    check_requests(node, "cumulative_sequence_length", node.tokens, shortest=1)
    node.shape("initial_state", "batch, channels, history")
    check_capture(node)
    node.together("kernel_delta", "previous_mask")
    if node.has("kernel_delta"):
        is_plain = (node.taps, node.dilation, node.activation) == (2, 1, "none") and not node.has("bias")
        node.check(is_plain, "`kernel_delta` needs 2 taps, and no `dilation`, `activation` or `bias`")
        node.require("group_size > 0", "channels % group_size == 0")
        node.shape("kernel_delta", "tokens, projected_taps, channels // group_size")
        node.require("0 <= delta_offset <= projected_taps - 2")
        node.shape("previous_mask", "tokens, 1")
    else:
        node.check(
            (node.group_size, node.delta_offset) == (1, 0), "`group_size` and `delta_offset` need `kernel_delta`"
        )
    node.computes(node.tokens, node.channels, node.taps)


@formula
def VarlenCausalConvWithState(
    input: Bounded,
    weight: Bounded,
    cumulative_sequence_length: Array,
    bias: Bounded | None,
    initial_state: Bounded,
    capture_count: Array | None,
    kernel_delta: Bounded | None,
    previous_mask: Bounded | None,
    *,
    activation: str = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    delta_offset: int = 0,
    group_size: int = 1,
) -> tuple[Bounded, Bounded, Bounded]:
    windows, states, updates = [], [], []
    for request, (start, end) in enumerate(pairwise(cumulative_sequence_length.tolist())):
        samples = f.concatenate([initial_state[request], input[start:end].transpose()], 1)
        windows.append(_windows(samples, end - start, weight.shape[2], dilation))
        states.append(samples[:, end - start :])
        count = 0 if capture_count is None else capture_count[request]
        updates.append(_first_rows(input[start:end], count, state_update_capacity))
    if kernel_delta is None or previous_mask is None:
        output = _convolved(f.concatenate(windows, 1), weight, bias, activation)
    else:
        deltas = kernel_delta[:, [delta_offset + 1, delta_offset]].repeat(group_size, 2).moveaxis(2, 0)
        output = _dynamically_convolved(f.concatenate(windows, 1), weight, deltas, previous_mask)
    return output.transpose(), f.stack(states), f.stack(updates)


@validity_of("ConvStateReplay")
def _conv_state_replay(node: Validity) -> None:
    read_metadata(node, "source_offset destination_offset capture_offset batch channels history capacity kept_count")
    node.require("channels > 0", "kept_count <= capacity")
    node.let(element_bytes=node["source_backing"].itemsize)
    for name, rows in (("source", "history"), ("destination", "history"), ("capture", "capacity")):
        node.shape(f"{name}_backing", f"{name}_size")
        node.require(f"{name}_offset % element_bytes == 0")
        node.require(f"{name}_offset // element_bytes + batch * channels * {rows} <= {name}_size")


@formula
def ConvStateReplay(source: Bounded, capture: Bounded, destination: Bounded, metadata: Array) -> Bounded:
    *byte_offsets, batch, channels, history, capacity, kept = metadata.tolist()
    from_offset, to_offset, capture_offset = (offset // dtype_of("source_backing").itemsize for offset in byte_offsets)

    def view(backing: Bounded, offset: int, *shape: int) -> Bounded:
        return backing[offset : offset + math.prod(shape)].reshape(*shape)

    captured = view(capture, capture_offset, batch, capacity, channels).swapaxes(1, 2)
    samples = f.concatenate([view(source, from_offset, batch, channels, history), captured], 2)
    state = samples[..., kept : kept + history]
    destination[to_offset : to_offset + state.size] = state.reshape(-1)
    return destination
