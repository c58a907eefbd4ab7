"""A fault behind some failures, and when two that were found apart are really one."""

import re
from dataclasses import dataclass, field

import numpy as np

from conformance.check.causes import UNSTABLE, WRONG_DTYPE, Cause
from conformance.triage.classify import Classified
from generators.dtypes import is_float
from generators.traits import ABSENT, Traits, Trigger, matches

_SUBTLE = 0.02  # a relative error below this is of the kind that shows in some cases and hides in others
_ALIKE = 20  # subtle errors within this factor of each other


@dataclass
class Fault:
    cause: Cause
    classified: Classified  # on its smallest case
    features: frozenset[str] = frozenset()  # the choices that its smallest case needs, apart from sizes and values
    trigger: Trigger = field(default_factory=dict)
    exact: bool = False  # nearly every case that matches the trigger has the fault
    depends_on_values: bool = True
    nearest_pass: Classified | None = None
    clean: list[Traits] = field(default_factory=list)  # cases that are free of it
    cases: list[Traits] = field(default_factory=list)  # the generated cases that are put down to it
    count: int = 0
    comes_each_time: bool = True
    architectures: set[str] = field(default_factory=set)  # of its real cases
    onset: str = ""  # the sizes at which it starts, if it needs a real node

    @property
    def relative_error(self) -> float:
        """Of its smallest case; infinite unless that has wrong values."""
        comparison = self.classified.result.comparison
        output = comparison.mismatches[0] if comparison and comparison.mismatches else None
        return (output.relative_error() or np.inf) if output and output.expected.allowance is not None else np.inf


def same_fault(later: Fault, first: Fault) -> bool:
    """Whether two faults with one symptom are one, though the first one's trigger missed some of its cases."""
    if matches(first.trigger, later.classified.traits) or (first.depends_on_values and later.depends_on_values):
        return True
    if first.features == later.features and not (first.exact and later.exact):
        return True  # it hangs on sizes or values, in a way that no trait expresses
    if first.cause.kind == "error" and first.classified.traits["empty"] == later.classified.traits["empty"] == "yes":
        return True  # one complaint about an empty tensor, whichever input that is
    if not first.features <= later.features:
        return False
    low, high = sorted((first.relative_error, later.relative_error))
    return first.cause.kind == "error" or first.cause.diagnosis is UNSTABLE or (high < _SUBTLE and high < _ALIKE * low)


def _could_fit_by_chance(diagnosed: Fault, fault: Fault) -> bool:
    """Floats do not happen to be those of a node without one of its parts, unless the fault is sure to be there."""
    if diagnosed.cause.ignores_a_part and not fault.exact:
        return not any(is_float(output.dtype) for output in diagnosed.classified.result.expected[-1].outputs)
    return diagnosed.cause.diagnosis is not WRONG_DTYPE


def same_fault_other_symptom(other: Fault, fault: Fault) -> bool:
    """Whether one fault shows with another symptom."""
    if other.cause.by != fault.cause.by:
        return False
    if other.cause.kind == fault.cause.kind == "error":  # "Unknown activation function: elu", and each other one
        complaints = [re.fullmatch(r"(.{20,}): \w+", one.cause.text) for one in (other, fault)]
        if complaints[0] and complaints[1] and complaints[0][1] == complaints[1][1] and other.cause != fault.cause:
            return True
    if other.cause.stage or fault.cause.stage:  # how it ends depends on sizes and types
        both_stop = bool(other.cause.stage and fault.cause.stage)
        is_milder = other.cause.kind == "error" or fault.cause.kind != "error"  # the worse symptom names the finding
        return both_stop and is_milder and fault.exact and bool(fault.trigger) and other.trigger == fault.trigger
    if fault.cause.kind != "wrong_values" or not all(matches(fault.trigger, traits) for traits in other.cases):
        return False
    if other.cause.kind == "diagnosis":
        return other.count <= max(2, fault.count // 10) < fault.count and _could_fit_by_chance(other, fault)
    first_output = other.classified.traits.get(f"output {fault.cause.outputs[0]}")
    return other.cause.kind == "wrong_values" and first_output == ABSENT
