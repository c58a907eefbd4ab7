"""Hypothesis shrinks a failing case, as a tuple of its picks. Each keeps its name, whatever the others become."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from generators.case import Case
from generators.choices import Recipe
from generators.engine import UPPER_ENDS, UnfitHypothesis
from generators.recipes import build, complexity

# Nothing is left to the active profile, which CI=true would switch.
QUIET = hypothesis.settings(
    hypothesis.settings.get_profile("default"),
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
    report_multiple_bugs=False,
)
# It starts with each pick at its upper end, which is the failing case itself.
_SHRINKING = hypothesis.settings(
    QUIET, backend=UPPER_ENDS, max_examples=2, phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink]
)


class _StillFails(Exception):
    pass


def shrink(recipe: Recipe, still_fails: Callable[[Recipe, Case], bool], budget: int = 150) -> Recipe:
    """The simplest recipe that Hypothesis reaches from a failing one, in at most `budget` calls of `still_fails`."""
    verdicts = {tuple(recipe.picks.items()): True}
    smallest, has_started = recipe, False

    @hypothesis.seed(0)
    @_SHRINKING
    @hypothesis.given(st.tuples(*(st.integers(0, pick) for pick in recipe.picks.values())))
    def attempt(picks: tuple[int, ...]) -> None:
        nonlocal smallest, has_started
        candidate, case = build(replace(recipe, picks=dict(zip(recipe.picks, picks))))
        key = tuple(candidate.picks.items())
        if key not in verdicts:
            verdicts[key] = len(verdicts) <= budget and still_fails(candidate, case)
        has_started |= verdicts[key] or picks == tuple(recipe.picks.values())
        if verdicts[key]:
            smallest = min(smallest, candidate, key=complexity)
            raise _StillFails

    with suppress(_StillFails, Flaky):
        attempt()
    if not has_started:
        raise UnfitHypothesis("it does not start from the failing case that it is to shrink")
    return smallest
