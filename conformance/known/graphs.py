"""Matches known findings to a graph from a user's model, which has few of the traits of a drawn graph."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from conformance.check.causes import Cause
from conformance.known.entries import KnownFinding
from generators.conditions import within
from generators.folder import read_cases
from generators.graphs.case import GRAPH, GraphCase
from generators.model import attributes_of
from generators.traits import traits


@cache
def _witness(entry: KnownFinding) -> GraphCase | None:
    case = read_cases(entry.witness)[0]
    return case if isinstance(case, GraphCase) else None


def _form(case: GraphCase) -> Counter[tuple[str, str]]:
    return Counter((node.op_type, repr(sorted(attributes_of(node).items()))) for node in case.nodes)


def identifies(entry: KnownFinding, cause: Cause) -> bool:
    """Whether the entry names this very defect or message, and does not just take any failure of its kind."""
    return entry.shows(cause) and (cause.names_a_defect or (cause.kind == "error" and not entry.takes_any_error))


def is_triggered_by(entry: KnownFinding, case: GraphCase) -> bool:
    """Whether the graph has the entry's op, and meets a trigger that needs only the traits of a whole graph."""
    told = traits(case)
    triggers = (conditions.items() for conditions in entry.traits if conditions.keys() <= told.keys())
    has_op = entry.suite == "ops" and any(entry.is_about(node.op_type) for node in case.nodes)
    return has_op and within(triggers, told)


def was_drafted_from(entry: KnownFinding, case: GraphCase) -> bool:
    """Whether the entry is a user's own, for a graph of just these nodes with these attributes."""
    witness = _witness(entry) if entry.op == (GRAPH,) else None
    return witness is not None and _form(witness) == _form(case) and entry.covers(traits(case))


def witness_has(entry: KnownFinding, ops: Sequence[str]) -> bool:
    """Whether the entry is about fusions, and its witness has a node of each of these ops."""
    witness = _witness(entry) if entry.suite == "fusions" else None
    return witness is not None and set(ops) <= {node.op_type for node in witness.nodes}
