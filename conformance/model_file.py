"""Opens a user's model. External data stays on disk until a node needs it."""

import math
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from backends.kinds import BackendSpec, built_in
from backends.worker_process import worker_environment
from generators.dtypes import Array, DType, bits_of, is_sub_byte
from generators.errors import InputError
from generators.inlining import inline_functions
from generators.schema import CONTRIB_DOMAIN, schemas

MOST_MODEL_BYTES = 2**31 - 2**24  # a model is one protobuf message
MOST_DENSE_BYTES = 1 << 30  # of all sparse tensors together, once they are dense
EMBEDDED_BYTES = 1 << 16  # small constants stay in a model, since shape inference and some kernels need them
_CHUNK_BYTES = 1 << 23
_OPTIMIZE = """
import sys
sys.path[:] = filter(None, sys.path)
import onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
options.optimized_model_filepath = sys.argv[2]
options.log_severity_level = 4
options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.data")
options.add_session_config_entry("session.disable_prepacking", "1")
try:
    for library in sys.argv[3:]:
        options.register_custom_ops_library(library)
    ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
except Exception as error:
    sys.exit(" ".join(str(error).split()))
"""


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nodes_within(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in subgraphs(node):
            yield from nodes_within(subgraph)


def _graphs_within(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(inner for node in nodes_within(graph) for inner in subgraphs(node))]


def tensors_within(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for subgraph in subgraphs(node):
            yield from tensors_within(subgraph)


def symbol_of(dim: onnx.TensorShapeProto.Dimension) -> str:
    """An axis's symbolic name. A placeholder such as `?` counts as none, since the axes that have it are unrelated."""
    return "" if dim.dim_param.strip().lower() in ("", "?", "*", "-1", "none") else str(dim.dim_param)


def symbolic_axes(graph: onnx.GraphProto) -> dict[str, tuple[int, ...]]:
    """By tensor name, the axes that follow the sizes of the model's inputs.

    A runtime may take another code path for such an axis than for a static one.
    """
    symbols = {symbol_of(dim) for info in graph.input for dim in info.type.tensor_type.shape.dim} - {""}
    axes = {
        info.name: tuple(n for n, dim in enumerate(info.type.tensor_type.shape.dim) if dim.dim_param in symbols)
        for one in _graphs_within(graph)
        for info in (*one.value_info, *one.output)
    }
    return axes | {
        info.name: tuple(n for n, dim in enumerate(info.type.tensor_type.shape.dim) if dim.dim_value <= 0)
        for info in graph.input
    }


def is_contrib(node: onnx.NodeProto) -> bool:
    """Whether the node is a contrib op. ONNX Runtime also keeps some ops of its own in the default domain."""
    if node.domain not in ("", "ai.onnx"):
        return node.domain == CONTRIB_DOMAIN
    return node.op_type in schemas() and not schemas()[node.op_type].domain and not onnx.defs.has(node.op_type)


def _has_bytes_elsewhere(tensor: TensorProto) -> bool:
    """Whether the tensor has external data. An empty tensor has none, so its file and offset do not matter."""
    return tensor.data_location == TensorProto.EXTERNAL and math.prod(tensor.dims) > 0


@dataclass(frozen=True)
class ModelFile:
    path: Path
    proto: onnx.ModelProto  # with its functions inlined, and its sparse tensors made dense
    is_stored_copy: bool = False  # in a scratch folder, where parts of it can be written beside its weights
    is_as_saved: bool = True  # False if inlining or densifying made `proto` another graph than the file has

    def dtype(self, tensor: TensorProto) -> DType:
        if tensor.data_type not in helper.get_all_tensor_dtypes():
            raise InputError(f"{self.path}: {tensor.name!r} has the type {tensor.data_type}, which onnx does not know")
        return helper.tensor_dtype_to_np_dtype(tensor.data_type)

    def _place(self, tensor: TensorProto) -> tuple[Path, int, int]:
        """The file, offset and length of a tensor's external data."""
        facts = {entry.key: entry.value for entry in tensor.external_data}
        location, subject = facts.get("location", ""), f"{self.path}: the external data of {tensor.name!r}"
        # The location must lie within the model's folder before links are followed: model caches link to their blobs.
        normal = Path(os.path.normpath(location.replace("\\", "/")))
        is_no_path = not location or "\0" in location
        is_absolute = bool(normal.anchor) or ":" in location
        if is_no_path or is_absolute or normal.parts[:1] == ("..",):
            raise InputError(f"{subject} is at {location!r}, which leaves the model's folder")
        path = self.path.parent / normal
        if not any(map(path.resolve().is_relative_to, (self.path.parent.resolve(), self.path.resolve().parent))):
            raise InputError(f"{subject} is at {location!r}, a link that leaves the model's folder")
        if not path.is_file():
            raise InputError(f"{subject} is missing: there is no file {path}")
        if not facts.get("offset", "0").isdecimal():
            raise InputError(f"{subject} has the offset {facts['offset']!r}, which is not a number of bytes")
        offset, length = int(facts.get("offset", 0)), (math.prod(tensor.dims) * bits_of(self.dtype(tensor)) + 7) // 8
        if (stated := facts.get("length", "")).isdecimal() and 0 < int(stated) < length:
            raise InputError(f"{subject} has the length {stated}, but its shape and type need {length} bytes")
        if path.stat().st_size < offset + length:
            _refuse_lfs_pointer(path)
            raise InputError(
                f"{subject} is truncated: {path} has {path.stat().st_size} bytes, and needs {offset + length}"
            )
        return path, offset, length

    def check_external_data(self) -> None:
        for tensor in filter(_has_bytes_elsewhere, tensors_within(self.proto.graph)):
            self._place(tensor)

    def internalize(self, tensor: TensorProto) -> None:
        """Read a tensor's external data into it."""
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = b"".join(self.chunks(tensor))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def self_contained(self, part: onnx.ModelProto) -> onnx.ModelProto:
        """A copy of the model or a part of it, with its external data read into it."""
        external = filter(_has_bytes_elsewhere, tensors_within(part.graph))
        if sum(self._place(tensor)[2] for tensor in external) > MOST_MODEL_BYTES:
            raise InputError("the weights are over 2 GB, which only the built-in ort and openvino backends can take")
        whole = onnx.ModelProto()
        whole.CopyFrom(part)
        for tensor in tensors_within(whole.graph):
            self.internalize(tensor)
        return whole

    def chunks(self, tensor: TensorProto) -> Iterator[bytes]:
        """A tensor's raw data in chunks, so that a large tensor is never in memory whole."""
        if not math.prod(tensor.dims):
            return
        if tensor.data_location != TensorProto.EXTERNAL:
            data = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
            yield from (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
            return
        path, offset, length = self._place(tensor)
        with path.open("rb") as file:
            file.seek(offset)
            yield from (file.read(min(_CHUNK_BYTES, length - start)) for start in range(0, length, _CHUNK_BYTES))

    def array(self, tensor: TensorProto) -> Array:
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        dtype = self.dtype(tensor)
        if is_sub_byte(dtype) or not math.prod(tensor.dims):
            loaded = TensorProto()
            loaded.CopyFrom(tensor)
            self.internalize(loaded)
            return numpy_helper.to_array(loaded)
        path, offset, _ = self._place(tensor)
        # Mapped, so that an embedding table costs only the rows that are looked up.
        return np.asarray(np.memmap(path, dtype, "c", offset, tuple(tensor.dims) or (1,))).reshape(tuple(tensor.dims))


def _dense(model: ModelFile, sparse: onnx.SparseTensorProto) -> TensorProto:
    dtype, shape = model.dtype(sparse.values), tuple(sparse.dims)
    try:
        dense = np.full(shape, "", object) if dtype.kind == "O" else np.zeros(shape, dtype)
        if math.prod(sparse.values.dims):
            values, indices = model.array(sparse.values), model.array(sparse.indices)
            if len(indices) != len(values):
                raise ValueError(f"it has {len(values)} values, and indices for {len(indices)}")
            # An index is either a position in the flattened tensor, or a row of coordinates.
            positions = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
            if positions.min() < 0:
                raise ValueError("it has a negative index")
            dense.reshape(-1)[positions] = values
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{model.path}: the sparse tensor {sparse.values.name!r} is damaged: {error}") from None
    return numpy_helper.from_array(dense, sparse.values.name)


def _densify(model: ModelFile) -> bool:
    """Makes sparse initializers and constants dense, in place. Returns whether there were any."""
    graphs = _graphs_within(model.proto.graph)
    constants = [node for node in nodes_within(model.proto.graph) if node.op_type == "Constant"]
    attributes = [one for node in constants for one in node.attribute if one.name == "sparse_value"]
    tensors = [*(one for graph in graphs for one in graph.sparse_initializer), *(a.sparse_tensor for a in attributes)]
    size = sum(math.prod(map(abs, one.dims)) * model.dtype(one.values).itemsize for one in tensors)
    if size > MOST_DENSE_BYTES:
        raise InputError(
            f"{model.path}: its sparse tensors would take {size >> 20:,} MB once they are dense, "
            f"and the limit is {MOST_DENSE_BYTES >> 20:,} MB"
        )
    for attribute in attributes:
        attribute.CopyFrom(helper.make_attribute("value", _dense(model, attribute.sparse_tensor)))
    for graph in graphs:
        names = {one.values.name for one in graph.sparse_initializer}
        graph.initializer.extend(_dense(model, one) for one in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.name in names and info.type.HasField("sparse_tensor_type"):
                declared = info.type.sparse_tensor_type.SerializeToString()  # a dense type has the same fields
                info.type.tensor_type.ParseFromString(declared)
    return bool(tensors)


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(30).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def open_model(path: Path) -> ModelFile:
    try:
        _refuse_lfs_pointer(path)
        with path.open("rb") as file:
            head = file.read(8)
        if head[4:] == b"ORTM":
            raise InputError(f"{path} is in ORT's own format; give the ONNX model that it was converted from")
        if path.stat().st_size >= 2**31:
            raise InputError(f"{path} is not an ONNX model: it is over 2 GB, which no ONNX file can be")
        proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        begins_as_model = head[:1] == b"\x08"
        raise InputError(f"{path} is {'truncated or damaged' if begins_as_model else 'not an ONNX model'}") from None
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{path} is {'truncated' if proto.ir_version else 'not an ONNX model'}: it has no whole graph")
    model, has_functions = ModelFile(path, proto), bool(proto.functions)
    if has_functions:
        try:
            inline_functions(proto)
        except InputError as error:
            raise InputError(f"{path}: its functions cannot be inlined: {error}") from None
    had_sparse_tensors = _densify(model)
    return replace(model, is_as_saved=not (has_functions or had_sparse_tensors))


def optimized(path: Path, scratch: Path, release: BackendSpec | None = None) -> ModelFile:
    """The model after ONNX Runtime's extended optimisations, as made by `release`, or else by the backend `ort`."""
    release = release or built_in("ort")
    open_model(path).check_external_data()
    release.set_up()
    target = scratch / "optimized.onnx"
    command = [*release.command, "-c", _OPTIMIZE, str(path.absolute()), str(target.absolute())]
    command += release.settings.get("custom_ops", ())
    done = subprocess.run(command, env=worker_environment(release), capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        message = f"ONNX Runtime cannot optimise {path}: {cause[:400]}"
        if "NOT_IMPLEMENTED" in cause:
            message += "; it needs a CPU kernel for every node, so audit the model as it is"
        raise InputError(message)
    return open_model(target)
