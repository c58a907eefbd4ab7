"""Says whether a failure is known, new or flaky."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from backends.oracle.core.context import Switch, named
from backends.process import Backend
from conformance.check.causes import Cause
from conformance.check.diagnose import Hints
from conformance.check.execute import Execution
from conformance.check.isolate import isolated
from conformance.check.verdict import Checker, CheckResult
from conformance.known.entries import KnownFinding, excuse
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import build, input_sets
from generators.traits import Traits, traits

_GROUP = 25  # models that take each step together, which keeps that step's code in the processor's caches
_BEYOND_CHANCE = 32  # wrong elements, which no diagnosis reproduces by coincidence


@dataclass(frozen=True, eq=False)
class Classified:
    result: CheckResult
    known: dict[KnownFinding, Cause]
    new: list[Cause]
    flaky: bool = False  # it failed at first, but not in a fresh process

    @cached_property
    def traits(self) -> Traits:
        return traits(self.result.case)


def reseeded(recipe: Recipe, count: int = 3) -> list[Recipe]:
    """The same structure with other values."""
    return [replace(recipe, seed=recipe.seed + n + 1) for n in range(count)]


@dataclass(frozen=True)
class Classifier:
    backend: Backend
    known: Sequence[KnownFinding]  # of one op on this backend
    likely: Collection[Switch] = ()  # diagnoses, besides those of the known findings
    barred: Collection[Switch] = ()
    timeout: float = math.inf

    @property
    def checker(self) -> Checker:
        return Checker(self.backend, self._hints, timeout=self.timeout)

    def _hints(self, case: Case) -> Hints:
        case_traits = traits(case)
        entries = [entry for entry in self.known if entry.covers(case_traits)]
        likely = {*self.likely, *named(text for entry in entries for text in entry.diagnosis)}
        return Hints(likely, self.barred, brief=any(entry.wrong_values for entry in entries))

    def classified(self, result: CheckResult) -> Classified:
        case_traits = traits(result.case) if result.causes else {}
        excuses = {cause: excuse(self.known, cause, case_traits) for cause in result.causes}
        known = {entry: cause for cause, entry in excuses.items() if entry}
        return Classified(result, known, [cause for cause, entry in excuses.items() if not entry])

    def classify(self, cases: Sequence[Case]) -> Classified:
        return self.classified(self.checker.check(cases))

    def classify_recipe(self, recipe: Recipe) -> Classified:
        return self.classify(input_sets(*build(recipe)))

    def confirmed(self, cases: Sequence[Case], first: Classified | None = None) -> Classified:
        """A cause that is new must hold in a fresh process."""
        first = first or self.classify(cases)
        result = isolated(self.checker, cases, first.result, in_doubt=bool(first.new))
        return first if result is first.result else replace(self.classified(result), flaky=not result.causes)

    def classify_drawn(self, drawn: Iterable[tuple[Recipe, Case]]) -> Iterator[tuple[Recipe, Case, Classified]]:
        drawn, size = iter(drawn), 1  # the first alone, since the backend may lack the op
        while group := list(islice(drawn, size)):
            models = [input_sets(recipe, case) for recipe, case in group]
            executions = [Execution(cases, self.backend) for cases in models]
            results = [self.checker.result_of(one) for one in [execution.run() for execution in executions]]
            for (recipe, case), cases, result in zip(group, models, results):
                yield recipe, case, self._without_coincidences(recipe, self.confirmed(cases, self.classified(result)))
            size = _GROUP

    def _without_coincidences(self, recipe: Recipe, found: Classified) -> Classified:
        """On a small case, a diagnosis can fit by chance. Then it does not explain failures on other values."""
        comparison = found.result.comparison
        doubtful = [cause for cause in found.new if cause.names_a_defect and cause.diagnosis not in self.barred]
        if not doubtful or comparison is None or comparison.wrong_elements >= _BEYOND_CHANCE:
            return found
        failures = [causes for other in reseeded(recipe) if (causes := self.classify_recipe(other).result.causes)]
        undiagnosed = [causes for causes in failures if any(cause.outputs for cause in causes)]
        for cause in doubtful:
            if cause.diagnosis and sum(cause not in one for one in undiagnosed) > sum(cause in one for one in failures):
                wiser = replace(self, barred=[*self.barred, cause.diagnosis])
                return wiser._without_coincidences(
                    recipe, wiser.classified(wiser.checker.result_of(found.result.execution))
                )
        return found
