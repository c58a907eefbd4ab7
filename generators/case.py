"""A case: one node with its attributes and input values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from generators.dtypes import Array, from_adapter, to_adapter
from generators.schema import Schema, schemas


@dataclass(frozen=True, eq=False)
class Input:
    name: str  # of the tensor in the model
    value: Array
    constant: bool = False  # an initializer, rather than fed
    symbolic_axes: tuple[int, ...] = ()
    # It was read from a run whose consumer may have got it unrounded, so it stands for any number that rounds to it.
    inexact: bool = False

    def declaration(self) -> tuple[object, ...]:
        """What a model says of this input."""
        if self.constant:
            data = self.value.tolist() if self.value.dtype.kind == "O" else self.value.tobytes()
            return self.name, self.value.dtype, self.value.shape, data
        sizes = [None if axis in self.symbolic_axes else size for axis, size in enumerate(self.value.shape)]
        return self.name, self.value.dtype, sizes


class Feeds(dict[str, Array]):
    fed_back: Mapping[str, int]  # a worker replaces these with the outputs of the run before, if there is one


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    attributes: Mapping[str, Any]
    inputs: tuple[Input | None, ...]  # by position; None is an empty name
    outputs: tuple[str, ...]  # tensor names by position; "" is an empty name
    # A case that was read runs as the very model that was read, whose graph may order the outputs otherwise.
    model: bytes | None = field(default=None, repr=False)
    graph_outputs: tuple[str, ...] | None = None
    # As a later input set of its model: the inputs that take an output of the set before, by the output's position.
    fed_back: Mapping[str, int] = field(default_factory=dict)
    # The first output goes on into Reshape(y, Shape(y)), which changes nothing unless its shape was inferred wrongly.
    consumer: bool = False
    name: str = "node"  # in the model

    @property
    def schema(self) -> Schema:
        return schemas()[self.op]

    @property
    def output_positions(self) -> list[int]:
        """The node's output behind each graph output, in the graph's order."""
        if self.graph_outputs is not None:
            return [self.outputs.index(name) for name in self.graph_outputs]
        return [position for position, name in enumerate(self.outputs) if name]

    @property
    def has_static_inputs(self) -> bool:
        return not any(given and given.symbolic_axes and not given.constant for given in self.inputs)

    def value(self, name: str) -> Array | None:
        """The input that the schema calls `name`, if the node has it."""
        position = self.schema.input_position(name)
        given = self.inputs[position] if position < len(self.inputs) else None
        return None if given is None else given.value

    def __getitem__(self, name: str) -> Array:
        value = self.value(name)
        if value is None:
            raise KeyError(name)
        return value

    def with_value(self, name: str, value: Array) -> "Case":
        position, inputs = self.schema.input_position(name), list(self.inputs)
        inputs[position] = replace(inputs[position] or Input(name, value), value=value)
        return replace(self, inputs=tuple(inputs), model=None)

    def after(self, outputs: Sequence[Array]) -> "Case":
        """With the outputs of the input set before it in place, where they fit."""
        inputs = list(self.inputs)
        for position, given in enumerate(inputs):
            if given and self.fed_back.get(given.name, len(outputs)) < len(outputs):
                value = from_adapter(outputs[self.fed_back[given.name]], given.value.dtype)
                if (value.dtype, value.shape) == (given.value.dtype, given.value.shape):
                    inputs[position] = replace(given, value=value)
        return replace(self, inputs=tuple(inputs)) if self.fed_back else self

    def has_model_of(self, other: "Case") -> bool:
        mine, theirs = ([given and given.declaration() for given in case.inputs] for case in (self, other))
        return (self.op, self.attributes, self.outputs, mine) == (other.op, other.attributes, other.outputs, theirs)

    def fed(self) -> dict[str, Array]:
        return {given.name: given.value for given in self.inputs if given and not given.constant}

    def feeds(self) -> dict[str, Array]:
        """The fed inputs, in the form that adapters take."""
        feeds = Feeds((name, to_adapter(value)) for name, value in self.fed().items())
        feeds.fed_back = self.fed_back
        return feeds
