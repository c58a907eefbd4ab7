"""Mutations of a node's attributes, and of its op."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import Any

from onnx import TensorProto, helper

from generators.graphs.inference import schema_at
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import QUANTIZERS, Change, Changes, stating, with_together
from generators.graphs.sketch import NEWEST_OPSET, Node, Sketch


def _other_orders(perm: list[int]) -> Iterator[list[int] | None]:
    """Each with two axes swapped, from the last two on; then the inverse, no move at all, and the default."""
    for first, second in combinations(reversed(range(len(perm))), 2):
        yield [perm[{first: second, second: first}.get(n, n)] for n in range(len(perm))]
    yield from ([perm.index(axis) for axis in sorted(perm)], sorted(perm), None)


def _other_axes(node: Node, rank: int) -> tuple[str, list[Any]]:
    # Axis 1 is a channel axis, and the default of older opsets.
    single = sorted(range(-rank, rank), key=lambda axis: (axis != 1, axis not in (-2, 0), abs(axis)))
    schema = schema_at(node.op, NEWEST_OPSET)
    if "perm" in node.attributes:
        return "perm", list(_other_orders(list(node.attributes["perm"])))
    if "axes" in node.attributes:
        several = [[-2, -1], None, list(range(1, rank)), [0, -1], [-1, -2]] if rank > 1 else [None]
        each = [[axis] for axis in single]
        return "axes", [*each[:1], *several[:2], *each[1:], *several[2:], node.attributes["axes"][::-1]]
    if schema and "axis" in schema.attributes and node.op not in QUANTIZERS:
        return "axis", [*single, None]
    return "", []


@mutation("axis", 1.5)
def _axes(sketch: Sketch) -> Changes:
    """Changes an axis, in one node or in every node of an op."""

    def changes() -> Changes:
        for node in sketch.own_nodes:
            ranked = node.outputs[0] if node.op == "Unsqueeze" else node.inputs[0]
            name, values = _other_axes(node, len(sketch.tensors[ranked].shape))
            distinct = {str(value): value for value in values if value != node.attributes.get(name)}
            yield from (stating(node, name, value) for value in distinct.values())

    return with_together(changes(), sketch)


_FLAGS = "keepdims transA transB ceil_mode count_include_pad allowzero noop_with_empty_axes select_last_index largest"
_OTHER_VALUES: dict[str, list[Any]] = {
    **{name: [0.3, 0.0, -2.0] for name in ("alpha", "beta", "gamma")},
    **{name: [0, 1] for name in _FLAGS.split()},
    "epsilon": [0.5, 1e-12, 1e-3],
    "auto_pad": ["SAME_UPPER", "VALID", "SAME_LOWER"],
    "approximate": ["none", "tanh"],
    "storage_order": [1],
    "start": [1, -1],
    "end": [-1, 1],
    "stash_type": [TensorProto.DOUBLE],
    "Pad.mode": ["reflect", "edge", "wrap"],
    "Resize.mode": ["nearest", "linear", "cubic"],
    "DepthToSpace.mode": ["CRD"],
    "keep_aspect_ratio_policy": ["not_larger", "not_smaller"],
    "antialias": [1],
    "DequantizeLinear.output_dtype": [TensorProto.FLOAT16],
    "nearest_mode": ["floor", "ceil", "round_prefer_ceil"],
    "coordinate_transformation_mode": ["asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel"],
}


def _of_windows(rank: int) -> dict[str, list[list[int]]]:
    """The default comes first."""
    steps = [[1] * rank, [2] * rank, *([[1] * (rank - 1) + [2]] if rank > 1 else [])]
    return {"strides": steps, "dilations": steps, "pads": [[0] * 2 * rank, [0] * rank + [1] * rank, [1] * 2 * rank]}


def _offered(sketch: Sketch) -> Iterator[tuple[Node, str, Any, list[Any]]]:
    """Each attribute that a node could have in some opset, with its default and its other values."""
    for node in sketch.own_nodes:
        schema, spatial = schema_at(node.op, NEWEST_OPSET), _of_windows(len(sketch.tensors[node.inputs[0]].shape) - 2)
        for name, stated in sorted(schema.attributes.items()) if schema else ():
            default = helper.get_attribute_value(stated.default_value) if stated.default_value.name else None
            default = default.decode() if isinstance(default, bytes) else default
            if name in spatial:
                yield node, name, spatial[name][0], spatial[name][1:]
            elif name == "kernel_shape" and node.op == "Conv":
                yield node, name, list(sketch.tensors[node.inputs[1]].shape[2:]), []
            else:
                yield node, name, default, _OTHER_VALUES.get(f"{node.op}.{name}", _OTHER_VALUES.get(name, []))


@mutation("attribute", 2)
def _attributes(sketch: Sketch) -> Changes:
    """Changes one attribute of a node."""

    def changes() -> Changes:
        for node, name, default, values in _offered(sketch):
            yield from (stating(node, name, value) for value in values if value != node.attributes.get(name, default))
            if name in node.attributes and default not in (None, node.attributes[name]) and name != "block_size":
                yield stating(node, name, None, "left out")

    return with_together(changes(), sketch)


@mutation("two attributes", 2.5)
def _pairs_of_attributes(sketch: Sketch) -> Changes:
    """Changes two attributes of one node at once.

    Some matter only together, as `count_include_pad` does with `pads`, or with `ceil_mode`.
    """

    def both(first: Change, second: Change, sketch: Sketch) -> Sketch:
        return second.make(first.make(sketch))

    others: dict[str, dict[str, Change]] = {}
    for node, name, default, values in _offered(sketch):
        for value in [value for value in values if value != node.attributes.get(name, default)][:1]:
            others.setdefault(node.label, {})[name] = stating(node, name, value)
    for label, of_the_node in others.items():
        for (name, first), (other, second) in combinations(of_the_node.items(), 2):
            how = f"{name} {first.how}, {other} {second.how}"
            yield Change(f"{label}.{name}", how, partial(both, first, second))


@mutation("default written out", 0.6)
def _defaults(sketch: Sketch) -> Changes:
    """States an attribute's default."""
    for node, name, default, _ in _offered(sketch):
        if default is not None and name not in node.attributes and name != "precision":
            yield stating(node, name, default)._replace(how="")
        if name == "output_dtype":  # the type that it has anyway
            own = helper.np_dtype_to_tensor_dtype(sketch.tensors[node.outputs[0]].dtype)
            yield stating(node, name, own, "the output's own")


_NEAR_OPS = {
    "Add": ["Sub", "Mul"],
    "ArgMax": ["ArgMin"],
    "AveragePool": ["MaxPool"],
    "Cos": ["Sin"],
    "Div": ["Mul"],
    "Erf": ["Tanh"],
    "MaxPool": ["AveragePool"],
    "Mul": ["Div", "Add"],
    "Neg": ["Identity"],
    "ReduceMean": ["ReduceSum"],
    "Sigmoid": ["HardSigmoid"],
    "Softmax": ["LogSoftmax", "Hardmax"],
    "Sub": ["Add"],
    "Tanh": ["Erf"],
}


@mutation("op", 0.3)
def _ops(sketch: Sketch) -> Changes:
    """Puts a similar op in a node's place."""
    for node in sketch.own_nodes:
        for op in _NEAR_OPS.get(node.op, []):
            yield Change(node.label, op, partial(Sketch.with_node, label=node.label, op=op))
