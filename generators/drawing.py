"""From a seed or a recipe to a case."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from generators.builder import SCHEMA_REVISION, NodeBuilder
from generators.case import Case
from generators.choices import Picker, Recipe
from generators.errors import InputError
from generators.ops import GENERATORS
from generators.real import fill as fill_real
from generators.real import forms_of
from generators.real_builder import RealBuilder
from generators.schema import schemas

# Some cases are nearly ordinary, or one refusal would hide all behind it; some combine much, for faults that need that.
_FEATURE_RATES = 0.3, 0.3, 1.0, 1.0, 1.0, 2.5
# The first cases of a seed have shown what single features do, so a long run spends the rest on combinations.
_FIRST_CASES, _LATER_FEATURE_RATES = 200, (0.3, 1.0, 1.0, 2.5, 2.5, 2.5)
# Chance seldom brings a given long axis, or two rare options together. So after the cases of a default run, every
# other one is aimed at these.
_FIRST_AIMED = 50
_MOST_STRETCHED_BYTES = 500_000
_SEEDS = 2**30
REAL, ARCHITECTURE = "real", "architecture"  # the prefix of a real case's name, and its first choice


def _build(
    op: str, picker: Picker, seed: int, feature_rate: float = 1.0, input_set: int = 0, real: bool = False
) -> tuple[Recipe, Case]:
    if real:
        fill_real(real_node := RealBuilder(schemas()[op], picker, seed, input_set=input_set))
        node: NodeBuilder = real_node
    else:
        GENERATORS[op].fill(node := NodeBuilder(schemas()[op], picker, seed, feature_rate, input_set))
    case = node.finish()
    return node.recipe(op), case


def build(recipe: Recipe, input_set: int = 0) -> tuple[Recipe, Case]:
    """The case of a recipe, and the recipe without the picks that played no part."""

    def picker(name: str, edges: Sequence[float]) -> int:
        return min(recipe.picks[name], len(edges) - 1) if name in recipe.picks else 0

    return _build(recipe.op, picker, recipe.seed, input_set=input_set, real=recipe.real)


def input_sets(recipe: Recipe, case: Case) -> list[Case]:
    """The case, and if its model takes them, other inputs: of other sizes too, where its shapes are symbolic."""
    if recipe.real:
        return [case, *(build(recipe, input_set=step)[1] for step in range(1, recipe.steps))]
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


def _crowded(op: str, uniform: Callable[[], float]) -> tuple[Recipe, Case]:
    """Each optional part of the newest schema is at least as likely as not."""

    def picker(name: str, edges: Sequence[float]) -> int:
        return 0 if name == SCHEMA_REVISION else bisect(edges, edges[-1] * uniform())

    node = NodeBuilder(schemas()[op], picker, int(uniform() * _SEEDS), max(_FEATURE_RATES), crowded=True)
    GENERATORS[op].fill(node)
    case = node.finish()
    return node.recipe(op), case


def _stretched(op: str, uniform: Callable[[], float], turn: int) -> tuple[Recipe, Case]:
    """The sizes take turns at passing a tile with a tail. The others make room, as far as they must."""
    seed, rate = int(uniform() * _SEEDS), _FEATURE_RATES[int(uniform() * len(_FEATURE_RATES))]
    numbers: defaultdict[str, float] = defaultdict(uniform)
    drawn = _build(op, lambda name, edges: bisect(edges, edges[-1] * numbers[name]), seed, rate)
    sizes = drawn[0].stretches
    if not (names := [name for name, stretches in sizes.items() if stretches]):
        return drawn
    long = names[turn % len(names)]

    def picker(room: float, name: str, edges: Sequence[float]) -> int:
        if name == long:
            return len(edges) - 1 - (numbers[name] < 0.5)
        return bisect(edges, edges[-1] * numbers[name] * (room if name in sizes else 1))

    for room in (0.6, 0.3, 0.0):
        recipe, case = _build(op, partial(picker, room), seed, rate)
        is_long = recipe.picks.get(long, 0) >= recipe.offered.get(long, 1)
        if is_long and sum(given.value.nbytes for given in case.inputs if given) <= _MOST_STRETCHED_BYTES:
            return recipe, case
    return drawn


def draw_cases(op: str, seed: int, count: int, start: int = 0) -> Iterator[tuple[Recipe, Case]]:
    """Cases `start` to `start + count - 1` of this op and seed."""
    for number in range(start, start + count):
        # Of Random's methods, only random() is promised to give the same sequence in every Python.
        uniform = Random(f"{seed} {op} {number}").random
        if number < _FIRST_AIMED or number % 2 == 0:
            recipe, case = draw_case(op, uniform, _FEATURE_RATES if number < _FIRST_CASES else _LATER_FEATURE_RATES)
        elif number % 4 == 1:
            recipe, case = _stretched(op, uniform, number // 4)
        else:
            recipe, case = _crowded(op, uniform)
        yield replace(recipe, name=str(number)), case


def draw_real(op: str, seed: int, number: int) -> tuple[Recipe, Case]:
    """The architectures take turns, from one that the seed picks."""
    uniform, count = Random(f"{seed} {op} real {number}").random, len(forms_of(op))
    order = sorted(range(count), key=lambda n: Random(f"{seed} {op} architecture {n}").random())

    def picker(name: str, edges: Sequence[float]) -> int:
        return order[number % count] if name == ARCHITECTURE else bisect(edges, edges[-1] * uniform())

    recipe, case = _build(op, picker, int(uniform() * _SEEDS), real=True)
    return replace(recipe, name=f"{REAL}{number}"), case


def draw_named(op: str, seed: int, name: str) -> tuple[Recipe, Case]:
    """`name` is the N of OP:SEED:N, such as `17` or `real2`."""
    if not name.startswith(REAL):
        return next(draw_cases(op, seed, 1, start=int(name)))
    if not forms_of(op):
        raise InputError(f"no published architecture in the suite has {op}")
    return draw_real(op, seed, int(name.removeprefix(REAL)))


def draw_profile(profile: str, op: str, seed: int, count: int) -> Iterator[tuple[Recipe, Case]]:
    """In `mixed`, real cases take the places of small ones: one in 16 of the first cases, and then one in 100."""
    has_real, reals = bool(forms_of(op)) and profile != "small", 0
    for number in range(count):
        period = 16 if number < _FIRST_CASES else 100
        if has_real and (profile == REAL or number % period == period - 1):
            yield draw_real(op, seed, reals)
            reals += 1
        else:
            yield from draw_cases(op, seed, 1, start=number)


def complexity(recipe: Recipe) -> tuple[bool, int, int]:
    return recipe.real, len(recipe.picks), sum(recipe.picks.values())
