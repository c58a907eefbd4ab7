"""Matrix products and convolutions in floats, with what is folded into them."""

from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern


def _activated(g: GraphBuilder, x: Tensor, *more: str) -> Tensor:
    activation = g.form("activation", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip", *more)
    return g.Clip(x, -0.5, 1) if activation == "Clip" else g.add(activation, x)


@pattern
def FusedMatMul(g: GraphBuilder) -> Tensor:
    batch, m, k, n = g.dims("batch", 0, 1, 2), g.dim("M"), g.dim("K"), g.dim("N")
    vector = g.form("vector", "none", "none", "none", "none", "a", "b")
    folded = g.form("folded", "a transposed", "b transposed", "a scaled", "b scaled", "y scaled", "a's batch moved")

    def transposed(name: str, shape: list[int], perm: list[int]) -> Tensor:
        """In mixed precision a Cast lies before the product, and the optimiser moves the Transpose past it."""
        if g.form("is cast after its transpose", False, False, True):
            return g.Cast(g.Transpose(g.fed(name, shape, "float16"), perm=perm), to=TensorProto.FLOAT)
        return g.Transpose(g.fed(name, shape), perm=perm)

    def operand(name: str, *matrix: int) -> Tensor:
        shape, rank = [k] if vector == name else [*batch, *matrix], len(batch) + 2
        if folded == f"{name} transposed" and vector != name:
            return transposed(name, [*batch, *matrix[::-1]], [*range(rank - 2), rank - 1, rank - 2])
        if folded == f"{name}'s batch moved" and vector != name:
            return transposed(name, [m, *batch, k], [*range(1, rank - 1), 0, rank - 1])
        x = g.fed(name, shape) if name == "a" or g.flag("b is fed") else g.weight(name, shape[-2:])
        return x * 2.5 if folded == f"{name} scaled" else x

    product = operand("a", m, k) @ operand("b", k, n)
    return product / 4 if folded == "y scaled" or vector == folded[0] else product


@pattern
def FusedGemm(g: GraphBuilder) -> Tensor:
    m, k, n = g.dim("M"), g.dim("K"), g.dim("N")
    product = g.form("product", "Gemm", "Gemm", "MatMul", "MatMul with a batch", "transposed Gemm", "Gemm and Sum")
    shape = {"transposed Gemm": [k, m], "MatMul with a batch": [2, m, k]}.get(product, [m, k])
    x, w, bias = g.fed("x", shape), g.weight("w", [k, n]), g.weight("bias", [n])
    if product.startswith("MatMul"):
        y = x @ w + bias
    elif product == "Gemm and Sum":
        y = g.Sum(g.Gemm(x, w), bias)
    else:
        y = g.Gemm(g.Transpose(x, perm=[1, 0]) if product == "transposed Gemm" else x, w, bias)
    return _activated(g, y, "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu")


def image(g: GraphBuilder, channels: int) -> list[int]:
    sides = [g.dim(f"side {axis}", 3, 4, 6) for axis in range(g.form("spatial axes", 2, 2, 2, 1, 3))]
    return [g.dim("batch", 1, 2), channels, *sides]


def convolution(g: GraphBuilder) -> tuple[list[int], list[int], int | None]:
    """The shapes of the input and the filters, and the groups. Multiples of 8 channels go to a blocked layout."""
    channels, filters = g.dim("channels", 2, 3, 1, 8, 16), g.dim("filters", 2, 3, 1, 8, 16)
    shape, taps = image(g, channels), g.form("taps", 2, 1)
    if g.form("depthwise", False, False, False, True):
        return shape, [channels, 1, *[taps] * (len(shape) - 2)], channels
    return shape, [filters, channels, *[taps] * (len(shape) - 2)], None


@pattern
def FusedConv(g: GraphBuilder) -> Tensor:
    shape, kernel, group = convolution(g)
    filters, ones, x = kernel[0], [1] * (len(shape) - 2), g.fed("x", shape)
    between = g.form("between", "nothing", "BatchNormalization", "a bias", "a scale", "a residual", "a Pad before")
    if between == "a Pad before":
        x = g.Pad(x, g.structure("pads", [0, 0, *ones] * 2), 0)
    y = g.Conv(x, g.weight("w", kernel, 0.3), g.weight("bias", [filters]), group=group)
    if between == "BatchNormalization":
        statistics = (g.weight(name, [filters]) for name in ("scale", "shift", "mean"))
        y = g.BatchNormalization(y, *statistics, g.positive("variance", [filters], 1))
    elif between == "a bias":
        y = y + g.weight("shift", [filters, *ones])
    elif between == "a scale":
        y = y * g.weight("scale", [filters, *ones])
    elif between == "a residual":
        y = y + g.fed("z", [shape[0], filters, *(side - kernel[-1] + 1 for side in shape[2:])])
    return _activated(g, y, "HardSwish")
