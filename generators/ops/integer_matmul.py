"""Matrix products with 8-bit or 16-bit integer operands."""

import numpy as np

from generators.builder import NodeBuilder
from generators.dtypes import Array, integer_range
from generators.ops import generator
from generators.ops.matmul import gemm_addend_shape, matmul_shapes, product_sizes, transposed


def _per_tensor(node: NodeBuilder, name: str) -> list[int]:
    return node.usually(f"{name} shape", [], [1])


def _weights(node: NodeBuilder, shape: list[int], columns: int, *, needs_zero_point: bool = False) -> Array:
    """B with its scale and zero point, per tensor or per column. Returns the scale."""
    node.quantized("B", shape, weight=True)
    parameters = [columns] if len(shape) > 1 and node.sometimes("per column", p=0.45) else _per_tensor(node, "b_scale")
    scale = node.scales("b_scale", parameters, 0.01)
    if needs_zero_point or node.has("b_zero_point", p=0.7):
        if len(shape) > 1 and node.sometimes("b_zero_point has another shape", p=0.08):
            parameters = [] if parameters == [columns] else [columns]
        node.zero_points("b_zero_point", parameters)
    return scale


def _bias(node: NodeBuilder, b_shape: list[int]) -> None:
    if len(b_shape) > 1 and node.has("bias"):
        node.floats("bias", b_shape[-1:], weight=True)


@generator
def DynamicQuantizeMatMul(node: NodeBuilder) -> None:
    a_shape, b_shape = matmul_shapes(node, *product_sizes(node), batched_b=0.15)
    node.to_be_quantized("A", a_shape)
    _weights(node, b_shape, b_shape[-1])
    _bias(node, b_shape)


@generator
def MatMulIntegerToFloat(node: NodeBuilder) -> None:
    m, k, n = product_sizes(node)
    # With K = N, both readings of a 1-D a_scale are defined.
    per_column = node.sometimes("A is quantized per column", p=0.06)
    a_shape, b_shape = matmul_shapes(node, m, n if per_column else k, n, batched_b=0.15)
    per_column &= len(b_shape) > 1
    node.dtype("a_scale", "float32", "float16", p=0.15)
    if node.dtype("A", "uint8", "int8") == np.int8:
        node.dtype("B", "int8", "uint8")
    node.quantized("A", a_shape)
    parameters = a_shape[-1:] if per_column else _per_tensor(node, "a_scale")
    # DynamicQuantizeLinear computes A's scale and zero point at run time.
    node.input("a_scale", node.scales("a_scale", parameters, 0.02), weight=node.one_of("static scale", False, True))
    if node.has("a_zero_point", p=0.7):
        node.zero_points("a_zero_point", node.one_of("a_zero_point shape", parameters, []))
    _weights(node, b_shape, b_shape[-1])
    _bias(node, b_shape)


@generator
def QGemm(node: NodeBuilder) -> None:
    m, k, n = product_sizes(node)
    alpha = node.option("alpha", 0.5, 0.3, 2.0, -1.5)
    dtype = node.dtype("A", "uint8", "int8")
    if dtype == np.int8:
        node.dtype("B", "int8", "uint8", p=0.1)
    node.quantized("A", transposed([m, k], node.option("transA", 1)))
    a_scale = node.scales("a_scale", _per_tensor(node, "a_scale"), 0.02)
    node.zero_points("a_zero_point", a_scale.shape)
    b_scale = _weights(node, transposed([k, n], node.option("transB", 1, p=0.4)), n, needs_zero_point=True)
    if node.has("C", p=0.6):
        node.integers("C", gemm_addend_shape(node, m, n), -10_000, 10_000, weight=True)
    if node.sometimes("the output is quantized", p=0.55):
        # Uniform codes give products of deviation 74², and the output's range is to hold three deviations.
        deviation = abs(alpha) * a_scale.max() * b_scale.max(initial=1e-3) * 74**2 * (k + 1) ** 0.5
        shape = _per_tensor(node, "y_scale")
        node.scales("y_scale", shape, deviation / node.usually("steps per deviation", 40, 200))
        node.dtype("y_zero_point", dtype, np.int8 if dtype == np.uint8 else np.uint8, p=0.08)
        node.zero_points("y_zero_point", shape)


@generator
def MatMulInteger16(node: NodeBuilder) -> None:
    m, k, n = product_sizes(node)
    overflows = node.sometimes("sums overflow", p=0.15)
    unsigned = node.usually("unsigned operands", "", "AB", "A", "B", p=0.25)
    for name, shape in zip("AB", matmul_shapes(node, m, k, n, batched_b=0.4)):
        dtype = np.dtype(np.uint16 if name in unsigned else np.int16)
        low, high = integer_range(dtype)
        largest = high + 1 if overflows else int((2**31 / (k + 1)) ** 0.5)
        node.integers(name, shape, max(low, -largest), min(high, largest), weight=name == "B", dtype=dtype)
