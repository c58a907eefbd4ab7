"""Finds the ops and types that a model needs and that the config of a reduced ONNX Runtime build lacks."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from conformance.model_file import ModelFile, open_model, optimized
from conformance.model_types import Kernel, kernel_schema, typed_nodes
from conformance.ops_config import GLOBAL_TYPES, OpsConfig, TypeLimits, cpp_name
from conformance.scratch import scratch_folder
from generators.errors import InputError


def _needs(model: ModelFile) -> Iterator[tuple[Kernel, TypeLimits]]:
    for node, kernel, dtypes in typed_nodes(model.proto):
        if node.op_type != "Constant":  # it becomes an initializer
            sides = (("inputs", node.input), ("outputs", node.output))
            named = (((side, n), name) for side, names in sides for n, name in enumerate(names) if name)
            yield kernel, {slot: {cpp_name(dtypes[name])} for slot, name in named if name in dtypes}


def _entry(op: str, limits: TypeLimits) -> str:
    document: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for (side, position), names in sorted(limits.items()):
        document[side][str(position)] = sorted(names)
    return op + (json.dumps(document) if document else "")


def lines_to_add(config: OpsConfig, paths: Sequence[Path], warn: Callable[[str], None]) -> list[str]:
    """The lines that the config lacks for these models, under comments that say when each is needed."""
    listed = defaultdict(list)
    for entry in config.entries:
        listed[entry.domain, kernel_schema(entry.domain, entry.opset, entry.op)[0], entry.op].append(entry)
    needs: dict[Kernel, TypeLimits] = defaultdict(lambda: defaultdict(set))
    stages: dict[Kernel, str] = {}

    def is_lacking(kernel: Kernel, types: TypeLimits) -> bool:
        limits = config.type_limits(listed.get(kernel, []))
        is_absent = kernel not in listed and not config.has_every_op
        return is_absent or any(not types.get(slot, set()) <= names for slot, names in limits.items())

    for path in paths:
        uses = [("as it is", list(_needs(open_model(path))))]
        try:
            with scratch_folder() as scratch:
                uses.append(("after ONNX Runtime's fusions", list(_needs(optimized(path, scratch)))))
        except InputError as error:
            warn(f"the ops that the model needs after ONNX Runtime's fusions could not be checked: {error}")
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
            # An op's last entry sets its types, so the new entry repeats the types that the file already has.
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
