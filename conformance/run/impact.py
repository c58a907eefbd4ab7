"""Finds the published architectures that a backend's known findings touch, by running their nodes.

A fault touches an architecture if one of `_NODES_OF_A_FORM` nodes of any of its forms shows the fault: as exported,
with its shapes fixed, or on as many tokens as it has heads. The fault then has the severity that those nodes show.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from backends.process import Backend
from conformance.known.entries import KnownFinding
from conformance.known.impact import Touched
from conformance.triage.classify import Classifier
from generators.case import Case
from generators.drawing import draw_real
from generators.ops import GENERATORS
from generators.real import architecture_of, forms_of
from generators.recipes import build, input_sets
from generators.traits import traits
from reports.impact import SEVERITIES, SEVERITY_OF

_NODES_OF_A_FORM = 8  # each with other layers, lengths, types and values


def _nodes(op: str) -> Iterator[tuple[str, list[Case]]]:
    """The real nodes of an op to try, each as its architecture's name and its input sets.

    Users set the number of tokens, so a node also runs on as many tokens as it has heads. They may also fix the shapes,
    as an NPU needs them.
    """
    for number in range(_NODES_OF_A_FORM * len(forms_of(op))):
        drawn = [draw_real(op, 0, number)]
        recipe, case = drawn[0]
        lengths = recipe.extents.get("tokens", range(0))
        for heads in {size for name, size in case.attributes.items() if "heads" in name and size in lengths}:
            drawn.append(build(replace(recipe, picks={**recipe.picks, "tokens": lengths.index(heads)})))
        for recipe, case in drawn:
            yield architecture_of(recipe), input_sets(recipe, case)
            fixed = tuple(given and replace(given, symbolic_axes=()) for given in case.inputs)
            yield architecture_of(recipe), [replace(case, inputs=fixed)]


def measure_impact(
    backend: Backend, known: Sequence[KnownFinding], on_op: Callable[[str], None] = lambda op: None
) -> Touched:
    """The architectures that each of the `known` findings touches, with the worst severity in each.

    A node runs only if it is within the trigger of an entry that has not touched its architecture yet.
    """
    touched: Touched = {}
    for op in (op for op in GENERATORS if forms_of(op)):
        entries = [entry for entry in known if entry.suite == "ops" and entry.is_about(op)]
        on_op(op)
        for name, cases in _nodes(op) if entries else ():
            found = traits(cases[0])
            if any(one.covers(found) and name not in touched.get(one.id, {}) for one in entries):
                classified = Classifier(backend, entries).classify(cases, confirm=True)
                for entry in classified.known:
                    seen, severity = touched.setdefault(entry.id, {}), SEVERITY_OF[classified.result.verdict]
                    seen[name] = min(seen.get(name, severity), severity, key=SEVERITIES.index)
    return touched
