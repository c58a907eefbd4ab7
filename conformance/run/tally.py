"""Adds verdicts up to a cell's record."""

import hashlib
from collections import Counter

from backends.kinds import BackendSpec
from backends.worker_process import Optimiser
from conformance.check.execute import granted, model_of
from conformance.check.messages import without_particulars
from conformance.check.verdict import CheckResult
from conformance.ops import status_of
from conformance.run.cross_backend import Sample
from conformance.triage.classify import Classified
from generators.case import Case
from generators.choices import Recipe
from generators.coverage import parts_used, schema_parts
from generators.graphs.case import GraphCase
from generators.graphs.mutations import KINDS
from generators.graphs.patterns import PATTERNS
from generators.ops import GENERATORS
from generators.real import architecture_of
from generators.schema import schemas
from reports.records import BY_THE_ORACLE, CUT_DOWN, EXCUSED, Cell, CutDown

_MOST_USES = 200  # cases whose use of the tolerance is recorded one by one
_MOST_REFUSALS = 20  # distinct messages
_NOISE_SAMPLE = 25  # passes on which activation-quantization noise is measured, which costs an extra evaluation


def _add(counts: dict[str, int], key: str) -> None:
    counts[key] = counts.get(key, 0) + 1


def _state(classified: Classified) -> str:
    result = classified.result
    return "new" if classified.new else "known" if classified.known else "loose" if result.loose else result.verdict


def was_fused(case: GraphCase, result: CheckResult, optimiser: Optimiser | None) -> bool:
    """Whether the backend fused the graph.

    An optimiser that makes contrib ops has done so if the graph gained or lost the op that its pattern names. A runtime
    with fusions of its own, such as OpenVINO, has if the graph runs as fewer layers than it has nodes.
    """
    if not result.outcome.execution:  # the model did not load
        return any(cause.by for cause in result.causes)
    before, after = Counter(node.op_type for node in case.nodes), Counter(result.outcome.execution.split(", "))
    if optimiser is None or optimiser.makes_contrib_ops:
        return PATTERNS[case.op].shows_in(before, after)
    return after.total() < before.total() or (optimiser.is_offline and PATTERNS[case.op].shows_in(before, after))


class Tally:
    def __init__(self, op: str, backend: BackendSpec, optimiser: Optimiser | None = None) -> None:
        self._optimiser = optimiser
        family = GENERATORS[op].family if op in GENERATORS else PATTERNS[op].family
        self.cell = Cell(op, backend.name, family, status_of(op).status, grants=granted(backend.grants, op))
        self.cell.processor = backend.emulation
        self._digest = hashlib.sha256()
        self._refusals: dict[str, str] = {}  # the first message of each kind stands for the others
        self._noises = 0
        self.sample = Sample()
        self.cell.coverage = {part: {} for part in schema_parts(schemas()[op])} if op in GENERATORS else {}

    def add(self, case: Case, classified: Classified, name: str = "", architecture: str = "") -> None:
        """Counts one judged case. `name` tells it from the other cases of its op and seed."""
        cell, result = self.cell, classified.result
        verdict = result.verdict
        cell.counts[verdict] += 1
        excused = bool(classified.known and not classified.new)
        cell.known += excused
        cell.unrepeated += bool(result.symptom or result.corrupted_by)
        if result.corrupted_by:
            _add(cell.corrupted_by, result.corrupted_by)
        self._digest.update(
            result.execution.model if case is result.execution.cases[0] else model_of(case, result.expected[0])
        )
        for value in case.fed().values():
            self._digest.update(repr(value.tolist()).encode() if value.dtype.kind == "O" else value.tobytes())
        cell.digest = self._digest.hexdigest()[:16]
        if isinstance(case, GraphCase):
            self._add_graph(case, result)
        elif result.outcome.execution:
            _add(cell.execution, result.outcome.execution)
        self._cover(case, classified)
        if architecture:
            _add(cell.architectures.setdefault(architecture, {}), _state(classified))
        if result.comparison and verdict == "pass":
            for envelope in result.comparison.envelopes:
                error = max(output.relative_error() for output in result.comparison.outputs)
                cell.traded[envelope.text] = max(cell.traded.get(envelope.text, 0.0), float(f"{min(error, 1e9):.3g}"))
        if verdict == "pass":
            self._add_pass(result, name)
        elif verdict == "unsupported":
            message = result.why
            kind = message if result.limit and result.limit.lack else without_particulars(message)
            if kind in self._refusals or len(self._refusals) < _MOST_REFUSALS:
                _add(cell.refusals, self._refusals.setdefault(kind, message))
        if len(cell.uses) < _MOST_USES:
            if verdict == "pass":
                self.sample.add(name or str(len(cell.uses)), result)
            cell.uses.append(float(f"{result.use:.3g}") if verdict == "pass" else None)
            cell.names.append(name)
            cell.verdicts += EXCUSED if excused else verdict[0]
            cell.matched.append(list(cell.readings).index(result.reading or "") if verdict == "pass" else 0)

    def add_cut(self, recipe: Recipe, classified: Classified, left_out: bool) -> str:
        """Records a case that was cut down for a slow backend, and returns the architecture for which it counts, or "".

        A smaller version counts for its architecture only if it fails. Its pass says nothing of the full size.
        """
        assert recipe.cut
        architecture, share = architecture_of(recipe), float(f"{recipe.cut.share:.2g}")
        self.cell.cut_down.append(CutDown(recipe.name, share, round(recipe.cut.seconds, 1), architecture, left_out))
        if classified.result.causes and not left_out:
            return architecture
        if architecture:
            _add(self.cell.architectures.setdefault(architecture, {}), CUT_DOWN)
        return ""

    def add_further(self, case: Case, classified: Classified) -> None:
        _add(self.cell.further, _state(classified))
        self._cover(case, classified)

    def _cover(self, case: Case, classified: Classified) -> None:
        state, dtypes = _state(classified), [output.dtype for output in classified.result.expected[0].outputs]
        for part in (
            [one for one in case.labels if one in KINDS] if isinstance(case, GraphCase) else parts_used(case, dtypes)
        ):
            _add(self.cell.coverage.setdefault(part, {}), classified.result.verdict if state == "new" else state)

    def _add_graph(self, case: GraphCase, result: CheckResult) -> None:
        """Counts whether a graph was fused. A graph's coverage is by kind of mutation, and not by part of a schema."""
        cell = self.cell
        cell.coverage = {kind: cell.coverage.get(kind, {}) for kind in KINDS}
        if self._optimiser or result.outcome.execution:
            cell.fused = (cell.fused or 0) + was_fused(case, result, self._optimiser)
        if result.verdict == "pass" and result.outcome.stand_in:
            _add(cell.execution, BY_THE_ORACLE)

    def _add_pass(self, result: CheckResult, name: str) -> None:
        cell = self.cell
        assert result.readings and result.reading and result.use is not None
        cell.loose += result.loose
        if cell.worst_use is None or result.use > cell.worst_use:
            cell.worst_use, cell.worst_case, cell.worst_name = result.use, sum(cell.counts.values()) - 1, name
        _add(cell.readings, result.reading)
        if self._noises < _NOISE_SAMPLE and (noise := result.readings.noise()):
            self._noises += 1
            cell.noise = max(cell.noise or 0.0, noise[1])
