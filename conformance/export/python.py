"""Exports a pytest file that needs only NumPy and the backend's runtime."""

import base64
import textwrap
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import onnx

from backends.oracle.core.expected import Expected
from backends.secrets import without_secrets
from backends.worker_process import TELEMETRY_OFF
from conformance.case_folders import allowance_around_stored
from conformance.export.prepare import Allowed, Prepared, needs_bound_buffers
from conformance.findings.reproducer import adapter_files, written_environment
from generators.dtypes import Array, adapter_dtype, is_float
from reports.text import one_line


def _literal(array: Array) -> str:
    if array.dtype.kind == "f":  # with as few digits as its type needs
        items = [str(value) if np.isfinite(value) else f'float("{value}")' for value in array.flat]
    else:
        items = [f"complex({str(one)!r})" if isinstance(one, complex) else repr(one) for one in array.ravel().tolist()]
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > 100:
            lines.append("")
        lines[-1] += f"{item}, "
    body = "\n" + "".join(f"{' ' * 16}{line.rstrip()}\n" for line in lines) + " " * 12
    values = body if len(lines[0]) > 40 else lines[0].removesuffix(", ")
    return f'np.array([{values}], "{array.dtype}").reshape({list(array.shape)})'


def _output(output: Expected) -> dict[str, Any]:
    """The template's fields for one expected output: its dtype, values and tolerances, as Python source.

    bfloat16 and float8 come from an adapter as raw bits, which the field `table` turns into numbers.
    """
    carrier, table = adapter_dtype(output.dtype), "None"
    is_raw = is_float(output.dtype) and carrier != output.dtype
    if is_raw:
        codes = np.arange(256, dtype=np.uint8).view(output.dtype if carrier.itemsize == 1 else np.uint8)
        table = _literal(codes.astype(np.float32))
        table = table if carrier.itemsize == 1 else '(np.arange(2**16, dtype="uint32") << 16).view("float32")'
    with np.errstate(over="ignore"):
        allowed = allowance_around_stored(output)
        allowed = np.where(allowed > 0, np.nextafter(allowed.astype(np.float32), np.float32(np.inf)), np.float32(0))
    value = _literal(output.rounded().astype(np.float32 if is_raw else carrier))
    return {
        "dtype": str(carrier),
        "value": value,
        "allowed": _literal(allowed) if allowed.any() else "0",
        "table": table,
    }


def _plain_runtime(prepared: Prepared) -> str:
    """`ort` or `openvino` if the test can call that runtime in a few lines. Empty if it needs the backend's adapter."""
    spec, case = prepared.spec, prepared.cases[0]
    dtypes = [*(value.dtype for value in case.fed().values()), *(output.dtype for output in prepared.outputs[0])]
    is_plain = all(dtype.kind in "biuf" and adapter_dtype(dtype) == dtype for dtype in dtypes)
    is_plain &= not any(slot.sparse for slot in case.schema.inputs) and spec.is_built_in and not spec.settings
    is_plain &= not needs_bound_buffers(case)
    return spec.kind if is_plain and spec.kind in ("ort", "openvino") else ""


def files(prepared: Prepared) -> tuple[dict[str, bytes], Allowed]:
    model, runtime = prepared.cases[0].model or b"", _plain_runtime(prepared)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters |= {"repr": repr, "literal": _literal, "output": _output}
    text = templates.get_template("test.py.jinja").render(
        name=prepared.name,
        origin=[part for line in prepared.origin for part in textwrap.wrap(one_line(line), 118)],
        runtime=runtime,
        model=textwrap.wrap(base64.b64encode(model).decode(), 112),
        sets=[(case.feeds(), outputs) for case, outputs in zip(prepared.cases, prepared.outputs)],
        names=[info.name for info in onnx.load_model_from_string(model).graph.output],
        environment=written_environment(prepared.spec) | TELEMETRY_OFF,
        settings=without_secrets(prepared.spec.settings),
        own_adapter=prepared.own_adapter,
        adapter={} if runtime else adapter_files(prepared.spec, prepared.rewrites),
    )
    return {f"test_{prepared.name}.py": text.encode()}, [
        [*map(allowance_around_stored, some)] for some in prepared.outputs
    ]
