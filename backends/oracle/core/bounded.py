"""An array of float64 values, each with a radius within which any correct implementation's result lies.

A formula that is written on such arrays reads like the spec and yields its own tolerance. Below, u is the unit roundoff
of the arithmetic that the backend is held to, such as 2⁻²⁴ for float32. Each operation gives this radius:

- Add, subtract, multiply and divide carry their operands' radii along, and add u·|result|. A division adds that twice
  unless the divisor is a power of two, since kernels multiply by a rounded reciprocal.
- A sum or dot product of K < 128 terms t carries their radii along. It adds 2(1+√K)·u·Σ|t| for roundings that add up at
  random, and K·u·|Σt|/2 for terms that are alike, whose roundings all go one way. This bound is probabilistic. The
  worst case grows with K rather than √K, and would hide real faults.
- A sum of 128 terms or more gets a bias and a random error, by the rules in `long_sums`.
- A monotone function reaches its values at both ends of the operand's interval; erf takes its steepest slope between
  them instead. Since kernels use polynomials, most functions add 6u·|result|. Tanh, sigmoid and softplus also add an
  absolute 6u, and erf 36u. `functions` has the figures of each.
- Softmax reaches each weight's lowest and highest value, given the radii of the scores. Any weight, even a masked one,
  may also be off by four times the smallest normal number.
- Rounding to an integer has the radius 0 away from a tie, and one step near a tie. For an 8-bit code that is computed
  in float16, near means within a quarter of a step.
- Any inexact result also gets the smallest normal number, since kernels may flush subnormals to zero.

Exact arithmetic stays exact: an elementwise operation on exact operands has the radius 0 if its result fits the type.
So with a scale that is a power of two, rounding half to even is tested, and quantized outputs are compared exactly away
from ties too. Likewise, storing a value that a 16-bit type can hold at most doubles its radius.

A backend that stores each step in 16 bits but sums in float32 has two unit roundoffs. That of float32 applies within a
sum or a function, and that of the 16-bit type to the result of each step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from backends.oracle.core import long_sums
from backends.oracle.core.context import Arithmetic, Envelope, current, envelope, values_only
from backends.oracle.core.long_sums import LONG
from backends.oracle.core.running_sums import Order, Product, along
from generators.dtypes import Array

Operand: TypeAlias = "Bounded | Array | float | np.number[Any]"
Axes: TypeAlias = int | tuple[int, ...] | None

# Radii are capped, so that an unbounded one times an exact zero is zero and not NaN.
UNBOUNDED = 1e100
TF32_PRODUCTS = Envelope("float32 products in TF32")


class Bounded:
    __slots__ = ("radius", "random_error", "value")
    __array_ufunc__ = None  # makes `ndarray * Bounded` come here

    def __init__(self, value: Any, radius: Any = None, random_error: Array | None = None) -> None:
        """Exact, unless a radius is given.

        `random_error` is the part of the radius that is independent from one element to the next. Only long sums have
        it, and a step that does not know how to carry it leaves it out, which is always safe.
        """
        self.random_error = random_error
        self.value: Array = np.asarray(value, np.float64)
        self.radius: Array = np.zeros(self.value.shape) if radius is None else np.asarray(radius, np.float64)
        if self.radius.shape != self.value.shape:
            self.radius = np.broadcast_to(self.radius, self.value.shape).copy()

    def __repr__(self) -> str:
        return f"Bounded({self.value!r}, {self.radius!r})"

    @property
    def is_exact(self) -> bool:
        radius = self.radius
        return not radius.size or not (radius.item(0) or np.count_nonzero(radius))  # the first nearly always tells

    def widened(self, extra: Array | float) -> "Bounded":
        if values_only():
            return self
        radius = self.radius + extra
        if is_moderate(self.value):
            return Bounded(self.value, radius, self.random_error)
        return Bounded(self.value, np.where(np.isfinite(self.value), radius, 0))

    # Moving elements around costs no accuracy.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def size(self) -> int:
        return self.value.size

    def rearranged(self, move: Callable[[Array], Array]) -> "Bounded":
        """Apply a NumPy function that only moves, copies or drops elements, or pads with zeros."""
        return Bounded(move(self.value), move(self.radius))

    def _permuted(self, move: Callable[[Array], Array]) -> "Bounded":
        random_error = None if self.random_error is None else move(self.random_error)
        return Bounded(move(self.value), move(self.radius), random_error)

    def reshape(self, *shape: int) -> "Bounded":
        return self._permuted(lambda array: array.reshape(shape))

    def transpose(self, *axes: int) -> "Bounded":
        return self._permuted(lambda array: array.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> "Bounded":
        return self._permuted(lambda array: array.swapaxes(first, second))

    def moveaxis(self, source: int, destination: int) -> "Bounded":
        return self._permuted(lambda array: np.moveaxis(array, source, destination))

    def repeat(self, count: int, axis: int) -> "Bounded":
        return Bounded(self.value.repeat(count, axis), self.radius.repeat(count, axis))

    def copy(self) -> "Bounded":
        return Bounded(self.value.copy(), self.radius.copy())

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Bounded"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Bounded":
        return Bounded(self.value[index], self.radius[index])

    def __setitem__(self, index: Any, other: Operand) -> None:
        other = bounded(other)
        self.value[index], self.radius[index], self.random_error = other.value, other.radius, None

    # Arithmetic carries the operands' radii along, then adds its own rounding.

    def __neg__(self) -> "Bounded":
        return Bounded(-self.value, self.radius.copy())

    def __abs__(self) -> "Bounded":
        return Bounded(np.abs(self.value), self.radius.copy())

    def __add__(self, other: Operand) -> "Bounded":
        other = bounded(other)
        return _with_random_error(rounded(self.value + other.value, _carried_through_sum(self, other)), self, other)

    def __sub__(self, other: Operand) -> "Bounded":
        other = bounded(other)
        return rounded(self.value - other.value, _carried_through_sum(self, other))

    def __rsub__(self, other: Operand) -> "Bounded":
        return bounded(other) - self

    def __mul__(self, other: Operand) -> "Bounded":
        other = bounded(other)
        if values_only():
            return Bounded(self.value * other.value)
        product = rounded(self.value * other.value, _carried_through(np.multiply, self, other))
        return _with_random_error(product, self, other, multiplies=True)

    def __truediv__(self, other: Operand) -> "Bounded":
        other = bounded(other)
        quotient = self.value / other.value
        if values_only():
            return Bounded(quotient)
        carried = (self.radius + np.abs(quotient) * other.radius) / np.maximum(np.abs(other.value) - other.radius, 0)
        carried = np.where((self.value == 0) & (self.radius == 0), 0, carried)  # even if the divisor could be 0
        # Kernels multiply by the reciprocal, which is rounded unless the divisor is a power of two.
        reciprocal_is_rounded = np.abs(np.frexp(other.value)[0]) != 0.5
        return rounded(quotient, carried + reciprocal_is_rounded * current().arithmetic.unit * np.abs(quotient))

    def __rtruediv__(self, other: Operand) -> "Bounded":
        return bounded(other) / self

    def __matmul__(self, other: Operand) -> "Bounded":
        return matmul(self, bounded(other))

    def __rmatmul__(self, other: Operand) -> "Bounded":
        return bounded(other) @ self

    __radd__ = __add__
    __rmul__ = __mul__

    def sum(self, axis: Axes = None, keepdims: bool = False) -> "Bounded":
        if values_only():
            return Bounded(self.value.sum(axis, keepdims=keepdims))
        total, carried, magnitude = (
            array.sum(axis, keepdims=keepdims) for array in (self.value, self.radius, np.abs(self.value))
        )
        terms = self._count(axis)
        if terms < LONG or not total.size or not is_moderate(magnitude):
            return accumulated(total, carried, magnitude, terms)
        axes = np.arange(self.ndim) if axis is None else np.atleast_1d(axis)
        rows = np.moveaxis(self.value, axes.tolist(), range(-len(axes), 0)).reshape(-1, terms)
        errors = long_sums.of_terms(rows, magnitude.reshape(-1), current().arithmetic.inner)
        return _stored_sum(total, carried + errors.reshape(total.shape))

    def mean(self, axis: Axes = None, keepdims: bool = False) -> "Bounded":
        return self.sum(axis, keepdims) / self._count(axis)

    def max(self, axis: Axes = None, keepdims: bool = False, initial: float = -np.inf) -> "Bounded":
        if self.is_exact:
            return Bounded(np.max(self.value, axis, keepdims=keepdims, initial=initial))
        low, middle, high = (np.max(v, axis, keepdims=keepdims, initial=initial) for v in self.ends())
        return between(low, middle, high)

    def min(self, axis: Axes = None, keepdims: bool = False, initial: float = np.inf) -> "Bounded":
        return -(-self).max(axis, keepdims, -initial)

    def ends(self) -> tuple[Array, Array, Array]:
        """The lowest, the exact and the highest value."""
        return self.value - self.radius, self.value, self.value + self.radius

    def _count(self, axis: Axes) -> int:
        axes = range(self.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        return math.prod(self.shape[one] for one in axes)


def bounded(operand: Operand) -> Bounded:
    """A constant or plain array. A kernel holds it in its own arithmetic, which may round it."""
    if isinstance(operand, Bounded):
        return operand
    if values_only():
        return Bounded(operand)
    if isinstance(operand, int | float):
        return Bounded(operand, _rounding_of_constant(operand, current().arithmetic))
    return rounded(np.asarray(operand, np.float64), 0.0, is_result=False)


@lru_cache(maxsize=1024)
def _rounding_of_constant(constant: float, _: Arithmetic) -> float:
    return float(rounded(np.asarray(constant, np.float64), 0.0, is_result=False).radius)


def is_moderate(array: Array) -> bool:
    """No element is NaN, infinite or near the cap. The quickest such test, which lets most steps skip their care."""
    flat = array.ravel("K")  # in the order of memory, so that a transposed array is not copied
    return bool(flat.dot(flat) < UNBOUNDED)


def _settled(value: Array, radius: Array) -> Bounded:
    """An exact infinity or NaN has no radius. `radius` is computed from `value`, and so is not finite there."""
    if is_moderate(radius):
        return Bounded(value, radius)
    return Bounded(value, np.where(np.isfinite(value), np.minimum(radius, UNBOUNDED), 0))


def rounded(value: Array, carried: Array | float, *, is_result: bool = True) -> Bounded:
    """Add one rounding. What is exact and fits the arithmetic stays exact, so that ties can be tested."""
    if values_only():
        return Bounded(value)
    arithmetic = current().arithmetic
    magnitude = np.abs(value)
    radius = arithmetic.unit * magnitude
    radius += (1 + arithmetic.unit) * carried + arithmetic.tiny
    result = _settled(value, radius)
    exact = carried == 0
    if exact is True or np.count_nonzero(exact):
        if is_result and arithmetic.dtype == np.float64:  # the oracle's own float64 may have rounded it already
            fits = value == 0
        else:  # a subnormal may be flushed, so it is held against the smallest normal number
            fits = np.maximum(magnitude, arithmetic.tiny).astype(arithmetic.dtype) == magnitude
            fits |= value == 0
        result.radius *= ~(fits if exact is True else exact & fits)
    return result


def between(low: Array, value: Array, high: Array) -> Bounded:
    """`value`, with the radius that reaches both ends."""
    return _settled(value, np.maximum(np.abs(high - value), np.abs(value - low)))


def summation_error(terms: int) -> tuple[float, float]:
    """The error of a sum in any order, relative to the sum of the magnitudes and to the magnitude of the sum.

    The first is for roundings that add up like a random walk. The second is for terms that are alike, whose
    roundings all go the same way.
    """
    unit = current().arithmetic.inner.unit
    return 2 * (1 + math.sqrt(terms)) * unit, terms * unit / 2


def accumulated(total: Array, carried: Array | float, magnitude: Array, terms: int) -> Bounded:
    of_magnitudes, of_total = summation_error(terms)
    flushed = terms * current().arithmetic.inner.tiny * (magnitude > 0)
    radius = of_magnitudes * magnitude + of_total * np.abs(total) + flushed + (1 + of_magnitudes) * carried
    return _stored_sum(total, radius)


def _stored_sum(total: Array, radius: Array, random_error: Array | None = None) -> Bounded:
    """A sum that was taken in a wider type is rounded once more."""
    result = rounded(total, radius) if current().arithmetic.wide else _settled(total, radius)
    result.random_error = random_error if random_error is not None and is_moderate(radius) else None
    return result


def _with_random_error(result: Bounded, a: Bounded, b: Bounded, multiplies: bool = False) -> Bounded:
    """An operand that is broadcast shares its errors among the elements, so they are no longer independent."""
    if a.random_error is None and b.random_error is None:
        return result
    for operand, other in ((a, b), (b, a)):
        if operand.random_error is not None and operand.shape == result.shape and is_moderate(result.radius):
            carried = operand.random_error * np.abs(other.value) if multiplies else operand.random_error
            together = carried if result.random_error is None else result.random_error + carried
            result.random_error = np.minimum(together, result.radius)
    return result


def _carried_through_sum(a: Bounded, b: Bounded) -> Array | float:
    return 0.0 if a.is_exact and b.is_exact else a.radius + b.radius


def _carried_through(product: Product, a: Bounded, b: Bounded) -> Array | float:
    """How far the operands' radii can move their product."""
    if b.is_exact:
        return 0.0 if a.is_exact else product(a.radius, np.abs(b.value))
    of_b = product(np.abs(a.value), b.radius)
    return of_b if a.is_exact else of_b + product(a.radius, np.abs(b.value) + b.radius)


def _in_tf32(factor: Bounded) -> Bounded:
    """Tensor cores keep 11 bits of a float32 factor, and may cut the others off. The sum is still in float32."""
    fits = (np.frexp(factor.value)[0] * 2**11 % 1 == 0) & (factor.radius == 0)
    return factor.widened(np.where(fits, 0, 2.0**-10 * (np.abs(factor.value) + factor.radius)))


def matmul(a: Bounded, b: Bounded, *other_orders: Array) -> Bounded:
    """A kernel may add the terms from first to last, or by one of the other lists of their positions."""
    terms = a.shape[-1]
    all_positions = (None, *other_orders) if terms >= LONG else ()
    orders = [along(np.matmul, -1, max(b.ndim - 2, 0), positions) for positions in all_positions]
    return bilinear(np.matmul, a, b, terms, orders)


def bilinear(product: Product, a: Bounded, b: Bounded, terms: int, orders: Sequence[Order]) -> Bounded:
    """Any `product` whose elements are sums of `terms` products of one element of `a` and one of `b`."""
    if values_only():
        return Bounded(product(a.value, b.value))
    if current().storage == current().arithmetic.dtype == np.float32 and envelope(TF32_PRODUCTS):
        a, b = _in_tf32(a), _in_tf32(b)
    magnitude = product(np.abs(a.value), np.abs(b.value))
    total = product(a.value, b.value)
    if terms < LONG or not is_moderate(magnitude):
        return accumulated(total, _carried_through(product, a, b), magnitude, terms)
    factors = [long_sums.Factor(one.value, None if one.is_exact else one.radius) for one in (a, b)]
    bias, random_error = long_sums.of_products(
        product, orders, factors[0], factors[1], total, magnitude, terms, current().arithmetic.inner
    )
    return _stored_sum(total, bias + random_error, random_error)
