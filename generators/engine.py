"""All that we use of Hypothesis beyond its public interface, which has no weighted choice and cannot draw one example.

What the engine gives is checked, so a release that works in another way stops the run and cannot change its cases.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from random import Random
from typing import Any, NoReturn, TypeVar, cast

import hypothesis
from hypothesis.strategies import SearchStrategy

from generators.draft import Choose, by_chance, evenly
from generators.errors import InputError

Value = TypeVar("Value")

NEWEST_TRIED = "6.179.0"
_WEIGHED = 1 - 1e-9  # Hypothesis wants a rest, which it spreads evenly
# Older releases cache a choice's weights by its options alone, and so give it the weights of an earlier choice.
_CONFUSES_WEIGHTS = hypothesis.__version_info__ < (6, 172)
_NEVER = 1e-300  # a weight may not be 0


class UnfitHypothesis(InputError):
    def __init__(self, problem: object) -> None:
        super().__init__(
            f"opconform does not work with Hypothesis {hypothesis.__version__}: {problem}. "
            f"Install one that it was tried with: pip install hypothesis=={NEWEST_TRIED}"
        )


try:
    from hypothesis.internal.conjecture.data import ConjectureData
    from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider
except ImportError as error:
    raise UnfitHypothesis(error) from error


@lru_cache(maxsize=4096)
def _weights_between(edges: tuple[float, ...]) -> dict[int, float] | None:
    shares = enumerate(high - low for low, high in pairwise((0, *edges)))
    weights = {option: share / edges[-1] * _WEIGHED for option, share in shares if share}
    if weights and _CONFUSES_WEIGHTS:  # an option that is never drawn tells these weights from all others
        weights[len(edges) + abs(hash(edges))] = _NEVER
    return weights or None


def _weights(edges: Sequence[float]) -> dict[int, float] | None:
    return None if isinstance(edges, range) else _weights_between(tuple(edges))


def _choose(data: ConjectureData, edges: Sequence[float]) -> int:
    return data.draw_integer(0, len(edges) - 1, weights=_weights(edges))


class Choosing(SearchStrategy[Value]):
    """What a function makes of its choices. Unlike `integers`, each can have weights."""

    def __init__(self, make: Callable[[Choose], Value]) -> None:
        super().__init__()
        self.make = make

    def do_draw(self, data: ConjectureData) -> Value:
        return self.make(partial(_choose, data))


class _IntegersOnly(PrimitiveProvider):
    def _not_drawn(self, *_: Any, **__: Any) -> NoReturn:
        raise UnfitHypothesis("it asks for a choice that is not an integer")

    draw_boolean = draw_float = draw_string = draw_bytes = _not_drawn


class _UpperEnds(_IntegersOnly):
    def draw_integer(self, min_value: Any = None, max_value: Any = None, **_: Any) -> int:
        return int(max_value)


UPPER_ENDS = "opconform"  # the `backend` of Hypothesis's settings that draws each integer at its upper end
AVAILABLE_PROVIDERS[UPPER_ENDS] = f"{__name__}.{_UpperEnds.__name__}"


class _Seeded(_IntegersOnly):
    """Keeps to the weights. Hypothesis's own provider also mixes in constants from whichever modules are imported."""

    avoid_realization = True  # or the engine would pool each choice's constraints, which takes longer than the choice

    def __init__(self, data: ConjectureData, /, seed: str) -> None:
        super().__init__(data)
        self._chance = by_chance(Random(seed))
        self.unchecked: list[tuple[int, dict[int, float] | None, int]] = []  # the last option, the weights, the answer

    def draw_integer(self, min_value: Any = None, max_value: Any = None, *, weights: Any = None, **_: Any) -> int:
        if weights is None:
            option = self._chance(evenly(max_value + 1))
        else:
            option = list(weights)[self._chance(list(accumulate(weights.values())))]
        self.unchecked.append((max_value, weights, option))
        return option


def _drawn(strategy: Choosing[Value], seed: str) -> Value:
    data = ConjectureData(random=None, provider=_Seeded, provider_kw={"seed": seed})
    unchecked = cast(_Seeded, data.provider).unchecked

    def choose(edges: Sequence[float]) -> int:
        last, weights = len(edges) - 1, _weights(edges)
        # The engine need not record the choice, since a failing case is shrunk from its recipe.
        option = data.draw_integer(0, last, weights=weights, observe=False)
        if unchecked != [(last, weights, option)]:
            raise UnfitHypothesis("its engine changes the choices of a seed, which would then give other cases")
        unchecked.clear()
        return option

    return strategy.make(choose)


@lru_cache(maxsize=1)
def check_engine() -> None:
    """With choices that run no code of a generator, so that any error is the engine's."""
    choices = [evenly(1000), (1.0, 1.01), (0.01, 1.01)] * 10
    try:
        _drawn(Choosing(lambda choose: list(map(choose, choices))), "check")
    except UnfitHypothesis:
        raise
    except Exception as error:
        raise UnfitHypothesis(f"its engine has changed ({type(error).__name__}: {error})") from error


def seeded_example(strategy: Choosing[Value], seed: str) -> Value:
    """One test case of Hypothesis's engine, which depends on nothing but the seed."""
    check_engine()
    return _drawn(strategy, seed)
