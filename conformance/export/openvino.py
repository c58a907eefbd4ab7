"""A test for OpenVINO's ONNX frontend, which is a model in text form and an OPENVINO_TEST.

Its `run_with_tolerance_as_fp` takes one absolute tolerance for all outputs, and fails an element only if its error is
greater, which NaN never is. It knows float32, and int32, which it compares exactly.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from google.protobuf import text_format
from onnx import TensorProto, helper, numpy_helper

from backends.oracle.core.expected import Expected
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
_HEAD = """#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "common_test_utils/test_case.hpp"
#include "common_test_utils/test_control.hpp"
#include "onnx_utils.hpp"

using namespace ov;
using namespace ov::frontend::onnx::tests;

static std::string s_manifest = onnx_backend_manifest("${MANIFEST}");
static std::string s_device = backend_name_to_device("${BACKEND_NAME}");
"""


def _unjudged(output: Expected) -> Array:
    """Open elements, and integers near a tie: a tolerance of one step for those would blind the test to the rest."""
    at_a_tie = output.allowance is not None and not is_float(output.dtype) and output.allowance > 0
    at_a_tie = False if np.all(at_a_tie) else at_a_tie  # there is no rest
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
        needs += np.abs(value) * 2.0**-24 * (output.dtype == np.float64)  # the Cast rounds too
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


def _call(method: str, array: Array) -> str:
    if name_of(array.dtype) not in _TYPES:
        raise InputError(f"OpenVINO's TestCase cannot take a tensor of {name_of(array.dtype)}")
    values = cpp.braces(cpp.elements(array), "    ")
    return f"    test_case.{method}<{_TYPES[name_of(array.dtype)]}>(Shape{cpp.sizes(array.shape)}, {values});"


def files(prepared: Prepared) -> tuple[dict[str, bytes], Allowed]:
    model = onnx.load_model_from_string(prepared.cases[0].model or b"")
    names, columns = [info.name for info in fed_inputs(model.graph)], list(zip(*prepared.outputs))
    as_int32 = [all(one.dtype == np.int32 and _is_exact(one) for one in column) for column in columns]
    has_tolerance = all(exact or all(map(_fits_float32, column)) for exact, column in zip(as_int32, columns))
    if not has_tolerance and not all(_is_exact(one) for column in columns for one in column):
        raise InputError("OpenVINO's TestCase has a tolerance only for float32, which cannot hold these outputs")
    in_floats = [has_tolerance and not exact for exact in as_int32]
    cast = [n for n, column in enumerate(columns) if in_floats[n] and column[0].dtype != np.float32]

    lines = [f'    const auto model = convert_model("com.microsoft/{prepared.name}.onnx");']
    allowed = []
    shapes: list[tuple[int, ...]] | None = None
    for case, outputs in zip(prepared.cases, prepared.outputs):
        inputs, lines = [case.fed()[name] for name in names if name in case.fed()], [*lines, ""]
        if len(inputs) < len(names) or len(case.fed()) > len(names):
            raise InputError("OpenVINO's TestCase needs a model whose inputs are just those of its node")
        if shapes != [one.shape for one in inputs]:  # a TestCase keeps the shapes of its first inputs
            lines.append(f"    {'auto ' * (shapes is None)}test_case = ov::test::TestCase(model, s_device);")
            shapes = [one.shape for one in inputs]
        pairs = [_as_float32(one) if floats else (one.rounded(), 0.0) for one, floats in zip(outputs, in_floats)]
        lines += [
            *(_call("add_input", one) for one in inputs),
            *(_call("add_expected_output", one) for one, _ in pairs),
        ]
        why = [
            "The tolerance is the most by which rounding can move an element of a right result, derived from the op's "
            "formula and these inputs. It is not fitted to any runtime."
            if has_tolerance
            else "These outputs are exact.",
            *["The model casts outputs to float32, since the comparison knows no other float type."] * bool(cast),
            *["An expected NaN is not compared: the spec leaves it open, or it lies at a tie of a rounding."]
            * any(_unjudged(one).any() for one in outputs),
        ]
        tolerance = rounded_up(max(need for _, need in pairs) * (1 + 2.0**-20))  # it subtracts in float32
        allowed.append(
            [np.where(_unjudged(one), np.inf, tolerance * floats) for one, floats in zip(outputs, in_floats)]
        )
        run = f"run_with_tolerance_as_fp({cpp.real(tolerance)})" if has_tolerance else "run()"
        lines += [*cpp.comment(why, "    "), f"    test_case.{run};"]

    test = [
        *cpp.comment(prepared.origin),
        f"OPENVINO_TEST(${{BACKEND_NAME}}, onnx_{prepared.name}) {{",
        *lines,
        "}",
        "",
    ]
    return {
        f"{prepared.name}.prototxt": _prototxt(model, cast),
        f"{prepared.name}.cpp": "\n".join([_HEAD, *test]).encode(),
    }, allowed
