"""Matrix products of dense operands that are not quantized."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import Diagnosis, Reading, defect, ignored, reading
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import clip, round_trip, softmax, softplus, stored
from backends.oracle.core.layers import biased
from backends.oracle.core.nonlinear import BY_NAME, elu, fast_gelu, relu
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array, name_of
from generators.errors import InputError

NO_ACTIVATION = Reading("applies no activation by default")
RELU_BY_DEFAULT = Reading("applies Relu by default")
TRANSPOSES_SHAPE_ONLY = ignored("transA").in_another_form()
MOVES_SECOND_AXIS = Diagnosis("moves the second batch axis instead of the first")
ALWAYS_RELU = Diagnosis("applies Relu for another activation")


def _selu(x: Bounded, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Bounded:
    return gamma * elu(x, alpha)


def _parametric_softplus(x: Bounded, alpha: float = 1.0, beta: float = 1.0) -> Bounded:
    return alpha * softplus(beta * x)


_ACTIVATIONS: dict[str, tuple[Callable[..., Bounded], tuple[str, ...]]] = {
    **{name: (function, ("alpha", "beta")[:count]) for name, (function, count) in BY_NAME.items()},
    "Selu": (_selu, ("alpha", "gamma")),
    "ParametricSoftplus": (_parametric_softplus, ("alpha", "beta")),
}


def _activated(x: Bounded, activation: str, **parameters: float | None) -> Bounded:
    if activation not in _ACTIVATIONS:
        raise InputError(f"the oracle has no activation {activation!r}")
    function, names = _ACTIVATIONS[activation]
    return function(x, **{name: parameters[name] for name in names if parameters[name] is not None})


def _arranged(x: Bounded, trans: int, trans_batch: int = 0) -> Bounded:
    if x.ndim < 2:
        return x
    if trans_batch:
        x = x.moveaxis(1 if x.ndim > 3 and defect(MOVES_SECOND_AXIS) else 0, -2)
    return x.swapaxes(-1, -2) if trans else x


def _arranged_shape(node: Validity, name: str) -> list[int]:
    shape = list(node[name].shape)
    node.check(shape, f"`{name}` must not be a scalar")
    if node.case.attributes.get(f"transBatch{name}"):
        node.check(len(shape) > 2, f"`transBatch{name}` needs a batch axis, and `{name}` has the shape {shape}")
        shape = [*shape[1:-1], shape[0], shape[-1]]
    return shape[:-2] + shape[-2:][::-1] if node.case.attributes.get(f"trans{name}") else shape


def check_product(node: Validity, left: str = "A", right: str = "B") -> None:
    """As numpy.matmul, after the transpositions. Names `K`, `N` (1 for a vector) and the shape of the `product`."""
    a, b = _arranged_shape(node, left), _arranged_shape(node, right)
    rows, columns, terms = a[-2:-1], b[1:][-1:], b[-2:][0]
    node.check(a[-1] == terms, f"`{left}` and `{right}` must have one inner size, and have {a[-1]} and {terms}")
    batch = node.broadcast(f"the batch axes of `{left}` and `{right}`", a[:-2], b[:-2])
    node.let(K=terms, N=math.prod(columns), product=(*batch, *rows, *columns))
    node.computes(*node.product)


def check_gemm(node: Validity) -> None:
    node.shape("A", "K, M" if node.transA else "M, K")
    node.shape("B", "N, K" if node.transB else "K, N")
    node.broadcasts("C", (node.M, node.N))
    node.computes(node.M, node.N)


@validity_of("FusedMatMul", "TransposeMatMul")
def _fused_matmul(node: Validity) -> None:
    check_product(node)


@formula
def FusedMatMul(
    A: Bounded,
    B: Bounded,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Bounded:
    a, b = _arranged(A, transA, transBatchA), _arranged(B, transB, transBatchB)
    if transA and A.ndim > 1 and B.ndim == 1 and defect(TRANSPOSES_SHAPE_ONLY):
        a = A.reshape(*a.shape)
    # Scaling an operand costs more accuracy than scaling the product, so this bound covers both.
    return a @ b if alpha == 1 else a @ stored(stored(Bounded(alpha)) * b)


@formula
def TransposeMatMul(A: Bounded, B: Bounded, *, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Bounded:
    return FusedMatMul(A, B, alpha=alpha, transA=transA, transB=transB)


@validity_of("FusedMatMulActivation")
def _fused_matmul_activation(node: Validity) -> None:
    check_product(node)
    if node.activation == "Softmax":
        node.axis("activation_axis", len(node.product))


@formula
def FusedMatMulActivation(
    A: Bounded,
    B: Bounded,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    activation_axis: int = -1,
    alpha: float = 1.0,
    **transposes: int,
) -> Bounded:
    product = stored(FusedMatMul(A, B, alpha=alpha, **transposes))
    if activation == "Softmax":
        return softmax(product, activation_axis)
    return _activated(product, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


def _gemm(A: Bounded, B: Bounded, C: Bounded | None, alpha: float, beta: float, transA: int, transB: int) -> Bounded:
    product = FusedMatMul(A, B, alpha=alpha, transA=transA, transB=transB)
    return biased(product, None if C is None else stored(stored(Bounded(beta)) * C), A.shape[0 if transA else -1])


@validity_of("FusedGemm")
def _fused_gemm(node: Validity) -> None:
    check_gemm(node)


@formula
def FusedGemm(
    A: Bounded | Array,
    B: Bounded | Array,
    C: Bounded | Array | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Bounded:
    a, b, c = (Bounded(x) if isinstance(x, np.ndarray) else x for x in (A, B, C))
    assert a is not None and b is not None
    Y = _gemm(a, b, c, alpha, beta, transA, transB)
    if not activation:
        return relu(Y) if reading(NO_ACTIVATION, RELU_BY_DEFAULT) == RELU_BY_DEFAULT else Y
    if activation != "Relu" and defect(ALWAYS_RELU):
        return relu(Y)
    return _activated(stored(Y), activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@validity_of("SparseToDenseMatMul")
def _sparse_to_dense_matmul(node: Validity) -> None:
    a, b = (name_of(node[name].dtype) for name in "AB")
    node.check(a == b, f"the elements of `A` and `B` must have one type, and are {a} and {b}")
    node.shape("A", "_, _")
    check_product(node)


@formula
def SparseToDenseMatMul(
    A: Bounded | Array, B: Bounded | Array, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Bounded | Array:
    if isinstance(A, Bounded) or isinstance(B, Bounded):
        return FusedMatMul(bounded(A), bounded(B), alpha=alpha, transA=transA, transB=transB)
    product: Array = (A.T if transA else A) @ (B.swapaxes(-1, -2) if transB and B.ndim > 1 else B)
    return product if alpha == 1 else np.trunc(alpha * product)


@validity_of("GemmFastGelu")
def _gemm_fast_gelu(node: Validity) -> None:
    check_product(node, "X", "W")
    node.check(node.product or not node.has("bias"), "`bias` needs a product that is no scalar")
    node.let(last_axis=node.product[-1:])
    node.shape("bias", "*last_axis")


@formula
def GemmFastGelu(X: Bounded, W: Bounded, bias: Bounded | None) -> Bounded:
    return fast_gelu(stored(biased(X @ W, bias, X.shape[-1])))


def saturating_cast(x: Bounded, dtype: np.dtype[np.generic] | str) -> Bounded:
    """To a float8 type, as Cast does by default."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return round_trip(clip(x, -largest, largest), dtype)


@validity_of("GemmFloat8")
def _gemm_float8(node: Validity) -> None:
    node.one_of("activation", "NONE", "RELU", "GELU")
    node.one_of("dtype", *sorted(map(np_dtype_to_tensor_dtype, node.case.schema.outputs[0].dtypes)))
    node.scalar("scaleA", "scaleB", "scaleY")
    check_gemm(node)


@formula
def GemmFloat8(
    A: Bounded,
    B: Bounded,
    C: Bounded | None,
    scaleA: Bounded | None,
    scaleB: Bounded | None,
    scaleY: Bounded | None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    transA: int = 0,
    transB: int = 0,
    dtype: int = 1,
    activation: str = "NONE",
) -> Output:
    def scaled(x: Bounded, scale: Bounded | None) -> Bounded:
        return x if scale is None else x * scale.reshape()

    Y = alpha * scaled(scaled(_arranged(A, transA) @ _arranged(B, transB), scaleA), scaleB)
    if C is not None:
        Y = Y + beta * C
    if activation != "NONE":
        Y = {"RELU": relu, "GELU": fast_gelu}[activation](Y)
    Y, result = scaled(Y, scaleY), tensor_dtype_to_np_dtype(dtype)
    return Output(saturating_cast(Y, result) if result.itemsize == 1 else Y, dtype=result)
