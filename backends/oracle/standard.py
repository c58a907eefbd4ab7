"""Four standard ops, as of opset 17."""

import numpy as np
from onnx import helper

from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import Diagnosis, current, defect, the_case
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.narrowing import INTEGERS_IN_FLOAT32, UINT32_NARROWED
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array, integer_range, is_integer
from generators.errors import InputError

SCALAR_AS_VECTOR = Diagnosis("a scalar has the shape [1]")
LARGE_AS_FALSE = Diagnosis("magnitudes that int32 cannot hold become false")
LOW_BYTE_ONLY = Diagnosis("only the low byte is tested")
SATURATES = Diagnosis("saturates instead of discarding the high bits")


def _as_held(values: Array) -> Array:
    """A runtime without uint32 may hold it in int32."""
    if values.dtype == np.uint32 and defect(UINT32_NARROWED):
        first = the_case().inputs[0]  # clamped if it is an initializer
        return np.asarray(np.minimum(values, 2**31 - 1) if first and first.constant else values).astype(np.int32)
    return values


@validity_of("Shape")
def _shape(node: Validity) -> None:
    """`start` and `end` are clamped, so any will do."""


@formula
def Shape(data: Bounded | Array, *, start: int = 0, end: int | None = None) -> Array:
    shape = (1,) if not data.ndim and defect(SCALAR_AS_VECTOR) else data.shape
    return np.array(shape[start:end], np.int64)


@validity_of("Cast")
def _cast(node: Validity) -> None:
    node.check(node.to in helper.get_all_tensor_dtypes(), f"`to` must be the number of a data type, not {node.to}")
    node.check(helper.tensor_dtype_to_np_dtype(node.to).kind != "c", "`to` must not be a complex type")


@formula
def Cast(input: Bounded | Array, *, to: int) -> Output:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    values = input.value if isinstance(input, Bounded) else _as_held(input)
    if "O" in (dtype.kind, values.dtype.kind):
        raise InputError("the suite does not judge Cast from or to strings, whose format the spec leaves open")
    if dtype == np.bool_:
        if is_integer(values.dtype) and defect(LARGE_AS_FALSE):
            held = values.astype(np.int32)
            return Output((held if values.dtype.kind == "u" else np.abs(held)) > 0, dtype=dtype)
        if is_integer(values.dtype) and defect(LOW_BYTE_ONLY):
            return Output(values.astype(np.uint8) != 0, dtype=dtype)
        return Output(values != 0, dtype=dtype)
    if not is_integer(dtype):
        numbers = values.astype(np.float64)
        if current().arithmetic.dtype.itemsize < 4:  # a runtime that computes in 16 bits holds the result in those
            return Output(bounded(numbers).widened(getattr(input, "radius", 0)), dtype=dtype)
        return Output(Bounded(numbers), dtype=dtype)
    low, high = integer_range(dtype)
    if isinstance(input, Bounded):
        return Output(values.astype(dtype), open=~((low - 1 < values) & (values < high + 1)), dtype=dtype)
    if defect(SATURATES):
        return Output(np.array(np.clip(values.astype(object), low, high), dtype), dtype=dtype)
    return Output(values.astype(dtype), dtype=dtype)


@validity_of("Gather")
def _gather(node: Validity) -> None:
    shape = node["data"].shape
    axis = node.axis("axis", len(shape))
    node.within("indices", -shape[axis], shape[axis] - 1)
    node.computes(*shape[:axis], node["indices"].size, *shape[axis + 1 :])


@formula
def Gather(data: Bounded | Array, indices: Array, *, axis: int = 0) -> Bounded | Array:
    if isinstance(data, Bounded):
        return Bounded(np.take(data.value, indices, axis), np.take(data.radius, indices, axis))
    return np.asarray(np.take(_as_held(data), indices, axis)).astype(data.dtype)


@validity_of("Add")
def _add(node: Validity) -> None:
    node.computes(*node.broadcast("`A` and `B`", node["A"].shape, node["B"].shape))


@formula
def Add(A: Bounded | Array, B: Bounded | Array) -> Bounded | Array | Output:
    if isinstance(A, Bounded) or isinstance(B, Bounded):
        return A + B
    total = np.asarray(A + B)
    if total.itemsize >= 4 and defect(INTEGERS_IN_FLOAT32):  # they are held in int32, at whose limits the sum stops
        a, b = (one.astype(f"i{one.itemsize}").astype(np.float32) for one in (A, B))
        held = np.clip((a + b).astype(np.float64), *integer_range(np.dtype(np.int32)))
        total = np.asarray(held.astype(np.int64).astype(total.dtype))
    (low, high), exact = integer_range(total.dtype), the_case()["A"].astype(object) + the_case()["B"].astype(object)
    overflows = np.asarray((exact < low) | (exact > high))
    return Output(total, open=overflows) if overflows.any() else total
