"""Cuts pieces out of a model, and gives each the reference's values at its edges.

Asking a runtime for an inner value can undo a fusion. A piece keeps its nodes' names, its constants and its symbolic
axes, so the runtime fuses it as it would within the whole.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from conformance.compare.reference import Reference
from conformance.model_file import nodes_within
from conformance.models.symbolic import SymbolicAxes
from conformance.models.walk import in_order, reads
from generators.dtypes import Array, is_sub_byte
from generators.model import attributes_of

_RANDOM = ("Random", "Multinomial", "Bernoulli", "Sampling")
_NODES_AT_ONCE = 24
_SHELVED_BYTES = 1 << 18


def is_random(node: onnx.NodeProto) -> bool:
    return any(one.op_type.startswith(_RANDOM) for one in nodes_within(onnx.GraphProto(node=[node])))


class Shelf:
    """Values by name. Large ones wait on disk."""

    _numbers = count()

    def __init__(self, folder: Path) -> None:
        self._folder, self._held = folder, dict[str, Any]()

    def put(self, name: str, value: Any) -> None:
        self.drop(name)
        if isinstance(value, np.ndarray) and value.nbytes > _SHELVED_BYTES and value.dtype.kind != "O":
            (path := self._folder / f"{next(self._numbers)}.value").write_bytes(value.tobytes())
            value = path, value.dtype, value.shape
        self._held[name] = value

    def get(self, name: str) -> Any:
        value = self._held.get(name)
        return np.fromfile(value[0], np.uint8).view(value[1]).reshape(value[2]) if isinstance(value, tuple) else value

    def can_be_fed(self, name: str) -> bool:
        value = self._held.get(name)
        dtype = value[1] if isinstance(value, tuple) else getattr(value, "dtype", None)
        return dtype is not None and not is_sub_byte(dtype)

    def drop(self, name: str) -> None:
        if isinstance(value := self._held.pop(name, None), tuple):
            value[0].unlink()

    def names(self) -> list[str]:
        return list(self._held)


@dataclass(frozen=True, eq=False)
class Piece:
    members: tuple[int, ...]  # positions among the model's nodes
    nodes: list[onnx.NodeProto]  # those, without the ones that make their constants
    proto: onnx.ModelProto
    inputs: dict[str, Array]
    expected: dict[str, Array]


def _with_taken_branches(graph: onnx.GraphProto, inputs: Mapping[str, Array]) -> onnx.GraphProto:
    """A merged decoder is one If on an input, and all that there is to cut lies within that."""
    flat = onnx.GraphProto(initializer=graph.initializer, value_info=graph.value_info, output=graph.output)
    for node in graph.node:
        if node.op_type != "If" or node.input[0] not in inputs:
            flat.node.append(node)
            continue
        branch = attributes_of(node)["then_branch" if inputs[node.input[0]].item() else "else_branch"]
        flat.MergeFrom(onnx.GraphProto(node=branch.node, initializer=branch.initializer, value_info=branch.value_info))
        renamed = ((info.name, name) for info, name in zip(branch.output, node.output) if info.name != name)
        flat.node.extend(helper.make_node("Identity", [inner], [outer]) for inner, outer in renamed)
    return flat


class Cuts:
    def __init__(self, reference: Reference, inputs: Mapping[str, Array], symbolic: SymbolicAxes, folder: Path) -> None:
        self._reference, self._symbolic, self._values = reference, symbolic, Shelf(folder)
        graph = self._graph = _with_taken_branches(reference.model.proto.graph, inputs)
        self._outputs = {info.name for info in graph.output}
        self._weights = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}
        self._infos = {info.name: info for info in graph.value_info}
        self._makers: dict[str, onnx.NodeProto] = {}
        self._constants = set(self._weights)
        self.nodes: list[onnx.NodeProto] = []  # those that depend on the inputs, each as late as it can run
        for node in in_order(graph.node, [info.name for info in graph.output]):
            self._makers |= dict.fromkeys(node.output, node)
            if (
                self._constants.issuperset(reads(node))
                and not is_random(node)
                and self._outputs.isdisjoint(node.output)
            ):
                self._constants.update(node.output)
            else:
                self.nodes.append(node)
        self._readers: dict[str, set[int]] = defaultdict(set)
        for position, node in enumerate(self.nodes):
            for name in reads(node):
                self._readers[name].add(position)
        self.random = {position for position, node in enumerate(self.nodes) if is_random(node)}
        for name, value in inputs.items():
            self._values.put(name, value)
        self._computed, self._last_use = 0, {name: max(readers) for name, readers in self._readers.items()}

    def _with_makers(
        self, nodes: Iterable[onnx.NodeProto], is_given: Callable[[str], bool]
    ) -> tuple[onnx.GraphProto, list[str]]:
        """A graph of these nodes and of what makes their other operands, and the names of its inputs."""
        graph, seen, fed = onnx.GraphProto(name="piece"), set[str](), []

        def add(node: onnx.NodeProto) -> None:
            for name in (name for name in reads(node) if name not in seen):
                seen.add(name)
                if name in self._weights:
                    graph.initializer.append(self._weights[name])
                elif name in self._makers and (name in self._constants or not is_given(name)):
                    add(self._makers[name])
                else:
                    fed.append(name)
            seen.update(node.output)
            graph.node.append(node)

        for node in nodes:
            add(node)
        return graph, fed

    def _compute(self, end: int) -> None:
        while self._computed < end:
            nodes = self.nodes[self._computed : self._computed + _NODES_AT_ONCE]
            graph, fed = self._with_makers(nodes, lambda name: True)
            made = [name for node in nodes for name in node.output if name in self._readers or name in self._outputs]
            inputs = {name: self._values.get(name) for name in fed}
            for name, value in zip(made, self._reference.run(inputs, made, graph)):
                self._values.put(name, value)
                for source in () if self._is_fed(name) else reads(self._makers[name]):  # a piece makes it again
                    self._last_use[source] = max(self._last_use.get(source, -1), self._last_use.get(name, -1))
            self._computed += len(nodes)

    def forget(self, before: int = 1 << 62) -> None:
        """No piece will have a node before this position."""
        made_later = {name for node in self.nodes[before : self._computed] for name in node.output}
        for name in self._values.names():
            if name not in made_later and self._last_use.get(name, -1) < before:
                self._values.drop(name)

    def _is_fed(self, name: str) -> bool:
        """A node that reads dequantized codes gets the codes, since that is how runtimes tell a quantized one."""
        return self._values.can_be_fed(name) and self._makers[name].op_type != "DequantizeLinear"

    def _declared(self, name: str, value: Array, sizes: Sequence[int | str]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), sizes)

    def piece(self, members: Collection[int]) -> Piece:
        """Random nodes stay outside, so that all runs get the same draws."""
        positions = set(members) - self.random
        self._compute(max(positions, default=-1) + 1)
        nodes = [self.nodes[position] for position in sorted(positions)]
        graph, fed = self._with_makers(nodes, self._is_fed)
        made = (name for node in nodes for name in node.output if self._values.can_be_fed(name))
        leaving = (name for name in made if name in self._outputs or self._readers.get(name, positions) - positions)
        inputs, expected = ({name: self._values.get(name) for name in names} for names in (fed, leaving))
        graph.input.extend(self._declared(n, one, self._symbolic.sizes(n, one.shape)) for n, one in inputs.items())
        for name, value in expected.items():
            graph.output.append(self._declared(name, value, [f"{name}_{axis}" for axis in range(value.ndim)]))
        inner = (name for node in graph.node for name in node.output if name in self._infos and name not in expected)
        graph.value_info.extend(self._infos[name] for name in inner)
        whole = self._reference.model.proto
        domains = {"", "ai.onnx", *(node.domain for node in nodes_within(graph))}
        opsets = [opset for opset in whole.opset_import if opset.domain in domains]
        proto = onnx.ModelProto(ir_version=whole.ir_version, graph=graph, opset_import=opsets)
        return Piece(tuple(sorted(positions)), nodes, proto, inputs, expected)
