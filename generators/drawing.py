"""Hypothesis draws and shrinks the choices of a case.

Its own source of randomness mixes in constants from whichever modules are imported, starts with tiny examples
and repeats earlier ones. A provider of ours takes its place, so that case N of a seed is always the same.
"""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from random import Random
from typing import Any, ClassVar, NoReturn

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from generators.case import Case
from generators.choices import Picker, Recipe
from generators.node import Node
from generators.ops import GENERATORS
from generators.schema import schemas

_TICKETS = 2**30
_TICKET = st.integers(0, _TICKETS - 1)
# Some cases are nearly ordinary, or one refusal would hide all behind it; some combine much, for faults that need that.
_BOLDNESS = st.sampled_from([0.3, 0.3, 1.0, 1.0, 1.0, 2.5])


class _Provider(PrimitiveProvider):
    integer_between: ClassVar[Callable[[int, int], int]]

    def draw_integer(self, min_value: Any = None, max_value: Any = None, **_: Any) -> int:
        return _Provider.integer_between(min_value, max_value)

    def _not_drawn(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("every choice of a case is an integer")

    draw_boolean = draw_float = draw_string = draw_bytes = _not_drawn


AVAILABLE_PROVIDERS["opconform"] = _Provider

# Nothing is left to the active profile, which CI=true would switch.
_SETTINGS = hypothesis.settings(
    hypothesis.settings.get_profile("default"),
    backend="opconform",
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
    report_multiple_bugs=False,
)


@contextmanager
def _providing(integer_between: Callable[[int, int], int]) -> Iterator[None]:
    outer = getattr(_Provider, "integer_between", integer_between)
    _Provider.integer_between = integer_between
    try:
        yield
    finally:
        _Provider.integer_between = outer


def _build(op: str, picker: Picker, seed: int, boldness: float = 1.0, input_set: int = 0) -> tuple[Recipe, Case]:
    node = Node(schemas()[op], picker, seed, boldness, input_set)
    GENERATORS[op].fill(node)
    case = node.finish()
    return node.recipe(op), case


def build(recipe: Recipe, input_set: int = 0) -> tuple[Recipe, Case]:
    """The case of a recipe, and the recipe without the picks that played no part."""

    def picker(name: str, weights: Sequence[float]) -> int:
        return min(recipe.picks.get(name, 0), len(weights) - 1)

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


@st.composite
def cases(draw: st.DrawFn, op: str) -> tuple[Recipe, Case]:
    def picker(_: str, weights: Sequence[float]) -> int:
        edges = list(accumulate(weights))
        return bisect(edges, edges[-1] * draw(_TICKET) / _TICKETS)

    return _build(op, picker, draw(_TICKET), draw(_BOLDNESS))


def draw_cases(op: str, seed: int, count: int, start: int = 0) -> Iterator[tuple[Recipe, Case]]:
    """Cases `start` to `start + count - 1` of this op and seed."""
    batch_size = 100  # keeps memory flat, and spreads the cost of starting Hypothesis
    for first in range(start, start + count, batch_size):
        yield from _draw_batch(op, seed, range(first, min(first + batch_size, start + count)))


def _draw_batch(op: str, seed: int, numbers: range) -> list[tuple[Recipe, Case]]:
    drawn: list[tuple[Recipe, Case]] = []
    random: Random | None = None

    def integer_between(low: int, high: int) -> int:
        nonlocal random
        random = random or Random(f"{seed} {op} {numbers.start + len(drawn)}")
        # Of Random's methods, only random() is promised to give the same sequence in every Python.
        return low + int(random.random() * (high - low + 1))

    @hypothesis.settings(_SETTINGS, max_examples=len(numbers) + 1, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases(op))
    def collect(example: tuple[Recipe, Case]) -> None:
        nonlocal random
        if random:  # Hypothesis opens with an example of its own, the same for every seed
            drawn.append(example)
        random = None

    with _providing(integer_between):
        collect()
    return drawn[: len(numbers)]


class _StillFails(Exception):
    pass


def shrink(recipe: Recipe, still_fails: Callable[[Recipe, Case], bool], budget: int = 150) -> Recipe:
    """The simplest recipe that Hypothesis reaches from a failing one, in at most `budget` calls of `still_fails`."""
    verdicts = {tuple(recipe.picks.items()): True}
    smallest = recipe

    @hypothesis.seed(0)
    @hypothesis.settings(_SETTINGS, max_examples=2, phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink])
    @hypothesis.given(st.tuples(*(st.integers(0, pick) for pick in recipe.picks.values())))
    def attempt(picks: tuple[int, ...]) -> None:
        nonlocal smallest
        candidate, case = build(Recipe(recipe.op, recipe.seed, dict(zip(recipe.picks, picks))))
        key = tuple(candidate.picks.items())
        if key not in verdicts:
            verdicts[key] = len(verdicts) <= budget and still_fails(candidate, case)
        if verdicts[key]:
            smallest = min(smallest, candidate, key=complexity)
            raise _StillFails

    # Each pick is drawn at its upper end, which is the failing case itself.
    with _providing(lambda low, high: high), suppress(_StillFails, Flaky):
        attempt()
    return smallest


def complexity(recipe: Recipe) -> tuple[int, int]:
    return len(recipe.picks), sum(recipe.picks.values())
