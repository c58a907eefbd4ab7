"""Finds a case that shows one fault alone.

A kernel that both truncates and wraps shows both in most cases. Such a case is a poor bug report for either, since
it still fails once that fault is mended.
"""

from collections.abc import Callable

from conformance.check.causes import Cause
from conformance.triage.classify import Classified, Classifier, reseeded
from generators.case import Case
from generators.choices import Recipe
from generators.recipes import build
from generators.shrinking import shrink

_SMALLER_CASES, _OTHER_VALUES = 20, 12  # runs of the backend


def shows_it_alone(found: Classified, is_its_cause: Callable[[Cause], bool]) -> bool:
    return bool(found.result.causes) and all(map(is_its_cause, found.result.causes))


def case_with_it_alone(
    classifier: Classifier, recipe: Recipe, is_its_cause: Callable[[Cause], bool]
) -> Classified | None:
    """Minimises the recipe's case, since few elements meet few faults, and then tries it on other values."""
    tried: list[Classified] = []

    def is_found() -> bool:
        return bool(tried) and shows_it_alone(tried[-1], is_its_cause)

    def still_shows(_: Recipe, case: Case) -> bool:
        if is_found():
            return False
        tried.append(classifier.classify([case]))
        return any(map(is_its_cause, tried[-1].result.causes))

    smallest = shrink(recipe, still_shows, _SMALLER_CASES) if recipe.picks else recipe
    for other in reseeded(smallest, _OTHER_VALUES):
        still_shows(*build(other))
    return tried[-1] if is_found() else None
