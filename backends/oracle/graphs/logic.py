"""The standard ops that compare, and those on booleans and bits."""

from collections.abc import Callable, Sequence

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.graphs.standard import Values, exact, numbers, require, selected, truth, value_of
from generators.dtypes import Array, DType


def _compared(relation: Callable[[Array, Array], Array], a: Values, b: Values) -> Output:
    """The answer is uncertain where the two intervals meet, unless both are single points."""
    if not isinstance(a, Bounded) and not isinstance(b, Bounded):
        return truth(relation(a, b))
    a, b = numbers(a), numbers(b)
    slack = a.radius + b.radius
    return truth(relation(a.value, b.value), (np.abs(a.value - b.value) <= slack) & (slack > 0))


@exact
def Equal(a: Values, b: Values) -> Output:
    return _compared(np.equal, a, b)


@exact
def Less(a: Values, b: Values) -> Output:
    return _compared(np.less, a, b)


@exact
def LessOrEqual(a: Values, b: Values) -> Output:
    return _compared(np.less_equal, a, b)


@exact
def Greater(a: Values, b: Values) -> Output:
    return _compared(np.greater, a, b)


@exact
def GreaterOrEqual(a: Values, b: Values) -> Output:
    return _compared(np.greater_equal, a, b)


@exact
def IsNaN(x: Bounded) -> Output:
    return truth(np.isnan(x.value))


@exact
def IsInf(x: Bounded, *, detect_negative: int = 1, detect_positive: int = 1) -> Output:
    return truth((np.isneginf(x.value) & bool(detect_negative)) | (np.isposinf(x.value) & bool(detect_positive)))


def _is_uncertain(x: Values) -> Array:
    return x.radius > 0 if isinstance(x, Bounded) else np.zeros((), bool)


def _joined(connective: Callable[[Array, Array], Array], a: Values, b: Values) -> Output:
    return truth(connective(value_of(a), value_of(b)), _is_uncertain(a) | _is_uncertain(b))


@exact
def And(a: Values, b: Values) -> Output:
    return _joined(np.logical_and, a, b)


@exact
def Or(a: Values, b: Values) -> Output:
    return _joined(np.logical_or, a, b)


@exact
def Xor(a: Values, b: Values) -> Output:
    return _joined(np.logical_xor, a, b)


@exact
def Not(x: Values) -> Output:
    return truth(np.logical_not(value_of(x)), _is_uncertain(x))


@exact
def Where(condition: Values, a: Values, b: Values, *, dtypes: Sequence[DType]) -> Output:
    holds = value_of(condition) != 0
    chosen = selected(holds, a, b)
    if isinstance(condition, Bounded):
        require(dtypes[1].kind not in "Oc", "Where of strings or complex numbers under an uncertain condition")
        chosen = f.either(numbers(chosen), numbers(selected(holds, b, a)), _is_uncertain(condition))
    return Output(chosen, dtype=dtypes[1])


@exact
def BitwiseAnd(a: Array, b: Array) -> Array:
    return np.asarray(a & b)


@exact
def BitwiseOr(a: Array, b: Array) -> Array:
    return np.asarray(a | b)


@exact
def BitwiseXor(a: Array, b: Array) -> Array:
    return np.asarray(a ^ b)


@exact
def BitwiseNot(x: Array) -> Array:
    return np.asarray(~x)


@exact
def BitShift(x: Array, count: Array, *, direction: str, opset: int) -> Output:
    """Only from opset 28 on does the spec say what a shift by the type's width or more gives."""
    require(direction in ("LEFT", "RIGHT"), f"BitShift in the direction {direction!r}")
    beyond = (count < 0) | (count >= 8 * x.itemsize)
    shifted = x << count if direction == "LEFT" else x >> count
    sign_bits = -(x < 0).astype(x.dtype) if direction == "RIGHT" else np.zeros((), x.dtype)
    return Output(np.where(beyond, sign_bits, shifted), open=beyond & (opset < 28), dtype=x.dtype)
