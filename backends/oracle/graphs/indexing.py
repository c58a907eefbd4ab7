"""The standard ops that read or write elements at given indices."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import values_only
from backends.oracle.core.expected import Output
from backends.oracle.graphs import reductions
from backends.oracle.graphs.moves import Concat
from backends.oracle.graphs.standard import (
    Values,
    could_be_zero,
    exact,
    in_integers,
    moved,
    numbers,
    require,
    value_of,
)
from generators.dtypes import Array, DType, is_float
from generators.errors import Invalid

# The position of each op's indices, on whose values no shape depends.
TAKE_INDICES = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), 1),
    "MaxUnpool": 1,
    "RoiAlign": 2,
    "TensorScatter": 2,
}


def _from_the_front(indices: Array, sizes: int | Sequence[int]) -> Array:
    indices, limits = indices.astype(np.int64), np.array(sizes, np.int64)
    if ((indices < -limits) | (indices >= limits)).any():
        raise Invalid(f"each index must lie within its axis, of the size {sizes}")
    return np.where(indices < 0, indices + limits, indices)


def _places_of_elements(shape: Sequence[int], indices: Array, axis: int) -> Array:
    """Where in a flattened tensor the indices along one axis point."""
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = _from_the_front(indices, shape[axis])
    return np.asarray(np.ravel_multi_index(tuple(coordinates), shape)) if indices.size else indices


def _places_of_slices(shape: Sequence[int], indices: Array) -> Array:
    """Which slice each tuple in the last axis of `indices` names, with the leading axes of `shape` flattened."""
    depth = indices.shape[-1]
    strides = np.array([math.prod(shape[axis + 1 : depth]) for axis in range(depth)], np.int64)
    return np.asarray(_from_the_front(indices, shape[:depth]) @ strides)


@exact
def Gather(x: Values, indices: Array, *, axis: int = 0) -> Values:
    places = _from_the_front(indices, x.shape[axis])
    return moved(x, lambda array: array.take(places, axis))


@exact
def GatherElements(x: Values, indices: Array, *, axis: int = 0) -> Values:
    places = _places_of_elements(x.shape, indices, axis)
    return moved(x, lambda array: array.take(places))


@exact
def GatherND(x: Values, indices: Array, *, batch_dims: int = 0) -> Values:
    batch, end = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    require(indices.shape[:batch_dims] == batch, "GatherND whose inputs differ in their batch axes")
    slices = math.prod(x.shape[batch_dims:end])
    starts = np.arange(math.prod(batch)).reshape(batch + (1,) * (indices.ndim - 1 - batch_dims)) * slices
    places = starts + _places_of_slices(x.shape[batch_dims:], indices)
    return moved(x, lambda array: array.reshape(math.prod(x.shape[:end]), *x.shape[end:]).take(places, 0))


@exact
def Compress(x: Values, condition: Array, *, axis: int | None = None) -> Values:
    return moved(x, lambda array: np.compress(condition, array, axis))


@exact
def NonZero(x: Values) -> Output:
    """If an element could as well be 0, even the number of indices is open."""
    require(x.ndim, "NonZero of a scalar, whose result has no row in the spec and one in ONNX Runtime")
    indices = np.array(np.nonzero(value_of(x)))
    if isinstance(x, Bounded) and could_be_zero(x).any():
        return Output(indices, open=True, dtype=np.int64, spare_from=(1, 0))
    return Output(indices, dtype=np.int64)


def _sum(terms: Values, axes: tuple[int, ...]) -> Bounded | Output:
    if not isinstance(terms, Bounded):
        return in_integers(lambda array: array.sum(axes), terms)
    total = terms.sum(axes)
    if values_only():
        return total
    return Bounded(
        total.value, np.where(reductions.adds_exactly(terms, np.abs(terms.value).sum(axes)), 0, total.radius)
    )


def _mean(terms: Values, axes: tuple[int, ...]) -> Values:
    """Unlike ReduceMean, it rounds the mean of integers down, and their sum cannot overflow."""
    if isinstance(terms, Bounded):
        return terms.mean(axes)
    return np.asarray(terms.astype(object).sum(axes) // terms.shape[-1], terms.dtype)


def _last(terms: Values, axes: tuple[int, ...]) -> Output:
    """The spec does not say which of several updates to one place wins, so it is open unless they agree."""
    updates = terms[..., 1:]
    differ = (value_of(updates) != value_of(updates)[..., -1:]).any(axes) & (updates.shape[-1] > 1)
    last = (
        Bounded(updates.value[..., -1], updates.radius.max(axes)) if isinstance(updates, Bounded) else updates[..., -1]
    )
    return Output(last, open=differ)


_REDUCTIONS: dict[str, Callable[[Values, tuple[int, ...]], Values | Output]] = {
    "none": _last,
    "add": _sum,
    "mul": reductions.product,
    "max": reductions.largest,
    "min": reductions.smallest,
    "mean": _mean,
}


def _scattered(x: Values, rows: int, places: Array, updates: Values, reduction: str, dtype: DType) -> Output:
    """`x` counts as a matrix with this many rows, and each of the `places` names the row for one row of `updates`.

    All rows that get equally many updates are reduced at once, each over its old value and its updates.
    """
    require(reduction in _REDUCTIONS, f"a scatter with the reduction {reduction!r}")
    require(reduction == "none" or dtype.kind not in "Ocb", f"a scatter that reduces {dtype} values")
    if isinstance(x, Bounded) or isinstance(updates, Bounded):
        require(reduction != "mean" or is_float(dtype), "a mean of integers that depend on an earlier rounding")
        x, updates = numbers(x), numbers(updates)
    width = x.size // max(rows, 1)
    y, updates = x.reshape(rows, width).copy(), updates.reshape(places.size, width)
    left_open = np.zeros((rows, width), bool)
    order = np.argsort(places, axis=None, kind="stable")
    targets, starts, counts = np.unique(places.ravel()[order], return_index=True, return_counts=True)
    for count in np.unique(counts).tolist():
        these = counts == count
        chosen = updates[order[starts[these, None] + np.arange(count)]].swapaxes(1, 2)
        result = _REDUCTIONS[reduction](Concat(y[targets[these]][..., None], chosen, axis=2), (2,))
        output = result if isinstance(result, Output) else Output(result)
        y[targets[these]] = output.values
        left_open[targets[these]] = False if output.open is None else output.open
    return Output(moved(y, lambda array: array.reshape(x.shape)), left_open.reshape(x.shape), dtype)


@exact
def ScatterND(
    x: Values, indices: Array, updates: Values, *, reduction: str = "none", dtypes: Sequence[DType]
) -> Output:
    rows = math.prod(x.shape[: indices.shape[-1]])
    return _scattered(x, rows, _places_of_slices(x.shape, indices), updates, reduction, dtypes[0])


@exact
def ScatterElements(
    x: Values, indices: Array, updates: Values, *, axis: int = 0, reduction: str = "none", dtypes: Sequence[DType]
) -> Output:
    return _scattered(x, x.size, _places_of_elements(x.shape, indices, axis), updates, reduction, dtypes[0])


@exact
def Scatter(x: Values, indices: Array, updates: Values, *, axis: int = 0, dtypes: Sequence[DType]) -> Output:
    return ScatterElements(x, indices, updates, axis=axis, dtypes=dtypes)


@exact
def TensorScatter(
    cache: Values,
    update: Values,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    dtypes: Sequence[DType],
) -> Output:
    coordinates = np.indices(update.shape, sparse=True)
    positions = coordinates[axis] + (0 if starts is None else starts[coordinates[0]])
    positions = positions % cache.shape[axis] if mode == "circular" else positions
    return ScatterElements(cache, np.broadcast_to(positions, update.shape), update, axis=axis, dtypes=dtypes)
