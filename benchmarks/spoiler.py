"""An adapter that runs ONNX Runtime, with its default optimisations, and makes one node of the model wrong.

`benchmarks.planted_nodes` writes copies of this file, each with a last line that sets `FAULT`. Like any adapter, it
imports nothing of the project. It finds the node by its name, so it also spoils a subgraph that has that node.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

SCALE, TAIL, MASK = "a wrong scale", "a wrong tail", "a lost mask"
RIGHT = "planted/right"  # the value that the node would have given
TAIL_LENGTH = 3

Run = Callable[[dict[str, NDArray[Any]]], list[NDArray[Any]]]


class Fault(NamedTuple):
    kind: str
    node: str
    output: int  # the position of the output that is wrong
    dtype: str  # of that output
    mask: int = 0  # the position of the input that is a mask
    least_nodes: int = 0  # a model with fewer nodes is left as it is


FAULT: Fault


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"planted/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: object, dtype: str = "int64") -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def filled_like(self, tensor: str, value: str) -> str:
        return self.add("Expand", value, self.add("Shape", tensor))

    def fenced(self, tensor: str) -> str:
        """The same tensor, by way of a sequence. No fusion reaches through that, so none can absorb the fault."""
        return self.add("SequenceAt", self.add("SequenceConstruct", tensor), self.constant(0))


def _scaled(build: _Builder, _: onnx.NodeProto, fault: Fault) -> str:
    factor = 1.05 if np.dtype(fault.dtype).itemsize == 2 else 1.01
    return build.add("Mul", build.fenced(RIGHT), build.constant(factor, fault.dtype))


def _without_its_tail(build: _Builder, _: onnx.NodeProto, fault: Fault) -> str:
    """The last elements of the last axis are 0, as if a vector loop had skipped its remainder."""
    right = build.fenced(RIGHT)
    shape = build.add("Shape", right)
    sizes = build.add("Concat", build.constant([1]), shape, axis=0)  # so that a scalar has a last axis too
    length = build.add("Gather", sizes, build.constant(-1))
    positions = build.add("Range", build.constant(0), length, build.constant(1))
    is_kept = build.add("Less", positions, build.add("Sub", length, build.constant(TAIL_LENGTH)))
    return build.add("Reshape", build.add("Where", is_kept, right, build.constant(0, fault.dtype)), shape)


def _unmasked(build: _Builder, node: onnx.NodeProto, fault: Fault) -> str:
    """A twin of the node, whose mask hides nothing."""
    twin = onnx.NodeProto(name="planted/twin", op_type=node.op_type, domain=node.domain, attribute=node.attribute)
    twin.input.extend(node.input)
    if node.op_type == "GroupQueryAttention":
        # It loses its causal mask. Its lengths only change the results at padded positions, which the spec leaves open.
        del twin.attribute[:]
        twin.attribute.extend(
            [*(one for one in node.attribute if one.name != "causal"), helper.make_attribute("causal", 0)]
        )
    else:
        # Where is how `masked_fill` is exported, with the fill value first.
        neutral = {"Where": (False, "bool"), "Add": (0, fault.dtype), "Mul": (1, fault.dtype)}[node.op_type]
        twin.input[fault.mask] = build.fenced(build.filled_like(node.input[fault.mask], build.constant(*neutral)))
    twin.output.extend(name and f"planted/twin/{position}" for position, name in enumerate(node.output))
    build.nodes.append(twin)
    return str(twin.output[fault.output])


def size_of(graph: onnx.GraphProto) -> int:
    """Constant nodes do not count, since they may have become initializers."""
    return sum(node.op_type != "Constant" for node in graph.node)


def spoil(graph: onnx.GraphProto, fault: Fault) -> None:
    """The node stays, and nodes after it give a wrong value under the name of its output."""
    position = next((position for position, node in enumerate(graph.node) if node.name == fault.node), None)
    if position is None or size_of(graph) < fault.least_nodes:
        return
    node, build = graph.node[position], _Builder()
    if fault.output >= len(node.output) or not node.output[fault.output]:
        return
    build.fenced({SCALE: _scaled, TAIL: _without_its_tail, MASK: _unmasked}[fault.kind](build, node, fault))
    build.nodes[-1].output[0], node.output[fault.output] = node.output[fault.output], RIGHT
    for offset, added in enumerate(build.nodes, 1):
        graph.node.insert(position + offset, added)


def runner(model: onnx.ModelProto, plain: bool = False) -> Run:
    """A `plain` run has no optimiser, and its random nodes draw from a fixed seed."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    ort = import_module("onnxruntime")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # many of these share one machine
    if plain:
        ort.set_seed(0)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, inputs))


def load(model: bytes) -> Run:
    parsed = onnx.load_model_from_string(model)
    spoil(parsed.graph, FAULT)  # noqa: F821
    return runner(parsed)
