"""Cases as Hypothesis strategies. Each named choice of a generator is one of Hypothesis's own, with its weights."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from random import Random
from typing import Any, NoReturn, TypeVar

from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.internal.conjecture.providers import PrimitiveProvider
from hypothesis.strategies import SearchStrategy

from generators.conditions import Conditions, unmet
from generators.draft import CROWDED, Aim, Choose, Draft, by_chance, evenly
from generators.real import forms_of
from generators.recipes import Drawn
from generators.steering import steering
from generators.traits import traits

Value = TypeVar("Value")

_WEIGHED = 1 - 1e-9  # Hypothesis wants a rest, which it spreads evenly
_STRETCHES = 8  # more than an op has sizes to stretch


@lru_cache(maxsize=4096)
def _weights(edges: tuple[float, ...]) -> dict[int, float] | None:
    weights = enumerate(high - low for low, high in pairwise((0, *edges)))
    return {option: weight / edges[-1] * _WEIGHED for option, weight in weights if weight} or None


@lru_cache(maxsize=4096)
def _flattened(edges: tuple[float, ...], power: float) -> tuple[float, ...]:
    return tuple(accumulate((high - low) ** power for low, high in pairwise((0, *edges))))


def _choose(data: ConjectureData, edges: Sequence[float]) -> int:
    return data.draw_integer(0, len(edges) - 1, weights=None if isinstance(edges, range) else _weights(tuple(edges)))


class Choosing(SearchStrategy[Value]):
    """What a function makes of its choices. Unlike `integers`, each can have weights."""

    def __init__(self, make: Callable[[Choose], Value]) -> None:
        super().__init__()
        self._make = make

    def do_draw(self, data: ConjectureData) -> Value:
        return self._make(partial(_choose, data))


def in_subset(draft: Draft, conditions: Conditions) -> Drawn | None:
    """Real cases cost too much to experiment on, so they are only filtered."""
    if conditions and draft.drawn[0].real:
        return None if unmet(conditions, traits(draft.drawn[1])) else draft.drawn
    return steering(draft.op, conditions).steer(draft) if conditions else draft.drawn


def aimed(op: str, aim: Aim, conditions: Conditions = ()) -> SearchStrategy[Drawn | None]:
    """None where a case could not be brought into the subset."""
    return Choosing(lambda choose: in_subset(Draft(op, choose, aim), conditions))


def cases(
    op: str, conditions: Conditions = (), profile: str = "small", power: float = 1.0
) -> SearchStrategy[Drawn | None]:
    """With the aim among the choices. None of its options moves the later ones, so it shrinks away by itself.

    Each option's weight is raised to the `power`, so one below 1 makes rare options less rare.
    """

    def make(plain: Choose) -> Drawn | None:
        def choose(edges: Sequence[float]) -> int:
            return plain(edges if power == 1 or isinstance(edges, range) else _flattened(tuple(edges), power))

        if profile == "real" or (profile == "mixed" and forms_of(op) and choose((15, 16))):
            return in_subset(Draft(op, choose, Aim(real=True)), conditions)
        draft = Draft(op, choose, CROWDED if choose((3, 4)) else Aim())
        if choose((7, 8)):
            draft.stretch(choose(evenly(_STRETCHES)))
        return in_subset(draft, conditions)

    return Choosing(make)


class IntegersOnly(PrimitiveProvider):
    def _not_drawn(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("every choice of a case is an integer")

    draw_boolean = draw_float = draw_string = draw_bytes = _not_drawn


class _Seeded(IntegersOnly):
    """Keeps to the weights. Hypothesis's own provider also mixes in constants from whichever modules are imported."""

    def __init__(self, data: ConjectureData, /, seed: str) -> None:
        super().__init__(data)
        self._choose = by_chance(Random(seed))

    def draw_integer(self, min_value: Any = None, max_value: Any = None, *, weights: Any = None, **_: Any) -> int:
        if weights is None:
            return self._choose(evenly(max_value + 1))
        return int(list(weights)[self._choose(list(accumulate(weights.values())))])


def seeded_example(strategy: SearchStrategy[Value], seed: str) -> Value:
    """One test case of Hypothesis's engine, which depends on nothing but the seed."""
    return ConjectureData(random=None, provider=_Seeded, provider_kw={"seed": seed}).draw(strategy)
