"""The table of the standard ops' formulas, and what they are all written with.

A formula is a function named after its op. It takes the inputs by position and the attributes by keyword. The type
of a parameter says what the formula can deal with, and the graph walk holds each node to it:

- `Bounded` takes floats.
- `Array` takes integers, booleans or strings whose values are certain.
- `Values` takes both, and also integers or booleans that a rounding before them could have changed, as Bounded.

A result has the dtype of the first input, unless it is an Output with another. An element that is NaN is not judged.
A formula may also ask for these by keyword: `opset`, the `dtypes` of its inputs, which of its `outputs` the node has,
and `observed`, which gives the backend's own value of an output.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import values_only
from backends.oracle.core.expected import Output
from generators.dtypes import Array
from generators.errors import InputError

Values: TypeAlias = Bounded | Array
Observed: TypeAlias = Callable[[int], Array | None]
Formula = TypeVar("Formula", bound=Callable[..., Any])

STANDARD: dict[str, Callable[..., Any]] = {}
EXACT: set[str] = set()


def standard(formula: Formula) -> Formula:
    """Registers a formula. The walk adds one rounding to its result, since a fusion may compute it in another way."""
    STANDARD[formula.__name__] = formula
    return formula


def exact(formula: Formula) -> Formula:
    """Registers a formula to whose result no rounding is added, such as one that only moves or selects elements."""
    EXACT.add(formula.__name__)
    return standard(formula)


def require(holds: object, form: str) -> None:
    """Refuses a form of an op that has no formula. `form` names it, as in "Dropout in training mode"."""
    if not holds:
        raise InputError(f"the oracle has no formula for {form}")


def numbers(x: Values) -> Bounded:
    if isinstance(x, Bounded):
        return x
    value = x.astype(np.float64)
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:  # float64 itself rounds the largest of these
        return Bounded(value).widened(np.where(np.abs(value) < 2.0**53, 0, np.abs(value) * 2.0**-53))
    return Bounded(value)


def value_of(x: Values) -> Array:
    return x.value if isinstance(x, Bounded) else x


def moved(x: Values, move: Callable[[Array], Array]) -> Values:
    """Applies a NumPy function that only moves, copies or drops elements, or pads with zeros."""
    if not isinstance(x, Bounded):
        return np.asarray(move(x))
    return Bounded(move(x.value)) if values_only() else x.rearranged(move)


def selected(condition: Array, a: Values, b: Values) -> Values:
    if isinstance(a, Bounded) or isinstance(b, Bounded):
        return f.where(condition, numbers(a), numbers(b))
    return np.where(condition, a, b)


def undefined_where(unknown: Array, y: Bounded) -> Bounded:
    """Leaves elements unjudged. Where only values are wanted, they stay as they are."""
    if values_only() or not np.any(unknown):
        return y
    return Bounded(np.where(unknown, np.nan, y.value), y.radius)


def truth(holds: Array, uncertain: Array | bool = False) -> Output:
    """Booleans, of which the uncertain ones could go either way."""
    return Output(Bounded(holds, uncertain) if np.any(uncertain) else np.asarray(holds), dtype=bool)


def could_be_zero(x: Bounded) -> Array:
    """Where the radius leaves it open whether an element is 0, or what its sign is."""
    return np.asarray((np.abs(x.value) <= x.radius) & (x.radius > 0))


def in_integers(operation: Callable[..., Any], *operands: Array) -> Output:
    """The exact result of an operation on integers. The spec does not say what an overflow gives, so that is open."""
    result = np.asarray(operation(*operands)).astype(operands[0].dtype)
    if values_only():
        return Output(result, dtype=result.dtype)
    estimate = operation(*(one.astype(np.float64) for one in operands))
    has_wrapped = ~(np.abs(estimate - result) < 2.0 ** (8 * result.itemsize - 1))
    return Output(result, open=has_wrapped, dtype=result.dtype)
