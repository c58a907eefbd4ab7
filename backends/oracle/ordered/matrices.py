"""Conversions, products and row-wise ops."""

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.evaluation import formula
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import layer_normalized
from backends.oracle.core.nonlinear import gelu
from backends.oracle.core.quantization import dequantize, integer_matmul, quantize
from backends.oracle.ordered.layouts import ROW, from_order, to_order, weights_from_order
from generators.dtypes import Array

_FLOAT_TYPES = {1: "float32", 10: "float16"}


def to_int8(x: Bounded, scale: Bounded | float = 1.0) -> Bounded:
    return quantize(x, scale, None, "int8")


def product_in_steps(a: Array, scale_a: Bounded, b: Array, scale_b: Bounded, step: Bounded) -> Bounded:
    return integer_matmul(Bounded(a), None, b, None) * (scale_a * scale_b / step)


@formula
def QuantizeWithOrder(input: Bounded, scale_input: Bounded, *, order_input: int, order_output: int) -> Bounded:
    return to_order(to_int8(input.rearranged(lambda array: from_order(array, order_input)), scale_input), order_output)


@formula
def DequantizeWithOrder(input: Array, scale_input: Bounded, *, order_input: int, order_output: int, to: int) -> Output:
    values = dequantize(from_order(input, order_input), scale_input, None)
    return Output(to_order(values, order_output), dtype=_FLOAT_TYPES[to])


@formula
def QOrderedGelu(X: Array, scale_X: Bounded, scale_Y: Bounded, *, order_X: int = ROW, order_Y: int = ROW) -> Bounded:
    """The two orders are the same, so no element moves."""
    return to_int8(gelu(dequantize(X, scale_X, None)), scale_Y)


@formula
def QOrderedLayerNormalization(
    X: Array,
    scale_X: Bounded,
    scale: Bounded,
    B: Bounded | None,
    scale_Y: Bounded,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    order_X: int = ROW,
    order_Y: int = ROW,
) -> Bounded:
    x, shape = dequantize(from_order(X, order_X), scale_X, None), X.shape[axis:]
    beta = None if B is None else B.reshape(*shape)
    normalized = layer_normalized(x, scale.reshape(*shape), beta, epsilon, tuple(range(-len(shape), 0)))
    return to_order(to_int8(normalized, scale_Y), order_Y)


@formula
def QOrderedMatMul(
    A: Array,
    scale_A: Bounded,
    B: Array,
    scale_B: Bounded,
    scale_Y: Bounded,
    bias: Bounded | None,
    C: Array | None,
    scale_C: Bounded | None,
    *,
    order_A: int,
    order_B: int,
    order_Y: int,
) -> Bounded:
    steps = product_in_steps(from_order(A, order_A), scale_A, weights_from_order(B, order_B), scale_B, scale_Y)
    if bias is not None:
        steps = steps + bias / scale_Y
    if C is not None and scale_C is not None:
        steps = steps + dequantize(from_order(C, order_Y), scale_C / scale_Y, None)
    return to_order(to_int8(steps).reshape(*A.shape[:-1], B.shape[-1]), order_Y)
