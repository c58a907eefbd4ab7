"""Judges one region: the nodes that compute a value of the model from values that are paired with the original's.

The tolerance is `_TIMES_A_DRAW` times the error of a run with each operand moved by one step, both in the L2 norm and
in the worst element. So a fault within a quantized node hides if it is smaller than about 2.5 times that node's own
rounding, which with 4-bit weights can be a quarter of its result. An approximation that no type or scale states is a
fault, such as FastGelu in place of Gelu in float32, or pruned weights.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from conformance.compare.conversion.coarseness import Disturbance
from conformance.compare.conversion.codes import quantizes, recast
from conformance.compare.conversion.sides import Original, Side
from conformance.compare.distance import FLOAT32_STEP, NO_GAP, UNLIKE, Gap, floor_gap, gap, step_of
from conformance.compare.layout import Stretch
from generators.dtypes import Array, is_float

_TIMES_A_DRAW = 0.75  # a draw moves by a whole step, so this is 2.6 times the usual error of rounding
# A small tensor needs many draws before one is as large as it can be. In a large one, the first few show a gross fault.
_FIRST_DRAWS, _MOST_DRAWS, _SMALL, _GROSS = 3, 16, 256, 3
# The step that float32 is granted, since a tool may take 1.4142 for the root of 2, or add in another order.
_FLOAT32_FLOOR = 16 * FLOAT32_STEP
# A scale that is too large makes the steps larger too, and so could explain its own error. But rounding only scatters
# elements and drops small ones; it does not enlarge a whole result by more than this share, or than a draw does.
_LEAST_GAIN = 0.25
NO_LIMITS = -math.inf, math.inf


@dataclass(frozen=True, eq=False)
class Region:
    stretch: Stretch  # of the model
    replaced: Stretch  # the nodes of the original that compute the same. It has none where the model only requantizes
    found: Gap  # between the two results, apart from what is clipped
    allowed: Gap  # the tolerance, which the types and scales explain
    clipped: Gap  # what the original's result loses if it is clipped to the range of the model's codes
    gain: float = 0.0  # the share by which its result is larger than the original's, on the whole
    allowed_gain: float = _LEAST_GAIN

    @property
    def name(self) -> str:
        return self.stretch.leaving[0]

    @property
    def original_name(self) -> str:
        return self.replaced.leaving[0]

    @property
    def is_wrong(self) -> bool:
        is_too_far = self.found.relative > self.allowed.relative or self.found.largest > self.allowed.largest
        return is_too_far or self.is_enlarged

    @property
    def is_enlarged(self) -> bool:
        return self.gain > self.allowed_gain

    def with_results(self, expected: Array, got: Array) -> "Region":
        return replace(self, found=gap(expected, got), gain=_gain(expected, _error(expected, got)))

    @property
    def is_saturated(self) -> bool:
        return self.clipped.relative > self.allowed.relative


@dataclass(frozen=True, eq=False)
class Results:
    """The results of a region and of the nodes that it replaced, on the same inputs and in the original's type."""

    expected: Array
    got: Array


Judged: TypeAlias = tuple[Region, Results]


class RegionJudge:
    def __init__(self, model: Side, original: Original, pairs: Mapping[str, str]) -> None:
        """`pairs` maps the names of the model's values to the original's. It may still grow."""
        self._model, self._original, self._pairs = model, original, pairs
        theirs = original.layout.weights
        self._shared_weights = {
            name
            for name, own in model.layout.weights.items()
            if name in theirs and (theirs[name].data_type, theirs[name].dims) == (own.data_type, own.dims)
        }

    def as_the_original(self, name: str, value: Array, original_name: str) -> Array:
        """A value of the model in the original's type."""
        coding, theirs = self._model.codings.get(name), self._original.codings.get(original_name)
        return recast(value, coding, self._original.right.dtypes[original_name], theirs)

    def limits(self, name: str) -> tuple[float, float]:
        """The range that a value can stand for, if it is made of codes or has just been dequantized."""
        layout, codings = self._model.layout, self._model.codings
        maker = layout.nodes[layout.makers[name]]
        coding = codings.get(maker.input[0] if maker.op_type == "DequantizeLinear" else name)
        return coding.limits if coding else NO_LIMITS

    def clipped(self, name: str, expected: Array) -> Array:
        """The original's value, within the limits of the model's."""
        if not is_float(expected.dtype) or (limits := self.limits(name)) == NO_LIMITS:
            return expected
        return np.asarray(expected.astype(np.float64).clip(*limits)).astype(expected.dtype)

    def _floor(self, own: Array, expected: Array) -> Gap:
        step = step_of(own.dtype, _FLOAT32_FLOOR) if own.dtype.itemsize > 1 else _FLOAT32_FLOOR
        return floor_gap(expected, step)

    def judge(
        self, name: str, original_name: str, is_given: Callable[[str], bool], own: Any = None, below: float = math.inf
    ) -> Judged | None:
        """Judges the region that computes `name` against the original's value `original_name`.

        `own` is the model's value, if it is at hand. The result is None if the model gives no tensor there, or if the
        region is off by `below` or more.
        """
        model, original = self._model, self._original
        stretch, replaced = self.stretches(name, original_name, is_given)
        fed = {one: model.values.get(one) for one in stretch.fed}
        if not isinstance(own := model.result(stretch, fed) if own is None else own, np.ndarray):
            return None
        got, expected = self.as_the_original(name, own, original_name), original.values.get(original_name)
        starts = {self._pairs[one]: one for one in stretch.fed if one in self._pairs}
        floor, found = self._floor(own, expected), gap(expected, got)
        if not Region(stretch, replaced, found, floor, NO_GAP).is_wrong:
            return Region(stretch, replaced, found, floor, NO_GAP), Results(expected, got)

        # The model may hold its inputs less exactly than the original does. Then the original gets those too.
        theirs = {one: original.values.get(one) for one in replaced.fed}
        held = {one: self.as_the_original(mine, fed[mine], one) for one, mine in starts.items()}
        lossy = {one: value for one, value in held.items() if gap(original.values.get(one), value) != NO_GAP}
        if not lossy.keys().isdisjoint(replaced.fed):
            theirs |= {one: value for one, value in lossy.items() if one in theirs}
            again = original.result(replaced, theirs)
            expected = again if isinstance(again, np.ndarray) else expected
        within_limits = self.clipped(name, expected)
        found, clipped = gap(within_limits, got), gap(expected, within_limits)
        if found.relative >= below:
            return None

        def errors_of_draws() -> Iterator[tuple[int, Array]]:
            """Each draw's number and error. Both sides round, so each draw moves the model and then the original."""
            exact = self._shared_weights | {mine for one, mine in starts.items() if one not in lossy}
            for number in range(_MOST_DRAWS):
                drawn = model.result(stretch, fed, Disturbance(number, exact, fed))
                if _is_like(own, drawn):
                    yield number, _error(got, self.as_the_original(name, drawn, original_name))
                if replaced.numbers:
                    disturbance = Disturbance(number, self._shared_weights | set(theirs), theirs)
                    yield number, _error(expected, original.result(replaced, theirs, disturbance))

        # Where codes within the region saturate, a few elements are further off than any draw takes them.
        quantizes_within = any(map(quantizes, stretch.varying_nodes[:-1]))
        allowed = Gap(floor.relative, math.inf) if quantizes_within else floor
        region = Region(stretch, replaced, found, allowed, clipped, _gain(within_limits, _error(within_limits, got)))
        for number, error in errors_of_draws() if region.is_wrong and found != UNLIKE else ():
            region = _allowing(region, within_limits, error)
            is_gross = found.relative > _GROSS * region.allowed.relative and got.size >= _SMALL
            if not region.is_wrong or (is_gross and number + 1 >= _FIRST_DRAWS):
                break
        return region, Results(expected, got)

    def stretches(self, name: str, original_name: str, is_given: Callable[[str], bool]) -> tuple[Stretch, Stretch]:
        """The model's nodes from the given values to this one, and the original's from their pairs to its own."""
        own, theirs = self._model.layout, self._original.layout
        stretch = own.stretch([own.makers[name]], is_given, [name])
        if original_name in map(self._pairs.get, stretch.fed) or original_name not in theirs.makers:
            return stretch, Stretch(theirs, (), [original_name], [], [original_name])
        paired = {other for one, other in self._pairs.items() if is_given(one)}
        return stretch, theirs.stretch([theirs.makers[original_name]], paired.__contains__, [original_name])


def _is_like(value: Array, drawn: Any) -> bool:
    return isinstance(drawn, np.ndarray) and drawn.shape == value.shape


def _with_error(value: Array, error: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(value + error).astype(value.dtype) if error.any() else value


def _allowing(region: Region, expected: Array, error: Array) -> Region:
    drawn = gap(expected, _with_error(expected, error))
    if drawn == UNLIKE:
        return region
    allowed = Gap(_TIMES_A_DRAW * drawn.relative, _TIMES_A_DRAW * drawn.largest)
    allowed = region.allowed.joined(allowed if is_float(expected.dtype) else drawn)
    allowed_gain = max(region.allowed_gain, _TIMES_A_DRAW * abs(_gain(expected, error)))
    return replace(region, allowed=allowed, allowed_gain=allowed_gain)


def _gain(value: Array, error: Array) -> float:
    """The share by which an error enlarges the value as a whole.

    It is 0 for a small tensor, in which rounding errors could pass for a gain.
    """
    if not is_float(value.dtype) or value.size < _SMALL:
        return 0.0
    numbers = np.nan_to_num(value.astype(np.float64), posinf=0, neginf=0)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.vdot(numbers, error) / np.vdot(numbers, numbers), posinf=0, neginf=0))


def _error(value: Array, drawn: Any) -> Array:
    """What a draw adds to a value. Where it leads to a NaN, an overflow or another shape, it explains nothing."""
    if not _is_like(value, drawn) or value.dtype.kind in "Oc":
        return np.zeros(value.shape)
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(drawn.astype(np.float64) - value.astype(np.float64), posinf=0, neginf=0))
