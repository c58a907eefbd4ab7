"""Tells which faults have one cause, in one op or in several. Each keeps its own smallest case and trigger.

Errors of different ops are one finding if their messages have one gist. They stay apart where each needs only
attributes, and not the same ones. On a backend with a list of its refusals, their triggers must be equal too.

On a new runtime most cases of an op may fail, so that few cures can be found. There, these are one finding too:

- one named defect in several ops, such as float64 that is narrowed to 32 bits;
- one ignored part, or a crash with the same first condition, in several ops of one family;
- within an op, faults that have the very same cases, or whose messages name the same check in a source file;
- wrong outputs that need one and the same trait, or above all one attribute, with different values;
- optional outputs that are wrong in the same way whenever they are asked for;
- all errors of an op in which nothing passes.
"""

import re
from collections.abc import Sequence

from conformance.check.causes import STALE
from conformance.limits.limits import Limits
from conformance.triage.fault import Fault
from generators.graphs.case import GraphCase
from generators.traits import attribute_key
from reports.records import LACKS, Cell

_SOURCE_LINE = re.compile(r"\w\.(c|cc|cpp|cu|h|hpp|rs|py)\b")


def _attributes_in_trigger(fault: Fault) -> list[str]:
    case = fault.classified.result.case
    if isinstance(case, GraphCase):
        return []
    return sorted({attribute_key(case.schema, name) for name in case.schema.attributes} & fault.trigger.keys())


def _of_an_error(fault: Fault) -> str:
    """The text by which a new runtime's error is joined across ops.

    Each op reads its own attributes, and one message may serve for any of them. So where attributes alone bring the
    error, the text names them too.
    """
    attributes = _attributes_in_trigger(fault)
    needs_only_attributes = fault.exact and len(attributes) == len(fault.trigger)
    return ", ".join(filter(None, [fault.cause.gist, fault.cause.by, *(attributes if needs_only_attributes else ())]))


def _across_ops(fault: Fault, family: str, limits: Limits | None) -> str:
    """The text by which a fault is joined with those of other ops, or "" if it stands alone.

    A new runtime's ops mostly share their code, so one defect in several ops is taken for one fault. An ignored part or
    a crash says less of its cause, so those are joined only within a family of ops.
    """
    cause = fault.cause
    if limits and (lack := limits.fault_behind(fault.classified.result, cause)):
        return LACKS + lack.feature
    if cause.kind == "error" and limits:
        return _of_an_error(fault)
    if cause.kind == "error":  # A mature runtime has checks that all ops share, so the trigger must agree too.
        return ", ".join(filter(None, [cause.gist, cause.by, *(f"{k}={v}" for k, v in sorted(fault.trigger.items()))]))
    if limits and cause.diagnosis and (cause.names_a_defect or cause.diagnosis is STALE):
        return f"{cause.text}, in {family}" if cause.ignores_a_part else cause.diagnosis.text
    if limits and cause.kind == "crash" and fault.trigger:
        key, value = next(iter(fault.trigger.items()))
        return f"{cause} with {key}={value}, in {family}"
    return ""


def _of_an_optional_output(fault: Fault) -> str:
    """How an optional output is wrong, without its name, if asking for the output is the whole trigger. Else ""."""
    name = fault.cause.outputs[0]
    return fault.cause.text.replace(f"`{name}`", "") if fault.trigger == {f"output {name}": "present"} else ""


def _seem_one(first: Fault, second: Fault, cell: Cell) -> bool:
    """Whether two faults of one op on a new runtime look like one.

    Where most cases fail, cures are few, and one fault is easily taken for several.
    """
    causes = first.cause, second.cause
    if first.cases and set(first.cases) == set(second.cases):
        return True
    if all(cause.kind == "error" for cause in causes):
        is_one_check = first.cause.gist == second.cause.gist and bool(_SOURCE_LINE.search(first.cause.gist))
        return is_one_check or not (cell.passes or cell.further.get("pass"))
    if not all(cause.outputs for cause in causes):  # a diagnosis tells them apart
        return False
    if _of_an_optional_output(first) and _of_an_optional_output(first) == _of_an_optional_output(second):
        return True
    if len(first.trigger) == 1 and first.trigger.keys() == second.trigger.keys():
        return True
    key = next(iter(first.trigger), "")
    leads_both = key in _attributes_in_trigger(first) and key == next(iter(second.trigger), "")
    return leads_both and first.trigger[key] != second.trigger[key]


def shared_causes(faults: Sequence[Fault], cell: Cell, limits: Limits | None) -> list[str]:
    """A text for each of a cell's faults, which is equal for all faults with one cause.

    `limits` is given only for a new runtime.
    """
    texts: list[str] = []
    for number, fault in enumerate(faults):
        alike = [n for n in range(number) if limits and _seem_one(faults[n], fault, cell)]
        if alike:
            text = texts[alike[0]] = texts[alike[0]] or f"{faults[alike[0]].cause}, in {cell.op} ({alike[0] + 1})"
        else:
            text = _across_ops(fault, cell.family, limits)
            if text and text in texts and not text.startswith(LACKS):  # their cures have told them apart
                text = f"{text} ({number + 1})"
        texts.append(text)
    return texts
