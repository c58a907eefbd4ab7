"""From a seed or a recipe to a case."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import Picker, Recipe
from generators.ops import GENERATORS
from generators.schema import schemas

# Some cases are nearly ordinary, or one refusal would hide all behind it; some combine much, for faults that need that.
_FEATURE_RATES = 0.3, 0.3, 1.0, 1.0, 1.0, 2.5
# The first cases of a seed have shown what single features do, so a long run spends the rest on combinations.
_FIRST_CASES, _LATER_FEATURE_RATES = 200, (0.3, 1.0, 1.0, 2.5, 2.5, 2.5)
_SEEDS = 2**30


def _build(op: str, picker: Picker, seed: int, feature_rate: float = 1.0, input_set: int = 0) -> tuple[Recipe, Case]:
    node = NodeBuilder(schemas()[op], picker, seed, feature_rate, input_set)
    GENERATORS[op].fill(node)
    case = node.finish()
    return node.recipe(op), case


def build(recipe: Recipe, input_set: int = 0) -> tuple[Recipe, Case]:
    """The case of a recipe, and the recipe without the picks that played no part."""

    def picker(name: str, edges: Sequence[float]) -> int:
        return min(recipe.picks[name], len(edges) - 1) if name in recipe.picks else 0

    return _build(recipe.op, picker, recipe.seed, input_set=input_set)


def input_sets(recipe: Recipe, case: Case) -> list[Case]:
    """The case, and if its model takes them, other inputs: of other sizes too, where its shapes are symbolic."""
    variants = [recipe]
    if recipe.lengths and any(given and given.symbolic_axes and not given.constant for given in case.inputs):
        resized = {name: (recipe.picks.get(name, 0) + 1) % recipe.offered[name] for name in recipe.lengths}
        variants.insert(0, Recipe(recipe.op, recipe.seed, {**recipe.picks, **resized}))
    for variant in variants:
        _, other = build(variant, input_set=1)
        if other.has_model_of(case):
            return [case, other]
    return [case]


def draw_case(op: str, uniform: Callable[[], float], rates: Sequence[float] = _FEATURE_RATES) -> tuple[Recipe, Case]:
    """Each choice takes one number in [0, 1), where 0 gives its simplest option."""
    seed, rate = int(uniform() * _SEEDS), rates[int(uniform() * len(rates))]
    return _build(op, lambda _, edges: bisect(edges, edges[-1] * uniform()), seed, rate)


def draw_cases(op: str, seed: int, count: int, start: int = 0) -> Iterator[tuple[Recipe, Case]]:
    """Cases `start` to `start + count - 1` of this op and seed."""
    for number in range(start, start + count):
        # Of Random's methods, only random() is promised to give the same sequence in every Python.
        uniform = Random(f"{seed} {op} {number}").random
        recipe, case = draw_case(op, uniform, _FEATURE_RATES if number < _FIRST_CASES else _LATER_FEATURE_RATES)
        yield replace(recipe, name=str(number)), case


def complexity(recipe: Recipe) -> tuple[int, int]:
    return len(recipe.picks), sum(recipe.picks.values())
