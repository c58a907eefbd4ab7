"""One op on one backend, from drawing its cases to its record and findings."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from backends.process import Backend
from conformance.causes import without_particulars
from conformance.crosswise import Sample
from conformance.describing import describe_change
from conformance.dossier import dossier
from conformance.findings import write_up
from conformance.hearing import Hearing, Ruling
from conformance.judge import granted
from conformance.known_findings import KnownFinding
from conformance.picture import picture_of
from conformance.status import status_of
from conformance.triage import Triage
from generators.case import Case
from generators.coverage import parts_used, schema_parts
from generators.drawing import draw_cases
from generators.folder import read_cases
from generators.ops import GENERATORS
from generators.schema import schemas
from reports.records import EXCUSED, Cell, Finding

_MOST_USES = 200  # recorded one by one
_MOST_REFUSALS = 20  # distinct messages
_NOISE_SAMPLE = 25  # passes on which the noise is measured, which takes an evaluation more


@dataclass
class CellResult:
    cell: Cell
    findings: list[Finding] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # by path relative to the run's folder
    sample: Sample = field(default_factory=Sample)


def _add(counts: dict[str, int], key: str) -> None:
    counts[key] = counts.get(key, 0) + 1


class _Tally:
    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self._digest = hashlib.sha256()
        self._refusals: dict[str, str] = {}  # the first message of each kind stands for the others
        self._noises = 0
        self.sample = Sample()
        cell.coverage = {part: {} for part in schema_parts(schemas()[cell.op])}

    def add(self, case: Case, ruling: Ruling) -> None:
        cell, judgement = self.cell, ruling.judgement
        verdict = judgement.verdict
        cell.counts[verdict] += 1
        excused = bool(ruling.excused and not ruling.new)
        cell.known += excused
        cell.unrepeated += ruling.unrepeated
        self._digest.update(judgement.model)
        for value in case.fed().values():
            self._digest.update(repr(value.tolist()).encode() if value.dtype.kind == "O" else value.tobytes())
        cell.digest = self._digest.hexdigest()[:16]
        for part in parts_used(case, [output.dtype for output in judgement.specs[0].outputs]):
            _add(cell.coverage.setdefault(part, {}), "known" if excused else "loose" if judgement.loose else verdict)
        if judgement.outcome.execution:
            _add(cell.execution, judgement.outcome.execution)
        if verdict == "pass":
            self._add_pass(ruling)
        elif verdict == "unsupported":
            message = judgement.outcome.message
            kind = without_particulars(message)
            if kind in self._refusals or len(self._refusals) < _MOST_REFUSALS:
                _add(cell.refusals, self._refusals.setdefault(kind, message))
        if len(cell.uses) < _MOST_USES:
            if verdict == "pass":
                self.sample.add(len(cell.uses), judgement)
            cell.uses.append(float(f"{judgement.use:.3g}") if verdict == "pass" else None)
            cell.verdicts += EXCUSED if excused else verdict[0]
            cell.matched.append(list(cell.readings).index(judgement.reading) if judgement.reading else 0)

    def _add_pass(self, ruling: Ruling) -> None:
        cell, judgement = self.cell, ruling.judgement
        assert judgement.readings and judgement.reading and judgement.use is not None
        cell.loose += judgement.loose
        if cell.worst_use is None or judgement.use > cell.worst_use:
            cell.worst_use, cell.worst_case = judgement.use, sum(cell.counts.values()) - 1
        _add(cell.readings, judgement.reading)
        if self._noises < _NOISE_SAMPLE and (noise := judgement.readings.noise()):
            self._noises += 1
            cell.noise = max(cell.noise or 0.0, noise[1])


def _hear_witnesses(op: str, hearing: Hearing, cell: Cell) -> dict[KnownFinding, Ruling]:
    """The rulings on the witnesses that still show their fault. A fixed finding excuses nothing any more."""
    shown = {}
    for entry in [entry for entry in hearing.known if entry.op[0] == op]:
        cases = read_cases(entry.witness)
        ruling = hearing.rule_on(cases)
        if not any(entry.shows(cause) for cause in ruling.judgement.causes):
            hearing.backend.restart()
            ruling = hearing.rule_on(cases)
        if any(entry.shows(cause) for cause in ruling.judgement.causes):
            shown[entry] = ruling
        elif entry.borrowed:
            hearing.known.remove(entry)
        elif not ruling.judgement.causes and not entry.intermittent:
            cell.fixed.append(entry.id)
            hearing.known.remove(entry)
    return shown


def judge_cell(
    op: str,
    backend: Backend,
    *,
    seed: int,
    examples: int,
    known: Sequence[KnownFinding] = (),
    others: Sequence[Backend] = (),
) -> CellResult:
    """`known` are the known findings that apply to this backend. `others` give their view of each finding."""
    cell = Cell(op, backend.spec.name, GENERATORS[op].family, status_of(op).status, grants=granted(backend.spec, op))
    hearing = Hearing(op, backend, [entry for entry in known if entry.is_about(op)])
    witnesses = _hear_witnesses(op, hearing, cell)
    tally, triage = _Tally(cell), Triage(hearing)
    excused: Counter[KnownFinding] = Counter()
    for number, (recipe, case) in enumerate(draw_cases(op, seed, examples), 1):
        ruling = hearing.hear(recipe, case)
        tally.add(case, ruling)
        triage.note(recipe, ruling)
        excused.update(list(ruling.excused))
        for entry in ruling.excused:
            witnesses.setdefault(entry, ruling)
        if ruling.judgement.outcome.lacks_op:
            cell.counts["unsupported"] += examples - number
            cell.refusals[ruling.judgement.outcome.message] = cell.counts["unsupported"]
            cell.digest = ""  # of only some of the cases, it would make them look like others
            if cell.unsupported == examples:
                cell.coverage = {}
            break
    if not any(cell.matched):
        cell.matched = []

    result = CellResult(cell, sample=tally.sample)
    for fault in triage.faults():
        passing = fault.nearest_pass
        finding = replace(
            write_up(fault.ruling.judgement, fault.cause, backend, others),
            count=fault.count,
            trigger=fault.trigger,
            exact_trigger=fault.exact,
            nearest_pass=describe_change(fault.ruling.traits, passing.traits) if passing else None,
            picture=picture_of(fault.ruling.judgement),
        )
        result.findings.append(finding)
        result.files |= dossier(finding, fault.ruling.judgement, backend, passing.judgement if passing else None)
    for entry, ruling in witnesses.items():
        cause = next(cause for cause in ruling.judgement.causes if entry.shows(cause))
        finding = replace(
            write_up(ruling.judgement, cause, backend, others),
            known=entry.id,
            count=excused[entry],
            trigger={key: " or ".join(values) for key, values in entry.traits[0].items()},
            reason=entry.reason,
            broad=entry.broad,
            intermittent=entry.intermittent,
            picture=picture_of(ruling.judgement),
        )
        result.findings.append(finding)
        result.files |= dossier(finding, ruling.judgement, backend, None)
    return result
