"""Mutations of the types of all or part of a graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from generators.dtypes import DType, is_float, is_integer
from generators.errors import Invalid
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import (
    QUANTIZERS,
    Change,
    Changes,
    float_leaves,
    inner_values,
    leaf_change,
    leaf_uses,
    own_leaves,
    retyped,
    shared_change,
    stating,
)
from generators.graphs.sketch import Node, Sketch

# The spec lets these take integers too, but does not say how their results are rounded.
_ROUNDING = {"Erf", "Gemm", "Pow", "ReduceMean", "Resize", "ReduceL2", "ReduceLogSumExp", *QUANTIZERS}
_GROWING = {"Add", "Sub", "Mul", "Div", "MatMul", "Sum", "ReduceSum"}  # which would overflow in 8 bits
# By their positions, the inputs whose type need not be that of the first, and the types to try.
_OF_THEIR_OWN_TYPE: dict[str, dict[tuple[int, ...], tuple[str, ...]]] = {
    "Pow": {(1,): ("int64", "float64")},
    "BatchNormalization": {(1, 2): ("float16", "float64"), (3, 4): ("float16", "float64")},
    "Dropout": {(1,): ("float64",)},
    "QuantizeLinear": {(1,): ("float16",)},
}


def _all_floats(dtype: str, sketch: Sketch) -> Sketch:
    for node in (node for node in sketch.nodes if node.attributes.get("to") == TensorProto.FLOAT):
        sketch = stating(node, "to", helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).make(sketch)
    return retyped(float_leaves(sketch, dtype), sketch)


def _alone(label: str, positions: Sequence[int], dtype: str, sketch: Sketch) -> Sketch:
    for position in positions:
        leaf = sketch.leaves[sketch.node(label).inputs[position]]
        default = None if leaf.default is None else leaf.default.astype(dtype)
        sketch = sketch.with_leaf(label, position, replace(leaf, value=leaf.value.astype(dtype), default=default))
    # Only from opset 23 on may a scale have another type than the values.
    return replace(sketch, opset=max(sketch.opset, 23)) if sketch.node(label).op in QUANTIZERS else sketch


def _finer(node: Node, position: int, sketch: Sketch) -> Sketch:
    """In float64, with a constant that an optimiser which reads it as float32 takes for the pattern's own."""
    return leaf_change(node, position, "", partial(np.multiply, 1 + 2**-26)).make(_all_floats("float64", sketch))


@mutation("type", 3)
def _types(sketch: Sketch) -> Changes:
    """Changes the float type of the graph, or of operands that may have a type of their own."""
    ops, dtypes = {node.op for node in sketch.nodes}, ["float16", "float64"]
    if not ops & _ROUNDING:
        dtypes += ["int32", "int64"] if ops & _GROWING else ["int32", "int8", "int64", "uint8"]
    if float_leaves(sketch, np.float32):
        yield from (Change("all floats", dtype, partial(_all_floats, dtype)) for dtype in dtypes)
    wide = {name: leaf for name, leaf in sketch.leaves.items() if leaf.value.dtype == np.int64}
    of_slices = (name for node in sketch.nodes if node.op in ("Slice", "Gather") for name in node.inputs[1:])
    groups = {
        "indices": [name for name, leaf in wide.items() if leaf.source == "fed"],
        "constant indices": [name for name in of_slices if name in wide and wide[name].source != "fed"],
    }
    for where, names in groups.items():
        if names:
            yield Change(where, "int32", partial(retyped, dict.fromkeys(names, np.dtype(np.int32))))
    for node in sketch.own_nodes:
        for positions, alone in _OF_THEIR_OWN_TYPE.get(node.op, {}).items():
            if all(n < len(node.inputs) and node.inputs[n] in sketch.leaves for n in positions):
                where = f"{node.label}.{positions[0]}"
                yield from (Change(where, f"{one} alone", partial(_alone, node.label, positions, one)) for one in alone)
    for node, position, leaf in leaf_uses(sketch):
        is_one_float = leaf.value.dtype == np.float32 and leaf.value.size == 1 and not leaf.is_fed
        if node.op in ("Add", "Sub", "Mul", "Div") and is_one_float and leaf.value.all():
            yield Change(f"{node.label}.{position} finer than float32", "float64", partial(_finer, node, position))


def _symmetric(names: Sequence[str], dtype: DType, sketch: Sketch) -> Sketch:
    """With signed codes, whose zero points are 0."""
    sketch = retyped(dict.fromkeys(names, dtype), retyped(dict.fromkeys(names, np.dtype(np.int8)), sketch))
    for name in {name for node in sketch.nodes if node.op in QUANTIZERS for name in node.inputs[2:]} & set(names):
        sketch = shared_change(name, "", np.zeros_like).make(sketch)
    return sketch


def _without_zero_points(names: Sequence[str], dtype: DType, sketch: Sketch) -> Sketch:
    """Only the codes themselves or `output_dtype` then tell their type."""
    sketch = _symmetric(names, dtype, sketch)
    for node in sketch.nodes:
        if node.op in QUANTIZERS and set(node.inputs[2:]) & set(names):
            sketch = sketch.with_input(node.label, 2, "")
            if node.op == "QuantizeLinear":
                sketch = stating(node, "output_dtype", helper.np_dtype_to_tensor_dtype(dtype)).make(sketch)
    return sketch


@mutation("integer type", 2)
def _integer_types(sketch: Sketch) -> Changes:
    """Changes the type of integers, such as quantized values with and without zero points."""

    def codes_of(*nodes: Node) -> list[str]:
        """With their zero points."""
        names = (name for node in nodes for name in node.inputs if name in sketch.leaves)
        return [name for name in names if is_integer(dtype := sketch.leaves[name].value.dtype) and dtype.itemsize == 1]

    def is_of_weights(node: Node) -> bool:
        return node.inputs[0] in sketch.leaves and sketch.leaves[node.inputs[0]].source != "fed"

    quantizers = [node for node in sketch.own_nodes if node.op in QUANTIZERS]
    groups = {"activations": codes_of(*(node for node in quantizers if not is_of_weights(node)))}
    for node in quantizers:
        if set(codes_of(node)) not in map(set, groups.values()):
            groups[node.label] = codes_of(node)
    for node in (node for node in sketch.own_nodes if node.op == "MatMulInteger"):
        for position in (0, 1):
            if (operand := sketch.leaves.get(node.inputs[position])) and set(node.inputs[2:]) <= set(sketch.leaves):
                other = np.dtype(np.uint8 if operand.value.dtype == np.int8 else np.int8)
                with_zero_point = dict.fromkeys(node.inputs[position::2], other)
                yield Change(f"{node.label}.{position}", other.name, partial(retyped, with_zero_point))
    for where, names in groups.items():
        for dtype in map(np.dtype, ("int8", "uint8", "int4", "float8_e4m3fn", "int32", "uint4", "uint16", "int16")):
            if names and sketch.leaves[names[0]].value.dtype != dtype:
                has_no_offset = dtype == np.int32 or is_float(dtype)
                make = (
                    partial(_symmetric, names, dtype)
                    if has_no_offset
                    else partial(retyped, dict.fromkeys(names, dtype))
                )
                yield Change(where, dtype.name, make)
        for signed in ("int8", "int32") if names else ():
            yield Change(f"{where} without zero points", signed, partial(_without_zero_points, names, np.dtype(signed)))


@mutation("cast", 1)
def _casts(sketch: Sketch) -> Changes:
    """Puts a part of the graph into another float type."""

    def cast(name: str, dtype: str, sketch: Sketch) -> Sketch:
        needed = {name}
        for node in reversed(sketch.nodes):
            needed |= set(node.inputs) if needed & set(node.outputs) else set()
        nodes = [
            replace(one, inputs=tuple(f"{n}_cast" if n == name else n for n in one.inputs)) for one in sketch.nodes
        ]
        users = [number for number, node in enumerate(sketch.nodes) if name in node.inputs]
        nodes.insert(users[0], Node("added Cast", "Cast", (name,), (f"{name}_cast",), {"to": TensorProto.FLOAT}))
        if not (earlier := {one: to for one, to in float_leaves(sketch, dtype).items() if one in needed}):
            raise Invalid("nothing before it is float32")
        return retyped(earlier, replace(sketch, nodes=tuple(nodes)))

    values = {name: name for name in own_leaves(sketch)}
    values |= {name: node.label for node, name in inner_values(sketch) if name == node.outputs[0]}
    for name, where in values.items():
        if sketch.tensors[name].dtype == np.float32 and sketch.tensors[name].shape:
            yield from (Change(where, dtype, partial(cast, name, dtype)) for dtype in ("float16", "float64"))
