"""Small models built without the generators, and access to the optional runtimes."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, load_from_string, numpy_helper

from backends.config import read_config
from backends.emulated_arm import DEFAULT_PROCESSOR
from backends.installs import cache_folder
from backends.kinds import KINDS
from backends.process import Backend
from backends.specs import resolve
from generators.dtypes import to_adapter
from generators.errors import InputError

ROOT = Path(__file__).parents[2]
TEST_TOOLS = cache_folder() / "test-tools"  # filled by .ci/runtimes
FURTHER_RUNTIMES = ["ort-wasm", "ort-webgpu", "ort-webnn", "migraphx", "ort-openvino"]
WITH_SHORT_ADAPTERS = ["tract", "tinygrad", "opencv"]
EXAMPLES = read_config(ROOT / "examples/opconform.toml")
WITH_NUMPY_1 = ["ort@1.18.1", "openvino@2024.3.0"]
# Bugs that later releases fixed.
PAST_CASES = {
    about.parent: json.loads(about.read_text(encoding="utf-8"))
    for about in sorted(Path(__file__).parent.glob("past/*/about.json"))
}


def model_of(op, inputs, outputs, *, constants=None, domain="com.microsoft", **attributes):
    """`inputs` maps each slot's name to (ONNX type, shape), or to None if it is among the constants or skipped."""
    graph = helper.make_graph(
        [helper.make_node(op, list(inputs), list(outputs), domain=domain, **attributes)],
        "test",
        [helper.make_tensor_value_info(name, *declared) for name, declared in inputs.items() if declared],
        [helper.make_tensor_value_info(name, onnx_type, None) for name, onnx_type in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


def assert_reads_packed_inputs(backend, type_name):
    """Feeds every code of a type of 4 or 2 bits, in rows that end within a byte."""
    dtype, bits = np.dtype(type_name), 2 if type_name.endswith("2") else 4
    values = (np.arange(1, 22, dtype=np.uint8) % 2**bits).view(dtype).reshape(3, 7)
    inputs = {"x": (helper.np_dtype_to_tensor_dtype(dtype), [3, 7]), "scale": None}
    constants = {"scale": np.array(1, np.float32)}
    model = load_from_string(
        model_of("DequantizeLinear", inputs, {"y": TensorProto.FLOAT}, constants=constants, domain="")
    )
    model.opset_import[0].version = 25 if bits == 2 else 23 if "float" in type_name else 21
    outcome = backend.run(model.SerializeToString(), [{"x": to_adapter(values)}])
    assert outcome.status == "ran", outcome.message
    assert outcome.outputs[0][0].tolist() == values.astype(np.float32).tolist()


def unavailable(reason):
    if os.environ.get("OPCONFORM_REQUIRE_RUNTIMES") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def installed(name):
    """The spec, or a skip if using it would need a download."""
    spec = EXAMPLES.get(name) or resolve(name)
    if spec.install and not spec.install.done:
        unavailable(f"{name} is not installed; .ci/runtimes installs it")
    if spec.kind == "ort-webnn" and (TEST_TOOLS / "browser/chromium").exists():
        return replace(spec, settings=spec.settings | {"browser": str(TEST_TOOLS / "browser/chromium")})
    if spec.kind == "ort-webgpu" and (drivers := list(TEST_TOOLS.glob("vulkan/share/vulkan/icd.d/*.json"))):
        vulkan = {"VK_ICD_FILENAMES": str(drivers[0]), "LD_LIBRARY_PATH": str(TEST_TOOLS / "loader")}
        return replace(spec, environment=spec.environment | vulkan)
    return spec


def emulated(kind, processor=DEFAULT_PROCESSOR):
    """The listed release for Arm under QEMU, or a skip."""
    spec = KINDS[kind].build(KINDS[kind].listed).on_arm(processor)
    if not spec.install.done:
        unavailable(f"{kind}-arm64 is not installed; .ci/runtimes installs it")
    return spec


def started(spec):
    backend = Backend(spec, timeout=120)
    try:
        assert backend.version
    except InputError as error:
        unavailable(str(error))
    return backend
