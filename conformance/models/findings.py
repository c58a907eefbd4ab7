"""Writes up the failures of a model's nodes and fusions as findings, each with a minimised case.

A case is minimised while it still shows the same fault, obeys its op's rules and is accepted by ONNX Runtime.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from backends.oracle.driver.evaluation import evaluate, remembering
from backends.process import Backend
from backends.specs import resolve
from conformance.check.causes import FLAKY, Cause, stopped_by
from conformance.check.execute import model_of
from conformance.check.messages import without_particulars
from conformance.check.verdict import CheckResult
from conformance.findings.build import build_finding
from conformance.known.entries import KnownFinding
from conformance.models.shrink import form_of, shrink_node
from conformance.triage.classify import Classified, Classifier
from generators.case import Case
from generators.graphs.case import GraphCase
from reports.records import BlamedNode, Finding, Run
from reports.store import write_files

# How many runs of the backend may go into minimising a failing node: the first node with a symptom, and each later one.
_BUDGET, _BUDGET_OF_A_REPEAT = 150, 50
_BUDGET_OF_A_GRAPH = 12  # lower, since each run of a graph also looks for the optimiser's pass to blame
# The time limit while a node that hangs is minimised. The smallest case is then confirmed with the whole limit.
_HANG_SECONDS = 2.0


def symptom_of(cause: Cause) -> tuple[str, ...]:
    return *cause.key, *([cause.stage, cause.text] if cause.kind == "crash" else [])


def _standing_alone(case: Case) -> Case:
    """The case with the schema's names for its tensors and without a fixed model, so that its axes can be cut."""
    inputs = [given and replace(given, name=case.schema.input_name(n)) for n, given in enumerate(case.inputs)]
    outputs = tuple(f"{slot.name}_out" if given else "" for slot, given in zip(case.schema.outputs, case.outputs))
    name = onnx.load_model_from_string(case.model or b"").graph.node[0].name
    return Case(case.op, case.attributes, tuple(inputs), outputs, name=name or "node")


class NodeFindings:
    def __init__(self, run: Run, out: Path, others: Callable[[Backend], Sequence[Backend]]) -> None:
        self._run, self._out, self._others = run, out, others
        self._findings: dict[tuple[object, object], Finding] = {}
        self._referee = Backend(resolve("ort"), 60)

    def close(self) -> None:
        self._referee.close()

    def _smallest(self, classifier: Classifier, classified: Classified, cause: Cause, budget: int) -> Classified:
        backend, original = classifier.backend, classified.result.case
        entry = classified.excuses[cause]
        # Minimising would lose the evidence: the one run in which a flaky fault came, or the reference's outputs.
        if cause.diagnosis is FLAKY or (isinstance(original, GraphCase) and original.measured):
            return classified

        def objection(case: Case) -> str:
            """Why ONNX Runtime rejects the case, or "" if it runs it. This is a second guard against invalid cuts."""
            if backend.spec.name == "ort" and cause.stage:  # the fault is a stop, whose message `shows` checks
                return "stops"
            outcome = self._referee.run(model_of(case, evaluate(case)), [case.feeds()])
            return "" if outcome.status == "ran" else f"{outcome.status} {without_particulars(outcome.message)}"

        to_original = objection(original)

        def shows(found: Classified) -> bool:
            """Whether `found` has the same symptom. A new failure must not turn into a known one, nor the reverse."""
            same = (one for one in found.result.causes if symptom_of(one) == symptom_of(cause))
            return any(found.excuses[one] is entry for one in same)

        def still_fails(case: Case) -> bool:
            with remembering(case):
                return objection(case) in ("", to_original) and shows(hasty.classify([case]))

        hasty = replace(classifier, careful=True, timeout=_HANG_SECONDS if cause.kind == "timeout" else math.inf)
        budget //= 5 if cause.kind in ("crash", "timeout") else 1  # each such run costs a new process
        if isinstance(original, GraphCase):
            case = shrink_node(original, still_fails, min(budget, _BUDGET_OF_A_GRAPH))
        elif original.model is None:
            case = shrink_node(original, still_fails, budget)
        else:
            alone = _standing_alone(original)
            case = shrink_node(alone, still_fails, budget) if still_fails(alone) else original
        if case is original:
            return classified
        smallest = classifier.classify([case], confirm=True)
        return smallest if shows(smallest) else classified

    def _written(self, result: CheckResult, cause: Cause, backend: Backend, entry: KnownFinding | None) -> Finding:
        finding, files = build_finding(result, cause, backend, self._others(backend), entry)
        write_files(self._out, files)
        return finding

    def of_a_piece(self, classifier: Classifier, classified: Classified, node: BlamedNode) -> Finding:
        """The finding for a subgraph that fails. Subgraphs with the same ops and cause share one case.

        A refusal gets a case folder too. But it is no fault, so it is not added to the run's findings.
        """
        result, backend = classified.result, classifier.backend
        cause = next(iter(result.causes), stopped_by("error", result.why, result.outcome.stage, result.case))
        entry = classified.excuses.get(cause)
        symptom = () if cause.outputs else cause.key  # the outputs of two pieces have other names
        key = (backend.spec.name, node.op, *node.fused_ops), (cause.kind, cause.by, symptom, entry)
        if key not in self._findings:
            result = self._smallest(classifier, classified, cause, _BUDGET).result if result.causes else result
            self._findings[key] = finding = self._written(result, cause, backend, entry)
            finding.op = node.op
            if result.causes:
                self._run.findings.append(finding)
        self._findings[key].count += 1
        return self._findings[key]

    def write_up(self, classifier: Classifier, classified: Classified, cause: Cause) -> Finding:
        """The finding for one cause of a failing node.

        Each node with a new failure gets a case folder, and nodes with the same known fault share one. Nodes count as
        one finding of the run if they have the same diagnosis or message, or else if their smallest cases have the same
        form.
        """
        backend, entry = classifier.backend, classified.excuses[cause]
        symptom = classified.result.case.op, backend.spec.name, entry, symptom_of(cause)
        if entry and (finding := self._findings.get((symptom, None))):  # one case of a known fault is enough
            finding.count += 1
            return finding
        is_seen = any(seen == symptom for seen, _ in self._findings)
        result = self._smallest(classifier, classified, cause, _BUDGET_OF_A_REPEAT if is_seen else _BUDGET).result
        finding = self._written(result, cause, backend, entry)
        # A diagnosis or a message names a cause. Other failures are told apart by what their smallest cases need.
        key = symptom, None if entry or cause.kind in ("diagnosis", "error") else form_of(result.case)
        if key not in self._findings:
            self._findings[key] = finding
            self._run.findings.append(finding)
        self._findings[key].count += 1
        return finding
