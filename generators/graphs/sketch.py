"""A graph as patterns write it and mutations change it, and its ONNX model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from generators.case import Input
from generators.dtypes import Array, is_sub_byte
from generators.errors import Invalid
from generators.graphs.case import PATTERN, TRAIT, GraphCase
from generators.graphs.validity import Known, inferred

Source: TypeAlias = Literal["fed", "initializer", "Constant node", "initializer that is overridden"]

NEWEST_OPSET = 23
_MOST_ELEMENTS = 50_000


@dataclass(frozen=True)
class Leaf:
    value: Array
    source: Source = "initializer"
    is_structure: bool = False  # a shape or an index, which has no other value that would do


@dataclass(frozen=True)
class Node:
    label: str  # such as Mul#2
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


@cache
def schema_at(op: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


@cache
def _attribute_names(op: str, opset: int) -> frozenset[str] | None:
    """`axes` is written as an attribute, also where the opset makes it an input."""
    schema = schema_at(op, opset)
    return frozenset({*schema.attributes, "axes"}) if schema else None


def _declared(name: str, dtype: Any, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _constant(name: str, value: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _folded(node: onnx.NodeProto, values: dict[str, Array]) -> bool:
    """ONNX infers the shape of a Range only from constants, so the sizes that it counts to are worked out here."""
    x, *others = (values.get(name) for name in node.input)
    stated = {one.name: one.i for one in node.attribute}
    if x is not None and node.op_type == "Shape" and not stated:
        values[node.output[0]] = np.array(x.shape, np.int64)
    elif x is not None and x.dtype == np.int64 and node.op_type == "Gather" and not stated and others[0] is not None:
        values[node.output[0]] = np.asarray(x[others[0]])
    elif x is not None and x.dtype == np.int64 and stated.get("to") == onnx.TensorProto.INT64:
        values[node.output[0]] = x
    return node.output[0] in values


@dataclass(frozen=True)
class Sketch:
    nodes: tuple[Node, ...]
    leaves: Mapping[str, Leaf]
    outputs: tuple[str, ...]
    opset: int
    symbolic_axes: int = 0  # the first of each fed input
    subgraph: Literal["", "with its constants", "without its constants"] = ""
    labels: Mapping[str, str] = field(default_factory=dict)

    def node(self, label: str) -> Node:
        return next(node for node in self.nodes if node.label == label)

    def with_node(self, label: str, **changes: Any) -> "Sketch":
        return replace(self, nodes=tuple(replace(one, **changes) if one.label == label else one for one in self.nodes))

    def with_input(self, label: str, position: int, name: str) -> "Sketch":
        inputs = [*self.node(label).inputs]
        inputs[position : position + 1] = [name]
        while not inputs[-1]:
            inputs.pop()
        return self.with_node(label, inputs=tuple(inputs))

    def with_leaf(self, label: str, position: int, leaf: Leaf) -> "Sketch":
        """For this one use of it."""
        name = self.node(label).inputs[position]
        if sum(node.inputs.count(name) for node in self.nodes) > 1:
            name = f"{name}_{len(self.leaves)}"
        return replace(self.with_input(label, position, name), leaves={**self.leaves, name: leaf})

    def _lowered(self) -> tuple[list[onnx.NodeProto], dict[str, Leaf]]:
        """The nodes as this opset writes them, and the leaves that they use."""
        nodes, leaves = [], dict(self.leaves)
        for node in self.nodes:
            inputs, stated, schema = [*node.inputs], dict(node.attributes), schema_at(node.op, self.opset)
            assert schema
            if "axes" in stated and "axes" not in schema.attributes:
                inputs.append(f"{node.outputs[0]}_axes")
                leaves[inputs[-1]] = Leaf(np.array(stated.pop("axes"), np.int64), is_structure=True)
            nodes.append(helper.make_node(node.op, inputs, node.outputs, node.label, **stated))
        used = dict.fromkeys(name for node in nodes for name in node.input)
        return nodes, {name: leaves[name] for name in used if name in leaves}

    def _model(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset)]
        ir_version = max(helper.find_min_ir_version_for(opsets), 4)
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="opconform")

    @cached_property
    def tensors(self) -> dict[str, Known]:
        """Raises Invalid."""
        nodes, leaves = self._lowered()
        values = {name: leaf.value for name, leaf in leaves.items()}
        nodes = [node for node in nodes if not _folded(node, values)]
        initializers = [numpy_helper.from_array(value, name) for name, value in values.items()]
        known = inferred(self._model(helper.make_graph(nodes, "sketch", [], [], initializers)), values)
        for name in (name for node in nodes for name in node.output if name):
            if (
                name not in known
                or min(known[name].shape, default=1) < 1
                or np.prod(known[name].shape) > _MOST_ELEMENTS
            ):
                raise Invalid(f"`{name}` is empty or too large")
        fed = [leaf for leaf in leaves.values() if leaf.source in ("fed", "initializer that is overridden")]
        if not fed or any(
            is_sub_byte(one.dtype)
            for one in (*(leaf.value for leaf in fed), *map(known.get, self.outputs))
            if one is not None
        ):
            raise Invalid("something must be fed, and an adapter takes no 4-bit tensor")
        return known

    def settled(self) -> "Sketch":
        """In the first opset from its own on that has its ops and attributes, or else in one that has more types."""

        def has_all(opset: int) -> bool:
            names = ((_attribute_names(node.op, opset), node.attributes.keys()) for node in self.nodes)
            return all(offered is not None and wanted <= offered for offered, wanted in names)

        first = next(filter(has_all, range(self.opset, NEWEST_OPSET + 1)), None)
        if first is None:
            raise Invalid("no opset has these attributes")
        sketch = self if first == self.opset else replace(self, opset=first)
        try:
            sketch.tensors  # noqa: B018 (raises)
        except Invalid:
            if "opset" in self.labels or first >= 21:
                raise
            return replace(self, opset=21).settled()
        return sketch

    def _in_a_branch(self, nodes: list[onnx.NodeProto], constants: list[onnx.TensorProto]) -> onnx.NodeProto:
        outputs = {name: self.tensors[name] for name in self.outputs}
        for node in nodes:
            node.input[:], node.output[:] = (
                [f"{n}_then" if n in outputs else n for n in side] for side in (node.input, node.output)
            )
        zeros = [_constant(f"{name}_else", np.zeros(one.shape, one.dtype)) for name, one in outputs.items()]
        branches = {
            f"{side}_branch": helper.make_graph(
                body,
                side,
                [],
                [_declared(f"{n}_{side}", o.dtype, [None] * len(o.shape)) for n, o in outputs.items()],
                held,
            )
            for side, body, held in (("then", nodes, constants), ("else", zeros, []))
        }
        return helper.make_node("If", ["condition"], self.outputs, "If", **branches)

    def case(self, op: str) -> GraphCase:
        nodes, leaves = self._lowered()
        nodes[:0] = [_constant(name, leaf.value) for name, leaf in leaves.items() if leaf.source == "Constant node"]
        inputs, constants, defaults = [], [], []
        for name, leaf in leaves.items():
            axes = (
                tuple(range(min(self.symbolic_axes, leaf.value.ndim)))
                if leaf.source == "fed" and not leaf.is_structure
                else ()
            )
            if leaf.source != "Constant node":
                inputs.append(Input(name, leaf.value, leaf.source == "initializer", axes))
            if leaf.source == "initializer":
                constants.append(numpy_helper.from_array(leaf.value, name))
            elif leaf.source == "initializer that is overridden":  # whoever trusts it is off
                defaults.append(numpy_helper.from_array(np.asarray(leaf.value + leaf.value, leaf.value.dtype), name))
        if self.subgraph:
            inner = self.subgraph == "with its constants"
            nodes, constants = [self._in_a_branch(nodes, constants * inner)], constants * (not inner)
            inputs = [*(one for one in inputs if not (inner and one.constant)), Input("condition", np.array(True))]
        # Axes of one size share a symbol, as in exported models, and as fusions want to see.
        fed = [
            _declared(
                one.name,
                one.value.dtype,
                [f"n{n}" if a in one.symbolic_axes else n for a, n in enumerate(one.value.shape)],
            )
            for one in inputs
            if not one.constant
        ]
        outputs = [
            _declared(name, self.tensors[name].dtype, [None] * len(self.tensors[name].shape)) for name in self.outputs
        ]
        model = self._model(helper.make_graph(nodes, op, fed, outputs, [*constants, *defaults]))
        labels = {**self.labels, **({"opset": str(self.opset)} if "opset" in self.labels else {})}
        helper.set_model_props(model, {PATTERN: op} | {TRAIT + key: value for key, value in labels.items()})
        return GraphCase(op, {}, tuple(inputs), self.outputs, model.SerializeToString())
