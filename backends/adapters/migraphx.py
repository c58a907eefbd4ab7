"""MIGraphX through its C API, on the `gpu` target where there is one, and otherwise on `ref`."""

import contextlib
import ctypes
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from ._common import COMMON_INTERNAL_ERRORS, COMMON_REFUSALS, IN_FLOAT16, MissingOp, matches
from ._protobuf import find

# A message that matches one of these is a clean refusal. Any other is an internal error on a valid model.
REFUSALS = [
    *COMMON_REFUSALS,
    r"can't accept input with|input (`value` )?must be constant",
    r"Wrong number of inputs provided",  # the parser knows an older schema
]
CLUTTER = [r"^.*Error: ", r"\S+\.[ch]pp:\d+: \S+ ", r"\b0x[0-9a-f]{6,}"]
# migraphx_shape_datatype_t from bool on: the dtypes that hold their bits.
DTYPES = ["?", "f2", "f4", "f8", "u1", "i1", "u2", "i2", "i4", "i8", "u4", "u8", "u1", "u1", "u1", "u2", "u1"]

SETTINGS: dict[str, Any] = {"library": "libmigraphx_c.so.3", "target": "gpu" if Path("/dev/kfd").exists() else "ref"}
api: Any = None
first_dtype = 0  # the number of bool, which moved when fp4x2 was put before it


class Handle(c_void_p):
    """An object of the C API that is ours to destroy."""

    def __init__(self, kind: str, constructor: str, *arguments: Any) -> None:
        super().__init__()
        self.kind = kind
        _call(constructor, byref(self), *arguments)

    def __del__(self) -> None:
        if self.value:
            getattr(api, f"migraphx_{self.kind}_destroy")(self)


def version() -> str:
    """The C API has no call for it, but the core library's name holds it: libmigraphx.so.2014000 is 2.14.0."""
    found = re.search(r"libmigraphx\.so\.(\d+)(\d{3})(\d{3})", Path("/proc/self/maps").read_text(encoding="utf-8"))
    return ".".join(str(int(part)) for part in found.groups()) if found else ""


def _trades() -> dict[str, list[str]]:
    return IN_FLOAT16


def configure(settings: dict[str, Any]) -> None:
    global api, first_dtype
    SETTINGS.update(settings)
    api = ctypes.CDLL(SETTINGS["library"])
    first_dtype = 2 if _get(c_size_t, "shape_bytes", _new("shape", 3, _sizes([1]), c_size_t(1))).value == 2 else 1
    with _errors_from_stderr():
        _new("target", SETTINGS["target"].encode())


def load(model: bytes) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    """MIGraphX fixes symbolic sizes as it parses, so the model is compiled once the inputs' shapes are known."""
    if api is None:
        configure({})
    programs: dict[object, Handle] = {}
    # MIGraphX has no rank 0, and gives a scalar the shape [1]. These are the graph's outputs with an empty shape.
    scalars = {index for index, output in enumerate(find(model, 7, 12)) if find(output, 2, 1, 2) == [b""]}

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        if any(array.dtype.kind == "c" for array in inputs.values()):
            raise NotImplementedError("the C API has no complex types")
        shapes = tuple((name, array.shape) for name, array in inputs.items())
        with _errors_from_stderr():
            if shapes not in programs:
                programs[shapes] = _compile(model, dict(shapes))
            outputs = _run(programs[shapes], inputs)
        return [each.reshape(()) if n in scalars and each.shape == (1,) else each for n, each in enumerate(outputs)]

    return run


def _compile(model: bytes, shapes: dict[str, tuple[int, ...]]) -> Handle:
    parsing, compiling = _new("onnx_options"), _new("compile_options")
    for name, shape in shapes.items():
        if shape:
            _call("onnx_options_set_input_parameter_shape", parsing, name.encode(), _sizes(shape), c_size_t(len(shape)))
    program = Handle("program", "parse_onnx_buffer", model, c_size_t(len(model)), parsing)
    _call("compile_options_set_offload_copy", compiling, c_bool(True))
    _call("compile_options_set_fast_math", compiling, c_bool(False))
    _call("program_compile", program, _new("target", SETTINGS["target"].encode()), compiling)
    return program


def _run(program: Handle, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    shapes = Handle("program_parameter_shapes", "program_get_parameter_shapes", program)
    names = (c_char_p * _get(c_size_t, "program_parameter_shapes_size", shapes).value)()
    _call("program_parameter_shapes_names", names, shapes)
    parameters, arrays = _new("program_parameters"), []
    for name in names:
        shape, array = _get(c_void_p, "program_parameter_shapes_get", shapes, name), inputs[name.decode()]
        size = _get(c_size_t, "shape_bytes", shape).value
        if size != array.nbytes:
            raise RuntimeError(f"the program takes {size} bytes for an input of shape {list(array.shape)}")
        arrays.append(np.ascontiguousarray(array))
        _call("program_parameters_add", parameters, name, _new("argument", shape, c_void_p(arrays[-1].ctypes.data)))
    results = Handle("arguments", "program_run", program, parameters)
    count = _get(c_size_t, "arguments_size", results).value
    return [_as_array(_get(c_void_p, "arguments_get", results, c_size_t(index))) for index in range(count)]


def _as_array(argument: c_void_p) -> np.ndarray:
    shape = _get(c_void_p, "argument_shape", argument)
    number = _get(c_int, "shape_type", shape).value - first_dtype
    if not 0 <= number < len(DTYPES):
        raise NotImplementedError("the C API cannot return a tuple or a 4-bit tensor")
    dtype, lengths, strides = np.dtype(DTYPES[number]), _list("shape_lengths", shape), _list("shape_strides", shape)
    if 0 in lengths:
        return np.empty(lengths, dtype)
    data = ctypes.string_at(_get(c_void_p, "argument_buffer", argument), _get(c_size_t, "shape_bytes", shape).value)
    return np.ndarray(lengths, dtype, data, strides=[stride * dtype.itemsize for stride in strides])


class CallFailed(Exception):
    pass


def _call(function: str, *arguments: Any) -> None:
    if getattr(api, f"migraphx_{function}")(*arguments):
        raise CallFailed(f"migraphx_{function} failed")


def _new(kind: str, *arguments: Any) -> Handle:
    return Handle(kind, f"{kind}_create", *arguments)


def _get(result_type: Any, function: str, *arguments: Any) -> Any:
    result = result_type()
    _call(function, byref(result), *arguments)
    return result


def _list(function: str, shape: c_void_p) -> list[int]:
    values, count = POINTER(c_size_t)(), c_size_t()
    _call(function, byref(values), byref(count), shape)
    return list(values[: count.value])


def _sizes(values: Any) -> Any:
    return (c_size_t * len(values))(*values)


@contextlib.contextmanager
def _errors_from_stderr() -> Iterator[None]:
    """The C API returns only a status, and prints the reason."""
    with tempfile.TemporaryFile() as printed:
        stderr = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            yield
        except CallFailed as failure:
            printed.seek(0)
            raise _translated(printed.read().decode("utf-8", "replace") or str(failure)) from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _translated(text: str) -> Exception:
    message = " ".join(text.split())
    for pattern in CLUTTER:
        message = re.sub(pattern, "", message)
    if "Unknown operator" in message:
        return MissingOp(message)
    is_refusal = matches(REFUSALS, message) and not matches(COMMON_INTERNAL_ERRORS, message)
    return NotImplementedError(message) if is_refusal else RuntimeError(message)
