"""Conversions, products and row-wise ops."""

from backends.oracle.attention import rules
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import layer_normalized
from backends.oracle.core.nonlinear import gelu
from backends.oracle.core.quantization import dequantize, integer_matmul, quantize
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.ordered.layouts import (
    COL,
    COL4_4R2_8C,
    COL32,
    COL32_2R_4R4,
    ROW,
    check_order,
    from_order,
    to_order,
    weights_from_order,
)
from generators.dtypes import Array

_FLOAT_TYPES = {1: "float32", 10: "float16"}


def to_int8(x: Bounded, scale: Bounded | float = 1.0) -> Bounded:
    return quantize(x, scale, None, "int8")


def product_in_steps(a: Array, scale_a: Bounded, b: Array, scale_b: Bounded, step: Bounded) -> Bounded:
    return integer_matmul(Bounded(a), None, b, None) * (scale_a * scale_b / step)


def check_steps(node: Validity, *names: str) -> None:
    """Scales that results are divided by."""
    node.scalar(*names)
    for name in filter(node.has, names):
        node.check(node[name].item() != 0, f"`{name}` must not be 0")


def _check_conversion(node: Validity) -> None:
    for attribute in ("order_input", "order_output"):
        check_order(node, attribute, node["input"].shape)
    node.computes(node["input"].size)


@validity_of("QuantizeWithOrder")
def _quantize_with_order(node: Validity) -> None:
    _check_conversion(node)
    check_steps(node, "scale_input")


@formula
def QuantizeWithOrder(input: Bounded, scale_input: Bounded, *, order_input: int, order_output: int) -> Bounded:
    return to_order(to_int8(input.rearranged(lambda array: from_order(array, order_input)), scale_input), order_output)


@validity_of("DequantizeWithOrder")
def _dequantize_with_order(node: Validity) -> None:
    _check_conversion(node)
    node.one_of("to", *_FLOAT_TYPES)
    node.scalar("scale_input")


@formula
def DequantizeWithOrder(input: Array, scale_input: Bounded, *, order_input: int, order_output: int, to: int) -> Output:
    values = dequantize(from_order(input, order_input), scale_input, None)
    return Output(to_order(values, order_output), dtype=_FLOAT_TYPES[to])


@validity_of("QOrderedGelu")
def _q_ordered_gelu(node: Validity) -> None:
    for attribute in ("order_X", "order_Y"):
        check_order(node, attribute, node["X"].shape)
    if {"order_X", "order_Y"} <= node.case.attributes.keys():
        node.require("order_X == order_Y")
    node.scalar("scale_X")
    check_steps(node, "scale_Y")
    node.computes(node["X"].size)


@formula
def QOrderedGelu(X: Array, scale_X: Bounded, scale_Y: Bounded, *, order_X: int = ROW, order_Y: int = ROW) -> Bounded:
    """The two orders are the same, so no element moves."""
    return to_int8(gelu(dequantize(X, scale_X, None)), scale_Y)


@validity_of("QOrderedLayerNormalization")
def _q_ordered_layer_normalization(node: Validity) -> None:
    shape = node["X"].shape
    check_order(node, "order_X", shape)
    node.require("order_X == order_Y")
    node.at_least(0, "epsilon")
    node.let(normalized=shape[node.axis("axis", len(shape)) :])
    for name in ("scale", "B"):
        node.shape(name, "*normalized", "prod(normalized)")
    node.scalar("scale_X")
    check_steps(node, "scale_Y")
    node.computes(*shape)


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


@validity_of("QOrderedMatMul")
def _q_ordered_matmul(node: Validity) -> None:
    node.one_of("order_B", COL, COL4_4R2_8C, COL32_2R_4R4)
    order = ROW if node.order_B == COL else COL32
    node.check(node.order_A == order, f"`order_A` must be {order} when `order_B` is {node.order_B}")
    node.require("order_Y == order_A")
    if node.shape("A", "batch, M, K", "M, K"):
        node.let(batch=1)
    node.shape("B", "K, N", "batch | 1, K, N")
    node.shape("C", "M, N", "batch | 1, M, N")
    check_order(node, "order_A", (node.M, node.K))
    check_order(node, "order_B", (node.K, node.N), weights=True)
    check_order(node, "order_Y", (node.M, node.N))
    node.scalar("scale_A", "scale_C")
    node.shape("scale_B", "", "1", "N")
    check_steps(node, "scale_Y")
    node.shape("bias", "N")
    if order == COL32:
        rules.check_absent(node, "in the tiled orders", "bias")
    if node.has("C"):
        rules.check_given(node, "with `C`", "scale_C")
    node.computes(node.batch, node.M, node.N)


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
