"""The types and ranks of a model's tensors, as far as they can be told without running it."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import TypeAlias

import onnx
from onnx import helper

from conformance.model_file import is_contrib, nodes_within, subgraphs, tensors_within
from generators.dtypes import DType, from_onnx_name
from generators.schema import schemas

Kernel: TypeAlias = tuple[str, int, str]  # domain, the opset in which the op last changed, op
TypedNode: TypeAlias = tuple[onnx.NodeProto, Kernel, dict[str, DType]]  # with the dtypes of the tensors in its scope
Slots: TypeAlias = list[tuple[str, list[DType]]]  # by input or output: its type parameter and allowed dtypes


def _one_dtype(types: Collection[str]) -> list[DType]:
    return [from_onnx_name(name[7:-1]) for name in types if len(types) == 1 and name.startswith("tensor(")]


@cache
def kernel_schema(domain: str, opset: int, op: str) -> tuple[int, Slots, Slots]:
    """An op's version in an opset, and its inputs and outputs."""
    if onnx.defs.has(op, opset, domain):
        standard = onnx.defs.get_schema(op, opset, domain)
        sides = standard.inputs, standard.outputs
        inputs, outputs = ([(s.type_str, _one_dtype(s.types)) for s in side] for side in sides)
        return standard.since_version, inputs, outputs
    if (ours := schemas().get(op)) and ours.domain == domain and opset >= ours.version:
        inputs, outputs = ([(s.type, list(s.dtypes)) for s in slots] for slots in (ours.inputs, ours.outputs))
        return ours.version, inputs, outputs
    if not domain and onnx.defs.has(op):  # ORT had it before the standard did, as with LayerNormalization
        return 1, *kernel_schema(domain, onnx.defs.onnx_opset_version(), op)[1:]
    return opset, [], []


def _typed(graph: onnx.GraphProto, opsets: dict[str, int], outer: dict[str, DType]) -> Iterator[TypedNode]:
    declared = [
        (info.name, info.type.tensor_type.elem_type) for info in (*graph.input, *graph.value_info, *graph.output)
    ]
    declared += [(tensor.name, tensor.data_type) for tensor in graph.initializer]
    dtypes = outer | {name: helper.tensor_dtype_to_np_dtype(number) for name, number in declared if number}
    for node in graph.node:
        domain = "" if node.domain == "ai.onnx" else node.domain
        version, inputs, outputs = kernel_schema(domain, opsets.get(domain, 1), node.op_type)
        bound = {slot[0]: dtypes[name] for slot, name in zip(inputs, node.input) if name in dtypes}
        stated = [
            one.t.data_type or one.i for one in node.attribute if one.name in ("to", "dtype") or one.HasField("t")
        ]
        for position, name in enumerate(node.output if outputs else ()):
            parameter, allowed = outputs[min(position, len(outputs) - 1)]
            if parameter in bound or len(allowed) == 1:
                dtypes.setdefault(name, bound.get(parameter, next(iter(allowed), DType(float))))
            elif any(stated) and not is_contrib(node):
                dtypes.setdefault(name, helper.tensor_dtype_to_np_dtype(max(stated)))
        for subgraph in subgraphs(node):
            yield from _typed(subgraph, opsets, dtypes)
        yield node, (domain, version, node.op_type), dtypes


def typed_nodes(model: onnx.ModelProto) -> Iterator[TypedNode]:
    """Each node with its kernel and the dtypes of the tensors in its scope.

    ONNX's own inference stops at a contrib node, so types are carried along here.
    """
    opsets = {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import}
    return _typed(model.graph, opsets, {})


def declared_ranks(graph: onnx.GraphProto) -> dict[str, int]:
    graphs = [graph, *(inner for node in nodes_within(graph) for inner in subgraphs(node))]
    infos = (info for one in graphs for info in (*one.value_info, *one.input, *one.output))
    ranks = {
        info.name: len(info.type.tensor_type.shape.dim) for info in infos if info.type.tensor_type.HasField("shape")
    }
    return ranks | {tensor.name: len(tensor.dims) for tensor in tensors_within(graph)}
