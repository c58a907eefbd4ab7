"""The standard ops that combine numbers element by element, and the products of matrices."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, accumulated, bilinear, bounded, is_moderate, rounded
from backends.oracle.core.context import current, values_only
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import biased
from backends.oracle.core.running_sums import of_einsum
from backends.oracle.graphs.standard import (
    Values,
    could_be_zero,
    exact,
    in_integers,
    moved,
    numbers,
    require,
    standard,
    undefined_where,
)
from generators.dtypes import Array, DType, is_float


def _combined(operation: Callable[..., Any], *operands: Any) -> Bounded | Output:
    if any(isinstance(one, Bounded) for one in operands):
        result: Bounded = operation(*map(numbers, operands))
        return result
    return in_integers(operation, *operands)


def _with_certain_infinities(y: Bounded, a: Bounded, b: Bounded) -> Bounded:
    """An infinite product or quotient is not certain if an operand could as well be 0, or have the other sign."""
    if values_only() or is_moderate(y.value):
        return y
    return undefined_where(np.isinf(y.value) & (could_be_zero(a) | could_be_zero(b)), y)


@standard
def Add(a: Values, b: Values) -> Bounded | Output:
    return _combined(operator.add, a, b)


@standard
def Sub(a: Values, b: Values) -> Bounded | Output:
    return _combined(operator.sub, a, b)


@standard
def Mul(a: Values, b: Values) -> Bounded | Output:
    y = _combined(operator.mul, a, b)
    return _with_certain_infinities(y, numbers(a), numbers(b)) if isinstance(y, Bounded) else y


def truncated_quotient(a: Array, b: Array) -> Output:
    """Integer division, which rounds towards 0. It is open for a divisor of 0, and where it overflows."""
    overflows = (b == -1) & (a == np.iinfo(a.dtype).min)
    return Output(np.asarray((a - np.fmod(a, b)) // b), open=(b == 0) | overflows, dtype=a.dtype)


@standard
def Div(a: Values, b: Values, *, dtypes: Sequence[DType]) -> Bounded | Output:
    if not isinstance(a, Bounded) and not isinstance(b, Bounded):
        return truncated_quotient(a, b)
    a, b = numbers(a), numbers(b)
    quotient = _with_certain_infinities(a / b, a, b)
    return quotient if is_float(dtypes[0]) else f.monotone(np.trunc, quotient)


@standard
def Reciprocal(x: Bounded) -> Bounded:
    return _with_certain_infinities(1 / x, x, x)


@standard
def Mod(a: Values, b: Values, *, fmod: int = 0) -> Bounded | Output:
    """The remainder jumps by the divisor where the quotient could round to either of two whole numbers."""
    remainder = np.fmod if fmod else np.mod
    if not isinstance(a, Bounded) and not isinstance(b, Bounded):
        return Output(np.asarray(remainder(a, b)), open=b == 0, dtype=a.dtype)
    a, b = numbers(a), numbers(b)
    quotient = rounded(a.value / b.value, 0.0) if a.is_exact and b.is_exact else a / b
    whole = f.monotone(np.trunc if fmod else np.floor, quotient)
    return Bounded(remainder(a.value, b.value)).widened((a - whole * b).radius)


@standard
def Pow(x: Values, y: Values, *, dtypes: Sequence[DType]) -> Bounded | Output:
    exponent = numbers(y)
    if not isinstance(x, Bounded) and exponent.is_exact and np.isin(exponent.value, range(64)).all():
        return in_integers(np.power, x, exponent.value.astype(x.dtype))
    result = power(numbers(x), exponent)
    return result if is_float(dtypes[0]) else f.monotone(np.trunc, result)


def power(x: Bounded, y: Bounded) -> Bounded:
    """Kernels take exp(y log x), which costs accuracy in proportion to that exponent."""
    value = np.power(x.value, y.value)
    if values_only():
        return Bounded(value)
    radius = np.abs(value - value)  # NaN where the power is not finite
    for base in [x.value] if x.is_exact else x.ends()[::2]:
        for exponent in [y.value] if y.is_exact else y.ends()[::2]:
            radius = np.maximum(radius, np.abs(np.power(base, exponent) - value))
    at_zero = np.where(y.value < 0, np.inf, np.abs(value))
    radius = np.where(np.abs(x.value) < x.radius, np.maximum(radius, at_zero), radius)
    units = f.FUNCTION_UNITS + 2 * np.abs(np.log(np.where(value, np.abs(value), 1)))
    result = Bounded(value, np.nan_to_num(radius, nan=np.inf))
    return undefined_where(np.isnan(radius), result.widened(rounded(value, 1e-300).radius * units))


@exact
def Neg(x: Values) -> Bounded | Output:
    return _combined(operator.neg, x)


@exact
def Abs(x: Values) -> Bounded | Output:
    return _combined(abs, x)


@standard
def Sum(*terms: Bounded) -> Bounded:
    return functools.reduce(operator.add, terms)


@standard
def Mean(*terms: Bounded) -> Bounded:
    together = f.stack([term + f.zeros(*np.broadcast_shapes(*(one.shape for one in terms))) for term in terms])
    return f.stored(together).mean(0)


def larger(a: Values, b: Values) -> Values:
    if isinstance(a, Bounded) or isinstance(b, Bounded):
        return f.maximum(numbers(a), numbers(b))
    return np.asarray(np.maximum(a, b))


def smaller(a: Values, b: Values) -> Values:
    if isinstance(a, Bounded) or isinstance(b, Bounded):
        return f.minimum(numbers(a), numbers(b))
    return np.asarray(np.minimum(a, b))


@exact
def Max(*operands: Values) -> Values:
    return functools.reduce(larger, operands)


@exact
def Min(*operands: Values) -> Values:
    return functools.reduce(smaller, operands)


@exact
def Clip(
    x: Values,
    low: Values | None = None,
    high: Values | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Values:
    """Before opset 11 the bounds are attributes. For an absent one, kernels take infinity or the largest number."""
    for given, stated, choose, infinity in ((low, min, larger, -np.inf), (high, max, smaller, np.inf)):
        if given is not None:
            x = choose(x, moved(given, np.squeeze))
        elif stated is not None:
            x = choose(x, bounded(stated))
        elif isinstance(x, Bounded):
            x = undefined_where(x.value == infinity, x)
    return x


@standard
def MatMul(a: Values, b: Values) -> Bounded | Output:
    return _combined(operator.matmul, a, b)


@standard
def Gemm(
    a: Bounded,
    b: Bounded,
    c: Bounded | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Bounded:
    """From opset 29, A may have any rank."""
    a, b = a.moveaxis(-1, -2) if transA and a.ndim > 1 else a, b.transpose() if transB else b
    product = a @ (b if alpha == 1 else f.stored(b * alpha))
    return biased(product, None if c is None or not beta else f.stored(c * beta), a.shape[-1])


def _terms_of(equation: str, shapes: Sequence[tuple[int, ...]]) -> int:
    """How many products each element of an Einsum adds up."""
    inputs, arrow, output = equation.partition("->")
    sizes: dict[str, int] = {}
    for labels, shape in zip(inputs.split(","), shapes, strict=True):
        first, _, last = labels.partition("...")
        for label, size in (*zip(first, shape), *zip(last[::-1], shape[::-1])):
            sizes[label] = max(size, sizes.get(label, 0))
    summed = (label for label in sizes if (label not in output if arrow else inputs.count(label) > 1))
    return math.prod(sizes[label] for label in summed)


@standard
def Einsum(*operands: Values, equation: str, dtypes: Sequence[DType]) -> Bounded | Output:
    equation = equation.replace(" ", "")

    def contracted(*arrays: Array) -> Array:
        return np.asarray(np.einsum(equation, *arrays, optimize=True))

    if not is_float(dtypes[0]):
        integers = [one for one in operands if not isinstance(one, Bounded)]
        require(len(integers) == len(operands), "Einsum of integers that depend on an earlier rounding")
        return in_integers(contracted, *integers)
    factors, terms = [*map(numbers, operands)], _terms_of(equation, [one.shape for one in operands])
    if len(factors) == 2:
        a, b = factors
        return bilinear(contracted, a, b, terms, of_einsum(contracted, equation, a.value, b.value))
    total = contracted(*(one.value for one in factors))
    if values_only():
        return Bounded(total)
    magnitude = contracted(*(np.abs(one.value) for one in factors))
    carried = np.maximum(contracted(*(np.abs(one.value) + one.radius for one in factors)) - magnitude, 0)
    # The operands are contracted in pairs, and the result of each pair is summed and stored.
    stored_step = f.stored(rounded(magnitude, current().arithmetic.tiny)).radius
    of_a_pair = accumulated(total, 0.0, magnitude, terms).radius + stored_step
    return accumulated(total, carried + max(len(factors) - 2, 0) * of_a_pair, magnitude, terms)
