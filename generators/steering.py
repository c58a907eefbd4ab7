"""Steers the choices into the subset of an op's cases whose traits meet some conditions.

Traits come from the finished case, so experiments tell which choices they hang on. A case that is outside the subset
then takes just those choices from a case that is inside, and keeps the rest of its own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from random import Random

from generators.choices import Recipe
from generators.conditions import Condition, Conditions, unmet
from generators.draft import CROWDED, Aim, Draft, by_chance, evenly
from generators.recipes import Drawn, build, input_sets, spelled_out
from generators.traits import Traits, traits

_SAMPLE = 300
_STARTS, _GUIDES = 12, 6  # searches, and the cases inside that they are to find
_REPAIRS = 8


@cache
def _sampled(op: str, number: int) -> tuple[Recipe, Traits]:
    aim = (Aim(), CROWDED, Aim(), CROWDED, Aim(stretch=number // 5))[number % 5]
    recipe, case = Draft(op, by_chance(Random(f"sample {op} {number}")), aim).drawn
    return recipe, traits(case)


def sample(op: str) -> Iterator[tuple[Recipe, Traits]]:
    """Varied cases, which are the same for every seed."""
    return (_sampled(op, number) for number in range(_SAMPLE))


class _Point:
    """A case, and what it lacks."""

    def __init__(self, conditions: Conditions, recipe: Recipe, found: Traits) -> None:
        self.conditions, self.recipe, self.unmet = conditions, recipe, unmet(conditions, found)

    def changed(self, picks: Mapping[str, int]) -> "_Point":
        recipe, case = build(replace(self.recipe, picks={**self.recipe.picks, **picks}))
        return _Point(self.conditions, recipe, traits(case))

    @cached_property
    def needs(self) -> dict[Condition, dict[str, int]]:
        """For each condition, the picks that cannot change without breaking it."""
        needs: dict[Condition, dict[str, int]] = {condition: {} for condition in self.conditions}
        for name, count in self.recipe.offered.items():
            pick = self.recipe.picks.get(name, 0)
            for other in sorted({0, (pick + 1) % count, count - 1} - {pick}):
                for condition in self.changed({name: other}).unmet:
                    needs[condition][name] = pick
        return needs


class Steering:
    def __init__(self, op: str, conditions: Conditions) -> None:
        self.op, self.conditions = op, conditions
        self._donors: dict[Condition, _Point | None] = {}
        self._searches: list[_Point] = []

    def _points(self) -> Iterator[_Point]:
        return (_Point(self.conditions, *one) for one in sample(self.op))

    def _neighbours(self, point: _Point) -> Iterator[_Point]:
        """First with the picks by which another case meets a condition, since that can take several at once."""
        for condition in point.unmet:
            if condition not in self._donors:
                self._donors[condition] = next((one for one in self._points() if condition not in one.unmet), None)
            if donor := self._donors[condition]:
                yield point.changed(donor.needs[condition])
        for name, count in point.recipe.offered.items():
            for near in (point.changed({name: pick}) for pick in range(count)):
                yield near
                # A change that mends nothing may still open a choice that does.
                opened = near.recipe.offered.keys() - point.recipe.offered.keys() if near.unmet == point.unmet else ()
                yield from (near.changed({one: 1}) for one in sorted(opened))

    def _search(self, number: int) -> _Point:
        """Each climbs from the best of its own part of the sample."""
        while len(self._searches) <= number:
            size = _SAMPLE // _STARTS
            part = islice(self._points(), len(self._searches) * size, (len(self._searches) + 1) * size)
            point = min(part, key=lambda one: len(one.unmet))
            while point.unmet and (
                better := next((one for one in self._neighbours(point) if len(one.unmet) < len(point.unmet)), None)
            ):
                point = better
            self._searches.append(point)
        return self._searches[number]

    def _inside(self) -> Iterator[_Point]:
        return (point for point in map(self._search, range(_STARTS)) if not point.unmet)

    @cached_property
    def out_of_reach(self) -> Conditions:
        """The conditions that the nearest case lacks; none if one is inside."""
        return () if any(self._inside()) else min((point.unmet for point in self._searches), key=len)

    @cached_property
    def _guides(self) -> list[_Point]:
        return list(islice(self._inside(), _GUIDES))

    def _repair(self, draft: Draft, lacking: Conditions) -> bool:
        guide = self._guides[draft.choose(evenly(len(self._guides)))]
        for _ in range(_REPAIRS):
            own = draft.drawn[0]
            names = dict.fromkeys([*own.offered, *guide.recipe.offered])
            apart = [name for name in names if own.picks.get(name) != guide.recipe.picks.get(name)]
            taken = [name for name in apart if any(name in guide.needs[condition] for condition in lacking)]
            # Otherwise it hangs on a choice that the guide lacks, or on several together.
            taken = taken or apart[draft.choose(evenly(2)) :: 2] or apart
            draft.picks |= {name: guide.recipe.picks.get(name, 0) for name in taken}
            draft.rebuild()
            if not (lacking := unmet(self.conditions, traits(draft.drawn[1]))):
                return True
        return False

    def steer(self, draft: Draft) -> Drawn | None:
        """A case that has been changed is named by its choices."""
        lacking = unmet(self.conditions, traits(draft.drawn[1]))
        if lacking and (self.out_of_reach or not self._repair(draft, lacking)):
            return None
        recipe, case = draft.drawn
        if not recipe.real and any(unmet(self.conditions, traits(later)) for later in input_sets(recipe, case)[1:]):
            return spelled_out(replace(recipe, resizes=False)), case
        return spelled_out(recipe) if lacking else recipe, case


@cache
def steering(op: str, conditions: Conditions) -> Steering:
    return Steering(op, conditions)
