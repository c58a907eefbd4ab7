"""Makes sure that each failure of a run lies within the symptoms and a trigger of some fault.

Only then do the known findings that `opconform draft` writes excuse that run.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from conformance.check.causes import Cause
from conformance.check.verdict import CheckResult
from conformance.known.entries import matching
from conformance.triage.classify import Classified, Classifier, classified
from conformance.triage.evidence import Evidence
from conformance.triage.fault import Fault, Symptom, wording
from conformance.triage.trigger import learn_trigger
from generators.choices import Recipe
from generators.traits import Traits, traits


def later_failure(classifier: Classifier, first: Classified) -> Classified | None:
    """The failure of a later input set of a model whose first set mismatched, if there is one.

    A run judges the later input sets only once the first is excused, as it will be after a draft.
    """
    execution = first.result.execution
    if first.result.verdict != "mismatch" or len(first.result.cases) > 1 or len(execution.cases) == 1:
        return None
    execution = copy.copy(execution)
    execution.request = None  # the original request must go on recording the first failure as a new one

    def excuse_the_first(result: CheckResult, first_failure: CheckResult) -> str:
        return "the first failure" if result is first_failure else ""

    result = replace(classifier.checker, excuse=excuse_the_first).result_of(execution)
    if len(result.cases) == 1:
        return None
    return classified(result, classifier.backend, lambda cause: matching(classifier.known, cause, traits(result.case)))


@dataclass
class _OfOneCause:
    cause: Cause
    recipe: Recipe  # of the first failure with this cause
    counts: Counter[int] = field(default_factory=Counter)  # failures, by the bit set of their traits


class Unexamined:
    """Failures that get no experiments, such as a symptom's after its first thousand. Each takes a few bytes."""

    def __init__(self) -> None:
        self._bits: dict[tuple[str, str], int] = {}
        self._by_wording: dict[tuple[str, ...], _OfOneCause] = {}

    def add(self, recipe: Recipe, cause: Cause, found: Traits, count: int) -> None:
        bits = sum(self._bits.setdefault(trait, 1 << len(self._bits)) for trait in found.items())
        self._by_wording.setdefault(wording(cause), _OfOneCause(cause, recipe)).counts[bits] += count

    def __iter__(self) -> Iterator[tuple[Recipe, Cause, Iterator[tuple[Traits, int]]]]:
        for one in self._by_wording.values():
            yield one.recipe, one.cause, ((self._traits(bits), count) for bits, count in one.counts.items())

    def _traits(self, bits: int) -> Traits:
        return dict(trait for trait, bit in self._bits.items() if bits & bit)


def add_trigger(fault: Fault, symptom: Symptom, strays: Sequence[Traits], evidence: Evidence) -> None:
    """Adds a trigger for the `strays`: failures that are put down to the fault, but lie outside its triggers."""
    clean = evidence.clean([symptom], strays[0])
    trigger, exact = learn_trigger(strays[0], strays[0], strays[1:], [], clean)
    fault.exact &= exact
    kept = [one for one in fault.triggers if not trigger.items() <= one.items()]
    fault.trigger, *fault.other_triggers = [*kept, trigger]


def cover(faults: Sequence[Fault], unexamined: Unexamined, evidence: Evidence) -> None:
    """Gives each unexamined failure to a fault, and widens that fault's symptoms and triggers to take it in.

    It goes to a fault with its symptom, or else to the fault of its model's first input set.
    """
    for recipe, cause, failures in unexamined:
        owners = [fault for fault in faults if any(symptom.includes(cause) for symptom in fault.symptoms)]
        owners = owners or [fault for fault in faults if any(seen.recipe == recipe for seen in fault.cases)]
        owners = owners or list(faults)
        strays = []
        for found, count in failures:
            owner = next((fault for fault in owners if fault.covers(found)), None)
            if owner is None:
                owner = owners[0]
                strays.append(found)
            owner.count += count
            owner.note_cause(cause)
        if strays:
            add_trigger(owners[0], Symptom(cause, owners[0].classified), strays, evidence)
