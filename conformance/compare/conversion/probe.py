"""Measures how far some losses move an output, by adding them to the original's own values."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from backends.kinds import built_in
from backends.process import Backend
from conformance.compare.conversion.losses import Loss
from conformance.compare.conversion.pairing import Pairing
from conformance.compare.copies import write_externally
from conformance.compare.cuts import declared
from conformance.compare.distance import gap
from conformance.models.segments import run_beside
from generators.dtypes import Array, from_adapter, to_adapter

_SWITCHES = "opconform switches"
_SECONDS = 3600.0
_MOST_BYTES = 1 << 27  # of the outputs of one batch of runs


class Probe:
    """Measures losses on ONNX Runtime, since hundreds of runs would take the oracle too long.

    These runs only rank nodes, and decide no verdict.
    """

    def __init__(self, pairing: Pairing, losses: Sequence[Loss], output: int) -> None:
        self._pairing, self._losses, self._output = pairing, losses, output
        self._right = pairing.original.right
        self._model = self._with_switches()

    def _with_switches(self) -> onnx.ModelProto:
        """The original, with a further input that says which errors to add."""
        right, model = self._right, self._right.reference.model
        layout, output = self._pairing.original.layout, right.names[self._output]
        graph = onnx.GraphProto(name="probe", initializer=layout.weights.values())
        graph.output.add(name=output)
        graph.input.append(declared(_SWITCHES, np.dtype(bool), [len(self._losses)]))
        switches = [f"{_SWITCHES} {number}" for number in range(len(self._losses))]
        errors = [f"opconform error {number}" for number in range(len(self._losses))]
        with (model.path.parent / "errors.data").open("wb") as file:
            for number, loss in enumerate(self._losses):
                graph.initializer.append(write_externally(errors[number], loss.error(), file))
                graph.initializer.append(
                    helper.make_tensor(f"{errors[number]} at", onnx.TensorProto.INT64, [], [number])
                )
                graph.node.append(helper.make_node("Gather", [_SWITCHES, f"{errors[number]} at"], [switches[number]]))

        def adding_errors(name: str) -> tuple[str, list[onnx.NodeProto]]:
            """The name that the value gets from its maker, and the nodes that lead from there to its own."""
            nodes, after = list[onnx.NodeProto](), name
            for number in (n for n, one in enumerate(self._losses) if one.region.original_name == name):
                before, moved = f"{errors[number]} before", f"{errors[number]} added"
                add = helper.make_node("Add", [before, errors[number]], [moved])
                nodes[:0], after = [add, helper.make_node("Where", [switches[number], moved, before], [after])], before
            return after, nodes

        self._fed = {}
        for name, value in right.inputs.items():
            renamed, nodes = adding_errors(name)
            graph.input.append(declared(renamed, value.dtype, value.shape))
            graph.node.extend(nodes)
            self._fed[renamed] = to_adapter(value)
        for node in layout.nodes:
            graph.node.append(node)
            maker = graph.node[-1]
            for position, name in enumerate(node.output):
                maker.output[position], nodes = adding_errors(name)
                graph.node.extend(nodes)
        return onnx.ModelProto(ir_version=model.proto.ir_version, graph=graph, opset_import=model.proto.opset_import)

    def _distance(self, base: Array, got: Any) -> float:
        is_open = self._right.open[self._output]
        return gap(base, got, is_open if getattr(is_open, "shape", None) == base.shape else None).relative

    def effects(self, subsets: Sequence[Collection[int]]) -> list[float] | None:
        """How far each subset of the losses moves the output, or None if ONNX Runtime cannot run the original.

        A subset lists its losses by their positions.
        """
        reference, right = self._right.reference, self._right.values[self._output]
        size, found = max(_MOST_BYTES // max(right.nbytes, 1), 1), list[float]()
        settings = reference.ort.spec.settings | {"threads": 0, "arenas": True}  # on all cores
        spec = replace(reference.ort.spec, adapter=built_in("ort").adapter, settings=settings)
        with closing(Backend(spec, _SECONDS)) as ort:
            for start in range(0, len(subsets), size):
                switched = (np.isin(range(len(self._losses)), [*one]) for one in [(), *subsets[start : start + size]])
                outcome = run_beside(ort, reference.model, self._model, [self._fed | {_SWITCHES: s} for s in switched])
                if outcome.status != "ran":
                    return None
                base, *others = (from_adapter(outputs[0], right.dtype) for outputs in outcome.outputs)
                found += [self._distance(base, one) for one in others]
        return found

    def effects_on_the_reference(self, subsets: Sequence[Collection[int]]) -> list[float]:
        def effect(subset: Collection[int]) -> float:
            def change(name: str, value: Any) -> Any:
                chosen = (
                    self._losses[number] for number in subset if self._losses[number].region.original_name == name
                )
                for loss in chosen:
                    value = np.asarray(value + loss.error()) if isinstance(value, np.ndarray) else value
                return value

            with np.errstate(all="ignore"):
                return self._right.gaps_with(change)[self._output].relative

        return list(map(effect, subsets))
