"""ONNX element types as NumPy dtypes, and the form in which adapters see those that NumPy lacks."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

_NUMPY_NAMES = {
    "float": "float32",
    "double": "float64",
    "string": "object",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float8e8m0": "float8_e8m0fnu",
    "float4e2m1": "float4_e2m1fn",
}


def from_onnx_name(name: str) -> DType:
    return np.dtype(_NUMPY_NAMES.get(name, name))


@cache  # dtype.name is computed in Python, and slow enough to show in a profile
def name_of(dtype: DType) -> str:
    return "string" if dtype.kind in "OU" else dtype.name


@cache
def is_float(dtype: DType) -> bool:
    return "float" in name_of(dtype)


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in name_of(dtype)


@cache
def bits_of(dtype: DType) -> int:
    """The bits that one element takes in an ONNX file, where narrow types are packed."""
    if dtype.type.__module__ != "ml_dtypes":
        return 8 * dtype.itemsize
    return int(ml_dtypes.finfo(dtype).bits if is_float(dtype) else ml_dtypes.iinfo(dtype).bits)


@cache
def is_sub_byte(dtype: DType) -> bool:
    return bits_of(dtype) < 8


@cache
def largest_float(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)


@cache
def integer_range(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


def adapter_dtype(dtype: DType) -> DType:
    """Adapters know NumPy alone: other floats travel as raw bits, and narrow integers one to a byte."""
    if dtype.type.__module__ != "ml_dtypes":
        return dtype
    if is_float(dtype):
        return np.dtype(f"uint{8 * dtype.itemsize}")
    return np.dtype(np.uint8 if name_of(dtype).startswith("u") else np.int8)


def to_adapter(array: Array) -> Array:
    carrier = adapter_dtype(array.dtype)
    if carrier is array.dtype:
        return array
    return array.view(carrier) if is_float(array.dtype) else array.astype(carrier)


def from_adapter(array: Array, dtype: DType) -> Array:
    """Undo `to_adapter`. An array that is not in the adapters' form of `dtype` is left as it is."""
    if array.dtype.kind == "U" and dtype.kind == "O":
        return array.astype(object)
    if array.dtype == dtype or array.dtype != adapter_dtype(dtype):
        return array
    if is_float(dtype):
        return array.view(dtype)
    narrowed = array.astype(dtype)
    return narrowed if np.array_equal(narrowed.astype(array.dtype), array) else array
