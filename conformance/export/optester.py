"""Exports a test for ONNX Runtime's OpTester.

OpTester admits `|got - expected| <= absolute + relative * |expected|` for each float output, with a default for either
tolerance that is not set. The test works around its limits:

- It compares integers exactly and skips no element. Where that will not do, the test has a verifier of its own.
- Its `Run` passes without running where no kernel matches, so the test also asserts that the provider ran.
- It binds no buffers, so an op that updates a buffer in place, such as SparseAttention, is refused.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from backends.kinds import BackendSpec
from backends.oracle.core.expected import Expected
from conformance.case_folders import allowance_around_stored
from conformance.export import cpp
from conformance.export.prepare import Allowed, Prepared, needs_bound_buffers
from conformance.ops_config import cpp_name
from conformance.replay.atol_rtol import flat_tolerance
from generators.case import Case
from generators.dtypes import Array, is_float, name_of
from generators.errors import InputError
from generators.graphs.case import GraphCase

_FROM_FLOATS = "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"
_IN_PAIRS = "int4", "uint4"
_KNOWN = *cpp.INTEGERS, *_FROM_FLOATS, *_IN_PAIRS, "float32", "float64", "bool", "string"
_ATTRIBUTES = {"INT": ("int64_t", np.int64), "FLOAT": ("float", np.float32), "STRING": ("std::string", object)}
_HEAD = """#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "test/providers/provider_test_utils.h"

namespace onnxruntime {
namespace test {
"""


def _attribute(name: str, value: Any, kind: str) -> str:
    if kind.removesuffix("S") not in _ATTRIBUTES:
        raise InputError(f"the attribute `{name}` is a {kind.lower()}, which an exported OpTester cannot take")
    cpp_type, dtype = _ATTRIBUTES[kind.removesuffix("S")]
    items = cpp.elements(np.array(value, dtype))
    if kind.endswith("S"):
        return f"  test.AddAttribute<std::vector<{cpp_type}>>({cpp.string(name)}, {cpp.braces(items, '  ')});"
    return f"  test.AddAttribute<{cpp_type}>({cpp.string(name)}, {items[0]});"


def _tensor(method: str, name: str, array: Array, variable: str, more: str = "") -> list[str]:
    kind, cpp_type = name_of(array.dtype), cpp_name(array.dtype)
    if kind not in _KNOWN:
        raise InputError(f"`{name}` is {kind}, which an exported OpTester cannot take")
    items = cpp.elements(array)
    if kind in _IN_PAIRS:
        items = [f"{cpp_type}({low}, {high})" for low, high in zip(items[::2], [*items[1::2], "0"])]
    holder = "std::initializer_list<bool>" if kind == "bool" else f"std::vector<{cpp_type}>"
    values = f"{holder}({variable}.begin(), {variable}.end())" if kind in _FROM_FLOATS else variable
    shape = f"std::vector<int64_t>{cpp.sizes(array.shape)}"
    return [
        f"  const {'std::vector<float>' if kind in _FROM_FLOATS else holder} {variable} = {cpp.braces(items, '  ')};",
        f"  test.{method}<{cpp_type}>({cpp.string(name)}, {shape}, {values}{more});",
    ]


def _needs_own_check(output: Expected) -> bool:
    """Whether OpTester's own comparison cannot judge this output, so that the test needs a custom verifier."""
    is_inexact_integer = not is_float(output.dtype) and output.allowance is not None and output.allowance.any()
    is_float8 = is_float(output.dtype) and output.dtype.itemsize == 1
    return bool(is_inexact_integer or is_float8 or (output.open is not None and output.open.any()))


def _own_check(outputs: Sequence[Expected]) -> list[str]:
    why = "Each element has its own tolerance, derived from the op's formula. It is infinite where the spec is open."
    lines = [*cpp.comment([why], "  ")]
    lines += ["  test.SetCustomOutputVerifier([&](const std::vector<OrtValue>& fetches, const std::string&) {"]
    for n, output in enumerate(outputs):
        kind, shape = name_of(output.dtype), cpp.sizes(output.value.shape)
        if kind in ("string", "bool", *_IN_PAIRS):
            raise InputError(f"`{output.name}` is {kind} and the outputs are not exact, which OpTester cannot check")
        allowed = cpp.braces(cpp.elements(allowance_around_stored(output)), "    ")
        got = f"got_{n}.Data<{cpp_name(output.dtype)}>()[i]"
        if kind in _FROM_FLOATS:
            got += ".ToFloat()"
        lines += [
            f"    const Tensor& got_{n} = fetches[{n}].Get<Tensor>();",
            f"    const std::vector<double> allowed_{n} = {allowed};",
            f"    ASSERT_EQ(got_{n}.Shape(), TensorShape(std::vector<int64_t>{shape}));",
            f"    for (size_t i = 0; i < allowed_{n}.size(); ++i) {{",
            f"      const double got = static_cast<double>({got}), expected = static_cast<double>(output_{n}[i]);",
            "      if (got == expected || (std::isnan(got) && std::isnan(expected))) continue;",
            f"      if (std::isinf(allowed_{n}[i])) continue;",
            f'      EXPECT_NEAR(got, expected, allowed_{n}[i]) << "output {n}, element " << i;',
            "    }",
        ]
    return [*lines, "  });"]


def _tolerances(names: Sequence[str], outputs: Sequence[Expected]) -> list[str]:
    why = (
        "Each pair is the tightest that admits every right result, derived from the op's formula and these inputs. "
        "It is not fitted to any runtime."
    )
    lines = []
    for name, output in zip(names, outputs):
        if is_float(output.dtype):
            flat = flat_tolerance([([output], [output])])
            lines.append(f"  test.SetOutputAbsErr({cpp.string(name)}, {cpp.real(flat.atol)});")
            lines.append(f"  test.SetOutputRelErr({cpp.string(name)}, {cpp.real(flat.rtol)});")
    return [*cpp.comment([why if lines else "These outputs are exact."], "  "), *lines]


def _allowed(outputs: Sequence[Expected]) -> list[Array]:
    """The tolerance that the exported test gives each element of each output."""

    def flat(output: Expected) -> Array:
        pair = flat_tolerance([([output], [output])])
        return np.asarray(pair.atol + pair.rtol * np.abs(output.value))

    each = any(map(_needs_own_check, outputs))
    return [allowance_around_stored(one) if each or not is_float(one.dtype) else flat(one) for one in outputs]


def _provider_of(spec: BackendSpec) -> str:
    """The execution provider that must run the test. Empty if any will do, as for a backend of another runtime."""
    provider = spec.settings.get("provider", "wasm") if spec.runtime == "ort" else ""
    return {"wasm": "CPUExecutionProvider", "webnn": ""}.get(provider, provider)


def _check_that_it_ran(provider: str) -> list[str]:
    why = "Run() skips each provider that has no kernel for these types, and passes. A second one shows which ran."
    note, condition = f"{provider or 'every provider'} lacks the kernel", f"name == {cpp.string(provider)}"
    return [
        *cpp.comment([why], "  "),
        "  bool has_run = false;",
        "  test.SetCustomOutputVerifier([&](const std::vector<OrtValue>&, const std::string& name) {",
        f"    has_run = has_run || {condition if provider else '!name.empty()'};",
        "  });",
        "  test.Run();",
        f"  ASSERT_EQ(has_run, true) << {cpp.string(note)};",
    ]


def _body(case: Case, outputs: Sequence[Expected]) -> list[str]:
    schema, by_position = case.schema, dict(zip(case.output_positions, outputs))
    if any(slot.sparse for slot in schema.inputs):
        raise InputError(f"{case.op} has a sparse input, which an exported OpTester cannot take")
    if needs_bound_buffers(case):
        raise InputError(
            f"{case.op} needs an output in the buffer of an input, and OpTester binds no buffers; use --format pytest"
        )
    if len(by_position) != len(outputs) or len(by_position) < sum(map(bool, case.outputs)):
        raise InputError("OpTester needs a model whose outputs are just those of its node")
    opsets = {one.domain: one.version for one in onnx.load_model_from_string(case.model or b"").opset_import}
    version = opsets.get(schema.domain, opsets.get("ai.onnx", 1))
    lines = [f'  OpTester test("{case.op}", {version}, {"kMSDomain" if schema.domain else "kOnnxDomain"});']
    if any(given and given.symbolic_axes and not given.constant for given in case.inputs):
        lines += ["  test.AddShapeToTensorData(false);  // the model's shapes are symbolic"]
    lines += [_attribute(name, value, schema.attributes[name].type) for name, value in sorted(case.attributes.items())]
    for n, given in enumerate(case.inputs):
        if given is None:
            lines.append("  test.AddOptionalInputEdge<float>();")
        else:
            lines += _tensor("AddInput", given.name, given.value, f"input_{n}", ", true" if given.constant else "")
    names, ordered = [name for name in case.outputs if name], [by_position[n] for n in sorted(by_position)]
    for position, name in enumerate(case.outputs):
        if name:
            lines += _tensor("AddOutput", name, by_position[position].rounded(), f"output_{names.index(name)}")
        else:
            lines.append("  test.AddOptionalOutputEdge<float>();")
    lines += _own_check(ordered) if any(map(_needs_own_check, ordered)) else _tolerances(names, ordered)
    return [*lines, "  test.Run();"]


def files(prepared: Prepared) -> tuple[dict[str, bytes], Allowed]:
    """The test's source file, and the tolerance that it gives each element.

    OpTester builds a model of one node for each data set, so the test cannot show a fault that needs a consumer or an
    earlier run.
    """
    if isinstance(prepared.cases[0], GraphCase):
        raise InputError("OpTester takes one node, and this case is a graph; use --format pytest or openvino")
    lines = [_HEAD, *cpp.comment(prepared.origin)]
    for number, (case, outputs) in enumerate(zip(prepared.cases, prepared.outputs)):
        name = "".join(word.capitalize() for word in prepared.name.split("_"))
        if number:
            name += f"Set{number}"
        lines += [f"TEST({case.op}ConformanceTest, {name}) {{", *_body(case, outputs)]
        lines += [*_check_that_it_ran(_provider_of(prepared.spec)), "}", ""]
    lines += ["}  // namespace test", "}  // namespace onnxruntime", ""]
    return {f"{prepared.name}_test.cpp": "\n".join(lines).encode()}, [*map(_allowed, prepared.outputs)]
