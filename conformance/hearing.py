"""Judges one op on one backend in the light of the known findings, and confirms what is new."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from backends.process import Backend
from conformance.causes import UNDIAGNOSED, Cause
from conformance.judge import Judge, Judgement
from conformance.known_findings import KnownFinding, excuse
from conformance.trial import Trial
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import build, input_sets
from generators.traits import Traits, traits

_REFILLS = 3
_GROUP = 25  # models that take each step together, which keeps that step's code in the processor's caches


@dataclass(frozen=True, eq=False)
class Ruling:
    judgement: Judgement
    excused: dict[KnownFinding, Cause]
    new: list[Cause]
    unrepeated: bool = False  # it failed at first, but not in a fresh process

    @cached_property
    def traits(self) -> Traits:
        return traits(self.judgement.case)


def refills(recipe: Recipe, count: int = _REFILLS) -> list[Recipe]:
    """The same structure with other values."""
    return [replace(recipe, seed=recipe.seed + n + 1) for n in range(count)]


class Hearing:
    def __init__(self, op: str, backend: Backend, known: Sequence[KnownFinding]) -> None:
        self.backend = backend
        self.known = list(known)
        self._confirmed: set[tuple[str, str]] = set()
        self._judge = Judge(op, backend, self._suspects)

    def _suspects(self, case: Case) -> set[str]:
        case_traits = traits(case)
        entries = [entry for entry in self.known if entry.covers(case_traits)]
        known = {text for entry in entries for text in entry.diagnosis}
        known |= {UNDIAGNOSED for entry in entries if entry.wrong_values}
        return known | {text for kind, text in self._confirmed if kind == "diagnosis"}

    def rule_on(self, cases: Sequence[Case], barred: Collection[str] = ()) -> Ruling:
        return self._ruling(self._judge.examine(cases, barred))

    def _ruling(self, judgement: Judgement) -> Ruling:
        case_traits = traits(judgement.case) if judgement.causes else {}
        excuses = {cause: excuse(self.known, cause, case_traits) for cause in judgement.causes}
        excused = {entry: cause for cause, entry in excuses.items() if entry}
        return Ruling(judgement, excused, [cause for cause, entry in excuses.items() if not entry])

    def rule_on_recipe(self, recipe: Recipe, barred: Collection[str] = ()) -> Ruling:
        return self.rule_on(input_sets(*build(recipe)), barred)

    def _rule_in_fresh_process_if_new(self, was_fresh: bool, trial: Trial) -> Ruling:
        ruling = self._ruling(self._judge.judge(trial))
        # A bad model can corrupt the process, so that an innocent one crashes later.
        if not was_fresh and any(cause.kind == "crash" or cause.key not in self._confirmed for cause in ruling.new):
            self.backend.restart()
            ruling = self.rule_on(trial.cases)
            ruling = replace(ruling, unrepeated=not ruling.judgement.causes)
        return ruling

    def confirmed(self, cases: Sequence[Case]) -> Ruling:
        """A cause that is new must hold in a fresh process."""
        ruling = self._rule_in_fresh_process_if_new(self.backend.fresh, Trial(cases, self.backend).run())
        self._confirmed.update(cause.key for cause in ruling.new)
        return ruling

    def hear(self, drawn: Iterable[tuple[Recipe, Case]]) -> Iterator[tuple[Recipe, Case, Ruling]]:
        """Rule on generated cases. A cause that is new must hold in a fresh process, and on other values."""
        drawn, size = iter(drawn), 1  # the first alone, since the backend may lack the op
        while group := list(islice(drawn, size)):
            models = [input_sets(recipe, case) for recipe, case in group]
            trials = [Trial(cases, self.backend) for cases in models]
            runs = [(self.backend.fresh, trial.run()) for trial in trials]
            yield from [(recipe, case, self._heard(recipe, *run)) for (recipe, case), run in zip(group, runs)]
            size = _GROUP

    def _heard(self, recipe: Recipe, was_fresh: bool, trial: Trial) -> Ruling:
        ruling = self._rule_in_fresh_process_if_new(was_fresh, trial)
        barred: set[str] = set()
        while coincidences := {cause.text for cause in ruling.new if self._is_coincidence(recipe, cause)} - barred:
            barred |= coincidences
            ruling = self.rule_on(trial.cases, barred)
        self._confirmed.update(cause.key for cause in ruling.new)
        return ruling

    def _is_coincidence(self, recipe: Recipe, cause: Cause) -> bool:
        """On a small case, a diagnosis can fit by chance. Then it does not explain failures on other values."""
        if cause.kind != "diagnosis" or cause.key in self._confirmed:
            return False
        failures = [causes for other in refills(recipe) if (causes := self.rule_on_recipe(other).judgement.causes)]
        against = sum(cause not in causes and any(other.outputs for other in causes) for causes in failures)
        return against > sum(cause in causes for causes in failures)
