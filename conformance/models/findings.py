"""Writes up the failures of a model's nodes, each cut down to a small case."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from backends.oracle.core.evaluation import evaluate, remembering
from backends.process import Backend
from backends.specs import resolve
from conformance.check.causes import FLAKY, Cause, without_particulars
from conformance.check.execute import model_of
from conformance.check.verdict import CheckResult
from conformance.findings.build import build_finding
from conformance.known.entries import KnownFinding
from conformance.models.shrink import form_of, shrink_node
from conformance.triage.classify import Classified, Classifier
from generators.case import Case
from reports.records import Finding, Run
from reports.store import write_files

# Runs of the backend for cutting a failing node down: the first with each cause, and those after it.
_BUDGETS = 150, 50
_HANG_SECONDS = 2.0  # for each cut of a node that hangs. The smallest is then confirmed with the whole time limit


def symptom_of(cause: Cause) -> tuple[str, ...]:
    return *cause.key, *([cause.stage, cause.text] if cause.kind == "crash" else [])


class NodeFindings:
    def __init__(self, run: Run, out: Path, others: Callable[[Backend], Sequence[Backend]]) -> None:
        self._run, self._out, self._others = run, out, others
        self._findings: dict[tuple[object, object], Finding] = {}
        self._referee = Backend(resolve("ort"), 60)

    def close(self) -> None:
        self._referee.close()

    def add(self, result: CheckResult, cause: Cause, backend: Backend, entry: KnownFinding | None, op: str) -> Finding:
        """As it is, under the name of `op`."""
        finding, files = build_finding(result, cause, backend, self._others(backend), entry, count=1)
        finding.op = op
        write_files(self._out, files)
        self._run.findings += [finding] * bool(result.causes)
        return finding

    def _smallest(self, classifier: Classifier, classified: Classified, cause: Cause, budget: int) -> Classified:
        backend, original = classifier.backend, classified.result.case
        entry = classified.excuses[cause]

        def objection(case: Case) -> str:
            """ORT's checks are a second guard against an invalid cut."""
            if backend.spec.name == "ort" and cause.stage:  # it stops, and `shows` holds it to the same words
                return "stops"
            outcome = self._referee.run(model_of(case, evaluate(case)), [case.feeds()])
            return "" if outcome.status == "ran" else f"{outcome.status} {without_particulars(outcome.message)}"

        to_original = objection(original)

        def shows(found: Classified) -> bool:
            """A cut must not turn a new failure into a known one, nor the reverse."""
            same = (one for one in found.result.causes if symptom_of(one) == symptom_of(cause))
            return any(found.excuses[one] is entry for one in same)

        def still_fails(case: Case) -> bool:
            with remembering(case):
                return objection(case) in ("", to_original) and shows(hasty.classify([case]))

        hasty = replace(classifier, careful=True, timeout=_HANG_SECONDS if cause.kind == "timeout" else math.inf)
        budget //= 5 if cause.kind in ("crash", "timeout") else 1  # each costs a new process
        case = shrink_node(original, still_fails, budget)
        if case is original:
            return classified
        smallest = classifier.classify([case], confirm=True)
        return smallest if shows(smallest) else classified

    def write_up(self, classifier: Classifier, classified: Classified, cause: Cause) -> Finding:
        """Each node with a new failure gets a case folder. Nodes with one cause make one finding."""
        backend, entry = classifier.backend, classified.excuses[cause]
        symptom = classified.result.case.op, backend.spec.name, entry, symptom_of(cause)
        if entry and (finding := self._findings.get((symptom, None))):  # one case of a known fault is enough
            finding.count += 1
            return finding
        is_seen = any(seen == symptom for seen, _ in self._findings)
        is_flaky = cause.diagnosis is FLAKY
        result = (classified if is_flaky else self._smallest(classifier, classified, cause, _BUDGETS[is_seen])).result
        finding, files = build_finding(result, cause, backend, self._others(backend), entry)
        write_files(self._out, files)
        # A diagnosis or a message names a cause. Other failures are told apart by what their smallest cases need.
        key = symptom, None if entry or cause.kind in ("diagnosis", "error") else form_of(result.case)
        if key not in self._findings:
            self._findings[key] = finding
            self._run.findings.append(finding)
        self._findings[key].count += 1
        return finding
