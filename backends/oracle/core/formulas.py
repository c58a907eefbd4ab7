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

    Follow the schema's text. Where it is silent, follow ONNX Runtime's CPU kernel or leave the elements open, and list
    the gap in the op's rule. Never bend a formula to a runtime's fault. Users' models reach the formula too, so it must
    take every valid form, and not only those that the generator draws.
    """
    DEFINED_FORMULAS.add(function.__name__, function)
    return function
