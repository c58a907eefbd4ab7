"""Looks for named defects under which the oracle reproduces a backend's wrong outputs."""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from backends.oracle.core.context import cause_of
from backends.oracle.core.evaluation import ROUNDED_INPUTS
from conformance.comparison import identical
from conformance.readings import Attempt, Readings
from generators.dtypes import is_float

_MOST_EVALUATIONS = 300
_MOST_ELEMENTS = 5 * 10**7  # over all evaluations, which matters for the nodes of real models


class _Search:
    def __init__(self, readings: Readings, bases: Sequence[Attempt]) -> None:
        self._readings, self._bases = readings, bases
        elements = sum(given.value.size for given in readings.case.inputs if given)
        self._evaluations_left = max(12, min(_MOST_EVALUATIONS, _MOST_ELEMENTS // (elements + 1)))
        self._effective: set[str] = set()  # defects that change the outputs all by themselves

    def candidates(self) -> list[str]:
        """The defects that the formula asked about, and the readings that the rule does not accept."""
        found: list[str] = []
        for base in self._bases:
            asked = base.evaluation.asked
            found += asked.defects
            found += [option for options in asked.readings for option in options[1:]]
        if not any(is_float(output.dtype) for output in self._readings.spec.outputs):
            # Rounded inputs move a few codes by one step, as nearly any small fault does.
            found = [switch for switch in found if not switch.startswith(ROUNDED_INPUTS)]
        return [switch for switch in dict.fromkeys(found) if switch not in self._readings.accepted]

    def attempts(self, defects: tuple[str, ...]) -> Iterator[Attempt]:
        for base in self._bases:
            if not self._evaluations_left:
                return
            self._evaluations_left -= 1
            try:
                attempt = self._readings.attempt(base.switches | set(defects))
            except Exception:  # without this input or attribute the case makes no sense, so that is not the cause
                continue
            values = ([output.value for output in one.evaluation.outputs] for one in (attempt, base))
            if len(defects) == 1 and not identical(*values):
                self._effective.add(defects[0])
            yield attempt

    def combinations(self, suspects: Sequence[str], others: Sequence[str], brief: bool) -> Iterator[tuple[str, ...]]:
        """From the likeliest on. Lazy, since trying the single defects tells which are worth combining."""
        yield from ((switch,) for switch in suspects)
        # One defect can bring out another: an ignored zero point pushes values to where they wrap.
        combinable = sorted(suspects, key=lambda switch: switch not in self._effective)[:6]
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


def diagnose(
    readings: Readings, bases: Sequence[Attempt], suspects: Collection[str], barred: Collection[str], *, brief: bool
) -> tuple[list[str], Attempt]:
    """The fewest causes that explain the outputs, and the attempt under them.

    `suspects` are causes that the backend is known for, or has just shown. If nothing explains all the outputs,
    suspects may still explain some of them, and the attempt keeps the faults of the rest. Where a fault that no
    defect describes is expected, the search is `brief`: it tries the other defects only one at a time.
    """
    search = _Search(readings, bases)
    candidates = [switch for switch in search.candidates() if cause_of(switch) not in barred]
    likely = [switch for switch in candidates if cause_of(switch) in suspects]
    best: tuple[list[str], Attempt] = [], min(bases, key=lambda base: (len(base.faults), base.use))
    for defects in search.combinations(likely, [switch for switch in candidates if switch not in likely], brief):
        for attempt in search.attempts(defects):
            causes = list(dict.fromkeys(map(cause_of, defects)))
            if attempt.loose and not any(base.loose for base in bases) and not set(defects) <= set(likely):
                continue  # a bound that the defect has made this wide would fit any fault
            if not attempt.faults:
                return causes, attempt
            if len(attempt.faults) < len(best[1].faults) and set(defects) <= set(likely):
                best = causes, attempt
    return best
