"""Finds the few traits that tell a fault's cases from the others."""

import math
from collections.abc import Iterable, Sequence

from generators.traits import ABSENT, Traits, Trigger, holds, matches

_MOST_CONDITIONS = 6
_CHANCE = 0.002  # small, since a hundred conditions are tried


def learn_trigger(
    keys: Iterable[str], smallest: Traits, certain: Sequence[Traits], likely: Sequence[Traits], clean: Sequence[Traits]
) -> tuple[Trigger, bool]:
    """The trigger, out of the traits with these `keys`, and whether it is exact: hardly a clean case matches it.

    It matches `smallest` and all `certain` cases of the fault. `likely` cases have its symptom, but may have
    another fault. Conditions are added by FOIL's information gain, so that each pays for the failures it drops.
    """
    conditions = []
    for key, value in ((key, smallest.get(key, ABSENT)) for key in keys):
        others = dict.fromkeys(traits.get(key, ABSENT) for traits in clean)
        # "N is not 32" is true of nearly all cases, and would only serve to explain one lucky pass away.
        telling = [other for other in others if other != value and (not other.isdecimal() or int(other) < 2)]
        conditions += [(key, value), *((key, f"not {other}") for other in telling)]
    conditions = [(key, value) for key, value in conditions if all(holds(key, value, traits) for traits in certain)]

    trigger: Trigger = {}
    least_evidence = 2 + len(likely or certain) // 20  # the clean cases that a condition must rule out
    failing, passing = [smallest, *certain, *likely], list(clean)
    while passing and len(trigger) < _MOST_CONDITIONS:
        before = math.log(len(failing) / (len(failing) + len(passing)))
        best_gain, best = 0.0, None
        for key, value in conditions:
            if key not in trigger:
                kept, left = (sum(holds(key, value, traits) for traits in group) for group in (failing, passing))
                gain = kept * (math.log(kept / (kept + left)) - before)
                if gain > best_gain + 1e-9 and len(passing) - left >= least_evidence:
                    best_gain, best = gain, (key, value)
        if best is None:
            break
        trigger[best[0]] = best[1]
        failing, passing = ([traits for traits in group if holds(*best, traits)] for group in (failing, passing))

    exact = len(passing) < least_evidence
    for key in reversed(list(trigger)):
        rest = {other: value for other, value in trigger.items() if other != key}
        left, without = (sum(matches(one, traits) for traits in clean) for one in (trigger, rest))
        # Later conditions may have made it needless. And where the true trigger is no trait, the failures
        # share some conditions by chance.
        if left == without or (not exact and (left / without) ** len(likely or certain or failing) > _CHANCE):
            trigger = rest
    return trigger, exact
