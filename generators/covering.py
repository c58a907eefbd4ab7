"""Aims cases at the pairs of options that a run has not met, since chance seldom brings two rare ones together."""

from itertools import combinations, product
from typing import TypeAlias

from generators.builder import SCHEMA_REVISION
from generators.choices import Recipe
from generators.draft import Draft, evenly
from generators.recipes import Drawn, spelled_out

Option: TypeAlias = tuple[str, int]

_CHANGES = 6  # with more, most cases would have some option that a runtime refuses
_EMPTYING = (" is 0", " is empty")  # such a case shows nothing of its other options


def _options(recipe: Recipe) -> list[Option]:
    """Those that are not the simplest. Sizes have their own aim."""
    return [option for option in recipe.picks.items() if option[0] not in recipe.stretches]


class Covering:
    def __init__(self) -> None:
        self._met: set[tuple[Option, Option]] = set()
        self._waiting: list[Recipe] = []

    def note(self, recipe: Recipe) -> None:
        if not recipe.real and not any(name.endswith(_EMPTYING) for name in recipe.picks):
            self._waiting.append(recipe)  # a short run never needs their pairs

    def _meet(self, pairs: list[tuple[Option, Option]]) -> None:
        self._met.update(pairs, (pair[::-1] for pair in pairs))

    def aim(self, draft: Draft) -> Drawn:
        """Each change is the one that brings most new pairs. The case is named by its choices."""
        while self._waiting:
            self._meet(list(combinations(_options(self._waiting.pop()), 2)))
        draft.picks |= {name: 0 for name in draft.picks if name.endswith(_EMPTYING)}
        draft.rebuild()
        fixed = {SCHEMA_REVISION}
        for _ in range(_CHANGES):
            recipe = draft.drawn[0]
            own, taken = _options(recipe), fixed | recipe.stretches.keys()
            free = (name for name in recipe.offered if name not in taken and not name.endswith(_EMPTYING))
            options = [
                (name, pick) for name in free for pick in range(1, recipe.offered[name]) if (name, pick) not in own
            ]
            gains = [sum(other[0] != one[0] and (one, other) not in self._met for other in own) for one in options]
            most = max(gains, default=0)
            if best := [one for one, gain in zip(options, gains) if gain == most]:
                name, pick = best[draft.choose(evenly(len(best)))]
                draft.picks[name] = pick
                fixed.add(name)
                draft.rebuild()
                self._meet(list(product([(name, pick)], own)))  # also those that cannot be had together
        return spelled_out(draft.drawn[0]), draft.drawn[1]
