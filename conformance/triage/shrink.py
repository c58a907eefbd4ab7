"""Experiments on failing cases: the smallest form of one, and the changes that cure it."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from conformance.check.pace import slowest_answer
from conformance.triage.classify import Classified, Classifier, reseeded
from conformance.triage.fault import Cure, Seen, Symptom
from generators.case import Case
from generators.choices import Recipe
from generators.real import ARCHITECTURE, architecture_of
from generators.recipes import build, input_sets
from generators.shrinking import shrink
from generators.traits import ABSENT, Traits

# What the experiments around one case may spend. A lost worker costs as much as several runs.
_BUDGET = 120
_COSTS, _COST_OVER_LIMIT = {"crash": 3}, 40
_COMMON = 0.8  # a choice that this share of a symptom's failures makes is likely to be needed
_MOST_SUSPECTS = 5  # choices at their simplest that are tried as the cause
_OF_SIZE_OR_VALUES = re.compile(r".*\.(size|dim\d+|last axis|values|rank)\b.*")


def changed(recipe: Recipe, picks: Mapping[str, int]) -> Recipe:
    return build(replace(recipe, picks={**recipe.picks, **picks}))[0]


class Experiments:
    """Those of one cell. None runs twice, and what one shrinking learns is tried first by the next."""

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
            if not recipe.real:  # which holds hundreds of megabytes
                self._cache[key] = found
        return found


def is_cured(classified: Classified, symptoms: Collection[Symptom]) -> bool:
    """It runs, and at most some other defect that has a name is left."""
    result = classified.result
    is_left = (not cause.names_a_defect or any(one.includes(cause) for one in symptoms) for cause in result.causes)
    return result.verdict in ("pass", "mismatch") and not any(is_left)


class Shrinker:
    def __init__(self, experiments: Experiments, symptom: Symptom, start: Recipe) -> None:
        self._experiments, self._symptom, self._start = experiments, symptom, start
        self.onset = ""
        experiments.spent, began = 0, time.monotonic()
        # A second input set would blur what each choice does, so it is left out unless the fault needs it.
        self._second_set = not symptom.shown_by(experiments.run(start))
        # A smaller case that takes far longer than the first hangs for another reason, which is not worth the wait.
        seconds = time.monotonic() - began
        if symptom.cause.kind == "timeout":  # the first has hung, so its time says nothing of the backend's speed
            seconds = min(seconds, slowest_answer(experiments.classifier.backend, start.op))
        timeout = 3 + 20 * seconds
        experiments.classifier = replace(experiments.classifier, timeout=timeout)

    def run(self, recipe: Recipe) -> Classified:
        return self._experiments.run(recipe, self._second_set)

    def _fails(self, recipe: Recipe) -> bool:
        return bool(self._symptom.shown_by(self.run(recipe)))

    def _lowered(self) -> Recipe:
        """A real node, with each size halved down to where the fault starts. First go those that play no part."""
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
        """The case with just those choices that the failures of its symptom, or earlier faults, have needed."""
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
            return (
                self._experiments.spent <= _BUDGET
                and self._fails(recipe)
                and not is_other_fault(self.run(recipe).traits)
            )

        recipe = self._lowered() if self._start.real else next(filter(still_fails, self._guesses(alike)), self._start)
        if recipe.picks and not recipe.real:
            recipe = shrink(recipe, still_fails)
        # With every diagnosis, as a replay tries them: a tiny case can fit one by chance.
        thorough = replace(self._experiments.classifier, only_likely=False)
        if self._symptom.cause.kind == "timeout":  # it has to hang for the whole time limit, as it will in a replay
            thorough = replace(thorough, timeout=math.inf)
        for one in (recipe, self._start):
            classified = thorough.classify(self._experiments.cases(one, self._second_set), confirm=True)
            if self._symptom.shown_by(classified):
                self._experiments.needed |= one.picks.keys()
                return one, classified
        return None

    def _suspects(self, recipe: Recipe, alike: Sequence[Seen], clean: Sequence[Seen]) -> list[tuple[str, int]]:
        """Options that the clean cases take far more often than the failures do."""
        taken = [Counter(pick for seen in side for pick in seen.recipe.picks.items()) for side in (alike, clean)]
        free = [
            (name, pick) for (name, pick), _ in taken[1].most_common() if name in recipe.offered.keys() - recipe.picks
        ]
        rare = [pick for pick in free if 3 * taken[0][pick] / len(alike) < taken[1][pick] / len(clean)]
        return sorted(dict(reversed(rare)).items(), key=rare.index)[:_MOST_SUSPECTS]

    def cures(
        self, recipe: Recipe, alike: Sequence[Seen], clean: Sequence[Seen]
    ) -> tuple[list[Cure], list[Classified]]:
        """Those of one choice each, and all that was tried for them."""
        self._experiments.spent, cures, tried = 0, [], []
        if recipe.real:  # one step below each size that it needs, and without each feature
            changes = [(name, pick - 1 if name in recipe.extents else 0) for name, pick in recipe.picks.items()]
            return [], [self.run(changed(recipe, {name: pick})) for name, pick in changes if name != ARCHITECTURE]
        own = self.run(recipe).traits
        for name, pick in [*((name, 0) for name in recipe.picks), *self._suspects(recipe, alike, clean)]:
            if self._experiments.spent > _BUDGET // 2:
                break
            found = self.run(neighbour := changed(recipe, {name: pick}))
            if (
                is_cured(found, [self._symptom]) and not self._symptom.cause.stage
            ):  # maybe by the luck of its few values
                found = again if self._symptom.shown_by(again := self.run(reseeded(neighbour, 1)[0])) else found
            tried.append(found)
            if is_cured(found, [self._symptom]):
                other = {key for key in own | found.traits if own.get(key, ABSENT) != found.traits.get(key, ABSENT)}
                # The sizes of an input that has gone say nothing.
                of_form = {
                    key for key in other if not _OF_SIZE_OR_VALUES.fullmatch(key) and name not in recipe.stretches
                }
                cures.append(Cure(name, pick, bool(of_form), frozenset(of_form or other)))
        return cures, tried
