"""ONNX Runtime through its Python API, on the CPU or any one other execution provider."""

import contextlib
import functools
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

from ._common import IN_FLOAT16, ON_ARM, ORT_IN_FLOAT16, MissingOp, matches
from ._ort_binding import RAW_TYPES, Device, run_bound
from ._ort_messages import CUDA_LIMITS, translated
from ._ort_passes import passes
from ._protobuf import fields, find, op_names

# Kernels that update a cache in place need past and present in one buffer: op -> (input slot -> output slot).
CACHE_SLOTS = {
    "Attention": {4: 1},
    "DecoderMaskedMultiHeadAttention": {5: 1, 6: 2},
    "DecoderMaskedSelfAttention": {4: 1},
    "GroupQueryAttention": {3: 1, 4: 2},
    "MultiHeadAttention": {6: 1, 7: 2},
    "PagedAttention": {3: 1, 4: 2},
    "QAttention": {8: 1},
    "SparseAttention": {3: 1, 4: 2},
    "SparsePagedAttention": {3: 1, 4: 2},
}
# These write into a part of an input. Only WebGPU has them, and it demands a buffer of its own.
REPLAY_SLOTS = {"ConvStateReplay": {2: 0}, "GatedDeltaNetStateReplay": {2: 0}}
LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
CPU = "CPUExecutionProvider"
Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]
# A model of one Identity node.
IDENTITY = bytes.fromhex(
    "08083a370a100a017812017922084964656e746974791201675a0f0a0178120a0a08080112040a02"
    "0801620f0a0179120a0a08080112040a02080142040a001011"
)

SETTINGS: dict[str, Any] = {
    "provider": CPU,
    "provider_options": {},
    "plugin": "",  # the module, or the library, of a provider that is a plugin
    "device": "",  # where a buffer that past and present share is placed, if not where the provider needs it
    "optimization": "none",
    "session_options": {},
    "threads": 1,  # 0 leaves them to the runtime
    "arenas": False,  # reused memory hides unwritten outputs
    "memory_reuse": True,  # whether values of one run may share a buffer
}
_executions: dict[tuple[str, frozenset[str]], str] = {}


class Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    integers: dict[str, int]


def version() -> str:
    if SETTINGS["plugin"] in sys.modules:
        from importlib import metadata  # slow to import

        with contextlib.suppress(metadata.PackageNotFoundError):
            return f"{ort.__version__} with plugin {metadata.version(SETTINGS['plugin'])}"
    return str(ort.__version__)


def configure(settings: dict[str, Any]) -> None:
    SETTINGS.update(settings)
    ort.set_default_logger_severity(4)
    if _survives_fork():
        _kernels()  # once, and not in each fork
    provider, plugin = SETTINGS["provider"], SETTINGS["plugin"]
    if plugin:
        library = plugin if Path(plugin).is_file() else importlib.import_module(plugin).get_library_path()
        ort.register_execution_provider_library(provider, library)
        if not _plugin_devices():
            raise RuntimeError(f"{provider} finds no device")
    elif provider not in ort.get_available_providers():
        raise RuntimeError(f"this build has no {provider}, only {', '.join(ort.get_available_providers())}")
    elif provider != CPU:
        _check_that_it_loads(provider)


def _check_that_it_loads(provider: str) -> None:
    """A build lists a provider even if its libraries are missing. Every model would then look unsupported."""
    providers = [(provider, _as_text(SETTINGS["provider_options"]))]
    try:
        loaded = ort.InferenceSession(IDENTITY, providers=providers, enable_fallback=False).get_providers()
    except Exception as error:
        raise RuntimeError(f"{provider} does not start: {_translated(error, [])}") from None
    if provider not in loaded:
        raise RuntimeError(f"{provider} is listed, but its libraries do not load")


def _trades() -> dict[str, list[str]]:
    """Arm processors and other providers have kernels in float16. Threads share out an LSTM's batch."""
    trades = ORT_IN_FLOAT16 if SETTINGS["provider"] == CPU and not ON_ARM else IN_FLOAT16
    if SETTINGS["threads"] != 1:
        trades = {**trades, "DynamicQuantizeLSTM": ["each thread quantizes its part of the batch"]}
    if _is_cuda() and _as_text(SETTINGS["provider_options"]).get("use_tf32", "1").lower() not in ("0", "false"):
        return {**trades, "*": [*trades["*"], "float32 products in TF32"]}
    options = _as_text(SETTINGS["session_options"])
    if options.get("mlas.enable_gemm_fastmath_arm64_bfloat16") == "1" and ON_ARM:
        return {**trades, "*": [*trades["*"], "bfloat16 storage"]}
    return trades


def _is_cuda() -> bool:
    return bool(SETTINGS["provider"].lower().startswith("cuda"))


def _survives_fork() -> bool:
    return bool(SETTINGS["provider"] == CPU)


def _optimiser() -> dict[str, Any]:
    if SETTINGS["optimization"] == "none" or SETTINGS["provider"] != CPU:
        return {}
    names = passes(lambda: _session(IDENTITY, log_level=1))
    return {
        "passes": names,
        "switch": "disabled_optimizers={}",
        "off": "with the optimiser off",
        "makes_contrib_ops": True,
    }


def _load_graph(model: bytes, observed: bool = False, **how: Any) -> Run:
    """Its `execution` names the nodes that an `observed` graph became."""
    if "file" in how:
        model = Path(how["file"]).read_bytes()
    if not observed or SETTINGS["provider"] != CPU:
        return _load(model, **how)
    with tempfile.TemporaryDirectory() as folder:
        run = _load(model, save_to=str(Path(folder, "model.onnx")))
        run.execution = ", ".join(op_names(find(Path(folder, "model.onnx").read_bytes(), 7)[0]))  # type: ignore[attr-defined]
    return run


def load(model: bytes) -> Run:
    return _load(model)


def _load(model: bytes, **how: Any) -> Run:
    nodes = _nodes(model)
    is_alone = [node.op for node in nodes[1:]] in ([], ["Shape", "Reshape"])  # but for a consumer of its output
    try:
        session = _session(model, **how)
    except Exception as error:
        raise _translated(error, nodes) from None
    ends = *session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs()
    types = {value.name: value.type for value in ends}
    names = [value.name for value in session.get_outputs()]
    shared = _shared_buffers(nodes[0], types) if nodes and is_alone else {}
    device = _device(nodes[0].op if nodes else "")
    sparse = [name for name, declared in types.items() if declared.startswith("sparse_")]
    plain = not shared and RAW_TYPES.keys().isdisjoint(types.values())

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            inputs = {name: _as_sparse(array) if name in sparse else array for name, array in inputs.items()}
            outputs = list(session.run(names, inputs)) if plain else run_bound(session, inputs, types, shared, device)
        except Exception as error:
            raise _translated(error, nodes) from None
        if unmade := [name for name, output in zip(names, outputs) if output is None]:
            raise RuntimeError(f"the kernel never makes the output `{unmade[0]}`")
        return outputs

    run.types = types  # type: ignore[attr-defined]
    if nodes and is_alone and not how and SETTINGS["provider"] == CPU:
        run.execution = _execution(model, nodes[0].op, frozenset(types.values()))  # type: ignore[attr-defined]
    return run


def _plugin_devices() -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == SETTINGS["provider"]][:1]


def _as_text(options: dict[str, Any]) -> dict[str, str]:
    return {key: str(int(value) if isinstance(value, bool) else value) for key, value in options.items()}


def _session(
    model: bytes,
    file: str = "",
    save_to: str = "",
    off: bool = False,
    without: Sequence[str] = (),
    whole: bool = False,
    log_level: int = 4,
) -> Any:
    options, level = ort.SessionOptions(), "none" if off else SETTINGS["optimization"]
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_" + LEVELS[level])
    options.intra_op_num_threads = SETTINGS["threads"]
    options.log_severity_level = log_level
    options.enable_cpu_mem_arena = SETTINGS["arenas"]
    options.enable_mem_pattern = SETTINGS["arenas"] and SETTINGS["memory_reuse"]
    options.enable_mem_reuse = SETTINGS["memory_reuse"]
    if save_to:
        options.optimized_model_filepath = save_to
    for key, value in _as_text(SETTINGS["session_options"]).items():
        options.add_session_config_entry(key, value)
    provider, provider_options = SETTINGS["provider"], _as_text(SETTINGS["provider_options"])
    if provider != CPU:  # or the CPU would pass in the provider's name
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if SETTINGS["plugin"]:
        options.add_provider_for_devices(_plugin_devices(), provider_options)
    providers = None if SETTINGS["plugin"] else [(provider, provider_options)]
    session = ort.InferenceSession(
        file or model, options, providers, enable_fallback=False, disabled_optimizers=[*without]
    )
    session.disable_fallback()
    return session


def _execution(model: bytes, op: str, types: frozenset[str]) -> str:
    """Whether the op's own kernel runs on these types, or one between Casts, or the op's expansion into others."""
    if op in _kernels() and types.isdisjoint(("tensor(float16)", "tensor(bfloat16)")):
        return "kernel"
    if (op, types) not in _executions:
        try:
            with tempfile.TemporaryDirectory() as folder:
                _session(model, save_to=str(Path(folder, "model.onnx")))
                ops = [node.op for node in _nodes(Path(folder, "model.onnx").read_bytes())]
        except Exception:
            return ""
        _executions[op, types] = (
            "expansion" if op not in ops else "cast" if "Cast" in ops and op != "Cast" else "kernel"
        )
    return _executions[op, types]


@functools.cache
def _kernels() -> frozenset[str]:
    """The ops with a CPU kernel; empty in a build that does not tell."""
    kernels: list[Any] = getattr(ort.capi._pybind_state, "get_all_opkernel_def", list)()
    return frozenset(kernel.op_name for kernel in kernels if kernel.provider == CPU)


def _shared_buffers(node: Node, fed_or_returned: dict[str, str]) -> dict[str, str]:
    """The outputs that must be the very buffer of an input."""
    if not (
        node.op in ("SparseAttention", "PagedAttention", "SparsePagedAttention", *REPLAY_SLOTS)
        or node.integers.get("past_present_share_buffer")
        or node.integers.get("sliding_window_cache")
        or (node.op == "MultiHeadAttention" and any(node.inputs[8:9]))  # past_sequence_length
    ):
        return {}
    inputs, outputs = dict(enumerate(node.inputs)), dict(enumerate(node.outputs))
    slots = (CACHE_SLOTS | REPLAY_SLOTS).get(node.op, {}).items()
    shared = {outputs[present]: inputs[past] for past, present in slots if inputs.get(past) and outputs.get(present)}
    if not all(name in fed_or_returned for pair in shared.items() for name in pair):
        raise NotImplementedError("a cache that is updated in place cannot be an initializer")
    return shared


def _device(op: str) -> Device:
    """A provider copies an input from the host into a buffer that is not the output's."""
    if _is_cuda():
        return Device(SETTINGS["device"] or "cuda", int(SETTINGS["provider_options"].get("device_id", 0)))
    needs_webgpu = op in REPLAY_SLOTS and SETTINGS["provider"] == "WebGpuExecutionProvider"
    return Device(SETTINGS["device"] or ("webgpu" if needs_webgpu else "cpu"))


def _as_sparse(array: np.ndarray) -> Any:
    shape, indices = np.array(array.shape, np.int64), np.ascontiguousarray(np.argwhere(array), np.int64)
    tensor = ort.SparseTensor.sparse_coo_from_numpy(shape, array[array != 0], indices, ort.OrtDevice.make("cpu", 0))
    value = ort.OrtValue.ort_value_from_sparse_tensor(tensor)
    value.owner = tensor  # it does not copy the arrays
    return value


def _translated(error: Exception, nodes: list[Node]) -> Exception:
    no_kernel = type(error).__name__ in ("NotImplemented", "NotImplementedError")
    on_cpu = SETTINGS["provider"] == CPU
    for node in nodes if no_kernel and on_cpu and _kernels() else ():
        if node.op not in _kernels() and re.search(rf"(implementation|kernel) for (\S+\.)?{node.op}\(", str(error)):
            return MissingOp(f"no CPU kernel for {node.op}")
    is_limit = _is_cuda() and matches(CUDA_LIMITS, str(error))
    return translated(str(error), is_refusal=no_kernel or is_limit, on_cpu=on_cpu)


def _nodes(model: bytes) -> list[Node]:
    nodes = []
    for node in map(fields, find(model, 7, 1)):
        op, inputs, outputs = ([str(text, "utf-8") for text in node[number]] for number in (4, 1, 2))
        attributes = map(fields, node[5] if op[0] in CACHE_SLOTS else [])  # slow, and no other op's matter
        integers = {str(each[1][0], "utf-8"): each[3][0] for each in attributes if each[3]}
        nodes.append(Node(op[0], inputs, outputs, integers))
    return nodes
