"""NumPy's functions, for bounded arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from backends.oracle.core.bounded import Bounded, Operand, between, bilinear, bounded, rounded, summation_error
from backends.oracle.core.context import Diagnosis, arithmetic_of, current, defect, values_only
from backends.oracle.core.long_sums import LONG
from backends.oracle.core.running_sums import of_einsum
from generators.dtypes import Array

# Vectorised kernels use polynomials and rational functions that are good to a few units of roundoff. For the
# bounded S-shaped functions that error is absolute: their tails have no relative accuracy.
FUNCTION_UNITS = 6.0
# Kernels take erf from formulas of Abramowitz and Stegun that cancel near 0. The worse is 7.1.28, 1 - (1 + p(x))^-16.
# It is off by 5 units, the power makes 16 of the sum's rounding, and its four squarings add 15.
ERF_ABSOLUTE_UNITS = 36.0
_ERF_GRID, _ERF_AT_ONCE = 1024, 1 << 14  # points in a unit, and elements that stay in the processor's cache
_LARGEST_FLOAT16 = 65504.0
# The radius of a number beyond that. A float32 rounding at this size is still far too small to change its sign.
_FAR_BEYOND_FLOAT16 = 2.0**30
TRUNCATES_TO_BFLOAT16 = Diagnosis("truncates to bfloat16")
TRUNCATES_TO_FLOAT16 = Diagnosis("truncates to float16")


def monotone(function: Callable[[Array], Array], x: Operand, relative: float = 0, absolute: float = 0) -> Bounded:
    """A monotone function whose kernels err by `relative` and `absolute` units of roundoff."""
    x = bounded(x)
    result = Bounded(function(x.value)) if x.is_exact else between(*map(function, x.ends()))
    return _approximated(result, relative, absolute) if relative or absolute else result


def _approximated(y: Bounded, relative: float, absolute: float) -> Bounded:
    if values_only():
        return y
    arithmetic = current().arithmetic
    unit, storing = arithmetic.inner.unit, arithmetic.unit if arithmetic.wide else 0
    return y.widened((unit * relative + storing) * (np.abs(y.value) + y.radius) + (unit * absolute + arithmetic.tiny))


def _function_error() -> float:
    arithmetic = current().arithmetic
    return FUNCTION_UNITS * arithmetic.inner.unit + (arithmetic.unit if arithmetic.wide else 0)


@cache
def _erf_series() -> Array:
    """The first Taylor coefficients of erf at each point of a grid up to 6, from where on erf is 1 in float64."""
    x = np.arange(6 * _ERF_GRID + 1) / _ERF_GRID
    series = [np.array([*map(math.erf, x)]), 2 / math.sqrt(math.pi) * np.exp(-x * x)]
    for n in range(4):  # from y'' = -2 x y'
        series.append(-2 * (x * (n + 1) * series[n + 1] + n * series[n]) / ((n + 1) * (n + 2)))
    return np.array(series)


def _erf(x: Array) -> Array:
    if x.size < _ERF_AT_ONCE:
        return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)
    flat, y = x.ravel(), np.empty(x.size)
    for part in (slice(start, start + _ERF_AT_ONCE) for start in range(0, x.size, _ERF_AT_ONCE)):
        size = np.minimum(np.abs(flat[part]), 6)
        point = np.rint(np.fmax(size, 0) * _ERF_GRID).astype(np.intp)  # a NaN takes any point, and stays in `rest`
        rest, total = size - point / _ERF_GRID, 0.0
        for coefficients in _erf_series()[::-1]:
            total = total * rest + coefficients.take(point)
        y[part] = np.copysign(total, flat[part])
    return y.reshape(x.shape)


def erf(x: Operand) -> Bounded:
    """Computing erf is slow, so its steepest slope within the radius stands in for the two ends."""
    x = bounded(x)
    if x.is_exact:
        return _approximated(Bounded(_erf(x.value)), FUNCTION_UNITS, ERF_ABSOLUTE_UNITS)
    slope = 2 / math.sqrt(math.pi) * np.exp(-np.square(np.maximum(np.abs(x.value) - x.radius, 0)))
    return _approximated(Bounded(_erf(x.value), np.fmin(slope * x.radius, 2)), FUNCTION_UNITS, ERF_ABSOLUTE_UNITS)


def tanh(x: Operand) -> Bounded:
    return monotone(np.tanh, x, FUNCTION_UNITS, FUNCTION_UNITS)


def sigmoid(x: Operand) -> Bounded:
    return monotone(lambda v: 1 / (1 + np.exp(-v)), x, FUNCTION_UNITS, FUNCTION_UNITS)


def softplus(x: Operand) -> Bounded:
    return monotone(lambda v: np.logaddexp(0, v), x, FUNCTION_UNITS, FUNCTION_UNITS)


def range_reduced(x: Operand) -> Bounded:
    """Kernels first reduce the argument by a rounded constant, which costs accuracy in proportion to it."""
    x = bounded(x)
    return x.widened(current().arithmetic.inner.unit * np.abs(x.value))


def exp(x: Operand) -> Bounded:
    return monotone(np.exp, range_reduced(x), FUNCTION_UNITS)


def log(x: Operand) -> Bounded:
    return monotone(lambda v: np.log(np.maximum(v, 0)), x, FUNCTION_UNITS, 1)


def sqrt(x: Operand) -> Bounded:
    """Of a quantity that cannot be negative, though its radius may reach below zero."""
    return monotone(lambda v: np.sqrt(np.maximum(v, 0)), x, 2)


def square(x: Operand) -> Bounded:
    return bounded(x) * x


def sin(x: Operand) -> Bounded:
    x = range_reduced(x)
    return Bounded(np.sin(x.value)).widened(np.minimum(x.radius, 2) + _function_error())


def cos(x: Operand) -> Bounded:
    return Bounded(np.cos(bounded(x).value), sin(x).radius)


def _chosen(choose: np.ufunc, a: Bounded, b: Bounded) -> Bounded:
    if a.is_exact and b.is_exact:
        return Bounded(choose(a.value, b.value))
    return between(*(choose(x, y) for x, y in zip(a.ends(), b.ends())))


def maximum(a: Operand, b: Operand) -> Bounded:
    return _chosen(np.maximum, bounded(a), bounded(b))


def minimum(a: Operand, b: Operand) -> Bounded:
    return _chosen(np.minimum, bounded(a), bounded(b))


def clip(x: Operand, low: Operand, high: Operand) -> Bounded:
    return minimum(maximum(x, low), high)


def stored(x: Bounded, dtype: DTypeLike | None = None) -> Bounded:
    """An intermediate that a kernel may store in the case's 16-bit dtype, or may keep as it is.

    Storing adds one rounding to that dtype. If the dtype can hold the exact value, the radius at most doubles.
    """
    context = current()
    storage = arithmetic_of(context.storage if dtype is None else np.dtype(dtype))
    if storage.unit <= context.arithmetic.unit or context.values_only:
        return x
    truncates = storage.dtype == ml_dtypes.bfloat16 and defect(TRUNCATES_TO_BFLOAT16)
    units = 2 if truncates or TRUNCATES_TO_FLOAT16 in context.switches else 1
    rounding = units * storage.unit * (np.abs(x.value) + x.radius + storage.tiny)
    # The nearest number of the type is no further away than the exact value, if that is one. A truncation can be.
    if np.count_nonzero(near := x.radius < rounding if units == 1 else x.radius == 0):
        rounding = np.where(near & (x.value.astype(storage.dtype) == x.value), x.radius, rounding)
    return x.widened(rounding)


def is_at_the_limit(value: Array) -> Array:
    """Which elements may be all that float16 could keep of a larger number."""
    return np.abs(value) >= _LARGEST_FLOAT16 if value.dtype == np.float16 else np.zeros((), bool)


def _before_rounding(value: Array) -> Bounded:
    """All the numbers that round to `value`."""
    limits, exact = ml_dtypes.finfo(value.dtype), value.astype(np.float64)
    _, exponent = np.frexp(np.maximum(np.abs(exact), float(limits.smallest_normal)))
    half_a_step = np.where(np.isfinite(exact), np.ldexp(float(limits.eps), exponent - 2), 0)
    if not (beyond := is_at_the_limit(value)).any():
        return Bounded(exact, half_a_step)
    middle = np.copysign(_FAR_BEYOND_FLOAT16 + _LARGEST_FLOAT16 - 16, exact)  # 16 is half of float16's last step
    return Bounded(np.where(beyond, middle, exact), np.where(beyond, _FAR_BEYOND_FLOAT16, half_a_step))


def taken_in(value: Array, inexact: bool = False) -> Bounded:
    """A model's float input or weight, which a backend with a narrower arithmetic rounds as it reads it.

    An `inexact` input was read out of a running model, where it may have reached its consumer unrounded. It stands for
    every number that rounds to it. At ±65504 or ±∞ in float16, that is any number beyond the range.
    """
    if inexact and not values_only():
        numbers = _before_rounding(value)
        is_narrowed = current().arithmetic.unit > arithmetic_of(value.dtype).unit
        return rounded(numbers.value, numbers.radius) if is_narrowed else numbers
    arithmetic, exact = current().arithmetic, value.astype(np.float64)
    if value.dtype == arithmetic.dtype or value.dtype.itemsize < arithmetic.dtype.itemsize:
        return Bounded(exact)
    if arithmetic.dtype == ml_dtypes.bfloat16 and defect(TRUNCATES_TO_BFLOAT16):
        return Bounded(exact).widened(2 * arithmetic.unit * np.abs(exact))  # a whole step, where rounding costs half
    return bounded(exact)


def maybe_truncated(x: Bounded) -> Bounded:
    """`x`, unless the defect is on that each step is truncated to the case's 16-bit dtype. That costs a whole step."""
    storage = current().storage
    cause = TRUNCATES_TO_FLOAT16 if storage == np.float16 else TRUNCATES_TO_BFLOAT16
    return stored(x) if storage.itemsize == 2 and defect(cause) else x


def round_trip(x: Bounded, dtype: DTypeLike) -> Bounded:
    """`x` after a cast to `dtype` that surely takes place."""
    return monotone(lambda v: v.astype(dtype).astype(np.float64), x)


def softmax(x: Bounded, axis: int = -1) -> Bounded:
    """Bounded as a whole, since numerator and denominator err together. A row of -inf gives NaN."""
    arithmetic = current().arithmetic
    shifted = x.value - x.value.max(axis, keepdims=True, initial=-np.inf)
    if values_only():
        terms = np.exp(shifted)
        return Bounded(terms / terms.sum(axis, keepdims=True))
    shift_and_exp = (arithmetic.unit + arithmetic.inner.unit) * np.abs(shifted) + _function_error()
    slack = np.where(np.isfinite(shifted), x.radius + shift_and_exp, 0)
    low, terms, high = np.exp(shifted - slack), np.exp(shifted), np.exp(np.minimum(shifted + slack, 200))
    # A weight is lowest when its own term is low and all the others are high.
    lowest = low / (low + np.maximum(high.sum(axis, keepdims=True) - high, 0))
    highest = high / (high + np.maximum(low.sum(axis, keepdims=True) - low, 0))
    total = terms.sum(axis, keepdims=True)
    weights = terms / total
    result = between(np.fmax(lowest, 0), weights, np.fmin(highest, high > 0))
    summing: Array | float = sum(summation_error(x.shape[axis])) + (arithmetic.unit if arithmetic.wide else 0)
    if x.shape[axis] >= LONG:
        summing = np.fmin(Bounded(terms).sum(axis, keepdims=True).radius / total, summing)
    # The last term lets a kernel give a masked weight the smallest normal number in place of 0.
    return result.widened((summing + 2 * arithmetic.unit) * (weights + result.radius) + 4 * arithmetic.tiny)


def einsum(subscripts: str, a: Operand, b: Operand) -> Bounded:
    """Of two operands, with explicit `->` and no ellipsis."""
    a, b = bounded(a), bounded(b)
    operands, kept = subscripts.split("->")
    sizes = dict(zip(operands.replace(",", ""), a.shape + b.shape))
    terms = math.prod(size for letter, size in sizes.items() if letter not in kept)
    product = partial(np.einsum, subscripts)
    return bilinear(product, a, b, terms, of_einsum(product, subscripts, a.value, b.value))


def zeros(*shape: int) -> Bounded:
    return Bounded(np.zeros(shape))


def where(condition: Array | bool, a: Operand, b: Operand) -> Bounded:
    a, b = bounded(a), bounded(b)
    return Bounded(np.where(condition, a.value, b.value), np.where(condition, a.radius, b.radius))


def either(a: Operand, b: Operand, where: Array | bool = True) -> Bounded:
    """`a`, with a radius that also reaches `b` where a discontinuous choice could go both ways."""
    a, b = bounded(a), bounded(b)
    return Bounded(a.value, np.where(where, np.maximum(a.radius, np.abs(b.value - a.value) + b.radius), a.radius))


def concatenate(parts: Sequence[Bounded], axis: int = 0) -> Bounded:
    random_errors = [part.random_error for part in parts if part.random_error is not None]
    random_error = np.concatenate(random_errors, axis) if len(random_errors) == len(parts) else None
    value, radius = np.concatenate([p.value for p in parts], axis), np.concatenate([p.radius for p in parts], axis)
    return Bounded(value, radius, random_error)


def stack(parts: Sequence[Bounded], axis: int = 0) -> Bounded:
    return Bounded(np.stack([p.value for p in parts], axis), np.stack([p.radius for p in parts], axis))


def split(x: Bounded, sections: int | Sequence[int], axis: int = -1) -> list[Bounded]:
    """As `numpy.split`: into equal sections, or at the given indices."""
    return [Bounded(*pair) for pair in zip(np.split(x.value, sections, axis), np.split(x.radius, sections, axis))]


@contextmanager
def in_arithmetic(dtype: DTypeLike) -> Iterator[None]:
    """For steps that the spec puts in another type, if that is narrower."""
    context = current()
    usual, narrow = context.arithmetic, arithmetic_of(np.dtype(dtype))
    context.arithmetic = narrow if narrow.unit > usual.unit else usual
    try:
        yield
    finally:
        context.arithmetic = usual
