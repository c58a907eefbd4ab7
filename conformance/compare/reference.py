"""The reference: ONNX Runtime without its optimiser, and the oracle for contrib nodes that it lacks or gets wrong."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from backends.oracle.core.evaluation import evaluate, remembering
from backends.oracle.core.expected import OracleError
from backends.oracle.core.validity import checked_evaluation
from backends.process import Backend
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker
from conformance.compare.copies import Draw
from conformance.model_file import ModelFile, is_contrib, tensors_within
from conformance.models.nodes import by_position, name_of_node, node_case, passed_on
from conformance.models.segments import run_segment
from conformance.models.walk import Unavailable, Value, Walk
from generators.case import Case
from generators.dtypes import Array
from generators.errors import InputError

Changes = Mapping[str, Callable[[Any], Any]]
Run = Callable[[Mapping[str, Array], Sequence[str]], list[Any]]

# The standard ops that multiply integers, with the positions of their weights and of those weights' zero point.
_INTEGER_PRODUCTS = {"MatMulInteger": (1, 3), "ConvInteger": (1, 3), "QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}


class Reference:
    def __init__(self, model: ModelFile, segments: Backend, ort: Backend, on_node: Callable[[str], None]) -> None:
        self.model, self._segments, self._ort, self._on_node = model, segments, ort, on_node
        self.stand_ins: list[str] = []  # the nodes for which ONNX Runtime has no kernel, or a wrong one
        self._checking = False
        self._unsigned = {one.name for one in tensors_within(model.proto.graph) if one.data_type == one.UINT8}

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        graph: onnx.GraphProto | None = None,
        *,
        check: bool = False,
        changes: Changes | None = None,
        model: ModelFile | None = None,
    ) -> list[Any]:
        """To `check` is to hold each contrib node against the oracle. Later runs stop only where that failed."""
        model, self._checking = model or self.model, check
        given = {name: Value(value) for name, value in inputs.items()}
        graph = graph or model.proto.graph
        return Walk(model, graph, given, self._visit, self._segments, self._stops_at, changes).run(outputs)

    def draws(self, part: onnx.ModelProto, count: int, precision: float, folder: Path) -> Iterator[Run]:
        """Ways to run a part of the model with its floats moved."""
        for draw in (Draw(number, precision) for number in range(count)):
            moved, fixed = draw.of_model(self.model, part, folder)
            yield lambda inputs, outputs, draw=draw, moved=moved, fixed=fixed: self.run(  # type: ignore[misc]
                {name: one if name in fixed else draw.moved(one) for name, one in inputs.items()}, outputs, model=moved
            )

    def accepts(self, case: Case) -> bool:
        """ONNX Runtime's checks are a guard against an invalid cut."""
        return self._ort.run(case.model or b"", [case.feeds()]).status in ("ran", "unsupported")

    def _stops_at(self, node: onnx.NodeProto) -> bool:
        if is_contrib(node):
            return self._checking or name_of_node(node) in self.stand_ins
        return (
            node.op_type in _INTEGER_PRODUCTS and node.input[_INTEGER_PRODUCTS[node.op_type][0]] not in self._unsigned
        )

    def _visit(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> Sequence[Any] | None:
        if any(isinstance(value.content, Unavailable) for value in values.values()):
            return None
        if not is_contrib(node):
            return self._without_saturation(node, values)
        try:
            case = node_case(node, values)
            with remembering(case):
                if name_of_node(node) not in self.stand_ins:
                    self._on_node(name_of_node(node))
                    checked_evaluation(case)
                    result = Checker(self._ort, lambda _: Hints(evaluations=0)).check([case])
                    if result.verdict in ("pass", "inconclusive"):
                        return None
                    self.stand_ins.append(name_of_node(node))
                return by_position(case, map(passed_on, evaluate(case).outputs))
        except (InputError, OracleError):
            return None

    def _without_saturation(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> Sequence[Any] | None:
        """On many processors, sums of uint8 by int8 products saturate. With unsigned weights they are exact."""
        weights, zero = _INTEGER_PRODUCTS[node.op_type]
        operands: list[Any] = [values[name].content if name else None for name in node.input] + [None] * 2
        if (operands[0].dtype, operands[weights].dtype) != (np.uint8, np.int8):
            return None
        for position in (weights, zero):
            signed = np.zeros((), np.int8) if operands[position] is None else operands[position]
            operands[position] = np.asarray(signed.view(np.uint8) ^ np.uint8(128))
        unsigned = onnx.NodeProto(op_type=node.op_type, output=["y"], attribute=node.attribute)
        unsigned.input.extend("" if one is None else f"x{n}" for n, one in enumerate(operands))
        while not unsigned.input[-1]:
            unsigned.input.pop()
        inputs = {name: one for name, one in zip(unsigned.input, operands) if name}
        try:
            return run_segment(self._segments, self.model, [unsigned], inputs, (), ["y"])
        except RuntimeError:
            return None
