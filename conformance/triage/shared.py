"""Tells which faults of different ops have one cause."""

from conformance.limits.limits import Limits
from conformance.triage.fault import Fault
from generators.graphs.case import GraphCase
from generators.traits import attribute_key
from reports.records import LACKS


def _attributes_in_trigger(fault: Fault) -> list[str]:
    case = fault.classified.result.case
    if isinstance(case, GraphCase):
        return []
    return sorted({attribute_key(case.schema, name) for name in case.schema.attributes} & fault.trigger.keys())


def shared_cause(fault: Fault, limits: Limits | None) -> str:
    """Equal for the faults of other ops that have its cause. Empty if nothing could show that one has."""
    cause = fault.cause
    if limits and (lack := limits.fault_behind(fault.classified.result, cause)):
        return LACKS + lack.feature
    if cause.kind != "error":
        return ""
    # Each op reads its own attributes. Where only those bring the error, the message is one for any that is misread.
    attributes = _attributes_in_trigger(fault)
    needs_only_attributes = fault.exact and len(attributes) == len(fault.trigger)
    return ", ".join(filter(None, [cause.gist, cause.by, *(attributes if needs_only_attributes else ())]))
