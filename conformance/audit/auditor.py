"""Judges each contrib node that a walk through the model stops at, and records its verdicts.

The activations come from one pass over the model on ONNX Runtime. Where ONNX Runtime has no kernel for a contrib node,
gets it wrong or is not among the backends, the oracle's outputs are passed on. A node is judged on each input set and
keeps its worst verdict.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import onnx

from backends.oracle.core.expected import OracleError
from backends.oracle.driver.evaluation import evaluate, remembering
from backends.oracle.driver.validation import checked_evaluation
from backends.process import Backend
from conformance.check.readings import Readings
from conformance.model_file import ModelFile, is_contrib, subgraphs
from conformance.models.control_flow import CONTROL_FLOW
from conformance.models.findings import NodeFindings
from conformance.models.inputs import InputSet
from conformance.models.nodes import by_position, name_of_node, node_case, passed_on
from conformance.models.symbolic import SymbolicAxes, probe_axes
from conformance.models.walk import Value, Walk
from conformance.rules import rule_of
from conformance.run.job import Job, rule_info
from conformance.run.tally import Tally
from conformance.triage.classify import Classified, Classifier
from generators.case import Case
from generators.dtypes import Array
from generators.errors import InputError, Invalid
from generators.ops import GENERATORS
from reports.records import FAILURES, AuditedNode, NodeVerdict, Run

_CUT_SHORT = "the audit was cut short"


def _contrib_nodes(graph: onnx.GraphProto, unreached: str = "") -> list[tuple[onnx.NodeProto, str]]:
    """The contrib nodes of a graph and its subgraphs, each with the reason to give if the walk never reaches it."""
    found = []
    for node in graph.node:
        if is_contrib(node):
            found.append((node, unreached))
        owner = f"the {node.op_type} node {node.name!r}"
        inner = (
            f"{owner} does not get to it on these inputs"
            if node.op_type in CONTROL_FLOW
            else f"it is within {owner}, whose subgraphs the audit cannot enter"
        )
        found += [pair for subgraph in subgraphs(node) for pair in _contrib_nodes(subgraph, inner)]
    return found


class Auditor:
    """Audits one form of the model (as saved, or after an optimiser) on the backends that would run that form."""

    def __init__(
        self,
        model: ModelFile,
        job: Job,
        backends: Sequence[Backend],
        run: Run,
        findings: NodeFindings,
        on_node: Callable[[AuditedNode], None],
    ) -> None:
        self._job, self._backends, self._run, self._findings, self._on_node = job, backends, run, findings, on_node
        self._nodes = _contrib_nodes(model.proto.graph)  # held, so that each keeps its identity
        earlier = {(one.name, one.op): one for one in run.nodes}  # the records from auditing another form
        self._records: dict[int, AuditedNode] = {}
        for node, _ in self._nodes:
            if not (record := earlier.pop((name_of_node(node), node.op_type), None)):
                run.nodes.append(record := AuditedNode(name_of_node(node), node.op_type, skipped=_CUT_SHORT))
            self._records[id(node)] = record
        self._unvisited = dict(self._records)  # on the current input set
        self._reached: set[int] = set()  # on any input set
        self._model, self._symbolic = model, SymbolicAxes()
        self._classifiers: dict[tuple[str, str], tuple[Classifier, Tally]] = {}

    def audit(self, sets: Sequence[InputSet], segments: Backend) -> None:
        """Judges the contrib nodes on each input set. A made-up set after the first is used only if it has padding."""
        if self._nodes:
            self._symbolic = probe_axes(self._model, sets[0].values, segments)
        for one in (one for one in sets if one.padded or not one.optional):
            self._unvisited = dict(self._records)
            given = {name: Value(value) for name, value in one.values.items()}
            Walk(self._model, self._model.proto.graph, given, partial(self.visit, one.optional), segments).run()
        for node, unreached in self._nodes:  # a node that no walk has reached gets its reason
            if id(node) not in self._reached:
                self._records[id(node)].skipped = unreached

    def visit(self, is_optional: bool, node: onnx.NodeProto, values: Mapping[str, Value]) -> Sequence[Any] | None:
        """Judges a node, and returns the outputs to go on with: ONNX Runtime's if they are right, else the oracle's.

        A node in a loop is judged in the first iteration only. The result is None if the oracle cannot compute the
        node.
        """
        record, is_first = self._unvisited.pop(id(node), None), id(node) not in self._reached
        self._reached.add(id(node))
        try:
            case = node_case(node, values, self._symbolic.of)
            with remembering(case):
                outputs = [passed_on(output) for output in checked_evaluation(case).outputs]
                if record:
                    outputs = self._judge_on_all(case, record) or outputs
        except (InputError, OracleError) as error:
            is_invalid_on_required_inputs = isinstance(error, Invalid) and not is_optional
            if record and (is_first or is_invalid_on_required_inputs):
                record.skipped = f"the oracle failed: {error}" if isinstance(error, OracleError) else str(error)
                if isinstance(error, Invalid):
                    record.skipped = f"it is invalid: {error}"
                    record.verdicts |= {
                        one.spec.name: NodeVerdict("invalid", detail=str(error)) for one in self._backends
                    }
                    for backend in self._backends if node.op_type in GENERATORS else ():
                        self._cell(node.op_type, backend)[1].cell.counts["invalid"] += 1
            return None
        finally:
            if record:
                self._on_node(record)
        return by_position(case, outputs)

    def _judge_on_all(self, case: Case, record: AuditedNode) -> list[Array] | None:
        """Judges the node on every backend. Returns ONNX Runtime's outputs if they are right."""
        if any(one.verdict == "invalid" for one in record.verdicts.values()):  # on an earlier input set
            return None
        outputs, record.skipped = None, _CUT_SHORT
        for backend in self._backends:
            earlier = record.verdicts.get(backend.spec.name)
            if earlier and earlier.verdict in FAILURES and not earlier.known:
                continue
            result = self._judge(case, record, backend).result
            if result.readings and backend.spec.name == "ort" and result.verdict == "pass":
                outputs = list(result.readings.got)
        if noise := Readings(case, [], evaluate(case), rule_of(case.op).accepts).noise():
            record.noise = max(record.noise or 0, noise[1])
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
        result, earlier = classified.result, record.verdicts.get(backend.spec.name)
        # On a later input set, a node's verdict can only get worse.
        if earlier:
            fails_for_the_first_time = bool(result.causes) and earlier.verdict not in FAILURES
            if not classified.new and not fails_for_the_first_time:
                return classified
        tally.add(case, classified, record.name)
        verdict = record.verdicts[backend.spec.name] = NodeVerdict(
            result.verdict,
            result.use,
            result.loose,
            result.reading or result.why,
            known=bool(classified.known and not classified.new),
        )
        for cause in result.causes:
            verdict.case = self._findings.write_up(classifier, classified, cause).case
        return classified
