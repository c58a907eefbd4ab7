"""Runs a stretch of a model's nodes on ONNX Runtime, in this process, to get the activations that follow."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from backends.adapters import ort
from conformance.audit.model_file import ModelFile, nodes_within, tensors_within
from generators.dtypes import Array, from_adapter, from_onnx_name, is_sub_byte, to_adapter

_EMBEDDED_BYTES = 1 << 16  # small constants go into the model, since shape inference and some kernels need them


def _declared(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def run_segment(
    model: ModelFile,
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Any],
    constants: Collection[str],
    outputs: Sequence[str],
) -> list[Any]:
    """Raises what ONNX Runtime's adapter raises."""
    proto = onnx.ModelProto(ir_version=max(model.proto.ir_version, 4))
    graph, feeds = proto.graph, {}
    graph.name = "segment"
    graph.node.extend(nodes)
    for tensor in tensors_within(graph):
        model.internalize(tensor)
    domains = {"", "ai.onnx", *(node.domain for node in nodes_within(graph))}
    proto.opset_import.extend(opset for opset in model.proto.opset_import if opset.domain in domains)
    for name, value in inputs.items():
        is_tensor = isinstance(value, np.ndarray)
        if is_tensor and (is_sub_byte(value.dtype) or (name in constants and value.nbytes < _EMBEDDED_BYTES)):
            graph.initializer.append(numpy_helper.from_array(value, name))
        else:
            graph.input.append(_declared(name, value))
            feeds[name] = to_adapter(value) if is_tensor else value
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    run = ort.load(proto.SerializeToString())
    types: dict[str, str] = run.types  # type: ignore[attr-defined]
    return [
        from_adapter(value, from_onnx_name(types[name][7:-1])) if types[name] in ort.RAW_TYPES else value
        for name, value in zip(outputs, run(feeds))
    ]
