"""Judges an output as a whole.

Random error averages out, so a systematic error that each element's tolerance could hide shows in all elements
together. There are two tests: the slope of the errors against the right values, which finds a wrong scale, and the
spread of the errors.
"""

import math
from dataclasses import dataclass

import numpy as np

from backends.oracle.core.expected import Expected
from backends.oracle.core.long_sums import SIGMAS
from generators.dtypes import Array

_FEWEST = 32  # independent elements that the tests need
_RESOLUTION = 1e-3


@dataclass(frozen=True, eq=False)
class Whole:
    """The two tests, as arrays and limits that `repro.py` can apply too. Elements that are not tested weigh 0."""

    slope_weights: Array  # the errors times these add up to the slope
    slope_limit: float
    bias: Array  # the part of each element's tolerance that is not for random error
    spread_weights: Array  # the squares of the errors beyond their bias, times these, add up to the spread's square
    spread_limit: float

    def slope(self, errors: Array) -> float:
        return float(np.sum(errors * self.slope_weights, where=self.spread_weights > 0))

    def spread(self, errors: Array) -> float:
        beyond = np.maximum(np.abs(errors) - self.bias, 0)
        return float(np.sqrt(np.sum(np.square(beyond) * self.spread_weights, where=self.spread_weights > 0)))

    def worst(self, errors: Array) -> tuple[float, str]:
        """The larger of the two tests' uses of their limits, and what that test has found in words."""
        slope, spread = self.slope(errors), self.spread(errors)
        return max(
            (abs(slope) / self.slope_limit, f"it is scaled by 1{slope:+.2g}, where ±{self.slope_limit:.2g} is allowed"),
            (
                spread / self.spread_limit,
                f"its errors spread {spread / self.spread_limit:.2g} times as widely as allowed",
            ),
        )


def _independent(values: Array, deviations: Array) -> float:
    """The effective number of elements whose errors are independent.

    Equal rows, or columns that are multiples of each other, have like errors. They are recognised by their equal ratio
    of value to deviation.
    """
    _, counts = np.unique(np.rint(np.log(np.abs(values) / deviations + _RESOLUTION) / _RESOLUTION), return_counts=True)
    return float(counts.sum() ** 2 / np.square(counts).sum())


def whole_of(expected: Expected) -> Whole | None:
    """The tests for an output, or None if it has no random error, or too few independent elements to average over."""
    if expected.random_error is None or expected.allowance is None:
        return None
    if expected.random_error.size < _FEWEST:
        return None
    is_judged = np.isfinite(expected.value) & (True if expected.open is None else ~expected.open)
    tested = (expected.random_error > 0) & is_judged
    values, deviations = expected.value[tested], expected.random_error[tested] / SIGMAS
    count = _independent(values, deviations) if values.any() else 0
    if count < _FEWEST:
        return None
    bias = np.maximum(expected.allowance - expected.random_error, 0)
    slope_weights, spread_weights = np.zeros((2, *tested.shape))
    # Least squares, in which an element counts for less the wider its allowance is.
    weights = values / np.square(expected.allowance[tested])
    slope_weights[tested] = weights = weights / (weights @ values)
    spread_weights[tested] = 1 / np.square(deviations) / values.size
    standard_error = math.sqrt(np.square(weights * deviations).sum() * values.size / count)
    slope_limit = float(np.abs(weights) @ bias[tested]) + SIGMAS * standard_error
    return Whole(slope_weights, slope_limit, bias, spread_weights, 1 + SIGMAS / math.sqrt(2 * count))
