"""The standard ops that change a type: casts, quantization and dequantization."""

import functools
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import current, values_only
from backends.oracle.core.expected import Output
from backends.oracle.core.quantization import quantize, round_to_even
from backends.oracle.graphs.standard import (
    Values,
    could_be_zero,
    exact,
    moved,
    numbers,
    require,
    standard,
    truth,
    undefined_where,
)
from generators.dtypes import Array, DType, integer_range, is_float, is_integer, is_sub_byte, name_of


def _to_small_float(x: Bounded, dtype: DType, saturate: int, opset: int) -> Bounded:
    """To a float of 8 bits or fewer. Those of fewer have neither NaN nor infinity, and so always saturate."""
    require("e8m0" not in name_of(dtype), f"rounding to {dtype}")
    if "fnuz" in name_of(dtype) and opset < 24:  # the spec changed what an infinity becomes
        x = undefined_where(np.isinf(x.value), x)
    largest = float(ml_dtypes.finfo(dtype).max)
    saturates = saturate or ml_dtypes.finfo(dtype).bits < 8
    y = f.round_trip(f.clip(x, -largest, largest) if saturates else x, dtype)
    return undefined_where(np.isnan(x.value) | (np.isinf(y.value) & (x.radius > 0)), y)


def _converted(x: Values, source: DType, dtype: DType, saturate: int, opset: int) -> Output:
    if source == dtype and not (is_float(dtype) and dtype.itemsize == 1):
        return Output(x, dtype=dtype)
    require(not {source.kind, dtype.kind} & {"O", "c"}, f"a cast from {name_of(source)} to {name_of(dtype)}")
    if is_float(dtype) and dtype.itemsize == 1:
        return Output(_to_small_float(numbers(x), dtype, saturate, opset), dtype=dtype)
    if is_float(dtype):
        x = numbers(x)
        return Output(bounded(x.value).widened(x.radius), dtype=dtype)
    if not isinstance(x, Bounded):
        return Output((x.astype(np.int8) if is_sub_byte(source) else x).astype(dtype), dtype=dtype)
    if not is_integer(dtype):
        return truth(x.value != 0, could_be_zero(x))
    return Output(f.monotone(np.trunc, x), dtype=dtype)


@exact
def Cast(
    x: Values, *, to: int, saturate: int = 1, round_mode: str = "up", dtypes: Sequence[DType], opset: int
) -> Output:
    """`round_mode` is only for float8e8m0."""
    return _converted(x, dtypes[0], helper.tensor_dtype_to_np_dtype(to), saturate, opset)


@exact
def CastLike(
    x: Values, like: Values, *, saturate: int = 1, round_mode: str = "up", dtypes: Sequence[DType], opset: int
) -> Output:
    return _converted(x, dtypes[0], dtypes[1], saturate, opset)


def _along(parameter: Array, shape: Sequence[int], axis: int, block_size: int) -> Array:
    """A scale or zero point for the tensor, for each index of an axis, or for each block along it."""
    if block_size:
        return parameter.take(np.arange(shape[axis]) // block_size, axis)
    return parameter.reshape(() if parameter.size == 1 else (-1, *[1] * (len(shape) - 1 - axis % len(shape))))


@exact
def QuantizeLinear(
    x: Values,
    scale: Bounded,
    zero: Values | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    dtypes: Sequence[DType],
    opset: int,
) -> Output:
    """The division has the type of the scale, unless `precision` names another."""
    dtype = dtypes[2] if zero is not None else helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8)
    along = functools.partial(_along, shape=x.shape, axis=axis, block_size=block_size)
    x, step = numbers(x), numbers(moved(scale, along))
    division = helper.tensor_dtype_to_np_dtype(precision) if precision else dtypes[1]
    if division != dtypes[0] and division.itemsize == 2:
        steps = f.stored(f.stored(x, division) / f.stored(step, division), division)
    else:
        steps = f.stored(x / step)
    offset = None if zero is None else numbers(moved(zero, along))
    if is_float(dtype):
        return Output(_to_small_float(steps if offset is None else steps + offset, dtype, saturate, opset), dtype=dtype)
    codes = quantize(steps, 1, None if offset is None else offset.value, dtype)
    return Output(codes if offset is None else codes.widened(offset.radius), dtype=dtype)


@standard
def DequantizeLinear(
    x: Values,
    scale: Bounded,
    zero: Values | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    dtypes: Sequence[DType],
) -> Output:
    """Kernels may make the codes unsigned, and scale them and the zero point apart."""
    along = functools.partial(_along, shape=x.shape, axis=axis, block_size=block_size)
    dtype = helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else dtypes[1]
    codes, step = numbers(x), numbers(moved(scale, along))
    offset = Bounded(0) if zero is None else numbers(moved(zero, along))
    if values_only():
        return Output(Bounded((codes.value - offset.value) * step.value), dtype=dtype)
    least = integer_range(dtypes[0])[0] if is_integer(dtypes[0]) and dtypes[0].itemsize == 1 else 0
    apart = (
        current().arithmetic.unit * (np.abs(codes.value - least) + np.abs(offset.value - least)) * np.abs(step.value)
    )
    if dtype != dtypes[1]:  # the product has the output's type
        return Output((f.stored(codes - offset, dtype) * f.stored(step, dtype)).widened(2 * apart), dtype=dtype)
    return Output((f.stored(codes - offset) * step).widened(2 * apart), dtype=dtype)


@standard
def DynamicQuantizeLinear(x: Bounded) -> tuple[Output, Output, Output]:
    """For a tensor of zeros the spec divides 0 by 0, so all is open. The values are then ONNX Runtime's."""
    low, high = x.min(initial=0), x.max(initial=0)
    has_no_range = bool(low.value == high.value)
    scale = Bounded(1) if has_no_range else (high - low) / 255
    zero = round_to_even(-low / scale)
    steps = round_to_even(x / scale)
    codes = f.clip(Bounded(steps.value + zero.value, steps.radius + zero.radius), 0, 255)
    return (
        Output(codes, has_no_range, np.uint8),
        Output(scale, has_no_range, np.float32),
        Output(zero, has_no_range, np.uint8),
    )
