"""Normalizations, embeddings and attention."""

import numpy as np
from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern


def _layer_norm(g: GraphBuilder, x: Tensor, width: int) -> Tensor:
    """As one node, or as exporters wrote it before opset 17."""
    gamma, beta = g.weight("gamma", [width], mean=1), g.weight("beta", [width])
    if g.opset >= 17 and g.form("norm", "one node", "spelled out") == "one node":
        return g.LayerNormalization(x, gamma, beta, epsilon=1e-3)
    centered = x - g.ReduceMean(x, axes=[-1])
    return centered / g.Sqrt(g.ReduceMean(centered**2, axes=[-1]) + 1e-3) * gamma + beta


def _as_bert_was_exported(g: GraphBuilder) -> None:
    """With a later opset or static shapes, a session does not find its attention."""
    g.opset, g.symbolic_axes = 11, 2


def _hidden_states(g: GraphBuilder, *ranks: int) -> list[int]:
    return [*g.dims("leading", *ranks), g.dim("width", 4, 3, 2, 8, 17)]


@pattern
def SkipLayerNormalization(g: GraphBuilder) -> Tensor:
    shape = _hidden_states(g, 2, 2, 2, 1)
    x, skip = g.fed("x", shape), g.fed("skip", shape)
    bias = g.form("bias", "none", "on the input", "on the skip")
    if bias == "on the input":
        x = x + g.weight("bias", shape[-1:])
    elif bias == "on the skip":
        skip = skip + g.weight("bias", shape[-1:])
    return _layer_norm(g, x + skip, shape[-1])


@pattern
def SimplifiedLayerNormalization(g: GraphBuilder) -> Tensor:
    shape = _hidden_states(g, 1, 2, 0)
    x = g.fed("x", shape)
    return x / g.Sqrt(g.ReduceMean(x**2, axes=[-1]) + 1e-3) * g.weight("gamma", shape[-1:], mean=1)


@pattern
def EmbedLayerNormalization(g: GraphBuilder) -> Tensor:
    _as_bert_was_exported(g)
    batch, tokens, width = g.dim("batch", 1, 2), g.dim("tokens", 2, 3, 1), g.dim("width", 4, 3, 8)

    def looked_up(name: str, rows: int) -> Tensor:
        ids = g.leaf(f"{name}_ids", g.rng(name).integers(0, rows, (batch, tokens)), np.int64, source="fed")
        return g.Gather(g.weight(name, [rows, width]), ids)

    words = looked_up("words", 7)
    shape = g.Shape(Tensor(g, "words_ids"))
    length = g.Cast(g.Gather(shape, g.structure("token_axis", 1)), to=TensorProto.INT64)
    positions = g.Unsqueeze(g.Range(g.structure("first", 0), length, g.structure("step", 1)), axes=[0])
    total = words + g.Gather(g.weight("positions", [tokens + 2, width]), g.Expand(positions, shape))
    normed = _layer_norm(g, total + looked_up("segments", 2) if g.flag("has segments") else total, width)
    return _attended(g, normed, batch, tokens, 1, width)  # it is fused only before an Attention node


def _attended(g: GraphBuilder, x: Tensor, batch: int, tokens: int, heads: int, size: int) -> Tensor:
    """BERT's self-attention, with its output projection and its residual."""
    width = heads * size

    def projected(name: str, source: Tensor) -> Tensor:
        return source @ g.weight(f"{name}_weight", [width, width], width**-0.5) + g.weight(f"{name}_bias", [width])

    def by_head(name: str, *perm: int) -> Tensor:
        return g.Transpose(g.Reshape(projected(name, x), g.structure(f"{name}_shape", [0, 0, heads, size])), perm=perm)

    lengths = g.rng("mask").integers(1, tokens + 1, (batch, 1))
    mask = g.leaf("mask", np.arange(tokens) < lengths, np.int64, source="fed")
    hiding = (1 - g.Cast(g.Unsqueeze(g.Unsqueeze(mask, axes=[1]), axes=[2]), to=TensorProto.FLOAT)) * -10000
    weights = g.Softmax(by_head("q", 0, 2, 1, 3) @ by_head("k", 0, 2, 3, 1) / size**0.5 + hiding, axis=3)
    context = g.Transpose(weights @ by_head("v", 0, 2, 1, 3), perm=[0, 2, 1, 3])
    return projected("out", g.Reshape(context, g.structure("merged_shape", [0, 0, width]))) + x


@pattern
def Attention(g: GraphBuilder) -> Tensor:
    _as_bert_was_exported(g)
    batch, tokens, heads, size = (
        g.dim("batch", 1, 2),
        g.dim("tokens", 2, 3, 1),
        g.dim("heads", 2, 1),
        g.dim("size", 2, 4),
    )
    x = _layer_norm(g, g.fed("x", [batch, tokens, heads * size]), heads * size)
    return _attended(g, x, batch, tokens, heads, size)
