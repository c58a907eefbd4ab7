"""The ONNX model of a sketch, and its case."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from generators.case import Input
from generators.dtypes import Array, is_float
from generators.graphs.case import PATTERN, TRAIT, GraphCase
from generators.graphs.inference import node_proto, opset_imports
from generators.graphs.sketch import IN_A_BRANCH, Leaf, Node, Sketch, renamed
from generators.graphs.validity import Known


def _declared(name: str, dtype: Any, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _output(name: str, known: Known) -> onnx.ValueInfoProto:
    return _declared(name, known.dtype, [None] * len(known.shape))


def _tensor(sketch: Sketch, name: str, value: Array) -> onnx.TensorProto:
    if sketch.encoding == "tensors in typed fields":
        return helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape, value.ravel())
    return numpy_helper.from_array(value, name)


def _if_node(
    label: str,
    condition: str,
    body: Sequence[onnx.NodeProto],
    constants: Sequence[onnx.TensorProto],
    outputs: Mapping[str, Known],
) -> onnx.NodeProto:
    """The `body` gives each output, with `_then` after its name. The other branch gives zeros."""
    fills = {name: np.full(one.shape, "" if one.dtype == object else 0, one.dtype) for name, one in outputs.items()}
    zeros = [
        helper.make_node("Constant", [], [f"{name}_else"], value=numpy_helper.from_array(fill))
        for name, fill in fills.items()
    ]
    branches: dict[str, Any] = {
        f"{side}_branch": helper.make_graph(
            nodes, side, [], [_output(f"{name}_{side}", one) for name, one in outputs.items()], held
        )
        for side, nodes, held in (("then", body, constants), ("else", zeros, []))
    }
    return helper.make_node("If", [condition], list(outputs), label, **branches)


def has_a_contrib_twin(sketch: Sketch, node: Node) -> bool:
    """ONNX Runtime's quantizer can write those.

    They have no float8, blocks, `output_dtype` or default `axis`, and their scale has the type of their floats.
    """
    if node.op not in ("QuantizeLinear", "DequantizeLinear"):
        return False
    if is_float(sketch.tensors[node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]].dtype):
        return False
    floats = node.inputs[0] if node.op == "QuantizeLinear" else node.outputs[0]
    if sketch.tensors[floats].dtype != sketch.tensors[node.inputs[1]].dtype:
        return False
    has_one_scale = not sketch.tensors[node.inputs[1]].shape
    return not node.attributes if has_one_scale else node.attributes.keys() == {"axis"}


def _node(sketch: Sketch, node: Node, new_names: Mapping[str, str]) -> onnx.NodeProto:
    inputs, outputs = renamed(node.inputs, new_names), renamed(node.outputs, new_names)
    label = "" if sketch.encoding == "nodes without names" else node.label
    if node.op == IN_A_BRANCH:
        (condition, read), (result,), known = inputs, outputs, sketch.tensors[node.outputs[0]]
        return _if_node(
            label, condition, [helper.make_node("Identity", [read], [f"{result}_then"])], [], {result: known}
        )
    written = node_proto(node.op, inputs, outputs, node.attributes)
    written.name = label
    if sketch.encoding == "quantizers of com.microsoft" and has_a_contrib_twin(sketch, node):
        written.domain = "com.microsoft"
    return written


def _input(sketch: Sketch, name: str, leaf: Leaf) -> Input:
    count = int(leaf.has_free_length) if leaf.is_structure else sketch.symbolic_axes
    axes = tuple(range(min(count, leaf.value.ndim))) if leaf.source == "fed" else ()
    return Input(name, leaf.value, leaf.source == "initializer", axes)


def _fed(sketch: Sketch, given: Input) -> onnx.ValueInfoProto:
    """By default, axes of one size share a symbol, as in exported models, and as fusions want to see."""
    shape: list[int | str | None] = list(given.value.shape)
    for axis in given.symbolic_axes:
        shape[axis] = {"by size": f"n{shape[axis]}", "by axis": f"{given.name}_{axis}", "none": None}[sketch.symbols]
    return _declared(given.name, given.value.dtype, shape)


def case_of(sketch: Sketch, op: str) -> GraphCase:
    lowered, leaves = sketch.lowered
    results = {name: sketch.tensors[name] for name in sketch.outputs}
    in_branch = {name: one for name, one in results.items() if sketch.subgraph and name not in leaves}

    inner_names = {name: name + "_then" * len(sketch.conditions) for name in in_branch}
    nodes = [
        helper.make_node("Constant", [], [name], value=_tensor(sketch, "", leaf.value))
        for name, leaf in leaves.items()
        if leaf.source == "Constant node"
    ]
    for node in lowered:
        nodes.append(_node(sketch, node, inner_names))
    domains = {node.domain for node in nodes}
    inputs = [_input(sketch, name, leaf) for name, leaf in leaves.items() if leaf.source != "Constant node"]
    constants = [_tensor(sketch, one.name, one.value) for one in inputs if one.constant]
    defaults = [_tensor(sketch, name, leaf.default) for name, leaf in leaves.items() if leaf.default is not None]
    if sketch.subgraph:
        held = [one for one in constants if sketch.subgraph == "with its constants" and one.name not in results]
        within = {one.name for one in held}
        constants = [one for one in constants if one.name not in within]
        inputs = [one for one in inputs if one.name not in within]
        for level, source in enumerate(sketch.conditions):
            condition = Input("outer_" * level + "condition", np.array(True), source == "constant")
            given = {name + "_then" * (len(sketch.conditions) - 1 - level): one for name, one in in_branch.items()}
            nodes, held = [_if_node("outer " * level + "If", condition.name, nodes, held, given)], []
            inputs.append(condition)
            constants += [_tensor(sketch, condition.name, condition.value)] if condition.constant else []
    fed = [_fed(sketch, one) for one in inputs if not one.constant]
    outputs, inner = [_output(*pair) for pair in results.items()], []
    if sketch.encoding == "all shapes stated" and not any(one.symbolic_axes for one in inputs):
        made = (name for node in nodes for name in node.output if name and name not in leaves)
        stated = {name: _declared(name, *sketch.tensors[name][:2]) for name in (*made, *results)}
        outputs = [stated.pop(name) for name in results]
        inner = list(stated.values())
    graph = helper.make_graph(nodes, op, fed, outputs, [*constants, *defaults], value_info=inner)
    opsets = opset_imports(sketch.opset, domains)
    ir_version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="opconform")
    helper.set_model_props(model, {PATTERN: op} | {TRAIT + key: value for key, value in sketch.labels.items()})
    return GraphCase(op, {}, tuple(inputs), sketch.outputs, model.SerializeToString())
