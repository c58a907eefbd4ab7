"""The decorator with which a module of the oracle defines an op's formula."""

from collections.abc import Callable
from typing import Any, TypeVar

from generators.registry import Table

Formula = TypeVar("Formula", bound=Callable[..., Any])

# It holds those of the modules that have been imported so far. `driver.catalog.FORMULAS` has them all.
DEFINED_FORMULAS: Table[Callable[..., Any]] = Table("the oracle's formulas")


def formula(function: Formula) -> Formula:
    """Register a function named after its op.

    It takes the inputs by position (floats as Bounded, others as arrays, absent ones as None) and the attributes
    by keyword. It returns its outputs by position, each a Bounded, an array or an Output.
    """
    DEFINED_FORMULAS.add(function.__name__, function)
    return function
