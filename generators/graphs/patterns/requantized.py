"""Quantizations that an optimiser moves, merges or drops."""

import numpy as np

from generators.graphs.builder import GOES_ON, GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.parts import END, channels_first, features
from generators.graphs.patterns.quantized import STEP, dequantized, dequantized_weights, parameters, quantized


def _image(g: GraphBuilder) -> list[int]:
    return [g.dim("batch", 1, 2), g.dim("channels", 2, 3, 1), g.dim("height", 2, 3), g.dim("width", 2, 4)]


def _moved(g: GraphBuilder, x: Tensor, op: str) -> Tensor:
    """Of an image, by a node that gives only values which it was given."""
    if op == "Transpose":
        return g.Transpose(x, perm=[0, 2, 3, 1])
    if op == "MaxPool":
        return g.MaxPool(x, kernel_shape=[2, 2])
    if op == "Resize":
        return g.Resize(x, None, g.leaf("factors", [1, 1, 2, 2], is_structure=True))
    if op == "Resize with a crop":  # which reaches past the image, where it gives a value of its own
        region = g.leaf("region", [0, 0, -0.6, -0.6, 1, 1, 1.3, 1.3], is_structure=True)
        way = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 1.5}
        return g.Resize(x, region, None, [*g.value_of(Tensor(g, "x")).shape[:2], 5, 7], **way)
    if op in ("Unsqueeze", "ReduceMax", "ReduceMin"):
        return g.add(op, x, axes=[1])
    operands = {"Reshape": [[0, -1]], "Gather": [[0, -1]], "Slice": [[1], [END], [-1]], "Expand": [[2, 1, 1, 1, 1]]}
    return g.add(op, x, *operands.get(op, []))


@pattern(loses="QuantizeLinear")
def QuantizedMove(g: GraphBuilder) -> Tensor:
    """Between equal quantizations, the node runs on the integers."""
    x, same = dequantized(g, "x", _image(g)), (Tensor(g, "x_scale"), Tensor(g, "x_zero"))
    ops = "MaxPool", "Transpose", "Reshape", "Gather", "Slice", "Resize", "Unsqueeze", "Expand", "Flatten"
    return g.QuantizeLinear(_moved(g, x, g.form("node", *ops, "ReduceMax", "ReduceMin", "Resize with a crop")), *same)


@pattern(loses="QuantizeLinear", variant_of="QuantizedMove")
def QuantizedResize(g: GraphBuilder) -> Tensor:
    return QuantizedMove(g.only({"node": "Resize"}))


@pattern(loses="QuantizeLinear", variant_of="QuantizedMove")
def QuantizedShuffle(g: GraphBuilder) -> Tensor:
    """The rarer nodes that only move values."""
    shape = [1, 4, 2 * g.dim("height", 1, 2), 2 * g.dim("width", 2, 1)]
    x, same = dequantized(g, "x", shape), (Tensor(g, "x_scale"), Tensor(g, "x_zero"))
    op = g.form("node", "DepthToSpace", "SpaceToDepth", "Squeeze", "Tile", "GatherElements")
    if op == "Squeeze":
        y = g.Squeeze(x, axes=[0])
    elif op == "Tile":
        y = g.Tile(x, [1, 1, 2, 1])
    elif op == "GatherElements":
        y = g.GatherElements(x, g.leaf("indices", np.zeros(shape), np.int64), axis=1)
    else:
        y = g.add(op, x, blocksize=2)
    return g.QuantizeLinear(y, *same)


@pattern(loses="DequantizeLinear")
def QuantizedChoice(g: GraphBuilder) -> Tensor:
    """Likewise, for a node with several outputs, or one whose output needs no scale."""
    shape = features(g, 1, 2)
    op = g.form("node", "Split", "ArgMax", "TopK")
    x, same = dequantized(g, "x", [*shape[:-1], shape[-1] + 1]), (Tensor(g, "x_scale"), Tensor(g, "x_zero"))
    if op == "ArgMax":
        return g.ArgMax(x, axis=-1)
    if op == "TopK":
        return g.QuantizeLinear(g.TopK(x, [2], outputs=2), *same)
    if g.flag("counts its parts"):
        first, second = g.outputs_of(g.Split(x, axis=-1, num_outputs=2, outputs=2))
    else:
        first, second = g.outputs_of(g.Split(x, [shape[-1], 1], axis=-1, outputs=2))
    g.also_returns(g.QuantizeLinear(first, *same))
    return g.QuantizeLinear(second, *same)


@pattern(becomes="QLinearSigmoid")
def PropagatedQuantization(g: GraphBuilder) -> Tensor:
    """A quantization is copied to the other side of a node, so that the Sigmoid there can run on integers."""
    op = g.form("node", "Transpose", "MaxPool", "Reshape", "Slice", "Unsqueeze")
    if g.form("quantized", "before", "after") == "before":
        x = _moved(g, dequantized(g, "x", _image(g)), op)
        with g.surroundings():
            return quantized(g, g.Sigmoid(x), 1 / 128)
    with g.surroundings():
        x = g.Sigmoid(dequantized(g, "x", _image(g)))
    return g.QuantizeLinear(_moved(g, x, op), *parameters(g, "y", 1 / 128))


@pattern(becomes="QLinearSigmoid", variant_of="PropagatedQuantization")
def SignedPropagation(g: GraphBuilder) -> Tensor:
    return PropagatedQuantization(g.only({"quantized": "before", "in pairs": True}))


@pattern(becomes="QLinearSigmoid", variant_of="PropagatedQuantization")
def QuantizationMovedBack(g: GraphBuilder) -> Tensor:
    return PropagatedQuantization(g.only({"quantized": "after"}))


@pattern(loses="Transpose")
def TransposedWeights(g: GraphBuilder) -> Tensor:
    """The Transposes around a node cancel, once its integer operand is transposed too."""
    shape = _image(g)
    layout = {"by channel": [shape[1], 1, 1], "a row": shape[-1:], "whole": shape}[
        g.form("operand", "by channel", "a row", "whole")
    ]
    codes = g.codes("w", layout, np.uint8, source="fed" if g.flag("is fed") else "initializer")
    scales = layout[:1] if g.flag("per channel") else []
    scale, zero = g.positive("w_scale", scales, STEP), g.codes("w_zero", scales, np.uint8, 9)
    w = g.DequantizeLinear(codes, scale, zero, axis=0 if scales else None)
    return g.Transpose(channels_first(g, "x", shape) + w, perm=[0, 2, 3, 1])


@pattern(loses="Transpose")
def TransposedQuantization(g: GraphBuilder) -> Tensor:
    """A Transpose is pushed through a QuantizeLinear and a DequantizeLinear, whose axis must move with it."""
    shape = _image(g)
    scales = shape[1:2] if g.flag("per channel") else []
    own = g.positive("scale", scales, STEP), g.codes("zero", scales, np.uint8, 9)

    def rounded(x: Tensor) -> Tensor:
        return g.DequantizeLinear(g.QuantizeLinear(x, *own), *own)

    x = rounded(channels_first(g, "x", shape))
    between = g.form("between", "nothing", "Softmax", "a quantized Sigmoid")
    if between != "nothing":
        x = g.Softmax(x, axis=1) if between == "Softmax" else rounded(g.Sigmoid(x))
    return g.Transpose(x, perm=[0, 2, 3, 1])


@pattern(becomes="QLinearConv, QGemm")
def QuantizedBias(g: GraphBuilder) -> Tensor:
    """Between quantized values, an optimiser quantizes a float bias, and float weights too."""
    op, inputs, outputs = g.form("node", "Gemm", "Conv", "ConvTranspose"), g.dim("inputs", 2, 3), g.dim("outputs", 3, 2)
    is_transposed = op == "Gemm" and g.flag("transB")
    axis = 0 if op == "Conv" or is_transposed else 1
    taps = [] if op == "Gemm" else [2, 2]
    shape = [*([inputs, outputs] if axis else [outputs, inputs]), *taps]
    with g.surroundings():
        x = dequantized(g, "x", [g.dim("batch", 2, 1), inputs, *(3 for _ in taps)])
    form = g.form("weights", "per channel", "per tensor", "floats")
    if form == "floats":
        w = g.weight("w", shape, 0.3)
    else:
        scales = [outputs] if form == "per channel" else []
        own = g.positive("w_scale", scales, 0.01), g.codes("w_zero", scales, np.int8, 0)
        w = g.DequantizeLinear(g.codes("w", shape, np.int8), *own, axis=axis if scales else None)
    y = g.add(op, x, w, g.weight("bias", [outputs]), transB=1 if is_transposed else None)
    with g.surroundings():
        return quantized(g, y)


@pattern(becomes="QLinearConv", variant_of="QuantizedBias")
def QuantizedConvBias(g: GraphBuilder) -> Tensor:
    return QuantizedBias(g.only({"node": "Conv"}))


@pattern(becomes="QLinearConv")
def ChannelsLast(g: GraphBuilder) -> Tensor:
    """A quantized convolution runs with its channels last, and so does the quantized node after it."""
    shape = _image(g)
    with g.surroundings():
        x = g.Conv(dequantized(g, "x", shape), dequantized_weights(g, [shape[1], shape[1], 1, 1], 0)[0])
        codes = g.QuantizeLinear(x, *(own := parameters(g, "inner")))
        x = g.DequantizeLinear(codes, *own)
    op = g.form("node", "AveragePool", "GlobalAveragePool", "Add", "Concat", "Softmax", "LeakyRelu", "Resize", "Pad")
    if op in ("Add", "Concat"):
        with g.surroundings():
            other = dequantized(g, "z", shape)
        y = g.add(op, x, other, axis=1 if op == "Concat" else None)
    elif op == "AveragePool":
        y = g.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])
    elif op == "Pad":
        y = g.Pad(x, [0, 0, 1, 0, 0, 0, 0, 1])
    else:
        y = _moved(g, x, op) if op == "Resize" else g.add(op, x, axis=1 if op == "Softmax" else None)
    with g.surroundings():
        if op == "Softmax":
            return g.QuantizeLinear(y, 1 / 256, g.leaf("y_zero", 0, np.uint8))
        return g.QuantizeLinear(y, *own) if op in ("Resize", "Pad") else quantized(g, y)


@pattern(loses="QuantizeLinear")
def DoubleQuantization(g: GraphBuilder) -> Tensor:
    x, first = g.fed("x", features(g, 1, 2)), parameters(g, "first")
    x = g.DequantizeLinear(g.QuantizeLinear(x, *first), *first)
    if g.form("second", "the same", "its own") == "the same":
        second = (
            g.leaf("second_scale", g.value_of(first[0])),
            g.leaf("second_zero", zero := g.value_of(first[1]), zero.dtype),
        )
    else:
        second = parameters(g, "second")
    return g.DequantizeLinear(g.QuantizeLinear(x, *second), *second)


@pattern(loses="QuantizeLinear")
def QuantizedAgain(g: GraphBuilder) -> Tensor:
    """Codes that are dequantized and quantized in the same way stay as they are."""
    g.only({GOES_ON: not g.form("is an output", True, False), "in pairs": False})
    with g.surroundings():
        codes = g.Abs(g.codes("x", shape := features(g, 1), np.uint8, source="fed"))
    scales = shape[1:2] if g.flag("per channel") else []
    own = g.positive("x_scale", scales, STEP), g.codes("x_zero", scales, np.uint8, 9)
    return g.QuantizeLinear(g.DequantizeLinear(codes, *own), *own)


@pattern(loses="Relu, Clip")
def ClippedQuantization(g: GraphBuilder) -> Tensor:
    """The range of the integers does what the node did. Here it is 0 to 6, as after a ReLU6."""
    shape, op = features(g, 1, 2), g.form("node", "Clip", "Relu")
    if g.form("is dequantized", True, False):
        x = dequantized(g, "x", shape, 4 * STEP)
    else:
        x = (
            g.leaf("x", g.rng("x").uniform(-4, 8, shape), source="fed")
            if g.flag("is an input")
            else g.fed("x", shape) * 4
        )
    y = g.Clip(x, 0, 6) if op == "Clip" else g.Relu(x)
    return g.QuantizeLinear(
        y, g.leaf("y_scale", 6 / 255), g.leaf("y_zero", *((-128, np.int8) if g.flag("is signed") else (0, np.uint8)))
    )
