"""Matrix products of dense operands that are not quantized."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from generators.builder import NodeBuilder
from generators.case import Case
from generators.dtypes import Array, integer_range, is_float
from generators.ops import generator
from generators.traits import op_traits

# The activations that ONNX Runtime fuses into a product, each with its parameters.
FUSED_ACTIVATIONS: Mapping[str, Sequence[str]] = {
    "Relu": (),
    "LeakyRelu": ("alpha",),
    "Sigmoid": (),
    "Tanh": (),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Softplus": (),
    "Softsign": (),
    "ThresholdedRelu": ("alpha",),
    "ScaledTanh": ("alpha", "beta"),
    "ParametricSoftplus": ("alpha", "beta"),
}


def product_sizes(node: NodeBuilder) -> tuple[int, int, int]:
    """M, K and N"""
    if node.sometimes("operands are square", p=0.07):  # a transposition that is ignored then fails no check of shapes
        size = node.size("side", 33, low=2, tile=0)
        return size, size, size
    m, k = node.length("M", 17, empty=True), node.size("K", 513, empty=True)
    return m, k, node.size("N", 65, empty=True, p=0.1)


def matmul_shapes(node: NodeBuilder, m: int, k: int, n: int, batched_b: float) -> tuple[list[int], list[int]]:
    """Operands of numpy.matmul. `batched_b` is the share of cases in which B may have batch axes too."""
    vectors = node.usually("vector operands", "", "A", "B", "AB", p=0.08)
    batch = [node.length(f"batch axis {axis}", 3, tile=4) for axis in range(node.one_of("batch axes", 0, 1, 1, 2))]
    a, b = [*batch, m, k], [k, n]
    if batch and node.sometimes("B has batch axes", p=batched_b):
        a, b = [*node.broadcast_from("A", batch), m, k], [*node.broadcast_from("B", batch), k, n]
    return [k] if "A" in vectors else a, [k] if "B" in vectors else b


def transposed(shape: Sequence[int], wanted: int) -> list[int]:
    return [*shape[:-2], *reversed(shape[-2:])] if wanted else list(shape)


def gemm_addend_shape(node: NodeBuilder, m: int, n: int) -> Sequence[int]:
    shapes: list[Sequence[int]] = [[m, n], [1, n], [m, 1], [], [1], [1, 1]]
    return node.usually("C shape", [n], *shapes, p=0.5)


def _scaled_product(node: NodeBuilder, *, transposes_batch: bool) -> int:
    """Returns the rank of the product."""
    m, k, n = product_sizes(node)
    node.option("alpha", 0.125, 0.3, -1.7, 2.0, 0.0, p=0.5)
    shapes = dict(zip("AB", matmul_shapes(node, m, k, n, batched_b=0.6)))
    ranks = [len(shape) for shape in shapes.values()]
    for name, shape in shapes.items():
        shape = transposed(shape, node.option(f"trans{name}", 1, p=0.35))
        if transposes_batch and ranks[0] == ranks[1] > 2 and node.option(f"transBatch{name}", 1, p=0.35):
            shape = [shape[-2], *shape[:-2], shape[-1]]
        node.floats(name, shape, scale=1 if name == "A" else max(k, 1) ** -0.5, weight=name == "B" and ranks[1] < 3)
    return max(ranks) - (1 in ranks)


def _activation(node: NodeBuilder, name: str) -> None:
    node.attribute("activation", name)
    # These two were dropped from ONNX, so their parameters have no defaults.
    if name in ("ScaledTanh", "ParametricSoftplus") or not node.sometimes("default parameters", p=0.1):
        for parameter in FUSED_ACTIVATIONS[name]:
            node.attribute(f"activation_{parameter}", node.one_of(f"activation_{parameter}", 0.25, 0.1, 0.7, 1.5))


@generator
def FusedMatMul(node: NodeBuilder) -> None:
    _scaled_product(node, transposes_batch=True)


@generator
def TransposeMatMul(node: NodeBuilder) -> None:
    _scaled_product(node, transposes_batch=False)


@generator
def FusedMatMulActivation(node: NodeBuilder) -> None:
    rank = _scaled_product(node, transposes_batch=True)
    if rank and not node.sometimes("elementwise activation", p=0.6):
        node.attribute("activation", "Softmax")
        node.attribute("activation_axis", node.axis("activation_axis", rank))
    else:
        _activation(node, node.one_of("activation", *FUSED_ACTIVATIONS))


@generator
def FusedGemm(node: NodeBuilder) -> None:
    m, k, n = product_sizes(node)
    dtype = node.dtype("A", "float32", *["float16"] * 3, "float64", *node.schema.inputs[0].dtypes, p=0.35)
    shapes = {"A": transposed([m, k], node.option("transA", 1)), "B": transposed([k, n], node.option("transB", 1))}
    if node.has("C", p=0.7):
        shapes["C"] = list(gemm_addend_shape(node, m, n))
    if not is_float(dtype):  # with whole factors, since no rounding is specified
        node.option("alpha", 2.0)
        node.option("beta", 3.0, 0.0)
        node.attribute("activation", "Relu")
        for name, shape in shapes.items():
            node.integers(name, shape, max(-9, integer_range(dtype)[0]), 9, weight=name != "A")
        return
    node.option("alpha", 0.5, 0.3, -1.7)
    node.option("beta", 0.5, -1.3, 0.0)
    if not node.sometimes("no activation", p=0.04):
        _activation(node, node.usually("activation", "Relu", *["LeakyRelu"] * 4, *FUSED_ACTIVATIONS, p=0.65))
    for name, shape in shapes.items():
        node.floats(name, shape, scale=max(k, 1) ** -0.5 if name == "B" else 1, weight=name != "A")


@generator
def SparseToDenseMatMul(node: NodeBuilder) -> None:
    m, k, n = product_sizes(node)
    dtype = node.dtype("B")
    alpha = node.option("alpha", *([0.3, -1.7] if is_float(dtype) else [2.0]))
    a_shape = transposed([m, k], node.option("transA", 1, p=0.2))
    b_shape = transposed([k, n], node.option("transB", 1, p=0.2))
    rng = node.rng("A")
    if is_float(dtype):
        values: Array = rng.standard_normal(a_shape)
        node.floats("B", b_shape, weight=True)
    else:
        # Such sums show a kernel that computes in floats. With `alpha`, which is a float, it may.
        is_wide = alpha in (None, 1) and node.sometimes("sums need all their bits", p=0.5)
        high = math.isqrt(integer_range(dtype)[1] // max(k, 1)) if is_wide else 99
        low = max(-high, integer_range(dtype)[0])
        values = rng.integers(low, high + 1, a_shape)
        node.integers("B", b_shape, low, high, weight=True)
    node.keep_fed("A")  # ONNX Runtime makes a sparse initializer dense, and then rejects it
    node.input("A", values * (rng.random(a_shape) < node.usually("density", 0.4, 1, 0.05)), a_shape, dtype=dtype)


@generator
def GemmFastGelu(node: NodeBuilder) -> None:
    m, k, n = product_sizes(node)
    node.floats("X", [*node.one_of("batch axes", [], [node.batch()]), m, k])
    node.floats("W", [k, n], scale=max(k, 1) ** -0.5, weight=True)
    if node.has("bias", p=0.6):
        node.floats("bias", [n], weight=True)


@generator
def GemmFloat8(node: NodeBuilder) -> None:
    m, k, n = product_sizes(node)
    eight_bits, wide = ("float8_e4m3fn", "float8_e5m2"), ("float32", "float16", "bfloat16")
    if node.sometimes("operands are not float8", p=0.35):
        dtype = node.one_of("type of the operands", *wide)
        node.floats("A", transposed([m, k], node.option("transA", 1)), dtype=dtype)
        node.floats("B", transposed([k, n], node.option("transB", 1)), max(k, 1) ** -0.5, weight=True, dtype=dtype)
        result = addend = dtype
    else:
        node.attribute("transA", 0)
        node.attribute("transB", 1)
        # cuBLAS multiplies no two e5m2 operands.
        types = node.usually("types of the operands", eight_bits[:1] * 2, eight_bits, eight_bits[::-1], p=0.4)
        node.floats("A", [m, k], dtype=types[0])
        node.floats("B", [n, k], max(k, 1) ** -0.5, weight=True, dtype=types[1])
        result = node.usually("dtype", *wide, *eight_bits, p=0.6)
        addend = result if result in wide else node.one_of("type of C", *wide[1:])
        if node.sometimes("scaled", p=0.7):
            node.scales("scaleA", [1], 0.7)
            node.scales("scaleB", [1], 1.4)
            if result in wide:  # cuBLAS defines the output's scale for float8 outputs only
                node.input("scaleY", [1.0], weight=True)
            else:
                node.scales("scaleY", [1], 3)
    node.attribute("dtype", {"float32": 1, "float16": 10, "bfloat16": 16, eight_bits[0]: 17, eight_bits[1]: 19}[result])
    node.option("alpha", 0.5, -1.7)
    node.attribute("activation", node.usually("activation", None, "RELU", "GELU", "NONE", p=0.4))
    if node.has("C"):
        node.option("beta", 1.0, -0.6, p=0.8)
        node.floats("C", [m, n], dtype=addend)


@op_traits("FusedMatMul", "TransposeMatMul", "FusedGemm", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm")
def _product_traits(case: Case) -> dict[str, str | bool]:
    a, b = case["A"].shape, case["B"].shape
    k_axis = -1 if len(a) < 2 or not case.attributes.get("transA") else 0 if case.attributes.get("transBatchA") else -2
    batches = zip_longest(a[-3::-1], b[-3::-1], fillvalue=1)
    return {
        "K is 0": a[k_axis] == 0,
        "K is odd, from 17 to 31": a[k_axis] in range(17, 32, 2),
        "batched B": len(b) > 2,
        "B has the higher rank": len(b) > len(a),
        "A broadcasts over B": any(of_a == 1 != of_b for of_a, of_b in batches),
    }
