"""Compares a backend's outputs with the expected ones, element by element.

An element's `allowance` is its tolerance. Its `use` is its error divided by that tolerance, so a use above 1 is a
mismatch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import ml_dtypes
import numpy as np

from backends.oracle.core.bounded import is_moderate
from backends.oracle.core.expected import Expected, rounding_to
from conformance.check.whole import whole_of
from generators.dtypes import Array, adapter_dtype, is_float, is_integer

# The `use` of an error that no allowance could cover: in an exact output, a NaN, a shape. JSON has no infinity.
BEYOND = 1e9
# A pass proves little if an allowance is over this share of its output's largest magnitude.
LOOSE_SHARE = 0.1
# Zeros are as good as right for an output of floats that all lie below this, or of integers within one step of 0.
NEAR_ZERO = 1e-4


def _largest(array: Array) -> float:
    """The array's maximum: 0 if it is empty, and NaN if any element is.

    On small arrays it is 3 times as fast as `max`.
    """
    return float(array.item(array.argmax())) if array.size else 0.0


@dataclass(frozen=True, eq=False)
class OutputComparison:
    expected: Expected
    got: Array | None
    mismatch: Literal["", "wrong_values", "wrong_shape", "missing"]
    use: float
    uses: Array | None = None  # the use of each element, if the shapes agree
    as_a_whole: str = ""  # what is wrong with the whole output, where every element is within its tolerance

    @property
    def wrong_dtype(self) -> bool:
        """Whether the backend gave another dtype than expected.

        Adapters hand over 4-bit integers in whole bytes. A byte that 4 bits cannot hold is only a wrong value.
        """
        dtype = self.expected.dtype
        return self.got is not None and self.got.dtype not in (dtype, adapter_dtype(dtype))

    def largest_error(self) -> float | None:
        """The largest finite absolute error, or None unless the output is of real numbers and has the right shape."""
        if self.got is None or self.uses is None or {self.expected.dtype.kind, self.got.dtype.kind} & {*"Oc"}:
            return None
        with np.errstate(all="ignore"):
            error = np.abs(self.got.astype(float) - self.expected.value.astype(float))
        return float(np.max(error, where=np.isfinite(error) & (self.uses > 0), initial=0))

    @cached_property
    def loose(self) -> bool:
        """Whether the tolerance is so wide against the output's magnitude that a pass proves little."""
        expected = self.expected
        if expected.allowance is None or not expected.allowance.size:
            return False
        allowance, sizes = expected.allowance, np.abs(expected.value)
        if expected.open is not None or not is_moderate(sizes):
            judged = np.isfinite(sizes) if expected.open is None else np.isfinite(sizes) & ~expected.open
            allowance, sizes = np.where(judged, allowance, 0), np.where(judged, sizes, 0)
        # One step at a tie is all that an integer can be held to; a flushed subnormal is no error to speak of.
        negligible = 1 if is_integer(expected.dtype) else 1e-30
        return _largest(allowance) > max(negligible, LOOSE_SHARE * _largest(sizes))

    @property
    def inconclusive(self) -> bool:
        """Whether an output of all zeros would pass too, though zeros are far from right."""
        expected = self.expected
        if not self.loose or compare_output(expected, np.zeros(expected.value.shape, expected.dtype)).mismatch:
            return False
        largest = np.abs(expected.value).max(where=True if expected.open is None else ~expected.open, initial=0)
        return bool(largest > (1 if is_integer(expected.dtype) else NEAR_ZERO))

    @property
    def is_tight_match(self) -> bool:
        return not self.mismatch and not self.loose

    def relative_error(self) -> float:
        """The largest error as a share of the output's largest magnitude, or 0 if that magnitude is next to nothing."""
        if not (error := self.largest_error()):
            return 0.0
        largest = float(np.abs(self.expected.value).max(where=np.isfinite(self.expected.value), initial=0))
        return error / largest if largest > NEAR_ZERO else 0.0


def _exact_uses(expected: Expected, got: Array) -> Array:
    comparable = (got.dtype.kind == "O") == (expected.dtype.kind == "O")
    return np.where(got == expected.value if comparable else np.zeros(got.shape, bool), 0.0, BEYOND)


def _bounded_uses(expected: Expected, allowance: Array, got: Array) -> Array:
    if got.dtype.kind in "Oc":
        return np.full(got.shape, BEYOND)
    value, numbers = expected.value, got.astype(np.float64)
    if got.dtype != expected.dtype and is_float(got.dtype):  # a wrong dtype is a fault of its own
        allowance = allowance + rounding_to(got.dtype, value, allowance)
    error = np.abs(numbers - value)
    uses: Array = error / allowance if np.count_nonzero(error) else error
    if _largest(uses) < BEYOND:
        return uses
    alike = (numbers == value) | (np.isnan(numbers) & np.isnan(value))
    if is_float(got.dtype):
        overflows = np.isfinite(value) & (np.abs(value) + allowance > float(ml_dtypes.finfo(got.dtype).max))
        alike |= overflows & (numbers == np.copysign(np.inf, value))
    return np.where(alike, 0, np.fmin(uses, BEYOND))


def compare_output(expected: Expected, got: Array | None) -> OutputComparison:
    if got is None:
        return OutputComparison(expected, got, "missing", BEYOND)
    fitted = expected.fitted(got)
    if fitted.shape != expected.value.shape:
        return OutputComparison(expected, got, "wrong_shape", BEYOND)
    got = fitted
    with np.errstate(all="ignore"):
        allowance = expected.allowance
        uses = _exact_uses(expected, got) if allowance is None else _bounded_uses(expected, allowance, got)
    if expected.open is not None:
        uses = np.where(expected.open, 0, uses)
    use = _largest(uses)
    words = ""
    if 0 < use <= 1 and got.dtype == expected.dtype and (whole := whole_of(expected)):
        with np.errstate(all="ignore"):
            errors = got.astype(np.float64) - expected.value
            use_as_a_whole, words = whole.worst(np.where(np.isfinite(errors), errors, 0))
        use, words = (use_as_a_whole, words) if use_as_a_whole > 1 else (use, "")
    return OutputComparison(expected, got, "wrong_values" if use > 1 else "", use, np.asarray(uses), words)


def compare(expected: Sequence[Expected], got: Sequence[Array]) -> list[OutputComparison]:
    return [compare_output(output, got[n] if n < len(got) else None) for n, output in enumerate(expected)]


def identical(first: Sequence[Array], second: Sequence[Array]) -> bool:
    """Whether two lists of arrays are equal bit for bit."""
    return len(first) == len(second) and all(
        (a.dtype, a.shape) == (b.dtype, b.shape)
        and (a.tolist() == b.tolist() if a.dtype.kind == "O" else a.tobytes() == b.tobytes())
        for a, b in zip(first, second)
    )
