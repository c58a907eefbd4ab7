"""Small models built without the generators, and access to the optional runtimes."""

import os
from pathlib import Path

import pytest
from onnx import helper, numpy_helper

from backends.process import Backend
from backends.specs import resolve
from generators.errors import InputError

ROOT = Path(__file__).parents[2]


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


def unavailable(reason):
    if os.environ.get("OPCONFORM_REQUIRE_RUNTIMES") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def installed(name):
    """The spec, or a skip if using it would need a download."""
    spec = resolve(name)
    if spec.install and not spec.install.done:
        unavailable(f"{name} is not installed; run: opconform backends --install {name}")
    return spec


def started(spec):
    backend = Backend(spec, timeout=120)
    try:
        assert backend.version
    except InputError as error:
        unavailable(str(error))
    return backend
