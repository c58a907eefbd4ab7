"""Hyper-connections."""

from generators.builder import NodeBuilder
from generators.ops import generator
from generators.values import MODERATE


def _leading_axes(node: NodeBuilder) -> list[int]:
    axes: list[int] = [node.batch(), node.length("tokens", 4)]
    return axes[: node.usually("leading axes", 2, 1, 0, p=0.3)]


def _streams(node: NodeBuilder, gates: str, *, flat_gates: bool = False) -> tuple[list[int], int, int]:
    """Give the streams and their gates. Returns the leading axes, the number of branches and their width."""
    leading, branches, width = _leading_axes(node), node.size("branches", 5), node.size("width", 129)
    flattened = node.option("num_branches", branches, p=0.5)
    node.floats("streams", [*leading, branches * width] if flattened else [*leading, branches, width])
    shapes = [[branches], [branches, 1], [branches, width], *[[branches * width]] * bool(flattened and flat_gates)]
    dtype = None if node.sometimes("gates have their own dtype") else node.dtype("streams")
    node.floats(gates, [*leading, *node.one_of("gate shape", *shapes)], dtype=dtype)
    if gates == "post_mix" and node.has("stream_mix", p=0.5):
        node.floats("stream_mix", [*leading, branches, branches], dtype=dtype)
    return leading, branches, width


@generator
def HyperConnectionPreMix(node: NodeBuilder) -> None:
    node.option("reduction_scale", 0.25, 1.7, p=0.4)
    _streams(node, "pre_mix", flat_gates=True)


@generator
def HyperConnectionPostMix(node: NodeBuilder) -> None:
    leading, _, width = _streams(node, "post_mix")
    node.floats("block_output", [*leading, width])


@generator
def HyperConnectionLowRankMix(node: NodeBuilder) -> None:
    leading, branches, width = _leading_axes(node), node.size("branches", 4), node.size("width", 65)
    features, rank = branches * width, node.size("rank", 17)
    node.attribute("num_branches", branches)
    node.option("epsilon", 1e-6, 0.1)
    for name, value in (("silu_alpha", 0.25), ("reduction_scale", 0.25), ("gate_div", 4.0), ("gate_mul", 2.0)):
        node.option(name, value, 1.3, p=0.5)
    node.floats("streams", [*leading, features], node.usually("magnitude", 1.0, 0.01))
    node.floats("norm_scale", [features], weight=True, values=MODERATE)
    for name, shape in (("down", [features, rank]), ("up", [rank, features]), ("inject", [features, branches])):
        node.floats(f"{name}_weight", shape, shape[0] ** -0.5, weight=True, values=MODERATE)
    if node.has("prev_block_output", p=0.5):
        node.floats("prev_block_output", [*leading, width])
        node.floats("prev_post_gate", [*leading, branches], values=("positive", "zeros"))
