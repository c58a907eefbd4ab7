"""Runs a model once, and stops at each contrib node with that node's inputs.

Only what leads to a contrib node runs, a stretch at a time, and each value is dropped after its last use. So
memory holds one node's work, and a node that ONNX Runtime has no kernel for does not stop the rest.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
from onnx import TensorProto

from backends.process import Backend
from conformance.audit.control_flow import CONTROL_FLOW
from conformance.audit.segments import run_segment
from conformance.model_file import ModelFile, is_contrib, nodes_within, subgraphs

_SEGMENT_NODES = 500
_SEGMENT_WEIGHTS = 1 << 24  # elements of initializers, which are in memory together


@dataclass(frozen=True)
class Unavailable:
    """In place of a value that could not be computed."""

    reason: str


@dataclass(frozen=True)
class Value:
    content: Any  # an array, a list of them, a tensor that is not read yet, or Unavailable
    constant: bool = False  # it follows from initializers alone


# Gets a contrib node and its inputs by name. Returns its outputs by position, or None to leave them to ORT.
Visitor: TypeAlias = Callable[[onnx.NodeProto, Mapping[str, Value]], Sequence[Any] | None]


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {one.name for group in (graph.input, graph.initializer) for one in group}
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in _reads(inner)] + [info.name for info in graph.output]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def _is_stop(node: onnx.NodeProto) -> bool:
    inner = (one for graph in subgraphs(node) for one in nodes_within(graph))
    return is_contrib(node) or (node.op_type in CONTROL_FLOW and any(map(is_contrib, inner)))


class Walk:
    def __init__(
        self, model: ModelFile, graph: onnx.GraphProto, given: Mapping[str, Value], visit: Visitor, ort: Backend
    ) -> None:
        self._model, self._visit, self._ort = model, visit, ort
        self._nodes = list(graph.node)
        self._reads = [_reads(node) for node in self._nodes]
        self._stops = [_is_stop(node) for node in self._nodes]
        self._producers = {name: number for number, node in enumerate(self._nodes) for name in node.output if name}
        self._values = {tensor.name: Value(tensor, constant=True) for tensor in graph.initializer} | dict(given)
        self._uses: Counter[str] = Counter()

    def run(self, outputs: Sequence[str] = ()) -> list[Any]:
        stops = [number for number, is_stop in enumerate(self._stops) if is_stop]
        needed = self._ancestors([*stops, *(self._producers[name] for name in outputs if name in self._producers)])
        self._uses.update([*outputs, *(name for number in needed for name in self._reads[number])])
        self._run(needed)
        return [self._value(name).content for name in outputs]

    def _ancestors(self, numbers: Iterable[int]) -> list[int]:
        """These nodes and those that they wait for, each as late as it can run."""
        order: list[int] = []
        seen: set[int] = set()
        stack = [(number, False) for number in reversed(list(numbers))]
        while stack:
            number, is_ready = stack.pop()
            if is_ready:
                order.append(number)
            elif number not in seen:
                seen.add(number)
                stack.append((number, True))
                stack += [(self._producers[name], False) for name in self._reads[number] if name in self._producers]
        return order

    def _value(self, name: str) -> Value:
        value = self._values.get(name) or Value(Unavailable(f"nothing in the model gives {name!r}"))
        return Value(self._model.array(value.content), True) if isinstance(value.content, TensorProto) else value

    def _run(self, numbers: list[int]) -> None:
        segment: list[int] = []
        weights = 0
        for number in numbers:
            stored = (self._values[name].content for name in self._reads[number] if name in self._values)
            own = sum(math.prod(one.dims) for one in stored if isinstance(one, TensorProto))
            if self._stops[number] or len(segment) >= _SEGMENT_NODES or weights + own > _SEGMENT_WEIGHTS:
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
            return Walk(self._model, graph, given, self._visit, self._ort).run([info.name for info in graph.output])

        inputs = [self._value(name).content if name else None for name in node.input]
        if problem := next((one for one in inputs if isinstance(one, Unavailable)), None):
            for inner in (one for graph in subgraphs(node) for one in nodes_within(graph) if is_contrib(one)):
                self._visit(inner, {"": Value(problem)})
            return [problem] * len(node.output)
        try:
            return CONTROL_FLOW[node.op_type](node, inputs, run_subgraph)
        except (ValueError, TypeError, IndexError, AttributeError):  # a subgraph's result was unavailable
            return [Unavailable(f"the body of the {node.op_type} node {node.name!r} did not run")] * len(node.output)

    def _stop_at(self, number: int) -> None:
        node = self._nodes[number]
        if is_contrib(node):
            results = self._visit(node, {name: self._value(name) for name in self._reads[number]})
        else:
            results = self._enter(number)
        if results is None and any(self._uses[name] for name in node.output):
            self._run_on_ort([number])
        else:
            self._finish([number], dict(zip(node.output, results or ())))

    def _run_on_ort(self, numbers: list[int]) -> None:
        nodes = [self._nodes[number] for number in numbers]
        made = {name: None for node in nodes for name in node.output if name}
        within = Counter(name for number in numbers for name in self._reads[number])
        outputs = [name for name in made if self._uses[name] > within[name]]
        inputs = {name: self._value(name) for name in within if name not in made}
        problem = next((one.content for one in inputs.values() if isinstance(one.content, Unavailable)), None)
        results: list[Any] = []
        if outputs and not problem:
            contents = {name: value.content for name, value in inputs.items()}
            constants = {name for name, value in inputs.items() if value.constant}
            try:
                results = run_segment(self._ort, self._model, nodes, contents, constants, outputs)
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
            reads = self._reads[number]
            known = (constant.get(name) or (name in self._values and self._values[name].constant) for name in reads)
            constant |= dict.fromkeys(self._nodes[number].output, all(known))
            self._uses.subtract(reads)
        self._values |= {name: Value(content, constant[name]) for name, content in results.items() if self._uses[name]}
        for name in {name for number in numbers for name in self._reads[number] if self._uses[name] <= 0}:
            self._values.pop(name, None)
