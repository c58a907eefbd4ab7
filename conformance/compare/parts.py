"""Hands a model's nodes to the oracle. Large nodes go a part at a time, since it holds each tensor several times."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx

from backends.oracle.driver.validation import validate
from conformance.model_file import is_contrib
from conformance.models.nodes import node_case
from conformance.models.walk import Value
from generators.case import Case, Input
from generators.dtypes import Array, is_float
from generators.errors import InputError
from generators.graphs.case import GRAPH, GraphCase
from generators.model import attributes_of
from generators.schema import schemas

_PART_ELEMENTS = 1 << 21
_MOST_ELEMENTS = 1 << 25  # of the operands of nodes that cannot be split
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Abs", "Exp", "Log", "Erf", "Cast", "Where", "Clip"),
    *("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Gelu", "Sin", "Cos", "Min", "Max", "Equal", "Less", "Greater"),
}


@dataclass(frozen=True)
class Part:
    nodes: Sequence[onnx.NodeProto]
    values: Mapping[str, Array]  # all that the nodes read
    axis: int | None = None  # of the output, counted from its end. None if the part gives all of it
    positions: slice | None = None  # along that axis

    def of(self, output: Array) -> Array:
        if self.axis is None or output.ndim < -self.axis:
            return output
        return output[(..., self.positions, *[slice(None)] * (-1 - self.axis))]

    def place(self) -> str:
        """Words to add to an element's index, which say where the part begins in the whole output."""
        start = self.positions.start if self.positions else 0
        return f", counted from {start} on axis {self.axis}" if start else ""


def _with_used_rows(nodes: Sequence[onnx.NodeProto], values: Mapping[str, Array]) -> Part:
    """The nodes as one part, with each large embedding table cut down to the rows that are looked up."""
    kept, values = [], dict(values)
    for node in nodes:
        is_lookup = node.op_type == "Gather" and set(node.input) <= values.keys()
        if is_lookup and not attributes_of(node).get("axis") and values[node.input[0]].size > _PART_ELEMENTS:
            table, indices = (values[name] for name in node.input)
            rows, places = np.unique(indices, return_inverse=True)
            names = [f"{name} of {node.output[0]}" for name in ("rows", "places")]
            values |= zip(names, (table[rows], places.reshape(indices.shape).astype(indices.dtype)))
            node = onnx.helper.make_node("Gather", names, node.output, node.name)
        kept.append(node)
    read = {name for node in kept for name in node.input}
    unread = {name for node in nodes for name in node.input} - read
    return Part(kept, {name: value for name, value in values.items() if name not in unread})


# By tensor, the axis along which it is split, and how many positions of the output one of its own covers.
Split = dict[str, tuple[int, int]]


def _columns(
    name: str, axis: int, makers: Mapping[str, onnx.NodeProto], values: Mapping[str, Array]
) -> tuple[Array, Split] | None:
    """A matrix of weights that may be dequantized, cast or transposed first: its stored form, and how to split it."""
    if name in values:
        return (values[name], {name: (axis, 1)}) if values[name].ndim == 2 else None
    node = makers[name]
    stated = attributes_of(node)
    if node.op_type == "Transpose" and stated.get("perm", [1, 0]) == [1, 0]:
        return _columns(node.input[0], 1 - axis, makers, values)
    if node.op_type not in ("Cast", "DequantizeLinear") or not (found := _columns(node.input[0], axis, makers, values)):
        return None
    is_along = stated.get("axis", 1) % 2 == axis
    for parameter in filter(None, node.input[1:]):
        if parameter not in values:
            return None
        if values[parameter].ndim == 2:
            found[1][parameter] = axis, stated.get("block_size", 1) if is_along else 1
        elif is_along and values[parameter].size > 1:
            found[1][parameter] = 0, 1
    return found


def _split_of_weights(whole: Part) -> tuple[int, int, Split] | None:
    """How to split a product by the columns of its weights: their size, the output's axis, and the tensors to split."""
    *before, node = whole.nodes
    if node.op_type not in ("MatMul", "MatMulInteger", "Gemm") or node.input[0] not in whole.values:
        return None
    makers = {name: one for one in before for name in one.output}
    if not (found := _columns(node.input[1], 0 if attributes_of(node).get("transB") else 1, makers, whole.values)):
        return None
    weights, split = found
    by_column = node.input[2:3] if node.op_type == "Gemm" else node.input[3:4]  # a bias or a zero point
    for name in filter(None, by_column):
        if name not in whole.values:
            return None
        if whole.values[name].shape[-1:] not in ((), (1,)):
            split[name] = -1, 1
    return (weights.size, -1, split) if node.input[0] not in split else None


def _split_of_activations(whole: Part) -> tuple[int, int, Split] | None:
    """How to split a node that treats the positions along some axis apart, in the form of `_split_of_weights`."""
    node, shapes = whole.nodes[0], {name: value.shape for name, value in whole.values.items()}
    if len(whole.nodes) > 1 or not shapes:
        return None
    if node.op_type == "MatMul" and min(map(len, shapes.values())) > 1 and len(shapes) == 2:
        a, b = (shapes[name] for name in node.input)
        return math.prod(a[:-1]) * max(a[-1], b[-1]), -2, {node.input[0]: (-2, 1)}
    is_softmax = node.op_type == "Softmax" and attributes_of(node).get("axis") in (-1, len(shapes[node.input[0]]) - 1)
    shape = np.broadcast_shapes(*shapes.values()) if node.op_type in _ELEMENTWISE or is_softmax else ()
    if not (axes := range(-len(shape), -1 if is_softmax else 0)):
        return None
    axis = max(axes, key=shape.__getitem__)
    along = {name: (axis, 1) for name, own in shapes.items() if len(own) >= -axis and own[axis] > 1}
    return math.prod(shape), axis, along


def parts(nodes: Sequence[onnx.NodeProto], values: Mapping[str, Array]) -> Iterator[Part]:
    """The nodes' work in parts that the oracle can take. Raises InputError if it is too large and cannot be split."""
    if len(nodes) == 1 and is_contrib(nodes[0]):  # a contrib op's formula takes its own weights in parts
        yield Part(nodes, values)
        return
    whole = _with_used_rows(nodes, values)
    is_standard = not any(node.domain.removeprefix("ai.onnx") for node in nodes)
    splits = filter(None, (_split_of_weights(whole), _split_of_activations(whole))) if is_standard else ()
    elements, axis, split = max(splits, key=lambda one: one[0], default=(0, 0, {}))
    if elements <= _PART_ELEMENTS or not split:
        if sum(value.size for value in whole.values.values()) > _MOST_ELEMENTS:
            raise InputError("the operands are too large for the oracle")
        yield whole
        return
    name, (own_axis, _) = next(iter(split.items()))
    length, block = whole.values[name].shape[own_axis], max(covered for _, covered in split.values())
    step = block * max(length * _PART_ELEMENTS // elements // block, 1)
    for start in range(0, length, step):
        end = min(start + step, length)
        cut = {
            name: whole.values[name].take(range(start // covered, -(-end // covered)), along)
            for name, (along, covered) in split.items()
        }
        yield Part(
            whole.nodes, {**whole.values, **cut}, axis, slice(start, end) if end < length else slice(start, None)
        )


def case_of(part: Part, outputs: Sequence[str], model: onnx.ModelProto, inexact: Collection[str] = ()) -> Case:
    """A case for the oracle alone: no backend can load it, since its weights are not written into a model.

    `inexact` names the floats that the nodes may have got before they were rounded.
    """
    node, rounded = (
        part.nodes[0],
        {name for name in inexact if name in part.values and is_float(part.values[name].dtype)},
    )
    is_alone = len(part.nodes) == 1 and set(outputs) <= set(node.output)
    if is_alone and (is_contrib(node) or (not node.domain and node.op_type in schemas())):
        # The suite has a few standard ops too, but not in every opset and type.
        with suppress(*() if is_contrib(node) else (InputError,)):
            validate(case := node_case(node, {name: Value(value) for name, value in part.values.items()}))
            inputs = tuple(one and replace(one, inexact=name in rounded) for name, one in zip(node.input, case.inputs))
            asked = tuple(case.outputs[list(node.output).index(name)] for name in outputs)
            return replace(case, inputs=inputs, graph_outputs=asked, model=b"")
    graph = onnx.GraphProto(node=part.nodes, output=[onnx.ValueInfoProto(name=name) for name in outputs])
    proto = onnx.ModelProto(graph=graph, opset_import=model.opset_import)
    fed = tuple(Input(name, value, inexact=name in rounded) for name, value in part.values.items())
    return GraphCase(GRAPH, {}, fed, tuple(outputs), proto.SerializeToString())
