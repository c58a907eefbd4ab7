"""Exports a test for OpenVINO's ONNX frontend: a model in text form and an OPENVINO_TEST.

The test compiles the model itself, with the precision, dynamic quantization and cache type that its tolerance assumes.
OpenVINO's own `TestCase` takes no properties, so on a recent processor it would infer in bfloat16, where a tolerance
for float32 fails. `TestCase` also lets a NaN in the results pass.

Each output has one absolute tolerance, and outputs that need one are cast to float32. An expected NaN stands for an
element that is not compared.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from google.protobuf import text_format
from onnx import TensorProto, helper, numpy_helper

from backends.oracle.cached_attention.parts import CACHE_IN_8_BITS
from backends.oracle.core.expected import Expected
from backends.oracle.core.narrowing import ALL_IN_FLOAT16, BFLOAT16_STORAGE
from backends.oracle.core.quantization import GROUPED_ACTIVATIONS
from backends.secrets import without_secrets
from conformance.export import cpp
from conformance.export.prepare import Allowed, Prepared
from conformance.model_file import tensors_within
from conformance.replay.atol_rtol import rounded_up
from generators.dtypes import Array, is_float, name_of
from generators.errors import InputError
from generators.model import fed_inputs

_TYPES = cpp.INTEGERS | {"float32": "float", "float64": "double", "bool": "char", "string": "std::string"}
_TYPES |= {"float16": "ov::float16", "bfloat16": "ov::bfloat16"}
_TYPES |= {"float8_e4m3fn": "ov::float8_e4m3", "float8_e5m2": "ov::float8_e5m2", "float8_e8m0fnu": "ov::float8_e8m0"}
_WHOLE = 2**24  # float32 holds each integer up to this
_HEAD = """#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <type_traits>
#include <vector>

#include "common_test_utils/ov_plugin_cache.hpp"
#include "common_test_utils/test_control.hpp"
#include "onnx_utils.hpp"

using namespace ov;
using namespace ov::frontend::onnx::tests;

static std::string s_manifest = onnx_backend_manifest("${MANIFEST}");
static std::string s_device = backend_name_to_device("${BACKEND_NAME}");
"""
_COMPILE = """    auto core = ov::test::utils::create_core();
    const auto supported = core.get_property(s_device, ov::supported_properties);
    AnyMap properties;
    for (const auto& property : assumed) {
        if (std::find(supported.begin(), supported.end(), property.first) != supported.end())
            properties.insert(property);
    }
    auto request = core.compile_model(model, s_device, properties).create_infer_request();"""
# A test is pasted into a file with many others, so its helpers are its own.
_HELPERS = {
    "feed": """    const auto feed = [&](size_t index, const Shape& shape, const auto& values) {
        using T = typename std::decay_t<decltype(values)>::value_type;
        auto tensor = request.get_input_tensor(index);
        tensor.set_shape(shape);
        std::copy(values.begin(), values.end(), static_cast<T*>(tensor.data()));
    };""",
    "expect_equal": """    const auto expect_equal = [&](size_t index, const Shape& shape, const auto& expected) {
        using T = typename std::decay_t<decltype(expected)>::value_type;
        auto got = request.get_output_tensor(index);
        ASSERT_EQ(got.get_element_type(), element::from<T>());
        ASSERT_EQ(got.get_shape(), shape);
        for (size_t i = 0; i < expected.size(); ++i) {
            ASSERT_EQ(static_cast<const T*>(got.data())[i], expected[i]) << "output " << index << ", element " << i;
        }
    };""",
    "expect_near": """    const auto expect_near =
        [&](size_t index, const Shape& shape, const std::vector<float>& expected, float tolerance) {
            auto got = request.get_output_tensor(index);
            ASSERT_EQ(got.get_element_type(), element::f32);
            ASSERT_EQ(got.get_shape(), shape);
            for (size_t i = 0; i < expected.size(); ++i) {
                const float value = static_cast<const float*>(got.data())[i];
                if (!std::isnan(expected[i]) && value != expected[i]) {
                    EXPECT_NEAR(value, expected[i], tolerance) << "output " << index << ", element " << i;
                }
            }
        };""",
}


def _unjudged(output: Expected) -> Array:
    """A mask of the elements that the test skips: those that the spec leaves open, and integers at a rounding tie.

    A tolerance of one step for the ties would blind the test to the output's other elements.
    """
    at_a_tie = output.allowance is not None and not is_float(output.dtype) and output.allowance > 0
    at_a_tie = False if np.all(at_a_tie) else at_a_tie  # with nothing but ties, a tolerance of one step hides nothing
    return np.broadcast_to(at_a_tie | (False if output.open is None else output.open), output.value.shape)


def _is_exact(output: Expected) -> bool:
    return not (is_float(output.dtype) or np.any(output.allowance) or _unjudged(output).any())


def _fits_float32(output: Expected) -> bool:
    if output.dtype.kind in "Oc":
        return False
    return is_float(output.dtype) or bool((np.abs(output.value.astype(float)) <= _WHOLE).all())


def _as_float32(output: Expected) -> tuple[Array, float]:
    """The values to expect, and the largest distance from them at which a right result can lie."""
    with np.errstate(all="ignore"):
        value, rounded = output.value.astype(float), output.rounded().astype(np.float32)
        stored = np.where(_unjudged(output), np.nan, np.where(np.isfinite(rounded), value, rounded)).astype(np.float32)
        needs = np.abs(stored - value) + (0 if output.allowance is None else output.allowance)
        if output.dtype == np.float64:  # the Cast to float32 rounds too
            needs += np.abs(value) * 2.0**-24
    return stored, float(needs.max(where=np.isfinite(stored), initial=0))


def _prototxt(model: onnx.ModelProto, cast: Sequence[int]) -> bytes:
    graph = model.graph
    for position in cast:
        output, name = graph.output[position], graph.output[position].name
        output.name, output.type.tensor_type.elem_type = f"{name}_as_float32", TensorProto.FLOAT
        graph.node.append(helper.make_node("Cast", [name], [output.name], to=TensorProto.FLOAT))
    for tensor in tensors_within(graph):  # as numbers that a reviewer can read
        array = numpy_helper.to_array(tensor)
        if name_of(array.dtype) in ("float32", "float64", *cpp.INTEGERS):
            tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, array.shape, array.ravel().tolist()))
    return str(text_format.MessageToString(model, use_short_repeated_primitives=True)).encode()


def _call(helper: str, index: int, array: Array, *more: str) -> str:
    if name_of(array.dtype) not in _TYPES:
        raise InputError(f"an exported test for OpenVINO cannot take a tensor of {name_of(array.dtype)}")
    values = f"std::vector<{_TYPES[name_of(array.dtype)]}>{cpp.braces(cpp.elements(array), '    ')}"
    return f"    {helper}({', '.join([str(index), f'Shape{cpp.sizes(array.shape)}', values, *more])});"


def _property_text(value: object) -> str:
    if isinstance(value, bool):
        return "YES" if value else "NO"
    return str(value)


def _assumed_properties(prepared: Prepared) -> dict[str, str]:
    """The OpenVINO properties under which the tolerance holds.

    Trades that the reading does not allow are turned off.
    """
    spec, traded = prepared.spec, prepared.switches
    own = spec.settings.get("properties", {}) if spec.runtime == "openvino" else {}
    precision = (spec.precision or "float32").split()[0]
    if BFLOAT16_STORAGE in traded or ALL_IN_FLOAT16 in traded:
        precision = "bfloat16" if BFLOAT16_STORAGE in traded else "float16"
    return {
        **{key: _property_text(value) for key, value in without_secrets(own).items()},
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[precision],
        **({} if GROUPED_ACTIVATIONS in traded else {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}),
        **({} if CACHE_IN_8_BITS in traded else {"KV_CACHE_PRECISION": "f32"}),
    }


def _set_up(prepared: Prepared, body: Sequence[str]) -> list[str]:
    pairs = (f"{{{cpp.string(key)}, {cpp.string(value)}}}" for key, value in _assumed_properties(prepared).items())
    why = (
        "The tolerance assumes these properties. TestCase cannot set them, and their defaults depend on the processor."
    )
    return [
        f'    const auto model = convert_model("com.microsoft/{prepared.name}.onnx");',
        *cpp.comment([why], "    "),
        f"    const AnyMap assumed = {cpp.braces(pairs, '    ')};",
        _COMPILE,
        *(source for name, source in _HELPERS.items() if any(line.startswith(f"    {name}(") for line in body)),
    ]


def _checks(outputs: Sequence[Expected], exact: Sequence[bool]) -> tuple[list[str], list[Array]]:
    """The C++ lines that check one data set's outputs, and the tolerance that they give each element."""
    lines, allowed = [], []
    for index, (output, is_exact) in enumerate(zip(outputs, exact)):
        if is_exact:
            lines.append(_call("expect_equal", index, output.rounded()))
            allowed.append(np.zeros(output.value.shape))
        else:
            values, need = _as_float32(output)
            tolerance = rounded_up(need * (1 + 2.0**-20))  # so that rounding to float32 cannot make it too small
            lines.append(_call("expect_near", index, values, cpp.real(tolerance)))
            allowed.append(np.where(np.isnan(values), np.inf, tolerance))
    why = []
    if not all(exact):
        why.append(
            "A tolerance is the most by which rounding can move an element of a right result, derived from the op's "
            "formula and these inputs. It is not fitted to any runtime."
        )
    if any(np.isinf(one).any() for one in allowed):
        why.append("An expected NaN is not compared: the spec leaves it open, or it lies at a tie of a rounding.")
    return [*cpp.comment(why, "    "), *lines], allowed


def files(prepared: Prepared) -> tuple[dict[str, bytes], Allowed]:
    model = onnx.load_model_from_string(prepared.cases[0].model or b"")
    names, columns = [info.name for info in fed_inputs(model.graph)], list(zip(*prepared.outputs))
    exact = [all(map(_is_exact, column)) for column in columns]
    if not all(is_exact or all(map(_fits_float32, column)) for is_exact, column in zip(exact, columns)):
        raise InputError(
            "an exported test for OpenVINO compares inexact outputs in float32, which cannot hold this case's outputs; "
            "use --format pytest"
        )
    cast = [n for n, column in enumerate(columns) if not exact[n] and column[0].dtype != np.float32]

    body, allowed = [], []
    for case, outputs in zip(prepared.cases, prepared.outputs):
        if case.fed().keys() != set(names):
            raise InputError("an exported test for OpenVINO needs a model whose inputs are just those of its node")
        checks, errors = _checks(outputs, exact)
        feeds = (_call("feed", index, case.fed()[name]) for index, name in enumerate(names))
        body += ["", *feeds, "    request.infer();", *checks]
        allowed.append(errors)

    origin = [*prepared.origin, "The model casts outputs to float32, in which they are compared."]
    test = [
        *cpp.comment(origin if cast else prepared.origin),
        f"OPENVINO_TEST(${{BACKEND_NAME}}, onnx_{prepared.name}) {{",
        *_set_up(prepared, body),
        *body,
        "}",
        "",
    ]
    return {
        f"{prepared.name}.prototxt": _prototxt(model, cast),
        f"{prepared.name}.cpp": "\n".join([_HEAD, *test]).encode(),
    }, allowed
