"""Nodes that only move elements, and the arithmetic on shapes that leads to them."""

import numpy as np
from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.parts import END, channels_first, fed_within, shape_from, size_of


def _axes(g: GraphBuilder, rank: int) -> list[int]:
    return [g.dim(f"axis {axis}", 2, 3, 4, 1) for axis in range(rank)]


@pattern(loses="Concat")
def ComputedReshape(g: GraphBuilder) -> Tensor:
    """`x.view(x.size(0), x.size(1), 2, 3)` needs no arithmetic, since Reshape takes 0 for "the same"."""
    g.symbolic_axes = 2
    shape = [*_axes(g, 2), 6]
    x = g.fed("x", shape)
    source = g.form("sizes of", "itself", "its input", "another tensor")
    measured = g.fed("other", shape) if source == "another tensor" else x
    x = x @ g.weight("w", [6, 6]) if source == "its input" else x
    first, form = size_of(g, measured, 0), g.form("sizes", "kept", "one is -1", "multiplied", "sliced")
    if form == "sliced":
        second = g.Squeeze(g.Slice(g.Shape(measured), [1], [2], [0]), axes=[0])
        return g.Reshape(x, shape_from(g, first, second, 2, 3))
    if form == "multiplied":
        return g.Reshape(x, shape_from(g, first * size_of(g, measured, 1), 6))
    return g.Reshape(x, shape_from(g, first, size_of(g, measured, 1), -1 if form == "one is -1" else 2, 3))


@pattern(loses="Reshape, Squeeze, Unsqueeze")
def ReshapeChain(g: GraphBuilder) -> Tensor:
    a, b, c = _axes(g, 3)
    second = g.form("second", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Reshape of nothing", "Reshape to it")
    if second == "Reshape of nothing":
        return g.Reshape(g.Reshape(g.fed("x", [0, b, c]), [b, c, -1]), [0, 0, c], allowzero=1)
    if second == "Reshape to it":  # TorchScript flattens a shape before it uses it
        x = g.fed("x", [a, b, c])
        return g.Reshape(x, g.Reshape(g.Size(x), [-1]))
    x = g.Reshape(g.fed("x", [a, b, c]), [a * b, 1, c])
    if second == "Reshape":
        return g.Reshape(x, [0, -1] if g.flag("keeps an axis") else [a, b * c])
    return g.Flatten(x, axis=2) if second == "Flatten" else g.add(second, x, axes=[1])


@pattern(loses="Shape, Cast")
def KnownShape(g: GraphBuilder) -> Tensor:
    """A Shape is folded as far as it is known, and what only leads to it is dropped."""
    x, op = g.fed("x", _axes(g, 3)), g.form("before", "Cast", "Transpose", "nothing", "Transpose of unknown sizes")
    if op == "Cast":
        x = g.Cast(x, to=TensorProto.INT32)
    elif op != "nothing":
        g.symbolic_axes = 0 if op == "Transpose" else 3
        x = g.Transpose(x, perm=[1, 2, 0])
    sizes, part = g.Shape(x), g.form("part", "all", "Gather", "Slice")
    sizes = g.Gather(sizes, [-1]) if part == "Gather" else g.Slice(sizes, [1], [END]) if part == "Slice" else sizes
    return g.Expand(g.fed("fill", [1]), sizes)


@pattern(becomes="Split")
def GathersToSplit(g: GraphBuilder) -> Tensor:
    """`q, k, v = qkv[0], qkv[1], qkv[2]`."""
    a, b = _axes(g, 2)
    x, way = fed_within(g, "x", [a, 3, b]), g.form("taken by", "Gather", "Slice", "both", "Gather of a list")

    def part(n: int) -> Tensor:
        if way == "Slice" or (way == "both" and n):
            given = g.form("given", "axes and steps", "axes", "steps")
            if given == "steps":
                return g.Slice(x, [0, n], [END, n + 1], None, [1, 1])
            return g.Slice(x, [n], [n + 1], [1], [1] if "steps" in given else None)
        return g.Gather(x, [n] if way == "Gather of a list" else np.int64(n), axis=1)

    first, second, third = part(0), part(1), part(2)
    with g.surroundings():
        g.also_returns(g.Neg(first), g.Neg(second))
    return g.Relu(third)


@pattern(becomes="Split", variant_of="GathersToSplit")
def SlicesToSplit(g: GraphBuilder) -> Tensor:
    return GathersToSplit(g.only({"taken by": "Slice"}))


@pattern(becomes="Slice")
def GatherToSlice(g: GraphBuilder) -> Tensor:
    """`table[torch.arange(n)]`."""
    limit = g.structure("limit", g.dim("taken", 2, 3, 1), source="fed")
    indices = g.Range(np.int64(0), limit, np.int64(1))
    return g.Gather(g.fed("x", [g.dim("rows", 2, 3), 5, g.dim("columns", 2, 3)]), indices, axis=1)


@pattern(loses="Transpose")
def TransposedElementwise(g: GraphBuilder) -> Tensor:
    """A Transpose is pushed through a node, and cancels the one after it."""
    shape = _axes(g, 4)
    x, op = (
        channels_first(g, "x", shape),
        g.form("node", "Add", "nothing", "Clip", "PRelu", "Where", "Softmax", "Concat", "Cast", "Max"),
    )
    if op == "Add":
        x = x + (channels_first(g, "z", shape) if g.flag("both are transposed") else g.weight("z", [shape[1], 1, 1]))
    elif op == "Clip":
        x = g.Clip(x, -0.5, 1)
    elif op == "PRelu":
        x = g.PRelu(x, g.weight("slope", [shape[1], 1, 1]))
    elif op == "Where":
        x = g.Where(g.leaf("which", g.rng("which").random(shape[2:]) < 0.5, bool), x, 0.5)
    elif op == "Softmax":
        x = g.Softmax(x, axis=1)
    elif op == "Cast":
        x = g.Cast(x, to=getattr(TensorProto, g.form("to", "FLOAT16", "INT32", "BOOL", "BFLOAT16", "FLOAT8E4M3FN")))
        x = g.Cast(x, to=TensorProto.FLOAT) if g.flag("is cast back") else x
    elif op == "Max":
        x = g.Max(x, g.fed("row", shape[-1:]), g.weight("z", [shape[1], 1, 1]))
    elif op == "Concat":
        other = g.form("other", "transposed", "a constant", "an empty constant")
        rows = [shape[0], shape[1] * (other == "a constant"), *shape[2:]]
        x = g.Concat(x, channels_first(g, "z", shape) if other == "transposed" else g.weight("z", rows), axis=1)
    return g.Transpose(x, perm=[0, 2, 3, 1])


def _resized(g: GraphBuilder, x: Tensor, shape: list[int]) -> Tensor:
    axes = [3, 2] if g.flag("names its axes") else None
    region = g.leaf("region", [], is_structure=True) if g.flag("has an empty region") else None  # as opset 11 demands
    if g.flag("by sizes"):
        sizes = [*shape[:2], 2 * shape[2], 3 * shape[3]]
        return g.Resize(x, region, None, [sizes[axis] for axis in axes or range(4)], axes=axes)
    return g.Resize(x, region, g.leaf("factors", [3, 2] if axes else [1, 1, 2, 3], is_structure=True), axes=axes)


@pattern(loses="Transpose")
def TransposedMove(g: GraphBuilder) -> Tensor:
    shape = _axes(g, 4)
    op = g.form(
        "node", "Pad", "Slice", "Tile", "Split", "Gather", "Squeeze", "Unsqueeze", "Reshape", "Resize", "MaxPool"
    )
    if op in ("Squeeze", "Reshape"):
        shape[2] = 1
    x = channels_first(g, "x", [shape[0], shape[1] + 1, *shape[2:]] if op == "Split" else shape)
    if op == "Squeeze":
        return g.Transpose(g.Squeeze(x, axes=[2]), perm=[0, 2, 1])
    if op == "Unsqueeze":
        return g.Transpose(g.Unsqueeze(x, axes=[2]), perm=[0, 2, 3, 4, 1])
    if op == "Reshape":  # which only moves the axis of 1, as a Transpose would
        return g.Reshape(x, [shape[0], 1, shape[1], shape[3]])
    if op == "Split":
        x, rest = g.outputs_of(g.Split(x, [shape[1], 1], axis=1, outputs=2))
        g.also_returns(g.Transpose(rest, perm=[0, 2, 3, 1]))
    elif op == "Resize":
        x = _resized(g, x, shape)
    elif op == "MaxPool":
        x = g.MaxPool(x, kernel_shape=[2, 2], pads=[0, 0, 1, 1])
    elif op == "Gather":
        x = g.Gather(x, [-1, 0], axis=1)
    elif op == "Pad" and g.flag("names its axes"):
        g.opset = 18
        x = g.Pad(x, [1, 0, 0, 2], 0.5, [1, 3])
    else:
        x = g.add(
            op, x, *{"Pad": [[0, 0, 1, 0, 0, 1, 0, 2]], "Slice": [[-1], [END], [1], [1]], "Tile": [[1, 2, 1, 3]]}[op]
        )
    return g.Transpose(x, perm=[0, 2, 3, 1])


@pattern(loses="Transpose", variant_of="TransposedMove")
def TransposedResize(g: GraphBuilder) -> Tensor:
    return TransposedMove(g.only({"node": "Resize"}))


@pattern(loses="Reshape", variant_of="TransposedMove")
def TransposedReshape(g: GraphBuilder) -> Tensor:
    return TransposedMove(g.only({"node": "Reshape"}))


@pattern(loses="Transpose")
def TransposedReduction(g: GraphBuilder) -> Tensor:
    x = channels_first(g, "x", _axes(g, 4))
    op, keeps = g.form("node", "ReduceSum", "ReduceMean", "ReduceMax", "ArgMax"), g.form("keeps its axis", True, False)
    y = g.ArgMax(x, axis=2, keepdims=int(keeps)) if op == "ArgMax" else g.add(op, x, axes=[2], keepdims=int(keeps))
    return g.Transpose(y, perm=[0, 2, 3, 1] if keeps else [0, 2, 1])
