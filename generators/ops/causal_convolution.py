"""Depthwise causal convolutions with state."""

import math
from collections.abc import Sequence

import numpy as np

from generators.builder import NodeBuilder
from generators.ops import generator
from generators.ops._packing import captured_prefix, packed_requests


def _kernel(node: NodeBuilder, channels: int, other_taps: Sequence[int] = ()) -> int:
    """Returns how many past samples it reads."""
    taps = node.or_long("taps", node.one_of("taps", 2, 4, 3, 4, 1, 5, 9))
    dilation = node.option("dilation", 2, 3)
    node.option("activation", "silu", "swish", "silu", p=0.6)
    node.floats("weight", [channels, 1, *other_taps, taps], (taps * math.prod(other_taps)) ** -0.5, weight=True)
    if node.has("bias", p=0.6):
        node.floats("bias", [channels], weight=True)
    return int((taps - 1) * dilation)


@generator
def CausalConvWithState(node: NodeBuilder) -> None:
    node.dtype("input", np.float32, np.float16, "bfloat16", p=0.3)
    node.option("ndim")
    batch, length, channel_axes = node.batch(), node.length("length", 33), [node.size("channels", 33)]
    extended = node.sometimes("extended", p=0.18)
    window = 0 if extended else node.option("state_window", 1, 2, 4, 8, p=0.1)
    layout = "NLC" if extended else node.usually("layout", "NCL", *["NLC"] * 7, "NCHW", "NCDHW", p=0.42)
    is_last = state_is_last = layout == "NLC"
    node.attribute("channels_last", is_last)
    if is_last and not extended and node.sometimes("two channel axes"):
        channel_axes.append(node.size("second channel axis", 3))
    channels = math.prod(channel_axes)
    if other_axes := range(len(layout) - 3):
        node.attribute("ndim", len(other_axes) + 1)
    plane = [node.size(f"axis {axis}", 4) for axis in other_axes]
    history = _kernel(node, channels, [node.one_of(f"taps of axis {axis}", 1, 3) for axis in other_axes])
    shape = [batch, length, *channel_axes] if is_last else [batch, channels, *plane, length]
    if extended:
        state_is_last = node.option("state_channels_last", 0, 1, p=0.5) != 0
        history = node.option("state_length", history + 2, p=0.4) or history
        if width := node.option("input_channels", channels, p=0.5):
            shape[2] = node.option("input_channel_offset", 1, 8, p=0.6) + width + node.one_of("spare channels", 0, 3)
    node.output("state_update", extended and node.option("state_update_capacity", 1, 4, p=0.4) > 0)
    node.floats("input", shape)
    if node.has("past_state", p=0.7):
        state = [batch, history, *channel_axes] if state_is_last else [batch, channels, *plane, history]
        node.floats("past_state", [window, *state] if window else state)


@generator
def VarlenCausalConvWithState(node: NodeBuilder) -> None:
    batch, tokens = packed_requests(node, "cumulative_sequence_length", longest=17)
    channels = node.size("channels", 65)
    if node.sometimes("dynamic", p=0.1):
        groups, history = channels, 1
        channels *= node.option("group_size", 2, 4, p=0.6)
        node.floats("weight", [channels, 1, 2], weight=True, values=["normal"])
        taps = node.option("delta_offset", 1, 2, p=0.5) + node.one_of("later taps", 2, 4)
        node.floats("kernel_delta", [tokens, taps, groups], 0.5, values=["normal"])
        node.floats("previous_mask", [tokens, 1], values=["ties"])
    else:
        history = _kernel(node, channels)
    node.floats("input", [tokens, channels])
    node.floats("initial_state", [batch, channels, history])
    captured_prefix(node, batch)


@generator
def ConvStateReplay(node: NodeBuilder) -> None:
    batch, channels = node.size("batch", 3, empty=True), node.size("channels", 33)
    history, capacity = node.size("history", 5, empty=True), node.size("capacity", 8, empty=True)
    kept = min(node.size("kept", 8, empty=True), capacity)
    offsets = []
    for name, rows in (("source", history), ("destination", history), ("capture", capacity)):
        offset = node.one_of(f"{name} offset", 0, 1, 64)
        backing = node.floats(
            f"{name}_backing", [offset + batch * channels * rows + node.one_of(f"{name} spare", 1, 0)]
        )
        offsets.append(offset * backing.itemsize)
    node.input("metadata", [*offsets, batch, channels, history, capacity, kept])
