"""Matrix products with 8-bit or 16-bit integer operands."""

import numpy as np

from backends.oracle.core.bounded import Bounded, rounded
from backends.oracle.core.context import Diagnosis, Reading, defect, reading, the_case
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import stored
from backends.oracle.core.quantization import (
    centered,
    dequantized_weights,
    dynamic_quantized_matmul,
    integer_matmul,
    maybe_in_groups,
    quantize,
)
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.matmul import check_gemm, check_product
from backends.oracle.quantized import check_divisor
from generators.dtypes import Array

MULTIPLIES_INTEGERS = Reading("multiplies the integers")
DEQUANTIZES_FIRST = Reading("dequantizes the operands first")
SCALES_A = Reading("a 1-D `a_scale` scales the columns of A")
SCALES_Y = Reading("a 1-D `a_scale` scales the columns of Y")
SCALED_BIAS = Diagnosis("the bias is added before a scale is applied")
_BY_SCALE = {"a_scale": SCALED_BIAS.in_another_form(), "b_scale": SCALED_BIAS}
DROPS_128 = Diagnosis("a zero point of 128 is dropped")
SUBTRACTS_BIAS = Diagnosis("`bias` is subtracted")
_BYTES_PER_CODE = 16  # for a float64 copy of an integer operand, with its temporaries


def _count_codes(node: Validity) -> None:
    node.bytes += _BYTES_PER_CODE * (node["A"].size + node["B"].size)


def _check_parameter(node: Validity, name: str, operand: str, *vectors: str) -> None:
    """A scale or zero point is a scalar or one of these vectors.

    ONNX Runtime's fusions also leave one that broadcasts to its operand, with one value for all terms of a sum.
    """
    if node.has(name) and min(node[one].ndim for one in (name, "A", "B")) > 1:
        shape = list(node[operand].shape)
        shape[-1 if operand == "A" else -2] = 1
        node.broadcasts(name, shape)
    else:
        node.shape(name, "", "1", *vectors)


def _scale(scale: Bounded) -> Bounded:
    """One of shape [1] is a scalar, and must not add an axis to a product of vectors."""
    return scale.reshape() if scale.size == 1 else scale


def _zero_point(zero_point: Array | None) -> Array | None:
    return zero_point.reshape(()) if zero_point is not None and zero_point.size == 1 else zero_point


def _dequantized(codes: Array, scale: Bounded, zero_point: Array | None) -> Bounded:
    return stored(
        dequantized_weights(codes.astype(np.float64), Bounded(0 if zero_point is None else zero_point), scale)
    )


def _biased(product: Bounded, bias: Bounded | None, **scales: Bounded) -> Bounded:
    if bias is None:
        return product
    for name, scale in scales.items():
        if scale.size > 1 and defect(_BY_SCALE[name]):
            bias = bias * scale
    return stored(product) + (bias if product.ndim else bias.reshape())


def _is_dropped(zero_point: str) -> bool:
    given = the_case().inputs[the_case().schema.input_position(zero_point)]
    return bool(given and given.constant and (given.value == 128).all() and defect(DROPS_128))


def _check_quantized_product(node: Validity) -> None:
    check_product(node)
    _check_parameter(node, "b_scale", "B", "N")
    _check_parameter(node, "b_zero_point", "B", "N")
    # The fusions leave a bias its leading axes of size 1.
    node.shape("bias", *("1, " * ones + "N" for ones in range(max(len(node.product), 1))))
    _count_codes(node)


@validity_of("DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(node: Validity) -> None:
    _check_quantized_product(node)
    node.computes(node["A"].size)  # its codes


@formula
def DynamicQuantizeMatMul(
    A: Bounded, B: Array, b_scale: Bounded, b_zero_point: Array | None, bias: Bounded | None
) -> Bounded:
    return _biased(dynamic_quantized_matmul(A, B, _scale(b_scale), _zero_point(b_zero_point)), bias, b_scale=b_scale)


@validity_of("MatMulIntegerToFloat")
def _matmul_integer_to_float(node: Validity) -> None:
    _check_quantized_product(node)
    # A fusion can swap the scales, so that this is the one of `B`.
    _check_parameter(node, "a_scale", "A", "K", *(["N"] if node["b_scale"].size == 1 else []))
    _check_parameter(node, "a_zero_point", "A", "K")


@formula
def MatMulIntegerToFloat(
    A: Array,
    B: Array,
    a_scale: Bounded,
    b_scale: Bounded,
    a_zero_point: Array | None,
    b_zero_point: Array | None,
    bias: Bounded | None,
) -> Bounded:
    a_scale, b_scale = _scale(a_scale), _scale(b_scale)
    a_zero_point, b_zero_point = _zero_point(a_zero_point), _zero_point(b_zero_point)
    if a_zero_point is not None and _is_dropped("a_zero_point"):
        a_zero_point = None
    if b_zero_point is not None and _is_dropped("b_zero_point"):
        b_zero_point = None
    if bias is not None and defect(SUBTRACTS_BIAS):
        bias = -bias
    fits_y = a_scale.ndim == 1 and B.ndim > 1 and len(a_scale) == B.shape[-1]
    if a_scale.ndim == 1:  # a scale for each term cannot be taken out of the sum
        in_floats = len(a_scale) == A.shape[-1] and (not fits_y or reading(SCALES_A, SCALES_Y) == SCALES_A)
    else:
        in_floats = reading(MULTIPLIES_INTEGERS, DEQUANTIZES_FIRST) == DEQUANTIZES_FIRST
    if fits_y or not in_floats:  # for the other reading too, so that a diagnosis learns of the defects that go with it
        product = integer_matmul(Bounded(centered(A, a_zero_point)), a_zero_point, B, b_zero_point)
        Y = _biased(product * (a_scale * b_scale), bias, a_scale=a_scale, b_scale=b_scale)
    if in_floats:
        product = maybe_in_groups(_dequantized(A, a_scale, a_zero_point)) @ _dequantized(B, b_scale, b_zero_point)
        Y = _biased(product, bias)
    return Y


@validity_of("QGemm")
def _qgemm(node: Validity) -> None:
    check_gemm(node)
    node.scalar("a_scale", "a_zero_point", "y_scale", "y_zero_point")
    node.shape("b_scale", "", "1", "N")
    node.shape("b_zero_point", "", "1", "N")
    node.together("y_scale", "y_zero_point")
    check_divisor(node, "y_scale")
    _count_codes(node)


@formula
def QGemm(
    A: Array,
    a_scale: Bounded,
    a_zero_point: Array,
    B: Array,
    b_scale: Bounded,
    b_zero_point: Array,
    C: Array | None,
    y_scale: Bounded | None,
    y_zero_point: Array | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Output:
    A, B = A.T if transA else A, B.T if transB else B
    total = integer_matmul(Bounded(centered(A, a_zero_point)), a_zero_point, B, b_zero_point)
    if C is not None:
        total = rounded(total.value + C, total.radius)
    Y = total * (alpha * a_scale * b_scale)
    if y_scale is None or y_zero_point is None:
        return Output(Y if y_scale is None else Y / y_scale, dtype=np.float32)
    return Output(quantize(Y, y_scale, y_zero_point, y_zero_point.dtype), dtype=y_zero_point.dtype)


@validity_of("MatMulInteger16")
def _matmul_integer16(node: Validity) -> None:
    check_product(node)
    _count_codes(node)


@formula
def MatMulInteger16(A: Array, B: Array) -> Output:
    """The cast wraps the sums around, as a 32-bit accumulator does."""
    dtype = np.uint32 if A.dtype == B.dtype == np.uint16 else np.int32
    return Output(np.asarray(A.astype(np.int64) @ B.astype(np.int64)).astype(dtype), dtype=dtype)
