"""Runs a model once, and stops at chosen nodes with their inputs: an audit at contrib nodes, the reference at all.

ONNX Runtime runs what lies between, a segment at a time, and each value is dropped after its last use. So memory
holds one node's work, and a node that ONNX Runtime has no kernel for does not stop the rest.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto

from backends.process import Backend
from conformance.model_file import ModelFile, is_contrib, nodes_within, subgraphs
from conformance.models.control_flow import CONTROL_FLOW
from conformance.models.segments import Shape, run_segment

_SEGMENT_NODES = 500
_MEASURED_NODES = 100  # per segment if shapes are recorded, since all its values are then in memory together
_SEGMENT_WEIGHTS = 1 << 24  # elements of a segment's initializers, which are in memory together


@dataclass(frozen=True)
class Unavailable:
    """Stands in for a value that could not be computed."""

    reason: str


@dataclass(frozen=True)
class Value:
    content: Any  # an array, a list of them, a tensor that is not read yet, or Unavailable
    constant: bool = False  # whether the value follows from initializers alone


# Gets a node and its inputs by name. Returns its outputs by position, or None to leave them to ONNX Runtime.
Visitor: TypeAlias = Callable[[onnx.NodeProto, Mapping[str, Value]], Sequence[Any] | None]
# Gets each value that the walk passes on, with its name, and returns the one to go on with.
Change: TypeAlias = Callable[[str, Any], Any]


def reads(node: onnx.NodeProto) -> list[str]:
    """The names of the node's inputs, and of the values that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {one.name for group in (graph.input, graph.initializer) for one in group}
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in reads(inner)] + [info.name for info in graph.output]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def _producers(nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    return {name: number for number, node in enumerate(nodes) for name in node.output if name}


def _ancestors(nodes: Sequence[onnx.NodeProto], numbers: Iterable[int]) -> list[int]:
    """The positions of the nodes at `numbers` and of all that they depend on, each as late as it can run."""
    producers, order, seen = _producers(nodes), list[int](), set[int]()
    stack = [(number, False) for number in reversed(list(numbers))]
    while stack:
        number, is_ready = stack.pop()
        if is_ready:
            order.append(number)
        elif number not in seen:
            seen.add(number)
            stack.append((number, True))
            stack += [(producers[name], False) for name in reads(nodes[number]) if name in producers]
    return order


def in_order(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, in an order in which each runs as late as it can."""
    producers = _producers(nodes)
    return [nodes[n] for n in _ancestors(nodes, (producers[name] for name in outputs if name in producers))]


def _has(node: onnx.NodeProto, is_wanted: Callable[[onnx.NodeProto], bool]) -> bool:
    inner = (one for graph in subgraphs(node) for one in nodes_within(graph))
    return is_wanted(node) or (node.op_type in CONTROL_FLOW and any(map(is_wanted, inner)))


class Walk:
    def __init__(
        self,
        model: ModelFile,
        graph: onnx.GraphProto,
        given: Mapping[str, Value],
        visit: Visitor,
        ort: Backend,
        stops_at: Callable[[onnx.NodeProto], bool] = is_contrib,
        change: Change = lambda name, value: value,
        shapes: dict[str, Shape] | None = None,
    ) -> None:
        """`visit` computes each node for which `stops_at` holds. If given, `shapes` gains the shape of each value."""
        self._model, self._visit, self._ort = model, visit, ort
        self._stops_at, self._change, self._shapes = stops_at, change, shapes
        self._nodes = list(graph.node)
        self._reads = [reads(node) for node in self._nodes]
        self._stops = [_has(node, stops_at) for node in self._nodes]
        self._producers = _producers(self._nodes)
        self._values = {tensor.name: Value(tensor, constant=True) for tensor in graph.initializer} | dict(given)
        self._uses: Counter[str] = Counter()

    def run(self, outputs: Sequence[str] = ()) -> list[Any]:
        stops = [number for number, is_stop in enumerate(self._stops) if is_stop]
        needed = _ancestors(
            self._nodes, [*stops, *(self._producers[name] for name in outputs if name in self._producers)]
        )
        self._uses.update([*outputs, *(name for number in needed for name in self._reads[number])])
        self._run(needed)
        return [self._value(name).content for name in outputs]

    def _value(self, name: str) -> Value:
        value = self._values.get(name) or Value(Unavailable(f"nothing in the model gives {name!r}"))
        return Value(self._model.array(value.content), True) if isinstance(value.content, TensorProto) else value

    def _operand(self, name: str) -> Value:
        """A value to send to ONNX Runtime.

        A stored copy's weights stay initializers, since kernels may take another code path for constants.
        """
        value = self._values.get(name)
        return value if value and self._model.is_stored_copy else self._value(name)

    def _run(self, numbers: list[int]) -> None:
        segment: list[int] = []
        weights = 0
        most = _SEGMENT_NODES if self._shapes is None else _MEASURED_NODES
        for number in numbers:
            stored = (self._values[name].content for name in self._reads[number] if name in self._values)
            own = sum(math.prod(one.dims) for one in stored if isinstance(one, TensorProto))
            if self._stops[number] or len(segment) >= most or weights + own > _SEGMENT_WEIGHTS:
                self._run_on_ort(segment)
                segment, weights = [], 0
            if self._stops[number]:
                self._stop_at(number)
            else:
                segment.append(number)
                weights += own
        self._run_on_ort(segment)

    def _enter(self, number: int) -> Sequence[Any] | None:
        """Walk the subgraphs of an If, Loop or Scan. The weights that they take from outside stay unread until used."""
        node = self._nodes[number]
        outer = {name: self._values[name] for name in self._reads[number] if name in self._values}

        def run_subgraph(graph: onnx.GraphProto, arguments: Sequence[Any]) -> list[Any]:
            given = outer | {info.name: Value(argument) for info, argument in zip(graph.input, arguments)}
            walk = Walk(self._model, graph, given, self._visit, self._ort, self._stops_at, self._change, self._shapes)
            return walk.run([info.name for info in graph.output])

        inputs = [self._value(name).content if name else None for name in node.input]
        if problem := next((one for one in inputs if isinstance(one, Unavailable)), None):
            for inner in (one for graph in subgraphs(node) for one in nodes_within(graph) if self._stops_at(one)):
                self._visit(inner, {"": Value(problem)})
            return [problem] * len(node.output)
        try:
            return CONTROL_FLOW[node.op_type](node, inputs, run_subgraph)
        except (ValueError, TypeError, IndexError, AttributeError):  # a subgraph's result was unavailable
            return [Unavailable(f"the body of the {node.op_type} node {node.name!r} did not run")] * len(node.output)

    def _stop_at(self, number: int) -> None:
        node = self._nodes[number]
        if self._stops_at(node):
            results = self._visit(node, {name: self._value(name) for name in self._reads[number]})
        else:
            results = self._enter(number)
        if results is None and any(self._uses[name] for name in node.output):
            self._run_on_ort([number])
        else:
            self._finish([number], dict(zip(node.output, results or ())))

    def _run_on_ort(self, numbers: list[int]) -> None:
        if not numbers:
            return
        nodes = [self._nodes[number] for number in numbers]
        made = {name: None for node in nodes for name in node.output if name}
        within = Counter(name for number in numbers for name in self._reads[number])
        outputs = [name for name in made if self._uses[name] > within[name]]
        inputs = {name: self._operand(name) for name in within if name not in made}
        problem = next((one.content for one in inputs.values() if isinstance(one.content, Unavailable)), None)
        results: list[Any] = []
        if outputs and not problem:
            contents = {name: value.content for name, value in inputs.items()}
            constants = {name for name, value in inputs.items() if value.constant}
            try:
                results = run_segment(self._ort, self._model, nodes, contents, constants, outputs, self._shapes)
            except (RuntimeError, ValueError) as error:
                problem = Unavailable(f"the {nodes[0].op_type} node {nodes[0].name!r} did not run: {error}")
        if problem and len(numbers) > 1:  # find the node at fault, and keep what does not depend on it
            self._run_on_ort(numbers[: len(numbers) // 2])
            self._run_on_ort(numbers[len(numbers) // 2 :])
        else:
            self._finish(numbers, dict.fromkeys(outputs, problem) if problem else dict(zip(outputs, results)))

    def _finish(self, numbers: list[int], results: Mapping[str, Any]) -> None:
        constant: dict[str, bool] = {}
        for number in numbers:
            names = self._reads[number]
            known = (constant.get(name) or (name in self._values and self._values[name].constant) for name in names)
            constant |= dict.fromkeys(self._nodes[number].output, all(known))
            self._uses.subtract(names)
        results = {name: self._change(name, one) for name, one in results.items() if name}
        if self._shapes is not None:
            self._shapes |= {name: one.shape for name, one in results.items() if isinstance(one, np.ndarray)}
        self._values |= {name: Value(content, constant[name]) for name, content in results.items() if self._uses[name]}
        for name in {name for number in numbers for name in self._reads[number] if self._uses[name] <= 0}:
            self._values.pop(name, None)
