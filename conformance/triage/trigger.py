"""Finds a fault's trigger: the few conditions on traits that tell its cases from the clean ones without the fault."""

import math
from collections.abc import Iterable, Sequence

from conformance.triage.fault import Cure
from generators.traits import ABSENT, Traits, Trigger, holds, matches

_MOST_CONDITIONS = 6
_NEAR_TIE = 1.0  # about the gain from one lucky pass; within it, the more telling trait wins
# A condition is dropped if chance explains it more often than this; small, since a hundred conditions are tried.
_CHANCE = 0.002


def _conditions(
    keys: Iterable[str], smallest: Traits, certain: Sequence[Traits], clean: Sequence[Traits]
) -> list[tuple[str, str]]:
    """The candidate conditions on these `keys`: those that the smallest case and all `certain` ones meet."""
    conditions = []
    for key, value in ((key, smallest.get(key, ABSENT)) for key in keys):
        others = dict.fromkeys(traits.get(key, ABSENT) for traits in clean)
        # "N is not 32" is true of nearly all cases, and would only serve to explain one lucky pass away.
        telling = [other for other in others if other != value and (not other.isdecimal() or int(other) < 2)]
        conditions += [(key, value), *((key, f"not {other}") for other in telling)]
    return [(key, value) for key, value in conditions if all(holds(key, value, traits) for traits in certain)]


def _gain(key: str, value: str, failing: Sequence[Traits], passing: Sequence[Traits]) -> float:
    """A condition's information gain, as in the rule learner FOIL. Each failure that the condition drops lowers it."""
    kept, left = (sum(holds(key, value, traits) for traits in group) for group in (failing, passing))
    return kept * (math.log(kept / (kept + left)) - math.log(len(failing) / (len(failing) + len(passing))))


def proved_conditions(
    cures: Sequence[Cure],
    smallest: Traits,
    certain: Sequence[Traits],
    likely: Sequence[Traits],
    clean: Sequence[Traits],
) -> Trigger:
    """The conditions that the cures prove, such that each cure breaks one.

    A cure changes several traits at once, and the other cases tell which of them counts.
    """
    trigger: Trigger = {}
    keys = dict.fromkeys([*smallest, *sorted(key for cure in cures for key in cure.traits)])
    failing, passing = [smallest, *certain, *likely], [*(cure.cured for cure in cures), *clean]
    conditions = _conditions(
        [key for key in keys if any(key in one.traits for one in cures)], smallest, certain, passing
    )
    while True:
        left = [cure for cure in cures if matches(trigger, cure.cured)]
        useful = [
            (key, value)
            for key, value in conditions
            if key not in trigger and any(key in cure.traits and not holds(key, value, cure.cured) for cure in left)
        ]
        if not useful:
            return trigger
        gains = [_gain(key, value, failing, passing) for key, value in useful]
        key, value = next(condition for condition, gain in zip(useful, gains) if gain >= max(gains) - _NEAR_TIE)
        trigger[key] = value
        failing, passing = ([traits for traits in group if holds(key, value, traits)] for group in (failing, passing))


def learn_trigger(
    keys: Iterable[str],
    smallest: Traits,
    certain: Sequence[Traits],
    likely: Sequence[Traits],
    clean: Sequence[Traits],
    proved: Trigger | None = None,
) -> tuple[Trigger, bool]:
    """The trigger, out of the traits with these `keys`, and whether it is exact: hardly a clean case matches it.

    It matches `smallest` and all `certain` cases of the fault. `likely` cases have its symptom, but may have
    another fault. The `proved` conditions stay, and others are added while they rule out enough clean cases.
    """
    conditions, trigger = _conditions(keys, smallest, certain, clean), dict(proved or {})
    likely = [traits for traits in likely if matches(trigger, traits)]
    least_evidence = 2 + len(likely or certain) // 20  # the clean cases that a condition must rule out
    failing, passing = [smallest, *certain, *likely], [traits for traits in clean if matches(trigger, traits)]
    while passing and len(trigger) < _MOST_CONDITIONS:
        best_gain, best = 0.0, None
        for key, value in conditions:
            if key not in trigger and sum(not holds(key, value, traits) for traits in passing) >= least_evidence:
                gain = _gain(key, value, failing, passing)
                if gain > best_gain + 1e-9:
                    best_gain, best = gain, (key, value)
        if best is None:
            break
        trigger[best[0]] = best[1]
        failing, passing = ([traits for traits in group if holds(*best, traits)] for group in (failing, passing))

    exact = len(passing) < least_evidence
    for key in reversed([key for key in trigger if key not in (proved or {})]):
        rest = {other: value for other, value in trigger.items() if other != key}
        left, without = (sum(matches(one, traits) for traits in clean) for one in (trigger, rest))
        # Later conditions may have made this one needless. And where the true trigger is no trait, the failures
        # share some conditions by chance.
        is_needless = left == without
        failures = len(likely or certain or failing)
        may_be_chance = not is_needless and not exact and (left / without) ** failures > _CHANCE
        if is_needless or may_be_chance:
            trigger = rest
    return trigger, exact
