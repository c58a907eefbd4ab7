"""The standard ops that rank elements. An index is open where the radii allow another order, or a NaN takes part."""

from collections.abc import Sequence

import numpy as np

from backends.oracle.core.bounded import Bounded, between
from backends.oracle.core.context import values_only
from backends.oracle.core.expected import Output
from backends.oracle.graphs.reductions import as_lines
from backends.oracle.graphs.standard import Observed, Values, exact, moved, require, value_of
from generators.dtypes import Array, DType


def _negated(x: Values) -> Values:
    """In the opposite order. For integers that is the complement, which cannot overflow."""
    return -x if isinstance(x, Bounded) else ~x


def _has_nan(lines: Bounded) -> Array:
    return np.asarray(np.isnan(lines.value).any(-1, keepdims=True) & (not values_only()))


def _index_of_largest(x: Values, axis: int, keepdims: int, select_last_index: int) -> Output:
    lines = moved(x, lambda array: np.moveaxis(array, axis, -1)[..., :: -1 if select_last_index else 1])
    index = value_of(lines).argmax(-1, keepdims=True)
    uncertain = np.zeros(index.shape, bool)
    if isinstance(lines, Bounded):
        low, _, high = lines.ends()
        rivals = high >= np.take_along_axis(low, index, -1)
        is_blurred = (rivals & (lines.radius > 0)).any(-1, keepdims=True)
        uncertain = (is_blurred & (rivals.sum(-1, keepdims=True) > 1)) | _has_nan(lines)
    if select_last_index:
        index = x.shape[axis] - 1 - index
    index, uncertain = (np.moveaxis(one, -1, axis) if keepdims else one[..., 0] for one in (index, uncertain))
    return Output(index, uncertain, np.int64)


@exact
def ArgMax(x: Values, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Output:
    return _index_of_largest(x, axis, keepdims, select_last_index)


@exact
def ArgMin(x: Values, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Output:
    return _index_of_largest(_negated(x), axis, keepdims, select_last_index)


@exact
def Hardmax(x: Bounded, *, axis: int | None = None, opset: int, dtypes: Sequence[DType]) -> Output:
    lines, axis = as_lines(x, axis, opset)
    first, hot = ArgMax(lines, axis=axis), np.zeros(lines.shape)
    np.put_along_axis(hot, value_of(first.values), 1, axis)
    return Output(hot.reshape(x.shape), np.broadcast_to(np.asarray(first.open), hot.shape).reshape(x.shape), dtypes[0])


def _could_move(ranked: Bounded) -> Array:
    """Of lines in rising order, the elements that the radii could put elsewhere."""
    low, _, high = ranked.ends()
    meets_next = np.maximum.accumulate(high, -1)[..., :-1] >= np.minimum.accumulate(low[..., ::-1], -1)[..., -2::-1]
    edge = np.zeros((*ranked.shape[:-1], 1), bool)
    meets = np.concatenate([edge, meets_next], -1) | np.concatenate([meets_next, edge], -1)
    return np.asarray(meets & ranked.radius.any(-1, keepdims=True))


@exact
def TopK(
    x: Values,
    given: Array | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
    dtypes: Sequence[DType],
    observed: Observed,
) -> tuple[Output, Output]:
    """Of equal elements the first comes first. Unsorted results are judged in the order of the backend's indices."""
    k = k if given is None else given.item()
    require(0 <= k <= x.shape[axis], f"the top {k} of {x.shape[axis]} elements")
    keys = moved(_negated(x) if largest else x, lambda array: np.moveaxis(array, axis, -1))
    order = np.argsort(value_of(keys), -1, kind="stable")
    ranked = moved(keys, lambda array: np.take_along_axis(array, order, -1))
    index, top = order[..., :k], ranked[..., :k]
    no_index = no_value = np.zeros(index.shape, bool)
    if isinstance(ranked, Bounded):
        no_index = no_value = no_value | _has_nan(ranked)
        if not ranked.is_exact:
            no_index = no_index | _could_move(ranked)[..., :k]
            top = between(*(np.sort(end, -1)[..., :k] for end in ranked.ends()))
    if not sorted and k > 1 and not values_only():
        theirs = observed(1)
        if theirs is None or theirs.ndim != x.ndim or np.moveaxis(theirs, axis, -1).shape != index.shape:
            no_index = no_value = np.ones(index.shape, bool)
        else:
            rank = np.moveaxis(theirs, axis, -1).argsort(-1).argsort(-1)
            places = np.take_along_axis(index.argsort(-1), rank, -1)
            index, top = np.take_along_axis(index, places, -1), moved(top, lambda v: np.take_along_axis(v, places, -1))
            no_index = no_value = np.broadcast_to(no_index.any(-1, keepdims=True), index.shape)
    values = moved(_negated(top) if largest else top, lambda array: np.moveaxis(array, -1, axis))
    index, no_index, no_value = (np.moveaxis(one, -1, axis) for one in (index, no_index, no_value))
    return Output(values, no_value, dtypes[0]), Output(index, no_index, np.int64)


@exact
def Unique(x: Values, *, axis: int | None = None, sorted: int = 1) -> tuple[Values, Output, Output, Output]:
    is_plain = not isinstance(x, Bounded) or (x.is_exact and not np.isnan(x.value).any())
    require(is_plain, "Unique of NaN, or of numbers that depend on an earlier rounding")
    _, first, inverse, counts = np.unique(value_of(x), True, True, True, axis)
    order = np.arange(len(first)) if sorted else first.argsort()
    indices = first[order], order.argsort()[inverse.ravel()], counts[order]
    places, inverses, repeats = (Output(one, dtype=np.int64) for one in indices)
    return moved(x, lambda array: array.take(first[order], axis)), places, inverses, repeats
