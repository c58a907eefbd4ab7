"""Cuts subgraphs out of a model as models of their own (pieces), with the reference's values at their edges.

Asking a runtime for an inner value can undo a fusion. A piece keeps its nodes' names, its constants and its symbolic
axes, so the runtime fuses it as it would within the whole.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper

from conformance.compare.layout import Layout, Stretch
from conformance.compare.reference import Reference
from conformance.compare.shelf import Shelf
from conformance.model_file import nodes_within
from conformance.models.symbolic import SymbolicAxes
from generators.dtypes import Array, from_adapter


@dataclass(frozen=True, eq=False)
class Piece:
    """A subgraph as a model of its own, with its inputs and the reference's outputs."""

    stretch: Stretch
    proto: onnx.ModelProto
    inputs: dict[str, Array]
    expected: dict[str, Array]  # the reference's outputs

    def named(self, outputs: Sequence[Array]) -> dict[str, Array]:
        """A backend's outputs by name, in their own types."""
        return {name: from_adapter(one, right.dtype) for (name, right), one in zip(self.expected.items(), outputs)}


def declared(name: str, dtype: Any, sizes: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), sizes)


def piece_of(
    stretch: Stretch, value_of: Callable[[str], Array], symbolic: SymbolicAxes, whole: onnx.ModelProto
) -> Piece:
    inputs, expected = ({name: value_of(name) for name in names} for names in (stretch.fed, stretch.leaving))
    domains = {"", "ai.onnx", *(node.domain for node in nodes_within(stretch.graph))}
    opsets = [opset for opset in whole.opset_import if opset.domain in domains]
    proto = onnx.ModelProto(ir_version=whole.ir_version, graph=stretch.graph, opset_import=opsets)
    proto.graph.input.extend(declared(name, one.dtype, symbolic.sizes(name, one.shape)) for name, one in inputs.items())
    for info, (name, value) in zip(proto.graph.output, expected.items()):
        info.CopyFrom(declared(name, value.dtype, [f"{name}_{axis}" for axis in range(value.ndim)]))
    return Piece(stretch, proto, inputs, expected)


class Cuts:
    """Cuts out pieces, which are named by their nodes' positions in `order` and asked for from first to last."""

    def __init__(
        self, reference: Reference, layout: Layout, inputs: Mapping[str, Array], symbolic: SymbolicAxes
    ) -> None:
        self._reference, self._layout, self._symbolic = reference, layout, symbolic
        self._values = Shelf(reference.model.path.parent)
        # The numbers of the nodes that depend on the inputs.
        self.order = [number for number, node in enumerate(layout.nodes) if layout.constants.isdisjoint(node.output)]
        self._last_use: dict[str, int] = {}
        for position, number in enumerate(self.order):
            for name in layout.reads[number]:
                self._last_use |= dict.fromkeys([name, *self._codes(name)], position)
        for name, value in inputs.items():
            self._values.put(name, value)
        self._compute(layout.draws())
        self._kept, self._forgotten = {*inputs, *layout.draws()}, 0

    def _codes(self, name: str) -> Sequence[str]:
        """The operands of the DequantizeLinear that makes this value, or none if another op makes it.

        A piece includes that node and is fed the codes, since that is how runtimes recognise a quantized op.
        """
        layout = self._layout
        maker = layout.nodes[layout.makers[name]] if name in layout.makers else None
        return maker.input if maker and maker.op_type == "DequantizeLinear" else ()

    def _compute(self, names: Iterable[str]) -> None:
        """Computes and keeps the reference's values of these names, from the nearest values that are at hand."""
        layout = self._layout
        wanted = (name for name in dict.fromkeys(names) if name in layout.makers and name not in layout.constants)
        if lacking := [name for name in wanted if name not in self._values]:
            stretch = layout.stretch(map(layout.makers.__getitem__, lacking), self._values.__contains__, lacking)
            values = self._reference.run({name: self._values.get(name) for name in stretch.fed}, lacking, stretch.graph)
            for name, value in zip(lacking, values):
                self._values.put(name, value)

    def _made_at(self, numbers: Iterable[int]) -> list[str]:
        return [name for number in numbers for name in self._layout.nodes[number].output if name]

    def forget(self, before: int | None = None) -> None:
        """Drops the values that are no longer needed, given that no later piece has a node before position `before`."""
        before = len(self.order) if before is None else before
        passed = self._made_at(self.order[self._forgotten : before])
        self._compute(name for name in passed if self._last_use.get(name, -1) >= before)
        self._forgotten = before
        for name in self._values.names() - self._kept - set(self._made_at(self.order[before:])):
            if self._last_use.get(name, -1) < before:
                self._values.drop(name)

    def _is_fed(self, name: str) -> bool:
        if self._codes(name) or name in self._layout.constants:
            return False
        self._compute([name])
        return self._values.can_be_fed(name)

    def piece(self, positions: Collection[int]) -> Piece:
        """The nodes at these positions as a model.

        Random nodes stay outside a piece that has other nodes, so that all runs get the same draws.
        """
        layout, numbers = self._layout, {self.order[position] for position in positions}
        numbers -= layout.random if len(numbers) > 1 else set()
        made = self._made_at(sorted(numbers))
        leaving = [name for name in made if name in layout.outputs or layout.readers.get(name, numbers) - numbers]
        self._compute([*(name for number in numbers for name in layout.reads[number] if name not in made), *leaving])
        stretch = layout.stretch(numbers, self._is_fed, filter(self._values.can_be_fed, leaving))
        return piece_of(stretch, self._values.get, self._symbolic, self._reference.model.proto)
