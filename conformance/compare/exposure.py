"""Runs a whole model with some of its inner values as further outputs."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from backends.process import Backend
from conformance.compare.cuts import declared
from conformance.compare.layout import Layout, Stretch
from conformance.compare.right_outputs import RightOutputs
from conformance.model_file import ModelFile
from conformance.models.segments import run_beside
from generators.dtypes import Array, from_adapter, is_sub_byte, to_adapter

_BYTES_AT_ONCE = 96 << 20  # of inner values in one run. A model that has more is loaded several times
_SMALL_CONSTANT = 1 << 12  # elements


@dataclass(frozen=True, eq=False)
class Call:
    """A trial as a backend has run it, on the model as the user ships it."""

    name: str
    inputs: Mapping[str, Array]
    right: RightOutputs
    outputs: list[Array]
    step: int = 0  # the decoding step


def with_outputs(
    model: ModelFile, graph: onnx.GraphProto, names: Sequence[str], right: RightOutputs
) -> onnx.ModelProto:
    """The model with `graph` as its graph and `names` as further outputs, whose sizes are left to the runtime."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    proto.graph.CopyFrom(graph)
    for name in names:
        known = right.log.types.get(name)
        proto.graph.output.append(
            declared(name, known[0], [None] * len(known[1])) if known else onnx.ValueInfoProto(name=name)
        )
    return proto


class Exposure:
    """Gets inner values from a backend, for calls that take the same branches, so that one model serves them all."""

    def __init__(self, backend: Backend, model: ModelFile, layout: Layout, calls: Sequence[Call]) -> None:
        self.layout, self.calls, self._backend, self._model = layout, calls, backend, model
        self._types = calls[0].right.log.types
        self.problem = ""  # why the backend has not given the values

    def can_be_outputs(self) -> set[str]:
        """The values that can be asked for.

        Sequences cannot, and no runtime returns integers of fewer than 8 bits reliably.
        """
        read = (name for name in self.layout.makers if self.layout.readers.get(name))
        unfit = {name for name, known in self._types.items() if known is None or is_sub_byte(known[0])}
        return {name for name in read if name not in unfit} | set(self.layout.outputs)

    def weights_in_the_making(self) -> set[str]:
        """The constants that a runtime would rather not compute, such as dequantized weights, and what follows them."""
        layout, found = self.layout, set[str]()
        for node in (node for node in layout.nodes if not layout.constants.isdisjoint(node.output)):
            is_large = any(self._elements(name) > _SMALL_CONSTANT for name in node.output)
            if is_large or node.op_type == "DequantizeLinear" or not found.isdisjoint(node.input):
                found.update(node.output)
        return found

    def _elements(self, name: str) -> int:
        known = self._types.get(name)
        return math.prod(known[1]) if known else 0

    def _bytes(self, name: str) -> int:
        knowns = (call.right.log.types.get(name) for call in self.calls)
        return sum(known[0].itemsize * math.prod(known[1]) for known in knowns if known)

    def batches(self, stretches: Sequence[Stretch], cuts: Collection[str]) -> Iterator[tuple[list[Stretch], list[str]]]:
        """Stretches whose values fit into memory together, with the names of those values."""
        batch, names, size = list[Stretch](), dict[str, None](), 0
        for stretch in stretches:
            own = dict.fromkeys([*self.layout.with_makers(stretch, cuts).fed, *stretch.fed, *stretch.leaving])
            if batch and size + sum(self._bytes(name) for name in own if name not in names) > _BYTES_AT_ONCE:
                yield batch, list(names)
                batch, names, size = [], {}, 0
            size += sum(self._bytes(name) for name in own if name not in names)
            batch.append(stretch)
            names |= own
        if batch:
            yield batch, list(names)

    def values(self, names: Sequence[str]) -> list[dict[str, Array]]:
        """Runs the model with `names` as further outputs, and returns each call's inputs, outputs and these values.

        The list is empty if the backend does not give them. `problem` then says why.
        """
        layout, first = self.layout, self.calls[0].right
        inner = dict.fromkeys(name for name in (*names, *layout.draws()) if name in layout.makers)
        further = [name for name in inner if name not in layout.outputs]
        runs = [call.outputs for call in self.calls]
        if further:
            sets = [{name: to_adapter(value) for name, value in call.inputs.items()} for call in self.calls]
            self._backend.restart()
            outcome = run_beside(
                self._backend, self._model, with_outputs(self._model, layout.graph, further, first), sets, whole=True
            )
            if outcome.status != "ran":
                self.problem = f"{outcome.status} at {outcome.stage}: {outcome.message}"
                return []
            runs = outcome.outputs
        if any(len(outputs) != len(layout.outputs) + len(further) for outputs in runs):
            self.problem = "it returns another number of outputs than the model has"
            return []

        def decoded(name: str, value: Array) -> Array:
            known = self._types.get(name)
            return from_adapter(value, known[0]) if known else value

        found = ({name: decoded(name, one) for name, one in zip([*layout.outputs, *further], run)} for run in runs)
        return [dict(call.inputs) | own for call, own in zip(self.calls, found)]
