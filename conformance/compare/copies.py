"""Copies of a model in a scratch folder, with all large weights in one file. Its parts then cost nothing to write."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from conformance.compare.distance import step_of
from conformance.model_file import EMBEDDED_BYTES, ModelFile, nodes_within, tensors_within
from generators.dtypes import Array, is_float

_WEIGHTS = "weights.data"
_DATA = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data", "external_data")
_SETTINGS = {"Resize": 1, "Upsample": 1, "Range": 0, "Pow": 1}  # from this position on, floats are no measurements


def _is_lifted(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and [one.name for one in node.attribute] == ["value"]


def _lift_constants(graph: onnx.GraphProto) -> None:
    outputs = {info.name for info in graph.output}
    for number, node in reversed(list(enumerate(graph.node))):
        if _is_lifted(node) and node.output[0] not in outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[number]


def stored_copy(model: ModelFile, folder: Path, change: Callable[[str, Array], Array] | None = None) -> ModelFile:
    """It uses up `model`, whose weights would otherwise be in memory twice."""
    folder.mkdir(exist_ok=True)
    with (folder / _WEIGHTS).open("wb") as file:
        for tensor in (one for one in tensors_within(model.proto.graph) if one.data_type != TensorProto.STRING):
            chunks, dtype = model.chunks(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if change and is_float(dtype) and dtype.itemsize > 1:
                chunks = (change(tensor.name, np.frombuffer(chunk, dtype)).tobytes() for chunk in chunks)
            first, start = next(chunks, b""), file.tell()
            if is_large := len(first) >= EMBEDDED_BYTES:
                file.writelines(chain([first], chunks))
            for field in (*_DATA, "data_location"):
                tensor.ClearField(field)
            if is_large:
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in (("location", _WEIGHTS), ("offset", start), ("length", file.tell() - start)):
                    tensor.external_data.add(key=key, value=str(value))
                file.write(bytes(-file.tell() % 4096))  # so that each can be mapped
            else:
                tensor.raw_data = first
    _lift_constants(model.proto.graph)
    model.proto.ir_version = max(model.proto.ir_version, 4)
    # Parsed anew, since a message never gives memory back.
    return ModelFile(folder / "model.onnx", onnx.load_model_from_string(model.proto.SerializeToString()), True)


@dataclass(frozen=True)
class Draw:
    """Moves floats by a rounding error. Each odd draw mirrors the one before, since a tie flips only one way."""

    number: int
    precision: float

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.number // 2)

    def moved(self, value: Array) -> Array:
        """Whole numbers are masks, counts or positions, and stay."""
        if not is_float(value.dtype) or value.dtype.itemsize == 1:
            return value
        numbers = value.astype(np.result_type(np.float32, f"f{value.dtype.itemsize}"))
        shares = (self._rng.random(value.shape, np.float32) - 0.5) * ((-1) ** self.number * 2)
        with np.errstate(all="ignore"):
            if np.array_equal(numbers, np.rint(numbers)):
                return value
            moved = np.asarray(numbers + numbers * shares * step_of(value.dtype, self.precision)).astype(value.dtype)
            return np.where(np.isfinite(moved), moved, value)

    def of_model(self, model: ModelFile, part: onnx.ModelProto, folder: Path) -> tuple[ModelFile, set[str]]:
        """A moved copy of a stored model's part, and the names of the values that must stay."""
        nodes = (node for node in nodes_within(part.graph) if node.op_type in _SETTINGS)
        fixed = {name for node in nodes for name in node.input[_SETTINGS[node.op_type] :]}
        copy = ModelFile(model.path, onnx.load_model_from_string(part.SerializeToString()))
        return stored_copy(copy, folder, lambda name, value: value if name in fixed else self.moved(value)), fixed
