"""Hyper-connections: several residual streams, mixed before and after each block."""

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import rms_normalized
from backends.oracle.core.validity import Validity, validity_of

_GATE_SHAPES = "*rows, branches", "*rows, branches, width | 1"


def _grouped(streams: Bounded, num_branches: int) -> Bounded:
    """(..., C, H), from that or from (..., C * H)."""
    if not num_branches:
        return streams
    return streams.reshape(*streams.shape[:-1], num_branches, streams.shape[-1] // num_branches)


def check_streams(node: Validity, name: str) -> None:
    """Names `rows`, `branches` and `width`."""
    node.at_least(0, "num_branches")
    if node.num_branches:
        node.shape(name, "*rows, features")
        node.require("features % num_branches == 0")
        node.let(branches=node.num_branches, width=node.features // node.num_branches)
    else:
        node.shape(name, "*rows, branches, width")


def _gates(gates: Bounded, streams: Bounded) -> Bounded:
    """Gates of each feature or of each branch, in a shape that broadcasts to the grouped streams."""
    return gates.reshape(*streams.shape[:-1], streams.shape[-1] if gates.size == streams.size else 1)


@validity_of("HyperConnectionPreMix")
def _pre_mix(node: Validity) -> None:
    check_streams(node, "streams")
    node.shape("pre_mix", *_GATE_SHAPES, *["*rows, features"] * bool(node.num_branches))


@formula
def HyperConnectionPreMix(
    streams: Bounded, pre_mix: Bounded, *, num_branches: int = 0, reduction_scale: float = 1.0
) -> Bounded:
    streams = _grouped(streams, num_branches)
    return reduction_scale * (streams * _gates(pre_mix, streams)).sum(-2)


@validity_of("HyperConnectionPostMix")
def _post_mix(node: Validity) -> None:
    check_streams(node, "streams")
    node.shape("block_output", "*rows, width")
    node.shape("post_mix", *_GATE_SHAPES)
    node.shape("stream_mix", "*rows, branches, branches")


@formula
def HyperConnectionPostMix(
    streams: Bounded, block_output: Bounded, post_mix: Bounded, stream_mix: Bounded | None, *, num_branches: int = 0
) -> Bounded:
    mixed = _grouped(streams, num_branches)
    if stream_mix is not None:
        mixed = stream_mix.swapaxes(-1, -2) @ mixed
    return (mixed + _gates(post_mix, mixed) * block_output[..., None, :]).reshape(*streams.shape)


@validity_of("HyperConnectionLowRankMix")
def _low_rank_mix(node: Validity) -> None:
    node.require("num_branches > 0", "epsilon >= 0", "gate_div != 0")
    check_streams(node, "streams")
    node.shape("norm_scale", "features")
    node.shape("down_weight", "features, rank")
    node.shape("up_weight", "rank, features")
    node.shape("inject_weight", "features, branches")
    node.together("prev_block_output", "prev_post_gate")
    node.shape("prev_block_output", "*rows, width")
    node.shape("prev_post_gate", "*rows, branches")
    node.computes(*node.rows, node.rank)


@formula
def HyperConnectionLowRankMix(
    streams: Bounded,
    norm_scale: Bounded,
    down_weight: Bounded,
    up_weight: Bounded,
    inject_weight: Bounded,
    prev_block_output: Bounded | None,
    prev_post_gate: Bounded | None,
    *,
    num_branches: int,
    epsilon: float = 1e-5,
    silu_alpha: float = 1.0,
    reduction_scale: float = 1.0,
    gate_div: float = 1.0,
    gate_mul: float = 1.0,
) -> tuple[Bounded, Bounded, Bounded]:
    if prev_block_output is not None and prev_post_gate is not None:
        streams = HyperConnectionPostMix(streams, prev_block_output, prev_post_gate, None, num_branches=num_branches)
    normalized = rms_normalized(_grouped(f.stored(streams), num_branches), epsilon)
    hn = f.stored(normalized.reshape(*streams.shape) * norm_scale)
    Z = f.stored(silu_alpha * f.stored(hn @ down_weight))
    hidden = f.stored(Z * f.stored(f.sigmoid(Z)))
    g = f.stored(f.sigmoid(f.stored(hidden @ up_weight)))
    pre_output = HyperConnectionPreMix(hn, g, num_branches=num_branches, reduction_scale=reduction_scale)
    post_gate = f.stored(f.sigmoid(f.stored(f.stored(hn @ inject_weight) / gate_div))) * gate_mul
    return pre_output, post_gate, streams
