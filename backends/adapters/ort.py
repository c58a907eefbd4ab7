"""ONNX Runtime through its Python API, on the CPU or any one other execution provider."""

import contextlib
import ctypes
import functools
import importlib
import math
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

# A message that matches one of these is a clean refusal. Any other is an internal error on a valid model.
REFUSALS = [
    r"not (yet |currently )?(supported|implemented)",
    r"unsupported|unimplemented",
    r"(does not|doesn't|do not|don't) (yet |currently )?support",
    r"only .{0,80}support|supports? only|supported only",
    r"Weight (zero point must be zero|point must be constant)|sequence_lens\. All values must be > 0",
    r"model_type == IGenerationParameters::kModelTypeGpt was false",
    # The schema of an older release, or a build without the type.
    r"Unrecognized attribute|Invalid tensor data type \d+",
    r"has (in|out)put size \d+ not in (range|allowed)|is marked single but has an empty string",
    r"Type '\S+' of input parameter .* is invalid",
    r"is under development and support for this is limited",
    r"is not currently registered or supported",
    # Limits of the normalizations and other elementwise kernels.
    r"should have \d dimensions?(,| and) dimension size (is )?known",
    r"Size of X\.shape\[axis:\] must be at least 1",
    r"(branch and hidden dimensions|X last dimension) must be positive",
    r"Input 0 is expected to have 1 or more dimensions, got 0",
    r"Attribute border needs to be specified",
    # Limits of the matrix products and of GatherBlockQuantized. FusedGemm needs an activation, with its parameters.
    r"unknown kernel type|No attribute with name:'(alpha|beta|gamma)'is defined",
    r"MatMulNBits block_size must not exceed|zero point and scale of input b should have same shape size",
    r"data tensor must have rank > 1|For uint8_t data, quantize_axis must be the last dimension",
    r"gather_axis and quantize_axis must not be the same",
    r"Post-activation SwiGLU clipping currently requires CUDA|CPU bfloat16 QMoE requires a shared layout",
    r"Shared CPU QMoE requires interleaved SwiGLU without sparse mixer",
    r"Dynamic pads tensor is required",
    r"q_norm_weight / k_norm_weight require do_rotary=1",
    r"currently supports .{0,30} only|expert_weight_bits'? must be (4 or 8|2, 4, or 8)",
    # Limits of the attention kernels with a cache.
    r"head_size (\(\d+\) )?must be a multiple of \d+|block_size must be a power of two and at least 16",
    r"batch_size must be 1 when sequence_length > 1 and past context is given",
    r"present_key and present_value must (be provided for quantized KV cache|both be provided or both omitted)",
    r"CPU GroupQueryAttention requires k_quant_type == v_quant_type",
    r"seqlens_k\[\d+\] = \d+ is too small for sequence_length",  # a padded prompt into a windowed cache
    r"'mask_index' with 4D data shall have is_unidirectional set to false",
    r"Attention cannot have both past and attention_bias",
    r"^past_present_share_buffer_ was false",
    r"past_sequence_length must be non-negative and less than max_sequence_length \((\d+)\), got \1$",
]
# Internal errors that read like refusals. The first is an output that the kernel never made.
INTERNAL_ERRORS = [r"Unsupported OrtValue type"]
LEFT_TO_CPU = r"fallback to CPU EP has been explicitly disabled|Provider type for .* is not set"
UNKNOWN_OP = r"is not a registered function/op|No Op registered for"
# Cut from messages, in this order.
CLUTTER = [
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"Non-zero status code returned while running \w+ node\. Name:'.*?' Status Message: ",
    r"Error in execution: ",
    r"Exception during (initialization|loading): |Failed to load model with error: |This is an invalid model\. ",
    r"In Node, \(.*?\) , Error |(?<=Node)( ?\(\S*\))? with schema\(\S*\)| in node \(\S*\)",
    r"Node ?(\(\S*\)|:\S*) (Op \(\w+\) )|Node:\S* |(?<=Node) ?\(\S*\)|\[\w+InferenceError\] ",
    r"Exception while Loading Network for graph \S+ |Exception from \S+:\d+: |(Check '.*?' failed )at \S+:\d+: ",
    # A source position, and the C++ signature or function name that follows it.
    r"\S*[/\\]\S+\.(cc|h|cpp|cu|hpp):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)( const)?"
    r"(::<lambda\(.*?\)>)*( \[with [^\]]*\])? ?",
    r"\S+\.(cc|h|cpp|cu|hpp):\d+ \S+ ?",
    r"^.* was false\. (?=\S)",
    r" (node )?with name '.*?'|\b0x[0-9a-f]{6,}| Stacktrace:.*",
]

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
# Types that NumPy lacks: their ONNX number, and the dtype that holds their bits.
RAW_TYPES = {
    "tensor(bfloat16)": (16, "uint16"),
    "tensor(float8e4m3fn)": (17, "uint8"),
    "tensor(float8e4m3fnuz)": (18, "uint8"),
    "tensor(float8e5m2)": (19, "uint8"),
    "tensor(float8e5m2fnuz)": (20, "uint8"),
    "tensor(uint4)": (21, "uint8"),
    "tensor(int4)": (22, "int8"),
    "tensor(float8e8m0)": (24, "uint8"),
}
LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
CPU = "CPUExecutionProvider"

SETTINGS: dict[str, Any] = {
    "provider": CPU,
    "provider_options": {},
    "plugin": "",  # the module, or the library, of a provider that is a plugin
    "device": "cpu",  # where a buffer that past and present share is placed
    "optimization": "none",
    "session_options": {},
    "threads": 1,
}
_executions: dict[tuple[str, frozenset[str]], str] = {}


class Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    integers: dict[str, int]


class MissingOp(NotImplementedError):
    lacks_op = True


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


def _survives_fork() -> bool:
    return bool(SETTINGS["provider"] == CPU)


def load(model: bytes) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    nodes = _nodes(model)
    try:
        session = _session(model)
    except Exception as error:
        raise _translated(error, nodes) from None
    types = {value.name: value.type for value in (*session.get_inputs(), *session.get_outputs())}
    names = [value.name for value in session.get_outputs()]
    shared = _shared_buffers(nodes[0], types) if len(nodes) == 1 else {}
    sparse = [name for name, declared in types.items() if declared.startswith("sparse_")]
    plain = not shared and RAW_TYPES.keys().isdisjoint(types.values())

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            inputs = {name: _as_sparse(array) if name in sparse else array for name, array in inputs.items()}
            outputs = list(session.run(names, inputs)) if plain else _run_bound(session, inputs, names, types, shared)
        except Exception as error:
            raise _translated(error, nodes) from None
        if unmade := [name for name, output in zip(names, outputs) if output is None]:
            raise RuntimeError(f"the kernel never makes the output `{unmade[0]}`")
        return outputs

    run.types = types  # type: ignore[attr-defined]
    if len(nodes) == 1 and SETTINGS["provider"] == CPU:
        run.execution = _execution(model, nodes[0].op, frozenset(types.values()))  # type: ignore[attr-defined]
    return run


def _plugin_devices() -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == SETTINGS["provider"]][:1]


def _as_text(options: dict[str, Any]) -> dict[str, str]:
    return {key: str(int(value) if isinstance(value, bool) else value) for key, value in options.items()}


def _session(model: bytes, save_to: str = "") -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_" + LEVELS[SETTINGS["optimization"]])
    options.intra_op_num_threads = SETTINGS["threads"]
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # reused memory hides unwritten outputs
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
    session = ort.InferenceSession(model, options, providers, enable_fallback=False)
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
        _executions[op, types] = "expansion" if op not in ops else "cast" if len(ops) > 1 else "kernel"
    return _executions[op, types]


@functools.cache
def _kernels() -> frozenset[str]:
    """The ops with a CPU kernel; empty in a build that does not tell."""
    kernels: list[Any] = getattr(ort.capi._pybind_state, "get_all_opkernel_def", list)()
    return frozenset(kernel.op_name for kernel in kernels if kernel.provider == CPU)


def _shared_buffers(node: Node, fed_or_returned: dict[str, str]) -> dict[str, str]:
    """The outputs that must be the very buffer of an input."""
    if not (
        node.op in ("SparseAttention", "PagedAttention", "SparsePagedAttention")
        or node.integers.get("past_present_share_buffer")
        or node.integers.get("sliding_window_cache")
        or (node.op == "MultiHeadAttention" and any(node.inputs[8:9]))  # past_sequence_length
    ):
        return {}
    inputs, outputs = dict(enumerate(node.inputs)), dict(enumerate(node.outputs))
    slots = CACHE_SLOTS.get(node.op, {}).items()
    shared = {outputs[present]: inputs[past] for past, present in slots if inputs.get(past) and outputs.get(present)}
    if not all(name in fed_or_returned for pair in shared.items() for name in pair):
        raise NotImplementedError("a cache that is updated in place cannot be an initializer")
    return shared


def _run_bound(
    session: Any, inputs: dict[str, np.ndarray], names: list[str], types: dict[str, str], shared: dict[str, str]
) -> list[np.ndarray]:
    binding, values = session.io_binding(), {}
    for name, array in inputs.items():
        if types[name] not in RAW_TYPES:
            device = SETTINGS["device"] if name in shared.values() else "cpu"
            values[name] = ort.OrtValue.ortvalue_from_numpy(array.copy(), device)
        elif hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"):
            values[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.copy(), RAW_TYPES[types[name]][0])
        else:
            raise NotImplementedError(f"this release's Python API cannot take a {types[name]}")
        binding.bind_ortvalue_input(name, values[name])
    for name in names:
        if name in shared:
            binding.bind_ortvalue_output(name, values[shared[name]])
        else:
            binding.bind_output(name)
    session.run_with_iobinding(binding)
    return [_as_array(value, types[name]) for name, value in zip(names, binding.get_outputs())]


def _as_sparse(array: np.ndarray) -> Any:
    shape, indices = np.array(array.shape, np.int64), np.ascontiguousarray(np.argwhere(array), np.int64)
    tensor = ort.SparseTensor.sparse_coo_from_numpy(shape, array[array != 0], indices, ort.OrtDevice.make("cpu", 0))
    value = ort.OrtValue.ort_value_from_sparse_tensor(tensor)
    value.owner = tensor  # it does not copy the arrays
    return value


def _as_array(value: Any, tensor_type: str) -> np.ndarray:
    if tensor_type not in RAW_TYPES:
        return np.array(value.numpy())
    dtype, count = np.dtype(RAW_TYPES[tensor_type][1]), math.prod(value.shape())
    packed = tensor_type.endswith("int4)")
    size = (count + 1) // 2 if packed else count * dtype.itemsize
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), size) if size else b"", dtype)
    if packed:  # low half first; shifting int8 to the right extends the sign
        bits = np.stack([bits << 4, bits], axis=-1).ravel()[:count] >> 4
    return bits.reshape(value.shape())


def _translated(error: Exception, nodes: list[Node]) -> Exception:
    text = message = " ".join(str(error).split())
    for pattern in CLUTTER:
        message = re.sub(pattern, "", message)
    message = message.strip() or text
    no_kernel = type(error).__name__ in ("NotImplemented", "NotImplementedError")
    if re.search(UNKNOWN_OP, text):
        return MissingOp(message)
    if re.search(LEFT_TO_CPU, text) and SETTINGS["provider"] != CPU:
        return NotImplementedError("the provider does not take this node")
    if any(re.search(pattern, message) for pattern in INTERNAL_ERRORS):
        return RuntimeError(message)
    if no_kernel and SETTINGS["provider"] == CPU and _kernels():
        for node in nodes:
            if node.op not in _kernels() and re.search(rf"(implementation|kernel) for (\S+\.)?{node.op}\(", text):
                return MissingOp(f"no CPU kernel for {node.op}")
    if no_kernel or any(re.search(pattern, message, re.IGNORECASE) for pattern in REFUSALS):
        return NotImplementedError(message)
    return RuntimeError(message)


def _nodes(model: bytes) -> list[Node]:
    """Read without the onnx package, which is slow to import and may be absent beside a user's build."""
    nodes = []
    for graph in _fields(memoryview(model))[7]:
        for node in map(_fields, _fields(graph)[1]):
            op, inputs, outputs = ([str(text, "utf-8") for text in node[number]] for number in (4, 1, 2))
            attributes = map(_fields, node[5] if op[0] in CACHE_SLOTS else [])  # slow, and no other op's matter
            integers = {str(each[1][0], "utf-8"): each[3][0] for each in attributes if each[3]}
            nodes.append(Node(op[0], inputs, outputs, integers))
    return nodes


def _fields(message: memoryview) -> defaultdict[int, list[Any]]:
    """A protobuf message's values by field number."""
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        if key & 7 in (1, 5):
            position += 8 if key & 7 == 1 else 4
            continue
        number, position = _varint(message, position)
        if key & 7 == 2:
            fields[key >> 3].append(message[position : position + number])
            position += number
        else:
            fields[key >> 3].append(number)
    return fields


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) & 0x80:
        value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1
