"""Elementwise ops and reductions on quantized tensors, and the ops that make and unmake them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, Reading, defect, dtype_of, observed, reading
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import concatenate, maximum, sigmoid, softmax, where
from backends.oracle.core.nonlinear import leaky_relu
from backends.oracle.core.quantization import centered, dequantize, quantize
from backends.oracle.core.requantization import mean_of, real, requantized, scalar
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array, integer_range, name_of

SUBTRACTS_FIRST = Reading("subtracts the zero point, then scales")
SCALES_FIRST = Reading("scales the code and the zero point apart")
CODES_IN_FLOAT16 = Diagnosis("converts wide codes to float16 before subtracting")
ZERO_POINT_IN_FLOAT16 = CODES_IN_FLOAT16.in_another_form()
REDUCES_ALL = Reading("an empty `axes` reduces all axes")
REDUCES_NONE = Reading("an empty `axes` reduces none", changes_shapes=True)
ALONG_LAST_AXIS = Diagnosis("scales along the last axis instead of `axis`")
SATURATES_AT_8_BITS = Diagnosis("saturates at 8 bits instead of 4")
TIES_EITHER_WAY = Diagnosis("exact ties go either way")
NEARER_TO_ZERO = Diagnosis("some codes are one step nearer to zero")
LEAKS_BY_MAX = Diagnosis("computes max(x, alpha * x)")
NEVER_LEAKS = Diagnosis("computes a plain Relu")
FLOORS_INVERSE_SCALE = Diagnosis("multiplies by floor(1/y_scale)")


def check_per_tensor(node: Validity, *quantized: str) -> None:
    """Each of these has one scale and one zero point. The last is the output."""
    node.scalar(*(f"{name}_{part}" for name in quantized for part in ("scale", "zero_point")))
    check_divisor(node, f"{quantized[-1]}_scale")


def check_divisor(node: Validity, scale: str) -> None:
    node.check(not node.has(scale) or node[scale].all(), f"`{scale}` must not be 0, since the op divides by it")


def _check_per_axis(node: Validity, scale: str, zero_point: str) -> None:
    if node.shape(scale, "", "1", "scales") != 2:  # quantizers state an `axis` even where it plays no part
        node.scalar(zero_point)
        return
    node.let(axis=node.case.attributes.get("axis", 1))
    node.let(size_of_axis=node["x"].shape[node.axis("axis", node["x"].ndim)])
    node.shape(scale, "size_of_axis")
    node.shape(zero_point, "size_of_axis")


def _along(axis: int | None, rank: int, scale: Bounded, zero_point: Array | None) -> tuple[Bounded, Array | None]:
    """Shaped to broadcast. Several scales without an `axis` go along axis 1, as in ONNX's own ops."""
    if scale.size > 1 and defect(ALONG_LAST_AXIS):
        axis = -1
    shape = [] if scale.size == 1 else [-1, *[1] * (rank - 1 - (1 if axis is None else axis) % rank)]
    return scale.reshape(*shape), None if zero_point is None else zero_point.reshape(shape)


@validity_of("QuantizeLinear")
def _quantize_linear(node: Validity) -> None:
    _check_per_axis(node, "y_scale", "y_zero_point")
    check_divisor(node, "y_scale")


@formula
def QuantizeLinear(x: Bounded, y_scale: Bounded, y_zero_point: Array | None, *, axis: int | None = None) -> Output:
    dtype = np.dtype(np.uint8) if y_zero_point is None else y_zero_point.dtype
    held = dtype
    if dtype.name in ("int4", "uint4") and defect(SATURATES_AT_8_BITS):
        held = np.dtype(dtype.name.replace("4", "8"))
    if dtype.itemsize == 2 and defect(TIES_EITHER_WAY):
        x = x.widened(1e-9 * np.abs(x.value))
    y = quantize(x, *_along(axis, x.ndim, y_scale, y_zero_point), held)
    if defect(NEARER_TO_ZERO) and (theirs := observed("y", y.shape)) is not None:
        y = Bounded(y.value - np.sign(y.value) * (np.abs(theirs.astype(float)) < np.abs(y.value)), y.radius)
    return Output(y, np.isnan(x.value), dtype)


@validity_of("DequantizeLinear")
def _dequantize_linear(node: Validity) -> None:
    _check_per_axis(node, "x_scale", "x_zero_point")
    node.computes(node["x"].size)


@formula
def DequantizeLinear(x: Array, x_scale: Bounded, x_zero_point: Array | None, *, axis: int | None = None) -> Output:
    scale, zero_point = _along(axis, x.ndim, x_scale, x_zero_point)
    low, high = integer_range(np.dtype(np.int32))
    overflows = (centered(x, zero_point) < low) | (centered(x, zero_point) > high)
    if x.itemsize > 1 and dtype_of("x_scale") == np.float16:
        x = x.astype(np.float16) if defect(CODES_IN_FLOAT16) else x
        if zero_point is not None and defect(ZERO_POINT_IN_FLOAT16):
            zero_point = zero_point.astype(np.float16)
    if zero_point is not None and reading(SUBTRACTS_FIRST, SCALES_FIRST) == SCALES_FIRST:
        return Output(dequantize(x, scale, None) - dequantize(zero_point, scale, None), open=overflows)
    return Output(dequantize(x, scale, zero_point), open=overflows)


@validity_of("QLinearAdd", "QLinearMul")
def _qlinear_binary(node: Validity) -> None:
    check_per_tensor(node, "A", "B", "C")
    node.computes(*node.broadcast("`A` and `B`", node["A"].shape, node["B"].shape))


@formula
def QLinearAdd(
    A: Array,
    A_scale: Bounded,
    A_zero_point: Array | None,
    B: Array,
    B_scale: Bounded,
    B_zero_point: Array | None,
    C_scale: Bounded,
    C_zero_point: Array | None,
) -> Bounded:
    C = real(A, A_scale, A_zero_point) + real(B, B_scale, B_zero_point)
    return requantized(C, C_scale, C_zero_point, A.dtype)


@formula
def QLinearMul(
    A: Array,
    A_scale: Bounded,
    A_zero_point: Array | None,
    B: Array,
    B_scale: Bounded,
    B_zero_point: Array | None,
    C_scale: Bounded,
    C_zero_point: Array | None,
) -> Bounded:
    C = real(A, A_scale, A_zero_point) * real(B, B_scale, B_zero_point)
    return requantized(C, C_scale, C_zero_point, A.dtype)


@validity_of("MulInteger")
def _mul_integer(node: Validity) -> None:
    node.scalar("A_zero_point", "B_zero_point")
    node.computes(*node.broadcast("`A` and `B`", node["A"].shape, node["B"].shape))


@formula
def MulInteger(A: Array, A_zero_point: Array | None, B: Array, B_zero_point: Array | None) -> Array:
    return np.asarray(centered(A, scalar(A_zero_point)) * centered(B, scalar(B_zero_point)))


@validity_of("QLinearSigmoid", "QLinearLeakyRelu")
def _qlinear_unary(node: Validity) -> None:
    check_per_tensor(node, "X", "Y")
    node.computes(node["X"].size)


@formula
def QLinearSigmoid(
    X: Array, X_scale: Bounded, X_zero_point: Array | None, Y_scale: Bounded, Y_zero_point: Array | None
) -> Bounded:
    return requantized(sigmoid(real(X, X_scale, X_zero_point)), Y_scale, Y_zero_point, X.dtype)


@formula
def QLinearLeakyRelu(
    X: Array,
    X_scale: Bounded,
    X_zero_point: Array | None,
    Y_scale: Bounded,
    Y_zero_point: Array | None,
    *,
    alpha: float = 0.01,
) -> Bounded:
    x = real(X, X_scale, X_zero_point)
    if defect(NEVER_LEAKS):
        alpha = 0
    y = maximum(x, alpha * x) if alpha > 1 and defect(LEAKS_BY_MAX) else leaky_relu(x, alpha)
    return requantized(y, Y_scale, Y_zero_point, X.dtype)


@validity_of("QLinearSoftmax")
def _qlinear_softmax(node: Validity) -> None:
    node.scalar("X_scale", "x_zero_point")
    check_per_tensor(node, "y")
    node.at_least(1, "opset")
    node.axis("axis", node["X"].ndim)
    node.computes(node["X"].size)


@formula
def QLinearSoftmax(
    X: Array,
    X_scale: Bounded,
    x_zero_point: Array | None,
    y_scale: Bounded,
    y_zero_point: Array,
    *,
    opset: int,
    axis: int = -1,
) -> Bounded:
    x = real(X, X_scale, x_zero_point)
    if opset < 13:
        y = softmax(x.reshape(math.prod(X.shape[:axis]), math.prod(X.shape[axis:]))).reshape(*X.shape)
    else:
        y = softmax(x, axis)
    if defect(FLOORS_INVERSE_SCALE):
        y_scale = 1 / Bounded(np.floor(1 / y_scale.value.astype(np.float32)))
    return requantized(y, y_scale, y_zero_point, X.dtype)


@validity_of("QLinearWhere")
def _qlinear_where(node: Validity) -> None:
    check_per_tensor(node, "x", "y", "z")
    node.computes(*node.broadcast("`condition`, `X` and `Y`", *(node[name].shape for name in ("condition", "X", "Y"))))


@formula
def QLinearWhere(
    condition: Array,
    X: Array,
    x_scale: Bounded,
    x_zero_point: Array,
    Y: Array,
    y_scale: Bounded,
    y_zero_point: Array,
    z_scale: Bounded,
    z_zero_point: Array,
) -> Bounded:
    Z = where(condition, real(X, x_scale, x_zero_point), real(Y, y_scale, y_zero_point))
    return requantized(Z, z_scale, z_zero_point, X.dtype)


@validity_of("QLinearConcat")
def _qlinear_concat(node: Validity) -> None:
    check_per_tensor(node, "Y")
    names = [f"inputs[{number}]" for number in range(len(node.case.inputs) - 2)]
    complete = names and len(names) % 3 == 0 and all(map(node.has, names))
    node.check(complete, "`inputs` must be triples of a tensor, its scale and its zero point")
    for number, name in enumerate(names):
        wanted, dtype = (name_of(node[one].dtype) for one in ("Y_scale" if number % 3 == 1 else "Y_zero_point", name))
        node.check(dtype == wanted, f"`{name}` must be {wanted}, not {dtype}")
    node.scalar(*names[1::3], *names[2::3])
    shape = node[names[0]].shape
    axis = node.axis("axis", len(shape))
    for name in names[::3]:
        node.shape(name, ", ".join("_" if n == axis else str(size) for n, size in enumerate(shape)))
        node.computes(node[name].size)


@formula
def QLinearConcat(Y_scale: Bounded, Y_zero_point: Array, *inputs: Any, axis: int) -> Bounded:
    parts = [real(*triple) for triple in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)]
    return requantized(concatenate(parts, axis), Y_scale, Y_zero_point, Y_zero_point.dtype)


@validity_of("ReduceSumInteger")
def _check_reduction(node: Validity) -> None:
    rank = node["data"].ndim
    node.one_of("keepdims", 0, 1)
    node.check(all(-rank <= axis < rank for axis in node.axes), f"`axes` must be among {rank} axes, not {node.axes}")
    node.check(len({axis % rank for axis in node.axes}) == len(node.axes), f"`axes` must differ, and are {node.axes}")


def _reduced_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(range(rank) if not axes and reading(REDUCES_ALL, REDUCES_NONE) == REDUCES_ALL else axes)


@validity_of("QLinearReduceMean")
def _qlinear_reduce_mean(node: Validity) -> None:
    check_per_tensor(node, "data", "reduced")
    _check_reduction(node)
    node.computes(node["data"].size)


@formula
def QLinearReduceMean(
    data: Array,
    data_scale: Bounded,
    data_zero_point: Array | None,
    reduced_scale: Bounded,
    reduced_zero_point: Array | None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Output:
    axes = _reduced_axes(axes, data.ndim)
    count = math.prod(data.shape[axis] for axis in axes)
    mean = mean_of(real(data, data_scale, data_zero_point), count, axes, bool(keepdims))
    return Output(requantized(mean, reduced_scale, reduced_zero_point, data.dtype), open=count == 0)


@formula
def ReduceSumInteger(data: Array, *, axes: Sequence[int], keepdims: int) -> Output:
    dtype = np.int32 if data.dtype == np.int8 else np.uint32
    return Output(np.asarray(data.sum(_reduced_axes(axes, data.ndim), dtype, keepdims=bool(keepdims))), dtype=dtype)
