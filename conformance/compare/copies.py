"""Copies a model to a scratch folder, with all large weights in one file.

A subgraph of the copy then costs nothing to write, since it only refers to that file.
"""

from itertools import chain
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto, numpy_helper

from conformance.model_file import EMBEDDED_BYTES, ModelFile, tensors_within
from generators.dtypes import Array

_WEIGHTS = "weights.data"
_DATA = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data", "external_data")


def _is_lifted(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and [one.name for one in node.attribute] == ["value"]


def _lift_constants(graph: onnx.GraphProto) -> None:
    outputs = {info.name for info in graph.output}
    for number, node in reversed(list(enumerate(graph.node))):
        if _is_lifted(node) and node.output[0] not in outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[number]


def _point_to(tensor: TensorProto, file: BinaryIO, start: int) -> None:
    """Makes the tensor refer to the bytes that have been written to `file` since `start`, as its external data."""
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", Path(file.name).name), ("offset", start), ("length", file.tell() - start)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(bytes(-file.tell() % 4096))  # padded to a page, so that each tensor can be memory-mapped


def write_externally(name: str, value: Array, file: BinaryIO) -> TensorProto:
    """An initializer for a model in the folder of `file`. A large value goes into that file as external data."""
    tensor, start = numpy_helper.from_array(value, name), file.tell()
    if value.nbytes < EMBEDDED_BYTES:
        return tensor
    file.write(tensor.raw_data)
    tensor = TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type)
    _point_to(tensor, file, start)
    return tensor


def stored_copy(model: ModelFile, folder: Path) -> ModelFile:
    """A copy of the model in `folder`. This empties `model`, whose weights would otherwise be in memory twice."""
    folder.mkdir(exist_ok=True)
    with (folder / _WEIGHTS).open("wb") as file:
        for tensor in (one for one in tensors_within(model.proto.graph) if one.data_type != TensorProto.STRING):
            chunks = model.chunks(tensor)
            first, start = next(chunks, b""), file.tell()
            if is_large := len(first) >= EMBEDDED_BYTES:
                file.writelines(chain([first], chunks))
            for field in (*_DATA, "data_location"):
                tensor.ClearField(field)
            if is_large:
                _point_to(tensor, file, start)
            else:
                tensor.raw_data = first
    _lift_constants(model.proto.graph)
    model.proto.ir_version = max(model.proto.ir_version, 4)
    # Parsed anew, since a protobuf message never gives memory back.
    return ModelFile(folder / "model.onnx", onnx.load_model_from_string(model.proto.SerializeToString()), True)
