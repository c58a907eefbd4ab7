"""Quantizations that an optimiser moves, merges or drops."""

import numpy as np

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.parts import END, features
from generators.graphs.patterns.quantized import STEP, dequantized, parameters


def _image(g: GraphBuilder) -> list[int]:
    return [g.dim("batch", 1, 2), g.dim("channels", 2, 3, 1), g.dim("height", 2, 3), g.dim("width", 2, 4)]


def _moved(g: GraphBuilder, x: Tensor, *ops: str) -> Tensor:
    """Of an image, by a node that gives only values which it was given."""
    op = g.form("node", *ops)
    if op == "Transpose":
        return g.Transpose(x, perm=[0, 2, 3, 1])
    if op == "MaxPool":
        return g.MaxPool(x, kernel_shape=[2, 2])
    if op == "Resize":
        return g.Resize(x, None, g.leaf("factors", [1, 1, 2, 2], is_structure=True))
    if op in ("Unsqueeze", "ReduceMax", "ReduceMin"):
        return g.add(op, x, axes=[1])
    operands = {"Reshape": [[0, -1]], "Gather": [[0, -1]], "Slice": [[1], [END], [-1]], "Expand": [[2, 1, 1, 1, 1]]}
    return g.add(op, x, *operands.get(op, []))


@pattern(loses="QuantizeLinear")
def QuantizedMove(g: GraphBuilder) -> Tensor:
    """Between equal quantizations, the node runs on the integers."""
    x, same = dequantized(g, "x", _image(g)), (Tensor(g, "x_scale"), Tensor(g, "x_zero"))
    ops = "MaxPool", "Transpose", "Reshape", "Gather", "Slice", "Resize", "Unsqueeze", "Expand", "Flatten"
    return g.QuantizeLinear(_moved(g, x, *ops, "ReduceMax", "ReduceMin"), *same)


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
    first, second = g.outputs_of(g.Split(x, [shape[-1], 1], axis=-1, outputs=2))
    g.also_returns(g.QuantizeLinear(first, *same))
    return g.QuantizeLinear(second, *same)


@pattern(becomes="QLinearSigmoid", loses="Transpose")
def PropagatedQuantization(g: GraphBuilder) -> Tensor:
    """A quantization is copied to the other side of a node, so that the Sigmoid there can run on integers."""
    ops = "Transpose", "MaxPool", "Reshape", "Slice", "Unsqueeze"
    quantized = g.form("quantized", "before", "after", "weights")
    if quantized == "before":
        x = _moved(g, dequantized(g, "x", _image(g)), *ops)
        with g.surroundings():
            return g.QuantizeLinear(g.Sigmoid(x), *parameters(g, "y", 1 / 128))
    if quantized == "after":
        with g.surroundings():
            x = g.Sigmoid(dequantized(g, "x", _image(g)))
        return g.QuantizeLinear(_moved(g, x, *ops), *parameters(g, "y", 1 / 128))
    shape = _image(g)  # The Transposes around the sum cancel, once the integer weights are transposed too.
    w = g.DequantizeLinear(g.codes("w", [shape[1], 1, 1], np.uint8), STEP, g.codes("w_zero", [], np.uint8, 9))
    x = g.Transpose(g.fed("x", [shape[0], *shape[2:], shape[1]]), perm=[0, 3, 1, 2])
    return g.Transpose(x + w, perm=[0, 2, 3, 1])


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


@pattern(loses="Relu, Clip")
def ClippedQuantization(g: GraphBuilder) -> Tensor:
    """The range of the integers does what the node did. Here it is 0 to 6, as after a ReLU6."""
    shape, op = features(g, 1, 2), g.form("node", "Clip", "Relu")
    x = dequantized(g, "x", shape, 4 * STEP) if g.form("is dequantized", True, False) else g.fed("x", shape) * 4
    y = g.Clip(x, 0, 6) if op == "Clip" else g.Relu(x)
    return g.QuantizeLinear(
        y, g.leaf("y_scale", 6 / 255), g.leaf("y_zero", *((-128, np.int8) if g.flag("is signed") else (0, np.uint8)))
    )
