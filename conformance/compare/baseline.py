"""What a model should give: the reference's outputs on each step, and the noise around them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from backends.process import Backend
from conformance.check.compare import BEYOND
from conformance.compare.cuts import is_random
from conformance.compare.decoding import STEPS, Decoder
from conformance.compare.distance import distance, distances
from conformance.compare.reference import Reference
from conformance.model_file import ModelFile
from conformance.model_types import typed_nodes
from conformance.models.nodes import name_of_node
from conformance.models.progress import Progress
from conformance.models.symbolic import SymbolicAxes, probe_axes
from conformance.models.walk import Unavailable, in_order
from generators.dtypes import Array, is_float
from generators.errors import InputError
from generators.model import fed_inputs

_DRAWS = 4
_MOST_DEPTHS, _SAMPLE = 24, 1 << 16
_CHECKED_STEPS = 2  # a prompt and a single token take different kernels


@dataclass(frozen=True)
class Noise:
    outputs: float
    by_depth: list[float]


def _checkpoints(model: ModelFile) -> dict[str, tuple[str, float]]:
    """Inner floats, each with its node and depth. No fusion is undone by asking for one that several nodes read."""
    graph = model.proto.graph
    if any(one.domain in ("", "ai.onnx") and one.version < 10 for one in model.proto.opset_import):
        return {}  # its Slice is another
    nodes = in_order(graph.node, [info.name for info in graph.output])
    dtypes: Mapping[str, Any] = {}
    for _, _, dtypes in typed_nodes(model.proto):  # noqa: B007 (the last has those of the whole graph)
        pass
    readers = Counter(name for node in nodes if node.op_type != "Shape" for name in set(node.input))
    varying, found = {info.name for info in fed_inputs(graph)}, dict[str, tuple[str, float]]()
    for position, node in enumerate(nodes):
        if not varying.isdisjoint(node.input):
            varying.update(node.output)
            floats = (name for name in node.output if readers[name] and name in dtypes and is_float(dtypes[name]))
            found |= {name: (name_of_node(node), position / len(nodes)) for name in floats}
    names = [name for name in found if name not in {info.name for info in graph.output}]
    names = shared if len(shared := [name for name in names if readers[name] > 1]) >= 8 else names
    return {name: found[name] for name in names[:: -(-len(names) // _MOST_DEPTHS) or 1]}


def _sampling(model: ModelFile, names: Sequence[str]) -> onnx.ModelProto:
    """The model with the first elements of these values as further outputs."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    flat, start, end = (f"opconform {name}" for name in ("flat", "start", "end"))
    for name, number in ((flat, -1), (start, 0), (end, _SAMPLE)) if names else ():
        proto.graph.initializer.append(numpy_helper.from_array(np.array([number], np.int64), name))
    for name in names:
        proto.graph.node.append(helper.make_node("Reshape", [name, flat], [f"{name} flat"]))
        proto.graph.node.append(helper.make_node("Slice", [f"{name} flat", start, end], [f"{name} sample"]))
        proto.graph.output.add(name=f"{name} sample")
    return proto


class Baseline:
    def __init__(
        self, model: ModelFile, inputs: Mapping[str, Array], segments: Backend, ort: Backend, progress: Progress
    ) -> None:
        self.model, self._segments, self._progress = model, segments, progress
        self.reference = Reference(model, segments, ort, lambda node: progress.show(f"checking the reference: {node}"))
        self.outputs = [info.name for info in model.proto.graph.output]
        self.decoder = Decoder.of(model.proto.graph)
        self.is_random = any(map(is_random, model.proto.graph.node))
        self.checkpoints = _checkpoints(model)
        self.notes: list[str] = []
        self.sampling = _sampling(model, list(self.checkpoints))
        self._sampled = [info.name for info in self.sampling.graph.output]
        values = self.reference.run(inputs, self._sampled, self.sampling.graph, check=True)
        self.inputs, self.expected = [dict(inputs)], [values[: len(self.outputs)]]
        self.inner: list[Array] = values[len(self.outputs) :]
        if problem := self._problem(self.expected[0]):
            raise InputError(f"the reference cannot run the model: {problem}")
        for info, value in zip(self.sampling.graph.output[len(self.outputs) :], self.inner):
            info.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), [None]))
        self._decode()
        self._noises: dict[float, Noise] = {}

    @property
    def folder(self) -> Path:
        return self.model.path.parent

    def _problem(self, values: Sequence[Any]) -> str:
        for name, value in zip(self.outputs, values):
            if not isinstance(value, np.ndarray):
                return value.reason if isinstance(value, Unavailable) else f"its output {name!r} is not a tensor"
        return ""

    def _decode(self) -> None:
        while self.decoder and len(self.inputs) <= STEPS:
            self._progress.show("decoding on the reference", len(self.inputs), STEPS)
            inputs = self.decoder.next_inputs(self.inputs[-1], self.expected[-1])
            outputs = self.reference.run(inputs, self.outputs, check=len(self.inputs) < _CHECKED_STEPS)
            if problem := self._problem(outputs):
                self.notes.append(f"decoding ends before step {len(self.inputs)}: {problem}")
                return
            self.inputs.append(inputs)
            self.expected.append(outputs)

    @cached_property
    def symbolic(self) -> SymbolicAxes:
        self._progress.show("finding the symbolic axes")
        return probe_axes(self.model, self.inputs[0], self._segments)

    def noise(self, precision: float) -> Noise:
        """The largest of several draws, since it comes in jumps. A draw that does not run has no limit."""
        if precision not in self._noises:
            largest, by_depth = 0.0, [0.0] * len(self.inner)
            draws = self.reference.draws(self.sampling, _DRAWS, precision, self.folder / "moved")
            for number, run in enumerate(draws):
                self._progress.show("measuring the noise", number, _DRAWS)
                got = run(self.inputs[0], self._sampled)
                by_depth = list(map(max, by_depth, map(distance, self.inner, got[len(self.outputs) :])))
                got = got[: len(self.outputs)]
                for step, (inputs, expected) in enumerate(zip(self.inputs, self.expected)):
                    if step and self.decoder:
                        got = run(self.decoder.with_caches(inputs, got), self.outputs)
                    largest = max(largest, *distances(expected, got))
                    if largest == BEYOND:
                        break
                if largest == BEYOND:
                    break
            self._noises[precision] = Noise(largest, by_depth)
        return self._noises[precision]
