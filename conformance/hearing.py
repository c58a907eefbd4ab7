"""Judges one op on one backend in the light of the known findings, and confirms what is new."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from backends.process import Backend
from conformance.causes import Cause
from conformance.judge import Judge, Judgement
from conformance.known_findings import KnownFinding, excuse
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import build, input_sets
from generators.traits import Traits, traits

_REFILLS = 3


@dataclass(frozen=True, eq=False)
class Ruling:
    judgement: Judgement
    traits: Traits
    excused: dict[KnownFinding, Cause]
    new: list[Cause]
    unrepeated: bool = False  # it failed at first, but not in a fresh process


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
        known = {text for entry in self.known if entry.covers(case_traits) for text in entry.diagnosis}
        return known | {text for kind, text in self._confirmed if kind == "diagnosis"}

    def rule_on(self, cases: Sequence[Case], barred: Collection[str] = ()) -> Ruling:
        judgement = self._judge.examine(cases, barred)
        case_traits = traits(judgement.case)
        excuses = {cause: excuse(self.known, cause, case_traits) for cause in judgement.causes}
        excused = {entry: cause for cause, entry in excuses.items() if entry}
        return Ruling(judgement, case_traits, excused, [cause for cause, entry in excuses.items() if not entry])

    def rule_on_recipe(self, recipe: Recipe) -> Ruling:
        return self.rule_on(input_sets(*build(recipe)))

    def _rule_in_fresh_process_if_new(self, cases: Sequence[Case]) -> Ruling:
        was_fresh = self.backend.fresh
        ruling = self.rule_on(cases)
        # A bad model can corrupt the process, so that an innocent one crashes later.
        if not was_fresh and any(cause.kind == "crash" or cause.key not in self._confirmed for cause in ruling.new):
            self.backend.restart()
            ruling = self.rule_on(cases)
            ruling = replace(ruling, unrepeated=not ruling.judgement.causes)
        return ruling

    def confirmed(self, cases: Sequence[Case]) -> Ruling:
        """A cause that is new must hold in a fresh process."""
        ruling = self._rule_in_fresh_process_if_new(cases)
        self._confirmed.update(cause.key for cause in ruling.new)
        return ruling

    def hear(self, recipe: Recipe, case: Case) -> Ruling:
        """Rule on a generated case. A cause that is new must hold in a fresh process, and on other values."""
        cases = input_sets(recipe, case)
        ruling = self._rule_in_fresh_process_if_new(cases)
        barred: set[str] = set()
        while coincidences := {cause.text for cause in ruling.new if self._is_coincidence(recipe, cause)} - barred:
            barred |= coincidences
            ruling = self.rule_on(cases, barred)
        self._confirmed.update(cause.key for cause in ruling.new)
        return ruling

    def _is_coincidence(self, recipe: Recipe, cause: Cause) -> bool:
        """On a small case, a diagnosis can fit by chance. Then it does not explain failures on other values."""
        if cause.kind != "diagnosis" or cause.key in self._confirmed:
            return False
        failures = [causes for other in refills(recipe) if (causes := self.rule_on_recipe(other).judgement.causes)]
        against = sum(cause not in causes and any(other.outputs for other in causes) for causes in failures)
        return against > sum(cause in causes for causes in failures)
