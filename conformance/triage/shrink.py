"""Runs experiments on failing cases, and minimises a failure.

Optional inputs are dropped and sizes reduced while the case still fails, and stays out of the triggers of the faults
that were found before. A real node has each size bisected instead, so that the finding can name the sizes at which the
fault starts.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from conformance.check.pace import slowest_answer
from conformance.triage.classify import Classified, Classifier
from conformance.triage.fault import Seen, Symptom
from conformance.triage.single_fault import likely_alone, shows_it_alone
from generators.case import Case
from generators.choices import Recipe
from generators.real import ARCHITECTURE, architecture_of
from generators.recipes import build, input_sets
from generators.shrinking import shrink
from generators.traits import Traits, traits

# The runs that the minimising of one case may spend. A lost worker costs as much as several runs.
_BUDGET = 120
_COSTS, _COST_OVER_LIMIT = {"crash": 3}, 40
_COMMON = 0.8  # a choice that this share of a symptom's failures makes is likely to be needed


def changed(recipe: Recipe, picks: Mapping[str, int]) -> Recipe:
    """The recipe with these picks in place of its own."""
    return build(replace(recipe, picks={**recipe.picks, **picks}))[0]


def traits_of_recipe(recipe: Recipe) -> Traits:
    return traits(build(recipe)[1])


class Experiments:
    """Runs one cell's experiments.

    No small case runs twice, and each minimising starts from what earlier ones needed.
    """

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.spent = classifier, 0
        self.needed: set[str] = set()  # the choices of the smallest cases so far
        self._cache: dict[object, Classified] = {}

    def cases(self, recipe: Recipe, with_second_set: bool) -> list[Case]:
        return input_sets(*build(recipe)) if with_second_set else [build(recipe)[1]]

    def run(self, recipe: Recipe, with_second_set: bool = False) -> Classified:
        key = with_second_set, recipe.real, recipe.seed, *sorted(recipe.picks.items())
        if (found := self._cache.get(key)) is None:
            found = self.classifier.classify(self.cases(recipe, with_second_set))
            outcome = found.result.outcome
            self.spent += _COST_OVER_LIMIT if outcome.over_limit else _COSTS.get(outcome.status, 1)
            if not recipe.real:  # a real node's result holds hundreds of megabytes
                self._cache[key] = found
        return found


class Shrinker:
    """Minimises one failure of a symptom."""

    def __init__(self, experiments: Experiments, symptom: Symptom, start: Recipe) -> None:
        self._experiments, self._symptom, self._start = experiments, symptom, start
        self.onset = ""
        experiments.spent, began = 0, time.monotonic()
        # A second input set would blur what each choice does, so it is left out unless the fault needs it.
        self.second_set = not symptom.shown_by(experiments.run(start))
        # A smaller case that takes far longer than the first hangs for another reason, which is not worth the wait.
        seconds = time.monotonic() - began
        if symptom.cause.kind == "timeout":  # the first has hung, so its time says nothing of the backend's speed
            seconds = min(seconds, slowest_answer(experiments.classifier.backend, start.op))
        timeout = 3 + 20 * seconds
        experiments.classifier = replace(experiments.classifier, timeout=timeout)

    def run(self, recipe: Recipe) -> Classified:
        return self._experiments.run(recipe, self.second_set)

    def _fails(self, recipe: Recipe) -> bool:
        return bool(self._symptom.shown_by(self.run(recipe)))

    def _lowered(self) -> Recipe:
        """A real node with each size bisected down to where the fault starts. Choices that play no part go first."""
        recipe = self._start
        names = sorted((name for name in recipe.picks if name != ARCHITECTURE), key=lambda name: -recipe.picks[name])
        for name in names:
            recipe = lowest if self._fails(lowest := changed(recipe, {name: 0})) else recipe
        edges = []
        for name in (name for name in names if name in recipe.extents):
            passing, failing = 0, recipe.picks.get(name, 0)
            while failing - passing > 1:
                middle = (passing + failing) // 2
                passing, failing = (
                    (passing, middle) if self._fails(changed(recipe, {name: middle})) else (middle, failing)
                )
            if failing:
                sizes, recipe = recipe.extents[name], changed(recipe, {name: failing})
                edges.append(f"{name} = {sizes[failing]} (it does not show at {sizes[passing]})")
        self.onset = f"a node of {architecture_of(recipe)}, " + (
            f"from {' and '.join(edges)}" if edges else "at any size"
        )
        return recipe

    def _guesses(self, alike: Sequence[Seen]) -> Iterator[Recipe]:
        """Smaller cases to try first, with only the choices that the failures share or that earlier faults needed."""
        start, made = self._start, Counter(name for seen in alike for name in seen.recipe.picks)
        common = {name for name in start.picks if made[name] >= _COMMON * len(alike) > 1}
        sizes, needed = set(start.stretches), common | self._experiments.needed
        for kept in (common - sizes, common, needed, set(start.picks) - sizes, needed | sizes):
            yield changed(start, {name: 0 for name in start.picks if name not in kept})

    def smallest(
        self, alike: Sequence[Seen], is_other_fault: Callable[[Traits], bool]
    ) -> tuple[Recipe, Classified] | None:
        """The smallest case that fails in a fresh process, without slipping into another fault on the way."""

        def still_fails(recipe: Recipe, _: object = None) -> bool:
            if self._experiments.spent > _BUDGET or is_other_fault(traits_of_recipe(recipe)):
                return False
            return self._fails(recipe)

        recipe = self._lowered() if self._start.real else next(filter(still_fails, self._guesses(alike)), self._start)
        if recipe.picks and not recipe.real:
            recipe = shrink(recipe, still_fails)
        if not recipe.real:  # a case with a second defect would still fail once its own is mended
            alone = likely_alone(recipe, self.run(recipe).result, self._symptom.includes)
            shown = (one for one in alone if still_fails(one))
            recipe = next(
                (one for one in shown if shows_it_alone(self.run(one).result, self._symptom.includes)), recipe
            )
        return self.confirmed(recipe) or self.confirmed(self._start)

    def confirmed(self, recipe: Recipe) -> tuple[Recipe, Classified] | None:
        """The recipe with its result if it shows the symptom in a fresh process too, and otherwise None."""
        # Every diagnosis is tried, as in a replay, since a tiny case can fit one by chance.
        thorough = replace(self._experiments.classifier, only_likely=False)
        if self._symptom.cause.kind == "timeout":  # the case must hang for the whole time limit, as in a replay
            thorough = replace(thorough, timeout=math.inf)
        classified = thorough.classify(self._experiments.cases(recipe, self.second_set), confirm=True)
        if not self._symptom.shown_by(classified):
            return None
        self._experiments.needed |= recipe.picks.keys()
        return recipe, classified
