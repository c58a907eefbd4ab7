"""Calls a rewritten model with the inputs of its original, and picks the original's outputs from its results."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from ._protobuf import fields, find

Output = TypeVar("Output")

INVALID = "the rewritten model is invalid"  # begins the message of an error that is the tool's, whatever the kernels do
_GRAPH, _INITIALIZER, _INPUT, _OUTPUT = 7, 5, 11, 12  # field numbers of ModelProto and GraphProto
_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
}


class BrokenInterface(RuntimeError):
    """The rewritten model cannot stand in for its original."""


def _texts(values: Sequence[memoryview]) -> list[str]:
    return [str(value, "utf-8") for value in values]


def _input_types(model: bytes) -> dict[str, int]:
    """A value's name is its field 1, and its element type is at the path 2, 1, 1."""
    inputs = find(model, _GRAPH, _INPUT)
    return {_texts(fields(one)[1])[0]: next(iter(find(one, 2, 1, 1)), 0) for one in inputs}


class Interface:
    """A tool may drop or retype an input, and add or reorder outputs, as long as the outputs stay right."""

    def __init__(self, original: bytes, rewritten: bytes) -> None:
        self._types_before, self._types = _input_types(original), _input_types(rewritten)
        constants = _texts(find(rewritten, _GRAPH, _INITIALIZER, 8))
        for name in self._types:
            if name not in self._types_before and name not in constants:
                raise BrokenInterface(f"the rewritten model needs an input `{name}`, which the original does not have")
        wanted, given = (_texts(find(model, _GRAPH, _OUTPUT, 1)) for model in (original, rewritten))
        for name in wanted:
            if name not in given:
                raise BrokenInterface(f"the rewritten model lacks the output `{name}`")
        self._positions = [given.index(name) for name in wanted]
        self.dropped_inputs = [name for name in self._types_before if name not in self._types]

    def feeds(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: self._retyped(name, value) for name, value in inputs.items() if name in self._types}

    def outputs(self, results: Sequence[Output]) -> list[Output]:
        return [results[position] for position in self._positions]

    def _retyped(self, name: str, value: np.ndarray) -> np.ndarray:
        if self._types[name] == self._types_before.get(name):
            return value
        if self._types[name] not in _DTYPES or self._types_before.get(name) not in _DTYPES:
            raise NotImplementedError(f"the input `{name}` cannot be converted to the ONNX type {self._types[name]}")
        with np.errstate(all="ignore"):
            converted = value.astype(_DTYPES[self._types[name]])
        if converted.dtype.kind != "f" and not np.array_equal(converted, value):
            raise BrokenInterface(f"the input `{name}` has become {converted.dtype}, which cannot hold its values")
        return converted
