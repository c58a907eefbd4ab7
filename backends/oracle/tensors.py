"""Ops that move, pick or enumerate elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from backends.oracle.core.bounded import Bounded, rounded
from backends.oracle.core.context import Diagnosis, current, defect, observed, other_answers_if
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import where
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array
from generators.errors import InputError

Tensor: TypeAlias = Bounded | Array

_RUNS_AWAY = Diagnosis("counts the steps to a limit that lies behind the start")
COUNTS_IN_FLOAT64 = Diagnosis("counts the elements in float64")
SPAN_OVERFLOWS = Diagnosis("a span beyond int32 gives an empty range")
MASKS_BY_PRODUCT = Diagnosis("masks by multiplying with 0")
STANDARD_UNIQUE = Diagnosis("computes the standard Unique")
_LONGEST_RANGE = 10**7


def _moved(x: Tensor, move: Callable[[Array], Any]) -> Tensor:
    return x.rearranged(move) if isinstance(x, Bounded) else np.asarray(move(x), x.dtype)


@validity_of("GatherND")
def _gather_nd(node: Validity) -> None:
    node.shape("data", "*data_shape")
    node.shape("indices", "*picks, indexed_axes")
    node.require("1 <= indexed_axes <= len(data_shape)")
    sizes = np.array(node.data_shape[: node.indexed_axes])
    node.within("indices", -sizes, sizes - 1)
    node.computes(*node.picks, *node.data_shape[node.indexed_axes :])


@formula
def GatherND(data: Tensor, indices: Array) -> Tensor:
    return _moved(data, lambda array: array[tuple(np.moveaxis(indices, -1, 0))])


@validity_of("Pad")
def _pad(node: Validity) -> None:
    node.one_of("mode", "constant", "reflect", "edge")
    node.let(rank=node["data"].ndim)
    node.shape("pads", "2 * rank", "1, 2 * rank")
    node.scalar("value")
    shape, (begins, ends) = node["data"].shape, node["pads"].reshape(2, node.rank).tolist()
    for axis, (size, begin, end) in enumerate(zip(shape, begins, ends)):
        node.check(begin + size + end >= 0, f"`pads` must not remove more than the {size} elements of axis {axis}")
        has_source = size or node.mode == "constant" or max(begin, end) <= 0
        node.check(has_source, f"the mode {node.mode!r} needs an element to copy, and axis {axis} of `data` is empty")
    node.computes(*(max(begin + size + end, 1) for size, begin, end in zip(shape, begins, ends)))


@formula
def Pad(data: Bounded, pads: Array, value: Bounded | None, *, mode: Any = "constant") -> Bounded:
    if not data.ndim:
        return data
    begins_and_ends = pads.reshape(2, data.ndim).T
    removed, added = np.maximum(-begins_and_ends, 0), np.maximum(begins_and_ends, 0)
    left = data.shape - removed.sum(-1)
    if (left < 0).any() or (mode != "constant" and added[left == 0].any()):
        raise InputError("these `pads` make sense only if elements are added before others are removed, which is open")
    kept = data[tuple(slice(begin, max(size - end, 0)) for size, (begin, end) in zip(data.shape, removed))]
    padded = kept.rearranged(lambda array: np.pad(array, added, mode))
    if mode != "constant" or value is None:
        return padded
    return where(np.pad(np.ones(kept.shape, bool), added), padded, value.reshape())


def _steps(count: float) -> Array:
    """The rules can't stand in for this limit, since a defect can make a short range endless."""
    if not count <= _LONGEST_RANGE:
        raise InputError(f"a range of {count} elements is too long to judge")
    return np.arange(max(int(count), 0))


def _float_range(start: Bounded, limit: Bounded, delta: Bounded) -> Bounded:
    span = limit - start
    if span.value * delta.value < 0 and defect(_RUNS_AWAY):
        span = -span
    quotient = rounded(
        span.value / delta.value, (span.radius + abs(span.value / delta.value) * delta.radius) / abs(delta.value)
    )
    fewest, count, most = (max(float(np.ceil(end)), 0) for end in quotient.ends())
    other_answers_if(fewest != most)
    if fewest != most:  # whether the last element is short of the limit hangs on a rounding
        count = next((n for n in (fewest, most) if observed("Y", (int(n),)) is not None), count)
    Y = start + delta * _steps(count)
    # A kernel may add `delta` again and again, and round each time.
    return Y.widened(current().arithmetic.unit * np.cumsum(np.abs(Y.value) + Y.radius) * (np.arange(len(Y)) > 0))


@validity_of("Range")
def _range(node: Validity) -> None:
    names = "start", "limit", "delta"
    node.scalar(*names)
    start, limit, delta = values = [node[name].item() if node.has(name) else 1 for name in names]
    for name, value in zip(names, values):
        node.check(math.isfinite(value), f"`{name}` must be finite, not {value}")
    node.check(delta != 0, "`delta` must not be 0")
    node.computes(int(min(max((limit - start) / delta, 0), 2**63)))  # the quotient can overflow


@formula
def Range(start: Tensor, limit: Tensor, delta: Tensor | None) -> Tensor:
    if isinstance(start, Bounded) and isinstance(limit, Bounded):
        step = delta if isinstance(delta, Bounded) else Bounded(1)
        return _float_range(start.reshape(), limit.reshape(), step.reshape())
    first, last, stride = (1 if value is None else np.asarray(value).item() for value in (start, limit, delta))
    count = -((first - last) // stride)
    if (last - first) * stride < 0 and defect(_RUNS_AWAY):
        count = -((last - first) // stride)
    if max(abs(first), abs(last), abs(stride)) > 2**53 and defect(COUNTS_IN_FLOAT64):
        count = math.ceil((float(last) - float(first)) / float(stride))
    if abs(last - first) + abs(stride) > 2**31 and defect(SPAN_OVERFLOWS):
        count = 0
    return np.array([first + n * stride for n in _steps(count).tolist()], np.asarray(start).dtype)


@validity_of("Trilu")
def _trilu(node: Validity) -> None:
    node.shape("X", "..., rows, columns")
    node.scalar("k")


@formula
def Trilu(X: Tensor, k: Array | None, *, upper: int = 1) -> Tensor:
    rows, columns = np.indices(X.shape[-2:])
    diagonal = 0 if k is None else k.item()
    kept = columns - rows >= diagonal if upper else columns - rows <= diagonal
    if isinstance(X, Bounded) and not np.isfinite(X.value).all() and defect(MASKS_BY_PRODUCT):
        return Bounded(X.value * kept)
    return _moved(X, lambda array: np.where(kept, array, np.zeros((), array.dtype)))


@validity_of("Crop")
def _crop(node: Validity) -> None:
    node.shape("input", "batch, channels, height, width")
    node.require("len(border) == 4")
    node.at_least(0, "border", "scale")
    node.let(**dict(zip(("left", "top", "right", "bottom"), node.border)))
    if node.scale:
        node.require("len(scale) == 2", "top + scale[0] <= height", "left + scale[1] <= width")
    else:
        node.require("top + bottom <= height", "left + right <= width")


@formula
def Crop(input: Bounded, *, border: Sequence[int] = (0, 0, 0, 0), scale: Sequence[int] = ()) -> Bounded:
    left, top, right, bottom = border
    height, width = scale or (input.shape[2] - top - bottom, input.shape[3] - left - right)
    return input[:, :, top : top + height, left : left + width]


@validity_of("DynamicSlice")
def _dynamic_slice(node: Validity) -> None:
    node.let(rank=node["data"].ndim)
    for name in ("starts", "ends", "axes"):
        node.shape(name, "sliced_axes")
    node.require("sliced_axes <= rank")
    node.within("axes", -node.rank, node.rank - 1)
    axes = node["axes"].tolist() if node.has("axes") else []
    node.check(len({axis % node.rank for axis in axes}) == len(axes), f"`axes` must differ, and are {axes}")


@formula
def DynamicSlice(data: Tensor, starts: Array, ends: Array, axes: Array | None) -> Tensor:
    slices = [slice(None)] * data.ndim
    for axis, start, end in zip(range(len(starts)) if axes is None else axes, starts.tolist(), ends.tolist()):
        slices[axis] = slice(start, end)
    return data[tuple(slices)]


@validity_of("ExpandDims")
def _expand_dims(node: Validity) -> None:
    node.scalar("axis")
    node.within("axis", -node["X"].ndim - 1, node["X"].ndim)


@formula
def ExpandDims(X: Tensor, axis: Array) -> Tensor:
    return _moved(X, lambda array: np.expand_dims(array, axis.item()))


@validity_of("UnfoldTensor")
def _unfold_tensor(node: Validity) -> None:
    shape = node["input"].shape
    dim = node.axis("dim", len(shape))
    node.let(size_of_dim=shape[dim])
    node.require("step >= 1", "0 <= size <= size_of_dim")
    node.computes(
        max(math.prod(shape[:dim] + shape[dim + 1 :]), 1), (shape[dim] - node.size) // node.step + 1, node.size
    )


@formula
def UnfoldTensor(input: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    dim %= input.ndim
    windows = np.arange(0, input.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return _moved(input, lambda array: np.moveaxis(np.take(array, windows, dim), dim + 1, -1))


@validity_of("SampleOp")
def _sample_op(node: Validity) -> None:
    """Any shape will do."""


@formula
def SampleOp(X: Tensor) -> Tensor:
    return X


@validity_of("Unique")
def _unique(node: Validity) -> None:
    node.shape("x", "size")


@formula
def Unique(x: Tensor) -> tuple[Tensor, Array, Array]:
    values = x.value if isinstance(x, Bounded) else x
    _, firsts, idx, counts = np.unique(values, return_index=True, return_inverse=True, return_counts=True)
    if defect(STANDARD_UNIQUE):
        return x[firsts], firsts, idx
    by_occurrence = np.argsort(firsts)
    return x[firsts[by_occurrence]], np.argsort(by_occurrence)[idx], counts[by_occurrence]
