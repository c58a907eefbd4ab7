"""OpenVINO through its ONNX frontend, on the CPU plugin or another device.

Unless its defaults are asked for, it runs in float32, without dynamic quantization or a quantized KV cache, and on the
CPU on one thread. It runs without a stream, and so raises the errors that it raises on several threads. With
`NUM_STREAMS=1`, as in a deployment on one thread, the CPU plugin loses them, and gives wrong outputs or crashes.

Each device behind AUTO, HETERO, MULTI or BATCH is set as it would be alone, and the envelopes of all of them apply.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["CI"] = "true"  # the switch that older telemetry packages know
# Its model converter is optional, takes half of a start, and is what brings the telemetry in.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import numpy as np  # noqa: E402
import openvino as ov  # noqa: E402

from ._common import IDENTITY, packed, unpacked  # noqa: E402
from ._openvino_messages import LATE_REFUSALS, REFUSALS, point_of, translated  # noqa: E402
from ._protobuf import find  # noqa: E402

Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]

# The CPU plugin's defaults depend on the processor, and trade accuracy for speed.
CPU_PROPERTIES = {
    "INFERENCE_NUM_THREADS": 1,
    "NUM_STREAMS": 0,  # a stream of one thread loses the errors of a run, and carries on with unshaped tensors
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "KV_CACHE_PRECISION": "f32",
}
# An NPU computes in float16 alone, so it gets none.
PINNED: dict[str, dict[str, Any]] = {
    "CPU": {"INFERENCE_PRECISION_HINT": "f32", **CPU_PROPERTIES},
    "GPU": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
    "NPU": {},
    "AUTO": {"ENABLE_STARTUP_FALLBACK": False},  # or the CPU runs a model until the chosen device is ready
}
VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")  # they hand a model to others, and refuse their properties
RAW_BITS = {"bf16": "uint16", "f8e4m3": "uint8", "f8e5m2": "uint8", "f8e8m0": "uint8"}
# Types of which a byte holds several elements: their bits, and the dtype that holds one of them.
PACKED = {"i4": (4, "int8"), "u4": (4, "uint8"), "f4e2m1": (4, "uint8"), "u2": (2, "uint8")}

SETTINGS: dict[str, Any] = {"device": "CPU", "properties": {}, "defaults": False, "custom_ops": []}
core = ov.Core()


def version() -> str:
    return str(ov.get_version()).partition("-")[0]


def configure(settings: dict[str, Any]) -> None:
    SETTINGS.update(settings)
    _supported.cache_clear()
    _hardware.cache_clear()
    for library in SETTINGS["custom_ops"]:
        try:
            core.add_extension(library)
        except RuntimeError as error:
            cause = point_of(error).rpartition("This error happened: ")[2].replace(library, Path(library).name)
            raise RuntimeError(f"custom_ops: OpenVINO cannot load {Path(library).name}: {cause}") from None
    try:
        for device in _hardware():  # loads the plugins, outside any case's time
            core.set_property(device, _properties(device))
            if not core.get_property(device, "AVAILABLE_DEVICES"):
                raise RuntimeError(f"OpenVINO finds no {device}")
    except RuntimeError as error:
        raise RuntimeError(point_of(error)) from None


def _plugin(device: str) -> str:
    return re.split(r"[:.]", device)[0]


@functools.cache
def _hardware() -> list[str]:
    """The devices that can compute: "AUTO:GPU.1,CPU" has two, and "AUTO" or "AUTO:-GPU" those of this machine."""
    mode, _, listed = SETTINGS["device"].partition(":")
    if mode not in VIRTUAL_DEVICES:
        return [SETTINGS["device"]]
    names = re.findall(r"-?[A-Za-z][\w.]*", listed or SETTINGS["properties"].get("MULTI_DEVICE_PRIORITIES", ""))
    if chosen := [name for name in names if not name.startswith("-")]:
        return chosen
    if mode != "AUTO":
        raise RuntimeError(f"{mode} needs its devices, as in {mode}:GPU,CPU")
    if left := [one for one in core.available_devices if {f"-{one}", f"-{_plugin(one)}"}.isdisjoint(names)]:
        return left
    raise RuntimeError(f"{SETTINGS['device']} leaves no device")


@functools.cache
def _supported(device: str) -> Collection[str]:
    return frozenset(core.get_property(device.partition(":")[0], "SUPPORTED_PROPERTIES"))


def _properties(device: str) -> dict[str, str]:
    """Of the user's, each device gets those that it lists. One that none lists is left to the hardware to judge."""
    is_virtual, devices = _plugin(device) in VIRTUAL_DEVICES, [SETTINGS["device"], *_hardware()]
    pinned = PINNED.get(_plugin(device), {"INFERENCE_PRECISION_HINT": "f32"})
    chosen = {key: value for key, value in pinned.items() if key in _supported(device) and not SETTINGS["defaults"]}
    for key, value in SETTINGS["properties"].items():
        if key in _supported(device) or not (is_virtual or any(key in _supported(one) for one in devices)):
            chosen[key] = value
    return {key: ("NO", "YES")[value] if isinstance(value, bool) else str(value) for key, value in chosen.items()}


def _trades() -> dict[str, list[str]]:
    """By op or glob, the envelopes by which the devices' reported settings trade accuracy for speed by design.

    OpenVINO folds a float16 model's constants in float16, whatever its settings are.
    """

    def settings(name: str) -> list[str]:
        return [str(core.get_property(device, name)) for device in _hardware() if name in _supported(device)]

    precisions = " ".join(settings("INFERENCE_PRECISION_HINT"))
    traded = {
        "float16 between the steps": True,
        "float16 arithmetic": _hardware() != ["CPU"],
        "bfloat16 storage": "bfloat16" in precisions,
        "float16 in place of float32": "'float16" in precisions or "NPU" in map(_plugin, _hardware()),
        "activations quantized to 8 bits in groups": any(
            one != "0" for one in settings("DYNAMIC_QUANTIZATION_GROUP_SIZE")
        ),
        "a cache of 8 bits": "int8" in " ".join(settings("KV_CACHE_PRECISION")),
    }
    in_graphs = ["a quantized convolution is not rounded before a sum"]  # on purpose, says the plugin's source
    return {"*": [reading for reading, is_traded in traded.items() if is_traded], "graph": in_graphs}


def _survives_fork() -> bool:
    """A user's library may hold a device."""
    return SETTINGS["device"] == "CPU" and not SETTINGS["custom_ops"]


def _warm_up() -> None:
    """Without a stream, whose thread would rule out forks."""
    core.compile_model(core.read_model(IDENTITY), "CPU", CPU_PROPERTIES)([np.ones(1, np.float32)])


_PASSES = {"LowPrecision": ("LP_TRANSFORMS_MODE", "NO"), "Snippets": ("SNIPPETS_MODE", "DISABLE")}


def _optimiser() -> dict[str, Any]:
    """Most of its fusions have no switch, but few of them reach across a value that is an output."""
    off = "where each inner value is an output, which prevents fusions"
    switch = "the property of that pass: " + " or ".join("=".join(pair) for pair in _PASSES.values())
    return {"passes": list(_PASSES) if _hardware() == ["CPU"] else [], "switch": switch, "off": off}


def _load_graph(
    model: bytes,
    file: str = "",
    observed: bool = False,
    off: bool = False,
    without: Sequence[str] = (),
    whole: bool = False,
) -> Run:
    """Its `execution` names the layers that an `observed` graph became. A `whole` model needs nothing special."""
    graph = _read(file or model)
    count, names = len(graph.outputs), {name for port in graph.inputs for name in port.get_names()}
    if off:
        inner = (op for op in graph.get_ordered_ops() if op.get_type_name() not in ("Parameter", "Constant", "Result"))
        graph.add_outputs([one for op in inner for one in op.outputs() if one.get_element_type().bitwidth >= 8])
    compiled, run_all = _compiled(graph, dict(_PASSES[name] for name in (_optimiser()["passes"] if off else without)))

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        unknown = inputs.keys() - names
        if unknown and unknown & _initializers(model, file):
            raise NotImplementedError("the frontend takes each initializer for a constant, so none can be overridden")
        return run_all(inputs)[:count]

    # It cannot describe a layer with 16-bit integers, though it runs one.
    with contextlib.suppress(RuntimeError):
        ops = compiled.get_runtime_model().get_ordered_ops() if observed else ()
        layers = (op.get_rt_info()["layerType"].astype(str) for op in ops)
        run.execution = ", ".join(one for one in layers if one not in ("Input", "Output", "Const", "Reorder"))  # type: ignore[attr-defined]
    return run


def _initializers(model: bytes, file: str) -> set[str]:
    return {str(name, "utf-8") for name in find(Path(file).read_bytes() if file else model, 7, 5, 8)}


def load(model: bytes) -> Run:
    return _compiled(_read(model), {})[1]


def _read(model: bytes | str) -> Any:
    try:
        return core.read_model(model)
    except Exception as error:
        raise translated(error, REFUSALS) from None


def _compiled(graph: Any, properties: dict[str, str]) -> tuple[Any, Run]:
    try:
        compiled = core.compile_model(graph, SETTINGS["device"], _properties(SETTINGS["device"]) | properties)
        request = compiled.create_infer_request()
    except Exception as error:
        if "operation with dynamic rank" in str(error) and _has_fed_axes(graph):
            raise NotImplementedError(point_of(error)) from None
        raise translated(error, LATE_REFUSALS) from None

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            for index, port in enumerate(compiled.inputs):  # older releases drop the inputs that they do not use
                _fill(request.get_input_tensor(index), _fed_to(port, inputs))
            request.infer(share_outputs=True)
            return [_as_array(request.get_output_tensor(index)) for index in range(len(compiled.outputs))]
        except Exception as error:
            raise translated(error, LATE_REFUSALS) from None

    return compiled, run


def _has_fed_axes(graph: Any) -> bool:
    """Axes or a shape that are fed can leave a rank unknown, and the CPU plugin states that it needs each rank."""

    def is_fed(op: Any, *inputs: int) -> bool:
        sources = (op.input_value(n).get_node() for n in inputs if n < op.get_input_size())
        return any(source.get_type_name() == "Parameter" for source in sources)

    def hides_a_rank(op: Any) -> bool:
        if re.fullmatch(r"Unsqueeze|Reduce\w+", op.get_type_name()):
            return is_fed(op, 1)
        if op.get_type_name() == "Slice":  # of a shape, whose length is then unknown
            return is_fed(op, 1, 2, 3, 4) and op.get_output_element_type(0).is_integral()
        return op.get_type_name() == "Reshape" and is_fed(op, 1) and bool(op.get_input_partial_shape(1).is_dynamic)

    return any(map(hides_a_rank, graph.get_ordered_ops()))


def _fed_to(port: Any, inputs: dict[str, np.ndarray]) -> np.ndarray:
    for name in (*port.get_names(), port.get_node().get_friendly_name()):
        if name in inputs:
            return inputs[name]
    raise RuntimeError(f"the compiled model has an input that the model lacks: {sorted(port.get_names())}")


def _fill(tensor: Any, array: np.ndarray) -> None:
    """The request's own tensor, as infer(inputs) does. Replacing it corrupts the heap if it is also an output."""
    tensor.shape = ov.Shape(list(array.shape))
    name = tensor.get_element_type().get_type_name()
    if array.size and array.dtype == object:
        tensor.bytes_data = np.array([text.encode() for text in array.flat]).reshape(array.shape)
    elif array.size and name in PACKED:
        tensor.data.view(np.uint8)[...] = packed(array, PACKED[name][0])
    elif array.size and name in RAW_BITS:
        tensor.data.view(array.dtype)[...] = array.reshape(tensor.data.shape)
    elif array.size:
        tensor.data[...] = array


def _as_array(tensor: Any) -> np.ndarray:
    name, shape = tensor.get_element_type().get_type_name(), tuple(tensor.get_shape())
    if name == "string":
        return np.array(tensor.str_data, dtype=object).reshape(shape)
    data: np.ndarray = np.array(tensor.data)
    if name in PACKED:
        bits, dtype = PACKED[name]
        return unpacked(data.ravel().view(dtype), shape, bits)
    return data.view(RAW_BITS[name]).reshape(shape) if name in RAW_BITS else data
