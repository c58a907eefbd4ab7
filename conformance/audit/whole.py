"""Judges an audit's model as a whole too, as `compare` does, since a node that is right alone can be wrong in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from backends.kinds import BackendSpec
from backends.process import Backend
from conformance.audit.forms import is_ort_on_cpu
from conformance.compare.baseline import MOST_ELEMENTS_OF_A_CASE, MOST_NODES_OF_A_CASE, Baseline
from conformance.compare.comparer import compared
from conformance.compare.examination import Examination
from conformance.compare.run import baseline_of, with_room
from conformance.model_file import nodes_within, open_model, tensors_within
from conformance.models.findings import NodeFindings
from conformance.models.inputs import InputSet
from conformance.models.progress import Progress
from conformance.run.job import Job
from conformance.triage.classify import Classified, Classifier
from generators.errors import InputError
from reports.records import AuditedNode, BlamedNode, NodeVerdict, Run

FUSIONS_UNJUDGED = "fusions_unjudged"  # the key in a run's settings that says why its fusions were not judged


def _fusing(spec: BackendSpec) -> BackendSpec | None:
    """The backend with its own optimiser on, if it has one that can be judged."""
    if is_ort_on_cpu(spec) and spec.settings.get("optimization", "none") == "none":
        name = spec.name.replace("ort", "ort-default", 1) if spec.name.partition("@")[0] == "ort" else spec.name
        return replace(spec, name=name, settings=spec.settings | {"optimization": "all"})
    return spec if is_ort_on_cpu(spec) or spec.runtime == "openvino" else None


@dataclass(frozen=True)
class WholeModel:
    path: Path
    sets: Sequence[InputSet]
    job: Job
    run: Run
    findings: NodeFindings
    progress: Progress

    def _record(self, given: str, node: BlamedNode, classifier: Classifier, found: Classified | None) -> None:
        """Adds a node that the whole model's comparison has blamed to the audit's table of nodes.

        `given` is the backend as the user named it. The classifier's backend may have its optimiser turned on.
        """
        run, name = self.run, classifier.backend.spec.name
        audited = next((one for one in run.nodes if (one.name, one.op) == (node.name, node.op)), None)
        alone = audited and audited.verdicts.get(given)
        is_its_own_fault = not node.by and not node.fused_with
        if alone and alone.case and is_its_own_fault:  # the audit has found this contrib node's fault already
            node.case = alone.case
            return
        run.backends.setdefault(name, run.backends[given])
        if found:
            node.case = self.findings.of_a_piece(classifier, found, node).case
        if node.verdict != "unsupported":
            if not audited:
                run.nodes.append(audited := AuditedNode(node.name, node.op))
            audited.verdicts[name] = NodeVerdict(
                node.verdict, detail=node.cause, known=bool(node.known), case=node.case
            )

    def _examination(self, baseline: Baseline, backend: Backend) -> Examination:
        return Examination(self.path, baseline, backend, self.job.known_for(backend, any_suite=True), self.progress)

    def judge_fusions(self, as_set: bool) -> None:
        """Adds the verdicts on the whole model to the run. `as_set` leaves each backend's optimiser as it is set."""
        job, run = self.job, self.run
        fusing = {name: spec for name, one in job.backends.items() if (spec := _fusing(one.spec))}
        # If `ort` and `ort-default` are both given, the second stands for both.
        fusing = {name: spec for name, spec in fusing.items() if spec.name == name or spec.name not in job.backends}
        if as_set:
            fusing = {name: spec for name, spec in fusing.items() if spec is job.backends[name].spec}
        if not fusing:
            return
        try:
            with baseline_of(self.path, self.sets, self.job.specs, self.progress) as baseline:
                for name, spec in fusing.items():
                    with Backend(with_room(spec, baseline), run.settings["case_timeout"]) as backend:
                        whole = compared(self._examination(baseline, backend), partial(self._record, name))
                    # A backend that the user did not name gets a column only if there is something to show in it.
                    whole.backend = name if whole.verdict == "agrees" else spec.name
                    run.backends.setdefault(whole.backend, run.backends[name])
                    run.comparisons.append(whole)
                    if unknown := baseline.trials[0].right.why_unknown():
                        raise InputError(unknown)
        except InputError as error:
            run.settings[FUSIONS_UNJUDGED] = str(error)
            job.notes.append(f"the fusions were not compared with the nodes that they replace: {error}")

    def judge_if_small(self) -> None:
        """Judges a model of the size of a case as `replay` would, and records the verdict if the model is wrong."""
        graph, run = open_model(self.path).proto.graph, self.run
        weights = sum(math.prod(tensor.dims) for tensor in tensors_within(graph))
        elements = weights + max(sum(value.size for value in one.values.values()) for one in self.sets)
        is_small = len(list(nodes_within(graph))) <= MOST_NODES_OF_A_CASE and elements <= MOST_ELEMENTS_OF_A_CASE
        settled = {one.backend for one in run.findings} | {one.backend for one in run.comparisons}
        if not is_small or not (names := [name for name in self.job.backends if name not in settled]):
            return
        try:
            with baseline_of(self.path, self.sets, self.job.specs, self.progress) as baseline:
                for name in names if baseline.is_small and not baseline.trials[0].right.why_unknown() else ():
                    exam = self._examination(baseline, self.job.backends[name])
                    whole = compared(exam, partial(self._record, name), skips_refusals=True)
                    if whole.verdict in ("fails", "differs"):
                        run.comparisons.append(whole)
        except InputError:  # the model is invalid, which the nodes' own verdicts say
            return
