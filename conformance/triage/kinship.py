"""Says which variants have one root cause.

Smallest cases that need the same traits are one fault, even with different symptoms. A case that needs more is a fault
of its own. An error message is one fault, with several triggers if need be, unless it only reports a bad shape or
index. Two named defects are two faults, and so is one defect that comes for two separate reasons.
"""

from collections.abc import Sequence
from dataclasses import replace

from backends.oracle.driver.evaluation import evaluate
from conformance.check.causes import STALE, UNSTABLE, Cause
from conformance.triage.cures import is_of_form
from conformance.triage.evidence import ENOUGH
from conformance.triage.fault import Variant
from generators.traits import ABSENT, Trigger, matches

_MISSING = (ABSENT, "empty name", "left off")
# A diagnosis that fits more cases than this is not taken for a coincidence.
_MOST_COINCIDENCES = 2


def have_one_cause(first: Variant, second: Variant) -> bool:
    if first.symptom.cause.by != second.symptom.cause.by:
        return False
    if first.symptom is not second.symptom:
        return _is_garbage_of(first, second) or _is_garbage_of(second, first) or _is_another_symptom_of(first, second)
    if first.symptom.cause.names_a_defect:
        # Two faults can ignore one input. Each then has a cure after which the input is heeded, and the other lacks it.
        one, other = ({cure.name for cure in each.cures_of_form if not cure.is_idle} for each in (first, second))
        return one <= other or other <= one or _form(first).keys() == _form(second).keys()
    if first.symptom.names_its_fault:
        return True
    if first.symptom.cause.kind == "error" and _complain_alike(_form(first), _form(second)):
        return True
    if first.symptom.cause.kind == "crash" and not (first.exact and second.exact):
        # Whether damaged memory ends in a crash hangs on much that is no part of the fault.
        shared = first.needs.items() & second.needs.items()
        if any(value == "present" for _, value in shared):
            return True
    return _fail_alike(first, second) or _fail_alike(second, first)


def _is_coincidence(diagnosed: Variant, other: Variant) -> bool:
    """Whether `diagnosed` is just a tiny case among the many of the `other` fault, which fits a diagnosis by chance."""
    if not diagnosed.symptom.cause.names_a_defect or diagnosed.symptom.count > _MOST_COINCIDENCES:
        return False
    if other.symptom.cause.kind != "wrong_values" or not other.exact or not other.needs:
        return False
    inside = sum(matches(other.trigger, seen.traits) for seen in other.symptom.failures)
    return inside >= ENOUGH and _meets_needs_of(diagnosed, other)


def families(variants: Sequence[Variant]) -> list[list[Variant]]:
    """The variants by root cause, in the order in which they were found. A family has at most one named defect."""
    hosts = {one: other for one in variants for other in reversed(variants) if _is_coincidence(one, other)}
    found: list[list[Variant]] = []
    for variant in (one for one in variants if one not in hosts):
        joined = [variant]
        for family in list(found):
            defects = {one.symptom for one in (*family, *joined) if one.symptom.cause.names_a_defect}
            if len(defects) < 2 and any(have_one_cause(one, variant) for one in family):
                found.remove(family)
                joined += family
        found.append(sorted(joined, key=variants.index))
    for diagnosed, host in hosts.items():
        family = next(family for family in found if host in family)
        family.append(replace(host, symptom=diagnosed.symptom, cases=diagnosed.cases))
    found.sort(key=lambda family: variants.index(family[0]))
    return [family for family in found if any(one.cases for one in family)]


def _meets_needs_of(variant: Variant, other: Variant) -> bool:
    return matches(other.needs, variant.classified.traits)


def _cure_names(variant: Variant) -> set[str]:
    return {cure.name for cure in variant.cures_of_form}


def _form(variant: Variant) -> Trigger:
    """The variant's trigger without its conditions on sizes and values."""
    return {key: value for key, value in variant.trigger.items() if is_of_form(key)}


def _aspects(trigger: Trigger) -> set[str]:
    """What the conditions are about, whichever input they name, such as `dtype` or `rank`."""
    aspects = {key.rpartition(".")[2] for key in trigger}
    return {"size" if aspect.startswith(("dim", "last axis")) else aspect for aspect in aspects}


def _complain_alike(first: Trigger, second: Trigger) -> bool:
    """Whether two triggers of one error message belong to one fault.

    They do if they are about the same traits, say the same of different inputs, or both need only omissions.
    """
    needs_only_omissions = all(value in _MISSING for value in (*first.values(), *second.values()))
    narrower, wider = sorted((_aspects(first), _aspects(second)), key=len)
    return needs_only_omissions or (bool(narrower) and narrower <= wider)


def _fail_alike(wide: Variant, narrow: Variant) -> bool:
    """Whether two variants are one fault, given that they share a symptom which does not identify its fault."""
    if not wide.needs and not narrow.needs:
        are_apart = wide.exact and narrow.exact and _aspects(wide.trigger).isdisjoint(_aspects(narrow.trigger))
        return not (are_apart and wide.trigger and narrow.trigger)
    if not wide.needs:  # a fault of sizes or values, to which some feature may only lead
        return not narrow.exact or (wide.exact and matches(wide.trigger, narrow.classified.traits))
    if wide.needs.keys() == narrow.needs.keys():
        return True
    if wide.exact:
        return matches(_form(wide), narrow.classified.traits)
    return _meets_needs_of(narrow, wide) and _meets_needs_of(wide, narrow)


def _is_garbage_of(unstable: Variant, other: Variant) -> bool:
    """Whether `other` is the `unstable` fault again: memory that was never written can hold the same values twice."""
    if unstable.symptom.cause.diagnosis not in (UNSTABLE, STALE) or not unstable.needs:
        return False
    is_like_garbage = other.symptom.cause.kind == "wrong_values" or other.symptom.cause.diagnosis in (UNSTABLE, STALE)
    return is_like_garbage and _meets_needs_of(other, unstable)


def _follows_from(ignoring: Cause, variant: Variant) -> bool:
    """Whether an ignored input or attribute explains the variant's symptom.

    It explains wrong values, and any other symptom where the shapes do not fit without that part.
    """
    if variant.symptom.cause.kind == "wrong_values":
        return True
    assert ignoring.diagnosis
    result = variant.classified.result
    try:
        outputs = evaluate(result.case, frozenset([ignoring.diagnosis])).outputs
    except Exception:  # without that part the case makes no sense
        return True
    return [one.value.shape for one in outputs] != [one.value.shape for one in result.expected[-1].outputs]


def _is_another_symptom_of(first: Variant, second: Variant) -> bool:
    """Whether two variants with different symptoms are one fault.

    For example, an ignored `transB` gives wrong values for square matrices, and an error for others.
    """
    cause = first.symptom.cause
    if cause.names_a_defect and second.symptom.cause.names_a_defect:
        return False
    if not first.needs or not second.needs:
        is_alike = first.trigger == second.trigger or (_form(first) and _form(first) == _form(second))
        return first.exact and bool(first.trigger) and bool(is_alike)
    # Empty tensors have faults of their own, which any feature may only lead to.
    if first.classified.traits["empty"] != second.classified.traits["empty"]:
        return False
    if all(cure.name in first.recipe.degrees for cure in first.cures_of_form):  # unrelated faults can need one type
        return _form(first) == _form(second) and not (cause.names_a_defect and not first.exact)
    # Still one fault if each error's message only quotes another value of the same choice.
    if not _meets_needs_of(second, first):
        are_errors = cause.kind == second.symptom.cause.kind == "error"
        return are_errors and _cure_names(first) == _cure_names(second) and first.needs.keys() == second.needs.keys()
    if cause.ignores_a_part and _follows_from(cause, second):
        return True
    # A variant that needs all that the other needs, and more, is a fault of its own.
    needs_no_more = _meets_needs_of(first, second) or _cure_names(second) <= _cure_names(first)
    further = {key: value for key, value in _form(second).items() if key not in second.needs}
    return needs_no_more and (matches(further, first.classified.traits) or len(second.cases) < ENOUGH)
