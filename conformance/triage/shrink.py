"""Experiments around one failing case: its smallest form, and the cases next to that."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from conformance.triage.classify import Classified, Classifier, reseeded
from generators.case import Case
from generators.choices import Recipe
from generators.real import ARCHITECTURE, architecture_of
from generators.recipes import build, input_sets
from generators.shrinking import shrink
from generators.traits import Traits

# What shrinking may spend; the neighbours get half as much. A lost worker costs as much as several runs.
_BUDGET = 200
_COSTS, _COST_OVER_LIMIT = {"crash": 5}, 50


class Shrinker:
    def __init__(
        self, classifier: Classifier, start: Recipe, shows_fault: Callable[[Classified], bool], stops: bool
    ) -> None:
        """A fault that `stops` the run comes from the model's structure nearly always, and is dear to repeat."""
        self._classifier, self._start, self._shows_fault = classifier, start, shows_fault
        self._cache: dict[tuple[object, ...], Classified] = {}
        self._spent = 0
        self._copies = 0 if stops or start.real else 2
        self.onset = ""
        # A second input set would blur what each choice does, so it is left out unless the fault needs it.
        self.needs_second_set = False
        began = time.monotonic()
        self.needs_second_set = not self._fails(start)
        # A smaller case that takes far longer than the first hangs for another reason, which is not worth the wait.
        self._classifier = replace(classifier, timeout=3 + 20 * (time.monotonic() - began))
        self.depends_on_values = not all(self._fails(other) for other in reseeded(start, self._copies))

    def _cases(self, recipe: Recipe) -> list[Case]:
        return input_sets(*build(recipe)) if self.needs_second_set else [build(recipe)[1]]

    def _classified(self, recipe: Recipe) -> Classified:
        key = (self.needs_second_set, recipe.seed, *recipe.picks.items())
        if key not in self._cache:
            if recipe.real:  # each holds hundreds of megabytes
                self._cache.clear()
            self._cache[key] = self._classifier.classify(self._cases(recipe))
            outcome = self._cache[key].result.outcome
            self._spent += _COST_OVER_LIMIT if outcome.over_limit else _COSTS.get(outcome.status, 1)
        return self._cache[key]

    def _fails(self, recipe: Recipe) -> bool:
        return self._shows_fault(self._classified(recipe))

    def _lowered(self) -> Recipe:
        """A real node, with each size halved down to where the fault starts. First go those that play no part."""
        recipe = self._start

        def with_pick(name: str, pick: int) -> Recipe:
            return build(replace(recipe, picks={**recipe.picks, name: pick}))[0]

        names = sorted((name for name in recipe.picks if name != ARCHITECTURE), key=lambda name: -recipe.picks[name])
        for name in names:
            recipe = lowest if self._fails(lowest := with_pick(name, 0)) else recipe
        edges = []
        for name in (name for name in names if name in recipe.extents):
            passing, failing = 0, recipe.picks.get(name, 0)
            while failing - passing > 1:
                middle = (passing + failing) // 2
                passing, failing = (passing, middle) if self._fails(with_pick(name, middle)) else (middle, failing)
            if failing:
                sizes, recipe = recipe.extents[name], with_pick(name, failing)
                edges.append(f"{name} = {sizes[failing]} (it does not show at {sizes[passing]})")
        self.onset = f"a node of {architecture_of(recipe)}, " + (
            f"from {' and '.join(edges)}" if edges else "at any size"
        )
        return recipe

    def smallest(self, is_other_fault: Callable[[Traits], bool]) -> tuple[Recipe, Classified] | None:
        """The smallest case that fails in a fresh process, without slipping into another fault on the way."""

        def still_fails(recipe: Recipe, _: Case) -> bool:
            if self._spent > _BUDGET or not self._fails(recipe) or is_other_fault(self._classified(recipe).traits):
                return False
            # A case that fails by the luck of its few values would say little about the trigger.
            return self.depends_on_values or all(self._fails(other) for other in reseeded(recipe, self._copies))

        for recipe in (self._lowered() if self._start.real else shrink(self._start, still_fails), self._start):
            if self._shows_fault(classified := self._classifier.classify(self._cases(recipe), confirm=True)):
                return recipe, classified
        return None

    def neighbours(self, recipe: Recipe) -> Iterator[Classified]:
        """The cases that differ in one choice, those that are simpler first."""
        self._spent = 0
        changes = [(name, 0) for name in recipe.picks]
        changes += [(name, 1) for name, options in recipe.offered.items() if options > 1 and name not in recipe.picks]
        changes += [(name, options - 1) for name, options in recipe.offered.items() if options > 2]
        if recipe.real:  # one step below each size that it needs, and without each feature
            changes = [(name, pick - 1 if name in recipe.extents else 0) for name, pick in recipe.picks.items()]
            changes = [change for change in changes if change[0] != ARCHITECTURE]
        for name, pick in changes:
            if self._spent > _BUDGET // 2:
                return
            neighbour, _ = build(replace(recipe, picks={**recipe.picks, name: pick}))
            tries = [neighbour, *reseeded(neighbour, self._copies // 2)]
            yield self._classified(next((one for one in tries if self._fails(one)), neighbour))
