"""Tells a slow backend from one that hangs, and cuts a case down to what a slow backend can do in time.

A drawn case that gets no answer is run again from its smallest sizes upwards. If the time grows with the size, the
backend is slow, and the largest version that it answered in good time is judged in the case's place. If a quick answer
is followed by none at all on a slightly larger version, it hangs, and that is a finding.

A backend that has answered everything in good time gets each case once and as it was drawn.

Once a backend has needed over a third of the time limit for a case's size, its later real nodes start small. A fault or
a hang that needs more than the size that ran then stays unseen.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias
from weakref import WeakKeyDictionary

from backends.process import Backend
from conformance.check.execute import Execution
from generators.choices import Cut, Recipe
from generators.cutting import cut_down, most_cuts
from generators.recipes import input_sets

Run: TypeAlias = Callable[[Execution], Execution]

# `_GOOD_TIME` and `_TELLING_TIME` are shares of the time limit.
_GOOD_TIME = 1 / 3  # the most that a judged version may take, which leaves a margin for the reruns of a failure
_TELLING_TIME = 1 / 30  # what a size must add before the time of a larger size is estimated from it
_NOISE_SECONDS = 0.2  # the delay that a busy machine can add to any model
_GROWTH = 4  # the most by which one cut changes the time: attention is quadratic in its tokens
_LONGEST_STRIDE = 6  # cuts that are undone at once
_PATIENCE = 8  # a version may take this many times as long as the one below it
_LONGEST_WAIT = 4  # the longest wait for any version, as a multiple of the time limit
_LOAD_SECONDS = 0.1  # of work, by which the load of the machine is measured


def _elements(execution: Execution) -> int:
    inputs = sum(given.value.size for given in execution.cases[0].inputs if given)
    return max(1, inputs + sum(output.value.size for output in execution.expected(0).outputs))


def machine_load() -> float:
    """How many times as long work takes just now as it would on an idle machine."""
    began, own_at_start = time.monotonic(), time.thread_time()
    while (own := time.thread_time() - own_at_start) < _LOAD_SECONDS:
        pass
    return max((time.monotonic() - began) / own, 1.0)


@contextmanager
def _time_limit(backend: Backend, seconds: float) -> Iterator[None]:
    usual, backend.timeout = backend.timeout, seconds
    try:
        yield
    finally:
        backend.timeout = usual


@dataclass(frozen=True)
class _Version:
    """The case after some cuts, once it has run."""

    cuts: int
    recipe: Recipe
    execution: Execution
    elements: int

    @property
    def status(self) -> str:
        return self.execution.outcome.status

    @property
    def seconds(self) -> float:
        return self.execution.outcome.seconds


class _Climb:
    """Runs the versions of one case in turn, from the smallest up to the case itself."""

    def __init__(self, backend: Backend, recipe: Recipe, full: Execution, run: Run, has_timed_out: bool) -> None:
        self._backend, self._run, self._has_timed_out = backend, run, has_timed_out
        self._full = _Version(0, recipe, full, _elements(full))
        self._overhead = math.inf  # the time that does not depend on the size, such as a compiler's start
        self._last: _Version | None = None  # the largest version that has been answered
        self._best: _Version | None = None  # the largest that has been answered in good time

    def _added(self, version: _Version) -> float:
        """The part of a version's time that is due to its size."""
        return version.seconds - self._overhead

    def _room(self) -> float:
        return self._backend.timeout - self._overhead

    def _estimate(self, version: _Version) -> float:
        """The time that the full size adds. It grows at least as fast as the tensors do."""
        return self._added(version) * self._full.elements / version.elements

    def _shows_slowness(self, version: _Version) -> bool:
        """Whether this version's time predicts that the full case is too slow.

        A case that got no answer is put down to slowness only if the prediction accounts for the whole time limit.
        """
        telling = max(_TELLING_TIME * self._backend.timeout, _NOISE_SECONDS, self._overhead / 2)
        too_long = self._room() if self._has_timed_out else _GOOD_TIME * self._room()
        return self._added(version) > telling and self._estimate(version) > too_long

    def _stride(self) -> int:
        """As many cuts as can be undone at once, with no risk that mere slowness ends in a timeout."""
        if self._last is None:
            return 1
        added = max(self._added(self._last), self._overhead / 10, 1e-4)
        safe = math.log(max(_GOOD_TIME * self._room() / added, 1), _GROWTH)
        return min(max(int(safe), 1), _LONGEST_STRIDE)

    def _longest_explained(self, elements: int) -> float:
        """How long a version of this size could take on a backend that is only slow."""
        if self._last is None or self._added(self._last) < _NOISE_SECONDS:
            return 0.0
        return self._added(self._last) * (elements / self._last.elements) ** 2

    def _tried(self, cuts: int) -> _Version:
        recipe, execution, usual = self._full.recipe, self._full.execution, self._backend.timeout
        if cuts:
            recipe, case = cut_down(recipe, cuts)
            execution = Execution(input_sets(recipe, case), self._backend)
        version = _Version(cuts, recipe, execution, _elements(execution))
        wanted = max(_PATIENCE * self._last.seconds, self._longest_explained(version.elements)) if self._last else 0
        if cuts == 0 and self._has_timed_out and wanted <= usual:
            return version  # the full case has already timed out with this much time
        with _time_limit(self._backend, min(max(usual, math.ceil(wanted)), _LONGEST_WAIT * usual)):
            self._run(execution)
        return version

    def _note(self, version: _Version) -> None:
        self._overhead, self._last = min(self._overhead, version.seconds), version
        if self._best is None or self._added(version) <= _GOOD_TIME * self._room():
            self._best = version

    def _cut(self) -> tuple[Recipe, Execution]:
        assert self._best and self._last
        share = min(self._best.elements / self._full.elements, 1.0)
        seconds = self._overhead + self._estimate(self._last)
        if self._has_timed_out:
            seconds = max(seconds, self._backend.timeout)
        return replace(self._best.recipe, cut=Cut(share, seconds)), self._best.execution

    def outcome(self) -> tuple[Recipe, Execution]:
        """The version to judge: the case itself, a version that hangs, or the largest that is quick enough."""
        cuts = most_cuts(self._full.recipe)
        while True:
            version = self._tried(cuts)
            if version.status == "ran" and cuts and self._last and self._shows_slowness(version):
                version = self._tried(cuts)  # once more, since the machine may have been busy
            if version.status == "timeout":
                if self._longest_explained(version.elements) > _LONGEST_WAIT * self._backend.timeout:
                    return self._cut()
                hung = self._full if self._has_timed_out else version
                return hung.recipe, hung.execution
            if version.status == "ran":
                self._note(version)
                is_too_slow = self._shows_slowness(version) if cuts else self._best is not version
                if is_too_slow:
                    return self._cut()
            if cuts == 0:
                return version.recipe, version.execution
            if version.status == "error":
                self._backend.restart()  # the error may have corrupted the process
            cuts = 0 if version.execution.outcome.lacks_op else max(cuts - self._stride(), 0)


class Pace:
    """What has been seen of one backend's speed."""

    def __init__(self) -> None:
        self._quickest = math.inf  # the backend's quickest answer, in seconds
        self._seconds_per_element = 0.0  # the most, among the cases that took too long
        self.slowest: dict[str, float] = {}  # its slowest answer for each op, in seconds

    def run(self, backend: Backend, recipe: Recipe, full: Execution, run: Run) -> tuple[Recipe, Execution]:
        """Runs a drawn case. If the backend is too slow for it, the result is a smaller one, whose recipe says so."""
        if recipe.cut:  # the case has been cut down already
            return recipe, run(full)
        starts_small = self._is_likely_too_large(recipe, full, backend.timeout)
        if not starts_small:
            outcome = run(full).outcome
            if outcome.status == "ran":
                self._note_answer(full, backend.timeout)
            if outcome.status != "timeout":
                return recipe, full
        if not most_cuts(recipe):
            return recipe, run(full) if starts_small else full
        recipe, execution = _Climb(backend, recipe, full, run, has_timed_out=not starts_small).outcome()
        if recipe.cut:
            self._note_too_long(recipe.cut.seconds, full)
        return recipe, execution

    def _is_likely_too_large(self, recipe: Recipe, full: Execution, limit: float) -> bool:
        """Whether a case should start small, since the backend has been slow before.

        On such a backend every real node does, because the time for an element differs much between ops.
        """
        if not self._seconds_per_element:
            return False
        return recipe.real or self._seconds_per_element * _elements(full) > _GOOD_TIME * limit

    def _note_answer(self, execution: Execution, limit: float) -> None:
        seconds = execution.outcome.seconds
        self._quickest = min(self._quickest, seconds)
        op = execution.cases[0].op
        self.slowest[op] = max(self.slowest.get(op, 0.0), seconds)
        added, good_time = seconds - self._quickest, _GOOD_TIME * limit
        if added > good_time and added / machine_load() > good_time:  # a busy machine must not cost a case its size
            self._note_too_long(seconds, execution)

    def _note_too_long(self, seconds: float, execution: Execution) -> None:
        self._seconds_per_element = max(self._seconds_per_element, seconds / _elements(execution))


_PACES: WeakKeyDictionary[Backend, Pace] = WeakKeyDictionary()


def run_at_its_pace(backend: Backend, recipe: Recipe, execution: Execution, run: Run) -> tuple[Recipe, Execution]:
    """Runs a drawn case, cut down if the backend is too slow for it.

    The backend's speed is remembered across ops, so what one op has shown spares the next op a timeout.
    """
    return _PACES.setdefault(backend, Pace()).run(backend, recipe, execution, run)


def slowest_answer(backend: Backend, op: str) -> float:
    """The backend's longest time for a drawn case of the op, in seconds. Infinite if it has answered none."""
    return _PACES.get(backend, Pace()).slowest.get(op, math.inf)
