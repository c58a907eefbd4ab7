"""What a model needs that a reduced build's config lacks."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias

import onnx
from onnx import helper

from conformance.audit.model_file import ModelFile, is_contrib, open_model, optimized, subgraphs
from conformance.ops_config import GLOBAL_TYPES, OpsConfig, TypeLimits, cpp_name
from generators.dtypes import DType, from_onnx_name
from generators.errors import InputError
from generators.schema import schemas

Kernel: TypeAlias = tuple[str, int, str]  # domain, the opset in which the op last changed, op
Slots: TypeAlias = list[tuple[str, list[DType]]]  # each one's type parameter, and the dtypes that it allows


def _one_dtype(types: Collection[str]) -> list[DType]:
    return [from_onnx_name(name[7:-1]) for name in types if len(types) == 1 and name.startswith("tensor(")]


@cache
def _schema(domain: str, opset: int, op: str) -> tuple[int, Slots, Slots]:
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
        return 1, *_schema(domain, onnx.defs.onnx_opset_version(), op)[1:]
    return opset, [], []


def _uses(
    graph: onnx.GraphProto, opsets: dict[str, int], outer: dict[str, DType]
) -> Iterator[tuple[Kernel, TypeLimits]]:
    """Each node's kernel and types. ONNX's own inference stops at a contrib node, so types are carried along here."""
    declared = [
        (info.name, info.type.tensor_type.elem_type) for info in (*graph.input, *graph.value_info, *graph.output)
    ]
    declared += [(tensor.name, tensor.data_type) for tensor in graph.initializer]
    dtypes = outer | {name: helper.tensor_dtype_to_np_dtype(number) for name, number in declared if number}
    for node in graph.node:
        domain = "" if node.domain == "ai.onnx" else node.domain
        version, inputs, outputs = _schema(domain, opsets.get(domain, 1), node.op_type)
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
            yield from _uses(subgraph, opsets, dtypes)
        if node.op_type != "Constant":  # it becomes an initializer
            sides = (("inputs", node.input), ("outputs", node.output))
            named = (((side, n), name) for side, names in sides for n, name in enumerate(names) if name)
            types = {slot: {cpp_name(dtypes[name])} for slot, name in named if name in dtypes}
            yield (domain, version, node.op_type), types


def _needs(model: ModelFile) -> Iterator[tuple[Kernel, TypeLimits]]:
    opsets = {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.proto.opset_import}
    return _uses(model.proto.graph, opsets, {})


def _entry(op: str, limits: TypeLimits) -> str:
    document: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for (side, position), names in sorted(limits.items()):
        document[side][str(position)] = sorted(names)
    return op + (json.dumps(document) if document else "")


def lines_to_add(config: OpsConfig, paths: Sequence[Path], warn: Callable[[str], None]) -> list[str]:
    """Lines of the config's own grammar, under comments that say when they are needed."""
    listed = defaultdict(list)
    for entry in config.entries:
        listed[entry.domain, _schema(entry.domain, entry.opset, entry.op)[0], entry.op].append(entry)
    needs: dict[Kernel, TypeLimits] = defaultdict(lambda: defaultdict(set))
    stages: dict[Kernel, str] = {}

    def is_lacking(kernel: Kernel, types: TypeLimits) -> bool:
        limits = config.type_limits(listed.get(kernel, []))
        is_absent = kernel not in listed and not config.has_every_op
        return is_absent or any(not types.get(slot, set()) <= names for slot, names in limits.items())

    for path in paths:
        uses = [("as it is", list(_needs(open_model(path))))]
        try:
            with tempfile.TemporaryDirectory() as scratch:
                uses.append(("after ONNX Runtime's fusions", list(_needs(optimized(path, Path(scratch))))))
        except InputError as error:
            warn(f"what is needed after fusion is unknown: {error}")
        if len(uses) > 1 and (converted := f"{path.stem}.ort") in config.made_from:
            # The converter has optimised that file, so the build never meets the ops that are fused or folded away.
            kept = {kernel for kernel, types in uses[1][1] if is_lacking(kernel, types)}
            gone = {kernel[2] for kernel, types in uses.pop(0)[1] if is_lacking(kernel, types) and kernel not in kept}
            if ops := ", ".join(sorted(gone)):
                warn(f"the config is for {converted}; {path.name} without optimisation would also need {ops}")
        for stage, kernels in uses:
            for kernel, types in kernels:
                if is_lacking(kernel, types):
                    stages.setdefault(kernel, stage)
                for slot, names in types.items():
                    needs[kernel][slot] |= names

    lines = []
    for stage in sorted(set(stages.values()), reverse=True):
        entries = defaultdict(list)
        for kernel in sorted(kernel for kernel in stages if stages[kernel] == stage):
            # An op's last entry sets its types, so those that the file has are repeated.
            limits = {
                slot: names | needs[kernel][slot] for slot, names in config.type_limits(listed.get(kernel, [])).items()
            }
            entries[f"{kernel[0] or 'ai.onnx'};{kernel[1]}"].append(_entry(kernel[2], limits))
        lines += [f"# for the model {stage}", *(f"{head};{','.join(ops)}" for head, ops in entries.items())]
    used = {name for types in needs.values() for names in types.values() for name in names}
    if config.global_types is not None and not used <= config.global_types:
        allowed = ",".join(sorted(used | config.global_types))
        lines += [f"# in place of the file's {GLOBAL_TYPES}", f"{GLOBAL_TYPES};{allowed}"]
    return lines
