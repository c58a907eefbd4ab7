"""The reference's outputs on one input set, and their sensitivity to rounding."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from backends.oracle.core.context import Switch
from conformance.check.compare import BEYOND
from conformance.compare.distance import FLOAT32_STEP, NO_GAP, Gap, floor_gap, gap, is_within
from conformance.compare.reference import Log, Origin, Reference
from conformance.compare.sensitivity import TIMES_SENSITIVITY, Draw, rounded_values
from conformance.models.walk import Change, Unavailable
from generators.dtypes import Array, is_float
from reports.comparisons import LIMIT

# An output can move in jumps, as when one code of a quantization flips. So more roundings are drawn before a backend's
# error counts as too large.
_FIRST_DRAWS, _MOST_DRAWS = 2, 8
# With this many inner elements every draw would show a jump, so a sensitivity this low needs no further draws.
_ELEMENTS_THAT_SHOW_JUMPS, _SMOOTH_SENSITIVITY = 4 * 10**6, 1e-4
_SAMPLE = 4096  # elements of an inner value


def sample(value: Any) -> Array:
    return value.flat[:_SAMPLE] if isinstance(value, np.ndarray) else np.zeros(0)


def _differing(first: Any, second: Any) -> Array | None:
    """A mask of the elements in which two values differ, or None if they cannot be compared element by element."""
    if not isinstance(first, np.ndarray) or first.shape != getattr(second, "shape", None):
        return None
    return np.asarray((first != second) & ((first == first) | (second == second)))  # a NaN is unequal to itself


class RightOutputs:
    def __init__(self, reference: Reference, inputs: Mapping[str, Array], sampled: Collection[str] = ()) -> None:
        """Runs the reference on `inputs`, and keeps the first elements of the inner values that `sampled` names."""
        self.reference, self.inputs, self._sampled = reference, inputs, sampled
        self.names = [info.name for info in reference.model.proto.graph.output]
        self.log, self.samples = Log(), dict[str, Array]()
        self.values = reference.run(inputs, self.names, change=self._keeping_samples(self.samples), log=self.log)
        self.dtypes = {name: value.dtype for name, value in inputs.items()}
        self.dtypes |= {name: known[0] for name, known in self.log.types.items() if known}
        # By output, the elements that depend on a choice which the spec leaves open, or None if there are none.
        self.open: list[Array | None] = [None] * len(self.names)
        self.is_known = [isinstance(value, np.ndarray) for value in self.values]  # at least in part
        self.spread = [0.0] * len(self.names)  # how far other choices move each output
        if self.log.has_choices:
            for n, pair in enumerate(zip(self.values, reference.run(inputs, self.names, other_choices=True))):
                self.spread[n] = gap(*pair).relative if self.is_known[n] else BEYOND
                differing = _differing(*pair)
                self.is_known[n] = differing is not None and not (differing.size and differing.all())
                self.open[n] = differing if differing is not None and differing.any() else None
        self._draws: dict[float, list[list[Gap]]] = {}
        self.sensitivity_of_samples = dict.fromkeys(sampled, 0.0)

    def _keeping_samples(self, samples: dict[str, Array], change: Change = lambda name, value: value) -> Change:
        def keep(name: str, value: Any) -> Any:
            value = change(name, value)
            if name in self._sampled:
                samples[name] = sample(value)
            return value

        return keep

    def choosing(self, readings: Collection[Switch] = (), draws: Mapping[str, Array] | None = None) -> "RightOutputs":
        """The reference's outputs under these readings and random draws, which the spec leaves to the runtime."""
        reference = self.reference
        if not draws and reference.readings.issuperset(readings):
            return self
        chosen = replace(reference, readings=reference.readings.union(readings), draws=draws or reference.draws)
        return RightOutputs(chosen, self.inputs, self._sampled)

    def leave_open(self, output: int, elements: Array) -> None:
        before = self.open[output]
        self.open[output] = elements if before is None else before | elements
        self.is_known[output] &= not np.all(self.open[output])

    def why_unknown(self) -> str:
        return next((value.reason for value in self.values if isinstance(value, Unavailable)), "")

    def breakdown(self) -> tuple[str, Origin] | None:
        """An output that has a NaN or an overflow although the inputs do not, and where that begins."""
        floats = (value for value in self.inputs.values() if is_float(value.dtype))
        are_finite = all(np.isfinite(value).all() for value in floats)
        origins = ((name, self.log.origins[name]) for name in self.names if name in self.log.origins)
        return next(((name, origin) for name, origin in origins if are_finite or origin.is_overflow), None)

    def gaps(self, got: Sequence[Any], others: Sequence[Any] | None = None) -> list[Gap]:
        """How far each output in `got` is from the reference's, or from that in `others`.

        An output of which nothing is known to be right has no gap.
        """
        if len(got) != len(self.values):
            got = [None] * len(self.values)
        found = []
        for n, (base, own) in enumerate(zip(self.values if others is None else others, got)):
            if not self.is_known[n]:
                found.append(NO_GAP)
            else:
                is_open = self.open[n] if getattr(base, "shape", None) == self.values[n].shape else None
                found.append(gap(base, own, is_open))
        return found

    def gaps_with(self, change: Change) -> list[Gap]:
        """How far the outputs move if some inner values are changed."""
        return self.gaps(self.reference.run(self.inputs, self.names, change=change))

    @cached_property
    def _rounded(self) -> set[str]:
        return rounded_values(self.reference.model.proto.graph, set(self.inputs))

    @property
    def is_sensitivity_measured(self) -> bool:
        """Whether `sensitivity` has made any draws yet, each of which takes a run of the reference."""
        return bool(self._draws)

    def sensitivity(self, draws: int = _FIRST_DRAWS, precision: float = FLOAT32_STEP) -> list[Gap]:
        """How far each output moves when every node's result is rounded at random: the most in `draws` or more runs."""
        made = self._draws.setdefault(precision, [])
        while len(made) < draws:
            samples = dict[str, Array]()
            made.append(self.gaps_with(self._keeping_samples(samples, Draw(len(made), precision, self._rounded).moved)))
            for name in samples if precision == FLOAT32_STEP else ():
                apart = gap(self.samples[name], samples[name]).relative
                self.sensitivity_of_samples[name] = max(self.sensitivity_of_samples[name], apart)
        return [Gap(*map(max, zip(*gaps))) for gaps in zip(*made)]

    @property
    def is_smooth(self) -> bool:
        """Whether the draws so far show that rounding moves the outputs without jumps.

        Only a large model can show that: among millions of quantized codes, every draw flips some.
        """
        elements = sum(math.prod(known[1]) for name, known in self.log.types.items() if known and name in self._rounded)
        is_measured = FLOAT32_STEP in self._draws and elements > _ELEMENTS_THAT_SHOW_JUMPS
        return is_measured and all(one.relative < _SMOOTH_SENSITIVITY for one in self.sensitivity())

    def is_past_the_limit(self, output: int, error: float) -> bool:
        """Whether an output's error is over `LIMIT`, and also more than its sensitivity to rounding explains."""
        for draws in range(_FIRST_DRAWS, _MOST_DRAWS + 1, 2):
            if error <= LIMIT or error <= TIMES_SENSITIVITY * self.sensitivity(draws)[output].relative:
                return False
            if self.is_smooth:
                break
        return True

    def rounding_explains(self, gaps: Sequence[Gap], precision: float, also: Sequence[Gap] = ()) -> bool:
        """Whether outputs this far apart can both be right. `also` are gaps that a right run is known to have."""
        allowed = [
            floor_gap(value, precision) if is_known else NO_GAP for value, is_known in zip(self.values, self.is_known)
        ]
        allowed = list(map(Gap.joined, allowed, also)) if also else allowed
        # The last draws are wider, since a long sum in another order moves a value by more than its own rounding.
        for draws, step in ((0, 0.0), (_FIRST_DRAWS, precision), (_MOST_DRAWS, precision), (4, 16 * FLOAT32_STEP)):
            allowed = list(map(Gap.joined, allowed, self.sensitivity(draws, step))) if draws else allowed
            if all(is_within(found, most, TIMES_SENSITIVITY) for found, most in zip(gaps, allowed)):
                return True
        return False
