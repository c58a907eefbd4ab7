"""Tries settings that may mend a model on a backend, and gives those that did as lines to paste.

A line assumes the usual names: `options` is ONNX Runtime's SessionOptions, `providers` its list of providers, `config`
the properties for OpenVINO's `compile_model`, and `model` the result of `onnx.load`.

Remedies are tried one at a time, the least drastic first, except those that cannot change anything for this backend and
model. If none helps alone, they are tried together, and those that the combination does not need are dropped. Runtimes
other than ONNX Runtime and OpenVINO, and users' own adapters, get only the edit of the model's `accuracy_level`.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

from backends.adapters._protobuf import find
from backends.process import Backend
from backends.secrets import without_secrets
from conformance.model_file import ModelFile, nodes_within, tensors_within
from generators.errors import InputError
from reports.records import Remedy

# Remedies by topic. Within a topic, the first that helps is enough. The first five only make arithmetic more exact.
_PRECISION, _ACTIVATIONS, _FUSED_WEIGHTS, _SATURATION, _ACCURACY_LEVEL = _EXACTNESS = (
    "precision",
    "activations",
    "fused weights",
    "saturation",
    "accuracy level",
)
_MEMORY, _OPTIMISER, _THREADS = "memory", "optimiser", "threads"

_ORT_LEVELS = {"all": "ENABLE_ALL", "extended": "ENABLE_EXTENDED", "basic": "ENABLE_BASIC", "none": "DISABLE_ALL"}
_OPENVINO_PASSES = {"LowPrecision": {"LP_TRANSFORMS_MODE": "NO"}, "Snippets": {"SNIPPETS_MODE": "DISABLE"}}
_NARROW_INTEGERS = ("INT8", "UINT8", "INT4", "UINT4", "INT2", "UINT2")
_FLOAT32_LEVEL = 1  # of MatMulNBits. The levels above it permit float16, bfloat16 and int8 activations.
_FUNCTIONS_FIELD = 25  # of ModelProto
_SET_LEVEL = '[setattr(a, "i", 1) for n in model.graph.node for a in n.attribute if a.name == "accuracy_level"]'
_SET_NESTED_LEVEL = (
    "within = lambda g: [b for n in g.node for a in n.attribute for b in (a, *within(a.g))]; "
    '[setattr(a, "i", 1) for g in (model.graph, *model.functions) for a in within(g) if a.name == "accuracy_level"]'
)


@dataclass(frozen=True)
class _Change:
    topic: str
    comment: str
    code: str = ""  # OpenVINO's properties need none, since they are written as one dictionary
    settings: dict[str, Any] = field(default_factory=dict)  # for the adapter; tables are merged with the backend's own
    edits_model: bool = False


def remedies(
    backend: Backend,
    path: Path,
    model: ModelFile,
    passes: Sequence[str],
    error_on: Callable[[Backend, Path], float | None],
) -> list[Remedy]:
    """The remedies that help, the least drastic first.

    `path` is the user's file, `model` a stored copy of it, and `passes` the optimiser's passes that were blamed.
    `error_on` runs a file on a backend, and returns the error that is left, or None if that is no better.
    """

    def attempt(changes: Sequence[_Change]) -> Remedy | None:
        error = _error_with(changes, backend, path, model, error_on)
        return None if error is None else Remedy(_line(changes), float(error))

    candidates = list(_candidates(backend, path, model, passes))
    helped: dict[str, Remedy] = {}
    for change in candidates:
        if change.topic not in helped and (remedy := attempt([change])):
            helped[change.topic] = remedy
    if helped:
        return list(helped.values())

    strongest = list({change.topic: change for change in candidates}.values())
    exact = [change for change in strongest if change.topic in _EXACTNESS]
    for changes in [exact] if exact == strongest else [exact, strongest]:
        if len(changes) > 1 and (remedy := attempt(changes)):
            return [_minimised(changes, remedy, attempt)]
    return []


def _minimised(changes: list[_Change], remedy: Remedy, attempt: Callable[[Sequence[_Change]], Remedy | None]) -> Remedy:
    """The remedy without the changes that it does not need, which are dropped from the most drastic down.

    At least two changes stay, since none has helped alone.
    """
    for dropped in reversed(changes):
        fewer = [change for change in changes if change is not dropped]
        if len(fewer) > 1 and (smaller := attempt(fewer)):
            changes, remedy = fewer, smaller
    return remedy


def _error_with(
    changes: Sequence[_Change],
    backend: Backend,
    path: Path,
    model: ModelFile,
    error_on: Callable[[Backend, Path], float | None],
) -> float | None:
    spec = replace(backend.spec, settings=_merged(backend.spec.settings, changes))
    if any(change.topic == _PRECISION for change in changes):
        spec = replace(spec, precision=None)
    edited = model.path.with_name("accuracy-level.onnx")
    try:
        with Backend(spec, backend.timeout) as changed:
            try:
                opens_files = changed.opens_files
                if any(change.edits_model for change in changes):
                    edited.write_bytes(_with_float32_activations(model, opens_files).SerializeToString())
                    path = edited
            except InputError:  # The device refuses the setting, or the model is too large to be passed as bytes.
                return None
            return error_on(changed, path)
    finally:
        edited.unlink(missing_ok=True)


def _merged(settings: dict[str, Any], changes: Sequence[_Change]) -> dict[str, Any]:
    merged = dict(settings)
    for change in changes:
        for key, value in change.settings.items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return merged


def _line(changes: Sequence[_Change]) -> str:
    statements = [change.code for change in changes if change.code]
    if properties := _merged({}, changes).get("properties"):
        statements.insert(0, f"config = {json.dumps(properties)}")
    return f"{'; '.join(statements)}  # {', '.join(change.comment for change in changes)}"


def _candidates(backend: Backend, path: Path, model: ModelFile, passes: Sequence[str]) -> Iterator[_Change]:
    """The changes that can have an effect on this backend and model, the least drastic first."""
    graph = model.proto.graph
    ops = {node.op_type for node in nodes_within(graph)}
    weights = {TensorProto.DataType.Name(one.data_type) for one in tensors_within(graph) if len(one.dims) > 1}
    adapter = backend.spec.adapter.name if backend.spec.is_built_in else ""
    if adapter == "ort.py":
        yield from _exact_ort(backend, ops, weights)
    if adapter == "openvino.py":
        yield from _exact_openvino(backend, ops, weights)
    if levels := _lossy_levels(graph):
        top_level = [one for node in graph.node for one in node.attribute if one.name == "accuracy_level"]
        is_nested = sum(one.i > _FLOAT32_LEVEL for one in top_level) < len(levels)
        has_functions = bool(find(path.read_bytes(), _FUNCTIONS_FIELD))  # the stored copy has them inlined
        code = _SET_NESTED_LEVEL if is_nested or has_functions else _SET_LEVEL
        yield _Change(_ACCURACY_LEVEL, "accuracy_level 1 (float32) on MatMulNBits", code, edits_model=True)
    if adapter == "ort.py":
        yield from _cautious_ort(backend, ops, passes)
    if adapter == "openvino.py":
        yield from _cautious_openvino(backend, ops, passes)


def _lossy_levels(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    attributes = (one for node in nodes_within(graph) for one in node.attribute)
    return [one for one in attributes if one.name == "accuracy_level" and one.i > _FLOAT32_LEVEL]


def _with_float32_activations(model: ModelFile, keeps_external_data: bool) -> onnx.ModelProto:
    if keeps_external_data:
        edited = onnx.ModelProto()
        edited.CopyFrom(model.proto)
    else:
        edited = model.self_contained(model.proto)
    for attribute in _lossy_levels(edited.graph):
        attribute.i = _FLOAT32_LEVEL
    return edited


def _config_entry(topic: str, comment: str, key: str, value: str) -> _Change:
    code = f"options.add_session_config_entry({json.dumps(key)}, {json.dumps(value)})"
    return _Change(topic, comment, code, {"session_options": {key: value}})


def _ort_level(level: str) -> _Change:
    code = f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_{_ORT_LEVELS[level]}"
    comment = "no graph optimisation" if level == "none" else f"{level} graph optimisations only"
    return _Change(_OPTIMISER, comment, code, {"optimization": level})


def _exact_ort(backend: Backend, ops: set[str], weights: set[str]) -> Iterator[_Change]:
    settings, trades = backend.spec.settings, backend.trades.get("*", ())
    turned_on = {key for key, value in settings.get("session_options", {}).items() if value in (1, "1")}
    fuses = settings.get("optimization") in ("extended", "all")
    if "float32 products in TF32" in trades:
        options = without_secrets(settings.get("provider_options", {})) | {"use_tf32": 0}
        code = f"providers = {[(settings['provider'] or 'CUDAExecutionProvider', options)]}"
        yield _Change(_PRECISION, "float32 in place of TF32", code, {"provider_options": {"use_tf32": 0}})
    if "bfloat16 storage" in trades:
        yield _config_entry(_PRECISION, "float32 inference", "mlas.enable_gemm_fastmath_arm64_bfloat16", "0")
    if "mlas.use_lut_gemm" in turned_on and "MatMulNBits" in ops:
        yield _config_entry(_ACTIVATIONS, "no lookup-table kernels", "mlas.use_lut_gemm", "0")
    # The optimiser fuses DequantizeLinear and a product into a MatMulNBits, by default with int8 activations.
    if fuses and "DequantizeLinear" in ops and ops & {"MatMul", "Gemm"} and weights.intersection(_NARROW_INTEGERS):
        comment = "no dynamic quantization of activations"
        yield _config_entry(_FUSED_WEIGHTS, comment, "session.qdq_matmulnbits_accuracy_level", "1")
    # Without VNNI, x86 adds pairs of uint8 by int8 products in int16. An extended pass makes the weights uint8.
    saturates = "sse4_1" in backend.features and not backend.features & {"avx_vnni", "avx512_vnni"}
    is_on_cpu = settings.get("provider", "CPUExecutionProvider") == "CPUExecutionProvider"
    is_mended = fuses and "session.x64quantprecision" in turned_on
    if saturates and is_on_cpu and "INT8" in weights and not is_mended:
        change = _config_entry(_SATURATION, "no saturation in uint8 by int8 products", "session.x64quantprecision", "1")
        if not fuses:
            level = _ort_level("extended")
            change = replace(change, code=f"{change.code}; {level.code}", settings=change.settings | level.settings)
        yield change


def _cautious_ort(backend: Backend, ops: set[str], passes: Sequence[str]) -> Iterator[_Change]:
    settings, key = backend.spec.settings, "optimization.disable_specified_optimizers"
    levels = list(_ORT_LEVELS)
    lower_levels = levels[levels.index(settings.get("optimization", "none")) + 1 :]
    if passes and lower_levels:
        already_off = settings.get("session_options", {}).get(key)
        names = [already_off, *passes] if already_off else passes
        yield _config_entry(_OPTIMISER, f"without {' and '.join(passes)}", key, ";".join(names))
    code = "options.enable_mem_reuse = options.enable_mem_pattern = False"
    yield _Change(_MEMORY, "no memory reuse", code, {"memory_reuse": False})
    # Above the extended level, the optimiser mainly changes the layout of convolutions and pools.
    has_layouts = any("Conv" in op or "Pool" in op for op in ops)
    for level in lower_levels:
        if level != "extended" or has_layouts:
            yield _ort_level(level)
    if settings.get("threads", 1) != 1:
        yield _Change(_THREADS, "one thread", "options.intra_op_num_threads = 1", {"threads": 1})


def _properties(topic: str, comment: str, properties: dict[str, str]) -> _Change:
    return _Change(topic, comment, settings={"properties": properties})


def _exact_openvino(backend: Backend, ops: set[str], weights: set[str]) -> Iterator[_Change]:
    trades = backend.trades.get("*", ())
    if "bfloat16 storage" in trades or "float16 in place of float32" in trades:
        yield _properties(_PRECISION, "float32 inference", {"INFERENCE_PRECISION_HINT": "f32"})
    properties = {}
    # It quantizes activations only for a product with compressed weights.
    if "activations quantized to 8 bits in groups" in trades and weights.intersection(_NARROW_INTEGERS):
        properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
    if "a cache of 8 bits" in trades and any("Attention" in op for op in ops):
        properties["KV_CACHE_PRECISION"] = "f32"
    if properties:
        yield _properties(_ACTIVATIONS, "no dynamic quantization", properties)


def _cautious_openvino(backend: Backend, ops: set[str], passes: Sequence[str]) -> Iterator[_Change]:
    switchable = backend.optimiser.passes if backend.optimiser else []  # only the CPU plugin has any
    if blamed := [name for name in passes if name in switchable]:
        properties = {key: value for name in blamed for key, value in _OPENVINO_PASSES[name].items()}
        yield _properties(_OPTIMISER, f"without {' and '.join(blamed)}", properties)
    else:
        is_quantized = any(op.startswith("Q") or "Quantize" in op for op in ops)
        for name in switchable:
            if name != "LowPrecision" or is_quantized:
                yield _properties(name, f"without {name}", _OPENVINO_PASSES[name])
    settings = backend.spec.settings
    threads = settings.get("properties", {}).get("INFERENCE_NUM_THREADS", 0 if settings.get("defaults") else 1)
    if switchable and str(threads) != "1":
        # With a stream of one thread, the CPU plugin would lose the errors of a run.
        yield _properties(_THREADS, "one thread", {"INFERENCE_NUM_THREADS": "1", "NUM_STREAMS": "0"})
