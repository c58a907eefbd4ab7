"""ONNX Runtime through its Python API, on the CPU or any one other execution provider.

In the suite's cases no provider may fall back to the CPU, or the CPU's kernels would pass in its name. A node that the
provider does not take is unsupported. A user's whole model may fall back, since ONNX Runtime leaves shape arithmetic to
the CPU even where a provider has all other nodes. It is unsupported only if the provider takes no node.

Some ops expect a cache's past and present in one buffer. The two are bound wherever the past is an input of the model
and the present an output, also through local functions, but not inside an If or a Loop. Any other cache is left to ONNX
Runtime. On the CPU, DecoderMaskedMultiHeadAttention then copies it, and SparseAttention ends in an error.
"""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

from ._common import IDENTITY, IN_FLOAT16, ON_ARM, ORT_IN_FLOAT16, ORT_IN_FLOAT16_ON_ARM, MissingOp, matches
from ._ort_binding import RAW_TYPES, Device, run_bound
from ._ort_caches import REPLAY_SLOTS, Node, nodes_of, shared_buffers
from ._ort_log import CPU, TAKES_NO_NODE, placements, with_log
from ._ort_messages import CUDA_LIMITS, compile_patterns, translated
from ._ort_openvino import OPENVINO, WRONG_UNDER_QEMU, error_of_openvino, in_float32, openvino_trades
from ._ort_passes import passes
from ._ort_plugin import register
from ._protobuf import find, op_names

LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]

SETTINGS: dict[str, Any] = {
    "provider": CPU,
    "provider_options": {},
    "plugin": "",  # the module, or the library, of a provider that is a plugin
    "plugin_device": "",  # which of its devices, such as "gpu" or "gpu.1"
    "plugin_defaults": False,  # whether a plugin keeps the trades of accuracy for speed that are on by default
    "device": "",  # where a buffer that past and present share is placed, if not where the provider needs it
    "optimization": "none",
    "session_options": {},
    "threads": 1,  # 0 leaves them to the runtime
    "arenas": False,  # reused memory hides unwritten outputs
    "memory_reuse": True,  # whether values of one run may share a buffer
    "custom_ops": [],  # libraries
}
_libraries: list[Any] = []  # options that hold the libraries of custom ops, which are unloaded with their last holder
_plugin: dict[str, Any] = {}  # its "device" and "version", once it is registered
_emulated = ""  # the processor that QEMU plays, which the worker tells
_executions: dict[tuple[str, frozenset[str]], str] = {}


def version() -> str:
    if not _plugin:
        return str(ort.__version__)
    plugin = f"plugin {_plugin['version']}" if _plugin["version"] else "a plugin that states no version"
    return f"{ort.__version__} with {plugin}"


def configure(settings: dict[str, Any]) -> None:
    SETTINGS.update(settings)
    ort.set_default_logger_severity(4)
    if SETTINGS["provider"] == CPU and _survives_fork():
        # Once, and not in each fork.
        _kernels()
        compile_patterns()
        tempfile.gettempdir()
    for library in SETTINGS["custom_ops"]:
        _load_library(library)
    provider = SETTINGS["provider"]
    if (provider != CPU or SETTINGS["plugin"]) and _is_built_for_cuda() and hasattr(ort, "preload_dlls"):
        # This loads CUDA and cuDNN from NVIDIA's wheels, which are not on the loader's path, or else the system's.
        # A plugin beside the CPU's wheel has to find its own libraries.
        ort.preload_dlls()
    if SETTINGS["plugin"]:
        _register_plugin()
        _check_that_the_plugin_starts()
    elif provider not in ort.get_available_providers():
        raise RuntimeError(f"this build has no {provider}, only {', '.join(ort.get_available_providers())}")
    elif provider != CPU:
        _check_that_it_loads(provider)


def _is_built_for_cuda() -> bool:
    return bool(getattr(ort, "cuda_version", "")) or "CUDAExecutionProvider" in ort.get_available_providers()


def _register_plugin() -> None:
    named = "" if SETTINGS["provider"] == CPU else SETTINGS["provider"]
    choice, plugin_version = register(SETTINGS["plugin"], named, SETTINGS["plugin_device"])
    _plugin.update(device=choice.ep_device, version=plugin_version)
    SETTINGS["provider"] = choice.provider
    if SETTINGS["plugin_defaults"]:
        return
    options = SETTINGS["provider_options"]
    if _is_cuda():
        SETTINGS["provider_options"] = {"use_tf32": 0} | options
    elif _is_openvino_plugin():
        SETTINGS["provider_options"] = in_float32(options, choice.ep_device.ep_metadata, SETTINGS["threads"])


def _check_that_the_plugin_starts() -> None:
    """Bad options or a missing driver would fail every model. This also loads its libraries once for all forks."""
    try:
        _session(IDENTITY, may_fall_back=True)
    except Exception as error:
        raise RuntimeError(f"{SETTINGS['provider']} does not start: {_translated(error, [])}") from None


def _load_library(library: str) -> None:
    _libraries.append(ort.SessionOptions())
    try:
        _libraries[-1].register_custom_ops_library(library)
    except Exception as error:
        cause = str(_translated(error, [])).replace(library, Path(library).name)
        raise RuntimeError(f"custom_ops: ONNX Runtime cannot load {Path(library).name}: {cause}") from None


def _check_that_it_loads(provider: str) -> None:
    """A build lists a provider even if its libraries are missing. Every model would then look unsupported."""
    providers = [(provider, _as_text(SETTINGS["provider_options"]))]
    try:
        loaded = ort.InferenceSession(IDENTITY, providers=providers, enable_fallback=False).get_providers()
    except Exception as error:
        raise RuntimeError(f"{provider} does not start: {_translated(error, [])}") from None
    if provider not in loaded:
        cure = "; the package onnxruntime-gpu[cuda,cudnn] brings CUDA's, but not its driver" if _is_cuda() else ""
        raise RuntimeError(f"{provider} is listed, but its libraries do not load{cure}")


def _trades() -> dict[str, list[str]]:
    """By op or glob, the envelopes by which these settings trade accuracy for speed by design.

    Other providers than the CPU's, and Arm processors, have kernels that compute in float16. Several threads share out
    an LSTM's batch, and each quantizes its own part. CUDA multiplies in TF32 unless `use_tf32` is 0.
    """
    if _is_openvino_plugin():
        return openvino_trades(SETTINGS["provider_options"], _plugin["device"].ep_metadata)
    trades = IN_FLOAT16
    if SETTINGS["provider"] == CPU:
        trades = ORT_IN_FLOAT16_ON_ARM if _has_arms_float16_kernels() else ORT_IN_FLOAT16
    if SETTINGS["threads"] != 1:
        trades = {**trades, "DynamicQuantizeLSTM": ["each thread quantizes its part of the batch"]}
    if _is_cuda() and _as_text(SETTINGS["provider_options"]).get("use_tf32", "1").lower() not in ("0", "false"):
        return {**trades, "*": [*trades["*"], "float32 products in TF32"]}
    options = _as_text(SETTINGS["session_options"])
    if options.get("mlas.enable_gemm_fastmath_arm64_bfloat16") == "1" and ON_ARM:
        return {**trades, "*": [*trades["*"], "bfloat16 storage"]}
    return trades


def _has_arms_float16_kernels() -> bool:
    """It registers that of Conv only where both the build and the processor have them."""
    return ON_ARM and (not _kernels() or "tensor(float16)" in _kernels().get("Conv", ()))


def _is_cuda() -> bool:
    return bool(SETTINGS["provider"].lower().startswith("cuda"))


def _is_openvino_plugin() -> bool:
    return bool(_plugin) and SETTINGS["provider"].partition(".")[0] == OPENVINO


def _survives_fork() -> bool:
    """A user's library may hold a device."""
    if SETTINGS["plugin"]:
        is_on_cpu = _is_openvino_plugin() and _plugin["device"].ep_metadata.get("ov_device") == "CPU"
    else:
        is_on_cpu = SETTINGS["provider"] == CPU
    return is_on_cpu and not SETTINGS["custom_ops"]


def _warm_up() -> None:
    _session(IDENTITY, may_fall_back=True).run(None, {"x": np.ones(1, np.float32)})


def _optimiser() -> dict[str, Any]:
    if SETTINGS["optimization"] == "none" or SETTINGS["provider"] != CPU:
        return {}
    _, log = with_log(lambda: _session(IDENTITY, log_level=1))
    return {
        "passes": passes(log),
        "switch": "disabled_optimizers={}",
        "off": "with the optimiser off",
        "makes_contrib_ops": True,
    }


def _load_graph(model: bytes, observed: bool = False, **how: Any) -> Run:
    """Its `execution` names the nodes that an `observed` graph became, and `on_cpu` those that a provider left."""
    if not observed or SETTINGS["provider"] != CPU:
        return _load(model, **how)
    with tempfile.TemporaryDirectory() as folder:
        run = _load(model, save_to=str(Path(folder, "model.onnx")), **how)
        run.execution = ", ".join(op_names(find(Path(folder, "model.onnx").read_bytes(), 7)[0]))  # type: ignore[attr-defined]
    return run


def load(model: bytes) -> Run:
    return _load(model)


def _load(model: bytes, whole: bool = False, **how: Any) -> Run:
    nodes = nodes_of(Path(how["file"]).read_bytes() if "file" in how else model)
    if _emulated and _is_openvino_plugin() and any(node.op in WRONG_UNDER_QEMU for node in nodes):
        raise NotImplementedError("QEMU can compute this op's kernel wrongly, so it needs a real Intel processor")
    # A case of one op. Its output may go through a Shape and a Reshape.
    is_alone = bool(nodes) and not whole and [node.op for node in nodes[1:]] in ([], ["Shape", "Reshape"])
    try:
        if whole and SETTINGS["provider"] != CPU:
            session, on_cpu = _session_with_fallback(model, **how)
        else:
            session, on_cpu = _session(model, **how), []
    except Exception as error:
        raise _translated(error, nodes) from None
    if session is None:
        raise NotImplementedError(TAKES_NO_NODE)
    ends = *session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs()
    types = {value.name: value.type for value in ends}
    names = [value.name for value in session.get_outputs()]
    caches = shared_buffers(nodes)
    if is_alone and not all(name in types for pair in caches.items() for name in pair):
        raise NotImplementedError("a cache that is updated in place cannot be an initializer")
    device = _device({node.op for node in nodes})
    sparse = [name for name, declared in types.items() if declared.startswith("sparse_")]
    has_raw_types = not RAW_TYPES.keys().isdisjoint(types.values())

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        # No caller can bind an inner value, so such a cache is left to the runtime.
        shared = {present: past for present, past in caches.items() if past in inputs and present in names}
        try:
            inputs = {name: _as_sparse(array) if name in sparse else array for name, array in inputs.items()}
            if shared or has_raw_types:
                outputs = run_bound(session, inputs, types, shared, device)
            else:
                outputs = list(session.run(names, inputs))
        except Exception as error:
            raise _translated(error, nodes) from None
        if unmade := [name for name, output in zip(names, outputs) if output is None]:
            raise RuntimeError(f"the kernel never makes the output `{unmade[0]}`")
        return outputs

    run.types, run.on_cpu = types, on_cpu  # type: ignore[attr-defined]
    if is_alone and not how and SETTINGS["provider"] == CPU:
        run.execution = _execution(model, nodes[0].op, frozenset(types.values()))  # type: ignore[attr-defined]
    return run


def _as_text(options: dict[str, Any]) -> dict[str, str]:
    return {key: str(int(value) if isinstance(value, bool) else value) for key, value in options.items()}


def _session(
    model: bytes,
    file: str = "",
    save_to: str = "",
    off: bool = False,
    without: Sequence[str] = (),
    may_fall_back: bool = False,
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
    for library in SETTINGS["custom_ops"]:
        options.register_custom_ops_library(library)
    # Idle threads stop spinning when a run ends, which saves processor time. Within a run they spin as by default, or a
    # race would show less often.
    for key, value in _as_text({"session.force_spinning_stop": 1, **SETTINGS["session_options"]}).items():
        options.add_session_config_entry(key, value)
    provider, provider_options = SETTINGS["provider"], _as_text(SETTINGS["provider_options"])
    if provider != CPU and not may_fall_back:  # or the CPU would pass in the provider's name
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if SETTINGS["plugin"]:
        options.add_provider_for_devices([_plugin["device"]], provider_options)
    providers = None if SETTINGS["plugin"] else [(provider, provider_options)]
    session = ort.InferenceSession(
        file or model, options, providers, enable_fallback=False, disabled_optimizers=[*without]
    )
    session.disable_fallback()
    return session


def _session_with_fallback(model: bytes, **how: Any) -> tuple[Any, list[str]]:
    """The session, or None if the provider takes no node, and the nodes that are left to the CPU."""
    session, log = with_log(lambda: _session(model, may_fall_back=True, log_level=0, **how))
    placed = placements(log)
    if not placed:  # A build that does not tell where its nodes are has to put them all on the provider.
        return _session(model, **how), []
    if list(placed) == [CPU]:
        return None, []
    return session, placed.get(CPU, [])


def _execution(model: bytes, op: str, types: frozenset[str]) -> str:
    """Whether the op's own kernel runs on these types, or one between Casts, or the op's expansion into others."""
    if op in _kernels() and types.isdisjoint(("tensor(float16)", "tensor(bfloat16)")):
        return "kernel"
    if (op, types) not in _executions:
        try:
            with tempfile.TemporaryDirectory() as folder:
                _session(model, save_to=str(Path(folder, "model.onnx")))
                ops = [node.op for node in nodes_of(Path(folder, "model.onnx").read_bytes())]
        except Exception:
            return ""
        _executions[op, types] = (
            "expansion" if op not in ops else "cast" if "Cast" in ops and op != "Cast" else "kernel"
        )
    return _executions[op, types]


@functools.cache
def _kernels() -> dict[str, set[str]]:
    """The ops with a CPU kernel, each with the types of its `T`; empty in a build that does not tell."""
    # The list comes from starting each provider of the build, which crashes if one such as CUDA does not load.
    if set(ort.get_available_providers()) - {CPU, "AzureExecutionProvider", "CoreMLExecutionProvider"}:
        return {}
    types: dict[str, set[str]] = {}
    kernels: list[Any] = getattr(ort.capi._pybind_state, "get_all_opkernel_def", list)()
    for kernel in (kernel for kernel in kernels if kernel.provider == CPU):
        types.setdefault(kernel.op_name, set()).update(kernel.type_constraints.get("T", ()))
    return types


def _device(ops: set[str]) -> Device:
    """A provider copies an input from the host into a buffer that is not the output's."""
    if _is_cuda():
        return Device(SETTINGS["device"] or "cuda", int(SETTINGS["provider_options"].get("device_id", 0)))
    needs_webgpu = not ops.isdisjoint(REPLAY_SLOTS) and SETTINGS["provider"] == "WebGpuExecutionProvider"
    return Device(SETTINGS["device"] or ("webgpu" if needs_webgpu else "cpu"))


def _as_sparse(array: np.ndarray) -> Any:
    shape, indices = np.array(array.shape, np.int64), np.ascontiguousarray(np.argwhere(array), np.int64)
    tensor = ort.SparseTensor.sparse_coo_from_numpy(shape, array[array != 0], indices, ort.OrtDevice.make("cpu", 0))
    value = ort.OrtValue.ort_value_from_sparse_tensor(tensor)
    value.owner = tensor  # it does not copy the arrays
    return value


def _translated(error: Exception, nodes: list[Node]) -> Exception:
    if _is_openvino_plugin() and (of_openvino := error_of_openvino(str(error))):
        return of_openvino
    no_kernel = type(error).__name__ in ("NotImplemented", "NotImplementedError")
    on_cpu = SETTINGS["provider"] == CPU
    for node in nodes if no_kernel and on_cpu and _kernels() else ():
        if node.op not in _kernels() and re.search(rf"(implementation|kernel) for (\S+\.)?{node.op}\(", str(error)):
            return MissingOp(f"no CPU kernel for {node.op}")
    is_limit = _is_cuda() and matches(CUDA_LIMITS, str(error))
    return translated(str(error), is_refusal=no_kernel or is_limit, on_cpu=on_cpu)
