"""Nodes that an optimiser drops, or merges with their neighbours."""

from typing import Any

from onnx import TensorProto

from generators.graphs.builder import GOES_ON, GraphBuilder, Tensor
from generators.graphs.inference import TensorAttribute
from generators.graphs.patterns import pattern
from generators.graphs.patterns.parts import END, features, fed_within


@pattern(loses="Add, Sub, Mul, Div")
def NeutralOperand(g: GraphBuilder) -> Tensor:
    op = g.form("node", "Add", "Mul", "Sub", "Div")
    return g.add(op, fed_within(g, "x", features(g)), 0 if op in ("Add", "Sub") else 1)


@pattern(loses="Identity, Dropout, Cast, Expand, Slice")
def NeutralNode(g: GraphBuilder) -> Tensor:
    shape = features(g, 1, 2)
    op = g.form("node", "Identity", "Dropout", "Cast", "Expand", "Slice", "Pad", "Reshape")
    shape[0] = 1 if op == "Expand" and g.flag("has an axis of 1") else shape[0]
    x = fed_within(g, "x", shape)
    if op == "Dropout":
        return g.Dropout(x, 0.5, g.leaf("training_mode", False, bool)) if g.flag("has a ratio") else g.Dropout(x)
    if op == "Slice":
        given = g.form("given", "axes and steps", "axes", "steps", "neither")
        return g.Slice(x, [0], [END], [-1] if "axes" in given else None, [1] if "steps" in given else None)
    if op in ("Expand", "Reshape", "Pad"):
        return g.add(op, x, [0] * 2 * len(shape) if op == "Pad" else shape)
    return g.Cast(x, to=TensorProto.FLOAT) if op == "Cast" else g.Identity(x)


@pattern(loses="Identity", variant_of="NeutralNode")
def LastIdentity(g: GraphBuilder) -> Tensor:
    """The node before it must take over the name of the output."""
    return NeutralNode(g.only({"node": "Identity", GOES_ON: False}))


@pattern(loses="Slice", variant_of="NeutralNode")
def NeutralSlice(g: GraphBuilder) -> Tensor:
    return NeutralNode(g.only({"node": "Slice"}))


@pattern(loses="Expand", variant_of="NeutralNode")
def NeutralExpand(g: GraphBuilder) -> Tensor:
    return NeutralNode(g.only({"node": "Expand"}))


@pattern(loses="Relu, Clip")
def ReluClip(g: GraphBuilder) -> Tensor:
    x, first = g.fed("x", features(g, 1)), g.form("first", "Relu", "Relu", "Clip", "Max")
    if first == "Max":
        return g.Min(g.Max(x, -0.5), 1)
    g.opset = 10 if g.flag("limits are attributes") else g.opset
    x = g.Relu(x) if first == "Relu" else g.Clip(x, -0.75, 0.5)
    return g.Clip(x, 0.25 if g.flag("min is positive") else -1, -0.5 if g.flag("max is negative") else 2)


@pattern(loses="Mul")
def DivMul(g: GraphBuilder) -> Tensor:
    """`1 / a * b` is `b / a`."""
    shape = features(g, 1, 2)
    return 1 / g.leaf("a", g.rng("a").uniform(0.5, 3, shape), source="fed") * g.fed("b", shape)


@pattern(loses="Not")
def NotWhere(g: GraphBuilder) -> Tensor:
    shape = features(g, 1, 2)
    condition = g.leaf("which", g.rng("which").random(shape) < 0.5, bool, source="fed")
    condition = g.Less(g.fed("c", shape), 0) if g.flag("compares") else condition
    return g.Where(g.Not(condition), g.fed("a", shape), g.fed("b", shape))


_CASTS = {"float16": TensorProto.FLOAT16, "float32": TensorProto.FLOAT, "float64": TensorProto.DOUBLE}
_CASTS |= {"int32": TensorProto.INT32, "int64": TensorProto.INT64, "uint8": TensorProto.UINT8, "bool": TensorProto.BOOL}


@pattern(loses="Cast")
def CastChain(g: GraphBuilder) -> Tensor:
    """The first Cast can go only if it loses nothing. Around a float16 node, ONNX Runtime adds Casts of its own."""
    chains = [
        "float32 float64 float32",
        "float32 float32 int32",
        "float16 float32 float16",
        "float16 float32 int32",
        "float16 int32 float32",
        "float16 bool float16",
        "float32 int32 float32",
        "float32 int32 bool",
        "float32 int64 float16",
        "float32 bool float32",
        "float32 uint8 float16",
        "int32 int64 int32",
        "int32 bool int32",
        "int32 uint8 int32",
        "int64 float32 int64",
        "int64 float16 int32",
    ]
    first, middle, last = g.form("types", *chains).split()
    shape = features(g, 1)
    x = g.leaf("x", g.rng("x").uniform(0, 2.4 if "float" in first else 200, shape), first, source="fed")
    with g.surroundings():
        x = g.Abs(x) if g.form("follows a node", True, False) else x
    return g.Cast(g.Cast(x, to=_CASTS[middle]), to=_CASTS[last])


@pattern(becomes="Cast")
def Float16Nodes(g: GraphBuilder) -> Tensor:
    """Nodes without a float16 kernel get Casts around them. Two in a row cancel, and those of weights fold."""
    shape, node = features(g, 1, 2), g.form("node", "MatMul", "LayerNormalization", "Clip", "Cast")
    x = g.fed("x", shape, "float16")
    if node == "MatMul":
        x = x @ g.weight("w", [shape[-1]] * 2, dtype="float16")
    elif node == "LayerNormalization":
        x = g.LayerNormalization(x, g.weight("gamma", shape[-1:], mean=1, dtype="float16"))
    elif node == "Clip":
        x = g.Clip(x, g.leaf("least", -1, "float16"), g.leaf("most", 1, "float16"))
    else:
        x = g.Cast(g.Tanh(g.Cast(x, to=TensorProto.FLOAT)), to=TensorProto.FLOAT16)
    return g.Sigmoid(x + g.weight("bias", shape[-1:], dtype="float16"))


@pattern(loses="LeakyRelu, Add, Softmax, Clip, ReduceSum, Transpose")
def CommonSubexpression(g: GraphBuilder) -> Tensor:
    """Two nodes are the same, and so are their constants, until a mutation changes one."""
    shape = features(g, 1, 2)
    x, op = g.fed("x", shape), g.form("node", "LeakyRelu", "Add", "Softmax", "Clip", "ReduceSum", "Transpose")
    operands = {"Add": [1.5], "Clip": [-0.5, 1]}.get(op, [])
    stated: dict[str, dict[str, Any]] = {
        "LeakyRelu": {"alpha": 0.2},
        "Softmax": {"axis": -1},
        "ReduceSum": {"axes": [-1]},
        "Transpose": {"perm": [*range(1, len(shape)), 0]},
    }
    first, second = (g.add(op, x, *operands, **stated.get(op, {})) for _ in range(2))
    with g.surroundings():
        return first * g.Sigmoid(second)


def _with_several_outputs(g: GraphBuilder, x: Tensor, width: int, name: str, outputs: int) -> list[Tensor]:
    """Of a node that may leave out some of them."""
    op = g.form("node", "LayerNormalization", "MaxPool", "TopK", "Split")
    if op == "LayerNormalization":
        return g.outputs_of(g.LayerNormalization(x, g.leaf(f"{name}_gamma", [1.5] * width), outputs=outputs))
    if op == "MaxPool":
        return g.outputs_of(g.MaxPool(x, kernel_shape=[2], outputs=outputs))
    return g.outputs_of(g.TopK(x, [1], outputs=2) if op == "TopK" else g.Split(x, [width - 1, 1], axis=-1, outputs=2))


def _three_axes(g: GraphBuilder) -> list[int]:
    return [g.dim("batch", 2, 1), g.dim("rows", 2, 3), g.dim("width", 3, 4)]


@pattern(loses="LayerNormalization, MaxPool, TopK, Split")
def CommonOutputs(g: GraphBuilder) -> Tensor:
    """Two nodes are the same, but for the outputs that they have, or that are read."""
    x = g.fed("x", shape := _three_axes(g))
    counts = g.form("outputs", "1 1", "1 2", "2 1", "2 2").split()
    first, second = (_with_several_outputs(g, x, shape[-1], name, int(n)) for name, n in zip("ab", counts))
    with g.surroundings():
        g.also_returns(g.Neg(first[-1]))
        return g.Abs(second[-1])


@pattern(loses="LayerNormalization, MaxPool, TopK, Split")
def FoldedOutputs(g: GraphBuilder) -> Tensor:
    """A node of constants has several outputs, each of which becomes a constant."""
    w = g.weight("w", shape := _three_axes(g))
    first, *others = _with_several_outputs(g, w, shape[-1], "w", g.form("outputs", 1, 2))
    with g.surroundings():
        g.also_returns(*(g.Neg(one) for one in others))
        return g.fed("x", [1]) - first


@pattern(loses="ConstantOfShape")
def CommonFill(g: GraphBuilder) -> Tensor:
    """Two nodes are the same, but for an attribute that is a tensor."""
    g.symbolic_axes = 1
    x, dtype = g.fed("x", features(g, 1)), g.form("dtype", "float32", "float16", "int64", "float64", "int32")
    fills = {"the same": (dtype, 2), "another value": (dtype, 3), "another type": ("uint8", 2)}
    sizes, other = g.Shape(x), fills[g.form("second", *fills)]
    first, second = (g.ConstantOfShape(sizes, value=TensorAttribute(to, (n,))) for to, n in ((dtype, 2), other))
    with g.surroundings():
        return (x + g.Cast(first, to=TensorProto.FLOAT)) * g.Cast(second, to=TensorProto.FLOAT)


_LABELS: dict[str, tuple[Any, ...]] = {
    "int64": (0, 1, 2, 3),
    "float": (0.0, 1.0, 2.0, 3.0),
    "string": ("a", "b", "c", "d"),
}
_LABEL_DTYPES = {"int64": "int64", "float": "float32", "string": "object"}


@pattern(loses="LabelEncoder")
def LabelEncoders(g: GraphBuilder) -> Tensor:
    """Two lookups in a row become one, as in pipelines from scikit-learn. Each has a label that it lacks."""
    g.opset = 20
    chains = "int64 string int64", "int64 int64 int64", "float string float", "int64 float int64", "float int64 float"
    first, middle, last = g.form("types", *chains).split()
    as_tensors = g.form("tensors", "none", "keys", "values", "default", "keys values default").split()

    def encoded(x: Tensor, source: str, target: str) -> Tensor:
        keys, values = _LABELS[source], _LABELS[target]
        keys = (keys[0], keys[1], keys[0]) if g.flag("a key comes twice") else keys[:3]
        parts = {"keys": (source, keys), "values": (target, values[:0:-1]), "default": (target, values[:1])}
        stated: dict[str, Any] = {}
        for part, (kind, labels) in parts.items():
            if part in as_tensors:
                stated[f"{part}_tensor"] = TensorAttribute(_LABEL_DTYPES[kind], labels)
            elif part != "default":
                stated[f"{part}_{kind}s"] = list(labels)
            elif g.form("states its default", True, False):
                stated[f"default_{kind}"] = labels[0]
        return g.LabelEncoder(x, **stated)

    x = g.leaf("x", g.rng("x").permutation(10) % 5, _LABEL_DTYPES[first], source="fed")
    return encoded(encoded(x, first, middle), middle, last)


@pattern(loses="Unsqueeze, Transpose, Mul, Cast, Gather")
def ConstantFolding(g: GraphBuilder) -> Tensor:
    shape = features(g, 1)
    w, op = g.weight("w", shape), g.form("node", "Unsqueeze", "Transpose", "Mul", "Cast", "Gather")
    if op == "Unsqueeze":
        folded = g.Unsqueeze(w, axes=[0, -1] if g.flag("two axes") else [0])
    elif op == "Transpose":
        folded = g.Transpose(w, perm=[1, 0])
    elif op == "Cast":
        folded = g.Cast(g.Cast(w * 4, to=TensorProto.INT32), to=TensorProto.FLOAT)
    else:
        folded = w * 3 if op == "Mul" else g.Gather(w, [0, -1])
    with g.surroundings():
        return g.fed("x", [1]) - folded
