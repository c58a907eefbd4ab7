"""The standard ops that multiply integers."""

from typing import Any

import numpy as np

from backends.oracle import convolution
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.core.quantization import centered, integer_matmul, overflows_in_int16, quantize
from backends.oracle.graphs.standard import Values, numbers, standard, value_of
from generators.dtypes import Array
from generators.errors import InputError


def _certain(*operands: Any) -> list[Any]:
    if any(isinstance(one, Bounded) for one in operands):
        raise InputError("the integers of a product lie at a tie of an earlier rounding")
    return [np.zeros(()) if one is None else one.reshape(()) if one.size == 1 else one for one in operands]


def _exact(sums: Bounded) -> Output:
    return Output(Bounded(sums.value), dtype=np.int32)


@standard
def MatMulInteger(a: Values, b: Values, a_zero: Values | None = None, b_zero: Values | None = None) -> Output:
    def centered(codes: Bounded, zero: Bounded) -> Bounded:
        return Bounded(codes.value - zero.value, codes.radius + zero.radius)

    of_a, of_b = (Bounded(0) if zero is None else numbers(zero) for zero in (a_zero, b_zero))
    of_a, of_b = (one.reshape() if one.size == 1 else one for one in (of_a, of_b))
    of_a = of_a[:, None] if of_a.ndim == 1 else of_a
    left = centered(numbers(a), of_a)
    if not isinstance(b, Bounded) and of_b.is_exact:
        weights = b.astype(np.float64)
        weights -= of_b.value
        radius = 0 if left.is_exact else left.radius @ np.abs(weights)
        sums = integer_matmul(left, of_a.value, b, of_b.value).value if overflows_in_int16(b) else left.value @ weights
        return Output(Bounded(sums, radius), dtype=np.int32)
    right = centered(numbers(b), of_b)
    radius = left.radius @ (np.abs(right.value) + right.radius) + np.abs(left.value) @ right.radius
    return Output(Bounded(left.value @ right.value, radius), dtype=np.int32)


@standard
def ConvInteger(
    x: Values, w: Values, x_zero: Values | None = None, w_zero: Values | None = None, **geometry: Any
) -> Output:
    _certain(x, w)
    of_x, of_w = _certain(x_zero, w_zero)
    return _exact(convolution.convolve_integers(value_of(x), of_x, value_of(w), of_w, **geometry).moveaxis(-1, 1))


@standard
def QLinearConv(*operands: Any, **geometry: Any) -> Output:
    _certain(operands[0], operands[2])
    with_bias: Any = (*operands, None)[:9]
    return Output(convolution.QLinearConv(*with_bias, **geometry), dtype=operands[7].dtype)


@standard
def QLinearMatMul(
    a: Values, a_scale: Bounded, a_zero: Array, b: Values, b_scale: Bounded, b_zero: Array, scale: Bounded, zero: Array
) -> Output:
    _certain(a, b)
    a, b = value_of(a), value_of(b)
    of_a, of_b, of_y = _certain(a_zero, b_zero, zero)
    of_a, a_scale = (of_a[:, None], a_scale[:, None]) if of_a.ndim == 1 else (of_a, a_scale)
    sums = integer_matmul(Bounded(centered(a, of_a)), of_a, b, of_b)
    return Output(quantize(sums * (a_scale * b_scale), scale, of_y, zero.dtype), dtype=zero.dtype)
