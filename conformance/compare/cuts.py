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
            (path := self._folder / f"{next(self._numbers)}.value").write_bytes(
                np.ascontiguousarray(value).view(np.uint8).data
            )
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

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def names(self) -> set[str]:
        return set(self._held)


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
        graph = _with_taken_branches(reference.model.proto.graph, inputs)
        self._outputs = {info.name for info in graph.output}
        self._weights = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}
        self._infos = {info.name: info for info in graph.value_info}
        self._all = in_order(graph.node, [info.name for info in graph.output])
        self._makers = {name: number for number, node in enumerate(self._all) for name in node.output}
        self._constants = set(self._weights)
        self.nodes: list[onnx.NodeProto] = []  # those that depend on the inputs, each as late as it can run
        for node in self._all:
            if (
                self._constants.issuperset(reads(node))
                and self._outputs.isdisjoint(node.output)
                and not is_random(node)
            ):
                self._constants.update(node.output)
            else:
                self.nodes.append(node)
        self._readers: dict[str, set[int]] = defaultdict(set)
        self._last_use: dict[str, int] = {}
        for position, node in enumerate(self.nodes):
            for name in reads(node):
                self._readers[name].add(position)
                self._last_use |= dict.fromkeys([name, *self._codes(name)], position)
        for name, value in inputs.items():
            self._values.put(name, value)
        self._random = {position for position, node in enumerate(self.nodes) if is_random(node)}
        drawn = [name for position in sorted(self._random) for name in self.nodes[position].output]
        self._compute(drawn)
        self._kept, self._forgotten = {*inputs, *drawn}, 0

    def _codes(self, name: str) -> Sequence[str]:
        """A node that reads dequantized codes gets the codes, since that is how runtimes tell a quantized one."""
        maker = self._all[self._makers[name]] if name in self._makers else None
        return maker.input if maker and maker.op_type == "DequantizeLinear" else ()

    def _graph(self, numbers: Iterable[int], is_given: Callable[[str], bool]) -> tuple[onnx.GraphProto, list[str]]:
        """Of these nodes and those that make their other operands; and the names of its inputs."""
        taken, edges = set(numbers), dict[str, None]()
        waiting = sorted(taken, reverse=True)
        while waiting:
            for name in reads(self._all[waiting.pop()]):
                if (maker := self._makers.get(name)) in taken:
                    continue
                if maker is None or (name not in self._constants and is_given(name)):
                    edges[name] = None
                else:
                    taken.add(maker)
                    waiting.append(maker)
        weights = [self._weights[name] for name in edges if name in self._weights]
        graph = onnx.GraphProto(name="piece", node=[self._all[number] for number in sorted(taken)], initializer=weights)
        return graph, [name for name in edges if name not in self._weights and self._makers.get(name) not in taken]

    def _compute(self, names: Iterable[str]) -> None:
        """The reference's values, from the nearest that are at hand."""
        if lacking := [
            name for name in dict.fromkeys(names) if name not in self._values and name not in self._constants
        ]:
            graph, fed = self._graph((self._makers[name] for name in lacking), self._values.__contains__)
            values = self._reference.run({name: self._values.get(name) for name in fed}, lacking, graph)
            for name, value in zip(lacking, values):
                self._values.put(name, value)

    def forget(self, before: int | None = None) -> None:
        """No piece will have a node before this position."""
        before = len(self.nodes) if before is None else before
        passed = [name for node in self.nodes[self._forgotten : before] for name in node.output]
        self._compute(name for name in passed if self._last_use.get(name, -1) >= before)
        self._forgotten = before
        later = {name for node in self.nodes[before:] for name in node.output}
        for name in self._values.names() - self._kept - later:
            if self._last_use.get(name, -1) < before:
                self._values.drop(name)

    def _is_fed(self, name: str) -> bool:
        if self._codes(name):
            return False
        self._compute([name])
        return self._values.can_be_fed(name)

    def _declared(self, name: str, value: Array, sizes: Sequence[int | str]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), sizes)

    def piece(self, members: Collection[int]) -> Piece:
        """Random nodes stay outside, so that all runs get the same draws."""
        positions = set(members) - self._random
        nodes = [self.nodes[position] for position in sorted(positions)]
        made = {name: None for node in nodes for name in node.output if name}
        leaving = [name for name in made if name in self._outputs or self._readers.get(name, positions) - positions]
        self._compute([*(name for node in nodes for name in reads(node) if name not in made), *leaving])
        graph, fed = self._graph((self._makers[name] for name in made), self._is_fed)
        leaving = list(filter(self._values.can_be_fed, leaving))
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
