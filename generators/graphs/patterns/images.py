"""Convolutions and pools in floats, with what is folded into them."""

import numpy as np
from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.parts import END
from generators.graphs.patterns.products import activated, batch_norm


def image(g: GraphBuilder, channels: int) -> list[int]:
    sides = [g.dim(f"side {axis}", 3, 4, 6) for axis in range(g.form("spatial axes", 2, 2, 2, 1, 3))]
    return [g.dim("batch", 1, 2), channels, *sides]


def convolution(g: GraphBuilder) -> tuple[list[int], list[int], int | None]:
    """The shapes of the input and the filters, and the groups."""
    channels, filters = g.dim("channels", 2, 3, 1, 8, 16), g.dim("filters", 2, 3, 1, 8, 16)
    shape, taps = image(g, channels), g.form("taps", 2, 1)
    if g.form("depthwise", False, False, False, True):
        return shape, [channels, 1, *[taps] * (len(shape) - 2)], channels
    return shape, [filters, channels, *[taps] * (len(shape) - 2)], None


def _convolved(g: GraphBuilder) -> tuple[Tensor, list[int]]:
    """With the shape of the result."""
    shape, kernel, group = convolution(g)
    y = g.Conv(g.fed("x", shape), g.weight("w", kernel, 0.3), g.weight("bias", kernel[:1]), group=group)
    return y, [shape[0], kernel[0], *(side - kernel[-1] + 1 for side in shape[2:])]


@pattern(becomes="FusedConv, blocked Conv")
def FusedConv(g: GraphBuilder) -> Tensor:
    y, shape = _convolved(g)
    return activated(
        g, y + g.fed("z", shape) if g.form("between", "nothing", "a residual") != "nothing" else y, "HardSwish"
    )


@pattern(becomes="FusedConv, blocked Conv", variant_of="FusedConv")
def ResidualConv(g: GraphBuilder) -> Tensor:
    return FusedConv(g.only({"between": "a residual"}))


@pattern(loses="Add, Mul, BatchNormalization")
def ConvAffine(g: GraphBuilder) -> Tensor:
    """What follows the convolution is folded into its weights and its bias."""
    y, (_, filters, *sides) = _convolved(g)
    after, by_channel = g.form("after", "a bias", "a scale", "BatchNormalization"), [filters, *[1] * len(sides)]
    if after == "BatchNormalization":
        return batch_norm(g, y, filters)
    return y + g.weight("shift", by_channel) if after == "a bias" else y * g.weight("scale", by_channel)


@pattern(loses="Mul", variant_of="ConvAffine")
def ScaledConv(g: GraphBuilder) -> Tensor:
    return ConvAffine(g.only({"after": "a scale"}))


@pattern(loses="BatchNormalization", variant_of="ConvAffine")
def ConvBatchNorm(g: GraphBuilder) -> Tensor:
    return ConvAffine(g.only({"after": "BatchNormalization"}))


@pattern(loses="Pad")
def PaddedWindow(g: GraphBuilder) -> Tensor:
    shape = image(g, channels := g.dim("channels", 2, 3, 1))
    window, ones, is_cast = (
        g.form("window", "Conv", "MaxPool", "AveragePool"),
        [1] * (len(shape) - 2),
        g.flag("is cast"),
    )
    dtype = np.float16 if is_cast else np.float32
    x, fill = g.fed("x", shape, dtype), g.leaf("fill", 0, dtype)
    if g.flag("names its axes"):  # all of them, so that only their order tells it from the usual form
        g.opset = 18
        x = g.Pad(x, g.structure("pads", [0, 0, *ones[1:], 2] * 2), fill, [0, 1, *reversed(range(2, len(shape)))])
    else:
        x = g.Pad(x, g.structure("pads", [0, 0, *ones] * 2), fill)
    x = g.Cast(x, to=TensorProto.FLOAT) if is_cast else x
    taps = [g.form("taps", 2, 3, 1)] * len(ones)
    if window == "Conv":
        pads = [0] * 2 * len(ones) if g.flag("the Conv states its pads") else None
        return g.Conv(x, g.weight("w", [2, channels, *taps], 0.3), pads=pads)
    pads, strides = [0] * 2 * len(ones) if g.flag("states its pads") else None, [2] * len(ones)
    return g.add(window, x, kernel_shape=taps, pads=pads, strides=strides if g.flag("strided") else None)


@pattern(loses="Pad", variant_of="PaddedWindow")
def PaddedCast(g: GraphBuilder) -> Tensor:
    return PaddedWindow(g.only({"is cast": True, "window": "AveragePool", "states its pads": True, "spatial axes": 2}))


def _blocked(g: GraphBuilder, name: str, shape: list[int], x: Tensor | None = None) -> Tensor:
    """A convolution that ONNX Runtime runs with its channels in blocks, as it then does the nodes after it."""
    with g.surroundings():
        weights = g.weight(f"{name}_w", [shape[1], shape[1], 1, 1], 0.3)
        return g.Conv(x or g.fed(name, shape), weights, g.weight(f"{name}_bias", shape[1:2]))


def _in_blocks(g: GraphBuilder) -> list[int]:
    """20 channels do not fill their last block."""
    return [g.dim("batch", 1, 2), g.form("channels", 16, 32, 20), g.dim("height", 3, 4), g.dim("width", 3, 4, 2)]


@pattern(becomes="blocked Conv")
def BlockedConv(g: GraphBuilder) -> Tensor:
    shape = _in_blocks(g)
    channels, group = shape[1], {"1": 1, "2": 2, "depthwise": shape[1]}[g.form("groups", "1", "depthwise", "2")]
    layout = g.form("channels last", "nowhere", "before", "after")
    if layout == "before":
        x = g.Transpose(g.fed("x", [shape[0], *shape[2:], channels]), perm=[0, 3, 1, 2])
    else:
        x = g.fed("x", shape)
    taps = [g.form("taps", 2, 1)] * 2
    y = g.Conv(x, g.weight("w", [channels, channels // group, *taps], 0.3), g.weight("bias", [channels]), group=group)
    if layout == "after":
        return g.Transpose(y, perm=[0, 2, 3, 1])
    after = g.form("after", "nothing", "Relu", "HardSigmoid", "HardSwish spelled out", "SiLU", "Gelu")
    if after in ("SiLU", "HardSwish spelled out"):
        return y * (g.Sigmoid(y) if after == "SiLU" else g.HardSigmoid(y, alpha=1 / 6, beta=0.5))
    return y if after == "nothing" else g.add(after, y)


@pattern(becomes="blocked Conv")
def BlockedJoin(g: GraphBuilder) -> Tensor:
    """Two values in the blocked layout meet, or one meets a constant."""
    shape = _in_blocks(g)
    a, join = _blocked(g, "a", shape), g.form("join", "Add", "Sum", "Mul", "Concat")
    other = g.form("other", "blocked", "pooled", "fed", "by channel") if join != "Concat" else "blocked"
    if other == "by channel":
        y = g.add(join, g.Relu(a), g.weight("b", [shape[1], 1, 1]))
    else:
        b = g.fed("b", shape) if other == "fed" else _blocked(g, "b", shape)
        y = g.add(join, a, g.GlobalAveragePool(b) if other == "pooled" else b, axis=1 if join == "Concat" else None)
    return activated(g, y) if g.flag("is activated") else y


_POOLS = "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"


@pattern(becomes=", ".join(f"blocked {op}" for op in (*_POOLS, "Upsample")), loses="BatchNormalization")
def BlockedPool(g: GraphBuilder) -> Tensor:
    shape = _in_blocks(g)
    x = _blocked(g, "x", shape)
    op = g.form("node", *_POOLS, "Resize", "BatchNormalization")
    if op == "BatchNormalization":
        return batch_norm(g, g.Relu(x), shape[1])
    if op.startswith("Global"):
        return g.add(op, x)
    if op != "Resize":
        return g.add(op, x, kernel_shape=[2, 2], strides=[g.form("stride", 2, 1)] * 2)
    way = {
        "mode": g.form("mode", "nearest", "linear"),
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    if g.flag("by sizes"):
        return g.Resize(x, None, None, [*shape[:2], 2 * shape[2], 2 * shape[3]], **way)
    axes = [0, 1, 3, 2] if g.flag("names its axes") else None
    return g.Resize(x, None, g.leaf("factors", [1, 1, 2, 3], is_structure=True), axes=axes, **way)


@pattern(becomes="blocked AveragePool", variant_of="BlockedPool")
def BlockedAveragePool(g: GraphBuilder) -> Tensor:
    return BlockedPool(g.only({"node": "AveragePool"}))


@pattern(becomes="blocked Upsample", variant_of="BlockedPool")
def BlockedResize(g: GraphBuilder) -> Tensor:
    return BlockedPool(g.only({"node": "Resize"}))


@pattern()
def SpaceToDepth(g: GraphBuilder) -> Tensor:
    """The first layer of YOLO's networks."""
    x = g.fed(
        "x", [g.dim("batch", 1, 2), g.dim("channels", 2, 3, 1), 2 * g.dim("height", 2, 3), 2 * g.dim("width", 2, 3)]
    )
    starts = [[0, 0], [1, 0], [0, 1], [1, 1]] if g.flag("rows first") else [[0, 0], [0, 1], [1, 0], [1, 1]]
    if g.flag("one axis at a time"):
        parts = [g.Slice(g.Slice(x, [row], [END], [2], [2]), [column], [END], [3], [2]) for row, column in starts]
    else:
        parts = [g.Slice(x, start, [END, END], [2, 3], [2, 2]) for start in starts]
    return g.Concat(*parts, axis=1)
