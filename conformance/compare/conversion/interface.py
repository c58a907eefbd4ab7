"""Matches a converted model's inputs and outputs with its original's. Their names and types may have changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx

from conformance.compare.conversion.codes import Coding, codings_at_the_edges, recast
from conformance.model_file import ModelFile
from conformance.models.input_sizes import declared_dtype, declared_sizes, declared_type
from conformance.models.inputs import InputSet
from generators.dtypes import name_of
from generators.errors import InputError
from generators.model import fed_inputs

Infos = Sequence[onnx.ValueInfoProto]


def unrelated(reason: str) -> InputError:
    return InputError(f"the model does not seem to be a conversion of --original: {reason}")


def _described(info: onnx.ValueInfoProto) -> str:
    return f"{info.name!r} {declared_sizes(info)}"


def _fits(info: onnx.ValueInfoProto, other: onnx.ValueInfoProto) -> bool:
    """Whether one tensor can be fed to both inputs."""
    if (declared_dtype(info).kind == "O") != (declared_dtype(other).kind == "O"):
        return False
    if not (declared_type(info).HasField("shape") and declared_type(other).HasField("shape")):
        return True
    sizes, others = declared_sizes(info), declared_sizes(other)
    fixed = [(size, own) for size, own in zip(sizes, others) if isinstance(size, int) and isinstance(own, int)]
    return len(sizes) == len(others) and all(size == own for size, own in fixed)


def _matched(own: Infos, originals: Infos) -> dict[str, str]:
    """For each of the model's names, the original's.

    Equal names are matched first. If both models then have equally many left, those were renamed, and are matched by
    their order.
    """
    names, original_names = [info.name for info in own], [info.name for info in originals]
    matched = {name: name for name in names if name in original_names}
    left, original_left = ([name for name in side if name not in matched] for side in (names, original_names))
    return matched | dict(zip(left, original_left)) if len(left) == len(original_left) else matched


@dataclass(frozen=True)
class Interface:
    model: Infos  # the converted model's inputs
    original: Infos
    inputs: dict[str, str]  # by the model's name, the original's
    outputs: dict[str, str]
    codings: dict[str, Coding]  # of the model's quantized inputs and outputs
    original_codings: dict[str, Coding]

    @classmethod
    def of(cls, model_file: ModelFile, original_file: ModelFile) -> Self:
        model, original = model_file.proto.graph, original_file.proto.graph
        fed, originals = fed_inputs(model), {info.name: info for info in original.input}
        for info in (*fed, *fed_inputs(original)):
            if not declared_type(info).elem_type:
                raise InputError(f"input {info.name!r} is not a tensor, and only tensors can be fed")
        inputs, outputs = _matched(fed, fed_inputs(original)), _matched(model.output, original.output)
        for info in fed:
            if info.name not in inputs:
                names = [one.name for one in fed_inputs(original)]
                raise unrelated(f"it needs the input {info.name!r}, and the original has only {names}")
            if not _fits(info, other := originals[inputs[info.name]]):
                raise unrelated(f"it takes {_described(info)}, and the original takes {_described(other)}")
        if not outputs:
            own, theirs = ([info.name for info in graph.output] for graph in (model, original))
            raise unrelated(f"it gives {own}, and the original gives {theirs}")
        inputs |= {info.name: info.name for info in model.input if info.name not in inputs and info.name in originals}
        return cls(
            model.input, original.input, inputs, outputs, *map(codings_at_the_edges, (model_file, original_file))
        )

    def fixed_sizes(self) -> dict[str, int]:
        """The original's symbolic sizes that the conversion has fixed."""
        originals = {info.name: info for info in self.original}
        return {
            symbol: size
            for info in self.model
            if info.name in self.inputs
            for size, symbol in zip(declared_sizes(info), declared_sizes(originals[self.inputs[info.name]]))
            if isinstance(size, int) and isinstance(symbol, str)
        }

    def fed(self, given: InputSet) -> InputSet:
        """An input set of the original, in the model's own names and types."""
        values = {}
        for info in self.model:
            if (value := given.values.get(name := self.inputs.get(info.name, ""))) is None:
                continue
            dtype, coding = declared_dtype(info), self.codings.get(info.name)
            values[info.name] = recast(value, self.original_codings.get(name), dtype, coding)
            if dtype.kind in "iub" and not coding and not np.array_equal(values[info.name], value):
                raise InputError(
                    f"{given.name}: the model takes {info.name!r} as {name_of(dtype)}, which cannot hold its values"
                )
        return InputSet(given.name, values, made_up=())
