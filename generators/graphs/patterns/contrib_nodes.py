"""Contrib nodes that are in a model already, into which a session fuses their neighbours."""

import numpy as np

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.encoders import embedded
from generators.graphs.patterns.parts import fed_within


@pattern(variant_of="EmbedLayerNormalization")
def EmbeddingBeforeAttention(g: GraphBuilder) -> Tensor:
    g.symbolic_axes = 2
    x, shape = embedded(g)
    width = shape[-1]
    weights, bias = g.weight("qkv", [width, 3 * width], width**-0.5), g.weight("qkv_bias", [3 * width])
    return g.contrib("Attention", x, weights, bias, shape=shape, num_heads=1)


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
    y = g.contrib("FusedMatMul", a, b, shape=[batch, m, n], alpha=0.5, **({} if own == "nothing" else {own: 1}))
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
