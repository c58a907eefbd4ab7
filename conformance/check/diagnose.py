"""Looks for named defects under which the oracle reproduces a backend's wrong outputs.

The defects are tried alone and combined. If some reproduce the outputs within the tolerance, each is a cause of its
own. A defect does not count if it fits only by making the tolerance so wide that anything would.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from backends.oracle.core.context import Switch
from conformance.check.compare import identical
from conformance.check.readings import Comparison, Readings
from generators.dtypes import is_float

_MOST_EVALUATIONS = 300
_MOST_ELEMENTS = 5 * 10**7  # over all evaluations, which matters for the nodes of real models


@dataclass(frozen=True)
class Hints:
    """Which defects a diagnosis tries, and how hard."""

    likely: Collection[Switch] = ()  # defects that are tried first, and in larger combinations
    barred: Collection[Switch] = ()
    evaluations: int = _MOST_EVALUATIONS
    brief: bool = False  # do not combine the unlikely defects, since a fault that none describes is expected
    only_likely: bool = False  # try no other defects, as in an experiment on failures that are diagnosed already


def _fits_anything(comparison: Comparison, base: Comparison) -> bool:
    """Whether the defects do away with a mismatch only by making its bound so wide that zeros would meet it too."""
    pairs = zip(base.outputs, comparison.outputs)
    blurred = (before.mismatch and after.inconclusive and not before.inconclusive for before, after in pairs)
    return comparison.evaluation.asked.undefined or any(blurred)


def _distance(comparison: Comparison) -> tuple[int, int, float]:
    """A sort key for how far the outputs are from a reading. Right shapes count for more than near values."""
    wrong_shapes = sum(output.mismatch == "wrong_shape" for output in comparison.mismatches)
    return len(comparison.mismatches), wrong_shapes, comparison.use


class _Search:
    def __init__(self, readings: Readings, bases: Sequence[Comparison], most: int) -> None:
        self._readings, self._bases = readings, bases
        elements = sum(given.value.size for given in readings.case.inputs if given)
        self._evaluations_left = min(most, max(12, _MOST_ELEMENTS // (elements + 1)))
        self._effective: set[Switch] = set()  # defects that change the outputs all by themselves

    def candidates(self) -> list[Switch]:
        """The defects that the formula asked about, and the readings that the rule does not accept."""
        found: list[Switch] = []
        for base in self._bases:
            asked = base.evaluation.asked
            found += asked.defects
            found += [option for options in asked.readings for option in options[1:]]
        if not any(is_float(output.dtype) for output in self._readings.expected.outputs):
            found = [switch for switch in found if not switch.floats_only]
        return [switch for switch in dict.fromkeys(found) if switch not in self._readings.accepted]

    def comparisons(self, defects: tuple[Switch, ...]) -> Iterator[Comparison]:
        for base in self._bases:
            if not self._evaluations_left:
                return
            self._evaluations_left -= 1
            try:
                comparison = self._readings.comparison(base.switches | set(defects))
            except Exception:  # without this input or attribute the case makes no sense, so that is not the cause
                continue
            values = ([output.value for output in one.evaluation.outputs] for one in (comparison, base))
            if len(defects) == 1 and not identical(*values):
                self._effective.add(defects[0])
            if not _fits_anything(comparison, base):
                yield comparison

    def moves_values(self, defects: Collection[Switch]) -> bool:
        """Whether any of these defects has changed the expected outputs all by itself."""
        return not self._effective.isdisjoint(defects)

    def combinations(
        self, likely: Sequence[Switch], others: Sequence[Switch], brief: bool
    ) -> Iterator[tuple[Switch, ...]]:
        """The sets of defects to try, likeliest first.

        Lazy, since the single defects tell which are worth combining.
        """
        yield from ((switch,) for switch in likely)
        # One defect can bring out another: an ignored zero point pushes values to where they wrap.
        combinable = sorted(likely, key=lambda switch: switch not in self._effective)[:6]
        groups = [group for size in range(1, 7) for group in combinations(combinable, size)]
        yield from (group for group in groups if len(group) > 1)
        groups = [group for group in groups if group[0] in self._effective]
        yield from ((switch,) for switch in others)
        if brief:
            return
        effective = [switch for switch in others if switch in self._effective]
        yield from ((*group, switch) for group in groups for switch in effective)
        yield from combinations(effective, 2)
        yield from ((first, second) for first in effective for second in others if second not in effective)


def diagnose(readings: Readings, hints: Hints) -> tuple[list[Switch], Comparison]:
    """The fewest diagnoses that explain the outputs, and the comparison under them.

    If nothing explains all the outputs, likely diagnoses may still explain some. The other outputs then remain as
    mismatches in the comparison.
    """
    tight = list(readings.tight())
    bases = [*tight, *readings.widest()]  # a backend that trades accuracy has its defects on top of the trade
    search = _Search(readings, bases, hints.evaluations)
    candidates = [switch for switch in search.candidates() if switch.diagnosis not in hints.barred]
    likely = [switch for switch in candidates if switch.diagnosis in hints.likely]
    candidates = likely if hints.only_likely else candidates
    best: tuple[list[Switch], Comparison] = [], min(bases, key=_distance)
    for defects in search.combinations(likely, [switch for switch in candidates if switch not in likely], hints.brief):
        for comparison in search.comparisons(defects):
            causes = list(dict.fromkeys(switch.diagnosis for switch in defects))
            if comparison.loose and not any(base.loose for base in tight) and not set(defects) <= set(likely):
                continue  # a bound that the defect has made this wide would fit any fault
            if comparison.envelopes and not set(defects) <= set(likely) and not search.moves_values(defects):
                continue  # the defect only widens a relaxed tolerance further, which reproduces nothing
            if not comparison.mismatches:
                return causes, comparison
            if len(comparison.mismatches) < len(best[1].mismatches) and set(defects) <= set(likely):
                best = causes, comparison
    return best
