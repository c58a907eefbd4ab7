"""Says whether a failure is known, new or flaky."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from backends.oracle.core.context import Switch
from backends.oracle.driver.catalog import named
from backends.process import Backend
from conformance.check.causes import UNSTABLE, Cause
from conformance.check.diagnose import Hints
from conformance.check.execute import Execution, Runner
from conformance.check.isolate import isolated
from conformance.check.pace import run_at_its_pace
from conformance.check.verdict import Checker, CheckResult
from conformance.known.entries import KnownFinding, matching
from conformance.limits.lacks import runs_a_plain_op
from conformance.limits.limits import Limits
from conformance.triage.regression import excuse
from generators.case import Case
from generators.choices import Recipe
from generators.recipes import build, input_sets
from generators.traits import Traits, traits

_GROUP = 25  # models that take each step together, which keeps that step's code in the processor's caches
_GROUP_SECONDS = 2.0  # after which the models that have run are judged, so that a slow backend shows progress
_BEYOND_CHANCE = 32  # with this many wrong elements, no diagnosis fits by coincidence


@dataclass(frozen=True, eq=False)
class Classified:
    result: CheckResult
    excuses: Mapping[Cause, KnownFinding | None]  # the known finding that excuses each cause, or None for a new cause

    @cached_property
    def known(self) -> dict[KnownFinding, Cause]:
        return {entry: cause for cause, entry in self.excuses.items() if entry}

    @cached_property
    def new(self) -> list[Cause]:
        return [cause for cause, entry in self.excuses.items() if not entry]

    @cached_property
    def traits(self) -> Traits:
        return traits(self.result.case)


def classified(result: CheckResult, backend: Runner, entries_for: Callable[[Cause], list[KnownFinding]]) -> Classified:
    """The result with the known finding, if any, that excuses each cause.

    `entries_for` gives the known findings whose trigger and symptom match a cause.
    """
    excuses: dict[Cause, KnownFinding | None] = {}
    for cause in result.causes:
        excuses[cause], why_not = excuse(entries_for(cause), result, cause, backend)
        if why_not and not result.regression:
            result = replace(result, regression=why_not)
    return Classified(result, excuses)


def reseeded(recipe: Recipe, count: int = 3) -> list[Recipe]:
    """Recipes for the same model with other input values."""
    return [replace(recipe, seed=recipe.seed + n + 1) for n in range(count)]


@dataclass(frozen=True)
class Classifier:
    backend: Backend
    known: Sequence[KnownFinding]  # the known findings of one op on this backend
    likely: Collection[Switch] = ()  # diagnoses to try first, besides those of the known findings
    barred: Collection[Switch] = ()
    timeout: float = math.inf
    careful: bool = False  # confirm even an experiment's failure, since a failure may corrupt the process
    only_likely: bool = False  # no other diagnosis is tried
    limits: Limits | None = None  # set for a backend that does not cleanly refuse all that it lacks

    @property
    def checker(self) -> Checker:
        return Checker(self.backend, self._hints, self._excused, timeout=self.timeout, limited=self._limited)

    def _limited(self, result: CheckResult) -> CheckResult:
        """The result, turned into a refusal if it only shows a limit of the backend.

        A failure is no limit, whatever its wording, if known findings list all its causes.
        """
        if self.limits is None:
            return result
        listed = [matching(self.known, cause, traits(result.case)) for cause in result.causes]
        return result if listed and all(listed) else self.limits.applied(result)

    def _hints(self, case: Case) -> Hints:
        case_traits = traits(case)
        entries = [entry for entry in self.known if entry.covers(case_traits)]
        likely = {*self.likely, *named(text for entry in entries for text in entry.diagnosis)}
        return Hints(
            likely, self.barred, brief=any(entry.wrong_values for entry in entries), only_likely=self.only_likely
        )

    def _split(self, result: CheckResult) -> Classified:
        case_traits = traits(result.case) if result.causes else {}
        return classified(result, self.backend, lambda cause: matching(self.known, cause, case_traits))

    def _excused(self, result: CheckResult, first: CheckResult) -> str:
        """The id of the known finding that excuses a run, or "". `first` is the first run of the model that failed."""
        found, known = self._split(result), self._split(first).known
        # Garbage can be told only from a repeat, which a later input set does not have.
        garbage = (entry for entry, cause in known.items() if cause.diagnosis is UNSTABLE and result is not first)
        if result.verdict == "mismatch":
            covering = (entry for entry in garbage if entry.covers(found.traits))
            if entry := excuse(covering, result, result.causes[0], self.backend)[0]:
                return entry.id
        return "" if found.new else next(iter(found.known)).id

    def _confirmed(self, found: Classified, execution: Execution, awaited: KnownFinding | None = None) -> Classified:
        def in_doubt(result: CheckResult) -> bool:
            return bool(self._split(result).new or (awaited and not any(map(awaited.shows, result.causes))))

        result = isolated(self.checker, execution.cases, found.result, in_doubt)
        return found if result is found.result else self._split(result)

    def _is_routine(self, found: Classified, confirmed: Collection[tuple[str, str]]) -> bool:
        """Whether a new failure can do without its confirmation in a fresh process.

        A new runtime has hundreds of failures, and each confirmation costs its whole start. So an error or a named
        defect that the op has `confirmed` before is spared, as long as the process still computes a plain Add. A
        damaged process gives no named defect by chance. It may give one error for everything, but then for Add too.
        """
        if self.limits is None or not found.new:
            return False
        is_telling = all(cause.kind == "error" or cause.names_a_defect for cause in found.new)
        return is_telling and all(cause.key in confirmed for cause in found.new) and runs_a_plain_op(self.backend)

    def _run(self, execution: Execution) -> Execution:
        """Runs a model, and replaces the worker if the model is within the trigger of a fault that can corrupt it."""
        execution.run(self.timeout)
        fragile = [entry for entry in self.known if entry.can_corrupt]
        if fragile and any(entry.covers(found) for found in map(traits, execution.cases) for entry in fragile):
            self.backend.restart()
        return execution

    def classify(self, cases: Sequence[Case], confirm: bool = False, awaited: KnownFinding | None = None) -> Classified:
        """Runs and classifies one model.

        With `confirm`, the model runs again in a fresh process if it shows a new cause, or does not show the `awaited`
        fault.
        """
        execution = self._run(Execution(cases, self.backend))
        found = self._split(self.checker.result_of(execution))
        return self._confirmed(found, execution, awaited) if confirm or self.careful else found

    def classify_recipe(self, recipe: Recipe) -> Classified:
        return self.classify(input_sets(*build(recipe)))

    def classify_drawn(self, drawn: Iterable[tuple[Recipe, Case]]) -> Iterator[tuple[Recipe, Case, Classified]]:
        """Runs and classifies drawn cases in groups, and confirms their new failures."""
        drawn, size = iter(drawn), 1  # the first case runs alone, since the backend may lack the op
        waiting: list[tuple[Recipe, Execution]] = []
        confirmed: set[tuple[str, str]] = set()
        while True:
            models = [(recipe, input_sets(recipe, case)) for recipe, case in islice(drawn, max(size - len(waiting), 0))]
            waiting += [(recipe, Execution(cases, self.backend)) for recipe, cases in models]
            if not waiting:
                return
            ran, seconds = 0, 0.0
            while ran < min(size, len(waiting)) and seconds < _GROUP_SECONDS:
                # A real node may take long, and a stopped run keeps only what was judged.
                if ran and waiting[ran][0].real:
                    break
                waiting[ran] = run_at_its_pace(self.backend, *waiting[ran], self._run)
                seconds += waiting[ran][1].outcome.seconds
                ran += 1
            for _ in range(ran):
                recipe, execution = waiting.pop(0)
                found = self._split(self.checker.result_of(execution))
                size = min(size + 1, _GROUP)
                if self._is_routine(found, confirmed):
                    yield recipe, execution.cases[0], found
                    continue
                found = self._without_coincidences(recipe, self._confirmed(found, execution))
                confirmed.update(cause.key for cause in found.new)
                yield recipe, execution.cases[0], found
                if found.new or found.result.corrupted_by:  # the rest ran in a process that may have been spoilt
                    size = 1
                    break

    def _without_coincidences(self, recipe: Recipe, found: Classified) -> Classified:
        """The classified case without any diagnosis that fits only by chance, as one can on a small case.

        Such a diagnosis is recognised by not explaining the same model's failures on other values.
        """
        comparison = found.result.comparison
        doubtful = [cause for cause in found.new if cause.names_a_defect and cause.diagnosis not in self.barred]
        if not doubtful or comparison is None or comparison.wrong_elements >= _BEYOND_CHANCE:
            return found
        failures = [causes for other in reseeded(recipe) if (causes := self.classify_recipe(other).result.causes)]
        self.backend.restart()
        undiagnosed = [causes for causes in failures if any(cause.outputs for cause in causes)]
        for cause in doubtful:
            if cause.diagnosis and sum(cause not in one for one in undiagnosed) > sum(cause in one for one in failures):
                wiser = replace(self, barred=[*self.barred, cause.diagnosis])
                return wiser._without_coincidences(
                    recipe, wiser._split(wiser.checker.result_of(found.result.execution))
                )
        return found
