"""The standard ops that sum, multiply or take extremes along axes, and the softmaxes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, rounded, summation_error
from backends.oracle.core.context import current, values_only
from backends.oracle.core.expected import Output
from backends.oracle.graphs.arithmetic import truncated_quotient
from backends.oracle.graphs.moves import listed
from backends.oracle.graphs.standard import (
    Values,
    exact,
    in_integers,
    moved,
    numbers,
    standard,
    undefined_where,
)
from backends.oracle.graphs.unary import Log
from generators.dtypes import Array, DType, integer_range, is_float

Axes = tuple[int, ...]


def _reduction(reduce: Callable[[Any, Axes], Values | Output]) -> Callable[..., Output]:
    """Makes a Reduce op of a function that reduces the given axes and drops them."""

    def formula(
        x: Values,
        given: Array | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
        dtypes: Sequence[DType],
    ) -> Output:
        chosen = tuple(listed(given, axes) or (() if noop_with_empty_axes else range(x.ndim)))
        result = reduce(x, chosen)
        output = result if isinstance(result, Output) else Output(result)
        values, left_open = output.values, output.open
        if isinstance(values, Bounded) and not is_float(dtypes[0]):
            values = f.monotone(np.trunc, values)
        if keepdims:
            values = moved(values, lambda array: np.expand_dims(array, chosen))
            left_open = np.expand_dims(left_open, chosen) if left_open is not None and np.ndim(left_open) else left_open
        return Output(values, left_open, dtypes[0])

    formula.__name__ = reduce.__name__
    return formula


def _sum_of(term: Callable[[Any], Any], x: Values, axes: Axes) -> Bounded | Output:
    if isinstance(x, Bounded):
        terms: Bounded = term(x)
        return terms.sum(axes)
    return in_integers(lambda array: np.sum(term(array), axes), x)


@standard
@_reduction
def ReduceSum(x: Values, axes: Axes) -> Bounded | Output:
    return _sum_of(lambda term: term, x, axes)


@standard
@_reduction
def ReduceL1(x: Values, axes: Axes) -> Bounded | Output:
    return _sum_of(abs, x, axes)


@standard
@_reduction
def ReduceSumSquare(x: Values, axes: Axes) -> Bounded | Output:
    return _sum_of(lambda term: term * term, x, axes)


@standard
@_reduction
def ReduceL2(x: Values, axes: Axes) -> Bounded:
    return f.sqrt(f.stored(f.square(numbers(x)).sum(axes)))


@standard
@_reduction
def ReduceMean(x: Values, axes: Axes) -> Bounded | Output:
    if isinstance(x, Bounded):
        return x.mean(axes)
    count = math.prod(x.shape[axis] for axis in axes)
    if not count:
        return Output(np.asarray(x.sum(axes)), open=True)
    wide = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
    quotient = truncated_quotient(np.asarray(wide.sum(axes)), np.array(count, wide.dtype))
    return Output(quotient.values, open=in_integers(lambda array: array.sum(axes), x).open)


@standard
@_reduction
def ReduceLogSum(x: Values, axes: Axes) -> Bounded:
    return Log(f.stored(numbers(x).sum(axes)))


def _peak(x: Bounded, axes: Axes) -> Bounded:
    """What kernels subtract before they take exponentials. Any number near the largest does as well."""
    largest = x.value.max(axes, keepdims=True, initial=-np.inf)
    return Bounded(np.where(np.isfinite(largest), largest, 0))


def _log_of_exponentials(shifted: Bounded, axes: Axes) -> Bounded:
    return f.stored(f.log(f.stored(f.stored(f.exp(shifted)).sum(axes, keepdims=True))))


@standard
@_reduction
def ReduceLogSumExp(x: Values, axes: Axes) -> Values:
    peak = _peak(numbers(x), axes)
    return moved(_log_of_exponentials(f.stored(numbers(x) - peak), axes) + peak, lambda array: array.squeeze(axes))


def _product(multiply: Callable[[Array], Array], x: Bounded, factors: int) -> Bounded:
    """In any order, so a part of the product may overflow or be flushed where the whole is not."""
    product = multiply(x.value)
    if values_only():
        return Bounded(product)
    arithmetic, sizes = current().arithmetic, np.abs(x.value)
    highest = multiply((sizes + x.radius) * (1 + arithmetic.inner.unit))
    largest_part = multiply(np.maximum(sizes, 1))
    y = rounded(product, np.maximum(highest - np.abs(product), 0) + factors * arithmetic.inner.tiny * largest_part)
    return undefined_where(largest_part > float(ml_dtypes.finfo(arithmetic.inner.dtype).max), y)


def product(x: Values, axes: Axes) -> Bounded | Output:
    def multiply(array: Array) -> Array:
        return np.asarray(array.prod(axes))

    if isinstance(x, Bounded):
        return _product(multiply, x, math.prod(x.shape[axis] for axis in axes))
    return in_integers(multiply, x)


@standard
@_reduction
def ReduceProd(x: Values, axes: Axes) -> Bounded | Output:
    return product(x, axes)


def _limits(dtype: DType) -> tuple[int, int]:
    return (False, True) if dtype == np.bool_ else integer_range(dtype)


def largest(x: Values, axes: Axes) -> Values:
    return x.max(axes) if isinstance(x, Bounded) else np.asarray(x.max(axes, initial=_limits(x.dtype)[0]))


def smallest(x: Values, axes: Axes) -> Values:
    return x.min(axes) if isinstance(x, Bounded) else np.asarray(x.min(axes, initial=_limits(x.dtype)[1]))


@exact
@_reduction
def ReduceMax(x: Values, axes: Axes) -> Values:
    return largest(x, axes)


@exact
@_reduction
def ReduceMin(x: Values, axes: Axes) -> Values:
    return smallest(x, axes)


def _running(operation: np.ufunc, array: Array, axis: int, exclusive: int, reverse: int) -> Array:
    lines = np.moveaxis(array, axis, -1)[..., :: -1 if reverse else 1]
    if exclusive:
        first = np.full((*lines.shape[:-1], 1), operation.identity, array.dtype)
        lines = np.concatenate([first, lines], -1)[..., :-1]
    return np.moveaxis(operation.accumulate(lines, -1)[..., :: -1 if reverse else 1], -1, axis)


def adds_exactly(terms: Bounded, magnitude: Array) -> Array:
    """Whole numbers add up without rounding, in any order, as long as their `magnitude` fits the mantissa."""
    are_whole = terms.is_exact and not np.any(terms.value % 1)
    return np.asarray(are_whole & (magnitude * current().arithmetic.unit <= 0.5))


@exact
def CumSum(x: Values, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Bounded | Output:
    add = functools.partial(_running, np.add, axis=axis.item(), exclusive=exclusive, reverse=reverse)
    if not isinstance(x, Bounded):
        return in_integers(add, x)
    total = add(x.value)
    if values_only():
        return Bounded(total)
    # Each addition rounds a partial sum. In sequence those are the results themselves, whose sizes bound the error.
    # In another order, the rule for any sum holds.
    arithmetic, magnitude = current().arithmetic.inner, add(np.abs(x.value))
    in_sequence = arithmetic.unit * (add(np.abs(total)) + np.abs(total))
    in_any_order = summation_error(x.shape[axis.item()])[0] * magnitude
    errors = in_sequence + in_any_order + arithmetic.tiny * add(np.abs(np.sign(x.value)))
    return rounded(total, np.where(adds_exactly(x, magnitude), 0, errors + add(x.radius)))


@standard
def CumProd(x: Values, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Bounded | Output:
    multiply = functools.partial(_running, np.multiply, axis=axis.item(), exclusive=exclusive, reverse=reverse)
    return _product(multiply, x, x.shape[axis.item()]) if isinstance(x, Bounded) else in_integers(multiply, x)


def as_lines(x: Bounded, axis: int | None, opset: int) -> tuple[Bounded, int]:
    """The input of a softmax, and its axis. Before opset 13, all axes from `axis` on count as one."""
    if opset >= 13:
        return x, -1 if axis is None else axis
    axis = 1 if axis is None else axis
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), 1


@standard
def Softmax(x: Bounded, *, axis: int | None = None, opset: int) -> Bounded:
    return f.softmax(*as_lines(x, axis, opset)).reshape(*x.shape)


@standard
def LogSoftmax(x: Bounded, *, axis: int | None = None, opset: int) -> Bounded:
    lines, axis = as_lines(x, axis, opset)
    shifted = f.stored(lines - _peak(lines, (axis,)))
    y = shifted - _log_of_exponentials(shifted, (axis,))
    return undefined_where(np.asarray(np.isposinf(lines.value).any(axis, keepdims=True)), y).reshape(*x.shape)
