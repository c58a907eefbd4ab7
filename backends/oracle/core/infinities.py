"""Results that infinite inputs leave undefined."""

import numpy as np

from backends.oracle.core.bounded import Bounded, is_moderate
from backends.oracle.core.context import the_case, values_only
from backends.oracle.core.expected import Output
from generators.dtypes import Array, is_float


def _has_infinite_input() -> bool:
    values = (given.value for given in the_case().inputs if given)
    return any(is_float(value.dtype) and np.isinf(value).any() for value in values)


def indeterminate(result: Bounded, *factors: Bounded) -> Array | bool:
    """True where an infinite input has led to 0 * inf or inf - inf. One kernel gives NaN there, and another the limit.

    Name the `factors` of a product: infinity times one that a kernel may round to 0 is no better defined.
    """
    if values_only() or is_moderate(result.value) or not _has_infinite_input():
        return False
    found: Array = np.isnan(result.value)
    for factor in factors:
        found = found | (np.isinf(result.value) & (np.abs(factor.value) <= factor.radius))
    return found


def where_defined(result: Bounded, *factors: Bounded) -> Output:
    """With the indeterminate elements open."""
    return Output(result, open=indeterminate(result, *factors))
