"""Smaller versions of a case, for a backend that is too slow for the case itself.

`real0~7` is the case `real0` after seven cuts. Each cut lowers one size, so neighbours cost about alike.
"""

from dataclasses import replace

from generators.choices import Recipe
from generators.errors import InputError
from generators.recipes import Drawn, build

CUT = "~"  # in a case's name, before the number of cuts


def _picks_after_each_cut(recipe: Recipe) -> list[dict[str, int]]:
    """A cut halves the largest size of a real node. In a small case, it takes the next lower size that is drawn."""
    sizes = recipe.extents if recipe.real else recipe.stretches
    picks, after_each = dict(recipe.picks), []
    while lowerable := [name for name in sizes if picks.get(name)]:
        largest = max(lowerable, key=picks.__getitem__)
        picks[largest] = picks[largest] // 2 if recipe.real else picks[largest] - 1
        after_each.append(dict(picks))
    return after_each


def most_cuts(recipe: Recipe) -> int:
    return 0 if recipe.graph else len(_picks_after_each_cut(recipe))


def cut_down(recipe: Recipe, cuts: int) -> Drawn:
    if not 1 <= cuts <= most_cuts(recipe):
        raise InputError(f"case {recipe.name} of {recipe.op} can be cut {most_cuts(recipe)} times, not {cuts}")
    smaller, case = build(replace(recipe, picks=_picks_after_each_cut(recipe)[cuts - 1]))
    return replace(smaller, name=f"{recipe.name}{CUT}{cuts}"), case
