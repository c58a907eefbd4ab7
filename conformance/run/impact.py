"""Finds the published architectures that a backend's known findings touch, by running their nodes."""

from collections.abc import Callable, Sequence

from backends.process import Backend
from conformance.known.entries import KnownFinding
from conformance.known.impact import Touched
from conformance.triage.classify import Classifier
from generators.drawing import draw_real
from generators.ops import GENERATORS
from generators.real import architecture_of, forms_of
from generators.recipes import input_sets
from generators.traits import traits
from reports.impact import SEVERITIES, SEVERITY_OF

_NODES_OF_A_FORM = 8  # with other layers, lengths, types and values


def measure_impact(
    backend: Backend, known: Sequence[KnownFinding], on_op: Callable[[str], None] = lambda op: None
) -> Touched:
    """A node runs only if it is within the trigger of an entry that has not touched its architecture yet."""
    touched: Touched = {}
    for op in (op for op in GENERATORS if forms_of(op)):
        entries = [entry for entry in known if entry.suite == "ops" and entry.is_about(op)]
        on_op(op)
        for number in range(_NODES_OF_A_FORM * len(forms_of(op)) * bool(entries)):
            recipe, case = draw_real(op, 0, number)
            name, found = architecture_of(recipe), traits(case)
            if any(one.covers(found) and name not in touched.get(one.id, {}) for one in entries):
                classified = Classifier(backend, entries).classify(input_sets(recipe, case), confirm=True)
                for entry in classified.known:
                    seen, severity = touched.setdefault(entry.id, {}), SEVERITY_OF[classified.result.verdict]
                    seen[name] = min(seen.get(name, severity), severity, key=SEVERITIES.index)
    return touched
