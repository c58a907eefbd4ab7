"""The formulas of the standard ops, as graphs use them.

Floats come as Bounded, and integers as arrays, or as Bounded where a rounding before them could have gone both ways.
A result has the dtype of the first input, unless it is an Output with another. `opset` is given to those that ask.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from backends.oracle.convolution import convolve
from backends.oracle.core import functions as f
from backends.oracle.core import nonlinear
from backends.oracle.core.bounded import Bounded, bounded, rounded
from backends.oracle.core.context import current
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import biased, standardized
from backends.oracle.core.quantization import quantize, round_to_even
from backends.oracle.core.windows import windows
from generators.dtypes import Array, DType, integer_range, is_float, is_integer
from generators.errors import InputError

Values: TypeAlias = Bounded | Array

STANDARD: dict[str, Callable[..., Any]] = {
    "Relu": lambda x: nonlinear.relu(x) if isinstance(x, Bounded) else np.maximum(x, 0),
    "Neg": lambda x: -x,
    "Identity": lambda x: x,
    "Reciprocal": lambda x: 1 / x,
    "Erf": f.erf,
    "Exp": f.exp,
    "HardSwish": lambda x: x * nonlinear.hard_sigmoid(x, 1 / 6, 0.5),
    "Selu": lambda x, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875: gamma * nonlinear.elu(x, alpha),
    **{op: function for op, (function, _) in nonlinear.BY_NAME.items() if op not in ("Affine", "ScaledTanh", "Relu")},
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Sum": lambda *terms: functools.reduce(lambda a, b: a + b, terms),
    "MatMul": lambda a, b: a @ b,
}


def standard(formula: Callable[..., Any]) -> Callable[..., Any]:
    STANDARD[formula.__name__] = formula
    return formula


def numbers(x: Values) -> Bounded:
    return x if isinstance(x, Bounded) else Bounded(x.astype(np.float64))


def _undefined_where(wrong: Array, y: Bounded) -> Bounded:
    return Bounded(np.where(wrong, np.nan, y.value), y.radius)


@standard
def Div(a: Any, b: Any) -> Values:
    if isinstance(a, Bounded):
        return a / b  # type: ignore[no-any-return]
    return (
        np.asarray(np.abs(a) // np.abs(b) * np.sign(a) * np.sign(b))
        if b.all()
        else Bounded(np.full(np.broadcast(a, b).shape, np.nan))
    )


@standard
def Gelu(x: Bounded, *, approximate: str = "none") -> Bounded:
    """The function that defines the tanh form has its constants in float32, whatever the type of `x`."""
    return nonlinear.gelu(x) if approximate == "none" else nonlinear.fast_gelu(x).widened(2**-26 * np.abs(x.value))


@standard
def Softplus(x: Bounded) -> Bounded:
    """Kernels may take it as x + log(1 + exp(-x)), whose terms cancel where x is negative."""
    softplus: Bounded = nonlinear.BY_NAME["Softplus"][0](x)
    return softplus.widened(2 * current().arithmetic.unit * np.maximum(-x.value, 0))


@standard
def Sqrt(x: Bounded) -> Bounded:
    return _undefined_where(x.value < x.radius, f.sqrt(x))


@standard
def Pow(x: Values, y: Values) -> Bounded:
    """Kernels take exp(y log x), which costs accuracy in proportion to that exponent."""
    x, y = numbers(x), numbers(y)
    corners = [np.power(base, exponent) for base in x.ends()[::2] for exponent in y.ends()[::2]]
    value = np.power(x.value, y.value)
    radius = np.max([np.abs(corner - value) for corner in corners], axis=0)
    radius = np.where(
        np.abs(x.value) < x.radius, np.maximum(radius, np.where(y.value < 0, np.inf, np.abs(value))), radius
    )
    units = f.FUNCTION_UNITS + 2 * np.abs(np.log(np.where(value, np.abs(value), 1)))
    power = Bounded(value, np.nan_to_num(radius, nan=np.inf))
    return _undefined_where(np.isnan(radius), power.widened(rounded(value, 1e-300).radius * units))


@standard
def Clip(x: Values, low: Values | None = None, high: Values | None = None, **bounds: float) -> Bounded:
    """Before opset 11 the bounds are attributes."""
    least, most = (
        numbers(one) if one is not None else bounds.get(name, limit)
        for one, name, limit in ((low, "min", -np.inf), (high, "max", np.inf))
    )
    return f.clip(numbers(x), least, most)


@standard
def Cast(x: Values, *, to: int, **_: Any) -> Output:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype.kind in "Oc" or (is_float(dtype) and dtype.itemsize == 1):
        raise InputError(f"the oracle of graphs has no Cast to {dtype}")
    if is_float(dtype):
        return Output(bounded(numbers(x).value).widened(numbers(x).radius), dtype=dtype)
    if not isinstance(x, Bounded):
        return Output(x.astype(dtype), dtype=dtype)
    return Output(f.monotone(np.trunc, x) if is_integer(dtype) else x.value != 0, dtype=dtype)


@standard
def Constant(*, value: TensorProto | None = None, **other: Any) -> Output:
    if value is None and not other.keys() & {"value_float", "value_floats", "value_int", "value_ints"}:
        raise InputError(f"the oracle of graphs has no Constant with {', '.join(other)}")
    name, stated = next(iter(other.items()), ("", 0))
    array = numpy_helper.to_array(value) if value else np.array(stated, np.int64 if "int" in name else np.float32)
    return Output(numbers(array) if is_float(array.dtype) else array, dtype=array.dtype)


def _reduced_axes(
    x: Values, given: Array | None, axes: Sequence[int] = (), noop_with_empty_axes: int = 0
) -> tuple[int, ...]:
    return tuple(axes if given is None else given.tolist()) or (() if noop_with_empty_axes else tuple(range(x.ndim)))


@standard
def ReduceSum(x: Values, given: Array | None = None, *, keepdims: int = 1, **stated: Any) -> Any:
    return x.sum(_reduced_axes(x, given, **stated), keepdims=bool(keepdims))


@standard
def ReduceMean(x: Values, given: Array | None = None, *, keepdims: int = 1, **stated: Any) -> Bounded:
    return numbers(x).mean(_reduced_axes(x, given, **stated), bool(keepdims))


@standard
def Softmax(x: Bounded, *, opset: int, axis: int | None = None) -> Bounded:
    if opset >= 13:
        return f.softmax(x, -1 if axis is None else axis)
    return f.softmax(x.reshape(math.prod(x.shape[: 1 if axis is None else axis]), -1)).reshape(*x.shape)


@standard
def LayerNormalization(
    x: Bounded,
    scale: Bounded,
    bias: Bounded | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Bounded, Output, Output]:
    """The statistics may be taken in the `stash_type`, even where that is narrower than the input's."""
    stash = helper.tensor_dtype_to_np_dtype(stash_type)
    with f.in_arithmetic(stash):
        values, *statistics = standardized(
            f.stored(bounded(x.value)).widened(x.radius), epsilon, tuple(range(axis % x.ndim, x.ndim))
        )
    y = f.stored(f.stored(values) * scale)
    mean, inverse_deviation = (Output(one, dtype=stash) for one in statistics)
    return y if bias is None else y + bias, mean, inverse_deviation


@standard
def BatchNormalization(
    x: Bounded, *statistics: Bounded, epsilon: float = 1e-5, training_mode: int = 0, **_: Any
) -> Bounded:
    """As the product and the sum that kernels make of it, whose terms round apart."""
    if training_mode:
        raise InputError("the oracle of graphs has no training mode")
    scale, bias, mean, variance = (one.reshape(-1, *[1] * (x.ndim - 2)) for one in statistics)
    factor = f.stored(scale / f.stored(Sqrt(f.stored(variance + epsilon))))
    return f.stored(x * factor) + f.stored(bias - f.stored(mean * factor))


@standard
def Gemm(
    a: Bounded,
    b: Bounded,
    c: Bounded | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Bounded:
    """From opset 29, A may have any rank."""
    a, b = a.moveaxis(-1, -2) if transA and a.ndim > 1 else a, b.transpose() if transB else b
    product = a @ (b if alpha == 1 else f.stored(b * alpha))
    return biased(product, None if c is None or not beta else f.stored(c * beta), a.shape[-1])


@standard
def Conv(x: Bounded, w: Bounded, bias: Bounded | None = None, **geometry: Any) -> Bounded:
    return convolve(x, w, bias, **geometry).moveaxis(-1, 1)


@standard
def MaxPool(x: Values, *, storage_order: int = 0, **geometry: Any) -> tuple[Bounded, Output]:
    """An index is open where another element of the window could be as large."""
    x, sliding = numbers(x), windows(x.shape[2:], **geometry)
    low, taps, high = (sliding.gather(end, -np.inf) for end in x.ends())
    shape, place = (*x.shape[:2], *sliding.shape), sliding.index[np.arange(taps.shape[2]), taps.argmax(-1)]
    if storage_order:
        place = np.ravel_multi_index(np.unravel_index(place, x.shape[2:]), x.shape[2:], order="F")
    index = place + np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], 1) * math.prod(x.shape[2:])
    tied = (high >= low.max(-1, keepdims=True)).sum(-1) > 1
    y = Bounded(taps.max(-1), np.nan_to_num(np.maximum(high.max(-1) - taps.max(-1), taps.max(-1) - low.max(-1))))
    return _undefined_where(sliding.empty, y.reshape(*shape)), Output(
        Bounded(index, tied * x.size).reshape(*shape), dtype=np.int64
    )


@standard
def AveragePool(x: Bounded, *, count_include_pad: int = 0, **geometry: Any) -> Bounded:
    sliding = windows(x.shape[2:], **geometry)
    counts = (sliding.inside_padding if count_include_pad else sliding.inside).sum(-1)
    means: Bounded = x.rearranged(sliding.gather).sum(-1) / counts
    return means.reshape(*x.shape[:2], *sliding.shape)


@standard
def GlobalAveragePool(x: Bounded) -> Bounded:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


def _along(parameter: Array, shape: Sequence[int], axis: int, block_size: int) -> Array:
    """A scale or zero point for the tensor, for each index of an axis, or for each block along it."""
    if block_size:
        return parameter.take(np.arange(shape[axis]) // block_size, axis)
    return parameter.reshape(() if parameter.size == 1 else (-1, *[1] * (len(shape) - 1 - axis % len(shape))))


@standard
def QuantizeLinear(
    x: Values,
    scale: Bounded,
    zero: Array | None = None,
    *,
    dtypes: Sequence[DType],
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    **_: Any,
) -> Output:
    dtype = dtypes[2] if zero is not None else helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8)
    if not is_integer(dtype):
        raise InputError(f"the oracle of graphs does not quantize to {dtype}")
    along = functools.partial(_along, shape=x.shape, axis=axis, block_size=block_size)
    steps = f.stored(numbers(x) / scale.rearranged(along))
    return Output(quantize(steps, 1, None if zero is None else along(zero), dtype), dtype=dtype)


@standard
def DequantizeLinear(
    x: Values,
    scale: Bounded,
    zero: Values | None = None,
    *,
    dtypes: Sequence[DType],
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Output:
    """Kernels may make the codes unsigned, and scale them and the zero point apart."""
    along = functools.partial(_along, shape=x.shape, axis=axis, block_size=block_size)
    step, dtype = scale.rearranged(along), helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else dtypes[1]
    codes, offset = numbers(x), Bounded(0) if zero is None else numbers(zero).rearranged(along)
    if current().values_only:
        return Output(Bounded((codes.value - offset.value) * step.value), dtype=dtype)
    least = integer_range(dtypes[0])[0] if is_integer(dtypes[0]) and dtypes[0].itemsize == 1 else 0
    apart = (
        current().arithmetic.unit * (np.abs(codes.value - least) + np.abs(offset.value - least)) * np.abs(step.value)
    )
    return Output((f.stored(codes - offset) * step).widened(2 * apart), dtype=dtype)


@standard
def DynamicQuantizeLinear(x: Bounded) -> tuple[Output, Bounded, Output]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255
    zero = round_to_even(-low / scale)
    steps = round_to_even(x / scale)
    codes = f.clip(Bounded(steps.value + zero.value, steps.radius + zero.radius), 0, 255)
    return Output(codes, dtype=np.uint8), scale, Output(zero, dtype=np.uint8)
