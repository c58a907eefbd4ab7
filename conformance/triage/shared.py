"""Tells which faults have one cause, in one op or in several. Each keeps its own smallest case and trigger."""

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
    """Each op reads its own attributes. Where only those bring the error, its message may serve for any of them."""
    attributes = _attributes_in_trigger(fault)
    needs_only_attributes = fault.exact and len(attributes) == len(fault.trigger)
    return ", ".join(filter(None, [fault.cause.gist, fault.cause.by, *(attributes if needs_only_attributes else ())]))


def _across_ops(fault: Fault, family: str, limits: Limits | None) -> str:
    """A new runtime's ops mostly share their code, so one defect in several is taken for one fault.

    A part that is ignored, or a crash, says less of its cause. Those are joined only within a family of ops.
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
    """How an output is wrong, without its name, if asking for it is all that it takes."""
    name = fault.cause.outputs[0]
    return fault.cause.text.replace(f"`{name}`", "") if fault.trigger == {f"output {name}": "present"} else ""


def _seem_one(first: Fault, second: Fault, cell: Cell) -> bool:
    """Where most cases fail, cures are few, and one fault is easily taken for several. These signs join them again."""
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
    """For each of a cell's faults, a text that is equal for all with its cause. `limits` are those of a new runtime."""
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
