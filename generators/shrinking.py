"""Hypothesis shrinks a failing case, as a tuple of its picks. Each keeps its name, whatever the others become."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS

from generators.case import Case
from generators.choices import Recipe
from generators.recipes import build, complexity
from generators.strategies import IntegersOnly


class _UpperEnds(IntegersOnly):
    """Draws each pick at its upper end, which is the failing case itself."""

    def draw_integer(self, min_value: Any = None, max_value: Any = None, **_: Any) -> int:
        return int(max_value)


AVAILABLE_PROVIDERS["opconform"] = _UpperEnds

# Nothing is left to the active profile, which CI=true would switch.
QUIET = hypothesis.settings(
    hypothesis.settings.get_profile("default"),
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
    report_multiple_bugs=False,
)
_SHRINKING = hypothesis.settings(
    QUIET, backend="opconform", max_examples=2, phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink]
)


class _StillFails(Exception):
    pass


def shrink(recipe: Recipe, still_fails: Callable[[Recipe, Case], bool], budget: int = 150) -> Recipe:
    """The simplest recipe that Hypothesis reaches from a failing one, in at most `budget` calls of `still_fails`."""
    verdicts = {tuple(recipe.picks.items()): True}
    smallest = recipe

    @hypothesis.seed(0)
    @_SHRINKING
    @hypothesis.given(st.tuples(*(st.integers(0, pick) for pick in recipe.picks.values())))
    def attempt(picks: tuple[int, ...]) -> None:
        nonlocal smallest
        candidate, case = build(replace(recipe, picks=dict(zip(recipe.picks, picks))))
        key = tuple(candidate.picks.items())
        if key not in verdicts:
            verdicts[key] = len(verdicts) <= budget and still_fails(candidate, case)
        if verdicts[key]:
            smallest = min(smallest, candidate, key=complexity)
            raise _StillFails

    with suppress(_StillFails, Flaky):
        attempt()
    return smallest
