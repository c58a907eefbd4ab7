"""Puts a backend's errors at some nodes into the reference, to see how far they alone move the model's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conformance.compare.distance import NO_GAP, Gap, gap
from conformance.compare.layout import Stretch
from conformance.compare.right_outputs import RightOutputs
from conformance.compare.shelf import Shelf
from generators.dtypes import Array, integer_range, is_float, is_integer


def shifted(expected: Array, got: Array, value: Any) -> Any:
    """`value` with the backend's error, `got - expected`, added to it."""
    if getattr(value, "shape", None) != expected.shape:
        return value
    if (got.shape, got.dtype) != (value.shape, value.dtype) or not (is_float(got.dtype) or is_integer(got.dtype)):
        return got
    with np.errstate(all="ignore"):
        wide = np.float32 if got.dtype.itemsize < 4 or got.dtype == np.float32 else np.float64
        error, drift = got.astype(wide) - expected.astype(wide), np.abs(value.astype(wide) - expected.astype(wide))
        moved = value.astype(wide) + error
        moved = moved.clip(*integer_range(got.dtype)) if is_integer(got.dtype) else moved
        # A result that is lost, such as a variance of 0, must not become negative by the drift of earlier nodes.
        is_lost = (np.abs(got.astype(wide)) < drift) & (drift < np.abs(error))
        return np.where(got == expected, value, np.where((value == expected) | is_lost, got, moved.astype(got.dtype)))


class Errors:
    """A backend's errors in some subgraphs, which can be added to a run of the reference."""

    def __init__(self, right: RightOutputs) -> None:
        self._right, folder = right, right.reference.model.path.parent
        self._expected, self._got = Shelf(folder), Shelf(folder)
        self.stretches: list[Stretch] = []  # the subgraphs that have an error, in the order in which they came

    def add(self, stretch: Stretch, expected: Mapping[str, Any], got: Mapping[str, Array]) -> None:
        comparable = [name for name in stretch.leaving if name in got and name in expected]
        if wrong := [name for name in comparable if gap(expected[name], got[name]) != NO_GAP]:
            self.stretches.append(stretch)
        for name in wrong:
            self._expected.put(name, expected[name])
            self._got.put(name, got[name])

    def effect(self, stretches: Sequence[Stretch] | None = None) -> list[Gap]:
        """How far the errors of these stretches alone, or else of all, move each of the model's outputs."""
        names = {name for one in stretches or self.stretches for name in one.leaving if name in self._got}

        def change(name: str, value: Any) -> Any:
            return shifted(self._expected.get(name), self._got.get(name), value) if name in names else value

        return self._right.gaps_with(change) if names else [NO_GAP] * len(self._right.names)

    def costliest(self, output: int) -> tuple[Stretch, float]:
        """The stretch whose error moves this output most, found by bisection, and how far it moves the output."""
        stretches = self.stretches
        effect = self.effect()[output].relative
        while len(stretches) > 1:
            first, second = stretches[: len(stretches) // 2], stretches[len(stretches) // 2 :]
            of_first = self.effect(first)[output].relative
            # Independent errors add in quadrature, so a half that has 70% of the effect has the larger one.
            of_second = 0.0 if of_first >= 0.7 * effect else self.effect(second)[output].relative
            stretches, effect = (first, of_first) if of_first >= of_second else (second, of_second)
        return stretches[0], effect

    def clear(self) -> None:
        self.stretches = []
        self._expected.clear()
        self._got.clear()

    close = clear
