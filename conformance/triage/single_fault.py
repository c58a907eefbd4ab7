"""Finds a case that shows one fault alone.

A kernel that both truncates and wraps shows both in most cases. Such a case is a poor bug report for either, since
it still fails once that fault is mended. The oracle can imitate both defects, so it sifts many smaller cases and
other values, and the backend runs only the few on which the other defect should change nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from backends.oracle.core.context import Switch
from backends.oracle.core.expected import OracleError
from backends.oracle.driver.evaluation import evaluate
from conformance.check.causes import Cause
from conformance.check.compare import compare
from conformance.check.verdict import CheckResult
from generators.case import Case
from generators.choices import Recipe
from generators.recipes import build

_SEEDS = 60  # that the oracle tries for each of three versions of the case
_MOST_RUNS = 6  # of the backend


def shows_it_alone(result: CheckResult, is_its_cause: Callable[[Cause], bool]) -> bool:
    return bool(result.causes) and all(map(is_its_cause, result.causes))


def _only_these_show(case: Case, readings: frozenset[Switch], own: set[Switch], others: set[Switch]) -> bool:
    """Whether a runtime with all these defects is wrong on the case, and would be right without its `own`."""

    def is_wrong(defects: set[Switch]) -> bool:
        got = [output.rounded() for output in evaluate(case, readings | defects).outputs]
        return any(output.mismatch for output in compare(right, got))

    try:
        right = evaluate(case, readings).outputs
        if not is_wrong(own) or is_wrong(others):
            return False
        with_all = [output.rounded() for output in evaluate(case, readings | own | others).outputs]
        return not any(output.mismatch for output in compare(evaluate(case, readings | own).outputs, with_all))
    except OracleError:
        return False


def likely_alone(recipe: Recipe, result: CheckResult, is_its_cause: Callable[[Cause], bool]) -> Iterator[Recipe]:
    """Versions of the recipe, whose case gave the `result`, that should show the fault without the others."""
    if recipe.real or not result.comparison or not all(cause.names_a_defect for cause in result.causes):
        return iter(())
    own = {cause.diagnosis for cause in result.causes if cause.diagnosis and is_its_cause(cause)}
    others = {cause.diagnosis for cause in result.causes if cause.diagnosis} - own
    readings = result.comparison.switches
    at_its_smallest = {name: pick for name, pick in recipe.picks.items() if name not in recipe.stretches}
    versions = (
        build(replace(recipe, picks=picks, seed=recipe.seed + n))
        for picks in (at_its_smallest, {}, recipe.picks)
        for n in range(_SEEDS if others else 0)
    )
    return islice((one for one, case in versions if _only_these_show(case, readings, own, others)), _MOST_RUNS)
