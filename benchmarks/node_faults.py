"""Draws the nodes of a model at which faults are planted. Only ONNX Runtime is asked, never `compare`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import helper

from benchmarks import spoiler
from benchmarks.spoiler import MASK, RIGHT, Fault, runner, size_of, spoil
from generators.dtypes import Array

Values = Mapping[str, Array]

_WHOLE_GRAPH = 0.9  # the share of the nodes that a fault of the whole graph needs
_MASK_INPUTS = {"Add": (0, 1), "Mul": (0, 1), "Where": (0,), "GroupQueryAttention": (5,)}


def all_values(model: onnx.ModelProto, input_sets: Sequence[Values]) -> list[Values]:
    """The inputs and every node's outputs, for each input set."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    run = runner(exposed, plain=True)
    return [{**inputs, **dict(zip(names, run(dict(inputs))))} for inputs in input_sets]


def _dependent_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that depend on the model's inputs, if only on their shapes."""
    dependent = {info.name for info in graph.input} - {tensor.name for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if not dependent.isdisjoint(node.input):
            dependent.update(filter(None, node.output))
            nodes.append(node)
    return nodes


def _mask_inputs(graph: onnx.GraphProto) -> dict[str, int]:
    """The nodes that apply a mask to other data, each with the position of that input.

    A mask begins as an input with "mask" in its name, or as `Range < lengths`. What is computed from masks, shapes and
    constants alone is a mask too.
    """
    fed = {info.name for info in graph.input} - {tensor.name for tensor in graph.initializer}
    masks = {name for name in fed if "mask" in name}
    data, ranges, found = fed - masks, set[str](), {}
    for node in (node for node in graph.node if node.op_type != "Shape"):
        outputs = set(filter(None, node.output))
        if node.op_type == "Range" or (node.op_type in ("Unsqueeze", "Cast") and node.input[0] in ranges):
            ranges |= outputs
        if node.op_type == "Less" and node.input[0] in ranges:
            masks |= outputs
        elif not data.isdisjoint(node.input):
            data |= outputs
            for position in _MASK_INPUTS.get(node.op_type, ()):
                if node.input[position] in masks:
                    found[node.name] = position
        elif not masks.isdisjoint(node.input):
            masks |= outputs
    return found


class Sites:
    """The places for faults in one model, and what its nodes compute on the input sets."""

    def __init__(self, model: onnx.ModelProto, input_sets: Sequence[Values]) -> None:
        self._model, self.values = model, all_values(model, input_sets)
        self.nodes = {node.name: node for node in model.graph.node}
        if len(self.nodes) < len(model.graph.node):
            raise ValueError("faults are planted by the name of a node, and this model's names are not unique")

    def candidates(self, kind: str) -> list[Fault]:
        """One for each node that can have such a fault. It spoils the node's first float output."""
        masks, values, found = _mask_inputs(self._model.graph), self.values[0], []
        for node in _dependent_nodes(self._model.graph):
            floats = [(n, name) for n, name in enumerate(node.output) if name and values[name].dtype.kind == "f"]
            if floats and (kind != MASK or node.name in masks):
                position, name = floats[0]
                found.append(Fault(kind, node.name, position, values[name].dtype.name, masks.get(node.name, 0)))
        return found

    def alone(self, fault: Fault) -> onnx.ModelProto:
        """A model of the fault's node, without the fault."""
        node, values = self.nodes[fault.node], self.values[0]
        fed = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values[name].dtype), None)
            for name in dict.fromkeys(node.input)
            if name in values
        ]
        weights = [tensor for tensor in self._model.graph.initializer if tensor.name in node.input]
        graph = helper.make_graph([node], "node", fed, [onnx.ValueInfoProto(name=node.output[fault.output])], weights)
        return helper.make_model(graph, ir_version=self._model.ir_version, opset_imports=self._model.opset_import)

    def changes_its_node(self, fault: Fault) -> bool:
        model = self.alone(fault)
        spoil(model.graph, fault)
        model.graph.output.add(name=RIGHT)
        run = runner(model)
        pairs = (run({info.name: values[info.name] for info in model.graph.input}) for values in self.values)
        return any(not np.array_equal(wrong, right, equal_nan=True) for wrong, right in pairs)

    def draw(self, kind: str, needs_whole_graph: bool, random: Random) -> tuple[Fault | None, int]:
        """A fault if the model can have one, and the number of earlier draws, which changed nothing."""
        candidates = self.candidates(kind)
        random.shuffle(candidates)
        least_nodes = math.ceil(_WHOLE_GRAPH * size_of(self._model.graph)) if needs_whole_graph else 0
        for idle, fault in enumerate(candidates):
            if self.changes_its_node(fault):
                return fault._replace(least_nodes=least_nodes), idle
        return None, len(candidates)


def write_adapter(fault: Fault, path: Path) -> Path:
    source = Path(spoiler.__file__).read_text(encoding="utf-8")
    path.write_text(f"{source}\n\nFAULT = {fault!r}\n", encoding="utf-8")
    return path
