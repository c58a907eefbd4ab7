"""Experiments around one failing case: its smallest form, and the cases next to that."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from conformance.hearing import Hearing, Ruling, refills
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import build
from generators.traits import Traits

# What shrinking may spend; the neighbours get half as much. A lost worker costs as much as several runs.
_BUDGET = 200
_COSTS, _COST_OVER_LIMIT = {"crash": 5}, 50


class Inquiry:
    def __init__(self, hearing: Hearing, start: Recipe, shows_fault: Callable[[Ruling], bool], stops: bool) -> None:
        """A fault that `stops` the run comes from the model's structure nearly always, and is dear to repeat."""
        self._hearing, self._start, self._shows_fault = hearing, start, shows_fault
        self._rulings: dict[tuple[object, ...], Ruling] = {}
        self._spent = 0
        self._copies = 0 if stops else 2
        # A second input set would blur what each choice does, so it is left out unless the fault needs it.
        self.needs_second_set = False
        self._patience, began = hearing.backend.timeout, time.monotonic()
        self.needs_second_set = not self._fails(start)
        # A smaller case that takes far longer than the first hangs for another reason, which is not worth the wait.
        self._patience = min(self._patience, 3 + 20 * (time.monotonic() - began))
        self.depends_on_values = not all(self._fails(other) for other in refills(start, self._copies))

    def _rule_on(self, recipe: Recipe) -> Ruling:
        backend = self._hearing.backend
        usual, backend.timeout = backend.timeout, self._patience
        try:
            if self.needs_second_set:
                return self._hearing.rule_on_recipe(recipe)
            return self._hearing.rule_on([build(recipe)[1]])
        finally:
            backend.timeout = usual

    def _ruling(self, recipe: Recipe) -> Ruling:
        key = (self.needs_second_set, recipe.seed, *recipe.picks.items())
        if key not in self._rulings:
            self._rulings[key] = self._rule_on(recipe)
            outcome = self._rulings[key].judgement.outcome
            self._spent += _COST_OVER_LIMIT if outcome.over_limit else _COSTS.get(outcome.status, 1)
        return self._rulings[key]

    def _fails(self, recipe: Recipe) -> bool:
        return self._shows_fault(self._ruling(recipe))

    def smallest(self, is_other_fault: Callable[[Traits], bool]) -> tuple[Recipe, Ruling] | None:
        """The smallest case that fails in a fresh process, without slipping into another fault on the way."""

        from generators.strategies import shrink  # Hypothesis is slow to import, and most runs find nothing new

        def still_fails(recipe: Recipe, _: Case) -> bool:
            if self._spent > _BUDGET or not self._fails(recipe) or is_other_fault(self._ruling(recipe).traits):
                return False
            # A case that fails by the luck of its few values would say little about the trigger.
            return self.depends_on_values or all(self._fails(other) for other in refills(recipe, self._copies))

        for recipe in (shrink(self._start, still_fails), self._start):
            self._hearing.backend.restart()
            if self._shows_fault(ruling := self._rule_on(recipe)):
                return recipe, ruling
        return None

    def neighbours(self, recipe: Recipe) -> Iterator[Ruling]:
        """The rulings on cases that differ in one choice, those that are simpler first."""
        self._spent = 0
        changes = [(name, 0) for name in recipe.picks]
        changes += [(name, 1) for name, options in recipe.offered.items() if options > 1 and name not in recipe.picks]
        changes += [(name, options - 1) for name, options in recipe.offered.items() if options > 2]
        for name, pick in changes:
            if self._spent > _BUDGET // 2:
                return
            neighbour, _ = build(replace(recipe, picks={**recipe.picks, name: pick}))
            tries = [neighbour, *refills(neighbour, self._copies // 2)]
            yield self._ruling(next((one for one in tries if self._fails(one)), neighbour))
