"""Finds the cures of a smallest failing case.

A cure is a change of a single choice with which the case loses its symptom. If a case is right once `g_idx` is dropped,
that is a cure, and the fault's trigger gets the condition `g_idx=present`.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

from conformance.check.causes import Cause
from conformance.triage.classify import Classified, reseeded
from conformance.triage.fault import Cure, Seen, Symptom, Variant
from conformance.triage.shrink import Experiments, changed
from generators.choices import Recipe
from generators.real import ARCHITECTURE
from generators.traits import ABSENT

BUDGET = 60  # runs that the search for one case's cures may spend; a crash or a timeout counts as several
_OF_SIZE_OR_VALUES = re.compile(r".*\.(size|dim\d+|last axis|values|rank)\b.*")


def is_of_form(trait: str) -> bool:
    """Whether a trait is about a case's form, such as an attribute or a dtype, and not about sizes or values."""
    return not _OF_SIZE_OR_VALUES.fullmatch(trait)


def has_run(classified: Classified) -> bool:
    return classified.result.verdict in ("pass", "mismatch")


def _is_unexplained(causes: list[Cause]) -> bool:
    return any(not cause.names_a_defect for cause in causes)


def is_free_of(symptom: Symptom, classified: Classified) -> bool:
    """Whether a case gave outputs, and certainly does not have the symptom."""
    return has_run(classified) and symptom.ruled_out_by(classified.result.causes)


def would_show(cause: Cause, classified: Classified) -> bool:
    """Whether the named defect would have changed the outputs of a case that is free of it."""
    readings, comparison = classified.result.readings, classified.result.comparison
    if readings is None or comparison is None:
        return False
    asked = comparison.evaluation.asked
    switches = [*asked.defects, *(option for options in asked.readings for option in options)]
    switch = next((one for one in switches if one.diagnosis is cause.diagnosis), None)
    if switch is None or comparison.mismatches:
        return False
    try:
        return bool(readings.comparison(comparison.switches | {switch}).mismatches)
    except Exception:  # with that defect the case makes no sense, so it would not have passed
        return True


def _most_of(start: Recipe, picks: Mapping[str, int], is_fine: Callable[[Recipe], bool]) -> Recipe:
    """The `start` recipe with as many of the `picks` as keep `is_fine` true.

    They are tried together, then by halves.
    """
    if not picks:
        return start
    if is_fine(whole := changed(start, picks)):
        return whole
    if len(picks) == 1:
        return start
    items = list(picks.items())
    first_half = _most_of(start, dict(items[: len(items) // 2]), is_fine)
    return _most_of(first_half, dict(items[len(items) // 2 :]), is_fine)


def _differences(recipe: Recipe, target: Recipe, with_sizes: bool) -> dict[str, int]:
    """The picks that make the recipe like the target."""
    names = (name for name in target.offered if with_sizes or name not in target.stretches)
    return {name: target.picks.get(name, 0) for name in names if target.picks.get(name) != recipe.picks.get(name)}


class CureFinder:
    def __init__(self, experiments: Experiments, variant: Variant) -> None:
        self._experiments, self._variant = experiments, variant

    def run(self, recipe: Recipe) -> Classified:
        return self._experiments.run(recipe, self._variant.needs_second_set)

    def _fails(self, recipe: Recipe) -> bool:
        return self._experiments.spent <= BUDGET and bool(self._variant.symptom.shown_by(self.run(recipe)))

    def _cure(self, recipe: Recipe, name: str, pick: int) -> Cure | None:
        """The cure of setting choice `name` to `pick`, or None if the case is not free of the symptom after that."""
        symptom, tried = self._variant.symptom, self._variant.experiments
        found = self.run(neighbour := changed(recipe, {name: pick}))
        if is_free_of(symptom, found) and not symptom.cause.stage:  # its few values may be right by luck
            found = again if symptom.shown_by(again := self.run(reseeded(neighbour, 1)[0])) else found
        if found not in tried:
            tried.append(found)
        if not is_free_of(symptom, found):
            return None
        own = self.run(recipe).traits
        other = {key for key in own | found.traits if own.get(key, ABSENT) != found.traits.get(key, ABSENT)}
        # The sizes of an input that has gone say nothing.
        of_form = {key for key in other if is_of_form(key) and name not in recipe.stretches}
        is_idle = symptom.cause.names_a_defect and not would_show(symptom.cause, found)
        return Cure(name, pick, bool(of_form), frozenset(of_form or other), found.traits, is_idle)

    def by_resetting(self) -> list[Cure]:
        """The cures found by resetting each choice of the smallest case to its simplest option, one at a time.

        Each earlier cure is tried again too. A real node gets no cures, and only has its neighbours run.
        """
        recipe = self._variant.recipe
        if recipe.real:  # try one step below each size that it needs, and without each feature
            steps = [(name, pick - 1 if name in recipe.extents else 0) for name, pick in recipe.picks.items()]
            neighbours = (changed(recipe, {name: pick}) for name, pick in steps if name != ARCHITECTURE)
            self._variant.experiments += map(self.run, neighbours)
            return []
        changes = dict.fromkeys(recipe.picks, 0) | {cure.name: cure.pick for cure in self._variant.cures}
        cures = (self._cure(recipe, name, pick) for name, pick in changes.items() if self._experiments.spent <= BUDGET)
        return [cure for cure in cures if cure]

    def by_contrast(self, clean: Seen) -> tuple[Recipe, Cure] | None:
        """A cure that a `clean` case has and the smallest lacks, such as an input whose absence is the trigger.

        The smallest case is made ever more like the clean one, until each step that is left takes its symptom away.
        Returns the cure with the case that it cures. If the smallest case has two faults, no one choice cures it, so
        that is a larger case with just one.
        """
        smallest, symptom = self._variant.recipe, self._variant.symptom
        known = {cure.name for cure in self._variant.cures_of_form}
        with_sizes = not self._variant.cures

        def is_as_good(recipe: Recipe) -> bool:
            """Whether a case is free of the symptom, and no worse than `clean`.

            Wrong outputs in the place of an error may be the same fault.
            """
            found = self.run(recipe)
            is_worse = _is_unexplained(found.result.causes) and not _is_unexplained(clean.causes)
            return is_free_of(symptom, found) and not is_worse

        def keeps_the_cure(change: Mapping[str, int], recipe: Recipe) -> bool:
            return self._fails(recipe) and is_as_good(changed(recipe, change))

        steps = {
            name: pick for name, pick in _differences(smallest, clean.recipe, with_sizes).items() if name not in known
        }
        nearest = _most_of(smallest, steps, self._fails)
        for name, pick in _differences(nearest, clean.recipe, with_sizes).items():
            if name in known or name not in nearest.offered or self._experiments.spent > BUDGET:
                continue
            if not is_as_good(changed(nearest, {name: pick})):
                continue

            back = {one: smallest.picks.get(one, 0) for one in steps if one != name}
            back = {one: option for one, option in back.items() if nearest.picks.get(one, 0) != option}
            simplest = _most_of(nearest, back, partial(keeps_the_cure, {name: pick}))
            if (cure := self._cure(simplest, name, pick)) and (cure.is_of_form or with_sizes):
                return simplest, cure
        return None
