"""ONNX Runtime's plugin provider for OpenVINO: its settings, what they trade for speed, and its messages.

Like the `openvino` backend, it runs in float32, on one thread, and without dynamic quantization or a quantized KV
cache. Properties in the user's `load_config` win.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ._openvino_messages import LATE_REFUSALS, REFUSALS, translated

OPENVINO = "OpenVINOExecutionProvider"
# QEMU 7.2 gives wrong values for FastGelu, whose kernel is right on a real processor. That kernel is built on Tanh's.
WRONG_UNDER_QEMU = "FastGelu", "Tanh"
# By device, the properties under which it computes in float32, as the `openvino` backend does. An NPU has only float16.
_EXACT: dict[str, dict[str, str]] = {
    "CPU": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"},
    "GPU": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"},
}
# A stream of one thread loses the errors of a run, and carries on with unshaped tensors.
_ONE_THREAD = {"INFERENCE_NUM_THREADS": "1", "NUM_STREAMS": "0"}


def _device(metadata: Mapping[str, str]) -> str:
    return metadata.get("ov_device", "CPU").partition(".")[0]


def _load_config(options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        config = json.loads(options.get("load_config") or "{}")
    except (TypeError, ValueError):
        config = None
    if not isinstance(config, dict) or not all(isinstance(properties, dict) for properties in config.values()):
        example = """'{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}'"""
        raise RuntimeError(f"provider_options.load_config must be a string of JSON, such as {example}")
    return config


def in_float32(options: Mapping[str, Any], metadata: Mapping[str, str], threads: int) -> dict[str, Any]:
    """The provider's options, with each trade turned off that the user's `load_config` does not ask for."""
    device, config = _device(metadata), _load_config(options)
    pinned = _EXACT.get(device, {})
    if device == "CPU" and threads == 1:
        pinned = pinned | _ONE_THREAD
    return {**options, "load_config": json.dumps(config | {device: pinned | config.get(device, {})})}


def error_of_openvino(text: str) -> Exception | None:
    """The error that the `openvino` backend would raise, if the plugin only passes it on."""
    start = re.search(r"Exception from src\S+:\d+|Check '.*?' failed at src|FrontEnd API failed", text)
    if start is None:
        return None
    is_of_reading = re.search(r"FrontEnd API failed|src[/\\]frontends", text)
    return translated(RuntimeError(text[start.start() :]), REFUSALS if is_of_reading else LATE_REFUSALS)


def openvino_trades(options: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[str, list[str]]:
    """The plugin does not report its properties, so those that are not set are taken to have OpenVINO's defaults."""
    device = _device(metadata)
    properties = {key: str(value) for key, value in _load_config(options).get(device, {}).items()}
    has_bfloat16 = "BF16" in metadata.get("OPTIMIZATION_CAPABILITIES", "")
    default_precision = "f16" if device != "CPU" else "bf16" if has_bfloat16 else "f32"
    precision = properties.get("INFERENCE_PRECISION_HINT", default_precision)
    quantizes = device != "NPU" and properties.get("DYNAMIC_QUANTIZATION_GROUP_SIZE") != "0"
    traded = {
        "float16 between the steps": True,
        "float16 arithmetic": device != "CPU",
        "bfloat16 storage": precision == "bf16",
        "float16 in place of float32": precision == "f16",
        "activations quantized to 8 bits in groups": quantizes,
        "a cache of 8 bits": device == "CPU" and properties.get("KV_CACHE_PRECISION", "u8") in ("u8", "i8"),
    }
    in_graphs = ["a quantized convolution is not rounded before a sum"]
    return {"*": [reading for reading, is_traded in traded.items() if is_traded], "graph": in_graphs}
