"""Turns the pieces that are to blame into findings. Those with the same ops and cause share one case."""

from collections.abc import Callable
from dataclasses import replace

from backends.process import Backend
from conformance.check.causes import Cause
from conformance.compare.pieces import Judged, PieceJudge
from conformance.models.findings import NodeFindings, symptom_of
from conformance.triage.classify import Classifier
from generators.case import Case
from generators.graphs.case import GraphCase
from reports.records import Finding


def _standing_alone(case: Case, name: str) -> Case:
    """With the schema's names for its tensors, and no model of its own, so that its axes can be cut."""
    inputs = [given and replace(given, name=case.schema.input_name(n)) for n, given in enumerate(case.inputs)]
    outputs = tuple(f"{slot.name}_out" if given else "" for slot, given in zip(case.schema.outputs, case.outputs))
    return Case(case.op, case.attributes, tuple(inputs), outputs, name=name)


class PieceFindings:
    def __init__(self, findings: NodeFindings, backend: Backend, on_fault: Callable[[], None] = lambda: None) -> None:
        self._findings, self._backend, self._on_fault = findings, backend, on_fault
        self._seen: dict[object, Finding] = {}

    def write_up(self, judged: Judged, judge: PieceJudge) -> None:
        """A refusal is no fault, so it gets a case but no finding."""
        assert judged.fault
        node, result = judged.fault.node, judged.fault.result
        cause = next(iter(result.causes), Cause("error", result.why, stage=result.outcome.stage))
        key = tuple(one.op_type for one in judged.piece.nodes), cause.kind, cause.by, () if cause.outputs else cause.key
        if finding := self._seen.get(key):
            finding.count += 1
        else:
            finding = self._seen[key] = self._finding(judged, judge, cause)
        node.case = finding.case
        self._on_fault()

    def _finding(self, judged: Judged, judge: PieceJudge, cause: Cause) -> Finding:
        assert judged.fault
        node, result = judged.fault.node, judged.fault.result
        if result.causes and not isinstance(result.case, GraphCase):
            classifier = Classifier(self._backend, [judged.fault.entry] if judged.fault.entry else [])
            alone = classifier.classify([_standing_alone(result.case, node.name)], confirm=True)
            if same := next(
                (one for one in alone.result.causes if (one.kind, one.diagnosis) == (cause.kind, cause.diagnosis)), None
            ):
                return self._findings.write_up(classifier, alone, same)
        symptoms = list(map(symptom_of, result.causes))
        if symptoms:
            result = judge.smallest(result, lambda smaller: list(map(symptom_of, smaller.causes)) == symptoms)
        return self._findings.add(result, next(iter(result.causes), cause), self._backend, judged.fault.entry, node.op)
