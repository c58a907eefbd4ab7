"""What several patterns have in common: exporters' ways with shapes, and masks."""

import numpy as np
from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor

LOWEST = float(np.finfo(np.float32).min)
END = np.iinfo(np.int64).max  # of a Slice that goes to the end


def features(g: GraphBuilder, *ranks: int) -> list[int]:
    """Leading axes, of which there are one of these numbers, and a last one."""
    return [*g.dims("leading", *(ranks or (2, 1, 0))), g.dim("width")]


def fed_within(g: GraphBuilder, name: str, shape: list[int]) -> Tensor:
    """The result of an earlier node. Many rewrites leave a node alone that reads a graph input."""
    with g.surroundings():
        return g.Neg(g.fed(name, shape))


def is_traced(g: GraphBuilder) -> bool:
    """PyTorch's older exporter computes each size in the graph, and the newer one writes the sizes that it knows."""
    if g.form("exporter", "dynamo", "TorchScript") == "dynamo":
        g.opset = 18
        return False
    return True


def size_of(g: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    return g.Gather(g.Shape(x), np.int64(axis), axis=0)


def shape_from(g: GraphBuilder, *sizes: Tensor | int) -> Tensor:
    return g.Concat(*([size] if isinstance(size, int) else g.Unsqueeze(size, axes=[0]) for size in sizes), axis=0)


def linear(g: GraphBuilder, name: str, x: Tensor, inputs: int, outputs: int, biased: bool = True) -> Tensor:
    product = x @ g.weight(f"{name}_weight", [inputs, outputs], inputs**-0.5)
    return product + g.weight(f"{name}_bias", [outputs]) if biased else product


def padding_mask(g: GraphBuilder, batch: int, tokens: int, dtype: str = "int64", first: str = "right") -> Tensor:
    """As a tokenizer gives it. The first row has padding, if there is room for any."""
    side = g.form("padding", *dict.fromkeys((first, "right", "left", "none")))
    lengths = g.rng("mask").integers(1, tokens + 1, (batch, 1))
    lengths[0] = max(min(lengths[0, 0], tokens - 1), 1)
    kept = np.arange(tokens) < (tokens if side == "none" else lengths) * np.ones_like(lengths)
    return g.leaf("attention_mask", kept[:, ::-1] if side == "left" else kept, dtype, source="fed")


def additive(g: GraphBuilder, mask: Tensor, fill: float) -> Tensor:
    """From [batch, tokens] of 0 and 1 to a term for the scores."""
    return (1 - g.Cast(g.Unsqueeze(g.Unsqueeze(mask, axes=[1]), axes=[2]), to=TensorProto.FLOAT)) * fill


def channels_first(g: GraphBuilder, name: str, shape: list[int]) -> Tensor:
    """As converters from TensorFlow write it. `shape` is that of the result."""
    return g.Transpose(g.fed(name, [shape[0], *shape[2:], shape[1]]), perm=[0, 3, 1, 2])
