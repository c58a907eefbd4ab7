"""Finds the axes of a model's inner values that follow its inputs' sizes. Runtimes may treat such axes otherwise.

Shape inference stops at a contrib node, so the model is run on other sizes, and the axes that change are symbolic.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import onnx

from backends.oracle.core.expected import OracleError
from backends.oracle.driver.validation import checked_evaluation
from backends.process import Backend
from conformance.model_file import ModelFile, is_contrib, symbolic_axes
from conformance.models.inputs import other_inputs
from conformance.models.nodes import by_position, node_case, passed_on
from conformance.models.segments import Shape
from conformance.models.walk import Unavailable, Value, Walk
from conformance.ops import KERNELS, recorded_evidence
from generators.dtypes import Array
from generators.errors import InputError


@dataclass(frozen=True)
class SymbolicAxes:
    declared: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    probes: Sequence[Mapping[str, Shape]] = ()

    def of(self, name: str, shape: Shape) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.sizes(name, shape)) if isinstance(size, str))

    def sizes(self, name: str, shape: Shape) -> list[int | str]:
        """The tensor's shape, with a symbolic name for each axis that changes.

        Axes that were equally long in every run get the same name, since a fusion may need to know that they are equal.
        """
        others = [probe[name] for probe in self.probes if len(probe.get(name, ())) == len(shape) and name in probe]
        seen = [(size, *(other[axis] for other in others)) for axis, size in enumerate(shape)]
        return [
            "n" + "_".join(map(str, sizes)) if len(set(sizes)) > 1 or axis in self.declared.get(name, ()) else sizes[0]
            for axis, sizes in enumerate(seen)
        ]


def _lacks_kernel(node: onnx.NodeProto) -> bool:
    return is_contrib(node) and KERNELS["ort"] not in recorded_evidence().get(node.op_type, [])


def _by_the_oracle(node: onnx.NodeProto, values: Mapping[str, Value]) -> Sequence[Any] | None:
    with suppress(InputError, OracleError):
        case = node_case(node, values)
        return by_position(case, map(passed_on, checked_evaluation(case).outputs))
    return None


def probe_axes(model: ModelFile, inputs: Mapping[str, Array], ort: Backend) -> SymbolicAxes:
    graph, probes = model.proto.graph, list[dict[str, Shape]]()
    for other in other_inputs(graph, inputs):
        probes.append({name: value.shape for name, value in other.items()})
        given = {name: Value(value) for name, value in other.items()}
        walk = Walk(model, graph, given, _by_the_oracle, ort, _lacks_kernel, shapes=probes[-1])
        outputs = walk.run([info.name for info in graph.output])
        if len(probes) == 1 and not any(isinstance(output, Unavailable) for output in outputs):
            break
    return SymbolicAxes(symbolic_axes(graph), probes)
