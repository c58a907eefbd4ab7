"""What a formula returns, and what the judge gets from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from backends.oracle.core.bounded import Bounded, is_moderate
from backends.oracle.core.context import arithmetic_of, current, values_only
from generators.dtypes import Array, DType, is_float


class OracleError(Exception):
    """A fault of the suite itself."""


@dataclass(frozen=True)
class Output:
    """An output with more to say than its values."""

    values: Bounded | Array
    open: Array | bool | None = None  # true where the spec leaves an element open; broadcasts
    dtype: DTypeLike | None = None  # where no input has the output's type parameter
    # An axis and a length. What lies beyond is spare room, which is open and of which there may be any amount.
    spare_from: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Expected:
    name: str  # in the schema
    dtype: DType
    value: Array  # float64 where there is an allowance, else of `dtype`
    allowance: Array | None  # None where only the very value will do
    open: Array | None
    spare_from: tuple[int, int] | None = None
    random_error: Array | None = None  # the part of the allowance that is independent from element to element

    def rounded(self) -> Array:
        with np.errstate(all="ignore"):
            return np.array(self.value.astype(self.dtype), order="C")

    def fitted(self, got: Array) -> Array:
        """`got` with as much spare room as is expected, if it is long enough for the rest."""
        if self.spare_from is None or got.ndim != self.value.ndim:
            return got
        axis, needed = self.spare_from
        if got.shape[axis] < needed:
            return got
        length = self.value.shape[axis]
        padding = [(0, length * (one == axis)) for one in range(got.ndim)]
        return got if got.shape[axis] == length else np.pad(got, padding).take(range(length), axis)


def is_all_open(outputs: Sequence[Expected]) -> bool:
    """Whether there are elements, and none of them is judged."""
    filled = [output for output in outputs if output.value.size]
    return bool(filled) and all(output.open is not None and output.open.all() for output in filled)


def rounding_to(dtype: DType, value: Array, radius: Array) -> Array:
    """What rounding to a float dtype adds to a radius. It is relative, except among the subnormals."""
    arithmetic = arithmetic_of(dtype)
    exact = radius == 0
    count = np.count_nonzero(exact)
    if count:
        exact = exact & (value.astype(dtype) == value)
        count = np.count_nonzero(exact)
    if count == value.size:  # a copy of an input, such as a cache
        return np.zeros(value.shape)
    subnormal = arithmetic.tiny if dtype.itemsize > 2 else arithmetic.smallest
    rounding: Array = arithmetic.unit * (np.abs(value) + radius) + subnormal
    return rounding if not count and is_moderate(value) else np.where(exact | ~np.isfinite(value), 0, rounding)


def _with_unbounded(open_elements: Array | None, radius: Array) -> Array | None:
    """A NaN or an infinity among the inputs spoils the bound of all that it may reach, as in a transform or a solve.

    How far it spreads depends on the algorithm, so those elements are open. If that is all, nothing can be judged.
    """
    context, unbounded = current(None), ~np.isfinite(radius)
    inputs = (given.value for given in context.case.inputs if given) if context and context.case else ()
    if not (context and unbounded.any()) or all(np.isfinite(one).all() for one in inputs if is_float(one.dtype)):
        return open_elements
    found: Array = unbounded if open_elements is None else unbounded | open_elements
    context.undefined |= bool(found.all())
    return found


def expectation(name: str, dtype: DType, output: Output) -> Expected:
    values, open_elements = output.values, None
    if output.open is not None and np.count_nonzero(output.open):
        open_elements = np.broadcast_to(output.open, np.shape(values.value if isinstance(values, Bounded) else values))
    if not isinstance(values, Bounded):
        if not is_float(dtype):
            return Expected(name, dtype, np.asarray(values).astype(dtype), None, open_elements, output.spare_from)
        values = Bounded(values)
    if values_only():
        return Expected(name, dtype, values.value, np.zeros(values.shape), open_elements, output.spare_from)
    if not is_moderate(values.radius):
        open_elements = _with_unbounded(open_elements, values.radius)
    radius = values.radius if open_elements is None else np.where(open_elements, 0, values.radius)
    if not radius.min(initial=0) >= 0:
        raise OracleError(f"the radius of `{name}` is NaN or negative")
    allowance = radius + rounding_to(dtype, values.value, radius) if is_float(dtype) else np.floor(radius)
    random_error = values.random_error if is_float(dtype) else None
    return Expected(name, dtype, values.value, np.asarray(allowance), open_elements, output.spare_from, random_error)
