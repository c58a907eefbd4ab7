"""Ops that move, pick or enumerate elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from backends.oracle.core.bounded import Bounded, rounded
from backends.oracle.core.context import Diagnosis, current, defect, observed
from backends.oracle.core.evaluation import formula
from backends.oracle.core.functions import where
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


@formula
def GatherND(data: Tensor, indices: Array) -> Tensor:
    return _moved(data, lambda array: array[tuple(np.moveaxis(indices, -1, 0))])


@formula
def Pad(data: Bounded, pads: Array, value: Bounded | None, *, mode: Any = "constant") -> Bounded:
    begins_and_ends = pads.reshape(2, data.ndim).T
    removed, added = np.maximum(-begins_and_ends, 0), np.maximum(begins_and_ends, 0)
    if math.prod((data.shape + added.sum(-1)).tolist()) > _LONGEST_RANGE * 10:
        raise InputError("the padded tensor is too large to judge")
    kept = data[tuple(slice(begin, max(size - end, 0)) for size, (begin, end) in zip(data.shape, removed))]
    padded = kept.rearranged(lambda array: np.pad(array, added, mode))
    if mode != "constant" or value is None:
        return padded
    return where(np.pad(np.ones(kept.shape, bool), added), padded, value.reshape())


def _steps(count: float) -> Array:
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
    if fewest != most:  # whether the last element is short of the limit hangs on a rounding
        count = next((n for n in (fewest, most) if observed("Y", (int(n),)) is not None), count)
    Y = start + delta * _steps(count)
    # A kernel may add `delta` again and again, and round each time.
    return Y.widened(current().arithmetic.unit * np.cumsum(np.abs(Y.value) + Y.radius) * (np.arange(len(Y)) > 0))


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


@formula
def Trilu(X: Tensor, k: Array | None, *, upper: int = 1) -> Tensor:
    rows, columns = np.indices(X.shape[-2:])
    diagonal = 0 if k is None else k.item()
    kept = columns - rows >= diagonal if upper else columns - rows <= diagonal
    if isinstance(X, Bounded) and not np.isfinite(X.value).all() and defect(MASKS_BY_PRODUCT):
        return Bounded(X.value * kept)
    return _moved(X, lambda array: np.where(kept, array, np.zeros((), array.dtype)))


@formula
def Crop(input: Bounded, *, border: Sequence[int] = (0, 0, 0, 0), scale: Sequence[int] = ()) -> Bounded:
    left, top, right, bottom = border
    height, width = scale or (input.shape[2] - top - bottom, input.shape[3] - left - right)
    return input[:, :, top : top + height, left : left + width]


@formula
def DynamicSlice(data: Tensor, starts: Array, ends: Array, axes: Array | None) -> Tensor:
    slices = [slice(None)] * data.ndim
    for axis, start, end in zip(range(len(starts)) if axes is None else axes, starts.tolist(), ends.tolist()):
        slices[axis] = slice(start, end)
    return data[tuple(slices)]


@formula
def ExpandDims(X: Tensor, axis: Array) -> Tensor:
    return _moved(X, lambda array: np.expand_dims(array, axis.item()))


@formula
def UnfoldTensor(input: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    dim %= input.ndim
    windows = np.arange(0, input.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return _moved(input, lambda array: np.moveaxis(np.take(array, windows, dim), dim + 1, -1))


@formula
def SampleOp(X: Tensor) -> Tensor:
    return X


@formula
def Unique(x: Tensor) -> tuple[Tensor, Array, Array]:
    values = x.value if isinstance(x, Bounded) else x
    _, firsts, idx, counts = np.unique(values, return_index=True, return_inverse=True, return_counts=True)
    if defect(STANDARD_UNIQUE):
        return x[firsts], firsts, idx
    by_occurrence = np.argsort(firsts)
    return x[firsts[by_occurrence]], np.argsort(by_occurrence)[idx], counts[by_occurrence]
