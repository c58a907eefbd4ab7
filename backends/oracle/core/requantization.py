"""The first and last steps of the QLinear ops: from codes with one scale to real numbers, and back."""

import numpy as np

from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import Diagnosis, current, defect, the_case
from backends.oracle.core.functions import monotone
from backends.oracle.core.quantization import dequantize, quantize
from generators.dtypes import Array, DType, integer_range, is_float

NARROWS_EARLY = Diagnosis("narrows to 8 bits before adding the zero point")
SATURATES_UNSIGNED = Diagnosis("saturates to uint8 without a zero point")
_THEN_SATURATES_SIGNED = SATURATES_UNSIGNED.in_another_form()  # the uint8 codes are converted to the declared type


def scalar(zero_point: Array | None) -> Array | None:
    """Models write a scalar with the shape [] or [1]."""
    return None if zero_point is None else zero_point.reshape(())


def _scales_round() -> bool:
    """If every scale is a power of two, then no order of the arithmetic rounds, and a tie is surely a tie."""
    scales = (given.value for given in the_case().inputs if given and is_float(given.value.dtype))
    return any((np.abs(np.frexp(scale)[0]) != 0.5).any() for scale in scales)


def real(codes: Array, scale: Bounded, zero_point: Array | None) -> Bounded:
    """(codes - zero_point) * scale"""
    scale = scale.reshape()
    # Kernels may scale the codes and the zero points apart and subtract late, so errors follow the whole range.
    folding = 4 * current().arithmetic.unit * 256 * np.abs(scale.value) * _scales_round()
    return dequantize(codes, scale, scalar(zero_point)).widened(folding)


def mean_of(x: Bounded, count: Array | int, axis: int | tuple[int, ...] = -1, keepdims: bool = False) -> Bounded:
    """The sum of dequantized values over `count`. Whole multiples of a power of two add up exactly."""
    total = x.sum(axis, keepdims)
    return (total if _scales_round() else bounded(total.value)) / np.maximum(count, 1)


def requantized(x: Bounded, scale: Bounded, zero_point: Array | None, dtype: DType) -> Bounded:
    scale, zero_point = scale.reshape(), scalar(zero_point)
    if zero_point is not None and defect(NARROWS_EARLY):
        return monotone(
            lambda codes: np.clip(codes + zero_point, *integer_range(dtype)), quantize(x, scale, None, dtype)
        )
    if zero_point is None and dtype == np.int8 and defect(SATURATES_UNSIGNED):
        dtype = np.dtype(np.uint8)
    if zero_point is None and dtype == np.int8 and defect(_THEN_SATURATES_SIGNED):
        return monotone(lambda codes: np.maximum(codes, 0), quantize(x, scale, None, dtype))
    return quantize(x, scale, zero_point, dtype)
