"""Judges the nodes that a walk stops at, and keeps the records."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from backends.oracle.core.evaluation import evaluate, remembering
from backends.oracle.core.expected import Expected, OracleError
from backends.oracle.core.validity import checked_evaluation
from backends.process import Backend
from backends.specs import resolve
from conformance.audit.control_flow import CONTROL_FLOW
from conformance.audit.shrink import form_of, shrink_node
from conformance.audit.walk import Unavailable, Value
from conformance.check.causes import FLAKY, Cause, without_particulars
from conformance.check.execute import model_of
from conformance.check.readings import Readings
from conformance.findings.build import build_finding
from conformance.known.entries import excuse
from conformance.model_file import ModelFile, is_contrib, subgraphs, symbolic_axes
from conformance.ops import status_of
from conformance.rules import rule_of
from conformance.run.job import Job, rule_info
from conformance.run.tally import Tally
from conformance.triage.classify import Classified, Classifier
from generators.case import Case, Input
from generators.dtypes import Array, is_float
from generators.errors import InputError, Invalid
from generators.model import attributes_of, schema_of
from generators.ops import GENERATORS
from reports.records import AuditedNode, Finding, NodeVerdict, Run
from reports.store import write_files

_MOST_MODEL_BYTES = 2**31 - 2**24  # a model is one protobuf message
# Runs of the backend for cutting a failing node down: the first with each cause, and those after it.
_BUDGETS = 150, 50
_HANG_SECONDS = 2.0  # for each cut of a node that hangs. The smallest is then confirmed with the whole time limit
_CUT_SHORT = "the audit was cut short"


def _contrib_nodes(graph: onnx.GraphProto, unreached: str = "") -> list[tuple[onnx.NodeProto, str]]:
    """Each with the reason to give if the walk never gets there."""
    found = []
    for node in graph.node:
        found += [(node, unreached)] * is_contrib(node)
        owner = f"the {node.op_type} node {node.name!r}"
        inner = (
            f"{owner} does not get to it on these inputs" if node.op_type in CONTROL_FLOW else f"it is within {owner}"
        )
        found += [pair for subgraph in subgraphs(node) for pair in _contrib_nodes(subgraph, inner)]
    return found


def _case(node: onnx.NodeProto, values: Mapping[str, Value], symbolic: Mapping[str, tuple[int, ...]]) -> Case:
    """With the schema's names for its tensors, since the model's own can be anything."""
    schema = schema_of(node)
    standing = status_of(node.op_type)
    if standing.status in ("exempt", "missing"):
        raise InputError(f"the op is {standing.status}: {standing.reason}")
    for name, value in values.items():
        if isinstance(value.content, Unavailable):
            raise InputError(f"its inputs are unknown, since {value.content.reason}")
        if not isinstance(value.content, np.ndarray):
            raise InputError(f"its input {name!r} is not a tensor")
    if sum(value.content.nbytes for value in values.values()) > _MOST_MODEL_BYTES:
        raise InputError("its inputs are over 2 GB, which one ONNX model cannot hold")
    inputs = [
        Input(schema.input_name(n), values[name].content, values[name].constant, symbolic.get(name, ()))
        if name
        else None
        for n, name in enumerate(node.input)
    ]
    if inputs[0] and all(given is None or given.constant for given in inputs):  # or the node is folded away
        inputs[0] = replace(inputs[0], constant=False)
    outputs = tuple(f"{slot.name}_out" if name else "" for slot, name in zip(schema.outputs, node.output))
    return Case(node.op_type, attributes_of(node), tuple(inputs), outputs)


def _symptom(cause: Cause) -> tuple[str, ...]:
    return *cause.key, *([cause.stage, cause.text] if cause.kind == "crash" else [])


def _passed_on(output: Expected) -> Array:
    """An open element may be anything, but a NaN would spread to the nodes after it."""
    value = output.rounded()
    if output.open is not None and is_float(value.dtype):
        value[output.open & ~np.isfinite(output.value)] = 0
    return value


class Auditor:
    def __init__(self, model: ModelFile, job: Job, run: Run, out: Path, on_node: Callable[[AuditedNode], None]) -> None:
        self._job, self._run, self._out, self._on_node = job, run, out, on_node
        self._nodes = _contrib_nodes(model.proto.graph)  # held, so that each keeps its identity
        self._unvisited = {
            id(node): AuditedNode(node.name or next(iter(node.output), ""), node.op_type, skipped=_CUT_SHORT)
            for node, _ in self._nodes
        }
        run.nodes = list(self._unvisited.values())
        self._symbolic = symbolic_axes(model.proto.graph)
        self._classifiers: dict[tuple[str, str], tuple[Classifier, Tally]] = {}
        self._findings: dict[tuple[object, object], Finding] = {}
        self._referee = Backend(resolve("ort"), 60)

    def finish(self) -> None:
        """The walk has ended, so the nodes that are left lie off its way."""
        for node, unreached in self._nodes:
            if record := self._unvisited.get(id(node)):
                record.skipped = unreached
        self._run.complete = True

    def close(self) -> None:
        self._referee.close()

    def visit(self, node: onnx.NodeProto, values: Mapping[str, Value]) -> Sequence[Any] | None:
        """A node in a loop is judged on its first visit. The outputs are ORT's where right, else the oracle's."""
        record = self._unvisited.pop(id(node), None)
        try:
            case = _case(node, values, self._symbolic)
            with remembering(case):
                outputs = [_passed_on(output) for output in checked_evaluation(case).outputs]
                if record:
                    outputs = self._judge_on_all(case, record) or outputs
        except (InputError, OracleError) as error:
            if record:
                record.skipped = f"the oracle failed: {error}" if isinstance(error, OracleError) else str(error)
                if isinstance(error, Invalid):
                    record.skipped = f"it is invalid: {error}"
                    record.verdicts = {name: NodeVerdict("invalid", detail=str(error)) for name in self._job.backends}
                    for backend in self._job.backends.values() if node.op_type in GENERATORS else ():
                        self._cell(node.op_type, backend)[1].cell.counts["invalid"] += 1
            return None
        finally:
            if record:
                self._on_node(record)
        by_position = dict(zip(case.output_positions, outputs))
        return [by_position.get(position) for position in range(len(node.output))]

    def _judge_on_all(self, case: Case, record: AuditedNode) -> list[Array] | None:
        """Returns ORT's outputs, if they are right."""
        outputs, record.skipped = None, _CUT_SHORT
        for backend in self._job.backends.values():
            result = self._judge(case, record, backend).result
            if result.readings and backend.spec.name == "ort" and result.verdict == "pass":
                outputs = list(result.readings.got)
        if noise := Readings(case, [], evaluate(case), rule_of(case.op).accepts).noise():
            record.noise = noise[1]
        record.skipped = ""
        return outputs

    def _cell(self, op: str, backend: Backend) -> tuple[Classifier, Tally]:
        key = op, backend.spec.name
        if key not in self._classifiers:
            witnessed, tally = self._job.witnesses(backend).of(op), Tally(op, backend.spec)
            tally.cell.fixed = witnessed.fixed
            self._classifiers[key] = Classifier(backend, witnessed.known), tally
            self._run.cells.append(self._classifiers[key][1].cell)
            self._run.rules[op] = rule_info(op)
        return self._classifiers[key]

    def _judge(self, case: Case, record: AuditedNode, backend: Backend) -> Classified:
        classifier, tally = self._cell(case.op, backend)
        classified = classifier.classify([case], confirm=True)
        tally.add(case, classified, record.name)
        result = classified.result
        verdict = record.verdicts[backend.spec.name] = NodeVerdict(
            result.verdict,
            result.use,
            result.loose,
            result.reading or result.why,
            known=bool(classified.known and not classified.new),
        )
        for cause in result.causes:
            verdict.case = self._write_up(classifier, classified, cause).case
        return classified

    def _smallest(self, classifier: Classifier, classified: Classified, cause: Cause, budget: int) -> Classified:
        backend, original = classifier.backend, classified.result.case
        entry = excuse(classifier.known, cause, classified.traits)

        def objection(case: Case) -> str:
            """ORT's checks are a second guard against an invalid cut."""
            if backend.spec.name == "ort" and cause.stage:  # it stops, and `shows` holds it to the same words
                return "stops"
            outcome = self._referee.run(model_of(case, evaluate(case)), [case.feeds()])
            return "" if outcome.status == "ran" else f"{outcome.status} {without_particulars(outcome.message)}"

        to_original = objection(original)

        def shows(found: Classified) -> bool:
            """A cut must not turn a new failure into a known one, nor the reverse."""
            same = (one for one in found.result.causes if _symptom(one) == _symptom(cause))
            return any(excuse(classifier.known, one, found.traits) is entry for one in same)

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

    def _write_up(self, classifier: Classifier, classified: Classified, cause: Cause) -> Finding:
        """Each node with a new failure gets a case folder. Nodes with one cause make one finding."""
        backend, entry = classifier.backend, excuse(classifier.known, cause, classified.traits)
        symptom = classified.result.case.op, backend.spec.name, entry, _symptom(cause)
        if entry and (finding := self._findings.get((symptom, None))):  # one case of a known fault is enough
            finding.count += 1
            return finding
        is_seen = any(seen == symptom for seen, _ in self._findings)
        is_flaky = cause.diagnosis is FLAKY
        result = (classified if is_flaky else self._smallest(classifier, classified, cause, _BUDGETS[is_seen])).result
        finding, files = build_finding(result, cause, backend, self._job.others(backend), entry)
        write_files(self._out, files)
        # A diagnosis or a message names a cause. Other failures are told apart by what their smallest cases need.
        key = symptom, None if entry or cause.kind in ("diagnosis", "error") else form_of(result.case)
        if key not in self._findings:
            self._findings[key] = finding
            self._run.findings.append(finding)
        self._findings[key].count += 1
        return finding
