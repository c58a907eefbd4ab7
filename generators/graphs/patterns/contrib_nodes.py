"""Contrib nodes that are in a model already, into which a session fuses their neighbours."""

from functools import partial
from typing import Any

import numpy as np

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.encoders import embedded
from generators.graphs.patterns.parts import fed_within
from generators.graphs.patterns.quantized import parameters


@pattern(variant_of="EmbedLayerNormalization")
def EmbeddingBeforeAttention(g: GraphBuilder) -> Tensor:
    g.symbolic_axes = 2
    x, shape = embedded(g)
    width = shape[-1]
    weights, bias = g.weight("qkv", [width, 3 * width], width**-0.5), g.weight("qkv_bias", [3 * width])
    return g.contrib("Attention", x, weights, bias, shape=shape, num_heads=1)


@pattern(variant_of="EmbedLayerNormalization")
def EmbeddingOfFixedSize(g: GraphBuilder) -> Tensor:
    return EmbeddingBeforeAttention(g.only({"positions": "constant", "positions for each row": True}))


@pattern(becomes="blocked Conv")
def BlockedFusedConv(g: GraphBuilder) -> Tensor:
    shape = [g.dim("batch", 1, 2), channels := 16, g.dim("height", 3, 4), g.dim("width", 3, 2)]
    x, w, bias = fed_within(g, "x", shape), g.weight("w", [channels, channels, 1, 1], 0.3), g.weight("bias", [channels])
    residual = g.fed("z", shape) if g.flag("has a residual") else None
    y = g.contrib("FusedConv", x, w, bias, residual, shape=shape, activation=g.form("activation", "Relu", "Tanh"))
    after = g.form("after", "an Add", "Sigmoid")
    return y + g.fed("other", shape) if after == "an Add" else g.Sigmoid(y)


@pattern(loses="Transpose, Mul")
def FusedMatMulNeighbours(g: GraphBuilder) -> Tensor:
    """It has a scale and a transposition of its own, with which the new ones must be combined."""
    batch, m, k, n = g.dim("batch", 2, 3), g.dim("M"), g.dim("K"), g.dim("N")
    own = g.form("its own", "nothing", "transA", "transB", "transBatchA")
    shape = {"transA": [batch, k, m], "transBatchA": [m, batch, k]}.get(own, [batch, m, k])
    a = g.Transpose(g.fed("a", [shape[0], shape[2], shape[1]]), perm=[0, 2, 1])
    b = g.fed("b", [batch, n, k] if own == "transB" else [batch, k, n])
    stated: dict[str, Any] = {} if own == "nothing" else {own: 1}
    # No mutation multiplies by this `alpha`, or a lost factor would look like an ignored `alpha`.
    y = g.contrib("FusedMatMul", a, b, shape=[batch, m, n], alpha=0.375, **stated)
    return y * 3


@pattern(loses="Add")
def BiasedMatMulNBits(g: GraphBuilder) -> Tensor:
    leading, k, n = g.dims("leading", 1, 2), 32, g.dim("N")
    x, codes = fed_within(g, "x", [*leading, k]), g.codes("w", [n, 1, k // 2], np.uint8, 127)
    scales, bias = g.positive("scales", [n, 1], 0.05), g.weight("own_bias", [n]) if g.flag("has a bias") else None
    y = g.contrib(
        "MatMulNBits", x, codes, scales, None, None, bias, shape=[*leading, n], K=k, N=n, block_size=k, bits=4
    )
    return y + g.weight("bias", [n])


@pattern(loses="Transpose")
def TransposedQLinear(g: GraphBuilder) -> Tensor:
    """A Transpose is pushed through a node that works on integers, and cancels the one after it."""
    shape = [g.dim("batch", 2, 1), g.dim("channels", 2, 3), g.dim("height", 2, 3), g.dim("width", 3, 2)]
    g.only({"in pairs": False})

    def transposed(name: str) -> tuple[Tensor, Tensor, Tensor]:
        codes = g.codes(name, [shape[0], *shape[2:], shape[1]], np.uint8, source="fed")
        return g.Transpose(codes, perm=[0, 3, 1, 2]), *parameters(g, name)

    x, out = transposed("x"), parameters(g, "y")
    op = g.form("node", "Softmax", "Add", "Concat", "GlobalAveragePool", "AveragePool", "ReduceMean")
    node = partial(g.contrib, f"QLinear{op}", dtype=np.uint8)
    if op == "Softmax":
        whole_range = g.leaf("y_scale", 1 / 256), g.leaf("y_zero", 0, np.uint8)
        y = node(*x, *whole_range, shape=shape, axis=g.form("along", 1, -1, 2), opset=g.form("as of opset", 13, 11))
    elif op == "Add":
        row = g.codes("row", shape[-1:], np.uint8), *parameters(g, "row")
        y = node(*x, *(row if g.flag("adds a row") else transposed("z")), *out, shape=shape)
    elif op == "Concat":
        y = node(*out, *x, *transposed("z"), shape=[shape[0], 2 * shape[1], *shape[2:]], axis=1)
    elif op == "AveragePool":
        y = node(*x, *out, shape=[*shape[:2], shape[2] - 1, shape[3]], kernel_shape=[2, 1])
    elif op == "GlobalAveragePool":
        is_last = g.flag("channels_last")
        y = node(
            *x, *out, shape=[shape[0], 1, 1, shape[3]] if is_last else [*shape[:2], 1, 1], channels_last=int(is_last)
        )
    else:
        y = node(*x, *out, shape=[*shape[:2], 1, shape[3]], axes=[2], keepdims=1)
    return g.Transpose(y, perm=[0, 2, 3, 1])
