"""What the steps of one backend's comparison share."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from backends.process import Backend
from conformance.compare.baseline import Baseline
from conformance.compare.conversion.judge import Conversion
from conformance.compare.culprits import Culprits, WriteUp
from conformance.compare.distance import precision_of
from conformance.compare.effects import Errors
from conformance.compare.exposure import Call, Exposure
from conformance.compare.inspection import Inspection, Observations
from conformance.compare.layout import Layout, taken_branches
from conformance.known.entries import KnownFinding
from conformance.models.progress import Progress
from conformance.triage.classify import Classified, Classifier
from reports.records import MODEL_VERDICTS, BlamedNode, ModelComparison


class Examination:
    def __init__(
        self,
        path: Path,
        baseline: Baseline,
        backend: Backend,
        known: Sequence[KnownFinding],
        progress: Progress,
        max_error: float | None = None,
        conversion: Conversion | None = None,
    ) -> None:
        """Starts one backend's comparison. With a `conversion`, errors are measured against the model's original."""
        self.conversion = conversion
        self.decoder = (conversion.yardstick.original if conversion else baseline).decoder
        self.path, self.baseline, self.backend, self.progress = path, baseline, backend, progress
        self.max_error, self.precision = max_error, precision_of(backend)
        self.seen = Observations()
        self.culprits = Culprits(baseline, backend, known, progress, self._on_fault)
        self.result = ModelComparison(
            backend.spec.name, "agrees", notes=list(baseline.notes), caveats=list(baseline.caveats)
        )
        self.write_up: WriteUp = lambda *_: None

    def _on_fault(self, node: BlamedNode, classifier: Classifier, found: Classified | None) -> None:
        self.conclude("differs")
        self.result.nodes.append(node)
        self.write_up(node, classifier, found)

    def conclude(self, verdict: str, note: str = "") -> None:
        """Sets the verdict, unless it is worse already, and adds the note for the user."""
        self.result.verdict = min(self.result.verdict, verdict, key=MODEL_VERDICTS.index)
        if note:
            self.result.notes.append(note)

    def layout(self, call: Call) -> Layout:
        return Layout(self.baseline.model.proto.graph, call.inputs)

    def inspections(self, calls: Sequence[Call]) -> Iterator[Inspection]:
        """One inspection for each group of calls that take the same branches and feed the same inputs."""
        model, groups = self.baseline.model, dict[str, list[Call]]()
        for call in calls:
            form = taken_branches(model.proto.graph, call.inputs), sorted(call.inputs)
            groups.setdefault(repr(form), []).append(call)
        for group in groups.values():
            exposure = Exposure(self.backend, model, self.layout(group[0]), group)
            yield Inspection(self.baseline, self.backend, exposure, self.culprits, self.seen, self.progress)

    def search(self, call: Call, rounding: Errors) -> None:
        """Looks for faults in pieces that are cut out. `rounding` gains the errors of the pieces that are right."""
        for judged in self.culprits.in_pieces(self.layout(call), call.inputs, call.right):
            if judged.node:
                self.culprits.add(judged, call.right, call)
            else:
                rounding.add(judged.stretch, judged.expected, judged.got)
