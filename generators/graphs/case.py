"""A case that is a graph of several nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx

from generators.case import Case
from generators.dtypes import Array
from generators.schema import Schema, Slot

GRAPH = "graph"  # the op of one that no pattern has made
PATTERN, TRAIT = "opconform pattern", "opconform trait: "  # keys of a model's metadata
ALLOWANCES = "opconform allowances"  # and of one whose stored outputs are a reference's, for want of a formula


@dataclass(frozen=True, eq=False)
class GraphCase(Case):
    """Its `op` is the one that its pattern fuses to. Its slots are the graph's own inputs and outputs."""

    measured: tuple[tuple[Array, float], ...] = ()  # a reference's outputs, each with its allowance

    @cached_property
    def proto(self) -> onnx.ModelProto:
        return onnx.load_model_from_string(self.model or b"")

    @cached_property
    def schema(self) -> Schema:
        names = [given.name for given in self.inputs if given], self.outputs
        inputs, outputs = (tuple(Slot(name, name, (), False, False) for name in side) for side in names)
        return Schema(self.op, "", 1, {}, inputs, outputs, {})

    @property
    def labels(self) -> dict[str, str]:
        """The form of its pattern and the mutations of it, which a generated model tells of itself."""
        entries = self.proto.metadata_props
        return {entry.key.removeprefix(TRAIT): entry.value for entry in entries if entry.key.startswith(TRAIT)}

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        """All that compute, in subgraphs too."""
        return [node for node in _within(self.proto.graph) if node.op_type not in ("Constant", "If")]


def _within(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from (inner for attribute in node.attribute if attribute.HasField("g") for inner in _within(attribute.g))
