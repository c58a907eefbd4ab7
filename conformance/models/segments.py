"""Runs a segment of a model's nodes on ONNX Runtime, in a worker, to get the activations that follow."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from backends.kinds import ADAPTERS, BackendSpec, built_in
from backends.process import Backend, Outcome
from conformance.model_file import EMBEDDED_BYTES, ModelFile, nodes_within, tensors_within
from generators.dtypes import Array, adapter_dtype, from_adapter, from_onnx_name, is_sub_byte, to_adapter

Shape: TypeAlias = tuple[int, ...]

_SECONDS = 3600.0


def segment_backend(beside: Iterable[BackendSpec] = ()) -> Backend:
    """The ONNX Runtime worker that runs segments.

    It may take all the memory that a model needs. It has one thread, since some kernels race on more. It gets the
    libraries of custom ops that the backends `beside` it give to ONNX Runtime.
    """
    of_ort = (one for one in beside if one.adapter == built_in("ort").adapter)
    libraries = list(dict.fromkeys(path for one in of_ort for path in one.settings.get("custom_ops", ())))
    settings = {"custom_ops": libraries} if libraries else {}
    spec = replace(built_in("ort"), adapter=ADAPTERS / "ort_segment.py", settings=settings, memory_limit_mb=1 << 30)
    return Backend(spec, _SECONDS)


def _planned(value: Array | list[Array], arrays: dict[str, Array]) -> dict[str, Any]:
    """Describes how the worker gets an input value, and adds the arrays that must be sent to `arrays`.

    The worker maps weights that are on disk itself, so an embedding table costs only the rows that are used.
    """

    def sent(array: Array) -> str:
        arrays[key := str(len(arrays))] = to_adapter(array)
        return key

    if isinstance(value, list):
        return {"sequence": [sent(array) for array in value]}
    source = value
    while not isinstance(source, np.memmap) and isinstance(source.base, np.ndarray):
        source = source.base
    is_all_of_its_source = value.ndim > 0 and source.shape == value.shape and value.flags.c_contiguous
    if isinstance(source, np.memmap) and is_all_of_its_source:
        dtype = adapter_dtype(value.dtype).str
        return {"file": str(source.filename), "offset": source.offset, "dtype": dtype, "shape": value.shape}
    return {"tensor": sent(value)}


def _declared(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def run_beside(
    backend: Backend,
    model: ModelFile,
    part: onnx.ModelProto,
    input_sets: Sequence[dict[str, Array]],
    **how: Any,
) -> Outcome:
    """Runs a part of a model. A part that refers to a stored copy's weights is written into the folder of those."""
    if not any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors_within(part.graph)):
        return backend.run(part.SerializeToString(), input_sets, **how)
    if not backend.opens_files:
        part = model.self_contained(part)
    path = model.path.with_name("part.onnx")
    path.write_bytes(part.SerializeToString())
    del part
    return backend.run(b"", input_sets, file=str(path), **how)


def run_segment(
    backend: Backend,
    model: ModelFile,
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Any],
    constants: Collection[str],
    outputs: Sequence[str],
    shapes: dict[str, Shape] | None = None,
) -> list[Any]:
    """The `outputs` of these nodes, as ONNX Runtime computes them. Raises RuntimeError if the nodes do not run.

    If `shapes` is given, it gains the shape of every tensor that the nodes make.
    """
    proto = onnx.ModelProto(ir_version=max(model.proto.ir_version, 4))
    graph, plan, arrays = proto.graph, {}, dict[str, Array]()
    graph.name = "segment"
    graph.node.extend(nodes)
    for tensor in () if model.is_stored_copy else tensors_within(graph):
        model.internalize(tensor)
    domains = {"", "ai.onnx", *(node.domain for node in nodes_within(graph))}
    proto.opset_import.extend(opset for opset in model.proto.opset_import if opset.domain in domains)
    for name, value in inputs.items():
        is_tensor = isinstance(value, np.ndarray)
        if isinstance(value, onnx.TensorProto):
            graph.initializer.append(value)
        elif is_tensor and (is_sub_byte(value.dtype) or (name in constants and value.nbytes < EMBEDDED_BYTES)):
            graph.initializer.append(numpy_helper.from_array(value, name))
        else:
            graph.input.append(_declared(name, value))
            plan[name] = _planned(value, arrays)
    made = (name for node in nodes for name in node.output if name and shapes is not None)
    asked = list(dict.fromkeys([*outputs, *made]))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in asked)
    arrays["plan"] = np.array(json.dumps({"inputs": plan, "wanted": len(outputs)}), object)
    outcome = run_beside(backend, model, proto, [arrays])
    if outcome.status != "ran":
        raise RuntimeError(
            outcome.message if outcome.status != "crash" else f"ONNX Runtime crashed ({outcome.message})"
        )
    flat = iter(outcome.outputs[0])
    facts = json.loads(next(flat).item())
    if shapes is not None:
        shapes |= {name: tuple(shape) for name, shape in zip(asked, facts["shapes"]) if shape is not None}
    return [
        from_adapter(next(flat), from_onnx_name(facts["types"][name].rstrip(")").rpartition("(")[2]))
        if length is None
        else list(islice(flat, length))
        for name, length in zip(outputs, facts["lengths"])
    ]
