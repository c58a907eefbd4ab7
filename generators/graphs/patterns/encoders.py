"""The embeddings and attention of encoders."""

import numpy as np
from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.normalization import layer_norm
from generators.graphs.patterns.parts import (
    END,
    LOWEST,
    additive,
    linear,
    padding_mask,
    shape_from,
    size_of,
)


def _as_bert_was_exported(g: GraphBuilder) -> None:
    """With a later opset or static shapes, a session does not find its attention."""
    g.opset, g.symbolic_axes = 11, 2


def _sizes(g: GraphBuilder) -> tuple[int, int, int, int]:
    batch, tokens, heads = g.dim("batch", 2, 1), g.dim("tokens", 3, 2, 1), g.dim("heads", 2, 1)
    g.note("as many tokens as heads", tokens == heads)
    return batch, tokens, heads, g.dim("size", 2, 4)


def _closed(g: GraphBuilder, context: Tensor, x: Tensor, width: int) -> Tensor:
    """The output projection, the residual, and the normalization at which offline optimisers begin to look."""
    total = linear(g, "out", context, width, width) + x
    with g.surroundings():
        return layer_norm(g, total, width, "out_")


def _attended(g: GraphBuilder, x: Tensor, batch: int, tokens: int, heads: int, size: int, fill: float) -> Tensor:
    """BERT's self-attention."""
    width = heads * size

    def by_head(name: str, *perm: int) -> Tensor:
        split = g.Reshape(linear(g, name, x, width, width), g.structure(f"{name}_shape", [0, 0, heads, size]))
        return g.Transpose(split, perm=perm)

    hiding = additive(g, padding_mask(g, batch, tokens), fill)
    weights = g.Softmax(by_head("q", 0, 2, 1, 3) @ by_head("k", 0, 2, 3, 1) / size**0.5 + hiding, axis=3)
    context = g.Transpose(weights @ by_head("v", 0, 2, 1, 3), perm=[0, 2, 1, 3])
    return _closed(g, g.Reshape(context, g.structure("merged_shape", [0, 0, width])), x, width)


def embedded(g: GraphBuilder) -> tuple[Tensor, list[int]]:
    """With its shape."""
    batch, tokens, width = g.dim("batch", 2, 1), g.dim("tokens", 3, 2, 1), g.dim("width", 4, 3, 8)

    def looked_up(name: str, rows: int) -> Tensor:
        ids = g.leaf(f"{name}_ids", g.rng(name).integers(0, rows, (batch, tokens)), np.int64, source="fed")
        return g.Gather(g.weight(name, [rows, width]), ids)

    words, form = looked_up("words", 7), g.form("positions", "counted", "sliced", "constant")
    if form == "counted":
        shape = g.Shape(Tensor(g, "words_ids"))
        length = g.Cast(g.Gather(shape, g.structure("token_axis", 1)), to=TensorProto.INT64)
        counted = g.Unsqueeze(g.Range(g.structure("first", 0), length, g.structure("step", 1)), axes=[0])
        positions = g.Gather(g.weight("positions", [tokens + 2, width]), g.Expand(counted, shape))
    elif form == "constant":  # in a model of fixed sizes
        g.symbolic_axes, rows = 0, batch if g.flag("positions for each row") else 1
        ids = g.structure("position_ids", [range(tokens)] * rows)
        positions = g.Gather(g.weight("positions", [tokens + 2, width]), ids)
    else:  # from a buffer, as in Transformers 4
        length = g.Unsqueeze(size_of(g, Tensor(g, "words_ids"), 1), axes=[0])
        counted = g.Slice(g.structure("position_ids", [range(tokens + 2)]), [0], length, [1], [1])
        positions = g.Gather(g.weight("positions", [tokens + 2, width]), counted)
    total = words + positions
    normed = layer_norm(g, total + looked_up("segments", 2) if g.form("has segments", True, False) else total, width)
    return normed, [batch, tokens, width]


@pattern()
def EmbedLayerNormalization(g: GraphBuilder) -> Tensor:
    _as_bert_was_exported(g)
    normed, (batch, tokens, width) = embedded(g)
    with g.surroundings():  # it is fused only before an Attention node
        return _attended(g, normed, batch, tokens, 1, width, -10000)


def _normed_input(g: GraphBuilder, shape: list[int]) -> Tensor:
    with g.surroundings():
        return layer_norm(g, g.fed("x", shape), shape[-1])


@pattern()
def Attention(g: GraphBuilder) -> Tensor:
    _as_bert_was_exported(g)
    batch, tokens, heads, size = _sizes(g)
    fill = -10000 if g.form("fill", "-10000", "lowest") == "-10000" else LOWEST
    return _attended(g, _normed_input(g, [batch, tokens, heads * size]), batch, tokens, heads, size, fill)


@pattern(becomes="Attention")
def DistilBertAttention(g: GraphBuilder) -> Tensor:
    """It scales the queries, and puts a constant in place of the hidden scores."""
    _as_bert_was_exported(g)
    g.symbols = "by axis"
    batch, tokens, heads, size = _sizes(g)
    x = _normed_input(g, [batch, tokens, width := heads * size])
    rows, columns = size_of(g, x, 0), size_of(g, x, 1)

    def by_head(name: str, *perm: int) -> Tensor:
        return g.Transpose(g.Reshape(linear(g, name, x, width, width), [0, -1, heads, size]), perm=perm)

    scores = by_head("q", 0, 2, 1, 3) / size**0.5 @ by_head("k", 0, 2, 3, 1)
    dtype = g.form("mask", "float32", "int64")
    is_hidden = g.Equal(padding_mask(g, batch, tokens, dtype), g.leaf("zero", 0, dtype))
    is_hidden = g.Expand(g.Reshape(is_hidden, shape_from(g, rows, 1, 1, columns)), g.Shape(scores))
    weights = g.Softmax(g.Where(is_hidden, -np.inf, scores), axis=3)
    context = g.Transpose(weights @ by_head("v", 0, 2, 1, 3), perm=[0, 2, 1, 3])
    return _closed(g, g.Reshape(context, shape_from(g, rows, -1, width)), x, width)


def _conv1d(g: GraphBuilder, name: str, x: Tensor, inputs: int, outputs: int) -> Tensor:
    """GPT-2's linear layer, which is a Gemm between two Reshapes."""
    with g.surroundings():
        shape = shape_from(g, size_of(g, x, 0), size_of(g, x, 1), outputs)
        rows = g.Reshape(x, shape_from(g, -1, g.Squeeze(g.Slice(g.Shape(x), [-1], [END], [0]), axes=[0])))
    weights, bias = g.weight(f"{name}_weight", [inputs, outputs], inputs**-0.5), g.weight(f"{name}_bias", [outputs])
    return g.Reshape(g.Gemm(rows, weights, bias), shape)


def _causally_masked(g: GraphBuilder, scores: Tensor, longest: int) -> Tensor:
    sizes = g.Shape(scores)
    total, new = (g.Squeeze(g.Slice(sizes, [start], [end], [0]), axes=[0]) for start, end in ((-1, END), (-2, -1)))
    first, last = g.Unsqueeze(total - new, axes=[0]), g.Unsqueeze(total, axes=[0])
    triangle = g.leaf("triangle", np.tri(longest)[None, None], np.uint8)
    is_seen = g.Slice(g.Slice(triangle, first, last, [2], [1]), [0], last, [3], [1])
    return g.Where(g.Cast(is_seen, to=TensorProto.BOOL), scores, -10000)


@pattern(becomes="Attention")
def Gpt2Attention(g: GraphBuilder) -> Tensor:
    """It has one product for the queries, keys and values, and one cache for the last two."""
    _as_bert_was_exported(g)
    batch, tokens, heads, size = _sizes(g)
    width, past = heads * size, g.dim("past", 2, 3)
    with g.surroundings():  # it is fused only after a sum
        x = g.fed("x", [batch, tokens, width]) + g.weight("positions", [width])
        normed = layer_norm(g, x, width)
    parts = g.outputs_of(g.Split(_conv1d(g, "qkv", normed, width, 3 * width), [width] * 3, axis=2, outputs=3))
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (g.Transpose(g.Reshape(one, [0, 0, heads, -1]), perm=perm) for one, perm in zip(parts, orders))
    if g.form("has a past", True, False):
        cache = g.fed("past", [2, batch, heads, past, size])
        k = g.Concat(g.Transpose(g.Gather(cache, np.int64(0)), perm=[0, 1, 3, 2]), k, axis=-1)
        v = g.Concat(g.Gather(cache, np.int64(1)), v, axis=-2)
        both = g.Transpose(k, perm=[0, 1, 3, 2]), v
        g.also_returns(g.Concat(*(g.Unsqueeze(one, axes=[0]) for one in both), axis=0))
    weights = g.Softmax(_causally_masked(g, q @ k / size**0.5, past + tokens + 1), axis=3)
    context = g.Reshape(g.Transpose(weights @ v, perm=[0, 2, 1, 3]), [0, 0, -1])
    with g.surroundings():
        return x + _conv1d(g, "out", context, width, width)


@pattern(becomes="MultiHeadAttention")
def ImageAttention(g: GraphBuilder) -> Tensor:
    """MobileCLIP's, with one product for the queries, keys and values of all pixels."""
    batch, tokens, heads, size = _sizes(g)
    width = heads * size
    x = g.Transpose(g.Reshape(g.fed("x", [batch, width, 1, tokens]), [batch, width, tokens]), perm=[0, 2, 1])
    packed = g.Reshape(linear(g, "qkv", x, width, 3 * width, biased=False), [batch, tokens, 3, heads, size])
    q, k, v = g.outputs_of(g.Split(packed, [1, 1, 1], axis=2, outputs=3))
    q, v = (g.Squeeze(g.Transpose(one, perm=[2, 0, 3, 1, 4]), axes=[0]) for one in (q, v))
    weights = g.Softmax(q * size**-0.5 @ g.Transpose(g.Squeeze(k, axes=[2]), perm=[0, 2, 3, 1]), axis=-1)
    context = g.Reshape(g.Transpose(weights @ v, perm=[0, 2, 1, 3]), [batch, tokens, width])
    return linear(g, "out", context, width, width)
