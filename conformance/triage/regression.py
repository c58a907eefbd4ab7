"""Checks a failure that a known finding would excuse against the listed release, on the very same case.

A trigger takes in more cases than its fault spoils, and a symptom fits other faults too. So on a later release or a
user's own build, an entry excuses only what the listed release gets wrong as well.

The listed release does better if it passes, if it gets an output or an element right that the build gets wrong, or if
it ends in another way. An element must be right in every try, and does not count if the entry's diagnosis leaves it to
whatever was in memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from backends.oracle.driver.catalog import named
from backends.process import Backend
from conformance.check.causes import FLAKY, UNSTABLE, Cause, stopped_by
from conformance.check.describe import describe_element
from conformance.check.diagnose import Hints, diagnose
from conformance.check.execute import Runner
from conformance.check.readings import Readings
from conformance.check.verdict import CheckResult, runs_on
from conformance.known.entries import KnownFinding, name_in_passed
from generators.dtypes import Array

# Fresh processes in which the listed release may show the fault. A fault that reads memory which it does not own, or
# has a race, does not show each time.
_TRIES, _TRIES_BY_CHANCE = 2, 20
# How many of those processes are started anew. Forked ones have the same addresses, so they read the same garbage.
_NEW_STARTS = 3


def _least_uses(readings: Readings, position: int) -> Array | None:
    """Each element's use of its tolerance, under the accepted reading that suits it best. None for a wrong shape."""
    uses = [one.outputs[position].uses for one in (*readings.tight(), *readings.wide())]
    return np.fmin.reduce(comparable) if (comparable := [one for one in uses if one is not None]) else None


def _explained_alike(ours: Readings, theirs: Readings, hints: Hints) -> list[bool]:
    """For each output, whether the same defects reproduce it closely in both runs.

    Such defects account for each element that they spoil, or that they leave to whatever was in memory.
    """
    (defects, mine), (their_defects, other) = diagnose(ours, hints), diagnose(theirs, hints)
    are_alike = bool(defects) and set(defects) == set(their_defects)
    return [are_alike and one.is_tight_match and not its.mismatch for one, its in zip(mine.outputs, other.outputs)]


def _spoilt_output(ours: CheckResult, tries: Sequence[CheckResult], entry: KnownFinding) -> str:
    """Describes an output or element that is wrong in our run and right in the listed release's `tries`, or gives "".

    Both our run and the last try are mismatches.
    """
    theirs = tries[-1]
    if not (ours.comparison and ours.readings and theirs.comparison and theirs.readings):
        return "" if ours.comparison is theirs.comparison else "returns another number of outputs"
    likely = {*named(entry.diagnosis), *(cause.diagnosis for cause in ours.causes if cause.diagnosis)}
    is_explained = _explained_alike(ours.readings, theirs.readings, Hints(likely, only_likely=True))
    for position, (mine, other) in enumerate(zip(ours.comparison.outputs, theirs.comparison.outputs)):
        name = f"`{mine.expected.name}`"
        if mine.wrong_dtype and not other.wrong_dtype:
            return f"gets the dtype of {name} right"
        if not mine.mismatch or other.uses is None:
            continue
        if mine.uses is None:
            return f"gets the shape of {name} right"
        if mine.as_a_whole and not other.mismatch:
            return f"gets {name} right"
        if other.mismatch and is_explained[position]:
            continue
        uses = _least_uses(ours.readings, position)
        assert uses is not None and mine.got is not None
        # Garbage can fall within an allowance by luck, so an element has to be right in every try.
        each_try = (_least_uses(one.readings, position) for one in tries if one.readings)
        their_uses = np.fmax.reduce([one for one in each_try if one is not None and one.shape == uses.shape])
        # Another order of sums can move an element that the fault has taken to the edge of its allowance.
        spoilt = (their_uses <= 1) & (uses > their_uses + 1)
        if spoilt.any():
            first = describe_element(mine.expected, mine.got, np.argmax(spoilt))
            count = f"{np.count_nonzero(spoilt)} of the wrong elements of {name}"
            return f"gets {count} right, such as {first.index}: expected {first.expected}, got {first.got}"
    return ""


def _what_it_does_better(ours: CheckResult, tries: Sequence[CheckResult], cause: Cause, entry: KnownFinding) -> str:
    """How the listed release's last try differs from our run, in words. Empty if it shows the same fault."""
    theirs = tries[-1]
    if theirs.verdict == "pass":
        return "passes this case"
    if ours.verdict == theirs.verdict == "mismatch":
        return _spoilt_output(ours, tries, entry)
    outcome = theirs.outcome
    if theirs.verdict == "unsupported" and ours.outcome.status != "unsupported":
        return "refuses this case cleanly"
    if entry.can_corrupt:  # a damaged heap can end in any way
        return ""
    if theirs.verdict == "mismatch":
        return "runs this case to its end"
    # If the listed release refused, ours did too, and that became an error since the graph runs with the optimiser off.
    stop = theirs.causes[0] if theirs.causes else stopped_by("error", outcome.message, outcome.stage, theirs.case)
    is_same = stop.kind == cause.kind and entry.shows(replace(stop, by=cause.by))
    return "" if is_same else f"ends this case otherwise ({stop})"


def _same_run(ours: CheckResult, runs: list[CheckResult]) -> CheckResult:
    """The listed release's run on the same inputs as `ours`, or the run at which it stopped before reaching them."""
    number = len(ours.cases) - 1
    if number < len(runs):
        return runs[number]
    return runs[0] if runs[-1].outcome.status == "ran" else runs[-1]  # a repeat that equals the first is left out


def regression(result: CheckResult, cause: Cause, entry: KnownFinding, listed: Backend) -> str:
    """What the listed release does better, in words. Empty if it has the entry's fault on this case too."""
    if cause.diagnosis is FLAKY:  # a flaky failure does not come again, so there is nothing to compare
        return ""
    execution, better, tries = result.execution, "", []
    is_by_chance = entry.can_corrupt or entry.intermittent or UNSTABLE.text in entry.diagnosis
    for attempt in range(1 + (_TRIES_BY_CHANCE if is_by_chance else _TRIES)):
        theirs = execution.on(listed, attempt)
        if entry.can_corrupt:
            listed.restart()
        # Any two crashes count as alike, since a damaged heap may hold until a later run of the model.
        both_crash = entry.crash and theirs.outcome.status == result.verdict == "crash"
        if theirs.ends_like(execution) or both_crash:
            return ""
        if attempt:  # only a fresh process can vouch for a failure that is not the very same
            tries.append(_same_run(result, runs_on(listed, theirs)))
            if not (better := _what_it_does_better(result, tries, cause, entry)):
                return ""
            if is_by_chance and attempt <= _NEW_STARTS and tries[-1].verdict == "mismatch":
                listed.close()
    return f"{listed.spec.name} {better}"


def excuse(
    entries: Iterable[KnownFinding], result: CheckResult, cause: Cause, backend: Runner
) -> tuple[KnownFinding | None, str]:
    """The first of the matching `entries` that excuses the cause, or else None and the reason why none does."""
    why_not = ""
    for entry in entries:
        listed = getattr(backend, "listed", None) if entry.of_listed_release else None
        if entry.passed and name_in_passed(result.execution.cases[0]) in entry.passed:
            better = "this case passed when the entry was drafted"
        else:
            better = regression(result, cause, entry, listed) if listed else ""
        if not better:
            return entry, ""
        why_not = why_not or f"{better}, so the known finding {entry.id} does not excuse it"
    return None, why_not
